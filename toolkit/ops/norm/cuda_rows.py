"""What the norm kernels do with rows of any width: hold them, read per-column parameters, and sum their gradients.

A *held* row is a thread's share of a row, in a local array or, for a very wide one, in scratch memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import THREADS, RowLayout, cast_like, device_function, load_vector, splat, store, unrolled
from toolkit.ops.reduce.cuda import reduce

# Enough rows per block that its parameters, and its sums for their gradients, are a small part of its traffic.
FORWARD_ROWS, BACKWARD_ROWS = 16, 32
MAX_STAGED_BYTES = 12 * 1024  # of one parameter; a block stages up to three in its 48 KiB


@device_function
def read_row(layout, held, source, first, columns):
    """Reading a whole row before any store puts all its loads in flight at once: none may pass a store."""
    for slot in layout.loop(layout.slots):
        column, index, is_inside = layout.locate(slot, columns)
        if is_inside:
            store(held, index, load_vector(source, first + column, layout.width))


@device_function
def write_row(layout, target, first, columns, held):
    for slot in layout.loop(layout.slots):
        column, index, is_inside = layout.locate(slot, columns)
        if is_inside:
            store(target, first + column, load_vector(held, index, layout.width))


def staged_length(layout: RowLayout) -> int:
    """Of a shared array for `stage`. A parameter that is too large stays in global memory."""
    fits = layout.capacity * np.dtype(layout.compute).itemsize <= MAX_STAGED_BYTES
    return layout.capacity if fits else layout.width


@device_function
def stage(layout, vector, smem):
    """Copy a per-column parameter to shared memory, to be read once per block, not once per row. A barrier follows."""
    if vector is not None and smem.size == layout.capacity:
        column = uint32((cuda.threadIdx.y * layout.threads_per_row + cuda.threadIdx.x) * layout.width)
        while column < vector.size:
            store(smem, column, load_vector(vector, column, layout.width))
            column = uint32(column + THREADS * layout.width)


@device_function
def parameter(layout, vector, smem, column, default):
    """A vector of a parameter that `stage` has seen, or of `default` if there is none."""
    if vector is None:
        return splat(cast_like(smem, default), layout.width)
    if smem.size == layout.capacity:
        return load_vector(smem, column, layout.width)
    return load_vector(vector, column, layout.width)


# Sums over rows without atomics: by each thread in a held row, then by the block, and last by `finish_sums`.


@device_function
def clear(layout, sums, columns):
    for slot in layout.loop(layout.slots):
        store(sums, layout.locate(slot, columns)[1], splat(cast_like(sums, 0), layout.width))


@device_function
def add_to(sums, index, vector):
    store(sums, index, load_vector(sums, index, vector.width) + vector)


def reduce_length(layout: RowLayout) -> int:
    """Of the shared array for `write_sums`."""
    return layout.block[1] * layout.capacity if layout.block[1] > 1 else layout.width


@device_function
def write_sums(layout, block_sums, sums, columns, smem):
    """Write this block's row of `block_sums`, if they are wanted. Warps with rows of their own add up in `smem`."""
    if block_sums is None:
        return
    first = uint32(cuda.blockIdx.x * columns)
    if layout.block[1] == 1:
        write_row(layout, block_sums, first, columns, sums)
    else:
        write_row(layout, smem, uint32(cuda.threadIdx.y * layout.capacity), columns, sums)
        cuda.syncthreads()
        column = uint32((cuda.threadIdx.y * layout.threads_per_row + cuda.threadIdx.x) * layout.width)
        if column < columns:
            acc = load_vector(smem, column, layout.width)
            for warp in unrolled(layout.block[1] - 1):
                acc += load_vector(smem, (warp + 1) * layout.capacity + column, layout.width)
            store(block_sums, first + column, acc)
        cuda.syncthreads()


def block_sums_for(ctx: Context, layout: RowLayout, blocks: int, *grads: DeviceArray | None) -> list[Any]:
    """A row for each block to fill, for each parameter gradient that is wanted."""
    return [None if grad is None else ctx.empty((blocks, grad.size), layout.compute) for grad in grads]


def finish_sums(ctx: Context, block_sums: list[Any], *grads: DeviceArray | None) -> None:
    for sums, grad in zip(block_sums, grads, strict=True):
        if grad is not None:
            reduce(ctx, sums, grad, axes=(0,))
