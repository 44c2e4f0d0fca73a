"""The plain product's pipeline, on tiles that the blocks find from the counts. The grid depends on the shapes alone."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda

from toolkit.core.context import Context
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    SharedStorage,
    blocks_for,
    device_function,
    divmod32,
    fragment,
    global_tile,
    has_tensor_cores,
    load,
    pad_rows,
    report_error,
    store,
    thread_index,
)
from toolkit.ops.matmul.cuda import (
    BLOCK_THREADS,
    add_bias,
    add_splits,
    locate_tile,
    matrix_of,
    pipeline,
    transposed_matrix_of,
)
from toolkit.ops.matmul.grouped import segments
from toolkit.ops.matmul.grouped.segments import NO_MATRIX, Layout, layout_of
from toolkit.ops.matmul.tilings import Tiling, choose_tiling, fragment_layout, shared_storage

segment_start = device_function(segments.make_segment_start(report_error))
matrix_of_segment = device_function(segments.matrix_of_segment)
segment_of_matrix = device_function(segments.segment_of_matrix)


@cuda.jit
def find_starts(errors, starts, counts, layout):
    """One thread per segment."""
    segment = thread_index()
    if segment < starts.size:
        store(starts, segment, segment_start(errors, counts, layout, np.int64(segment)))


@device_function
def find_segment(starts, tile, rows_per_tile):
    """The segment that a tile belongs to, and the tile's first row.

    Segment s has the tiles from `starts[s] // rows_per_tile + s` on. That is enough for its rows, wastes at most one,
    and needs no second scan.
    """
    low, high = 0, starts.size - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if load(starts, middle) // rows_per_tile + middle <= tile else (low, middle)
    first = load(starts, low)
    return low, first + (tile - first // rows_per_tile - low) * rows_per_tile


@device_function
def rows_of(array, first, end):
    return global_tile(array, first * array.shape[1], end - first, array.shape[1], array.shape[1])


@functools.cache
def forward_kernel(smem: SharedStorage, tiling: Tiling, transposes: tuple[bool, bool], on_tensor_cores: bool) -> Any:
    ROWS, COLUMNS, DEPTH, _ = tiling
    WARP_ROWS, WARP_COLUMNS, ROW_RUN, COLUMN_RUN = fragment_layout(tiling, transposes, on_tensor_cores)
    multiply_tiles, write_tile = pipeline(smem, tiling, on_tensor_cores)
    b_matrix = transposed_matrix_of if transposes[1] else matrix_of

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 2))
    def grouped_matmul(x, weights, bias, out, starts, layout):
        """A block owns a tile of `out` [rows, n] inside one segment, and so needs one matrix."""
        tile_row, tile_column = divmod32(cuda.blockIdx.x, (out.shape[1] + COLUMNS - 1) // COLUMNS)
        segment, row = find_segment(starts, tile_row, ROWS)
        end, matrix, column = load(starts, segment + 1), matrix_of_segment(layout, segment), tile_column * COLUMNS
        if row >= end:
            return
        acc = fragment(WARP_ROWS, WARP_COLUMNS, x, ROW_RUN, COLUMN_RUN)
        steps = 0 if matrix == NO_MATRIX else (x.shape[1] + DEPTH - 1) // DEPTH
        multiply_tiles(acc, rows_of(x, row, end), b_matrix(weights, matrix).at(0, column), np.int32(steps))
        if bias.size > 0 and matrix != NO_MATRIX:
            add_bias(acc, bias, matrix, column)
        write_tile(rows_of(out, row, end).at(0, column), acc)

    return grouped_matmul


@functools.cache
def weights_kernel(smem: SharedStorage, tiling: Tiling, transposes: tuple[bool, bool], on_tensor_cores: bool) -> Any:
    ROWS, COLUMNS, DEPTH, _ = tiling
    WARP_ROWS, WARP_COLUMNS, ROW_RUN, COLUMN_RUN = fragment_layout(tiling, transposes, on_tensor_cores)
    multiply_tiles, write_tile = pipeline(smem, tiling, on_tensor_cores)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 2))
    def grouped_matmul_weights_grad(x, out_grad, sums, starts, layout):
        """A block owns a tile of one matrix, x[segment].T @ out_grad[segment], and steps through the segment."""
        _, rows, columns = sums.shape
        index, tile_row, tile_column = locate_tile(
            cuda.blockIdx.x, (rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS
        )
        segment = segment_of_matrix(layout, index // layout.matrices, index % layout.matrices)
        first, end = load(starts, segment), load(starts, segment + 1)
        row, column, steps = tile_row * ROWS, tile_column * COLUMNS, np.int32((end - first + DEPTH - 1) // DEPTH)
        acc = fragment(WARP_ROWS, WARP_COLUMNS, x, ROW_RUN, COLUMN_RUN)
        multiply_tiles(acc, rows_of(x, first, end).T.at(row, 0), rows_of(out_grad, first, end).at(0, column), steps)
        write_tile(matrix_of(sums, index).at(row, column), acc)

    return grouped_matmul_weights_grad


def segment_starts(ctx: Context, counts: Any, layout: Layout) -> Any:
    starts = ctx.empty((layout.segments + 1,), np.int32)
    ctx.launch(find_starts, blocks_for(starts.size), THREADS, ctx.errors, starts, counts, layout)
    return starts


def as_rows(array: Any) -> Any:
    return array.reshape(array.shape[0] * array.shape[1] * array.shape[2], array.shape[3])


def forward(
    ctx: Context, x: Any, weights: Any, counts: Any, bias: Any, out: Any, tiling: Tiling | None = None, **attrs: Any
) -> None:
    layout, out = layout_of(ctx, x, counts, "weights", weights.shape[0]), as_rows(out)
    (rows, columns), matrices, transposes = out.shape, max(layout.matrices, 1), (False, bool(attrs.get("transpose")))
    shape = matrices, blocks_for(rows, matrices), columns
    tiling = tiling or choose_tiling(x.dtype, ctx.target, shape, 0, ctx.allow_tf32)
    smem = shared_storage(tiling, transposes, x.dtype, x.dtype)
    kernel = forward_kernel(smem, tiling, transposes, has_tensor_cores(x.dtype, ctx.compute_capability, ctx.allow_tf32))
    blocks = (rows // tiling.rows + layout.segments) * blocks_for(columns, tiling.columns)
    inputs = pad_rows(ctx, as_rows(x)), pad_rows(ctx, weights), ctx.empty((0, 0), x.dtype) if bias is None else bias
    args = (*inputs, out, segment_starts(ctx, counts, layout), layout)
    ctx.launch(kernel, blocks, BLOCK_THREADS, *args, shared_bytes=smem.nbytes)


def weights_backward(
    ctx: Context, x: Any, out_grad: Any, counts: Any, out: Any, tiling: Tiling | None = None, **attrs: Any
) -> None:
    (matrices, rows, columns), batch = out.shape, x.shape[0]
    if not batch:
        return ctx.fill(out, 0)
    layout = layout_of(ctx, x, counts, "weights_grad", matrices)
    sums = out if batch == 1 else ctx.empty((batch * matrices, rows, columns), compute_dtype(x.dtype))
    tiling = tiling or choose_tiling(x.dtype, ctx.target, sums.shape, 0, ctx.allow_tf32, sums.dtype)
    transposes = True, False
    smem = shared_storage(tiling, transposes, x.dtype, sums.dtype)
    kernel = weights_kernel(smem, tiling, transposes, has_tensor_cores(x.dtype, ctx.compute_capability, ctx.allow_tf32))
    blocks = batch * matrices * blocks_for(rows, tiling.rows) * blocks_for(columns, tiling.columns)
    args = (
        pad_rows(ctx, as_rows(x)),
        pad_rows(ctx, as_rows(out_grad)),
        sums,
        segment_starts(ctx, counts, layout),
        layout,
    )
    ctx.launch(kernel, blocks, BLOCK_THREADS, *args, shared_bytes=smem.nbytes)
    if batch > 1:
        ctx.launch(add_splits, blocks_for(out.size), THREADS, out.reshape(-1), sums.reshape(batch, -1))
