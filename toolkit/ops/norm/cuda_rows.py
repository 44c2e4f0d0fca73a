"""What the norm kernels do with rows of any width: hold them, read per-column parameters, and sum their gradients.

A *held* row is a thread's share of a row, in a local array or, for a very wide one, in scratch memory.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    THREADS,
    RowLayout,
    blocks_for,
    cast_like,
    copy_vector,
    device_function,
    load_vector,
    splat,
    store,
    unrolled,
)
from toolkit.ops.reduce.cuda_last_block import is_last_block

# Enough rows per block that its parameters, and its sums for their gradients, are a small part of its traffic.
FORWARD_ROWS, BACKWARD_ROWS = 16, 32
MAX_STAGED_BYTES = 12 * 1024  # of one parameter; a block stages up to three in its 48 KiB
FAN_IN = 16
"""The rows of sums that one block adds up."""
MAX_BACKWARD_BLOCKS = 4096  # their tree of sums needs 273 of the device's counters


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


# A row in shared memory has the compute type, in which a vector of 16-bit data takes 32 bytes. Side by side, a warp's
# would meet each bank twice. So their first halves fill the first half of the row, and their second halves the rest.


@device_function
def store_shared(layout, smem, first, column, vector):
    if layout.width < 8:
        store(smem, first + column, vector)
    else:
        halves = cuda.local.array(8, layout.compute, alignment=16)
        store(halves, 0, vector)
        copy_vector(smem, first + (column >> 1), halves, 0, 4)
        copy_vector(smem, first + layout.capacity // 2 + (column >> 1), halves, 4, 4)


@device_function
def load_shared(layout, smem, first, column):
    if layout.width < 8:
        return load_vector(smem, first + column, layout.width)
    halves = cuda.local.array(8, layout.compute, alignment=16)
    copy_vector(halves, 0, smem, first + (column >> 1), 4)
    copy_vector(halves, 4, smem, first + layout.capacity // 2 + (column >> 1), 4)
    return load_vector(halves, 0, layout.width)


@device_function
def rounded_like(array, vector):
    """The vector as `array` would hold it."""
    stored = cuda.local.array(vector.width, array.dtype, alignment=16)
    store(stored, 0, vector)
    return load_vector(stored, 0, vector.width)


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
            store_shared(layout, smem, 0, column, load_vector(vector, column, layout.width))
            column = uint32(column + THREADS * layout.width)


@device_function
def parameter(layout, vector, smem, column, default):
    """A vector of a parameter that `stage` has seen, or of `default` if there is none."""
    if vector is None:
        return splat(cast_like(smem, default), layout.width)
    if smem.size == layout.capacity:
        return load_shared(layout, smem, 0, column)
    return load_vector(vector, column, layout.width)


# Sums over rows in a fixed order: by each thread in a held row, then by the block, and last by a tree of blocks.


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
def write_sums(layout, gradient, sums, columns, smem):
    """Write this block's row of sums, if the `gradient` is wanted. Warps with rows of their own add up in `smem`."""
    if gradient is None:
        return
    block_sums, first = gradient[0], uint32(cuda.blockIdx.x * columns)
    if layout.block[1] == 1:
        write_row(layout, block_sums, first, columns, sums)
    else:
        for slot in layout.loop(layout.slots):
            column, index, is_inside = layout.locate(slot, columns)
            if is_inside:
                own = load_vector(sums, index, layout.width)
                store_shared(layout, smem, cuda.threadIdx.y * layout.capacity, column, own)
        cuda.syncthreads()
        column = uint32((cuda.threadIdx.y * layout.threads_per_row + cuda.threadIdx.x) * layout.width)
        if column < columns:
            acc = load_shared(layout, smem, 0, column)
            for warp in unrolled(layout.block[1] - 1):
                acc += load_shared(layout, smem, (warp + 1) * layout.capacity, column)
            store(block_sums, first + column, acc)
        cuda.syncthreads()


@functools.cache
def sums_finisher(layout: RowLayout) -> Any:
    """``finish_sums(arrivals, *three gradients or None)``, for after `write_sums`.

    The last of each 16 blocks to finish adds their rows into one of the next level, until one row is left.
    """
    WIDTH = min(layout.width, 4)

    @device_function
    def add_rows(gradient, first_row, rows, next_row, is_root):
        if gradient is None:
            return
        block_sums, total = gradient
        column = uint32((cuda.threadIdx.y * layout.threads_per_row + cuda.threadIdx.x) * WIDTH)
        while column < total.size:
            acc = splat(cast_like(block_sums, 0), WIDTH)
            for row in unrolled(FAN_IN):
                if row < rows:
                    acc += load_vector(block_sums, (first_row + row) * total.size + column, WIDTH)
            if is_root:
                store(total, column, acc)
            else:
                store(block_sums, next_row * total.size + column, acc)
            column = uint32(column + THREADS * WIDTH)

    @device_function
    def finish_sums(arrivals, first, second, third):
        index, level_start, level_rows = uint32(cuda.blockIdx.x), uint32(0), uint32(cuda.gridDim.x)
        while True:
            index = uint32(index // FAN_IN)
            first_row, rows = level_start + index * FAN_IN, min(level_rows - index * FAN_IN, FAN_IN)
            next_row, is_root = level_start + level_rows + index, level_rows <= FAN_IN
            if not is_last_block(arrivals, next_row - cuda.gridDim.x, rows):
                return
            add_rows(first, first_row, rows, next_row, is_root)
            add_rows(second, first_row, rows, next_row, is_root)
            add_rows(third, first_row, rows, next_row, is_root)
            if is_root:
                return
            level_start, level_rows = uint32(level_start + level_rows), uint32((level_rows + FAN_IN - 1) // FAN_IN)

    return finish_sums


def backward_blocks(layout: RowLayout, rows: int) -> int:
    return min(layout.blocks(rows, BACKWARD_ROWS), MAX_BACKWARD_BLOCKS)


def with_block_sums(ctx: Context, layout: RowLayout, blocks: int, *grads: DeviceArray | None) -> list[Any]:
    """The counters; then for each wanted gradient of a parameter, a row for each node of the tree, and the gradient."""
    rows = level = blocks
    while level > FAN_IN:
        rows += (level := blocks_for(level, FAN_IN))
    for grad in filter(None, grads) if not blocks else ():
        ctx.fill(grad, 0)
    return [ctx.device.arrivals, *(grad and (ctx.empty((rows, grad.size), layout.compute), grad) for grad in grads)]
