"""Arrays are seen as [outer, length, inner]. Floats are added in float64, so that a long axis loses no accuracy."""

from __future__ import annotations

import numpy as np
from numpy import uint64

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.indexing.axes import around
from toolkit.simd.jit import kernel

COLUMNS_PER_TASK = 512


@kernel
def scan(start, stop, out, x, zero, reverse):
    """A task is some columns of one outer position."""
    length, inner = x.shape[1:]
    parts, totals = -(-inner // COLUMNS_PER_TASK), np.full(COLUMNS_PER_TASK, zero)
    for task in range(start, stop):
        outer, first = uint64(task // parts), uint64(task % parts * COLUMNS_PER_TASK)
        if inner == 1:
            total = zero
            for step in range(length):
                place = uint64(length - 1 - step if reverse else step)
                total += x[outer, place, 0]
                out[outer, place, 0] = total
            continue
        columns = uint64(min(COLUMNS_PER_TASK, inner - np.int64(first)))
        totals[:columns] = zero
        for step in range(length):
            place = uint64(length - 1 - step if reverse else step)
            for column in range(columns):
                totals[column] += x[outer, place, first + column]
                out[outer, place, first + column] = totals[column]


@in_float32
def cumsum(ctx: Context, x: np.ndarray, out: np.ndarray, *, dim: int, reverse: bool = False) -> None:
    out, x, zero = around(out, dim), around(x, dim), 0 if x.dtype.kind == "i" else 0.0
    ctx.parallel(scan, len(x) * -(-x.shape[2] // COLUMNS_PER_TASK), out, x, zero, reverse, cost=3 * x.size)
