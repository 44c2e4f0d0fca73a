"""The launcher of a plain product on Hopper: it cuts the output into tiles, and the depth into splits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.context import Context
from toolkit.devices.kernel_device import ARRIVAL_COUNTERS
from toolkit.dtypes import HALVES
from toolkit.kernel import blocks_for, device_function, divmod32, pad_rows, sm90
from toolkit.ops.matmul.cuda import locate_tile
from toolkit.ops.matmul.cuda_epilogue import finish_separately, formula_arrays
from toolkit.ops.matmul.epilogue import Epilogue
from toolkit.ops.matmul.sm90.kernel import (
    BLOCK_THREADS,
    CONSUMER_WARPS,
    DEPTH,
    ROWS,
    Config,
    Job,
    matmul_kernel,
    operand_tiles,
    shared_storage,
)
from toolkit.ops.matmul.sm90.results import VECTOR, WARP_ROWS, Merging

MAX_SPLITS = 8
# The time of a job, in steps of a tile 256 wide. These are estimates from the bytes that each part moves; no GPU has
# timed them, so the tuner also tries each width alone.
STEP_COST = {256: 1.0, 128: 0.6}
WRITE_COST, SPLIT_COST = 2.0, 2.0


class Problem(NamedTuple):
    rows: int
    tile_rows: int
    tile_columns: int
    columns_per_tile: int
    depth: int
    splits: int
    split_depth: int


@device_function
def locate(problem, number):
    tile, split = divmod32(number, problem.splits)
    batch, tile_row, tile_column = locate_tile(tile, problem.tile_rows, problem.tile_columns)
    row, column, start = tile_row * ROWS, tile_column * problem.columns_per_tile, split * problem.split_depth
    end = min(start + problem.split_depth, problem.depth)
    return Job(batch, row, batch, column, start, end, batch * problem.rows + row, problem.rows - row)


@functools.lru_cache(maxsize=1024)
def choose_tiles(shape: tuple[int, ...], depth: int, multiprocessors: int, widths: tuple[int, ...]) -> tuple[int, int]:
    """The tile's width and the splits with which the last multiprocessor should finish first."""
    batch, rows, columns = shape

    def cost(choice: tuple[int, int]) -> float:
        width, splits = choice
        tiles = batch * blocks_for(rows, ROWS) * blocks_for(columns, width)
        if splits > 1 and tiles > min(multiprocessors, ARRIVAL_COUNTERS // CONSUMER_WARPS):
            return np.inf
        steps = blocks_for(depth, splits * DEPTH) + WRITE_COST + SPLIT_COST * (splits > 1)
        return (blocks_for(tiles * splits, multiprocessors) * steps + SPLIT_COST * (splits - 1)) * STEP_COST[width]

    return min(((width, splits) for splits in range(1, MAX_SPLITS + 1) for width in widths), key=cost)


def store_width(out: Any, dtype: np.dtype) -> int:
    columns = out.shape[-1]
    return VECTOR if out.dtype == dtype and columns % VECTOR == 0 else 2 - columns % 2


def launch_jobs(
    ctx: Context,
    config: Config,
    locate: Any,
    problem: Any,
    jobs: int,
    operands: tuple[Any, Any],
    bias: Any,
    out: Any,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
    splits: int = 1,
) -> None:
    """Both operands are [matrices, rows, columns], as stored."""
    tiles = zip(operands, operand_tiles(config), strict=True)
    maps = [sm90.TensorMap(pad_rows(ctx, operand), (1, *tile.box)) for operand, tile in tiles]
    partials = ctx.empty((jobs if splits > 1 else 0, CONSUMER_WARPS, WARP_ROWS * (config.columns + VECTOR)), np.float32)
    ctx.launch(
        matmul_kernel(config, locate),
        min(jobs, ctx.target.multiprocessors),
        BLOCK_THREADS,
        *maps,
        ctx.empty((0, 0), config.dtype) if bias is None else bias,
        out.reshape(-1, out.shape[-1]),
        problem,
        jobs,
        epilogue.formula and formula_arrays(epilogue, out),
        epilogue.sums,
        Merging(splits, partials, ctx.device.arrivals),
        shared_bytes=shared_storage(config).nbytes,
    )


def supports(ctx: Context, a: Any, b: Any, bias: Any, out: Any, *others: Any, **attrs: Any) -> bool:
    """A tensor map cannot be empty."""
    return a.dtype in HALVES and min(a.size, b.size, out.size) > 0


def gemm(
    ctx: Context,
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    transpose_a: bool,
    transpose_b: bool,
    epilogue: Epilogue | None = None,
    widths: tuple[int, ...] = (256, 128),
) -> None:
    (batch, rows, columns), depth = out.shape, a.shape[1 if transpose_a else 2]
    width, splits = choose_tiles(out.shape, depth, ctx.target.multiprocessors, widths)
    split_depth = blocks_for(depth, splits * DEPTH) * DEPTH
    problem = Problem(
        rows,
        blocks_for(rows, ROWS),
        blocks_for(columns, width),
        width,
        depth,
        blocks_for(depth, split_depth),
        split_depth,
    )
    epilogue, vector = epilogue or Epilogue(), store_width(out, a.dtype)
    has_warpgroups_to_sum = epilogue.summed == 0 or problem.tile_rows * ROWS >= min(width, columns)
    fused = epilogue.only(vector == VECTOR, has_warpgroups_to_sum and bias is None)
    transposes, summed = (bool(transpose_a), bool(transpose_b)), 0 if fused.sums is None else fused.summed
    inputs = 0 if fused.formula is None else len(fused.inputs)
    config = Config(a.dtype, width, transposes, vector, fused.formula, inputs, summed)
    jobs = batch * problem.tile_rows * problem.tile_columns * problem.splits
    launch_jobs(ctx, config, locate, problem, jobs, (a, b), bias, out, fused, problem.splits)
    finish_separately(ctx, epilogue.only(fused.formula is None, fused.sums is None), a, b, out)


narrow_gemm, wide_gemm = (functools.partial(gemm, widths=(width,)) for width in (128, 256))
