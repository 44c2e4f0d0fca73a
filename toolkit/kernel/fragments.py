"""A matrix held in the registers of one warp, and two ways to add a product to it.

Each lane holds a *fragment*: a small local array with two neighbouring elements from every 8x8 patch of the matrix.
The four lanes of a *quad* share a row::

              column   0  1   2  3   4  5   6  7 | 8  9  10 11 ...
    row 0      lane    0  0   1  1   2  2   3  3 | 0  0   1  1
    row 1      lane    4  4   5  5   6  6   7  7 | 4  4   5  5
    ...
    row 8      lane    0  0   1  1   2  2   3  3 | 0  0   1  1

So `fragment[i, j]` is the element at row `lane_row() + row_step(i)` and column `lane_column() + column_step(j)`.
This is the layout that the tensor cores produce. The plain multiply-add path keeps to it too, and therefore a kernel
is written once and handed either `TENSOR_CORES` or `MULTIPLY_ADD`.

Put another way, lanes take turns at *runs* of one row and of two columns. A kernel that only multiplies and then calls
`put` may choose longer `Runs` for the multiply-add path, and so read its operands in wider loads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic
from numpy import uint32

from toolkit.kernel import ptx
from toolkit.kernel.loops import rolled, unrolled
from toolkit.kernel.tiles import address_of, is_row_major, shared_elements, transposed
from toolkit.kernel.vectors import load, load_vector, splat, store, with_item
from toolkit.kernel.warp import FULL_MASK, device_function, lane_index

PATCH = 8
QUAD = 4
MMA = 16
"""One mma instruction takes 16 rows and 16 of depth, for 8 columns."""
MOST_ROWS = 8
"""Of a fragment. Scratch arrays have room for this many; the compiler drops what is unused."""
DEPTH_A_TURN = 4
"""The multiply-add path reads this much of the depth at a time: a 128-bit load of float32."""


class Runs(NamedTuple):
    """How many neighbouring rows and columns a lane holds: 1, 2 or 4."""

    rows: int
    columns: int


MMA_RUNS = Runs(1, 2)
LONGEST_RUN = 4


def fragment_shape(rows: int, columns: int) -> tuple[int, int]:
    """A lane's share of a warp's matrix."""
    return rows // PATCH, columns // QUAD


@device_function
def corner_in_runs(runs):
    """The row and the column of a lane's first element."""
    return lane_index() // QUAD * runs.rows, lane_index() % QUAD * runs.columns


@device_function
def step_in_runs(index, run, lanes):
    """How far an element lies from that corner, along an axis where so many lanes take turns at runs of this length."""
    return index // run * run * lanes + index % run


@device_function
def lane_row():
    return corner_in_runs(MMA_RUNS)[0]


@device_function
def lane_column():
    return corner_in_runs(MMA_RUNS)[1]


@device_function
def row_step(i):
    return step_in_runs(i, MMA_RUNS.rows, PATCH)


@device_function
def column_step(j):
    return step_in_runs(j, MMA_RUNS.columns, QUAD)


@device_function
def clear(fragment):
    for i in unrolled(fragment.shape[0]):
        for j in unrolled(fragment.shape[1]):
            fragment[i, j] = 0


@device_function
def scale_row(fragment, i, factor):
    for j in unrolled(fragment.shape[1]):
        fragment[i, j] *= factor


@device_function
def scale(fragment, factor):
    for i in unrolled(fragment.shape[0]):
        scale_row(fragment, i, factor)


@device_function
def quad_sum(value):
    """The sum over the four lanes that share a row."""
    value += cuda.shfl_xor_sync(FULL_MASK, value, 1)
    return value + cuda.shfl_xor_sync(FULL_MASK, value, 2)


@device_function
def quad_max(value):
    value = max(value, cuda.shfl_xor_sync(FULL_MASK, value, 1))
    return max(value, cuda.shfl_xor_sync(FULL_MASK, value, 2))


@device_function
def put(tile, fragment, runs):
    """The warp writes its matrix to the corner of a shared tile, rounded to the tile's dtype."""
    row, column = corner_in_runs(runs)
    corner = address_of(tile, row, column)
    for i in unrolled(fragment.shape[0]):
        for patch in unrolled(fragment.shape[1] // 2):
            pair = with_item(splat(fragment[i, 2 * patch], 2), 1, fragment[i, 2 * patch + 1])
            down, across = step_in_runs(i, runs.rows, PATCH), step_in_runs(2 * patch, runs.columns, QUAD)
            store(shared_elements(tile.dtype, corner + down * tile.row_bytes + across * tile.column_bytes), 0, pair)


# Tensor cores: float16 and bfloat16, from sm_80.


@device_function
def _load_square(tile, row, column, is_left):
    """The 16x16 square at (row, column), a register a patch: top left, bottom left, top right, bottom right.

    mma wants a register's two elements to be neighbours in depth: along a row of its left operand, and down a column of
    its right one. Where the tile is stored the other way round, ldmatrix transposes as it loads.
    """
    patch, line = lane_index() // PATCH, lane_index() % PATCH
    down, across = patch % 2 * PATCH, patch // 2 * PATCH
    start = address_of(tile, down + line, across) if is_row_major(tile) else address_of(tile, down, across + line)
    address = start + (row * tile.row_bytes + column * tile.column_bytes)
    return ptx.load_matrices(address) if is_row_major(tile) == is_left else ptx.load_matrices_transposed(address)


@device_function
def _add_squares(totals, squares, right, depth):
    """totals += (a column of 16x16 squares) @ right[depth : depth + 16]"""
    for across in unrolled(right.columns // MMA):
        patches = _load_square(right, depth, across * MMA, False)
        for down in unrolled(totals.shape[0] // 2):
            left = (squares[down, 0], squares[down, 1], squares[down, 2], squares[down, 3])
            for half in unrolled(2):
                i, j = 2 * down, 4 * across + 2 * half
                before = (totals[i, j], totals[i, j + 1], totals[i + 1, j], totals[i + 1, j + 1])
                after = ptx.mma(right.dtype, left, patches[2:] if half else patches[:2], before)
                totals[i, j], totals[i, j + 1], totals[i + 1, j], totals[i + 1, j + 1] = after


@device_function
def mma_tiles(totals, left, right):
    """totals += left @ right, for shared tiles that are stored either way round."""
    squares = cuda.local.array((MOST_ROWS, 4), uint32)
    for step in unrolled(left.columns // MMA):
        for down in unrolled(totals.shape[0] // 2):
            square = _load_square(left, down * MMA, step * MMA, True)
            squares[down, 0], squares[down, 1], squares[down, 2], squares[down, 3] = square
        _add_squares(totals, squares, right, step * MMA)


@intrinsic
def _two_halves(typing_context, dtype, low, high):
    def generate(context, builder, signature, args):
        return ptx.narrow_pair(builder, args[1], args[2], dtype.dtype == types.uint16)

    return types.uint32(dtype, low, high), generate


@device_function
def mma_fragment(totals, left, right, staging):
    """totals += left @ right, for a fragment `left`. Rounded to 16 bits, it is already laid out as mma wants."""
    squares = cuda.local.array((MOST_ROWS, 4), uint32)
    for step in unrolled(right.rows // MMA):
        for down in unrolled(totals.shape[0] // 2):
            for patch in unrolled(4):
                i, j = 2 * down + patch % 2, 4 * step + patch // 2 * 2
                squares[down, patch] = _two_halves(right.dtype, left[i, j], left[i, j + 1])
        _add_squares(totals, squares, right, step * MMA)


# Plain multiply-adds: any float type on any card. A value read from shared memory serves a whole row or column of the
# fragment, and the lanes that want the same value get it in one broadcast.


@device_function
def _read_run(values, first, run, tile, address):
    """values[first : first + run] = the first elements of the rows at `address`, with the widest loads possible."""
    if is_row_major(tile):
        for row in unrolled(run):
            pack = load_vector(shared_elements(tile.dtype, address + row * tile.row_bytes), 0, DEPTH_A_TURN)
            for depth in unrolled(DEPTH_A_TURN):
                values[first + row, depth] = pack[depth]
        return
    for depth in unrolled(DEPTH_A_TURN):
        column = shared_elements(tile.dtype, address + depth * tile.column_bytes)
        if run == 1:
            values[first, depth] = load(column, 0)
        elif run == 2:
            pair = load_vector(column, 0, 2)
            values[first, depth], values[first + 1, depth] = pair[0], pair[1]
        else:
            four = load_vector(column, 0, 4)
            for row in unrolled(4):
                values[first + row, depth] = four[row]


@device_function
def fma_in_runs(totals, left, right, runs):
    """totals += left @ right, for shared tiles that are stored either way round."""
    rows = cuda.local.array((MOST_ROWS, DEPTH_A_TURN), totals.dtype)
    columns = cuda.local.array((LONGEST_RUN, DEPTH_A_TURN), totals.dtype)
    row, column = corner_in_runs(runs)
    left_address, right_address = address_of(left, row, 0), address_of(right, 0, column)
    for _ in rolled(left.columns // DEPTH_A_TURN):
        for run in unrolled(totals.shape[0] // runs.rows):
            first = run * runs.rows
            _read_run(rows, first, runs.rows, left, left_address + first * PATCH * left.row_bytes)
        for run in unrolled(totals.shape[1] // runs.columns):
            first = run * runs.columns
            address = right_address + first * QUAD * right.column_bytes
            _read_run(columns, 0, runs.columns, transposed(right, True), address)
            for depth in unrolled(DEPTH_A_TURN):
                for i in unrolled(totals.shape[0]):
                    for j in unrolled(runs.columns):
                        totals[i, first + j] += rows[i, depth] * columns[j, depth]
        left_address += DEPTH_A_TURN * left.column_bytes
        right_address += DEPTH_A_TURN * right.row_bytes


@device_function
def fma_tiles(totals, left, right):
    fma_in_runs(totals, left, right, MMA_RUNS)


@device_function
def fma_fragment(totals, left, right, staging):
    """totals += left @ right, for a fragment `left`. A lane needs whole rows, so they pass through shared memory."""
    cuda.syncwarp()
    put(staging, left, MMA_RUNS)
    cuda.syncwarp()
    fma_tiles(totals, staging, right)


class Multiplier(NamedTuple):
    """How a warp multiplies."""

    tiles: Any
    fragment: Any


TENSOR_CORES = Multiplier(mma_tiles, mma_fragment)
MULTIPLY_ADD = Multiplier(fma_tiles, fma_fragment)


def multiplier_for(dtype: np.dtype, compute_capability: tuple[int, int]) -> Multiplier:
    return TENSOR_CORES if dtype.itemsize == 2 and compute_capability >= (8, 0) else MULTIPLY_ADD


def accumulator_for(dtype: np.dtype) -> Any:
    return np.float64 if dtype.itemsize == 8 else np.float32
