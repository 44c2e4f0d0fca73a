"""Arrays are seen as [outer, indexed axis, inner]. Neighbouring threads take neighbouring entries of the index.

Terms for one place are never added with atomics: they are sorted by place, and summed in that order.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numpy import int32, uint32

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.devices.arrays import DeviceArray, Window, flat, window
from toolkit.kernel import (
    THREADS,
    blocks_for,
    cast_like,
    copy_vector,
    device_function,
    divmod32,
    load,
    report_error,
    splat,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.embedding.selected_rows.cuda import sum_by_id
from toolkit.ops.embedding.selected_rows.ids import selected_section
from toolkit.ops.indexing.axes import BAD_INDEX, Axis, around, as_bits, is_bad, local_axis, place_on, subscripted_axes

MIN_DENSE_WIDTH = 16
"""`sum_by_id` keeps 8 bytes for each row that it writes. Beside a row this wide, that is little."""
_is_bad, _place_on = device_function(is_bad), device_function(place_on)


@device_function
def checked_place(errors, index, axis):
    if _is_bad(index, axis):
        report_error(errors, BAD_INDEX, index, axis.number, axis.length)
    return int32(_place_on(index, axis))


@device_function
def element_for(errors, index, entry, layout):
    """The flat position that an entry of `index` [outer, count, inner] names in [outer, held, inner], or EMPTY."""
    axis, count, inner = layout
    line, column = divmod32(entry, inner)
    outer, _ = divmod32(line, count)
    place = checked_place(errors, load(index, entry), axis)
    return int32(EMPTY) if place == EMPTY else int32((outer * axis.held + place) * inner + column)


def _layout(index: DeviceArray, axis: Axis) -> tuple[Axis, int, int]:
    return axis, index.shape[axis.number], math.prod(index.shape[axis.number + 1 :])


@cuda.jit
def gather_elements(errors, out, x, index, layout):
    """One thread per entry of `index`."""
    entry = thread_index()
    if entry < index.size:
        element = element_for(errors, index, entry, layout)
        store(out, entry, cast_like(out, 0) if element == EMPTY else load(x, element))


def gather(ctx: Context, x: DeviceArray, index: DeviceArray, out: DeviceArray, *, dim: int, **attrs: Any) -> None:
    layout = _layout(index, local_axis(ctx, "x", x, dim, attrs.get("lowest", 0)))
    arrays = flat(as_bits(out), as_bits(x), index)
    ctx.launch(gather_elements, blocks_for(index.size), THREADS, ctx.errors, *arrays, layout)


@cuda.jit
def claim_elements(errors, winners, index, layout):
    """One thread per entry of `index`. The last entry wins; a maximum of integers is the same in any order."""
    entry = thread_index()
    if entry < index.size:
        element = element_for(errors, index, entry, layout)
        if element != EMPTY:
            cuda.atomic.max(winners, uint32(element), int32(entry))


@cuda.jit
def put_elements(errors, out, src, index, winners, layout):
    """One thread per entry of `index`. `winners` is empty if no two entries can name one element."""
    entry = thread_index()
    if entry < index.size:
        element = element_for(errors, index, entry, layout)
        if element != EMPTY and (winners.size == 0 or load(winners, element) == entry):
            store(out, element, load(src, entry))


def _put(ctx: Context, out: DeviceArray, src: DeviceArray, index: DeviceArray, dim: int, unique: bool) -> None:
    layout, blocks = _layout(index, local_axis(ctx, "out", out, dim)), blocks_for(index.size)
    out, src, index = flat(as_bits(out), as_bits(src), index)
    winners = ctx.zeros((0 if unique else out.size,), np.int32)
    if not unique:
        ctx.launch(claim_elements, blocks, THREADS, ctx.errors, winners, index, layout)
    ctx.launch(put_elements, blocks, THREADS, ctx.errors, out, src, index, winners, layout)


def scatter(ctx: Context, x: DeviceArray, index: DeviceArray, src: DeviceArray, out: DeviceArray, *, dim: int) -> None:
    ctx.device.copy_whole(out, x)
    _put(ctx, out, src, index, dim, unique=index.shape[dim] <= 1)


@cuda.jit
def put_rows(out, sums, rows, columns):
    """One thread per element of `sums` [slots, columns]. Slot i goes to row rows[i] of `out`, unless it is EMPTY."""
    element = thread_index()
    if element < sums.size:
        slot, column = divmod32(element, columns)
        row = load(rows, slot)
        if row != EMPTY:
            store(out, row * columns + column, load(sums, element))


def _sum_rows(ctx: Context, out: DeviceArray, rows: DeviceArray, values: DeviceArray) -> None:
    """Row r of `out` becomes the sum of the rows i of `values` that have ``rows[i] == r``."""
    height, columns = out.shape
    if rows.size and (columns >= MIN_DENSE_WIDTH or height <= rows.size):
        sum_by_id(ctx, out, rows, values, selected_section(height))
        return
    ctx.fill(out, 0)
    if rows.size:
        sums, distinct = ctx.empty((rows.size, columns), out.dtype), ctx.empty(rows.shape, np.int64)
        sum_by_id(ctx, sums, rows, values, selected_section(height), distinct)
        ctx.launch(put_rows, blocks_for(sums.size), THREADS, *flat(as_bits(out), as_bits(sums), distinct), columns)


@cuda.jit
def locate_elements(errors, elements, index, layout):
    """One thread per entry of `index`."""
    entry = thread_index()
    if entry < index.size:
        store(elements, entry, element_for(errors, index, entry, layout))


def scatter_sum(
    ctx: Context, src: DeviceArray, index: DeviceArray, out: DeviceArray, *, dim: int, **attrs: Any
) -> None:
    if attrs.get("unique") or index.shape[dim] <= 1:
        ctx.fill(out, 0)
        _put(ctx, out, src, index, dim, unique=True)
        return
    elements, layout = ctx.empty((index.size,), np.int64), _layout(index, local_axis(ctx, "out", out, dim))
    ctx.launch(locate_elements, blocks_for(index.size), THREADS, ctx.errors, elements, index.reshape(-1), layout)
    _sum_rows(ctx, out.reshape(-1, 1), elements, src)


@cuda.jit
def locate_rows(errors, rows, indices, turn, axis):
    """One thread per tuple of `indices` [axes, tuples]. It takes one more axis into the tuple's flat position."""
    entry = thread_index()
    if entry < rows.size:
        row = load(rows, entry) if turn else 0
        place = checked_place(errors, load(indices, turn * rows.size + entry), axis)
        store(rows, entry, EMPTY if row == EMPTY or place == EMPTY else row * axis.held + place)


def _rows(ctx: Context, indices: DeviceArray, axes: list[Axis]) -> DeviceArray:
    """Where each tuple of indices points in the indexed axes, flat; EMPTY if that is on another device."""
    rows = ctx.empty((indices.size // len(axes),), np.int64)
    for turn, axis in enumerate(axes):
        ctx.launch(locate_rows, blocks_for(rows.size), THREADS, ctx.errors, rows, indices.reshape(-1), turn, axis)
    return rows


@functools.cache
def _copy_kernel(width: int) -> Any:
    @cuda.jit
    def copy_rows(out, x, rows, held, inner):
        """One thread per vector of `out` [outer, rows, inner]. x: [outer, held, inner]"""
        first = uint32(thread_index() * width)
        if first < out.size:
            line, column = divmod32(first, inner)
            outer, turn = divmod32(line, rows.size)
            row = load(rows, turn)
            if row == EMPTY:
                store(out, first, splat(cast_like(out, 0), width))
            else:
                copy_vector(out, first, x, (outer * held + row) * inner + column, width)

    return copy_rows


def take(ctx: Context, x: DeviceArray, indices: DeviceArray, out: DeviceArray, *, dim: int, **attrs: Any) -> None:
    rows = _rows(ctx, indices, subscripted_axes(ctx, "x", x, dim, **attrs))
    x, out = around(as_bits(x), dim, indices.shape[0]), as_bits(out).reshape(-1)
    if vector_width(x.shape[2], x.dtype) > 1:  # every dtype then shares one kernel
        x, out = x.view(np.int32), out.view(np.int32)
    _, held, inner = x.shape
    width = vector_width(inner, x.dtype)
    ctx.launch(_copy_kernel(width), blocks_for(out.size // width), THREADS, out, x.reshape(-1), rows, held, inner)


def _swapped(array: DeviceArray) -> Window:
    """[a, b, inner], seen as [b, a, inner]."""
    a, b, inner = array.shape
    return Window(array, 0, (b, a, inner), (inner, b * inner, 1))


def take_grad(
    ctx: Context, out_grad: DeviceArray, indices: DeviceArray, x_grad: DeviceArray, *, dim: int, **attrs: Any
) -> None:
    rows = _rows(ctx, indices, subscripted_axes(ctx, "x_grad", x_grad, dim, attrs["numbers"], attrs["wraps"]))
    values, x_grad = around(out_grad, dim, indices.ndim - 1), around(x_grad, dim, indices.shape[0])
    outer, held, inner = x_grad.shape
    if outer == 1 or not rows.size:
        _sum_rows(ctx, x_grad.reshape(outer * held, inner), rows, values)
        return
    # With the indexed axis first, one sort of the indices serves every outer position.
    sums = ctx.empty((held, outer, inner), x_grad.dtype)
    _sum_rows(ctx, sums.reshape(held, outer * inner), rows, ctx.device.clone(_swapped(values)))
    ctx.device.copy(window(x_grad), _swapped(sums))


@cuda.jit
def mark_classes(errors, out, index, axis):
    """One thread per index. out: [indices, classes], already zero"""
    entry = thread_index()
    if entry < index.size:
        place = checked_place(errors, load(index, entry), axis)
        if place != EMPTY:
            store(out, entry * axis.length + place, 1)


def one_hot(ctx: Context, index: DeviceArray, out: DeviceArray, *, classes: int) -> None:
    axis = local_axis(ctx, "out", out, index.ndim)
    ctx.fill(out, 0)
    ctx.launch(mark_classes, blocks_for(index.size), THREADS, ctx.errors, *flat(out, index), axis)
