from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    THREADS,
    WARP_SIZE,
    blocks_for,
    device_function,
    divmod32,
    load_vector,
    maximum,
    splat,
    store,
    vector_width,
)
from toolkit.ops.reduce.stages import reduce_in_stages

THREADS_PER_MULTIPROCESSOR = 1024  # enough to keep the GPU's memory busy
LEAST_CHUNK = 128
LEAST_FLAT_CHUNK = 32 * THREADS  # of single elements, which a whole block shares


@device_function
def _merge(takes_max, left, right):
    return maximum(left, right) if takes_max else left + right


@device_function
def _divide(total, divisor):
    return total / divisor


@device_function
def _undivided(total, divisor):
    """Integers have sums, but no means."""
    return total


@functools.cache
def _stage_kernel(width: int, compute: Any) -> Any:
    slots, divide = THREADS * width, _divide if issubclass(compute, np.floating) else _undivided

    @cuda.jit
    def reduce_chunks(out, x, chunk, takes_max, neutral, divisor):
        """x [outer, length, inner] to out [outer, chunks, inner].

        In a block, threadIdx.x picks a vector of `inner`, threadIdx.y strides along one chunk, and threadIdx.z picks
        the chunk. The threads of a chunk then meet in a tree in shared memory.
        """
        totals = cuda.shared.array(slots, compute, alignment=16)
        outer, length, inner = x.shape
        chunks = out.shape[1]
        chunk_tile, column_tile = divmod32(cuda.blockIdx.x, blocks_across(inner, cuda.blockDim.x * width))
        column = (column_tile * cuda.blockDim.x + cuda.threadIdx.x) * width
        task = chunk_tile * cuda.blockDim.z + cuda.threadIdx.z
        is_inside = column < inner and task < outer * chunks

        total = splat(neutral, width)
        if is_inside:
            row, chunk_index = divmod32(task, chunks)
            position, stop = chunk_index * chunk + cuda.threadIdx.y, min(length, (chunk_index + 1) * chunk)
            while position < stop:
                total = _merge(takes_max, total, load_vector(x, (row * length + position) * inner + column, width))
                position += cuda.blockDim.y

        slot = ((cuda.threadIdx.z * cuda.blockDim.y + cuda.threadIdx.y) * cuda.blockDim.x + cuda.threadIdx.x) * width
        half = cuda.blockDim.y >> 1
        while half > 0:
            if half <= cuda.threadIdx.y < 2 * half:
                store(totals, slot, total)
            cuda.syncthreads()
            if cuda.threadIdx.y < half:
                total = _merge(takes_max, total, load_vector(totals, slot + half * cuda.blockDim.x * width, width))
            half >>= 1
        if is_inside and cuda.threadIdx.y == 0:
            store(out, task * inner + column, divide(total, divisor))

    return reduce_chunks


@device_function
def blocks_across(count, per_block):
    return divmod32(count + per_block - 1, per_block)[0]


def _power_of_two(count: int, most: int) -> int:
    return min(1 << (count - 1).bit_length(), most)


@functools.cache  # one function for each card, because the stages are cached by it
def _chunk_rule(multiprocessors: int) -> Callable[[int, int, int], int]:
    """The threads are rounded to a power of two, so that the usual lengths split evenly."""
    return functools.partial(_chunk_length, 1 << round(math.log2(multiprocessors * THREADS_PER_MULTIPROCESSOR)))


def _chunk_length(enough_threads: int, outer: int, length: int, inner: int) -> int:
    threads_per_chunk = max(inner, THREADS) if length >= THREADS else inner
    chunks = max(enough_threads // (outer * threads_per_chunk), 1)
    return max(-(-length // chunks), LEAST_FLAT_CHUNK if inner == 1 else LEAST_CHUNK)


def _run_stage(
    ctx: Context, x: DeviceArray, out: DeviceArray, chunk: int, takes_max: bool, neutral: Any, divisor: Any
) -> None:
    outer, length, inner = x.shape
    width = vector_width(inner, x.dtype)
    across = _power_of_two(inner // width, WARP_SIZE)
    along = _power_of_two(min(chunk, length), THREADS // across)
    deep = min(THREADS // (across * along), 64)  # the hardware's limit on a block's z
    grid = blocks_for(inner // width, across) * blocks_for(outer * out.shape[1], deep)
    kernel = _stage_kernel(width, neutral.dtype.type)
    ctx.launch(kernel, grid, (across, along, deep), out, x, chunk, takes_max, neutral, divisor)


def reduce(ctx: Context, x: Any, out: Any, *, axes: tuple[int, ...], divisor: int = 1, **of_the_result: bool) -> None:
    """Other launchers call this too, to sum what their blocks left in scratch."""
    reduce_in_stages(ctx, x, out, axes, divisor, _chunk_rule(ctx.target.multiprocessors), _run_stage)
