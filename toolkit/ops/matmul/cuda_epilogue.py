"""The device functions of an `Epilogue`, for any CUDA product. None assumes a block's size or its warps' places."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.devices.arrays import flat
from toolkit.dtypes import compute_dtype
from toolkit.formula.graph import Program
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    blocks_for,
    device_function,
    divmod32,
    lane_index,
    load_vector,
    rolled,
    store,
    thread_index,
    unrolled,
    vector_width,
)
from toolkit.ops.builders.cuda_formulas import elementwise_formula
from toolkit.ops.matmul.epilogue import Epilogue
from toolkit.ops.reduce.cuda import reduce

LANES_DOWN, LANES_ACROSS = 8, 4
"""How a warp sums a tile's rows. Eight neighbouring lanes read eight rows, which lie in different banks."""


def formula_arrays(epilogue: Epilogue, out: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """In a launcher: the kernel's argument for `vector_writer` and `tile_writer`."""
    return tuple(flat(out, *epilogue.outputs)), tuple(flat(*epilogue.inputs))


@functools.cache
def vector_writer(formula: Program, dtype: np.dtype, width: int) -> Any:
    """``write_vector(arrays, first, product)`` applies the formula to a Vector of the product, and stores the results.

    `first` is the vector's flat index in `out`, a multiple of `width`. Two neighbours of a fragment make a vector.
    """
    apply_formula = elementwise_formula(formula, compute_dtype(dtype), width)

    @device_function
    def write_vector(arrays, first, product):
        outputs, inputs = arrays
        apply_formula(outputs, (product, inputs), uint32(uint32(first) // width))

    return write_vector


@functools.cache
def tile_writer(formula: Program, dtype: np.dtype, threads: int) -> Any:
    """``write_tile(arrays, first, stride, rows, columns, tile, thread)`` is `store_tile` through the formula.

    The shared tile's corner is element `first` of `out`, which has `rows` and `columns` from there on, and rows of
    `stride` elements: a multiple of 16 bytes. Each of `threads` threads passes its own number, and takes whole vectors.
    """
    WIDTH = vector_width(0, dtype)
    write_vector = vector_writer(formula, dtype, WIDTH)

    @device_function
    def write_tile(arrays, first, stride, rows, columns, tile, thread):
        for turn in rolled((tile.rows * tile.columns // WIDTH + threads - 1) // threads):
            row, column = divmod32((turn * threads + thread) * WIDTH, tile.columns)
            if row < min(rows, tile.rows) and column < columns:
                write_vector(arrays, first + row * stride + column, load_vector(tile.row(row), column, WIDTH))

    return write_tile


@functools.cache
def row_summer(columns: int) -> tuple[int, Any, Any]:
    """For a warp that sums the rows of shared tiles this wide: a lane's share, `add_rows` and `write_sums`.

    `sums` is a local array of that share, which starts as zeros.
    """
    WIDTH = columns // LANES_ACROSS

    @device_function
    def add_rows(sums, tile):
        across, down = divmod32(lane_index(), LANES_DOWN)
        acc = load_vector(sums, 0, WIDTH)
        for turn in unrolled(tile.rows // LANES_DOWN):
            acc += load_vector(tile.row(turn * LANES_DOWN + down), across * WIDTH, WIDTH)
        store(sums, 0, acc)

    @device_function
    def write_sums(target, first, count, sums):
        """The first `count` columns' sums go to `target`, from element `first` on."""
        across, down = divmod32(lane_index(), LANES_DOWN)
        for index in unrolled(WIDTH):
            total = sums[index]
            for level in unrolled(3):
                total += cuda.shfl_xor_sync(FULL_MASK, total, 1 << level)
            if down == 0 and across * WIDTH + index < count:
                store(target, first + across * WIDTH + index, total)

    return WIDTH, add_rows, write_sums


@functools.cache
def _formula_kernel(formula: Program, dtype: np.dtype, width: int) -> Any:
    write_vector = vector_writer(formula, dtype, width)

    @cuda.jit
    def matmul_formula(arrays):
        """One thread per vector of `out`, which holds the product."""
        out, first = arrays[0][0], uint32(thread_index() * width)
        if first < out.size:
            write_vector(arrays, first, load_vector(out, first, width))

    return matmul_formula


def finish_separately(ctx: Any, epilogue: Epilogue | None, a: Any, b: Any, out: Any) -> None:
    """After a kernel that wrote the plain product to `out`: the parts of `epilogue`, in launches of their own."""
    if epilogue is not None and epilogue.formula is not None:
        width = vector_width(out.size, out.dtype)
        kernel = _formula_kernel(epilogue.formula, out.dtype, width)
        ctx.launch(kernel, blocks_for(out.size // width), THREADS, formula_arrays(epilogue, out))
    if epilogue is not None and epilogue.sums is not None:
        reduce(ctx, (a, b)[epilogue.summed], epilogue.sums, axes=(1,))
