"""A long axis is cut into segments. Their totals are found, those are scanned, and each segment starts from its own."""

from __future__ import annotations

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    blocks_for,
    cast_like,
    divmod32,
    lane_index,
    load,
    rolled,
    store,
    thread_index,
)
from toolkit.ops.indexing.axes import around

MAX_STEPS = 32
"""The elements of a segment that one thread takes."""


@cuda.jit
def scan_segments(out, x, ends, segments, lanes, steps, reverse, only_totals):
    """A group of `lanes` threads per segment of one column, `lanes` elements a step. x: [outer, length, inner]

    Along the last axis a group is up to a warp; along another it is one thread, and a warp takes neighbouring columns.
    `ends` [outer, segments, inner] has the running sum at the end of each segment. With `only_totals` it is not read,
    and `out` has its shape and gets each segment's own sum.
    """
    outers, length, inner = x.shape
    group, lane = divmod32(thread_index(), lanes)
    line, column = divmod32(group, inner)
    outer, segment = divmod32(line, segments)
    carry = cast_like(x, 0)
    if outer < outers and segment and not only_totals:
        carry = load(ends, group - inner)
    for step in rolled(steps):
        turn = uint32((segment * steps + step) * lanes + lane)
        is_real = outer < outers and turn < length
        element = uint32((outer * length + (length - 1 - turn if reverse else turn)) * inner + column)
        total = load(x, element) if is_real else cast_like(x, 0)
        if lanes > 1:
            for level in range(5):
                below = cuda.shfl_up_sync(FULL_MASK, total, 1 << level)
                if lane >= 1 << level:
                    total += below
        total += carry
        if is_real and not only_totals:
            store(out, element, total)
        carry = cuda.shfl_sync(FULL_MASK, total, lane_index() | lanes - 1)
    if only_totals and outer < outers and lane == 0:
        store(out, group, carry)


def _scan(ctx: Context, out: DeviceArray, x: DeviceArray, reverse: bool) -> None:
    outer, length, inner = x.shape
    lanes = min(1 << (length - 1).bit_length(), WARP_SIZE) if inner == 1 else 1
    steps = min(blocks_for(length, lanes), MAX_STEPS)
    segments = blocks_for(length, lanes * steps)
    blocks, layout = blocks_for(outer * segments * inner * lanes), (segments, lanes, steps, reverse)
    ends = ctx.empty((outer, segments if segments > 1 else 0, inner), compute_dtype(x.dtype))
    if segments > 1:
        totals = ctx.empty(ends.shape, ends.dtype)
        ctx.launch(scan_segments, blocks, THREADS, totals, x, ends, *layout, True)
        _scan(ctx, ends, totals, reverse=False)
    ctx.launch(scan_segments, blocks, THREADS, out, x, ends, *layout, False)


def cumsum(ctx: Context, x: DeviceArray, out: DeviceArray, *, dim: int, reverse: bool = False) -> None:
    _scan(ctx, around(out, dim), around(x, dim), reverse)
