"""What hides keys besides causality and a mask: a window, and the segments of packed sequences.

Kernels get `Limits`, or None, with which all of this compiles to nothing. For each *chunk* of 32 tokens, a *span* is
the shortest run of the other side's tokens that holds every id in the chunk's range. Tiles outside it are skipped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numpy import int32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    blocks_for,
    device_function,
    divmod32,
    lane_index,
    load,
    report_error,
    rolled,
    store,
    thread_index,
)
from toolkit.ops.attention.op import WIDE_SEGMENT
from toolkit.ops.attention.shapes import MAX_DISTANCE

CHUNK = WARP_SIZE


class Limits(NamedTuple):
    """An absent array is an empty one, so that one compiled kernel serves every mix."""

    window: int
    start: DeviceArray  # added to the causal offset
    query_ids: DeviceArray  # int32 [batch, queries]
    key_ids: DeviceArray
    key_spans: DeviceArray  # [batch, chunks of queries, 2]
    query_spans: DeviceArray  # [batch, chunks of keys, 2]


@cuda.jit
def segment_ranges(errors, narrow_ids, ranges, ids):
    """One warp per chunk: its smallest and its largest id. It also copies the ids as int32."""
    (batches, length), chunks = ids.shape, ranges.shape[1]
    number = thread_index() // WARP_SIZE
    if number >= batches * chunks:
        return
    batch, chunk = divmod32(number, chunks)
    token = chunk * CHUNK + lane_index()
    wide = load(ids, batch * length + min(token, length - 1))
    low = high = int32(wide)
    if low != wide:
        report_error(errors, WIDE_SEGMENT, wide, 0, 0)
    if token < length:
        store(narrow_ids, batch * length + token, low)
    for level in range(5):
        low = min(low, cuda.shfl_xor_sync(FULL_MASK, low, 16 >> level))
        high = max(high, cuda.shfl_xor_sync(FULL_MASK, high, 16 >> level))
    if lane_index() < 2:
        store(ranges, 2 * number + lane_index(), high if lane_index() else low)


@cuda.jit
def segment_spans(spans, own_ranges, other_ranges):
    """One thread per chunk: from the first to the last of the other side's chunks whose range overlaps its own."""
    number, others = thread_index(), other_ranges.shape[1]
    if 2 * number >= spans.size:
        return
    low, high = load(own_ranges, 2 * number), load(own_ranges, 2 * number + 1)
    row, first, end = divmod32(number, spans.shape[1])[0] * others, others, 0
    for other in rolled(others):
        if load(other_ranges, 2 * (row + other)) <= high and load(other_ranges, 2 * (row + other) + 1) >= low:
            first, end = min(first, other), other + 1
    store(spans, 2 * number, first * CHUNK)
    store(spans, 2 * number + 1, end * CHUNK)


def make_limits(ctx: Context, window: int | None, query_ids: Any, key_ids: Any, start: Any) -> Limits | None:
    if window is None and query_ids is None and start is None:
        return None
    ids = [ctx.empty((0, 0), np.int32)] * 2
    spans = [ctx.empty((0, 0, 2), np.int32)] * 2
    if query_ids is not None and query_ids.size and key_ids.size:
        ids = [ctx.empty(each.shape, np.int32) for each in (query_ids, key_ids)]
        shapes = [(each.shape[0], blocks_for(each.shape[1], CHUNK), 2) for each in ids]
        ranges, spans = ([ctx.empty(shape, np.int32) for shape in shapes] for _ in range(2))
        for narrow, found, given in zip(ids, ranges, (query_ids, key_ids), strict=True):
            blocks = blocks_for(found.size // 2 * WARP_SIZE)
            ctx.launch(segment_ranges, blocks, THREADS, ctx.errors, narrow, found, given)
        for span, own, other in zip(spans, ranges, ranges[::-1], strict=True):
            ctx.launch(segment_spans, blocks_for(span.size // 2), THREADS, span, own, other)
    start = ctx.empty((0,), np.int64) if start is None else start.reshape(1)
    return Limits(window or 2 * MAX_DISTANCE - 1, start, *ids, *spans)


@device_function
def added_offset(limits):
    if limits is None:
        return 0
    return min(max(load(limits.start, 0), -MAX_DISTANCE), MAX_DISTANCE) if limits.start.size else 0


@device_function
def within_spans(spans, batch, first_token, count, first, end):
    """Narrow the other side's tokens `first` to `end` to the spans of `count` tokens."""
    chunks = spans.shape[1]
    if chunks == 0:
        return int32(first), int32(end)
    low, high, first_chunk = int32(MAX_DISTANCE), int32(0), first_token // CHUNK
    for turn in rolled(min((count + CHUNK - 1) // CHUNK, chunks - first_chunk)):
        index = 2 * (batch * chunks + first_chunk + turn)
        low, high = min(low, load(spans, index)), max(high, load(spans, index + 1))
    return int32(max(first, low)), int32(min(end, high))
