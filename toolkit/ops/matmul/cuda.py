"""Matrix multiplication on a GPU: one tiled, pipelined kernel, on tensor cores where the dtype and the card allow."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda

from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    WARP_SIZE,
    SharedStorage,
    blocks_for,
    device_function,
    divmod32,
    fragment,
    global_tile,
    has_tensor_cores,
    load,
    load_async,
    mma,
    mma_simt,
    pad_rows,
    rolled,
    store,
    store_fragment,
    store_tile,
    thread_index,
    unrolled,
    warp_index,
)
from toolkit.ops.matmul.tilings import Tiling, choose_tiling, count_blocks, fragment_layout, shared_storage

BLOCK_THREADS = 4 * WARP_SIZE
TILE_ROWS_PER_GROUP = 8


@device_function
def locate_tile(tile_rows, tile_columns):
    """This block's matrix of the batch, and the row and column of its tile.

    Consecutive blocks go down a group of tile rows before they go across, so those that run together share their
    operands in the L2 cache.
    """
    batch, tile = divmod32(cuda.blockIdx.x, tile_rows * tile_columns)
    group, index = divmod32(tile, TILE_ROWS_PER_GROUP * tile_columns)
    first = group * TILE_ROWS_PER_GROUP
    column, row = divmod32(index, min(TILE_ROWS_PER_GROUP, tile_rows - first))
    return np.int64(batch), first + row, np.int64(column)


@device_function
def matrix_of(array, index):
    _, rows, columns = array.shape
    return global_tile(array, index * rows * columns, rows, columns, columns)


@device_function
def transposed_matrix_of(array, index):
    return matrix_of(array, index).T


@device_function
def warp_corner(acc):
    """Where this warp's quarter lies in the block's tile."""
    return warp_index() // 2 * acc.rows, warp_index() % 2 * acc.columns


@device_function
def add_bias(acc, bias, batch, first_column):
    """`first_column` is that of the block's tile."""
    corner = first_column + warp_corner(acc)[1] + acc.lane_column
    for j in unrolled(acc.shape[1]):
        column = min(corner + acc.column_offset(j), bias.shape[1] - 1)
        value = load(bias, batch * bias.shape[1] + column)
        for i in unrolled(acc.shape[0]):
            acc[i, j] += value


@functools.cache
def pipeline(smem: SharedStorage, tiling: Tiling, on_tensor_cores: bool) -> tuple[Any, Any]:
    """The two halves of a block's work, which the grouped product shares."""
    _, _, DEPTH, STAGES = tiling
    multiply_add = mma if on_tensor_cores else mma_simt

    @device_function
    def load_step(a_rows, b_columns, step):
        a_tile, b_tile = smem.ring[step]
        load_async(a_tile, a_rows.at(0, step * DEPTH), BLOCK_THREADS)
        load_async(b_tile, b_columns.at(step * DEPTH, 0), BLOCK_THREADS)

    @device_function
    def multiply_tiles(acc, a_rows, b_columns, steps):
        """While the block multiplies one step's tiles, those of later steps are on their way into a ring of stages."""
        warp_row, warp_column = warp_corner(acc)
        for step in rolled(STAGES - 1):
            if step < steps:
                load_step(a_rows, b_columns, step)
            smem.ring.commit()

        for step in rolled(steps):
            smem.ring.wait()
            if step + STAGES - 1 < steps:
                load_step(a_rows, b_columns, step + STAGES - 1)
            smem.ring.commit()
            a_tile, b_tile = smem.ring[step]
            warp_a = a_tile.subtile(warp_row, 0, acc.rows, DEPTH)
            multiply_add(acc, warp_a, b_tile.subtile(0, warp_column, DEPTH, acc.columns))

    @device_function
    def write_tile(target, acc):
        """Fragments are scattered, so the tile is put together in shared memory and leaves in whole lines."""
        warp_row, warp_column = warp_corner(acc)
        cuda.syncthreads()
        store_fragment(smem.out.subtile(warp_row, warp_column, acc.rows, acc.columns), acc)
        cuda.syncthreads()
        store_tile(target, smem.out, BLOCK_THREADS)

    return multiply_tiles, write_tile


@functools.cache
def matmul_kernel(smem: SharedStorage, tiling: Tiling, transposes: tuple[bool, bool], on_tensor_cores: bool) -> Any:
    ROWS, COLUMNS, DEPTH, _ = tiling
    WARP_ROWS, WARP_COLUMNS, ROW_RUN, COLUMN_RUN = fragment_layout(tiling, transposes, on_tensor_cores)
    multiply_tiles, write_tile = pipeline(smem, tiling, on_tensor_cores)
    a_matrix, b_matrix = (transposed_matrix_of if is_transposed else matrix_of for is_transposed in transposes)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 2))
    def matmul(a, b, bias, out, depth, steps_per_split):
        """out = a @ b + bias. A block owns a tile of `out`, a warp a quarter of that, and a thread a fragment.

        The block steps through the depth. Where the grid's y axis splits the depth, each split has its own output.
        """
        _, rows, columns = out.shape
        batch, tile_row, tile_column = locate_tile((rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS)
        row, column, split = tile_row * ROWS, tile_column * COLUMNS, cuda.blockIdx.y
        start = split * steps_per_split * DEPTH
        steps = np.int32(min(steps_per_split, (depth - start + DEPTH - 1) // DEPTH))
        acc = fragment(WARP_ROWS, WARP_COLUMNS, a, ROW_RUN, COLUMN_RUN)
        multiply_tiles(acc, a_matrix(a, batch).at(row, start), b_matrix(b, batch).at(start, column), steps)
        if bias.size > 0 and split == 0:
            add_bias(acc, bias, batch, column)
        write_tile(matrix_of(out, split * a.shape[0] + batch).at(row, column), acc)

    return matmul


@cuda.jit(lineinfo=True)
def add_splits(out, partials):
    """One thread per element. It adds the splits in order, so unlike atomics it gives the same bits every time."""
    element = thread_index()
    if element < out.size:
        acc = load(partials, element)
        for split in range(1, partials.shape[0]):
            acc += load(partials, split * out.size + element)
        store(out, element, acc)


def gemm(
    ctx: Any, a: Any, b: Any, bias: Any, out: Any, transpose_a: bool, transpose_b: bool, tiling: Tiling | None = None
) -> None:
    """out[batch, m, n] = a @ b + bias[batch, n], where a and b may be stored transposed. `out` may be wider."""
    if out.size == 0:
        return
    depth = a.shape[1 if transpose_a else 2]
    transposes = bool(transpose_a), bool(transpose_b)
    tiling = tiling or choose_tiling(a.dtype, ctx.target, out.shape, depth)
    tiles, splits = count_blocks(tiling, ctx.target, out.shape, depth)
    steps_per_split = max(1, blocks_for(depth, splits * tiling.depth))
    splits = max(1, blocks_for(depth, steps_per_split * tiling.depth))
    partials = out if splits == 1 else ctx.empty((splits * out.shape[0], *out.shape[1:]), compute_dtype(out.dtype))

    smem = shared_storage(tiling, transposes, a.dtype, partials.dtype)
    ctx.launch(
        matmul_kernel(smem, tiling, transposes, has_tensor_cores(a.dtype, ctx.compute_capability)),
        (tiles, splits),
        BLOCK_THREADS,
        pad_rows(ctx, a),
        pad_rows(ctx, b),
        ctx.empty((0, 0), a.dtype) if bias is None else bias,  # None would compile the kernel a second time
        partials,
        depth,
        steps_per_split,
        shared_bytes=smem.nbytes,
    )
    if splits > 1:
        ctx.launch(add_splits, blocks_for(out.size), THREADS, out.reshape(-1), partials.reshape(splits, -1))
