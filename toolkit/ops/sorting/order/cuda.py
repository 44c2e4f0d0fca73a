"""A merge sort. Blocks sort tiles of a row into *runs*, and each later pass merges the runs in pairs.

A run keeps only its first k entries, so for a small k the passes after the first have little to do. Between equal
keys the position decides, which makes the sort stable.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numpy import int32, int64, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    blocks_for,
    device_function,
    divmod32,
    load,
    rolled,
    store,
    thread_index,
)
from toolkit.ops.indexing.axes import as_bits
from toolkit.ops.sorting.order.keys import Order, key_of, order_for

TILE = 512
"""The entries that one block sorts, and its threads."""
SEGMENT = 2048
"""The entries that one warp searches for the least."""
LAST_KEY, NOWHERE = 2**63 - 1, 2**31 - 1
_key_of = device_function(key_of)


class Runs(NamedTuple):
    """How a row's sorted runs are stored: one after another, `kept` entries each, but the last may have fewer."""

    number: int
    kept: int
    stride: int
    """The entries of a row."""


def _runs(length: int, span: int, k: int) -> Runs:
    """For runs that each stand for `span` elements of the row."""
    count, kept = blocks_for(length, span), min(k, span)
    return Runs(count, kept, (count - 1) * kept + min(kept, length - (count - 1) * span))


@device_function
def comes_before(key, position, other_key, other_position):
    return (key < other_key) | ((key == other_key) & (position < other_position))


@functools.cache
def _tile_kernel(key_type: Any) -> Any:
    padding = key_type(np.iinfo(key_type).max)

    @cuda.jit
    def sort_tiles(keys, positions, x, order, levels, runs):
        """A bitonic sort. One block per `TILE` slots, which hold one or more runs of 2^levels. x: [rows, length]

        A thread keeps one slot's key and position in registers. At each step it sees those of a partner, by a shuffle
        or, if that is in another warp, through shared memory. The lower slot of the two keeps what comes first.
        """
        tile_keys, tile_positions = cuda.shared.array(TILE, key_type), cuda.shared.array(TILE, int32)
        rows, length = x.shape
        slot, span = uint32(cuda.threadIdx.x), uint32(1 << levels)
        row, run = divmod32(cuda.blockIdx.x * (TILE >> levels) + (slot >> levels), runs.number)
        rank = uint32(slot & span - 1)
        key, position = padding, int32(run * span + rank)
        if row < rows and position < length:
            key = key_type(_key_of(load(x, row * length + position), order))

        for level in rolled(levels):
            # A level's first step mirrors one sorted half onto the other, so that every pair is put rising.
            distance, flipped = int32(1 << level), int32((2 << level) - 1)
            while distance:
                if distance < WARP_SIZE:
                    other_key = cuda.shfl_xor_sync(FULL_MASK, key, flipped)
                    other_position = cuda.shfl_xor_sync(FULL_MASK, position, flipped)
                else:
                    tile_keys[slot], tile_positions[slot] = key, position
                    cuda.syncthreads()
                    partner = uint32(slot ^ flipped)
                    other_key, other_position = tile_keys[partner], tile_positions[partner]
                    cuda.syncthreads()
                if comes_before(other_key, other_position, key, position) == (slot & distance == 0):
                    key, position = other_key, other_position
                distance = flipped = int32(distance >> 1)

        place = uint32(run * runs.kept + rank)
        if row < rows and rank < runs.kept and place < runs.stride:
            store(positions, row * runs.stride + place, position)
            if runs.number > 1:
                store(keys, row * runs.stride + place, key)

    return sort_tiles


@cuda.jit
def merge_runs(new_keys, new_positions, keys, positions, runs, merged):
    """One thread per entry. It adds to its rank the entries of the other run that precede it, by a binary search."""
    entry = thread_index()
    if entry >= positions.size:
        return
    row, place = divmod32(entry, runs.stride)
    run, rank = divmod32(place, runs.kept)
    key, other_run = load(keys, entry), uint32(run ^ 1)
    begin = uint32(row * runs.stride + min(other_run * runs.kept, runs.stride))
    low, high = begin, uint32(row * runs.stride + min((other_run + 1) * runs.kept, runs.stride))
    while low < high:
        middle = uint32((low + high) >> 1)
        other_key = load(keys, middle)
        if comes_before(other_key, other_run, key, run):
            low = uint32(middle + 1)
        else:
            high = middle
    rank = uint32(rank + low - begin)
    if rank < merged.kept:
        target = uint32(row * merged.stride + (run >> 1) * merged.kept + rank)
        store(new_positions, target, load(positions, entry))
        if merged.number > 1:
            store(new_keys, target, key)


def _sort(ctx: Context, out: DeviceArray, x: DeviceArray, order: Order, k: int) -> None:
    (rows, length), key_type = x.shape, int64 if x.dtype.itemsize == 8 else int32

    def buffers(runs: Runs) -> tuple[DeviceArray, DeviceArray]:
        if runs.number == 1:
            return ctx.empty((0,), key_type), out
        return ctx.empty((rows * runs.stride,), key_type), ctx.empty((rows * runs.stride,), int64)

    levels = (min(length, TILE) - 1).bit_length()
    span = 1 << levels
    runs = _runs(length, span, k)
    entries, blocks = buffers(runs), blocks_for(rows * runs.number * span, TILE)
    ctx.launch(_tile_kernel(key_type), blocks, TILE, *entries, x, order, levels, runs)
    while runs.number > 1:
        span *= 2
        merged = _runs(length, span, k)
        new_entries = buffers(merged)
        ctx.launch(merge_runs, blocks_for(rows * runs.stride), THREADS, *new_entries, *entries, runs, merged)
        entries, runs = new_entries, merged


@cuda.jit
def find_least(keys, positions, x, origins, order, segments, lanes):
    """A group of `lanes` threads, at most a warp, per `SEGMENT` entries of a row. x: [rows, length]

    If `x` has the keys of an earlier pass, `origins` has their positions; else it is empty.
    """
    rows, length = x.shape
    group, lane = divmod32(thread_index(), lanes)
    row, segment = divmod32(group, segments)
    column, end = uint32(segment * SEGMENT + lane), uint32(min((segment + 1) * SEGMENT, length) if row < rows else 0)
    least, position = int64(LAST_KEY), int32(NOWHERE)
    while column < end:
        key = int64(_key_of(load(x, row * length + column), order))
        if comes_before(key, int32(column), least, position):
            least, position = key, int32(column)
        column = uint32(column + lanes)
    for level in rolled(5):
        if 1 << level < lanes:
            other_key = cuda.shfl_xor_sync(FULL_MASK, least, 1 << level)
            other_position = cuda.shfl_xor_sync(FULL_MASK, position, 1 << level)
            if comes_before(other_key, other_position, least, position):
                least, position = other_key, other_position
    if row < rows and lane == 0:
        store(keys, group, least)
        store(positions, group, load(origins, row * length + position) if origins.size else position)


def _search(ctx: Context, out: DeviceArray, x: DeviceArray, origins: DeviceArray, order: Order) -> None:
    rows, length = x.shape
    segments, lanes = blocks_for(length, SEGMENT), min(1 << (length - 1).bit_length(), WARP_SIZE)
    keys = ctx.empty((rows, segments), int64)
    positions = out if segments == 1 else ctx.empty((keys.size,), int64)
    ctx.launch(find_least, blocks_for(keys.size * lanes), THREADS, keys, positions, x, origins, order, segments, lanes)
    if segments > 1:
        _search(ctx, out, keys, positions, Order())


def argsort(ctx: Context, x: DeviceArray, indices: DeviceArray, *, k: int, **attrs: Any) -> None:
    out, rows, order = indices.reshape(-1), as_bits(x).reshape(-1, x.shape[-1]), order_for(x.dtype, **attrs)
    if k == 1:
        _search(ctx, out, rows, ctx.empty((0,), int64), order)
    else:
        _sort(ctx, out, rows, order, k)
