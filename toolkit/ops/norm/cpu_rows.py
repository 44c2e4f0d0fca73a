"""The steps of a norm on one row. The norm and residual kernels are made of them.

Arrays are flat, and the row starts at `first`. Throughout, rstd = 1 / sqrt(variance + epsilon),
normal = (x - mean) * rstd, and weighted = out_grad * scale. Every pass over a row prefetches a share of a later one,
so that memory stays busy while a pass reads from the cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.ops.reduce.cpu import reduce
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline
from toolkit.simd.rows import put_flat

ENOUGH_TASKS, MAX_ROWS_PER_TASK = 16, 128
ROWS_AHEAD = 2


@inline
def inverse_deviation(variance, epsilon):
    return np.float32(1) / np.sqrt(variance + epsilon)


@inline
def _term(values, origin, offset, squared):
    return (values - origin - offset) * (values - origin - offset) if squared else values - origin


@inline
def mean_of_terms(x, first, columns, origin, offset, squared):
    """Four sums run side by side, so that an addition need not wait for the one before."""
    step = simd.lanes(x)
    sum0 = sum1 = sum2 = sum3 = simd.full(x, 0)
    whole = columns - columns % (4 * step)
    later_quarter = first + ROWS_AHEAD * columns + (columns // 4 if squared else 0)
    for index in range(first, first + whole, 4 * step):
        simd.prefetch(x, later_quarter + (index - first) // 4)
        sum0 += _term(simd.load(x, index), origin, offset, squared)
        sum1 += _term(simd.load(x, index + step), origin, offset, squared)
        sum2 += _term(simd.load(x, index + 2 * step), origin, offset, squared)
        sum3 += _term(simd.load(x, index + 3 * step), origin, offset, squared)
    for column in range(whole, columns, step):
        term = _term(simd.load_part(x, first + column, columns - column, 0), origin, offset, squared)
        sum0 += simd.select(simd.lane_numbers(x) < columns - column, term, 0)
    return simd.sum_lanes(sum0 + sum1 + (sum2 + sum3)) / x.dtype.type(columns)


@inline
def normalise(out, x, first, scale, bias, epsilon, streams):
    """Write the row of `out`, and return its mean, variance and rstd."""
    columns = scale.size
    # Measured from the row's first element, a large mean costs no precision, and a constant row is exactly zero.
    origin = x[first]
    offset = mean_of_terms(x, first, columns, origin, origin, False)
    variance = mean_of_terms(x, first, columns, origin, offset, True)
    rstd = inverse_deviation(variance, epsilon)
    mean, plain_total = origin + offset, simd.full(x, 0)
    for column in range(0, columns, simd.lanes(x)):
        count = columns - column
        simd.prefetch(x, first + ROWS_AHEAD * columns + (columns + column) // 2)
        values = simd.load_part(x, first + column, count, 0)
        plain_total += values
        normal = (values - origin - offset) * rstd
        scaled = normal * simd.load_part(scale, column, count, 0) + simd.load_part(bias, column, count, 0)
        put_flat(out, first + column, count, scaled, streams)
    # The offset is rounded as coarsely as an element, so a mean near zero is better taken from the plain sum.
    return simd.sum_lanes(plain_total) / x.dtype.type(columns) if mean * mean < variance else mean, variance, rstd


@inline
def cleared_sums(task_sums, gradient, task):
    """A pointer to a task's zeroed sums. A view would have the threads contend for its reference count."""
    _, tasks, columns = task_sums.shape
    sums = simd.pointer(task_sums, (gradient * tasks + task) * columns)
    for column in range(columns):
        sums[column] = 0
    return sums


@inline
def add_to(sums, column, count, values):
    simd.store_part(sums, column, count, simd.load_part(sums, column, count, 0) + values)


@inline
def normalise_backward(x_grad, scale_sums, bias_sums, x, out_grad, first, scale, mean, rstd, streams):
    """x_grad = rstd * (weighted - mean(weighted) - normal * mean(weighted * normal)); the sums gain this row."""
    columns, step = scale.size, simd.lanes(x)
    ones_sum = normal_sum = simd.full(x, 0)
    for column in range(0, columns, step):
        count = columns - column
        simd.prefetch(x, first + ROWS_AHEAD * columns + column)
        normal = (simd.load_part(x, first + column, count, mean) - mean) * rstd
        grad = simd.load_part(out_grad, first + column, count, 0)
        weighted = grad * simd.load_part(scale, column, count, 0)
        ones_sum += weighted
        normal_sum += weighted * normal
        add_to(scale_sums, column, count, grad * normal)
        add_to(bias_sums, column, count, grad)
    along_ones = simd.sum_lanes(ones_sum) / x.dtype.type(columns)
    along_normal = simd.sum_lanes(normal_sum) / x.dtype.type(columns)
    for column in range(0, columns, step):
        count = columns - column
        simd.prefetch(out_grad, first + ROWS_AHEAD * columns + column)
        normal = (simd.load_part(x, first + column, count, 0) - mean) * rstd
        weighted = simd.load_part(out_grad, first + column, count, 0) * simd.load_part(scale, column, count, 0)
        put_flat(x_grad, first + column, count, (weighted - along_ones - normal * along_normal) * rstd, streams)


def parameter(ctx: Context, given: np.ndarray | None, default: float, columns: int, dtype: np.dtype) -> Any:
    """An absent parameter is written out, so that one compiled kernel serves both cases."""
    if given is not None:
        return given
    filled = ctx.empty((columns,), dtype)
    ctx.fill(filled, default)
    return filled


def split_rows(rows: int) -> tuple[int, int]:
    """Tasks, and rows a task, for sums over rows. They depend on the shape alone, so the threads never change a bit."""
    rows_per_task = min(max(rows // ENOUGH_TASKS, 1), MAX_ROWS_PER_TASK)
    return -(-rows // rows_per_task), rows_per_task


def finish_sums(ctx: Context, task_sums: Any, *grads: np.ndarray | None) -> None:
    """`task_sums` is [gradients, tasks, columns]."""
    for sums, grad in zip(task_sums, grads, strict=True):
        if grad is not None:
            reduce(ctx, sums, grad, axes=(0,))


def or_empty(given: np.ndarray | None, model: np.ndarray) -> np.ndarray:
    """A flat array, which is empty if it is absent, so that one compiled kernel serves both cases."""
    return np.empty(0, model.dtype) if given is None else given
