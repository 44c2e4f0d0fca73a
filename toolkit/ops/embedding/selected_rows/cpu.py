"""Sorting the ids makes each row's terms a *span* of the sorted order, so each row is summed and written once."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.core.widen import convert, widened
from toolkit.ops.embedding.selected_rows.ids import BAD_ID, Section, is_bad, row_in, selected_section, shard_section
from toolkit.ops.sorting.cpu import sort_keys
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel, report
from toolkit.simd.rows import copy_row, is_streamed, put, take, take_and_prefetch, zero_row

TERMS = 8
"""The rows that are read side by side and summed in a register."""
_is_bad, _row_in = inline(is_bad), inline(row_in)


@kernel
def find_rows(errors, rows, ids, section, otherwise):
    for index in range(ids.size):
        if _is_bad(ids[index], section):
            report(errors, BAD_ID, ids[index], section.height, 0)
        row = _row_in(ids[index], section)
        rows[index] = otherwise if row == EMPTY else row


def checked_rows(ctx: Context, ids: np.ndarray, section: Section, otherwise: int = EMPTY) -> np.ndarray:
    """Each id's row in the section, flat."""
    rows = ctx.empty((ids.size,), np.int32)
    ctx.run(find_rows, ctx.errors, rows, ids.reshape(-1), section, otherwise)
    return rows


@kernel
def mark_spans(starts, rows, keys, held):
    """Slot i sums the places starts[i] to starts[i + 1]. A span's slot is its row or, given `rows`, the next free."""
    slots = place = 0
    while place < keys.size and keys[place] != held:
        key = keys[place]
        if place == 0 or key != keys[place - 1]:
            slot = key
            if rows is not None:
                slot, rows[slots] = slots, key
            starts[slots : slot + 1] = place
            slots = slot + 1
        place += 1
    starts[slots:] = place
    if rows is not None:
        rows[slots:] = EMPTY


@inline
def first_slot(starts, moves):
    """The slot that is reached after reading or writing so many rows. Threads share the moves, not the slots."""
    low, high = 0, starts.size - 1
    while low < high:
        middle = (low + high) // 2
        if middle + starts[middle] < moves:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def term_at(value, order, place, column):
    later_place = min(place + TERMS, order.size - 1)
    return take_and_prefetch(value, order[np.uint64(place)], column, order[np.uint64(later_place)])


@inline
def sum_span(out, slot, value, order, begin, end, streams):
    for first in range(begin, end, TERMS):
        for column in range(0, out.shape[1], simd.lanes(out)):
            total = term_at(value, order, first, column)
            for place in range(first + 1, min(first + TERMS, end)):
                total += term_at(value, order, place, column)
            if first > begin:
                total += take(out, slot, column)
            put(out, slot, column, total, streams and end - begin <= TERMS)


@kernel
def sum_spans(start, stop, out, starts, value, order, streams):
    for slot in range(first_slot(starts, start), first_slot(starts, stop)):
        begin, end = starts[slot], starts[slot + 1]
        if end == begin:
            zero_row(out, slot, streams)
        elif end == begin + 1:
            copy_row(out, slot, value, order[begin], order[min(begin + TERMS, order.size - 1)], streams)
        else:
            sum_span(out, slot, value, order, begin, end, streams)
    simd.fence()


def sum_by_id(
    ctx: Context, out: np.ndarray, ids: np.ndarray, value: np.ndarray, section: Section, rows: Any = None
) -> None:
    """Add up the rows of `value` that have equal ids: into that row of `out` or, given `rows`, into its first slots."""
    # Ids that select nothing get a key past the last row, and so sort to the end.
    keys, order = sort_keys(ctx, checked_rows(ctx, ids, section, otherwise=section.held), section.held)
    starts = ctx.empty((len(out) + 1,), np.int32)
    ctx.run(mark_spans, starts, rows, keys, section.held)

    value = widened(ctx, value).reshape(ids.size, out.shape[1])
    sums = out if out.dtype == value.dtype else ctx.empty(out.shape, value.dtype)
    moves = len(out) + ids.size
    ctx.parallel(sum_spans, moves, sums, starts, value, order, is_streamed(sums), cost=out.size + value.size)
    if sums is not out:
        convert(ctx, out, sums)


def select(ctx: Context, ids: np.ndarray, rows: np.ndarray, **attrs: Any) -> None:
    ctx.run(find_rows, ctx.errors, rows.reshape(-1), ids.reshape(-1), selected_section(**attrs), EMPTY)


def merge(ctx: Context, ids: np.ndarray, value: np.ndarray, rows: np.ndarray, sums: np.ndarray, **attrs: Any) -> None:
    sum_by_id(ctx, sums, ids, value, selected_section(**attrs), rows)


def to_dense(ctx: Context, rows: np.ndarray, value: np.ndarray, dense: np.ndarray, **attrs: Any) -> None:
    sum_by_id(ctx, dense, rows, value, shard_section(ctx, "dense", dense, allows_empty=True))
