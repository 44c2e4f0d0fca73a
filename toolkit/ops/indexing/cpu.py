"""Arrays are seen as [outer, indexed axis, inner]. A thread owns the places that it writes, and goes in index order."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import uint64

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY, MAX_ROWS
from toolkit.core.widen import in_float32
from toolkit.ops.embedding.selected_rows.cpu import sum_by_id
from toolkit.ops.embedding.selected_rows.ids import selected_section
from toolkit.ops.indexing.axes import BAD_INDEX, Axis, around, as_bits, is_bad, local_axis, place_on, subscripted_axes
from toolkit.simd.jit import inline, kernel, report

COLUMNS_PER_TASK = 256
MIN_SORTED_WIDTH = 16
"""Rows this wide are worth sorting, so that threads can share them out."""
_is_bad, _place_on = inline(is_bad), inline(place_on)


@kernel
def check_indices(errors, index, axis):
    """One thread looks, so that the error is the first. A loop with no exit is vectorised, so that one goes ahead."""
    has_bad = False
    for entry in range(index.size):
        has_bad |= _is_bad(index[entry], axis)
    for entry in range(index.size if has_bad else 0):
        if _is_bad(index[entry], axis):
            report(errors, BAD_INDEX, index[entry], axis.number, axis.length)
            return


def _checked_axis(ctx: Context, index: np.ndarray, axis: Axis) -> Axis:
    ctx.run(check_indices, ctx.errors, index.reshape(-1), axis)
    return axis


@inline
def _read(row, index, axis, step, column):
    place = uint64(index - axis.first)  # a position before the first becomes huge
    return row[place * uint64(step) + uint64(column)] if place < uint64(axis.held) else 0


@kernel
def gather_elements(start, stop, out, x, index, axis, count, inner):
    """A task is one line of `inner` entries. The arrays are [outer, everything else]."""
    for outer in range(start // count, -(-stop // count)):
        target, source, places = out[outer], x[outer], index[outer]
        turns = range(uint64(max(start - outer * count, 0)), uint64(min(stop - outer * count, count)))
        if inner == 1:
            for turn in turns:
                target[turn] = _read(source, places[turn], axis, 1, 0)
            continue
        for turn in turns:
            for column in range(inner):
                entry = turn * uint64(inner) + uint64(column)
                target[entry] = _read(source, places[entry], axis, inner, column)


def _by_outer(dim: int, *arrays: np.ndarray) -> list[np.ndarray]:
    return [each.reshape(math.prod(each.shape[:dim]), math.prod(each.shape[dim:])) for each in arrays]


def gather(ctx: Context, x: np.ndarray, index: np.ndarray, out: np.ndarray, *, dim: int, **attrs: Any) -> None:
    axis = _checked_axis(ctx, index, local_axis(ctx, "x", x, dim, attrs.get("lowest", 0)))
    outer, count, inner = around(index, dim).shape
    arrays = _by_outer(dim, as_bits(out), as_bits(x), index)
    ctx.parallel(gather_elements, outer * count, *arrays, axis, count, inner, cost=3 * out.size)


@inline
def _write(row, index, axis, step, column, value, adds):
    place = uint64(index - axis.first)
    if place < uint64(axis.held):
        element = place * uint64(step) + uint64(column)
        row[element] = row[element] + value if adds else value


@kernel
def scatter_elements(start, stop, out, src, index, axis, count, inner, adds):
    """A task is some columns of one outer position. The arrays are [outer, everything else]."""
    parts = -(-inner // COLUMNS_PER_TASK)
    for task in range(start, stop):
        outer, first = task // parts, task % parts * COLUMNS_PER_TASK
        target, source, places = out[outer], src[outer], index[outer]
        if inner == 1:
            for turn in range(count):
                _write(target, places[turn], axis, 1, 0, source[turn], adds)
            continue
        for turn in range(count):
            for column in range(first, min(first + COLUMNS_PER_TASK, inner)):
                entry = uint64(turn * inner + column)
                _write(target, places[entry], axis, inner, column, source[entry], adds)


def _scatter(ctx: Context, out: np.ndarray, src: np.ndarray, index: np.ndarray, dim: int, adds: bool) -> None:
    axis = _checked_axis(ctx, index, local_axis(ctx, "out", out, dim))
    outer, count, inner = around(index, dim).shape
    tasks, arrays = outer * -(-inner // COLUMNS_PER_TASK), _by_outer(dim, out, src, index)
    ctx.parallel(scatter_elements, tasks, *arrays, axis, count, inner, adds, cost=3 * src.size)


def scatter(ctx: Context, x: np.ndarray, index: np.ndarray, src: np.ndarray, out: np.ndarray, *, dim: int) -> None:
    ctx.device.copy_whole(out, x)
    _scatter(ctx, as_bits(out), as_bits(src), index, dim, adds=False)


@in_float32
def scatter_sum(ctx: Context, src: np.ndarray, index: np.ndarray, out: np.ndarray, *, dim: int, **attrs: Any) -> None:
    ctx.fill(out, 0)
    _scatter(ctx, out, src, index, dim, adds=True)


@kernel
def locate(rows, index, axis, is_first):
    """Take one more axis into each flat position."""
    for entry in range(rows.size):
        row, place = 0 if is_first else rows[entry], _place_on(index[entry], axis)
        rows[entry] = EMPTY if row == EMPTY or place == EMPTY else row * axis.held + place


def _rows(ctx: Context, indices: np.ndarray, axes: list[Axis]) -> np.ndarray:
    """Where each tuple of indices points in the indexed axes, flat; EMPTY if that is on another device."""
    rows = ctx.empty((indices.size // len(axes),), np.int64)
    for turn, (index, axis) in enumerate(zip(indices.reshape(len(axes), rows.size), axes, strict=True)):
        ctx.run(locate, rows, index, _checked_axis(ctx, index, axis), turn == 0)
    return rows


@kernel
def copy_rows(start, stop, out, x, rows):
    count, inner = out.shape[1:]
    for outer in range(start // count, -(-stop // count)):
        target, source = out[outer], x[outer]
        for turn in range(uint64(max(start - outer * count, 0)), uint64(min(stop - outer * count, count))):
            row = rows[turn]
            if row == EMPTY:
                target[turn] = 0
            elif inner == 1:
                target[turn, 0] = source[uint64(row), 0]
            else:
                for column in range(inner):
                    target[turn, column] = source[uint64(row), column]


def take(ctx: Context, x: np.ndarray, indices: np.ndarray, out: np.ndarray, *, dim: int, **attrs: Any) -> None:
    rows = _rows(ctx, indices, subscripted_axes(ctx, "x", x, dim, **attrs))
    out, x = around(as_bits(out), dim, indices.ndim - 1), around(as_bits(x), dim, len(indices))
    ctx.parallel(copy_rows, len(out) * rows.size, out, x, rows, cost=2 * out.size)


@kernel
def add_rows(start, stop, out, values, rows):
    for outer in range(start, stop):
        target, source = out[outer], values[outer]
        for turn in range(rows.size):
            row = rows[turn]
            if row != EMPTY:
                for column in range(source.shape[1]):
                    target[uint64(row), column] += source[turn, column]


@in_float32
def take_grad(
    ctx: Context, out_grad: np.ndarray, indices: np.ndarray, x_grad: np.ndarray, *, dim: int, **attrs: Any
) -> None:
    rows = _rows(ctx, indices, subscripted_axes(ctx, "x_grad", x_grad, dim, attrs["numbers"], attrs["wraps"]))
    values, x_grad = around(out_grad, dim, indices.ndim - 1), around(x_grad, dim, len(indices))
    outer, held, inner = x_grad.shape
    if outer == 1 and inner >= MIN_SORTED_WIDTH and max(held, rows.size) <= MAX_ROWS:
        sum_by_id(ctx, x_grad[0], rows, values, selected_section(held))
    else:
        ctx.fill(x_grad, 0)
        ctx.parallel(add_rows, outer, x_grad, values, rows, cost=2 * values.size)


@kernel
def mark_classes(out, index, axis):
    for entry in range(index.size):
        if _place_on(index[entry], axis) != EMPTY:
            out[entry, index[entry]] = 1


def one_hot(ctx: Context, index: np.ndarray, out: np.ndarray, *, classes: int) -> None:
    axis = _checked_axis(ctx, index, local_axis(ctx, "out", out, index.ndim))
    ctx.fill(out, 0)
    ctx.run(mark_classes, out.reshape(-1, classes), index.reshape(-1), axis)
