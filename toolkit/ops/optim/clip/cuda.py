from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    THREADS,
    WARP_SIZE,
    blocks_for,
    cast_like,
    lane_index,
    load,
    load_vector,
    rolled,
    splat,
    store,
    thread_index,
    vector_sum,
    vector_width,
    warp_sum,
)
from toolkit.ops.optim.clip.op import EPSILON
from toolkit.ops.reduce.cuda import reduce
from toolkit.ops.sorting.cuda import WARPS, grid_warp_index

VECTORS_PER_THREAD = 16


@functools.cache
def _squares_kernel(width: int) -> Any:
    @cuda.jit
    def sum_squares(sums, x):
        """One warp per chunk of x."""
        chunk, total = grid_warp_index(), splat(cast_like(x, 0), width)
        if chunk >= sums.size:
            return
        for step in rolled(VECTORS_PER_THREAD):
            first = uint32(((chunk * VECTORS_PER_THREAD + step) * WARP_SIZE + lane_index()) * width)
            if first < x.size:
                values = load_vector(x, first, width)
                total += values * values
        chunk_sum = warp_sum(vector_sum(total))
        if lane_index() == 0:
            store(sums, chunk, chunk_sum)

    return sum_squares


@functools.cache
def _clip_kernel(width: int) -> Any:
    @cuda.jit
    def clip_to_norm(grad, norm, max_norm, epsilon):
        """One thread per vector. A NaN norm spreads to the gradient."""
        first, factor = uint32(thread_index() * width), max_norm / (load(norm, 0) + epsilon)
        if first < grad.size and not factor >= cast_like(factor, 1):
            store(grad, first, load_vector(grad, first, width) * factor)

    return clip_to_norm


def sum_of_squares(ctx: Context, x: DeviceArray, out: DeviceArray) -> None:
    width = vector_width(x.size, x.dtype)
    sums = ctx.empty((blocks_for(x.size, VECTORS_PER_THREAD * WARP_SIZE * width),), out.dtype)
    ctx.launch(_squares_kernel(width), blocks_for(sums.size, WARPS), THREADS, sums, x.reshape(-1))
    reduce(ctx, sums, out, axes=(0,))


def clip(ctx: Context, grad: DeviceArray, norm: DeviceArray, *, max_norm: float) -> None:
    width = vector_width(grad.size, grad.dtype)
    args = (grad.reshape(-1), norm.reshape(1), *map(norm.dtype.type, (max_norm, EPSILON)))
    ctx.launch(_clip_kernel(width), blocks_for(grad.size // width), THREADS, *args)
