"""An entry's place in a stable sort is: the entries with a smaller key, plus the equal ones that come before it.

`count_keys` finds both terms with a histogram for each tile of entries and one scan over all the histograms.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import cuda
from numpy import int32, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    blocks_for,
    device_function,
    lane_index,
    load,
    rolled,
    store,
    thread_index,
    warp_index,
)

WARPS = THREADS // WARP_SIZE
TILE = 256
"""The entries that one warp ranks."""
MAX_RUN = 40
"""Up to so many values for each thread, one block scans them all, which saves two launches."""
DIGIT_BITS = 8
DIGIT_MASK = (1 << DIGIT_BITS) - 1
WHOLE_KEY = 2**31 - 1


@device_function
def grid_warp_index():
    """This warp's position in a grid of blocks of `THREADS` threads."""
    return uint32(uint32(cuda.blockIdx.x) * WARPS + warp_index())


@device_function
def running_sum(value):
    """The sum of the values of the block's threads, up to and including this one."""
    warp_totals = cuda.shared.array(WARPS, int32)
    running, lane = value, lane_index()
    for level in range(5):
        below = cuda.shfl_up_sync(FULL_MASK, running, 1 << level)
        if lane >= 1 << level:
            running = int32(running + below)
    if lane == WARP_SIZE - 1:
        warp_totals[warp_index()] = running
    cuda.syncthreads()
    for warp in rolled(warp_index()):
        running = int32(running + warp_totals[warp])
    return running


@cuda.jit
def scan_runs(values, length):
    """One block for all the values, and a thread for each run of this length."""
    first, total = cuda.threadIdx.x * length, int32(0)
    end = min(first + length, values.size)
    for index in range(first, end):
        total = int32(total + load(values, index))
    before = int32(running_sum(total) - total)
    for index in range(first, end):
        value = load(values, index)
        store(values, index, before)
        before = int32(before + value)


@cuda.jit
def scan_blocks(values, block_totals):
    """One thread per value. It becomes the sum of the values before it in its block."""
    index = thread_index()
    value = load(values, index) if index < values.size else int32(0)
    running = running_sum(value)
    if index < values.size:
        store(values, index, running - value)
    if cuda.threadIdx.x == THREADS - 1:
        store(block_totals, cuda.blockIdx.x, running)


@cuda.jit
def add_block_starts(values, block_starts):
    index = thread_index()
    if index < values.size:
        store(values, index, load(values, index) + load(block_starts, cuda.blockIdx.x))


def exclusive_scan(ctx: Context, values: DeviceArray) -> None:
    """Replace each int32 value with the sum of those before it."""
    blocks = blocks_for(values.size)
    if 1 < blocks <= MAX_RUN:
        return ctx.launch(scan_runs, 1, THREADS, values, blocks)
    totals = ctx.empty((blocks,), np.int32)
    ctx.launch(scan_blocks, blocks, THREADS, values, totals)
    if blocks > 1:
        exclusive_scan(ctx, totals)
        ctx.launch(add_block_starts, blocks, THREADS, values, totals)


@cuda.jit
def rank_in_tiles(ranks, counts, keys, tiles, shift, mask):
    """One warp per tile, 32 entries at a time. counts[digit, tile] is the warp's own, so it needs no atomics."""
    tile, lane = grid_warp_index(), lane_index()
    if tile >= tiles:
        return
    for step in rolled(TILE // WARP_SIZE):
        entry = tile * TILE + step * WARP_SIZE + lane
        key = load(keys, entry) if entry < keys.size else int32(-1)
        digit = int32(key >> shift & mask) if key >= 0 else int32(-1)
        peers = uint32(cuda.match_any_sync(FULL_MASK, digit))
        peers_before = cuda.popc(uint32(peers & ((1 << lane) - 1)))
        seen = load(counts, digit * tiles + tile) if key >= 0 else int32(0)
        cuda.syncwarp(FULL_MASK)
        if key >= 0:
            store(ranks, entry, seen + peers_before)
            if peers_before == 0:
                store(counts, digit * tiles + tile, seen + cuda.popc(peers))
        cuda.syncwarp(FULL_MASK)


class Counted(NamedTuple):
    ranks: DeviceArray
    """For each entry, the equal keys before it in its tile."""
    starts: DeviceArray
    """Flat [key, tile]: where a tile's entries with that key start in sorted order. One more holds the total."""
    tiles: int


def count_keys(ctx: Context, keys: DeviceArray, key_count: int, shift: int = 0, mask: int = WHOLE_KEY) -> Counted:
    """Prepare `sorted_place` for int32 keys, or their digits ``key >> shift & mask``. Negative keys are left out."""
    tiles = blocks_for(keys.size, TILE)
    ranks, starts = ctx.empty(keys.shape, np.int32), ctx.zeros((key_count * tiles + 1,), np.int32)
    ctx.launch(rank_in_tiles, blocks_for(tiles, WARPS), THREADS, ranks, starts, keys, tiles, shift, mask)
    exclusive_scan(ctx, starts)
    return Counted(ranks, starts, tiles)


@device_function
def sorted_place(ranks, starts, tiles, entry, key):
    return int32(load(starts, key * tiles + uint32(entry) // uint32(TILE)) + load(ranks, entry))


@cuda.jit
def move_by_digit(new_keys, new_order, keys, order, ranks, starts, tiles, shift):
    """One thread per entry. The first pass numbers the entries."""
    entry = thread_index()
    if entry < keys.size:
        key = load(keys, entry)
        place = sorted_place(ranks, starts, tiles, entry, key >> shift & DIGIT_MASK)
        store(new_keys, place, key)
        store(new_order, place, int32(entry) if shift == 0 else load(order, entry))


def sort_keys(ctx: Context, keys: DeviceArray, largest: int) -> tuple[DeviceArray, DeviceArray]:
    """A stable radix sort of int32 keys from 0 to `largest`: the sorted keys, and the entry that each came from."""
    order = keys
    for shift in range(0, max(largest.bit_length(), 1), DIGIT_BITS):
        counted = count_keys(ctx, keys, min(largest >> shift, DIGIT_MASK) + 1, shift, DIGIT_MASK)
        moved = ctx.empty(keys.shape, np.int32), ctx.empty(keys.shape, np.int32)
        ctx.launch(move_by_digit, blocks_for(keys.size), THREADS, *moved, keys, order, *counted, shift)
        keys, order = moved
    return keys, order
