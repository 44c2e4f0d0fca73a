"""Checks and times one workload at a time. `gpu.py` makes a `Server` in its child process, and prints the rows."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from agreement import nudged, rounding_noise, worst_error

import toolkit as tk
from gpu_workloads import steps
from gpu_workloads.kernels import CASES, FULL, SMALL, WIDTH, Case
from toolkit.devices import get_device
from toolkit.tuning.peer import missing_peer, peer_copy
from toolkit.tuning.server import describe_gpu
from toolkit.tuning.serving import describe_error

TOLERANCE = 3e-2  # a few roundings of bfloat16, relative to each element
NOISE_MARGIN = 8  # where terms cancel, an element may be off by this many times what rounding the inputs does
MODEL_MARGIN = 24  # times PyTorch's own 16-bit error; the worst of a million elements was measured at 7
OURS = "ours"
LARGE_CARD_BYTES = 36 * 2**30  # a smaller card gets a quarter of the tokens

Row = dict[str, Any]


def as_float32(value: Any) -> np.ndarray:
    return value.numpy().astype(np.float32) if isinstance(value, tk.Tensor) else value.detach().float().cpu().numpy()


def error_of(found: np.ndarray, expected: np.ndarray, moved: np.ndarray, margin: float = NOISE_MARGIN) -> float:
    """In units of the tolerance. `moved` is what rounding makes of `expected`."""
    return worst_error(found, expected, rounding_noise(expected, moved) * margin / TOLERANCE) / TOLERANCE


class Bench:
    def __init__(self, announce: Callable[[str, bool], None], is_small: bool, dtype: str | None) -> None:
        self.announce, self.is_small = announce, is_small
        self.device: Any = get_device("emulator" if is_small and not self._has_gpu() else "cuda")
        from toolkit.tuning import timing  # it needs the compiler, whose absence `get_device` explains

        self.timing, self.stopwatch = timing, timing.Stopwatch(self.device, rounds=1 if is_small else 9)
        # A T4 has no bfloat16 tensor cores.
        dtype = dtype or ("float16" if self.device.compute_capability < (8, 0) else "bfloat16")
        share = 1 if not self.device.card or self._card_bytes() >= LARGE_CARD_BYTES else 4
        sizes = SMALL if is_small else FULL._replace(tokens=FULL.tokens // share)
        self.sizes = sizes._replace(dtype=getattr(tk, dtype))
        self.step_shape = (2, 16) if is_small else (8 // share, 1024)
        self.torch_device = "cpu" if is_small and missing_peer("cuda") else "cuda"
        self.no_peer = missing_peer(self.torch_device)
        self.torch: Any = None if self.no_peer else importlib.import_module("torch")
        self.notes: list[str] = []

    @staticmethod
    def _has_gpu() -> bool:
        with contextlib.suppress(RuntimeError):
            return bool(get_device("cuda"))
        return False

    def _card_bytes(self) -> int:
        from cuda.bindings import driver

        with self.device.activate():
            return driver.cuMemGetInfo()[2]

    # The two libraries

    def ours(self, array: np.ndarray, wants_grad: bool = False, device: str | None = None) -> tk.Tensor:
        wants_grad = wants_grad and array.dtype.kind != "i"
        return tk.tensor(array, device=device or self.device.name, requires_grad=wants_grad)

    def theirs(self, array: np.ndarray, wants_grad: bool = False) -> Any:
        return peer_copy(self.ours(array, wants_grad, "cpu"), self.torch_device)

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # A backward pass that may overwrite what it saved cannot be repeated.
        importlib.import_module("torch._functorch.config").donated_buffer = False
        self.announce("torch.compile", False)
        if self.torch_device == "cpu":  # traced, but with no need for a C++ compiler
            options = {"backend": "aot_eager"}
        return self.torch.compile(function, dynamic=False, **options)

    def as_peer(self, peer: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if peer not in ("flash", "cuDNN"):
            return self.compiled(function) if peer == "compiled" else function
        attention = importlib.import_module("torch.nn.attention")
        return attention.sdpa_kernel(getattr(attention.SDPBackend, f"{peer.upper()}_ATTENTION"))(function)

    @contextlib.contextmanager
    def optional(self, peer: str) -> Iterator[None]:
        """Not every card has every back end."""
        self.announce(peer, False)
        try:
            yield
        except Exception as error:
            self.notes.append(f"no {peer}: {describe_error(error)[:200]}")

    def runners(self, calls: dict[str, Callable[[], Any]]) -> dict[str, Any]:
        stream = self.timing.LEGACY_STREAM
        return {name: self.timing.Work(call, None if name == OURS else stream) for name, call in calls.items()}

    def race(self, calls: dict[str, Callable[[], Any]], with_python: bool = False) -> Row:
        self.announce("timing", False)
        with tk.tuning.use() as ran:
            calls[OURS]()
        seconds = self.stopwatch.race(self.runners(calls), with_python=with_python)
        self.device.synchronize()
        return {"seconds": seconds.pop(OURS), "peers": seconds, "variants": sorted({name for _, name in ran})}

    # Workloads

    def ceilings(self) -> dict[str, float]:
        """The better of our rate and PyTorch's."""
        side = self.sizes.matrix
        block, square = self.sizes.normal(self.sizes.tokens, 4 * WIDTH), self.sizes.normal(side, side)
        makers = {OURS: self.ours} | ({"eager": self.theirs} if self.torch else {})
        copies = self.race({name: make(block).clone for name, make in makers.items()})
        products = self.race({name: partial(lambda a: a @ a, make(square)) for name, make in makers.items()})
        copy, product = (min(row["seconds"], *row["peers"].values(), np.inf) for row in (copies, products))
        return {"bytes": 2 * block.nbytes / copy, "flops": 2 * side**3 / product}

    def prepare(self, function: Any, case: Case, make: Any) -> tuple[list[Any], Callable[[], Any], Callable[[], Any]]:
        """The output and the gradients, and each pass by itself. `make` turns an array into a tensor."""
        tk.seed(0)
        passes = self.timing.Passes(function, [make(array, True) for array in case.arrays])
        (out,) = passes.forward()
        backward = partial(passes.backward, [out], [make(self.sizes.normal(*out.shape, seed=9))])
        return [out, *backward()], passes.forward, backward

    def reference(self, case: Case, change: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """The results in float32, for inputs and an output gradient that `change` is applied to."""
        if self.torch and not case.is_random:  # only our own cpu kernels draw the same mask
            function, make = partial(case.theirs, self.torch), self.theirs
        else:
            function, make = case.ours, partial(self.ours, device="cpu")

        def widened(array: np.ndarray, wants_grad: bool = False) -> Any:
            return make(change(array).astype(np.float32) if array.dtype == self.sizes.dtype else array, wants_grad)

        return list(map(as_float32, self.prepare(function, case, widened)[0]))

    def kernel(self, case: Case) -> list[Row]:
        results, *passes = self.prepare(case.ours, case, self.ours)
        references = self.reference(case, np.asarray), self.reference(case, nudged)
        errors = list(map(error_of, map(as_float32, results), *references))
        runners = {OURS: passes}
        for peer in case.peers if self.torch else ():
            with self.optional(peer):
                function = self.as_peer(peer, partial(case.theirs, self.torch))
                runners[peer] = self.prepare(function, case, self.theirs)[1:]
        return [
            self.race({name: calls[index] for name, calls in runners.items()})
            | {"part": part, "bytes": case.least_bytes[index], "flops": case.flops[index], "error": np.max(error)}
            for index, (part, error) in enumerate([("forward", errors[:1]), ("backward", errors[1:])])
        ]

    def adamw(self) -> list[Row]:
        values = self.sizes.normal(self.sizes.tokens // 2, WIDTH).astype(np.float32)
        parameters = [self.ours(values, True, device) for device in (None, "cpu")]
        optimizers = [tk.nn.AdamW([parameter], lr=0.5) for parameter in parameters]
        for parameter, optimizer in zip(parameters, optimizers, strict=True):
            parameter.grad = tk.tensor(values[::-1], device=parameter.device)
            optimizer.step()
        error, calls = worst_error(*(each.numpy() for each in parameters)) / 1e-4, {OURS: optimizers[0].step}
        if self.torch:
            peer = self.theirs(values, True)
            peer.grad = self.theirs(values)
            calls["fused"] = self.torch.optim.AdamW([peer], fused=True).step
        return [self.race(calls) | {"part": "float32", "bytes": 7 * values.nbytes, "error": error}]

    def check_model(self, model: Any, ids: np.ndarray, labels: np.ndarray) -> float:
        """The loss, and the embedding's gradient, which has been through every layer. Rounding is PyTorch's own."""

        def results(loss: Any, table: Any) -> list[np.ndarray]:
            (loss * ids.size).backward()  # or float16 gradients would underflow
            return [as_float32(loss), as_float32(table.grad)[: model.config.vocabulary]]

        found = [results(model.loss(ids, labels), model.tokens.weight)]
        for dtype in tk.float32, self.sizes.dtype:
            parameters = self.their_parameters(model, dtype)
            loss = steps.their_loss(self.torch, model.config, parameters)(self.theirs(ids), self.theirs(labels))
            found.append(results(loss, parameters[steps.TABLE]))
        return np.max(list(map(partial(error_of, margin=MODEL_MARGIN), *found)))

    def their_parameters(self, model: Any, dtype: np.dtype) -> dict[str, Any]:
        return steps.their_parameters(self.torch, model, lambda x: self.theirs(x.numpy().astype(dtype)))

    def their_step(self, model: Any, batch: list[np.ndarray], wrap: Callable[..., Any]) -> Callable[[], Any]:
        """All in 16 bits, which is PyTorch at its fastest; ours also updates float32 weights and moments."""
        parameters = self.their_parameters(model, self.sizes.dtype)
        optimizer = self.torch.optim.AdamW(parameters.values(), lr=1e-4, eps=1e-4, fused=True)
        train = steps.training_step(wrap(steps.their_loss(self.torch, model.config, parameters)), optimizer)
        step = partial(train, *map(self.theirs, batch))
        for _ in range(3):  # PyTorch captures its graphs in the first calls
            step()
        return step

    def step(self, name: str) -> list[Row]:
        config, (count, length) = (steps.SMALL_MODELS if self.is_small else steps.MODELS)[name], self.step_shape
        model = tk.models.from_config(config, self.device.name, self.sizes.dtype)
        tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=(count, length + 1))
        batch, peers = [tokens[:, :-1].copy(), tokens[:, 1:].copy()], {}
        error = self.check_model(model, *(each[:1] for each in batch)) if self.torch else None
        ways = {
            "eager": lambda loss: loss,
            "compiled": self.compiled,
            "compiled with graphs": partial(self.compiled, mode="reduce-overhead"),
        }
        for peer, wrap in ways.items() if self.torch else ():
            with self.optional(peer):
                peers[peer] = self.their_step(model, batch, wrap)

        train = steps.training_step(model.loss, tk.nn.AdamW(model.parameters(), lr=1e-4))
        inputs, rows = list(map(self.ours, batch)), []
        for part, step in ("eager", train), ("replayed", tk.to_static(train, cuda_graph=True)):
            self.announce(part, False)
            with tk.tuning.use() as ran:
                losses = [step(*inputs).item() for _ in range(3)]
            row = self.race({OURS: partial(step, *inputs), **peers}, with_python=True)
            is_learning = step(*inputs).item() < losses[0] or self.is_small  # 16 bits may hide a small model's gain
            row |= {"part": part, "tokens": count * length, "variants": sorted({name for _, name in ran})}
            rows.append(row | {"error": error if is_learning and np.isfinite(losses).all() else np.nan})
        return rows

    def launches(self) -> list[Row]:
        """Python's time for a call, on arrays so small that the GPU keeps up."""
        from gpu_workloads.empty_kernel import nothing

        def calls_with(make: Any, layer_norm: Any) -> dict[str, Callable[[], Any]]:
            x, leaf = make(square := self.sizes.normal(64, 64)), make(square, True)
            return {
                "x + x": lambda: x + x,
                "x @ x": lambda: x @ x,
                "layer norm and its backward": lambda: layer_norm(leaf).backward(x),
            }

        launch = partial(self.device.launch, nothing, 1, 1, self.device.empty((1,), tk.float32))
        with self.device.capture() as graph:
            launch()
        ours = {"an empty kernel": launch, "a graph of it": graph.launch, **calls_with(self.ours, tk.ops.layer_norm)}
        theirs = calls_with(self.theirs, partial(self.torch.layer_norm, normalized_shape=[64])) if self.torch else {}
        rows = []
        for part, call in ours.items():
            runners = self.runners({OURS: call} | ({"eager": theirs[part]} if part in theirs else {}))
            seconds = {
                name: self.stopwatch.host_seconds(each, 2 if self.is_small else 100) for name, each in runners.items()
            }
            rows.append({"part": part, "seconds": seconds.pop(OURS), "peers": seconds, "variants": []})
        return rows


WORKLOADS: dict[str, Callable[[Bench], list[Row]]] = {
    **{name: lambda bench, make=make: bench.kernel(make(bench.sizes)) for name, make in CASES.items()},
    "AdamW": Bench.adamw,
    "launch": Bench.launches,
    **{name: partial(Bench.step, name=name) for name in steps.MODELS},
}


class Server:
    def __init__(self, announce: Callable[[str, bool], None]) -> None:
        self.announce, self.bench = announce, None

    def open(self, settings: dict[str, Any]) -> Bench:
        self.bench = self.bench or Bench(self.announce, settings["small"], settings["dtype"])
        return self.bench

    def forcing(self, settings: dict[str, Any]) -> Any:
        variants = tk.tuning.variants()
        return tk.tuning.use(**{family: [name, *variants.get(family, [])[:1]] for family, name in settings["use"]})

    def describe(self, settings: dict[str, Any]) -> str:
        bench = self.open(settings)
        gpu = describe_gpu(bench.device) if bench.device.card else "On the emulator: these times say nothing of a GPU."
        with self.forcing(settings):  # refuses an unknown variant before any work
            sizes = "In {}, on {:,} tokens; a step takes {} x {:,}.".format(
                bench.sizes.dtype, bench.sizes.tokens, *bench.step_shape
            )
            return f"{gpu}\n{sizes}" + (f" {bench.no_peer}." if bench.no_peer else "")

    def ceilings(self, settings: dict[str, Any]) -> dict[str, float]:
        return self.open(settings).ceilings()

    def measure(self, settings: dict[str, Any], name: str) -> dict[str, Any]:
        bench = self.open(settings)
        bench.notes = []
        if bench.torch:  # after eight compiles of one wrapper, it would silently run eagerly
            bench.torch.compiler.reset()
        with self.forcing(settings):
            rows = WORKLOADS[name](bench)
        if bench.torch and bench.torch_device == "cuda":
            bench.torch.cuda.empty_cache()
        for row in rows:
            row["error"] = None if row.get("error") is None else float(row["error"])
        return {"rows": rows, "notes": bench.notes}
