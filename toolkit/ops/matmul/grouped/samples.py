"""The grouped products that the tuner tests and times."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit.core.variants import Sample
from toolkit.dtypes import bfloat16, float16, float32
from toolkit.ops.matmul.grouped.op import grouped_matmul_op, weights_grad_op

DTYPES = float16, bfloat16, float32
# The counts of each of the batch, the rows that hold them, k and n.
RAGGED = (
    ([[130, 0, 1, 257, 64, 0]], 470, 136, 200),
    ([[5, 140, 33], [0, 0, 190]], 190, 77, 131),
    ([[0, 0]], 40, 72, 72),
    ([[900, 3, 1500, 2049]], 4460, 1032, 1160),
)
# Groups, their mean number of rows, k and n: one of each size class.
TIMED = (64, 64, 1024, 512), (8, 2048, 1024, 2048)


def _cases() -> Iterator[tuple[str, np.dtype, np.ndarray, tuple[int, ...], int, int, bool]]:
    for dtype in DTYPES:
        for counts, rows, k, n in RAGGED:
            name = f"{dtype} counts {counts}, {k} x {n}"
            yield name, dtype, np.array(counts, np.int32), (len(counts), 1, rows), k, n, False
    for dtype in DTYPES:
        for groups, mean, k, n in TIMED:
            drawn = np.random.default_rng(0).multinomial(groups * mean, [1 / groups] * groups, 1).astype(np.int32)
            yield f"{groups} groups of about {mean}, {k} x {n}", dtype, drawn, (1, 1, groups * mean), k, n, True


def _forward(transpose: bool, x: Any, weights: Any, counts: Any, bias: Any = None) -> Any:
    return grouped_matmul_op(x, weights, counts, bias, transpose=transpose)


def _batched_forward(transpose: bool, torch: Any, x: Any, weights: Any, counts: Any) -> Any:
    """The peers take the groups as equal, which is the same work at its easiest."""
    return x.view(len(weights), -1, x.shape[-1]) @ (weights.mT if transpose else weights)


def _batched_weights_grad(torch: Any, x: Any, out_grad: Any, counts: Any) -> Any:
    x, out_grad = (each.view(counts.shape[1], -1, each.shape[-1]) for each in (x, out_grad))
    return x.mT @ out_grad


def forward_samples() -> Iterator[Sample]:
    for name, dtype, counts, rows, k, n, is_timed in _cases():
        for transpose in False, True:
            groups, flops = counts.shape[1], 2 * int(counts.sum()) * k * n
            inputs = [(*rows, k), (groups, n, k) if transpose else (groups, k, n), counts]
            bias = [] if is_timed else [(groups, n)]
            function, peer = (functools.partial(each, transpose) for each in (_forward, _batched_forward))
            label = name + ", transposed" * (transpose and not is_timed)
            yield Sample(label, function, inputs + bias, dtype, is_timed, flops=flops, peer=peer)


def weights_samples() -> Iterator[Sample]:
    for name, dtype, counts, rows, k, n, is_timed in _cases():
        inputs, flops = [(*rows, k), (*rows, n), counts], 2 * int(counts.sum()) * k * n
        yield Sample(name, weights_grad_op, inputs, dtype, is_timed, flops=flops, peer=_batched_weights_grad)
