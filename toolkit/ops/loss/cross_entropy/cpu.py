from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.loss.cross_entropy.op import BAD_LABEL, class_settings
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel, report

RUN = 1024
"""Long rows are summed in runs. In one running sum, the terms after a large one would each be rounded away."""


@inline
def row_maximum(x, first, columns):
    """The largest entry that is not NaN. It is finite for a row of -inf, so subtracting it makes no NaN."""
    largest = simd.full(x, np.finfo(x.dtype).min)
    for column in range(0, columns, simd.lanes(x)):
        largest = simd.maximum(simd.load_part(x, first + column, columns - column, -np.inf), largest)
    return simd.max_lanes(largest)


@inline
def _sum_of_exponentials(logits, first, columns, top):
    """Summed in runs, which keeps the rounding error of a large vocabulary low."""
    total, end = 0.0, first + columns
    for run in range(first, end, RUN):
        sums = simd.full(logits, 0)
        for index in range(run, min(run + RUN, end), simd.lanes(logits)):
            simd.prefetch(logits, index + columns)
            sums += simd.exp(simd.load_part(logits, index, end - index, -np.inf) - top)
        total += simd.sum_lanes(sums)
    return total


@kernel
def check_labels(errors, labels, classes, ignore_index):
    for label in labels:
        if label != ignore_index and not 0 <= label < classes:
            report(errors, BAD_LABEL, label, classes - 1, ignore_index)


@kernel
def cross_entropy_rows(
    start, stop, logits, labels, largest, total, picked, counted, has_largest, columns, first_class, classes, ignored
):
    for row in range(start, stop):
        first, label = row * columns, labels[row]
        is_counted = label != ignored and 0 <= label < classes
        if not has_largest:
            largest[row] = row_maximum(logits, first, columns) if is_counted else np.finfo(logits.dtype).min
        # An ignored row's total is 1, all of it from the shard with class 0.
        total[row] = _sum_of_exponentials(logits, first, columns, largest[row]) if is_counted else first_class == 0
        is_here = is_counted and first_class <= label < first_class + columns
        picked[row] = logits[first + label - first_class] - largest[row] if is_here else 0
        counted[row] = is_here


@kernel
def cross_entropy_backward_rows(
    start, stop, logits, labels, largest, total_grad, picked_grad, logits_grad, columns, first_class, classes, ignored
):
    for row in range(start, stop):
        first, end, label = row * columns, (row + 1) * columns, labels[row]
        top, factor = largest[row], total_grad[row]
        is_counted = label != ignored and 0 <= label < classes
        for index in range(first, end, simd.lanes(logits)):
            grads = simd.full(logits, 0)
            if is_counted:
                grads = simd.exp(simd.load_part(logits, index, end - index, 0) - top) * factor
            simd.store_part(logits_grad, index, end - index, grads)
        if is_counted and first_class <= label < first_class + columns:
            logits_grad[first + label - first_class] += picked_grad[row]


def find_terms(ctx: Context, settings: tuple[int, ...], *arrays: Any) -> None:
    logits, labels, shift, *terms, largest = flat(*arrays)
    ctx.run(check_labels, ctx.errors, labels, *settings[-2:])
    args = (logits, labels, largest if shift is None else shift, *terms, shift is not None, *settings)
    ctx.parallel(cross_entropy_rows, labels.size, *args, cost=4 * logits.size)


def find_gradient(ctx: Context, settings: tuple[int, ...], logits: Any, labels: Any, *others: Any) -> None:
    args = (*flat(logits, labels, *others), *settings)
    ctx.parallel(cross_entropy_backward_rows, labels.size, *args, cost=4 * logits.size)


@in_float32
def forward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    find_terms(ctx, class_settings(ctx, arrays[0], **attrs), *arrays)


@in_float32
def backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    find_gradient(ctx, class_settings(ctx, arrays[0], **attrs), *arrays)
