"""RMSNorm on the CPU; `cuda.py` has the formulas. Each pass over a row prefetches a share of a later one."""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.dtypes import HALVES
from toolkit.ops.norm import cpu_rows
from toolkit.ops.norm.cpu_rows import ROWS_AHEAD, add_to, cleared_sums, inverse_deviation, mean_of_terms
from toolkit.simd import vectors as simd
from toolkit.simd.jit import kernel
from toolkit.simd.rows import is_streamed, put_flat


@kernel
def rms_norm_rows(start, stop, out, summed, x, residual, scale, epsilon, streams):
    """Without a residual, `summed` is x itself."""
    columns, step, zero = scale.size, simd.lanes(x), x.dtype.type(0)
    for first in range(start * columns, stop * columns, columns):
        end = first + columns
        if residual.size:
            for index in range(first, end, step):
                total = simd.load_part(x, index, end - index, 0) + simd.load_part(residual, index, end - index, 0)
                simd.store_part(summed, index, end - index, total)
        rstd = inverse_deviation(mean_of_terms(summed, first, columns, zero, zero, True), epsilon)
        for column in range(0, columns, step):
            count = columns - column
            simd.prefetch(x, first + ROWS_AHEAD * columns + column)
            x_hat = simd.load_part(summed, first + column, count, 0) * rstd
            put_flat(out, first + column, count, x_hat * simd.load_part(scale, column, count, 0), streams)
    simd.fence()


@kernel
def rms_norm_backward_rows(
    start, stop, x_grad, task_sums, x, scale, out_grad, summed_grad, task_size, epsilon, streams
):
    """A task takes a run of rows, and sums their part of scale's gradient on its own."""
    columns, step, real = scale.size, simd.lanes(x), x.dtype.type
    for task in range(start, stop):
        scale_sums = cleared_sums(task_sums, 0, task)
        for first in range(task * task_size, min((task + 1) * task_size, x.size), columns):
            squares = dots = simd.full(x, 0)
            for column in range(0, columns, step):
                index, count = first + column, columns - column
                simd.prefetch(x, index + ROWS_AHEAD * columns)
                own = simd.load_part(x, index, count, 0)
                squares += own * own
                dots += own * (simd.load_part(out_grad, index, count, 0) * simd.load_part(scale, column, count, 0))
            rstd = inverse_deviation(simd.sum_lanes(squares) / real(columns), epsilon)
            along_x_hat = simd.sum_lanes(dots) / real(columns) * rstd
            for column in range(0, columns, step):
                index, count = first + column, columns - column
                simd.prefetch(out_grad, index + ROWS_AHEAD * columns)
                x_hat, grad = simd.load_part(x, index, count, 0) * rstd, simd.load_part(out_grad, index, count, 0)
                add_to(scale_sums, column, count, grad * x_hat)
                total = (grad * simd.load_part(scale, column, count, 0) - x_hat * along_x_hat) * rstd
                if summed_grad.size:
                    total += simd.load_part(summed_grad, index, count, 0)
                put_flat(x_grad, index, count, total, streams)
    simd.fence()


def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-6, in_stream: bool = False) -> None:
    x, scale, residual, out, summed = arrays
    if in_stream and (residual is None or x.dtype in HALVES):
        ctx.device.copy_whole(summed, x)
        if residual is not None:
            ctx.device.accumulate(summed, residual)
        arrays = summed, scale, None, out, None
    _forward(ctx, *arrays, epsilon=epsilon)


@in_float32
def _forward(ctx: Context, *arrays: Any, epsilon: float) -> None:
    columns, streams = arrays[0].shape[-1], is_streamed(arrays[0])
    x, scale, residual, out, summed = flat(*arrays)
    scale = cpu_rows.parameter(ctx, scale, 1, columns, x.dtype)
    args = (out, x if summed is None else summed, x, cpu_rows.or_empty(residual, x), scale)
    ctx.parallel(rms_norm_rows, x.size // columns, *args, x.dtype.type(epsilon), streams, cost=2 * x.size)


@in_float32
def backward(ctx: Context, *arrays: Any, epsilon: float = 1e-6) -> None:
    columns, streams = arrays[0].shape[-1], is_streamed(arrays[0])
    x, scale, out_grad, summed_grad, x_grad, scale_grad = flat(*arrays)
    tasks, rows_per_task = cpu_rows.split_rows(x.size // columns)
    task_sums = ctx.empty((1, tasks, columns), x.dtype)
    inputs = x, cpu_rows.parameter(ctx, scale, 1, columns, x.dtype), out_grad, cpu_rows.or_empty(summed_grad, x)
    settings = rows_per_task * columns, x.dtype.type(epsilon), streams
    ctx.parallel(rms_norm_backward_rows, tasks, x_grad, task_sums, *inputs, *settings, cost=3 * x.size)
    cpu_rows.finish_sums(ctx, task_sums, scale_grad)
