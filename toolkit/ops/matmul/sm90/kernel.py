"""Hopper's product. One block stays on each multiprocessor and takes *jobs* in turn, each a tile of the output.

Warpgroup 0 is the producer: one of its threads keeps a pipeline full by TMA, also across jobs. Warpgroups 1 and 2 are
consumers: each multiplies 64 rows of the tile by `wgmma`, and each of their warps writes its own 16.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numpy import float32, int32

from toolkit.formula.graph import Program
from toolkit.kernel import (
    FULL_MASK,
    WARP_SIZE,
    SharedStorage,
    SharedTile,
    device_function,
    divmod32,
    fragment,
    rolled,
    sm90,
    splat,
    store,
    warp_index,
)
from toolkit.ops.matmul.sm90.results import (
    STRIP,
    WARP_ROWS,
    add_bias,
    fetch_bias,
    fragment_writer,
    merge_splits,
    prefetch_inputs,
    write_sums,
)

CONSUMERS = 2
CONSUMER_THREADS = CONSUMERS * sm90.WARPGROUP_SIZE
CONSUMER_WARPS = CONSUMER_THREADS // WARP_SIZE
BLOCK_THREADS = CONSUMER_THREADS + sm90.WARPGROUP_SIZE
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""A thread's, as in CUTLASS. Together they are the 3 x 168 with which the block starts."""
GROUP_ROWS = 64
ROWS, DEPTH = CONSUMERS * GROUP_ROWS, 64
STAGES = {128: 6, 256: 4}
"""By the tile's columns: as many as shared memory holds."""
VECTOR = 8


class Job(NamedTuple):
    """Rows of one matrix of a, times columns of one of b, over the depths from `start` to `end`."""

    a_matrix: int
    row: int
    b_matrix: int  # also the row of the bias; negative for a product of zeros
    column: int
    start: int
    end: int
    out_row: int  # in all the output's matrices, one under another
    rows: int  # to write; none if it is not positive


class Config(NamedTuple):
    """What is fixed when the kernel compiles."""

    dtype: np.dtype
    columns: int
    transposes: tuple[bool, bool]
    store_width: int  # the elements of the output that a thread writes at a time
    formula: Program | None = None
    formula_inputs: int = 0  # besides the product
    summed: int = 0
    ends_inside: bool = False  # other data lies past a job's `end`, where TMA would otherwise give zeros


def operand_tiles(config: Config) -> tuple[Any, Any]:
    """A step's tiles lie the same way round as in global memory."""
    dtype, columns, (transpose_a, transpose_b), *_ = config
    a = sm90.SwizzledTile(DEPTH, ROWS, dtype).T if transpose_a else sm90.SwizzledTile(ROWS, DEPTH, dtype)
    return a, sm90.SwizzledTile(columns, DEPTH, dtype).T if transpose_b else sm90.SwizzledTile(DEPTH, columns, dtype)


@functools.cache
def shared_storage(config: Config) -> SharedStorage:
    return SharedStorage(
        ones=sm90.SwizzledTile(VECTOR, DEPTH, config.dtype).T,
        ring=sm90.Pipeline(STAGES[config.columns], *operand_tiles(config), consumers=CONSUMER_WARPS),
        strips=SharedTile(ROWS, STRIP, config.dtype),
        biases=SharedTile(CONSUMER_WARPS, config.columns, float32),
    )


@device_function
def own_jobs(jobs):
    """How many jobs this block takes: every `gridDim.x`-th."""
    return divmod32(jobs - cuda.blockIdx.x + cuda.gridDim.x - 1, cuda.gridDim.x)[0]


@device_function
def count_steps(job):
    return int32((job.end - job.start + DEPTH - 1) // DEPTH)


@device_function
def zero_depths(stored, first):
    """The consumers clear a tile that is stored as [depth, rows or columns], from depth `first` on."""
    for turn in rolled(stored.rows * stored.columns // (VECTOR * CONSUMER_THREADS)):
        vector = turn * CONSUMER_THREADS + cuda.threadIdx.x - sm90.WARPGROUP_SIZE
        if vector // VECTOR % DEPTH >= first:
            store(stored.elements, vector * VECTOR, splat(float32(0), VECTOR))


@functools.cache
def matmul_kernel(config: Config, locate: Any) -> Any:
    """`locate(problem, number)` is a device function that gives the `Job` of that number."""
    _, COLUMNS, (TRANSPOSE_A, TRANSPOSE_B), *_, FORMULA_INPUTS, SUMS_OF_B, ENDS_INSIDE = config
    smem, LANE_BIASES = shared_storage(config), COLUMNS // WARP_SIZE
    write_fragment = fragment_writer(config.dtype, config.store_width, config.formula, config.formula_inputs)

    @device_function
    def produce(a, b, job, first_step):
        for turn in rolled(count_steps(job)):
            step, depth = first_step + turn, job.start + turn * DEPTH
            a_tile, b_tile = smem.ring[step]
            barrier = smem.ring.acquire(step)
            a_index = (job.a_matrix, depth, job.row) if TRANSPOSE_A else (job.a_matrix, job.row, depth)
            b_index = (job.b_matrix, job.column, depth) if TRANSPOSE_B else (job.b_matrix, depth, job.column)
            sm90.tma_load(a_tile, a, a_index, barrier)
            sm90.tma_load(b_tile, b, b_index, barrier)

    @device_function
    def end_inside(a_tile, b_tile, depths):
        """Both operands are cleared, since 0 * NaN is not 0."""
        zero_depths(a_tile.T, depths)
        zero_depths(b_tile, depths)
        sm90.fence_proxy_async()
        sm90.named_barrier(1, CONSUMER_THREADS)

    @device_function
    def end_at_edge(a_tile, b_tile, depths):
        pass

    @device_function
    def sum_a(sums, a_rows, b_tile, part):
        sm90.wgmma(sums, a_rows, smem.ones)

    @device_function
    def sum_b(sums, a_rows, b_tile, part):
        sm90.wgmma(sums, b_tile.T.subtile(part, 0, GROUP_ROWS, DEPTH), smem.ones)

    end_early, add_to_sums = end_inside if ENDS_INSIDE else end_at_edge, sum_b if SUMS_OF_B else sum_a

    @device_function
    def multiply(acc, job, first_step, group_row, sums, part):
        """The main loop. A step's product starts before the last one is waited for, so the tensor cores never idle."""
        steps = count_steps(job)
        for turn in rolled(steps):
            step = first_step + turn
            a_tile, b_tile = smem.ring[step]
            a_rows = a_tile.subtile(group_row, 0, GROUP_ROWS, DEPTH)
            smem.ring.wait(step)
            if job.start + (turn + 1) * DEPTH > job.end:
                end_early(a_tile, b_tile, job.end - job.start - turn * DEPTH)
            if sums is not None and part >= 0:
                add_to_sums(sums, a_rows, b_tile, part)
            sm90.wgmma(acc, a_rows, b_tile)
            sm90.wgmma_wait(1)
            if turn > 0:
                smem.ring.release(step - 1)
        sm90.wgmma_wait(0, acc)
        if steps > 0:
            smem.ring.release(first_step + steps - 1)

    @device_function
    def summed_part(job, group_row):
        """Where the 64 sums that this warpgroup makes start in its tile of the operand, or -1. Each is made once."""
        if SUMS_OF_B:
            return job.row + group_row if job.row + group_row < COLUMNS else -1
        return np.int64(group_row) if job.column == 0 else -1

    @device_function
    def consume(job, number, first_step, group_row, bias, out, arrays, sums, merging):
        warp = cuda.shfl_sync(FULL_MASK, int32(warp_index() - 4), 0)  # so the assembler knows that its lanes agree
        has_bias, held = sums is None and bias.size > 0 and job.b_matrix >= 0, cuda.local.array(LANE_BIASES, float32)
        if has_bias:
            fetch_bias(held, bias, job.b_matrix, job.column)
        acc, own_sums = fragment(WARP_ROWS, COLUMNS, out), fragment(WARP_ROWS, VECTOR, out)
        row, rows = job.out_row + warp * WARP_ROWS, job.rows - warp * WARP_ROWS
        if FORMULA_INPUTS:
            prefetch_inputs(out, arrays, row, job.column, rows, acc)
        if sums is None:
            multiply(acc, job, first_step, group_row, None, -1)
            is_whole = merge_splits(merging, number, warp, acc, None)
        else:
            part = summed_part(job, group_row)
            multiply(acc, job, first_step, group_row, own_sums, part)
            sm90.wgmma_wait(0, own_sums)
            is_whole = merge_splits(merging, number, warp, acc, own_sums)
            if is_whole and part >= 0:
                first = (job.column if SUMS_OF_B else job.row) + part + warp % 4 * WARP_ROWS
                write_sums(sums, job.a_matrix, first, own_sums)
        if is_whole and rows > 0:
            if has_bias:
                add_bias(acc, held, smem.biases.row(warp))
            strip = smem.strips.subtile(warp * WARP_ROWS, 0, WARP_ROWS, STRIP)
            write_fragment(out, arrays, row, job.column, rows, acc, strip)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 1))
    def matmul_sm90(a, b, bias, out, problem, jobs, arrays, sums, merging):
        """out [rows, columns] = a @ b + bias, for tensor maps of three axes. `arrays` and `sums` are an epilogue's.

        Sums over the depth are a product with a tile of ones. They take the registers that a bias would.
        """
        if sums is not None and cuda.threadIdx.x < DEPTH:
            store(smem.ones.elements, cuda.threadIdx.x * VECTOR, splat(float32(1), VECTOR))
            sm90.fence_proxy_async()
        smem.ring.init()
        group, step = sm90.warpgroup_index(), int32(0)
        if group == 0:
            sm90.setmaxnreg_dec(PRODUCER_REGISTERS)
            if warp_index() == 0 and sm90.elect_one():
                for turn in rolled(own_jobs(jobs)):
                    job = locate(problem, turn * cuda.gridDim.x + cuda.blockIdx.x)
                    produce(a, b, job, step)
                    step = int32(step + count_steps(job))
        else:
            sm90.setmaxnreg_inc(CONSUMER_REGISTERS)
            for turn in rolled(own_jobs(jobs)):
                number = turn * cuda.gridDim.x + cuda.blockIdx.x
                job = locate(problem, number)
                consume(job, number, step, (group - 1) * GROUP_ROWS, bias, out, arrays, sums, merging)
                step = int32(step + count_steps(job))

    return matmul_sm90
