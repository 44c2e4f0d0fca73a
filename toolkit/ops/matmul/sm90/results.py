"""What a consumer warp does with its finished 16 rows. Warps never wait for each other here."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, uint64, void
from numpy import int32, int64, uint32

from toolkit.devices.arrays import DeviceArray
from toolkit.formula.graph import Program
from toolkit.kernel import (
    FULL_MASK,
    WARP_SIZE,
    copy_vector,
    device_function,
    divmod32,
    inline_ptx,
    lane_index,
    load,
    load_vector,
    make_vector,
    rolled,
    sm90,
    store,
    unrolled,
)
from toolkit.ops.matmul.cuda_epilogue import vector_writer

WARP_ROWS, STRIP = 16, 64
"""A warp's rows leave through shared memory a strip of columns at a time, to reach global memory in whole lines."""
VECTOR = 8
LANES_DOWN = WARP_SIZE * VECTOR // STRIP


class Merging(NamedTuple):
    """Consecutive jobs are the `splits` parts of one tile's depth."""

    splits: int
    partials: DeviceArray  # float32 [jobs, warps, a warp's elements]
    arrivals: DeviceArray  # a counter for each warp of each tile


@device_function
def _write_partial(partial, first, acc):
    for pair in unrolled(acc.shape[1] // 2):
        j, place = 2 * pair, first + (pair * WARP_SIZE + lane_index()) * 4
        store(partial, place, make_vector(acc[0, j], acc[0, j + 1], acc[1, j], acc[1, j + 1]))
        acc[0, j] = acc[0, j + 1] = acc[1, j] = acc[1, j + 1] = 0


@device_function
def _add_partial(partial, first, acc):
    for pair in unrolled(acc.shape[1] // 2):
        terms = load_vector(partial, first + (pair * WARP_SIZE + lane_index()) * 4, 4)
        for k in unrolled(4):
            acc[k // 2, 2 * pair + k % 2] += terms[k]


@device_function
def merge_splits(merging, number, warp, acc, sums):
    """True in the last warp to finish its rows of a tile, whose fragments then hold every split's, added in order."""
    splits, partials, arrivals = merging
    if splits == 1:
        return True
    tile, own = divmod32(number, splits)[0], partials[uint32(number), uint32(warp)]
    _write_partial(own, 0, acc)
    if sums is not None:
        _write_partial(own, acc.rows * acc.columns, sums)
    cuda.threadfence()
    cuda.syncwarp()
    before = uint32(0)
    if lane_index() == 0:  # the last arrival wraps the counter round to zero, ready for the next launch
        before = cuda.atomic.inc(arrivals, uint32(tile * partials.shape[1] + warp), uint32(splits - 1))
        cuda.threadfence()
    cuda.syncwarp()
    if cuda.shfl_sync(FULL_MASK, int32(before), 0) != splits - 1:
        return False
    for split in rolled(splits):
        other = partials[uint32(tile * splits + split), uint32(warp)]
        _add_partial(other, 0, acc)
        if sums is not None:
            _add_partial(other, acc.rows * acc.columns, sums)
    return True


@device_function
def fetch_bias(held, bias, row, first_column):
    """The lanes share a tile's columns. Called before the main loop, which hides the wait."""
    for turn in unrolled(held.size):
        column = min(int32(first_column + turn * WARP_SIZE + lane_index()), int32(bias.shape[1] - 1))
        held[turn] = load(bias, row * bias.shape[1] + column)


@device_function
def add_bias(acc, held, exchange):
    """`exchange` is the warp's own row of shared memory, through which each lane gets its fragment's columns."""
    cuda.syncwarp()
    for turn in unrolled(held.size):
        store(exchange, turn * WARP_SIZE + lane_index(), held[turn])
    cuda.syncwarp()
    for pair in unrolled(acc.shape[1] // 2):
        values = load_vector(exchange, acc.lane_column + acc.column_offset(2 * pair), 2)
        for k in unrolled(4):
            acc[k // 2, 2 * pair + k % 2] += values[k % 2]


@device_function
def write_sums(target, row, first_column, sums):
    """Every column of the fragment holds the same 16 sums."""
    for i in unrolled(2):
        column = first_column + sums.lane_row + sums.row_offset(i)
        if sums.lane_column == 0 and column < target.shape[1]:
            store(target, row * target.shape[1] + column, sums[i, 0])


@device_function
def _copy_strip(out, arrays, first, rows, strip, row, column):
    """A lane takes the vector at `column` in every fourth row from `row`. `first` is its column's top in `out`."""
    for turn in unrolled(WARP_ROWS // LANES_DOWN):
        own_row = row + turn * LANES_DOWN
        if own_row < rows:
            copy_vector(out, first + own_row * out.shape[1], strip.row(own_row), column, VECTOR)


@functools.cache
def _vector_loader(count: int) -> Any:
    """``load_vectors(arrays, index)`` gives a tuple with a vector of each of `count` arrays."""
    if not count:
        return device_function(lambda arrays, index: ())
    load_others = _vector_loader(count - 1)

    @device_function
    def load_vectors(arrays, index):
        return (load_vector(arrays[0], index, VECTOR), *load_others(arrays[1:], index))

    return load_vectors


_prefetch_line = inline_ptx("prefetch.L2 [$0];", void(uint64), pure=False)


@device_function
def prefetch_inputs(out, arrays, row, column, rows, acc):
    """Before the main loop: start moving the formula's other inputs for a warp's rows into the L2 cache."""
    for turn in unrolled(WARP_ROWS * acc.columns // (STRIP * WARP_SIZE)):
        down, across = divmod32((turn * WARP_SIZE + lane_index()) * STRIP, acc.columns)
        if down < rows and column + across < out.shape[1]:
            for array in arrays[1]:
                _prefetch_line(
                    int64(array.ctypes.data) + ((row + down) * out.shape[1] + column + across) * array.itemsize
                )


def _formula_strip(dtype: np.dtype, formula: Program, inputs: int) -> Any:
    write_vector, load_vectors = vector_writer(formula, dtype, VECTOR), _vector_loader(inputs)

    @device_function
    def write_strip(out, arrays, first, rows, strip, row, column):
        """With only two warps for each scheduler, nothing else would hide a load: inputs come a turn ahead."""
        ahead = load_vectors(arrays[1], first + min(row, rows - 1) * out.shape[1])
        for turn in rolled((rows - row + LANES_DOWN - 1) // LANES_DOWN):
            own_row, held = row + turn * LANES_DOWN, ahead
            if own_row + LANES_DOWN < rows:
                ahead = load_vectors(arrays[1], first + (own_row + LANES_DOWN) * out.shape[1])
            product = load_vector(strip.row(own_row), column, VECTOR)
            write_vector((arrays[0], held), first + own_row * out.shape[1], product)

    return write_strip


@functools.cache
def fragment_writer(dtype: np.dtype, width: int, formula: Program | None, inputs: int) -> Any:
    """``write(out, arrays, row, column, rows, acc, strip)`` puts `rows` of a fragment at that corner of `out`.

    With a `width` of 1 or 2, for float32 or for odd rows, they go straight from the registers, and with no formula.
    """
    write_strip = _formula_strip(dtype, formula, inputs) if formula else _copy_strip

    @device_function
    def by_strips(out, arrays, row, column, rows, acc, strip):
        down, across = divmod32(lane_index() * VECTOR, STRIP)
        for part in unrolled(acc.columns // STRIP):
            cuda.syncwarp()
            sm90.stmatrix(strip, acc, part * STRIP)
            cuda.syncwarp()
            own_column = column + part * STRIP + across
            if own_column < out.shape[1]:
                first = row * out.shape[1] + own_column
                write_strip(out, arrays, first, int32(min(rows, WARP_ROWS)), strip, int32(down), across)

    @device_function
    def from_registers(out, arrays, row, column, rows, acc, strip):
        columns_left = int32(out.shape[1] - column - acc.lane_column)
        for i in unrolled(2):
            own_row = acc.lane_row + acc.row_offset(i)
            first = uint32((row + own_row) * out.shape[1] + column + acc.lane_column)
            for run in unrolled(acc.shape[1] // width):
                j = run * width
                if own_row < rows and acc.column_offset(j) < columns_left:
                    if width == 1:
                        store(out, first + acc.column_offset(j), acc[i, j])
                    else:
                        store(out, first + acc.column_offset(j), make_vector(acc[i, j], acc[i, j + 1]))

    return by_strips if width == VECTOR else from_registers
