"""An absent array reaches the kernels as an empty one, so that each is compiled once for all combinations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.dropout.cpu import BITS_PER_DRAW, global_row
from toolkit.ops.dropout.rows import global_rows
from toolkit.ops.norm import cpu_rows as steps
from toolkit.ops.norm.cpu_rows import add_to, cleared_sums, inverse_deviation, normalise, normalise_backward
from toolkit.philox import threshold
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel
from toolkit.simd.random import bits_to_mask, keep_bits


@inline
def _drop_row(out, x, bias, residual, sums, row, columns, dropping):
    """out = residual + dropout(x + bias), which `sums` gains. The backward pass has sums but no bias or residual."""
    key, first_row, layout, first_column, limit, keep_scale = dropping
    first, row_in_whole = row * columns, global_row(row, first_row, layout)
    for drawn in range(0, columns, BITS_PER_DRAW):
        bits = keep_bits(key, row_in_whole, first_column + drawn, limit) if key.size else -1
        for column in range(drawn, min(drawn + BITS_PER_DRAW, columns), simd.lanes(x)):
            count = columns - column
            values = simd.load_part(x, first + column, count, 0)
            if bias is not None and bias.size:
                values += simd.load_part(bias, column, count, 0)
            values = simd.select(bits_to_mask(x, bits >> (column - drawn)), values * keep_scale, 0)
            if residual is not None and residual.size:
                values += simd.load_part(residual, first + column, count, 0)
            if sums is not None:
                add_to(sums, column, count, values)
            simd.store_part(out, first + column, count, values)


@kernel
def residual_rows(start, stop, x, bias, residual, scale, shift, out, summed, mean, variance, epsilon, dropping):
    columns = scale.size
    target = summed if summed.size else out
    for row in range(start, stop):
        _drop_row(target, x, bias, residual, None, row, columns, dropping)
        if summed.size:
            mean[row], variance[row], _ = normalise(out, summed, row * columns, scale, shift, epsilon, False)


@kernel
def residual_backward_rows(
    start,
    stop,
    out_grad,
    scale,
    summed,
    mean,
    variance,
    later_grad,
    x_grad,
    grad,
    task_sums,
    rows_per_task,
    epsilon,
    dropping,
):
    """A task takes a run of rows, and sums their parameter gradients on its own.

    `grad` is the gradient of the sum: an output after a layer norm, and otherwise out_grad itself. It gains
    `later_grad`, from the sum's other uses.
    """
    columns = scale.size
    for task in range(start, stop):
        bias_sums = cleared_sums(task_sums, 0, task)
        scale_sums, shift_sums = cleared_sums(task_sums, 1, task), cleared_sums(task_sums, 2, task)
        for row in range(task * rows_per_task, min((task + 1) * rows_per_task, grad.size // columns)):
            if summed.size:
                first, rstd = row * columns, inverse_deviation(variance[row], epsilon)
                normalise_backward(grad, scale_sums, shift_sums, summed, out_grad, first, scale, mean[row], rstd, False)
            for index in range(row * columns, min((row + 1) * columns, later_grad.size), simd.lanes(grad)):
                count = (row + 1) * columns - index
                simd.prefetch(later_grad, index + steps.ROWS_AHEAD * columns)
                add_to(grad, index, count, simd.load_part(later_grad, index, count, 0))
            if x_grad.size:
                _drop_row(x_grad, grad, None, None, bias_sums, row, columns, dropping)


def _settings(
    ctx: Context, x: np.ndarray, key: Any, rate: float = 0.0, keep_scale: float = 1.0, epsilon: float | None = None
) -> tuple[Any, ...]:
    rows = global_rows(ctx, ctx.op.inputs[0], x.shape)
    place = (rows.first, np.array([rows.sizes, rows.strides], np.int64), rows.first_column)
    dropping = (*_or_empty(np.dtype(np.int64), key), *place, threshold(rate), x.dtype.type(keep_scale))
    return x.dtype.type(epsilon or 0), dropping


def _or_empty(dtype: np.dtype, *arrays: Any) -> list[np.ndarray]:
    return [np.empty(0, dtype) if array is None else array for array in flat(*arrays)]


def add_and_normalise(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    x, bias, residual, key, scale, shift, *outputs = arrays
    columns = x.shape[-1]
    scale, shift = steps.parameter(ctx, scale, 1, columns, x.dtype), steps.parameter(ctx, shift, 0, columns, x.dtype)
    args = (*_or_empty(x.dtype, x, bias, residual, scale, shift, *outputs), *_settings(ctx, x, key, **attrs))
    ctx.parallel(residual_rows, x.size // columns, *args, cost=6 * x.size)


def gradients(ctx: Context, later_grad: Any, *arrays: Any, **attrs: Any) -> None:
    out_grad, _, key, scale, _, summed, mean, variance, x_grad, bias_grad, summed_grad, *ln_grads = arrays
    columns, dtype = out_grad.shape[-1], out_grad.dtype
    scale = steps.parameter(ctx, scale, 1, columns, dtype)
    tasks, rows_per_task = steps.split_rows(math.prod(out_grad.shape[:-1]))
    task_sums = ctx.empty((3, tasks, columns), dtype)
    grad = out_grad if summed is None else summed_grad
    args = _or_empty(dtype, out_grad, scale, summed, mean, variance, later_grad, x_grad, grad)
    settings = (rows_per_task, *_settings(ctx, out_grad, key, **attrs))
    ctx.parallel(residual_backward_rows, tasks, *args, task_sums, *settings, cost=6 * out_grad.size)
    steps.finish_sums(ctx, task_sums, bias_grad, *ln_grads)


forward = in_float32(add_and_normalise)


@in_float32
def backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    gradients(ctx, None, *arrays, **attrs)
