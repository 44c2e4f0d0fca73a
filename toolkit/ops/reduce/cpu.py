from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.reduce.stages import reduce_in_stages
from toolkit.simd.jit import inline, kernel

# Short chunks keep the rounding error of a sum low, and give the threads something to share.
CHUNK_OF_A_ROW, CHUNK_OF_COLUMNS = 2048, 128


@inline
def _larger(old, new):
    return new if new > old or new != new else old


@kernel(reassociate=True)
def _sum_of(values, total):
    for index in range(values.size):
        total += values[index]
    return total


@kernel
def reduce_chunks(start, stop, out, x, chunk, takes_max, neutral, divisor):
    """One task per chunk: x [outer, length, inner] to out [outer, chunks, inner]."""
    for task in range(start, stop):
        row, chunk_index = divmod(task, out.shape[1])
        block, totals = x[row, chunk_index * chunk : (chunk_index + 1) * chunk], out[row, chunk_index]
        totals[:] = neutral
        if takes_max:
            for values in block:
                for column in range(totals.size):
                    totals[column] = _larger(totals[column], values[column])
        elif totals.size == 1:
            totals[0] = _sum_of(block.ravel(), neutral)
        else:
            for values in block:
                for column in range(totals.size):
                    totals[column] += values[column]
        if divisor != 1:
            for column in range(totals.size):
                totals[column] /= divisor


def _run_stage(ctx: Context, x: np.ndarray, out: np.ndarray, *settings: Any) -> None:
    ctx.parallel(reduce_chunks, out.shape[0] * out.shape[1], out, x, *settings, cost=x.size)


def _chunk_length(outer: int, length: int, inner: int) -> int:
    return CHUNK_OF_A_ROW if inner == 1 else CHUNK_OF_COLUMNS


@in_float32
def reduce(ctx: Context, x: Any, out: Any, *, axes: tuple[int, ...], divisor: int = 1, **of_the_result: bool) -> None:
    """Other launchers call this too, to sum what their tasks left in scratch."""
    reduce_in_stages(ctx, x, out, axes, divisor, _chunk_length, _run_stage)
