"""Matrix multiplication on a GPU: one tiled, pipelined kernel, on tensor cores where the dtype and the card allow."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda

from toolkit.dtypes import compute_dtype
from toolkit.formula.graph import Program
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
    load_vector,
    make_vector,
    mma,
    mma_simt,
    pad_rows,
    prefetch,
    rolled,
    store,
    store_fragment,
    store_tile,
    thread_index,
    unrolled,
    vector_width,
    warp_index,
)
from toolkit.ops.matmul.cuda_epilogue import finish_separately, formula_arrays, row_summer, tile_writer
from toolkit.ops.matmul.epilogue import Epilogue
from toolkit.ops.matmul.tilings import (
    MAX_MERGED_SPLITS,
    Tiling,
    choose_tiling,
    count_blocks,
    fragment_layout,
    shared_storage,
)
from toolkit.ops.reduce.cuda_last_block import is_last_block

WARPS = 4
BLOCK_THREADS = WARPS * WARP_SIZE
TILE_ROWS_PER_GROUP = 8


@device_function
def locate_tile(number, tile_rows, tile_columns):
    """A tile's matrix of the batch, and its row and column.

    Consecutive tiles go down a group of tile rows before they go across, so those that run together share their
    operands in the L2 cache.
    """
    batch, tile = divmod32(number, tile_rows * tile_columns)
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


@device_function
def stage_tile(tile, acc):
    """Fragments are scattered, so the tile is put together in shared memory and leaves in whole lines."""
    warp_row, warp_column = warp_corner(acc)
    cuda.syncthreads()
    store_fragment(tile.subtile(warp_row, warp_column, acc.rows, acc.columns), acc)
    cuda.syncthreads()


@device_function
def merge_splits(acc, rows, partials, arrivals):
    """True in the last of a tile's blocks to finish, whose fragments then hold the sum of all, added in order.

    `partials` has a tile for each block, laid out as the threads hold it. The output has `rows` from the tile's first.
    """
    size, splits = acc.shape[0] * acc.shape[1] * BLOCK_THREADS, cuda.gridDim.y
    own = cuda.blockIdx.x * splits * size + cuda.threadIdx.x * 4
    own_rows = rows - warp_corner(acc)[0] - acc.lane_row
    for i in unrolled(acc.shape[0]):
        for run in unrolled(acc.shape[1] // 4):
            j = 4 * run
            if acc.row_offset(i) < own_rows:
                place = own + cuda.blockIdx.y * size + (i * acc.shape[1] + j) * BLOCK_THREADS
                store(partials, place, make_vector(acc[i, j], acc[i, j + 1], acc[i, j + 2], acc[i, j + 3]))
            acc[i, j] = acc[i, j + 1] = acc[i, j + 2] = acc[i, j + 3] = 0
    if not is_last_block(arrivals, cuda.blockIdx.x, splits):
        return False
    for split in rolled(splits):
        for i in unrolled(acc.shape[0]):
            if acc.row_offset(i) < own_rows:
                for run in unrolled(acc.shape[1] // 4):
                    j = 4 * run
                    terms = load_vector(partials, own + split * size + (i * acc.shape[1] + j) * BLOCK_THREADS, 4)
                    for k in unrolled(4):
                        acc[i, j + k] += terms[k]
    return True


@device_function
def merge_sums(sums, split_sums, first, count):
    """`split_sums` has a copy of `sums` for each split. A thread adds them for one of `count` elements from `first`."""
    if cuda.threadIdx.x < count:
        acc = load(split_sums, first + cuda.threadIdx.x)
        for split in rolled(cuda.gridDim.y - 1):
            acc += load(split_sums, (split + 1) * sums.size + first + cuda.threadIdx.x)
        store(sums, first + cuda.threadIdx.x, acc)


@functools.cache
def pipeline(smem: SharedStorage, tiling: Tiling, on_tensor_cores: bool, summed: int = 0) -> tuple[Any, Any]:
    """The two halves of a block's work, which the grouped product shares."""
    _, _, DEPTH, STAGES = tiling
    multiply_add = mma if on_tensor_cores else mma_simt

    WARP_SUMS = tiling[summed] // WARPS
    _, add_rows, _ = row_summer(WARP_SUMS)

    @device_function
    def add_rows_of_a(sums, a_tile, b_tile):
        add_rows(sums, a_tile.T.subtile(0, warp_index() * WARP_SUMS, DEPTH, WARP_SUMS))

    @device_function
    def add_rows_of_b(sums, a_tile, b_tile):
        add_rows(sums, b_tile.subtile(0, warp_index() * WARP_SUMS, DEPTH, WARP_SUMS))

    add_to_sums = add_rows_of_b if summed else add_rows_of_a

    @device_function
    def load_step(a_rows, b_columns, step):
        a_tile, b_tile = smem.ring[step]
        load_async(a_tile, a_rows.at(0, step * DEPTH), BLOCK_THREADS)
        load_async(b_tile, b_columns.at(step * DEPTH, 0), BLOCK_THREADS)

    @device_function
    def multiply_tiles(acc, a_rows, b_columns, steps, sums=None, has_sums=False):
        """While the block multiplies one step's tiles, those of later steps are on their way into a ring of stages.

        If it `has_sums`, each warp also sums a quarter of one operand over the depth.
        """
        warp_row, warp_column = warp_corner(acc)
        for step in rolled(STAGES - 1):
            if step < steps:
                load_step(a_rows, b_columns, step)
            smem.ring.commit()

        for step in rolled(steps):
            smem.ring.wait()
            ahead = step + STAGES - 1
            sources = a_rows.at(0, ahead * DEPTH), b_columns.at(ahead * DEPTH, 0)
            copies = prefetch(smem.ring[ahead], sources, BLOCK_THREADS, ahead < steps)
            smem.ring.commit()
            a_tile, b_tile = smem.ring[step]
            warp_a = a_tile.subtile(warp_row, 0, acc.rows, DEPTH)
            multiply_add(acc, warp_a, b_tile.subtile(0, warp_column, DEPTH, acc.columns))
            if sums is not None and has_sums:
                add_to_sums(sums, a_tile, b_tile)
            copies.finish()

    @device_function
    def write_tile(target, acc):
        stage_tile(smem.out, acc)
        store_tile(target, smem.out, BLOCK_THREADS)

    return multiply_tiles, write_tile


@functools.cache
def matmul_kernel(
    smem: SharedStorage,
    tiling: Tiling,
    transposes: tuple[bool, bool],
    on_tensor_cores: bool,
    dtype: np.dtype,
    formula: Program | None = None,
    summed: int = 0,
) -> Any:
    ROWS, COLUMNS, DEPTH, _ = tiling
    WARP_ROWS, WARP_COLUMNS, ROW_RUN, COLUMN_RUN = fragment_layout(tiling, transposes, on_tensor_cores)
    multiply_tiles, write_tile = pipeline(smem, tiling, on_tensor_cores, summed)
    write_through_formula: Any = formula and tile_writer(formula, dtype, BLOCK_THREADS)
    BLOCK_SUMS, compute = tiling[summed], compute_dtype(dtype).type
    LANE_SUMS, _, write_sums = row_summer(BLOCK_SUMS // WARPS)
    a_matrix, b_matrix = (transposed_matrix_of if is_transposed else matrix_of for is_transposed in transposes)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 2))
    def matmul(a, b, bias, out, depth, steps_per_split, merging, arrays, sums):
        """out = a @ b + bias. A block owns a tile of `out`, a warp a quarter of that, and a thread a fragment.

        The block steps through the depth. Where the grid's y axis splits the depth, each split has its own output,
        unless they are `merging`. `arrays` and `sums` are for the two parts of an epilogue.
        """
        _, rows, columns = out.shape
        batch, tile_row, tile_column = locate_tile(
            cuda.blockIdx.x, (rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS
        )
        row, column, split = tile_row * ROWS, tile_column * COLUMNS, cuda.blockIdx.y
        start = split * steps_per_split * DEPTH
        steps = np.int32(min(steps_per_split, (depth - start + DEPTH - 1) // DEPTH))
        acc = fragment(WARP_ROWS, WARP_COLUMNS, a, ROW_RUN, COLUMN_RUN)
        a_rows, b_columns = a_matrix(a, batch).at(row, start), b_matrix(b, batch).at(start, column)
        if sums is None:
            multiply_tiles(acc, a_rows, b_columns, steps)
        else:
            # Of the blocks that load the same tiles of the summed operand, the first sums them.
            corner, has_sums = (column, row == 0) if summed else (row, column == 0)
            first_sum, sum_count = batch * sums.shape[1] + corner, min(sums.shape[1] - corner, BLOCK_SUMS)
            own_sums = cuda.local.array(LANE_SUMS, compute, alignment=16)
            for index in unrolled(LANE_SUMS):
                own_sums[index] = 0
            multiply_tiles(acc, a_rows, b_columns, steps, own_sums, has_sums)
            skipped = warp_index() * (BLOCK_SUMS // WARPS)
            if has_sums:
                if merging is None:
                    write_sums(sums, first_sum + skipped, sum_count - skipped, own_sums)
                else:
                    write_sums(merging[2], split * sums.size + first_sum + skipped, sum_count - skipped, own_sums)
        if bias.size > 0 and split == 0:
            add_bias(acc, bias, batch, column)

        matrix = split * a.shape[0] + batch
        if merging is not None:
            if not merge_splits(acc, rows - row, merging[0], merging[1]):
                return
            if sums is not None and has_sums:
                merge_sums(sums, merging[2], first_sum, sum_count)
            matrix = batch
        if arrays is None:
            write_tile(matrix_of(out, matrix).at(row, column), acc)
        else:
            stage_tile(smem.out, acc)
            first = (matrix * rows + row) * columns + column
            write_through_formula(arrays, first, columns, rows - row, columns - column, smem.out, cuda.threadIdx.x)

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
    ctx: Any,
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    transpose_a: bool,
    transpose_b: bool,
    tiling: Tiling | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    """out[batch, m, n] = a @ b + bias[batch, n], where a and b may be stored transposed. `out` may be wider.

    Past its edges an operand reads as zeros, so either may be longer or shorter than `out` and the other need.
    """
    if out.size == 0:
        return finish_separately(ctx, epilogue, a, b, out)
    depth = a.shape[1 if transpose_a else 2]
    transposes = bool(transpose_a), bool(transpose_b)
    tiling = tiling or choose_tiling(a.dtype, ctx.target, out.shape, depth, ctx.allow_tf32, out.dtype)
    tiles, splits = count_blocks(tiling, ctx.target, out.shape, depth, a.dtype)
    steps_per_split = max(1, blocks_for(depth, splits * tiling.depth))
    splits = max(1, blocks_for(depth, steps_per_split * tiling.depth))
    has_own_outputs = splits > MAX_MERGED_SPLITS or (splits > 1 and tiles > ctx.device.arrivals.size)
    compute = compute_dtype(out.dtype)
    target = ctx.empty((splits * out.shape[0], *out.shape[1:]), compute) if has_own_outputs else out

    epilogue = epilogue or Epilogue()
    has_vectors = vector_width(out.shape[2], out.dtype) > 1
    formula = epilogue.formula if has_vectors and not has_own_outputs else None
    sums = epilogue.sums if tiling[epilogue.summed] in (32, 64, 128) and not has_own_outputs else None
    merging = None
    if splits > 1 and not has_own_outputs:
        partials = ctx.empty((tiles * splits * tiling.rows * tiling.columns,), compute)
        merging = partials, ctx.device.arrivals, ctx.empty((0 if sums is None else splits * sums.size,), compute)

    smem = shared_storage(tiling, transposes, a.dtype, target.dtype)
    on_tensor_cores = has_tensor_cores(a.dtype, ctx.compute_capability, ctx.allow_tf32)
    ctx.launch(
        matmul_kernel(smem, tiling, transposes, on_tensor_cores, out.dtype, formula, epilogue.summed),
        (tiles, splits),
        BLOCK_THREADS,
        pad_rows(ctx, a),
        pad_rows(ctx, b),
        ctx.empty((0, 0), a.dtype) if bias is None else bias,  # None would compile the kernel a second time
        target,
        depth,
        steps_per_split,
        merging,
        formula and formula_arrays(epilogue, out),
        sums,
        shared_bytes=smem.nbytes,
    )
    if has_own_outputs:
        ctx.launch(add_splits, blocks_for(out.size), THREADS, out.reshape(-1), target.reshape(splits, -1))
    finish_separately(ctx, epilogue.only(formula is None, sums is None), a, b, out)
