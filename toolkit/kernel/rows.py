"""How kernels that reduce along rows, such as layer norm and softmax, share the rows among threads.

One warp works on a row if that fits in its registers, and otherwise the whole block. The threads take the row's vectors
in turn, so that their accesses coalesce, and each keeps its own in numbered *slots*::

    row of 12 vectors, 4 threads    | 0 1 2 3 | 0 1 2 3 | 0 1 2 3 |    thread
                                      slot 0    slot 1    slot 2

A kernel either loads a whole `Row` and computes with it as with a number, or loops over the slots itself. The loop
also serves a row too wide for the block's registers, which it holds in global scratch memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import models, register_model

from toolkit.dtypes import as_dtype, compute_dtype
from toolkit.kernel import loops, ptx
from toolkit.kernel.extending import I32, Code, Definition, Int, Static, builtin, check_integers
from toolkit.kernel.indices import THREADS, WARP_SIZE, blocks_for, device_function
from toolkit.kernel.memory import access, check_array, vector_width
from toolkit.kernel.reductions import reduction, warp_max, warp_sum
from toolkit.kernel.vectors import Vector, add, elements_of, larger, pack, reduce_tree, unpack

MAX_SLOTS = 8
MAX_BYTES_PER_THREAD = 128  # of one held row; a backward kernel holds up to five
MAX_ROW_COLUMNS = 32768  # of a `Row`: 128 values per thread
MIN_BLOCKS = 32


def row_layout(columns: int, dtype: Any, first_column: int = 0) -> RowLayout:
    """The layout for rows of this width. Vectors also line up with `first_column`, where a shard starts."""
    if not isinstance(columns, int | np.integer) or columns < 0:
        raise ValueError(f"columns: got {columns!r}, wanted an integer of at least 0")
    dtype = as_dtype(dtype)
    width, compute = vector_width(math.gcd(columns, first_column), dtype), compute_dtype(dtype)
    max_slots = min(MAX_SLOTS, MAX_BYTES_PER_THREAD // (width * compute.itemsize))
    threads = WARP_SIZE if columns <= WARP_SIZE * max_slots * width else THREADS
    slots = max(blocks_for(int(columns), threads * width), 1)
    if width == 1:
        slots = max(slots, max_slots)  # odd widths are rare, so they share a kernel
    return RowLayout(width, threads, slots, slots <= max_slots, compute.type)


def _in_kernels(definition: Callable[..., Definition]) -> Any:
    """A method for kernels. See `toolkit.kernel.extending`."""
    bound = functools.cache(functools.partial(builtin, definition))
    return property(lambda layout: bound(layout), doc=definition.__doc__)


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """What `row_layout` gives. A kernel that closes over one is compiled for it, and sees its attributes as constants.

    threadIdx.x is a thread's place in its row, and threadIdx.y says which of the block's rows that is.
    """

    width: int
    threads_per_row: int
    slots: int
    in_registers: bool
    compute: Any

    @property
    def _numba_type_(self) -> Static:
        return Static(self)

    # For launchers.

    @property
    def block(self) -> tuple[int, int]:
        return self.threads_per_row, THREADS // self.threads_per_row

    def rows_per_block(self, rows: int, limit: int) -> int:
        """More rows spread the cost of a block's parameters; fewer give a small input more blocks."""
        return max(min(rows // MIN_BLOCKS, limit) // self.block[1], 1) * self.block[1]

    def blocks(self, rows: int, max_rows_per_block: int = 32) -> int:
        """A good size of grid for so many rows. `rows` covers them with any."""
        return blocks_for(rows, self.rows_per_block(rows, max_rows_per_block))

    def launch_bounds(self, max_held_bytes: int = MAX_BYTES_PER_THREAD) -> tuple[int, int]:
        """Two blocks per multiprocessor, or one where a thread's share of a row is so large that two would spill.

        Left to choose, the assembler may spill a little to fit in one more block.
        """
        held_bytes = self.slots * self.width * np.dtype(self.compute).itemsize if self.in_registers else 0
        return THREADS, 2 if held_bytes <= max_held_bytes else 1

    def scratch(self, ctx: Any, blocks: int, arrays: int = 1) -> Any:
        """Where each block holds `arrays` rows, or None if they fit in registers."""
        return None if self.in_registers else ctx.empty((blocks, arrays, self.capacity), self.compute)

    # For loops over slots.

    @property
    def capacity(self) -> int:
        """The widest row that the slots cover."""
        return self.slots * self.threads_per_row * self.width

    @property
    def held(self) -> int:
        """The length of a local array that holds a thread's share of a row."""
        return self.slots * self.width if self.in_registers else self.width

    @property
    def loop(self) -> Any:
        return loops.unrolled if self.in_registers else loops.rolled

    @property
    def _full_slots(self) -> int:
        """Those that every row of this layout fills, and that an unrolled loop therefore need not test."""
        return self.slots - 1 if self.width > 1 else 0

    def _check_block(self, code: Code, axes: str) -> None:
        """With another block, rows or columns would be left out in silence."""
        for axis, size in zip(axes, self.block, strict=False):
            code.call(_require_the_layouts_block, [code.special(f"ntid.{axis}").equals(size).value], [types.boolean])

    def _column(self, code: Code, slot: Any) -> Int:
        return ((code.special("tid.x") + slot * self.threads_per_row) * self.width).i32.i64

    @_in_kernels
    def locate(self, slot, columns):
        """This thread's vector in a slot: its column, its index in a held row, and whether the row reaches it."""
        check_integers(slot=slot, columns=columns)
        result = types.Tuple([types.uint32, types.uint32, types.boolean])

        def emit(code, at, length):
            at = code.int(at, slot)
            column = self._column(code, at)
            index, is_inside = column, column.i32.below(code.index(length, columns).i32)
            if self.in_registers:
                index, is_inside = at * self.width, (at < self._full_slots) | is_inside
            return code.context.make_tuple(code.builder, result, [column.i32.value, index.i32.value, is_inside.value])

        return result, emit

    @_in_kernels
    def rows(self, count):
        """Loop over the rows, of `count`, that fall to this thread. The grid's blocks take turns at them."""
        check_integers(count=count)

        def emit(code, stop):
            self._check_block(code, "xy")
            first = code.special("ctaid.x") * self.block[1] + code.special("tid.y")
            bounds = first, code.index(stop, count), code.special("nctaid.x") * self.block[1]
            return loops.counter(code, loops.ROLLED, *(each.i32.value for each in bounds))

        return loops.ROLLED, emit

    @_in_kernels
    def sum(self, value, scratch=None):
        """The sum of a scalar over the threads of a row, in each of them. `scratch` is as for `block_sum`."""
        return reduction(warp_sum, value, scratch, self.threads_per_row > WARP_SIZE)

    @_in_kernels
    def max(self, value, scratch=None):
        """The largest of a scalar over the threads of a row, in each of them."""
        return reduction(warp_max, value, scratch, self.threads_per_row > WARP_SIZE)

    # For whole rows.

    def _row_type(self, array: Any, is_written: bool = False) -> Row:
        dtype = check_array("array", array, is_written)
        if array.ndim == 0 or self.capacity > MAX_ROW_COLUMNS:
            raise TypeError(
                f"got {array} and a layout for {self.capacity:,} columns, wanted rows of at most {MAX_ROW_COLUMNS:,}; "
                "loop over the slots of wider ones"
            )
        return Row(dtype, self)

    def _columns_of(self, code: Code, value: Any, array: Any) -> Int:
        """The length of the array's rows. It stops the kernel if this layout is not for them."""
        self._check_block(code, "x")
        columns = code.shape(value, array)[-1].i32
        filled = self._full_slots * self.threads_per_row * self.width
        fits = (columns >= filled) & (columns <= self.capacity) & (columns % self.width).equals(0)
        code.call(_require_the_width_that_the_layout_is_for, [fits.value], [types.boolean])
        return columns

    def _is_inside(self, code: Code, slot: int, columns: Int) -> Any:
        return slot < self._full_slots or self._column(code, slot).i32 < columns

    @_in_kernels
    def load(self, array, row=0):
        """A row of an array, in the compute type. Rows lie along the last axis, and are counted over all the others."""
        result = self._row_type(array)
        check_integers(row=row)

        def emit(code, source, at):
            columns, elements = self._columns_of(code, source, array), []
            first = code.index(at, row) * columns.i64
            for slot in range(self.slots):
                vector = access(code, source, array, (first + self._column(code, slot)).i32.i64, self.width)
                bits = cgutils.alloca_once_value(code.builder, vector.bits(None))
                with code.when(self._is_inside(code, slot, columns)):
                    code.builder.store(vector.read_bits(), bits)
                elements.append((vector, bits))
            decoded = [each for vector, bits in elements for each in vector.decode(code.builder.load(bits))]
            return result.join(code, decoded, columns)

        return result, emit

    @_in_kernels
    def store(self, array, row, values):
        """Write a row, rounded to the array's type."""
        dtype = self._row_type(array, is_written=True).dtype
        check_integers(row=row)
        if not isinstance(values, Row) or values.layout != self:
            raise TypeError(f"values: got {values}, wanted a row of this layout")

        def emit(code, target, at, value):
            columns, elements = self._columns_of(code, target, array), elements_of(code, value, values, dtype, 0)
            is_equal = columns.equals(values.columns(code, value))
            code.call(_require_the_width_that_the_layout_is_for, [is_equal.value], [types.boolean])
            first = code.index(at, row) * columns.i64
            for slot in range(self.slots):
                with code.when(self._is_inside(code, slot, columns)):
                    vector = access(code, target, array, (first + self._column(code, slot)).i32.i64, self.width)
                    vector.write(elements[slot * self.width : (slot + 1) * self.width])

        return types.none, emit

    @_in_kernels
    def zeros(self, array):
        """A row of zeros, with the width and the compute type of an array's rows."""
        result = self._row_type(array)

        def emit(code, value):
            zero = code.context.get_constant(result.dtype, 0)
            return result.join(code, [zero] * result.width, self._columns_of(code, value, array))

        return result, emit

    @property
    def load_parameter(self) -> Any:
        """`load_parameter(vector)` is `load(vector)`, but the block reads it only once. Every thread must call it."""
        return self.load if self.block[1] == 1 else _through_shared_memory(self)[0]

    @property
    def store_block_sum(self) -> Any:
        """`store_block_sum(array, row, values)` is `store`, of the sum of the rows that the block's warps hold."""
        return self.store if self.block[1] == 1 else _through_shared_memory(self)[1]


_trap = ptx.inline_ptx("trap;", types.void())


@device_function
def _require_the_width_that_the_layout_is_for(fits):
    if not fits:
        _trap()  # the array's rows have another width than the one given to row_layout


@device_function
def _require_the_layouts_block(fits):
    if not fits:
        _trap()  # the kernel was launched with another block than layout.block


@functools.cache
def _through_shared_memory(layout: RowLayout) -> tuple[Any, Any]:
    """For blocks in which each warp has a row of its own."""
    warps, capacity = layout.block[1], layout.capacity

    @device_function
    def load_parameter(vector):
        smem = cuda.shared.array(capacity, layout.compute, alignment=16)[: vector.shape[-1]]
        if cuda.threadIdx.y == 0:
            layout.store(smem, 0, layout.load(vector))
        cuda.syncthreads()
        values = layout.load(smem)
        cuda.syncthreads()
        return values

    @device_function
    def store_block_sum(array, row, values):
        smem, columns = cuda.shared.array((warps, capacity), values.dtype, alignment=16), array.shape[-1]
        layout.store(smem[cuda.threadIdx.y, :columns], 0, values)
        cuda.syncthreads()
        if cuda.threadIdx.y == 0:
            for warp in loops.rolled(warps - 1):
                values += layout.load(smem[warp + 1, :columns])
            layout.store(array, row, values)
        cuda.syncthreads()

    return load_parameter, store_block_sum


class Row(Vector):
    """A thread's share of a row, with the row's length. What lies past its end is computed, but never used."""

    def __init__(self, dtype: Any, layout: RowLayout) -> None:
        self.layout = layout
        super().__init__(dtype, layout.slots * layout.width)

    def describe(self) -> str:
        layout = self.layout
        return f"Row({self.dtype} x {layout.width} x {layout.threads_per_row} threads x {layout.slots} slots)"

    def of(self, dtype: Any) -> Row:
        return Row(dtype, self.layout)

    def elements(self, code: Code, value: Any) -> list[Any]:
        return unpack(code.builder, code.builder.extract_value(value, 0))

    def columns(self, code: Code, value: Any) -> Int:
        return Int(code.builder, code.builder.extract_value(value, 1))

    def join(self, code: Code, elements: list[Any], columns: Int) -> Any:
        return cgutils.make_anonymous_struct(code.builder, [pack(code.builder, elements), columns.value])

    def build(self, code: Code, elements: list[Any], model: Any = None) -> Any:
        return self.join(code, elements, self.columns(code, model))

    def _reduce(self, operation: Any, neutral: float, over_warp: Any) -> Definition:
        layout, dtype = self.layout, self.dtype
        if not isinstance(dtype, types.Float):
            raise TypeError(f"got {self}, wanted floats; `cast_like` converts")
        across = reduction(over_warp, dtype, types.none, layout.threads_per_row > WARP_SIZE)[1]

        def emit(code, value):
            elements, partials = self.elements(code, value), []
            for slot in range(layout.slots):
                own = reduce_tree(code, operation, dtype, elements[slot * layout.width : (slot + 1) * layout.width])
                is_inside = layout._is_inside(code, slot, self.columns(code, value))
                partials.append(
                    own if is_inside is True else code.builder.select(is_inside.value, own, own.type(neutral))
                )
            return across(code, reduce_tree(code, operation, dtype, partials), code.context.get_dummy_value())

        return dtype, emit

    def call_sum(self):
        """Over the whole row, in every thread that shares it."""
        return self._reduce(add, 0.0, warp_sum)

    def call_max(self):
        return self._reduce(larger, -math.inf, warp_max)

    def call_mean(self):
        dtype, total = self.call_sum()

        def emit(code, value):
            count = code.cast(self.columns(code, value).value, types.int32, dtype)
            return code.builder.fdiv(total(code, value), count)

        return dtype, emit


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Row) -> None:
        elements = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.width)
        super().__init__(manager, kind, ir.LiteralStructType([elements, I32]))
