"""The split norms on the CPU; `cuda.py` has the formulas. An absent array is an empty one."""

from __future__ import annotations

import math
from typing import Any

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.norm import cpu_rows
from toolkit.ops.norm.cpu_rows import add_to, cleared_sums, inverse_deviation, or_empty
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel


@inline
def _moments_of(moments, origin, row):
    return (moments[2 * row], moments[2 * row + 1]) if origin.size else (moments.dtype.type(0), moments[row])


@inline
def _statistics(moments, origin, row, epsilon):
    """The origin, the mean as measured from it, and rstd."""
    (mean, square), zero = _moments_of(moments, origin, row), moments.dtype.type(0)
    variance = square - mean * mean
    return origin[row] if origin.size else zero, mean, inverse_deviation(zero if variance < 0 else variance, epsilon)


@kernel
def row_moments(start, stop, moments, x, origin, out_grad, scale, all_columns, order):
    columns = scale.size
    for row in range(start, stop):
        shift = origin[row] if origin.size else x.dtype.type(0)
        sums = dots = simd.full(x, 0)
        for column in range(0, columns, simd.lanes(x)):
            index, count = row * columns + column, columns - column
            d = g = simd.select(simd.lane_numbers(x) < count, simd.load_part(x, index, count, 0) - shift, 0)
            if out_grad.size:
                g = simd.load_part(out_grad, index, count, 0) * simd.load_part(scale, column, count, 0)
            sums += g
            dots += g * d
        mean, dot = simd.sum_lanes(sums) / all_columns, simd.sum_lanes(dots) / all_columns
        if origin.size:
            moments[2 * row], moments[2 * row + 1] = mean, dot
        else:
            moments[row] = mean if order == 1 else dot


@kernel
def split_norm_rows(start, stop, out, x, scale, bias, origin, moments, epsilon):
    columns = scale.size
    for row in range(start, stop):
        shift, mean, rstd = _statistics(moments, origin, row, epsilon)
        for column in range(0, columns, simd.lanes(x)):
            index, count = row * columns + column, columns - column
            x_hat = (simd.load_part(x, index, count, 0) - shift - mean) * rstd
            scaled = x_hat * simd.load_part(scale, column, count, 0) + simd.load_part(bias, column, count, 0)
            simd.store_part(out, index, count, scaled)


@kernel
def split_norm_backward_rows(
    start, stop, x_grad, task_sums, x, scale, origin, moments, out_grad, grad_moments, rows, rows_per_task, epsilon
):
    columns = scale.size
    for task in range(start, stop):
        scale_sums, bias_sums = cleared_sums(task_sums, 0, task), cleared_sums(task_sums, 1, task)
        for row in range(task * rows_per_task, min((task + 1) * rows_per_task, rows)):
            shift, mean, rstd = _statistics(moments, origin, row, epsilon)
            grad_mean, dot = _moments_of(grad_moments, origin, row)
            along_x_hat = (dot - mean * grad_mean) * rstd
            for column in range(0, columns, simd.lanes(x)):
                index, count = row * columns + column, columns - column
                x_hat = (simd.load_part(x, index, count, 0) - shift - mean) * rstd
                grad = simd.load_part(out_grad, index, count, 0)
                add_to(scale_sums, column, count, grad * x_hat)
                add_to(bias_sums, column, count, grad)
                g = grad * simd.load_part(scale, column, count, 0)
                simd.store_part(x_grad, index, count, (g - grad_mean - x_hat * along_x_hat) * rstd)


@in_float32
def moments(ctx: Context, *arrays: Any, order: int) -> None:
    *leading, columns = arrays[0].shape
    x, origin, out_grad, scale, out = flat(*arrays)
    inputs = x, or_empty(origin, x), or_empty(out_grad, x), cpu_rows.parameter(ctx, scale, 1, columns, x.dtype)
    all_columns = x.dtype.type(ctx.global_shape("x")[-1])
    ctx.parallel(row_moments, math.prod(leading), out, *inputs, all_columns, int(order), cost=x.size)


@in_float32
def forward(ctx: Context, *arrays: Any, epsilon: float) -> None:
    columns = arrays[0].shape[-1]
    x, scale, bias, origin, given, out = flat(*arrays)
    affine = cpu_rows.parameter(ctx, scale, 1, columns, x.dtype), cpu_rows.parameter(ctx, bias, 0, columns, x.dtype)
    args = (out, x, *affine, or_empty(origin, x), given, x.dtype.type(epsilon))
    ctx.parallel(split_norm_rows, x.size // columns, *args, cost=2 * x.size)


@in_float32
def backward(ctx: Context, *arrays: Any, epsilon: float) -> None:
    rows, columns = math.prod(arrays[0].shape[:-1]), arrays[0].shape[-1]
    x, scale, _, origin, *others, x_grad, scale_grad, bias_grad = flat(*arrays)
    tasks, rows_per_task = cpu_rows.split_rows(rows)
    task_sums = ctx.empty((2, tasks, columns), x.dtype)
    inputs = x, cpu_rows.parameter(ctx, scale, 1, columns, x.dtype), or_empty(origin, x), *others
    settings = rows, rows_per_task, x.dtype.type(epsilon)
    ctx.parallel(split_norm_backward_rows, tasks, x_grad, task_sums, *inputs, *settings, cost=3 * x.size)
    cpu_rows.finish_sums(ctx, task_sums, scale_grad, bias_grad)
