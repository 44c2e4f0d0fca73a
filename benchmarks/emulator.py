"""The emulator's speed with only bounds checked, against NumPy: ``python benchmarks/emulator.py``."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from agreement import worst_error

import toolkit as tk
from toolkit.devices.threads import THREADS

ROUNDS = 15


def numpy_layer_norm(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5) * scale + bias


def compare(
    label: str, limit: int, op: Callable[..., Any], reference: Callable[..., Any], dtype: Any, *shapes: Any
) -> None:
    tensors = [tk.tensor(np.random.default_rng(0).standard_normal(shape), dtype, "emulator") for shape in shapes]
    arrays = [each.numpy().astype(np.float32) for each in tensors]
    expected = reference(*arrays)
    assert worst_error(op(*tensors).numpy(), expected) <= 1e-3
    # In turns, with a few calls each, so that the threads of the other side have stopped spinning.
    calls = (lambda: op(*tensors), lambda: reference(*arrays))
    ours, theirs = np.min([[min(timeit.repeat(call, number=1, repeat=8)) for call in calls] for _ in range(ROUNDS)], 0)
    verdict = "met" if ours <= limit * theirs else "missed"
    print(f"| {label} | {1000 * ours:.1f} | {1000 * theirs:.1f} | {ours / theirs:.1f}x | at most {limit}x, {verdict} |")


if __name__ == "__main__":
    print(f"{THREADS} threads\n\n| kernel | emulated, ms | NumPy, ms | ratio | target |\n|---|--:|--:|--:|---|")
    compare("layer norm, 4096 x 768", 3, tk.ops.layer_norm, numpy_layer_norm, tk.float32, (4096, 768), 768, 768)
    compare("float16 matmul, 512^3, against float32 BLAS", 15, tk.ops.matmul, np.matmul, tk.float16, *[(512, 512)] * 2)
