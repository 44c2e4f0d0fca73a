"""Matrix multiplication on a GPU: one tiled, pipelined kernel, on tensor cores where the dtype and the card allow."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from toolkit.jit.target import Target
from toolkit.kernel import (
    THREADS,
    WARP_SIZE,
    blocks_for,
    device_function,
    divmod32,
    fragments,
    load,
    ptx,
    rolled,
    store,
    thread_index,
    unrolled,
    warp_index,
)
from toolkit.kernel.fragments import (
    LONGEST_RUN,
    MMA_RUNS,
    QUAD,
    TENSOR_CORES,
    Multiplier,
    Runs,
    clear,
    corner_in_runs,
    fma_in_runs,
    mma_tiles,
    put,
    step_in_runs,
)
from toolkit.kernel.tiles import (
    bytes_of,
    end_of,
    fetch,
    global_tile,
    moved,
    rest_of,
    row_pitch,
    shared_start,
    shared_tile,
    transposed,
    window,
    with_whole_chunks,
    write_back,
)

BLOCK_THREADS = 4 * WARP_SIZE
TILE_ROWS_A_GROUP = 8
LEAST_SPLIT_DEPTH = 512


class Tiling(NamedTuple):
    """A block computes `rows` x `columns` of the output, `depth` products at a time, with `stages` steps in flight."""

    rows: int
    columns: int
    depth: int
    stages: int


@device_function
def locate_tile(tile_rows, tile_columns):
    """This block's matrix of the batch, and the row and column of its tile.

    Consecutive blocks go down a group of tile rows before they go across, so those that run together share their
    operands in the L2 cache.
    """
    batch, tile = divmod32(cuda.blockIdx.x, tile_rows * tile_columns)
    group, place = divmod32(tile, TILE_ROWS_A_GROUP * tile_columns)
    first = group * TILE_ROWS_A_GROUP
    column, row = divmod32(place, min(TILE_ROWS_A_GROUP, tile_rows - first))
    return np.int64(batch), first + row, np.int64(column)


@device_function
def matrix_of(array, index):
    _, rows, columns = array.shape
    return global_tile(array, index * rows * columns, rows, columns, columns)


@device_function
def fetch_step(a_tile, b_tile, a_rows, b_columns, step, offset):
    """Start copying one step's slices of a and b into the stage at `offset`."""
    start = step * a_tile.columns
    fetch(moved(a_tile, offset), rest_of(a_rows, 0, start), BLOCK_THREADS)
    fetch(moved(b_tile, offset), rest_of(b_columns, start, 0), BLOCK_THREADS)


@device_function
def add_bias(totals, bias, batch, first_column, runs):
    corner = first_column + corner_in_runs(runs)[1]
    for j in unrolled(totals.shape[1]):
        column = min(corner + step_in_runs(j, runs.columns, QUAD), bias.shape[1] - 1)
        value = load(bias, batch * bias.shape[1] + column)
        for i in unrolled(totals.shape[0]):
            totals[i, j] += value


def stored_shapes(tiling: Tiling, transpose_a: bool, transpose_b: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """One step's tiles of a and b. They lie in shared memory the same way round as in global memory."""
    rows, columns, depth, _ = tiling
    return (depth, rows) if transpose_a else (rows, depth), (columns, depth) if transpose_b else (depth, columns)


@functools.cache
def matmul_kernel(
    multiplier: Multiplier, accumulator: type, tiling: Tiling, transpose_a: bool, transpose_b: bool
) -> Any:
    ROWS, COLUMNS, DEPTH, STAGES = tiling
    A_SHAPE, B_SHAPE = stored_shapes(tiling, transpose_a, transpose_b)
    WARP_ROWS, WARP_COLUMNS = ROWS // 2, COLUMNS // 2
    FRAGMENT = fragments.fragment_shape(WARP_ROWS, WARP_COLUMNS)
    IN_FLIGHT = STAGES - 2
    ON_TENSOR_CORES = multiplier is TENSOR_CORES
    # An operand whose depth runs down its tile comes in wide loads only if a lane's rows or columns are neighbours.
    WIDE_RUNS = Runs(LONGEST_RUN if transpose_a else 1, 2 if transpose_b else LONGEST_RUN)
    RUNS = MMA_RUNS if ON_TENSOR_CORES else WIDE_RUNS

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 2))
    def matmul(a, b, bias, out, depth, steps_a_split):
        """out = a @ b + bias. A block owns a tile of `out`, a warp a quarter of that, and a thread a fragment.

        The block walks the depth. While it multiplies one step's tiles, those of later steps are on their way into
        a ring of stages in shared memory. Where the grid's y axis splits the depth, each split has its own output.
        """
        _, rows, columns = out.shape
        batch, tile_row, tile_column = locate_tile((rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS)
        row, column, split = tile_row * ROWS, tile_column * COLUMNS, cuda.blockIdx.y
        start = split * steps_a_split * DEPTH
        steps = np.int32(min(steps_a_split, (depth - start + DEPTH - 1) // DEPTH))
        a_rows = rest_of(transposed(matrix_of(a, batch), transpose_a), row, start)
        b_columns = rest_of(transposed(matrix_of(b, batch), transpose_b), start, column)

        a_tile = transposed(shared_tile(shared_start(), A_SHAPE[0], A_SHAPE[1], a), transpose_a)
        b_tile = transposed(shared_tile(end_of(a_tile), B_SHAPE[0], B_SHAPE[1], b), transpose_b)
        stage_bytes = bytes_of(a_tile) + bytes_of(b_tile)
        warp_row, warp_column = warp_index() // 2 * WARP_ROWS, warp_index() % 2 * WARP_COLUMNS
        left = window(a_tile, warp_row, 0, WARP_ROWS, DEPTH)
        right = window(b_tile, 0, warp_column, DEPTH, WARP_COLUMNS)
        totals = cuda.local.array(FRAGMENT, accumulator)
        clear(totals)

        for step in rolled(STAGES - 1):
            if step < steps:
                fetch_step(a_tile, b_tile, a_rows, b_columns, step, step * stage_bytes)
            ptx.commit_copies()

        for step in rolled(steps):
            # Past this barrier the step's tiles have arrived, and every warp is done with the stage before.
            ptx.wait_for_copies(IN_FLIGHT)
            cuda.syncthreads()
            ahead = step + STAGES - 1
            if ahead < steps:
                fetch_step(a_tile, b_tile, a_rows, b_columns, ahead, divmod32(ahead, STAGES)[1] * stage_bytes)
            ptx.commit_copies()
            offset = divmod32(step, STAGES)[1] * stage_bytes
            if ON_TENSOR_CORES:
                mma_tiles(totals, moved(left, offset), moved(right, offset))
            else:
                fma_in_runs(totals, moved(left, offset), moved(right, offset), RUNS)

        if bias.size > 0 and split == 0:
            add_bias(totals, bias, batch, column + warp_column, RUNS)

        # Fragments are scattered, so the tile is put together in shared memory and leaves in whole lines.
        result = shared_tile(shared_start(), ROWS, COLUMNS, out)
        cuda.syncthreads()
        put(rest_of(result, warp_row, warp_column), totals, RUNS)
        cuda.syncthreads()
        write_back(rest_of(matrix_of(out, split * a.shape[0] + batch), row, column), result, BLOCK_THREADS)

    return matmul


@cuda.jit(lineinfo=True)
def add_splits(out, partials):
    """One thread an element. It adds the splits in order, so unlike atomics it gives the same bits every time."""
    element = thread_index()
    if element < out.size:
        total = load(partials, element)
        for split in range(1, partials.shape[0]):
            total += load(partials, split * out.size + element)
        store(out, element, total)


def shared_bytes(tiling: Tiling, transposes: tuple[bool, bool], dtype: np.dtype, out_dtype: np.dtype) -> int:
    stage = sum(rows * row_pitch(columns, dtype.itemsize) for rows, columns in stored_shapes(tiling, *transposes))
    return max(tiling.stages * stage, tiling.rows * row_pitch(tiling.columns, out_dtype.itemsize))


def count_blocks(tiling: Tiling, target: Target, shape: tuple[int, ...], depth: int) -> tuple[int, int]:
    """The output's tiles, and the splits of the depth that it takes to give each multiprocessor two blocks."""
    batch, rows, columns = shape
    tiles = batch * blocks_for(rows, tiling.rows) * blocks_for(columns, tiling.columns)
    return tiles, max(1, min(2 * target.multiprocessors // tiles, depth // LEAST_SPLIT_DEPTH))


def choose_tiling(dtype: np.dtype, target: Target, shape: tuple[int, ...], depth: int) -> Tiling:
    """Large tiles do more arithmetic for each byte loaded. Small ones keep the card busy on small outputs."""
    if fragments.multiplier_for(dtype, target.compute_capability) is TENSOR_CORES:
        large, small = Tiling(128, 128, 64, 3), Tiling(64, 64, 64, 3)
        if target.limits.blocks_by_shared(shared_bytes(large, (False, True), dtype, dtype)) < 2:  # the widest layout
            large = large._replace(stages=2)
    elif dtype.itemsize == 8:
        return Tiling(64, 64, 16, 2)
    else:
        large, small = Tiling(128, 64, 32, 2), Tiling(64, 64, 32, 2)
    tiles, splits = count_blocks(large, target, shape, depth)
    return large if min(shape[1:]) > small.rows and tiles * splits >= target.multiprocessors else small


def gemm(ctx: Any, a: Any, b: Any, bias: Any, out: Any, transpose_a: bool, transpose_b: bool) -> None:
    """out[batch, m, n] = a @ b + bias[batch, n], where a and b may be stored transposed."""
    if out.size == 0:
        return
    depth = a.shape[1 if transpose_a else 2]
    transposes = bool(transpose_a), bool(transpose_b)
    accumulator = fragments.accumulator_for(out.dtype)
    tiling = choose_tiling(out.dtype, ctx.target, out.shape, depth)
    tiles, splits = count_blocks(tiling, ctx.target, out.shape, depth)
    steps_a_split = max(1, blocks_for(depth, splits * tiling.depth))
    splits = max(1, blocks_for(depth, steps_a_split * tiling.depth))
    partials = out if splits == 1 else ctx.empty((splits * out.shape[0], *out.shape[1:]), np.dtype(accumulator))

    multiplier = fragments.multiplier_for(out.dtype, ctx.compute_capability)
    ctx.launch(
        matmul_kernel(multiplier, accumulator, tiling, *transposes),
        (tiles, splits),
        BLOCK_THREADS,
        with_whole_chunks(ctx, a),
        with_whole_chunks(ctx, b),
        ctx.empty((0, 0), out.dtype) if bias is None else bias,  # None would compile the kernel a second time
        partials,
        depth,
        steps_a_split,
        shared_bytes=shared_bytes(tiling, transposes, out.dtype, partials.dtype),
    )
    if splits > 1:
        ctx.launch(add_splits, blocks_for(out.size), THREADS, out.reshape(-1), partials.reshape(splits, -1))
