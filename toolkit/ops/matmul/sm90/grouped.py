"""The launchers of a grouped product on Hopper. Its jobs find their rows from the counts, on the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import HALVES
from toolkit.kernel import THREADS, blocks_for, device_function, divmod32, load
from toolkit.ops.matmul.cuda import add_splits, locate_tile
from toolkit.ops.matmul.grouped.cuda import as_rows, find_segment, matrix_of_segment, segment_of_matrix, segment_starts
from toolkit.ops.matmul.grouped.segments import NO_MATRIX, Layout, layout_of
from toolkit.ops.matmul.sm90.kernel import ROWS, Config, Job
from toolkit.ops.matmul.sm90.plain import launch_jobs, store_width


class Problem(NamedTuple):
    starts: DeviceArray
    layout: Layout
    inputs: int  # the columns of x
    tile_columns: int
    columns_per_tile: int


@device_function
def locate_rows(problem, number):
    """A tile of the output inside one segment. It also multiplies the rows past that, and does not write them."""
    tile_row, tile_column = divmod32(number, problem.tile_columns)
    segment, row = find_segment(problem.starts, tile_row, ROWS)
    rows, matrix = load(problem.starts, segment + 1) - row, matrix_of_segment(problem.layout, segment)
    depth = problem.inputs if rows > 0 and matrix != NO_MATRIX else 0
    return Job(0, row, matrix, tile_column * problem.columns_per_tile, 0, depth, row, rows)


@device_function
def locate_weights(problem, number):
    """A tile of one matrix's gradient, x[segment].T @ out_grad[segment]: the segment is its depth."""
    index, tile_row, tile_column = locate_tile(number, (problem.inputs + ROWS - 1) // ROWS, problem.tile_columns)
    batch, matrix = divmod32(index, problem.layout.matrices)
    segment = segment_of_matrix(problem.layout, np.int64(batch), np.int64(matrix))
    start, end = load(problem.starts, segment), load(problem.starts, segment + 1)
    row, column = tile_row * ROWS, tile_column * problem.columns_per_tile
    return Job(0, row, 0, column, start, end, index * problem.inputs + row, problem.inputs - row)


def _problem(ctx: Context, x: Any, counts: Any, layout: Layout, columns: int) -> Problem:
    width = 256 if blocks_for(columns, 256) * 256 <= 1.2 * blocks_for(columns, 128) * 128 else 128
    return Problem(segment_starts(ctx, counts, layout), layout, x.shape[-1], blocks_for(columns, width), width)


def _one_matrix(array: Any) -> Any:
    return array.reshape(1, -1, array.shape[-1])


def supports(ctx: Context, x: Any, other: Any, *arrays: Any, **attrs: Any) -> bool:
    """A tensor map cannot be empty."""
    return x.dtype in HALVES and min(x.size, other.size, arrays[-1].size) > 0


def forward(ctx: Context, x: Any, weights: Any, counts: Any, bias: Any, out: Any, **attrs: Any) -> None:
    layout, (rows, columns) = layout_of(ctx, x, counts, "weights", weights.shape[0]), as_rows(out).shape
    problem, transposes = _problem(ctx, x, counts, layout, columns), (False, bool(attrs.get("transpose")))
    config = Config(x.dtype, problem.columns_per_tile, transposes, store_width(out, x.dtype))
    jobs = (rows // ROWS + layout.segments) * problem.tile_columns
    launch_jobs(ctx, config, locate_rows, problem, jobs, (_one_matrix(x), weights), bias, out)


def weights_backward(ctx: Context, x: Any, out_grad: Any, counts: Any, out: Any, **attrs: Any) -> None:
    (matrices, rows, columns), batch = out.shape, x.shape[0]
    problem = _problem(ctx, x, counts, layout_of(ctx, x, counts, "weights_grad", matrices), columns)
    sums = out if batch == 1 else ctx.empty((batch * matrices, rows, columns), np.float32)
    config = Config(x.dtype, problem.columns_per_tile, (True, False), store_width(sums, x.dtype), ends_inside=True)
    jobs = batch * matrices * blocks_for(rows, ROWS) * problem.tile_columns
    launch_jobs(ctx, config, locate_weights, problem, jobs, (_one_matrix(x), _one_matrix(out_grad)), None, sums)
    if batch > 1:
        ctx.launch(add_splits, blocks_for(out.size), THREADS, out.reshape(-1), sums.reshape(batch, -1))
