"""What Hopper's three attention kernels share.

One block stays on each multiprocessor and takes *jobs* in turn: 128 *resident* rows of one head, past which the other
side's rows stream. A thread of warpgroup 0 loads both by TMA, and runs ahead into the next job. Warpgroups 1 and 2 own
64 rows each, and a warp 16. They do not wait for each other, so one's softmax can run under the other's products.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numba import cuda
from numpy import float32, int32, int64

from toolkit.kernel import (
    WARP_SIZE,
    device_function,
    divmod32,
    load,
    load_vector,
    rolled,
    sm90,
    store,
    vector_sum,
    warp_index,
)
from toolkit.ops.attention.cuda_scores import key_range, step_range

WARP_ROWS, GROUP_ROWS, ROWS = 16, 64, 128
CONSUMER_THREADS = 2 * sm90.WARPGROUP_SIZE
CONSUMER_WARPS = CONSUMER_THREADS // WARP_SIZE
BLOCK_THREADS = CONSUMER_THREADS + sm90.WARPGROUP_SIZE
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240
"""A thread's. Together they are the 3 x 168 with which the block starts."""
BOTH_GROUPS = 3
"""A named barrier. Each consumer warpgroup also has its own, numbered as the group is."""
VECTOR = 8


class Schedule(NamedTuple):
    """A job for each of `tiles` tiles of each head. A block takes `run` consecutive ones, 1 or 2, and then skips."""

    jobs: int
    tiles: int
    heads: int
    run: int


class Job(NamedTuple):
    batch: int32
    head: int32
    first_row: int32


@device_function
def own_jobs(schedule):
    """How many this block takes."""
    rounds, rest = divmod32(schedule.jobs, schedule.run * cuda.gridDim.x)
    return rounds * schedule.run + min(max(rest - cuda.blockIdx.x * schedule.run, 0), schedule.run)


@device_function
def locate(schedule, turn):
    """A head's tiles come last, first, last but one, and so on. Under a causal mask each pair is then equal work."""
    rounds, place = divmod32(turn, schedule.run)
    rest, position = divmod32((rounds * cuda.gridDim.x + cuda.blockIdx.x) * schedule.run + place, schedule.tiles)
    batch, head = divmod32(rest, schedule.heads)
    pair = int64(position) >> 1
    tile = pair if int64(position) & 1 else schedule.tiles - 1 - pair
    return Job(int32(batch), int32(head), int32(tile * ROWS))


@device_function
def key_steps(problem, limits, job, keys_per_step):
    """The first key that streams past a job's queries, and the number of steps."""
    first, end = step_range(*key_range(problem, limits, job.batch, job.first_row, ROWS), keys_per_step)
    return int32(first * keys_per_step), int32(end - first)


@device_function
def warp_row(group):
    """This warp's first row in the job."""
    return int64(int32((group - 1) * GROUP_ROWS + warp_index() % 4 * WARP_ROWS))


@device_function
def group_rows(tile, group):
    return tile.subtile((group - 1) * GROUP_ROWS, 0, GROUP_ROWS, tile.columns)


@device_function
def zero_non_finite(tile, keys):
    """As the portable kernels do, by both warpgroups. `keys` is laid out as the tile is, so the swizzle cancels."""
    zero = float32(0)
    for turn in rolled(tile.rows * tile.columns // (VECTOR * CONSUMER_THREADS)):
        first = (turn * CONSUMER_THREADS + cuda.threadIdx.x - sm90.WARPGROUP_SIZE) * VECTOR
        if vector_sum(load_vector(tile.elements, first, VECTOR) * zero) != zero:
            for offset in rolled(VECTOR):
                if load(tile.elements, first + offset) * zero != zero:
                    store(tile.elements, first + offset, zero)
                    if keys is not None:
                        store(keys.elements, first + offset, math.nan)
    sm90.fence_proxy_async()
    sm90.named_barrier(BOTH_GROUPS, CONSUMER_THREADS)


@device_function
def write_rows(target, batch, first_row, slot, spent_tile, acc, group):
    """The warpgroup stores its rows by TMA, by way of its part of a resident tile that it has finished with."""
    rows = group_rows(spent_tile, group)
    sm90.named_barrier(group, sm90.WARPGROUP_SIZE)
    sm90.stmatrix(rows.subtile(warp_index() % 4 * WARP_ROWS, 0, WARP_ROWS, rows.columns), acc)
    sm90.fence_proxy_async()
    sm90.named_barrier(group, sm90.WARPGROUP_SIZE)
    if cuda.threadIdx.x % sm90.WARPGROUP_SIZE == 0:
        sm90.tma_store(target, (batch, first_row + (group - 1) * GROUP_ROWS, slot, 0), rows)
        sm90.tma_store_wait()
