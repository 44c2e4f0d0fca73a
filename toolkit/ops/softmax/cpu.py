from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel

RUN = 1024
"""Long rows are summed in runs. In one running sum, the terms after a large one would each be rounded away."""


@inline
def row_maximum(x, first, columns):
    """The largest entry that is not NaN. It is finite for a row of -inf, so subtracting it makes no NaN."""
    largest = simd.full(x, np.finfo(x.dtype).min)
    for column in range(0, columns, simd.lanes(x)):
        largest = simd.maximum(simd.load_part(x, first + column, columns - column, -np.inf), largest)
    return simd.max_lanes(largest)


@kernel
def softmax_rows(start, stop, x, out, columns, runs):
    """A row has `runs` whole runs. With None, short rows get a kernel that does not look for them."""
    step = simd.lanes(x)
    for first in range(start * columns, stop * columns, columns):
        end = first + columns
        largest, sums = row_maximum(x, first, columns), simd.full(x, 0)
        rest = first if runs is None else first + runs * RUN
        for index in range(rest, end, step):
            weights = simd.exp(simd.load_part(x, index, end - index, -np.inf) - largest)
            simd.store_part(out, index, end - index, weights)
            sums += weights
        if runs is not None:
            for run in range(first, rest, RUN):
                run_sums = simd.full(x, 0)
                for index in range(run, run + RUN, step):
                    weights = simd.exp(simd.load(x, index) - largest)
                    simd.store(out, index, weights)
                    run_sums += weights
                sums += run_sums
        total = simd.sum_lanes(sums)
        share = 1 / total if total != 0 else 0
        for index in range(first, end, step):
            simd.store_part(out, index, end - index, simd.load_part(out, index, end - index, 0) * share)


@kernel
def softmax_backward_rows(start, stop, out, out_grad, x_grad, columns):
    step = simd.lanes(out)
    for first in range(start * columns, stop * columns, columns):
        end, sums = first + columns, simd.full(out, 0)
        for index in range(first, end, step):
            sums += simd.load_part(out, index, end - index, 0) * simd.load_part(out_grad, index, end - index, 0)
        expected = simd.sum_lanes(sums)
        for index in range(first, end, step):
            excess = simd.load_part(out_grad, index, end - index, 0) - expected
            simd.store_part(x_grad, index, end - index, simd.load_part(out, index, end - index, 0) * excess)


@in_float32
def forward(ctx: Context, x: np.ndarray, out: np.ndarray) -> None:
    columns = x.shape[-1]
    runs = columns // RUN if columns > RUN else None
    ctx.parallel(softmax_rows, x.size // columns, *flat(x, out), columns, runs, cost=4 * x.size)


@in_float32
def backward(ctx: Context, out: np.ndarray, out_grad: np.ndarray, x_grad: np.ndarray) -> None:
    columns = out.shape[-1]
    ctx.parallel(softmax_backward_rows, out.size // columns, *flat(out, out_grad, x_grad), columns, cost=2 * out.size)
