"""Checks and times every kernel family on a GPU, beside PyTorch: ``python benchmarks/gpu.py``.

Each case runs forward and backward in bfloat16, at GPT-2's width. Its rate is given against the card's measured copy
or matmul rate. ``--small`` runs tiny cases on the emulator, with PyTorch on the CPU if it is installed: that tests this
script, and its times mean nothing.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from agreement import nudged, rounding_noise, worst_error

import toolkit as tk
from toolkit.devices import device_problem, get_device

TOLERANCE = 3e-2  # a few roundings of bfloat16, relative to each element
NOISE_MARGIN = 8  # where terms cancel, an element may be off by this many times what rounding the inputs does
WIDTH, HEAD_SIZE, EXPERTS = 768, 64, 16


class Sizes(NamedTuple):
    tokens: int
    length: int
    heads: int
    vocabulary: int
    matrix: int


# Large enough that a kernel outlasts the Python that launches it.
FULL, SMALL = Sizes(131072, 2048, 12, 50257, 8192), Sizes(64, 32, 1, 100, 64)


class Case(NamedTuple):
    name: str
    arrays: list[np.ndarray]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    """Gets the module `torch` first."""
    least_bytes: int = 0
    flops: int = 0


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(tk.bfloat16)


def our_mixture(x: tk.Tensor, gates: tk.Tensor) -> tk.Tensor:
    slots, weights, scatter_index, _, _ = tk.ops.moe_gate_dispatch(x, gates, k=2, capacity=2 * len(x) // EXPERTS)
    return tk.ops.moe_combine(slots, weights, scatter_index)


def their_mixture(torch: Any, x: Any, gates: Any) -> Any:
    weights, experts = gates.topk(2)
    order = experts.flatten().argsort(stable=True)
    slots = x[order // 2]
    return (slots[order.argsort()].view(len(x), 2, -1) * weights[..., None]).sum(1)


def their_attention(torch: Any, *qkv: Any) -> Any:
    heads_first = (each.transpose(1, 2) for each in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def their_rope(torch: Any, x: Any) -> Any:
    steps = (torch.arange(count, device=x.device, dtype=torch.float64) for count in (x.shape[1], HEAD_SIZE // 2))
    angles = next(steps)[:, None, None] * 1e4 ** (next(steps) * -2 / HEAD_SIZE)
    (a, b), sine, cosine = x.chunk(2, -1), angles.sin().to(x.dtype), angles.cos().to(x.dtype)
    return torch.cat([a * cosine - b * sine, a * sine + b * cosine], -1)


def cases(sizes: Sizes) -> Iterator[Case]:
    x, generator = normal(sizes.tokens, WIDTH), np.random.default_rng(0)
    yield Case(
        "layer norm",
        [x, normal(WIDTH), normal(WIDTH)],
        tk.ops.layer_norm,
        lambda torch, x, *affine: torch.nn.functional.layer_norm(x, (WIDTH,), *affine),
        5 * x.nbytes,
    )
    yield Case(
        "RMSNorm",
        [x, normal(WIDTH)],
        tk.ops.rms_norm,
        lambda torch, x, scale: torch.nn.functional.rms_norm(x, (WIDTH,), scale, 1e-6),
        5 * x.nbytes,
    )
    yield Case(
        "SwiGLU", [x, x[::-1].copy()], tk.ops.swiglu, lambda torch, a, b: torch.nn.functional.silu(a) * b, 8 * x.nbytes
    )
    yield Case(
        "rope", [x.reshape(-1, sizes.length, WIDTH // HEAD_SIZE, HEAD_SIZE)], tk.ops.rope, their_rope, 4 * x.nbytes
    )
    yield Case("GELU", [x], tk.ops.gelu, lambda torch, x: torch.nn.functional.gelu(x), 5 * x.nbytes)
    yield Case("softmax", [x], tk.ops.softmax, lambda torch, x: x.softmax(-1), 5 * x.nbytes)
    yield Case("dropout", [x], tk.ops.dropout, lambda torch, x: torch.nn.functional.dropout(x), 4 * x.nbytes)

    # Every expert is chosen equally often, so none overflows.
    ranks = (generator.permutation(sizes.tokens)[:, None] + np.arange(EXPERTS)) % EXPERTS
    yield Case("dispatch and combine", [x, (ranks / 16).astype(tk.bfloat16)], our_mixture, their_mixture, 14 * x.nbytes)

    table, ids = normal(sizes.vocabulary, WIDTH), generator.integers(sizes.vocabulary, size=sizes.tokens)
    yield Case(
        "embedding",
        [table, ids],
        lambda table, ids: tk.ops.embedding(ids, table),
        lambda torch, table, ids: torch.nn.functional.embedding(ids, table),
        3 * x.nbytes + table.nbytes,
    )
    logits = normal(sizes.tokens // 32, sizes.vocabulary)
    yield Case(
        "cross-entropy",
        [logits, ids[: len(logits)]],
        tk.ops.cross_entropy,
        lambda torch, logits, labels: torch.nn.functional.cross_entropy(logits, labels),
        3 * logits.nbytes,
    )
    rows = x[: sizes.tokens // 2]
    yield Case(
        "matmul",
        [rows, normal(WIDTH, 4 * WIDTH)],
        tk.ops.matmul,
        lambda torch, a, b: a @ b,
        flops=24 * rows.size * WIDTH,
    )
    counts = np.bincount(generator.integers(EXPERTS, size=len(rows)), minlength=EXPERTS)
    yield Case(
        "grouped matmul",
        [rows, normal(EXPERTS, WIDTH, WIDTH // 4), counts],
        tk.ops.grouped_matmul,
        lambda torch, x, weights, _: torch.cat([a @ b for a, b in zip(x.split(counts.tolist()), weights, strict=True)]),
        flops=6 * rows.size * WIDTH // 4,
    )
    qkv = normal(3, sizes.tokens // 2 // sizes.length, sizes.length, sizes.heads, HEAD_SIZE)
    flops = 7 * qkv[0].size * sizes.length  # seven products, each over half of the scores
    yield Case(
        "causal attention", list(qkv), lambda *qkv: tk.ops.attention(*qkv, causal=True), their_attention, flops=flops
    )


class Bench:
    def __init__(self, is_small: bool) -> None:
        self.is_small, self.sizes = is_small, SMALL if is_small else FULL
        self.device, self.torch_device = ("emulator", "cpu") if is_small else ("cuda", "cuda")
        self.torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        if self.torch and not is_small and not self.torch.cuda.is_available():
            self.torch = None
        self.copy_rate = self.matmul_rate = 0.0
        self.failures = 0

    def seconds(self, step: Callable[[], Any]) -> float:
        """The median of several rounds, in each of which calls queue up behind one another."""
        rounds, calls = (1, 1) if self.is_small else (7, 10)
        times = []
        for _ in range(rounds + 1):
            start = time.perf_counter()
            for _ in range(calls):
                step()
            get_device(self.device).synchronize()
            if self.torch and not self.is_small:
                self.torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / calls)
        return statistics.median(times[1:])

    def to_torch(self, array: np.ndarray) -> Any:
        return self.torch.from_dlpack(tk.tensor(array, device="cpu")).to(self.torch_device)

    def measure_ceilings(self) -> None:
        """The better of our rate and PyTorch's."""
        side = self.sizes.matrix
        block, square = np.zeros((self.sizes.tokens, 2 * WIDTH), np.float32), normal(side, side)
        for make in [lambda array: tk.tensor(array, device=self.device), *([self.to_torch] if self.torch else [])]:
            source, matrix = make(block), make(square)
            self.copy_rate = max(self.copy_rate, 2 * block.nbytes / self.seconds(source.clone))
            self.matmul_rate = max(self.matmul_rate, 2 * side**3 / self.seconds(lambda matrix=matrix: matrix @ matrix))
        print(f"Copy: {self.copy_rate / 1e9:,.1f} GB/s. bfloat16 matmul: {self.matmul_rate / 1e12:,.3f} TFLOP/s.\n")

    def step_of(self, function: Callable[..., Any], case: Case, make: Callable[..., Any]) -> Callable[[], Any]:
        """Forward and backward, in either library. `make` turns each array into a tensor."""
        inputs = list(map(make, case.arrays))
        leaves = [each for each in inputs if "float" in str(each.dtype)]
        for leaf in leaves:
            leaf.requires_grad = True
        out = function(*inputs)
        out_grad = make(normal(*out.shape))

        def step() -> list[Any]:
            for leaf in leaves:
                leaf.grad = None
            out = function(*inputs)
            out.backward(out_grad)
            return [out, *(leaf.grad for leaf in leaves)]

        return step

    def reference(self, case: Case, change: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """The results in float32, for inputs and an output gradient that `change` is applied to."""

        def widened(array: np.ndarray) -> np.ndarray:
            return change(array).astype(np.float32) if array.dtype == tk.bfloat16 else array

        if self.torch and case.name != "dropout":  # only our own cpu kernels draw the same mask
            return results_of(self.step_of(partial(case.theirs, self.torch), case, lambda x: self.to_torch(widened(x))))
        return results_of(self.step_of(case.ours, case, lambda x: tk.tensor(widened(x), device="cpu")))

    def run(self, case: Case) -> None:
        ours = self.step_of(case.ours, case, partial(tk.tensor, device=self.device))
        results = zip(results_of(ours), self.reference(case, np.asarray), self.reference(case, nudged), strict=True)
        errors = [
            worst_error(found, expected, rounding_noise(expected, moved) * NOISE_MARGIN / TOLERANCE)
            for found, expected, moved in results
        ]
        theirs = self.step_of(partial(case.theirs, self.torch), case, self.to_torch) if self.torch else None
        self.report(case.name, case.least_bytes, case.flops, np.max(errors), ours, theirs)

    def run_adamw(self) -> None:
        values = normal(self.sizes.tokens // 2, WIDTH).astype(np.float32)
        parameters = [tk.tensor(values, device=device, requires_grad=True) for device in (self.device, "cpu")]
        optimizers = [tk.nn.AdamW([parameter], lr=0.5) for parameter in parameters]
        for parameter, optimizer in zip(parameters, optimizers, strict=True):
            parameter.grad = tk.tensor(values[::-1], device=parameter.device)
            optimizer.step()
        error, theirs = worst_error(*(each.numpy() for each in parameters)), None
        if self.torch:
            peer = self.to_torch(values).requires_grad_()
            peer.grad = self.to_torch(values)
            theirs = self.torch.optim.AdamW([peer], fused=True).step
        self.report("AdamW, float32", 7 * values.nbytes, 0, error, optimizers[0].step, theirs)

    def report(self, name: str, least_bytes: int, flops: int, error: float, ours: Any, theirs: Any) -> None:
        seconds = self.seconds(ours)
        rate = (flops or least_bytes) / seconds
        shown = f"{rate / 1e12:,.3f} TFLOP/s" if flops else f"{rate / 1e9:,.1f} GB/s"
        share = rate / (self.matmul_rate if flops else self.copy_rate)
        peer = f"{self.seconds(theirs) / seconds:.2f}x" if theirs else "no PyTorch"
        verdict = "ok" if error <= TOLERANCE else "WRONG"
        self.failures += verdict != "ok"
        print(f"| {name} | {1000 * seconds:.3f} | {shown} | {share:.0%} | {peer} | {error:.0e} {verdict} |", flush=True)


def as_float32(value: Any) -> np.ndarray:
    return value.numpy().astype(np.float32) if isinstance(value, tk.Tensor) else value.detach().float().cpu().numpy()


def results_of(step: Callable[[], Any]) -> list[np.ndarray]:
    tk.seed(0)
    return [as_float32(each) for each in step()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes on the emulator")
    is_small = parser.parse_args().small
    if problem := device_problem("emulator" if is_small else "cuda"):
        parser.error(problem)
    if is_small:
        print("On the emulator: these times say nothing of a GPU.")
    else:
        from numba import cuda

        print(cuda.get_current_device().name)
    bench = Bench(is_small)
    bench.measure_ceilings()
    print("| forward and backward | ms | rate | of the ceiling | speed against PyTorch | error |")
    print("|---|--:|--:|--:|--:|---|")
    for case in cases(bench.sizes):
        bench.run(case)
    bench.run_adamw()
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
