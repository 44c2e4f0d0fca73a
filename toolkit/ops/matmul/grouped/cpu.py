"""A task multiplies one segment by some columns of its matrix, with the blocks of the plain product."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.threads import THREADS
from toolkit.ops.matmul.cpu import (
    FEW_ROWS,
    LARGEST_BLOCK,
    WIDEST_PANEL,
    multiply_block,
    multiply_few_rows,
    workspace_size,
)
from toolkit.ops.matmul.grouped import segments
from toolkit.ops.matmul.grouped.segments import NO_MATRIX, Layout, layout_of
from toolkit.ops.reduce.cpu import reduce
from toolkit.simd.jit import inline, kernel, report
from toolkit.simd.tiles import clear_rows, round_up
from toolkit.simd.vectors import pointer

segment_start = inline(segments.make_segment_start(report))
matrix_of_segment, segment_of_matrix = inline(segments.matrix_of_segment), inline(segments.segment_of_matrix)


@kernel
def find_starts(errors, starts, counts, layout):
    for segment in range(starts.size):
        starts[segment] = segment_start(errors, counts, layout, segment)


@kernel
def multiply_segments(start, stop, x, weights, bias, out, starts, layout, transpose, block_columns):
    depth, columns = x.shape[1], out.shape[1]
    workspace = np.empty(workspace_size(depth, block_columns), out.dtype)
    for task in range(start, stop):
        column_block, segment = divmod(task, layout.segments)
        first, end, matrix = starts[segment], starts[segment + 1], matrix_of_segment(layout, segment)
        column, rows = column_block * block_columns, end - first
        count = min(block_columns, columns - column)
        if matrix == NO_MATRIX:
            clear_rows(pointer(out, first * columns + column), columns, rows, count)
        elif rows:
            a, c = x[first:end].reshape(1, rows, depth), out[first:end].reshape(1, rows, columns)
            b, own_bias = weights[matrix : matrix + 1], bias[matrix : matrix + 1]
            if rows <= FEW_ROWS:
                multiply_few_rows(a, b, own_bias, c, transpose, 0, column, count)
            else:
                multiply_block(workspace, a, b, own_bias, c, False, transpose, (0, 0, rows, column), count)


@kernel
def sum_over_segments(start, stop, x, out_grad, no_bias, sums, starts, layout, block_columns):
    """sums[batch * matrices + matrix] = x[segment].T @ out_grad[segment]"""
    _, depth, columns = sums.shape
    workspace = np.empty(workspace_size(len(x), block_columns), sums.dtype)
    for task in range(start, stop):
        column_block, index = divmod(task, len(sums))
        segment = segment_of_matrix(layout, index // layout.matrices, index % layout.matrices)
        first, end, column = starts[segment], starts[segment + 1], column_block * block_columns
        a, b = x[first:end].reshape(1, end - first, depth), out_grad[first:end].reshape(1, end - first, columns)
        count = min(block_columns, columns - column)
        multiply_block(workspace, a, b, no_bias, sums[index : index + 1], True, False, (0, 0, depth, column), count)


def _starts(ctx: Context, counts: np.ndarray, layout: Layout) -> np.ndarray:
    starts = ctx.empty((layout.segments + 1,), np.int64)
    ctx.run(find_starts, ctx.errors, starts, counts, layout)
    return starts


def _column_blocks(columns: int, matrices: int) -> tuple[int, int]:
    """How many, and how wide. Few segments may be very uneven, so then the threads share each."""
    across = max(-(-columns // LARGEST_BLOCK), THREADS if matrices < 8 * THREADS else 1)
    width = round_up(-(-columns // across), WIDEST_PANEL)
    return -(-columns // width), width


def _as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1] * array.shape[2], array.shape[3])


@in_float32
def forward(ctx: Context, x: Any, weights: Any, counts: Any, bias: Any, out: Any, **attrs: Any) -> None:
    layout = layout_of(ctx, x, counts, "weights", len(weights))
    across, width = _column_blocks(out.shape[3], min(len(weights), out.size // out.shape[3]))
    arrays = _as_rows(x), weights, np.empty((0, 0), out.dtype) if bias is None else bias, _as_rows(out)
    settings = _starts(ctx, counts, layout), layout, bool(attrs.get("transpose")), width
    ctx.parallel(
        multiply_segments, across * layout.segments, *arrays, *settings, cost=2 * out.size * max(x.shape[3], 1)
    )


@in_float32
def weights_backward(ctx: Context, x: Any, out_grad: Any, counts: Any, out: Any, **attrs: Any) -> None:
    layout, batch = layout_of(ctx, x, counts, "weights_grad", len(out)), len(x)
    if not batch:
        return ctx.fill(out, 0)
    sums = out if batch == 1 else ctx.empty((batch * len(out), *out.shape[1:]), out.dtype)
    across, width = _column_blocks(out.shape[2], len(sums))
    arrays = _as_rows(x), _as_rows(out_grad), np.empty((0, 0), out.dtype), sums, _starts(ctx, counts, layout)
    cost = 2 * out_grad.size * x.shape[3] + sums.size
    ctx.parallel(sum_over_segments, across * len(sums), *arrays, layout, width, cost=cost)
    if batch > 1:
        reduce(ctx, sums.reshape(batch, -1), out.reshape(-1), axes=(0,))
