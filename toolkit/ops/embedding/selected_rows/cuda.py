"""Sorting the ids makes each row's terms a *span* of the sorted order, which one thread per vector then adds up."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import int32, uint32

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    cast_like,
    device_function,
    divmod32,
    load,
    load_vector,
    report_error,
    rolled,
    splat,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.embedding.selected_rows.ids import BAD_ID, Section, is_bad, row_in, selected_section, shard_section
from toolkit.ops.sorting.cuda import exclusive_scan, sort_keys

CHUNK = 64
"""A run of this many terms of one row is summed ahead, so that a very common id does not fall to one thread."""
_is_bad, _row_in = device_function(is_bad), device_function(row_in)


@device_function
def checked_row(errors, row_id, section):
    """The id's row in the section, or EMPTY."""
    if _is_bad(row_id, section):
        report_error(errors, BAD_ID, row_id, section.height, 0)
    return int32(_row_in(row_id, section))


@cuda.jit
def find_rows(errors, rows, ids, section, otherwise):
    """One thread per id."""
    index = thread_index()
    if index < ids.size:
        row = checked_row(errors, load(ids, index), section)
        store(rows, index, otherwise if row == EMPTY else row)


def checked_rows(ctx: Context, ids: DeviceArray, section: Section, otherwise: int = EMPTY) -> DeviceArray:
    """Each id's row in the section, flat."""
    rows = ctx.empty((ids.size,), np.int32)
    ctx.launch(find_rows, blocks_for(ids.size), THREADS, ctx.errors, rows, ids.reshape(ids.size), section, otherwise)
    return rows


@device_function
def starts_span(keys, place):
    return place == 0 or load(keys, place - 1) != load(keys, place)


@cuda.jit
def flag_span_starts(flags, keys):
    place = thread_index()
    if place < keys.size:
        store(flags, place, int32(starts_span(keys, place)))


@cuda.jit
def mark_spans(spans, rows, spans_before, keys, held):
    """One thread per sorted key. A span is stored at its row or, given `rows`, in the next free slot."""
    place = thread_index()
    if place >= keys.size or load(keys, place) == held:
        return
    key, is_first = load(keys, place), starts_span(keys, place)
    slot = key
    if rows is not None:
        slot = int32(load(spans_before, place) - (0 if is_first else 1))
        if is_first:
            store(rows, slot, key)
    if is_first:
        store(spans, 2 * slot, place)
    if place + 1 == keys.size or starts_span(keys, place + 1):
        store(spans, 2 * slot + 1, place + 1)


@functools.cache
def _sum_kernels(width: int) -> tuple[Any, Any]:
    @cuda.jit
    def sum_chunks(chunk_sums, value, order, keys, held):
        """One thread per vector of a chunk of the sorted order. A chunk that mixes rows is left out."""
        first = uint32(thread_index() * width)
        if first >= chunk_sums.size:
            return
        columns = value.shape[1]
        chunk, column = divmod32(first, columns)
        key = load(keys, chunk * CHUNK)
        if key != held and key == load(keys, chunk * CHUNK + CHUNK - 1):
            total = splat(cast_like(value, 0), width)
            for term in rolled(CHUNK):
                total += load_vector(value, load(order, chunk * CHUNK + term) * columns + column, width)
            store(chunk_sums, first, total)

    @cuda.jit
    def sum_spans(out, spans, value, order, chunk_sums):
        """One thread per vector of `out`. It walks its span in order, a whole chunk at a time where it can."""
        first = uint32(thread_index() * width)
        if first >= out.size:
            return
        columns = out.shape[1]
        slot, column = divmod32(first, columns)
        span = load_vector(spans, 2 * slot, 2)
        place, stop = uint32(span[0]), uint32(span[1])
        total = splat(cast_like(out, 0), width)
        while place < stop:
            chunk, skipped = divmod32(place, CHUNK)
            if skipped == 0 and stop - place >= CHUNK:
                total += load_vector(chunk_sums, chunk * columns + column, width)
                place = uint32(place + CHUNK)
            else:
                total += load_vector(value, load(order, place) * columns + column, width)
                place = uint32(place + 1)
        store(out, first, total)

    return sum_chunks, sum_spans


def sum_by_id(
    ctx: Context, out: DeviceArray, ids: DeviceArray, value: DeviceArray, section: Section, rows: Any = None
) -> None:
    """Add up the rows of `value` that have equal ids: into that row of `out` or, given `rows`, into its first slots."""
    count, columns, blocks = ids.size, out.shape[1], blocks_for(ids.size)
    # Ids that select nothing get a key past the last row, and so sort to the end.
    keys, order = sort_keys(ctx, checked_rows(ctx, ids, section, otherwise=section.held), section.held)

    spans, spans_before = ctx.zeros((out.shape[0], 2), np.int32), None
    if rows is not None:
        spans_before = ctx.empty((count,), np.int32)
        ctx.launch(flag_span_starts, blocks, THREADS, spans_before, keys)
        exclusive_scan(ctx, spans_before)
        ctx.fill(rows, EMPTY)
    ctx.launch(mark_spans, blocks, THREADS, spans, rows, spans_before, keys, section.held)

    width, value = vector_width(columns, out.dtype), value.reshape(count, columns)
    sum_chunks, sum_spans = _sum_kernels(width)
    chunk_sums = ctx.empty((count // CHUNK, columns), compute_dtype(out.dtype))
    ctx.launch(sum_chunks, blocks_for(chunk_sums.size // width), THREADS, chunk_sums, value, order, keys, section.held)
    ctx.launch(sum_spans, blocks_for(out.size // width), THREADS, out, spans, value, order, chunk_sums)


def select(ctx: Context, ids: DeviceArray, rows: DeviceArray, **attrs: Any) -> None:
    args = (rows.reshape(-1), ids.reshape(-1), selected_section(**attrs), EMPTY)
    ctx.launch(find_rows, blocks_for(ids.size), THREADS, ctx.errors, *args)


def merge(
    ctx: Context, ids: DeviceArray, value: DeviceArray, rows: DeviceArray, sums: DeviceArray, **attrs: Any
) -> None:
    sum_by_id(ctx, sums, ids, value, selected_section(**attrs), rows)


def to_dense(ctx: Context, rows: DeviceArray, value: DeviceArray, dense: DeviceArray, **attrs: Any) -> None:
    sum_by_id(ctx, dense, rows, value, shard_section(ctx, "dense", dense, allows_empty=True))
