"""The kernels go in token order, so a token's own row comes from memory once however large k is."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.moe.combine import slots as addressing
from toolkit.ops.moe.combine.slots import BAD_ROW, NO_ROW, REPEATED_ROW, Slots, as_rows, slots_of
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel, report
from toolkit.simd.rows import is_streamed, put, take, take_and_prefetch, zero_row

is_dropped, local_row = inline(addressing.is_dropped), inline(addressing.local_row)


@kernel
def locate_rows(errors, rows, used, weights, scatter_index, slots, first_token):
    """Find each pair's row in this shard, and mark it in `used` if its weight is not zero."""
    for token in range(rows.shape[0]):
        for choice in range(rows.shape[1]):
            named, weight = scatter_index[choice, token], weights[token, choice]
            row = NO_ROW if is_dropped(named, weight) else local_row(named, slots)
            if row == NO_ROW and (named != 0 or weight != 0):
                report(errors, BAD_ROW, named, first_token + token, slots.experts * slots.total)
            if used.size and row != NO_ROW and weight != 0:
                if used[row]:
                    report(errors, REPEATED_ROW, named, 0, 0)
                used[row] = 1
            rows[token, choice] = row


def locate(
    ctx: Context, weights: np.ndarray, scatter_index: np.ndarray, slots: Slots, used: np.ndarray | None = None
) -> np.ndarray:
    """[tokens, k]: each pair's local row, or NO_ROW."""
    rows, marks = ctx.empty(weights.shape, np.int32), np.empty(0, np.int32) if used is None else used
    ctx.run(locate_rows, ctx.errors, rows, marks, weights, scatter_index, slots, ctx.offset("combine_weights")[0])
    return rows


@kernel
def zero_unused_rows(start, stop, buffer, used, streams):
    for row in range(start, stop):
        if not used[row]:
            zero_row(buffer, row, streams)
    simd.fence()


def zero_unused(ctx: Context, buffer: np.ndarray, used: np.ndarray) -> None:
    ctx.parallel(zero_unused_rows, used.size, buffer, used, is_streamed(buffer), cost=buffer.size // 4)


@inline
def term_of(rows, weights, token, choice, real):
    """A choice's row and weight. The row is NO_ROW if the choice adds nothing, or lies past the last."""
    if choice >= rows.shape[1]:
        return NO_ROW, real(0)
    weight = real(1)
    if weights is not None:
        weight = real(weights[token, choice])
    return rows[token, choice] if weight != 0 else NO_ROW, weight


@inline
def row_of_next_token(rows, token, choice):
    return rows[token + 1, choice] if token + 1 < len(rows) and choice < rows.shape[1] else NO_ROW


@kernel
def gather_rows(start, stop, out, buffer, rows, weights, streams):
    """Sum each token's rows, weighted unless `weights` is None. Two at a time, so that top-2 takes one pass."""
    k = rows.shape[1]
    for token in range(start, stop):
        for choice in range(0, max(k, 1), 2):
            row, weight = term_of(rows, weights, token, choice, out.dtype.type)
            next_row, next_weight = term_of(rows, weights, token, choice + 1, out.dtype.type)
            later = row_of_next_token(rows, token, choice), row_of_next_token(rows, token, choice + 1)
            for column in range(0, out.shape[1], simd.lanes(out)):
                total = take(out, token, column) if choice else simd.full(out, 0)
                if row != NO_ROW:
                    total += weight * take_and_prefetch(buffer, row, column, later[0])
                if next_row != NO_ROW:
                    total += next_weight * take_and_prefetch(buffer, next_row, column, later[1])
                put(out, token, column, total, streams and k <= 2)
    simd.fence()


def gather(ctx: Context, out: np.ndarray, buffer: np.ndarray, rows: np.ndarray, weights: np.ndarray | None) -> None:
    args = (out, as_rows(buffer), rows, weights, is_streamed(out))
    ctx.parallel(gather_rows, len(out), *args, cost=out.size * (1 + rows.shape[1]))


@kernel
def combine_backward(start, stop, y_grad, weights_grad, y, weights, rows, out_grad, streams):
    """y_grad[row] = weight * out_grad[token], and weight_grad = dot(out_grad[token], y[row]), in one pass."""
    for token in range(start, stop):
        for choice in range(rows.shape[1]):
            row, weight, dots = rows[token, choice], weights[token, choice], simd.full(y, 0)
            if row != NO_ROW:
                later_row = row_of_next_token(rows, token, choice)
                for column in range(0, y.shape[1], simd.lanes(y)):
                    grads = take_and_prefetch(out_grad, token, column, token + 1)
                    dots += grads * take_and_prefetch(y, row, column, later_row)
                    if weight != 0:
                        put(y_grad, row, column, weight * grads, streams)
            weights_grad[token, choice] = simd.sum_lanes(dots)
    simd.fence()


@in_float32
def forward(
    ctx: Context, y: np.ndarray, weights: np.ndarray, scatter_index: np.ndarray, out: np.ndarray, **attrs: Any
) -> None:
    gather(ctx, out, y, locate(ctx, weights, scatter_index, slots_of(ctx, "y", y)), weights)


@in_float32
def backward(ctx: Context, *arrays: np.ndarray, **attrs: Any) -> None:
    y, weights, scatter_index, out_grad, y_grad, weights_grad = arrays
    slots, y, y_grad = slots_of(ctx, "y", y), as_rows(y), as_rows(y_grad)
    used = ctx.zeros(y.shape[:1], np.int32)
    rows = locate(ctx, weights, scatter_index, slots, used)
    zero_unused(ctx, y_grad, used)
    args = (y_grad, weights_grad, y, weights, rows, out_grad, is_streamed(y_grad))
    ctx.parallel(combine_backward, len(rows), *args, cost=3 * rows.size * y.shape[1])
