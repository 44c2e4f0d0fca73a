"""How CUDA kernels that reduce along rows, such as layer norm and softmax, share the rows among threads.

A *team* of threads works on one row at a time: a warp if the row fits in its registers, else the whole block. The
threads take the row's packs in turn, so that their accesses coalesce, and each keeps its own in numbered *slots*::

    row of 12 packs, team of 4    | 0 1 2 3 | 0 1 2 3 | 0 1 2 3 |    thread
                                    slot 0    slot 1    slot 2

A row too wide even for the block's registers is held in global scratch memory, by the same code.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.dtypes import compute_dtype
from toolkit.kernel.loops import rolled, unrolled
from toolkit.kernel.vectors import cast_like, load_vector, splat, store, vector_width
from toolkit.kernel.warp import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    block_max,
    block_sum,
    blocks_for,
    device_function,
    warp_max,
    warp_sum,
)

MAX_SLOTS = 8
MAX_BYTES_PER_THREAD = 128  # of one held row; a backward kernel holds up to five
MAX_STAGED_BYTES = 12 * 1024  # of one parameter; a block stages up to three in its 48 KiB
ENOUGH_BLOCKS = 32


def row_layout(columns: int, dtype: np.dtype, first_column: int = 0) -> RowLayout:
    """The layout for rows of this width. Packs also line up with `first_column`, where a shard starts."""
    width, compute = min(vector_width(columns, dtype), vector_width(first_column, dtype)), compute_dtype(dtype)
    most_slots = min(MAX_SLOTS, MAX_BYTES_PER_THREAD // (width * compute.itemsize))
    size = WARP_SIZE if columns <= WARP_SIZE * most_slots * width else THREADS
    slots = blocks_for(columns, size * width)
    if width == 1:
        slots = max(slots, most_slots)  # odd widths are rare, so they share a kernel
    return _teams(width, size, slots, slots <= most_slots, compute)


class RowLayout:
    """One layout: its constants, and device functions that are compiled for them."""

    def __init__(self, width: int, size: int, slots: int, in_registers: bool, compute: np.dtype) -> None:
        self.width, self.size, self.slots, self.in_registers = width, size, slots, in_registers
        self.compute: Any = compute.type
        self.count = THREADS // size
        self.block = (size, self.count)
        """threadIdx.x is a thread's place in its team, and threadIdx.y is the team."""
        self.loop = unrolled if in_registers else rolled
        self.held = slots * width if in_registers else width
        """The length of a local array that holds a thread's share of a row."""
        self.capacity = slots * size * width
        self.stages = self.capacity * compute.itemsize <= MAX_STAGED_BYTES
        self.staged = self.capacity if self.stages else width
        """The length of a shared array for `stage`."""
        self.locate, self.rows_of_team = _positions(self)
        self.read_row, self.write_row = _transfers(self)
        self.sum, self.max, self.from_first_thread = _reductions(size)
        self.stage, self.parameter = _parameters(self)

    def rows_per_block(self, rows: int, most: int) -> int:
        """More rows spread the cost of a block's parameters; fewer give a small input more blocks."""
        return max(min(rows // ENOUGH_BLOCKS, most) // self.count, 1) * self.count

    def launch_bounds(self, most_held_bytes: int = MAX_BYTES_PER_THREAD) -> tuple[int, int]:
        """Two blocks a multiprocessor, or one where a thread's share of a row is so large that two would spill.

        Left to choose, the assembler may spill a little to fit in one more block.
        """
        return THREADS, 2 if self.held * np.dtype(self.compute).itemsize <= most_held_bytes else 1

    def scratch(self, ctx: Any, blocks: int, arrays: int = 1) -> Any:
        """Where each block holds `arrays` rows, or None if they fit in registers."""
        return None if self.in_registers else ctx.empty((blocks, arrays, self.capacity), self.compute)


_teams = functools.cache(RowLayout)


def _positions(teams: RowLayout) -> tuple[Any, Any]:
    width, size, slots, in_registers, count = teams.width, teams.size, teams.slots, teams.in_registers, teams.count
    full_slots = slots - 1 if width > 1 else 0  # an unrolled loop need not test these

    @device_function
    def locate(slot, columns):
        """This thread's pack in a slot: its column, its place in a held row, and whether the row reaches it."""
        column = uint32((slot * size + cuda.threadIdx.x) * width)
        place = uint32(slot * width) if in_registers else column
        return column, place, (in_registers and slot < full_slots) or column < uint32(columns)

    @device_function
    def rows_of_team(rows, rows_per_block):
        """The arguments of `range` for this team's rows."""
        first = uint32(uint32(cuda.blockIdx.x) * uint32(rows_per_block))
        return (
            uint32(first + cuda.threadIdx.y),
            min(uint32(first + uint32(rows_per_block)), uint32(rows)),
            uint32(count),
        )

    return locate, rows_of_team


def _transfers(teams: RowLayout) -> tuple[Any, Any]:
    """Reading a whole row before any store puts all its loads in flight at once: none may pass a store."""
    width, slots, loop, locate = teams.width, teams.slots, teams.loop, teams.locate

    @device_function
    def read_row(held, source, first, columns):
        for slot in loop(slots):
            column, place, is_inside = locate(slot, columns)
            if is_inside:
                store(held, place, load_vector(source, first + column, width))

    @device_function
    def write_row(target, first, columns, held):
        for slot in loop(slots):
            column, place, is_inside = locate(slot, columns)
            if is_inside:
                store(target, first + column, load_vector(held, place, width))

    return read_row, write_row


def _reductions(size: int) -> tuple[Any, Any, Any]:
    """Each gives its result to every thread of the team. `meeting` is shared memory with a place for each warp."""
    if size > WARP_SIZE:
        return block_sum, block_max, _from_first_in_block
    return _sum_in_warp, _max_in_warp, _from_first_in_warp


@device_function
def _sum_in_warp(value, meeting):
    return warp_sum(value)


@device_function
def _max_in_warp(value, meeting):
    return warp_max(value)


@device_function
def _from_first_in_warp(value, meeting):
    return cuda.shfl_sync(FULL_MASK, value, 0)


@device_function
def _from_first_in_block(value, meeting):
    # Inside the call, Python 3.12 would give each arm of this choice its own copy of the barriers.
    own = value if cuda.threadIdx.x == 0 else cast_like(value, 0)
    return block_sum(own, meeting)


def _parameters(teams: RowLayout) -> tuple[Any, Any]:
    width, size, stages = teams.width, teams.size, teams.stages

    @device_function
    def stage(vector, shared):
        """Copy a per-column parameter to shared memory, to be read once a block, not once a row. A barrier follows."""
        if vector is not None and stages:
            column = uint32((cuda.threadIdx.y * size + cuda.threadIdx.x) * width)
            while column < vector.size:
                store(shared, column, load_vector(vector, column, width))
                column = uint32(column + THREADS * width)

    @device_function
    def parameter(vector, shared, column, default):
        """A pack of a parameter that `stage` has seen, or of `default` if there is none."""
        if vector is None:
            return splat(cast_like(shared, default), width)
        return load_vector(shared, column, width) if stages else load_vector(vector, column, width)

    return stage, parameter
