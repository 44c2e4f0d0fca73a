"""How `cpu` time and memory grow with the size of a forward and backward pass: ``python benchmarks/scaling.py``."""

import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import toolkit as tk
from toolkit.devices import get_device

WIDTH = 768
generator = np.random.default_rng(0)


def leaf(*shape: int) -> tk.Tensor:
    return tk.tensor(generator.random(shape, np.float32), device="cpu", requires_grad=True)


def mixture(x: tk.Tensor, gates: tk.Tensor) -> tk.Tensor:
    capacity = tk.ops.moe_capacity(1.25, 2, *gates.shape)
    return tk.ops.moe_combine(*tk.ops.moe_gate_dispatch(x, gates, k=2, capacity=capacity)[:3])


def lookup(count: int, height: int, width: int, sparse: bool) -> tuple[Any, ...]:
    ids = tk.tensor(generator.integers(height, size=count), device="cpu")
    return lambda table: tk.ops.embedding(ids, table, sparse=sparse), leaf(height, width)


def causal(length: int, **options: Any) -> tuple[Any, ...]:
    return lambda *qkv: tk.ops.attention(*qkv, causal=True, **options), *(leaf(1, length, 4, 64) for _ in range(3))


def dropless(tokens: int) -> tuple[Any, ...]:
    layer = tk.nn.MoE(256, 128, 64, 4, None, device="cpu", activation="swiglu")
    return lambda x, *parameters: layer(x), leaf(tokens, 256), *layer.parameters()


def fused_loss(vocabulary: int) -> tuple[Any, ...]:
    labels = tk.tensor(generator.integers(vocabulary, size=2048), device="cpu")
    return lambda x, weight: tk.ops.linear_cross_entropy(x, weight, labels), leaf(2048, 128), leaf(vocabulary, 128)


# A label, the growth of the work, the two sizes, and what makes the function and its inputs from a size.
CASES: list[tuple[str, int, tuple[int, int], Callable[[int], tuple[Any, ...]]]] = [
    ("layer norm, rows", 10, (16384, 163840), lambda rows: (tk.ops.layer_norm, leaf(rows, WIDTH), leaf(WIDTH))),
    ("causal attention, length", 100, (1638, 16384), causal),
    ("dispatch and combine, tokens", 10, (8192, 81920), lambda rows: (mixture, leaf(rows, WIDTH), leaf(rows, 16))),
    ("RMSNorm, rows", 10, (16384, 163840), lambda rows: (tk.ops.rms_norm, leaf(rows, WIDTH), leaf(WIDTH))),
    ("a window of 256, length", 10, (8192, 81920), lambda length: causal(length, window=256)),
    ("packed runs of 256, length", 10, (8192, 81920), lambda n: causal(n, segment_ids=np.arange(n)[None] // 256)),
    ("dropless layer, tokens", 10, (8192, 81920), dropless),
    ("linear cross-entropy, words", 10, (12800, 128000), fused_loss),
    ("dense embedding, ids and rows", 10, (16384, 163840), lambda count: lookup(count, 2 * count, WIDTH, False)),
    ("sparse embedding, rows", 1, (1_000_000, 10_000_000), lambda height: lookup(65536, height, 32, True)),
]


def measure(function: Callable[..., tk.Tensor], *leaves: tk.Tensor) -> np.ndarray:
    """Seconds, and the peak of bytes beyond the inputs."""
    out_grad, pool = function(*leaves).detach(), get_device("cpu").pool

    def step() -> None:
        function(*leaves).backward(out_grad)
        for each in leaves:
            each.grad = None

    start = pool.peak_bytes = pool.bytes_in_use
    # Both sizes run for a second or more. The best of a few short steps would be luckier than a long step can be.
    count = max(3, round(1 / min(timeit.repeat(step, number=1, repeat=2))))
    return np.array([timeit.timeit(step, number=count) / count, pool.peak_bytes - start])


if __name__ == "__main__":
    print("| what grows | from | to | work | time | memory |\n|---|--:|--:|--:|--:|--:|")
    for label, work, sizes, make in CASES:
        small, large = map(make, sizes)
        seconds, memory = np.median([measure(*large) / measure(*small) for _ in range(3)], axis=0)
        print(f"| {label} | {sizes[0]:,} | {sizes[1]:,} | {work}x | {seconds:.1f}x | {memory:.1f}x |", flush=True)
    start_up = min(
        timeit.repeat(lambda: subprocess.run([sys.executable, "-c", "import toolkit"], check=True), number=1)
    )
    print(f"\nStarting Python and importing toolkit: {start_up:.2f} s")
