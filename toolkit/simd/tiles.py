"""The building blocks that matmul and attention share: a register-tiled product, and the copies that feed it.

A *panel* is a strip of columns as wide as the product keeps in registers. Arguments are `simd.pointer`s with strides
in elements.
"""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from toolkit.simd import vectors as simd
from toolkit.simd.jit import helper
from toolkit.simd.lookahead import emit_turn
from toolkit.simd.types import (
    CACHE_LINE,
    FLAGS,
    I32,
    I64,
    REGISTERS,
    VECTOR_BYTES,
    Vector,
    constant,
    element_address,
    load_vector,
    multiply_add,
    prefetch_line,
    splat,
    store_vector,
    vector_like,
)

# A tile's sums, one row of `b` and one element of `a` must all fit in registers: 12 + 2 + 1 of 16, 24 + 4 + 1 of 32.
TILE_ROWS = 6
PANEL_VECTORS = REGISTERS // 8


def _mark_compact(function: ir.Function) -> None:
    function.attributes.add("noinline")
    function.attributes.add("optsize")


@intrinsic
def keep_compact(typing):
    """Stop LLVM from inlining the calling function or unrolling its loops: slow to compile, and no gain on vectors."""
    return types.void(), lambda context, builder, *_: _mark_compact(builder.function)


@intrinsic
def panel_width(typing, like):
    width = PANEL_VECTORS * vector_like(like).lanes
    return types.int64(like), lambda *_: I64(width)


def _shared_function(
    module: ir.Module, name: str, arguments: Sequence[ir.Value], emit: Callable[..., None]
) -> ir.Function:
    """A function of the module that is defined on first use, and neither inlined nor unrolled."""
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(module, kind, name)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        _mark_compact(function)
        builder = ir.IRBuilder(function.append_basic_block())
        emit(builder, *function.args)
        builder.ret_void()
    return function


def _opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Hide where an address came from, or LLVM derives each row from the last, in a chain that sets the pace."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def _emit_tile(vector: Vector, rows: int, builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    out, out_stride, addend, addend_stride, a, a_row_stride, a_step, b, b_stride, depth, first_row = arguments
    cells = [(row, part) for row in range(rows) for part in range(PANEL_VECTORS)]

    def address(start: ir.Value, stride: ir.Value, row: int, part: int = 0) -> ir.Value:
        offset = builder.mul(builder.add(first_row, I64(row)), stride)
        return builder.gep(builder.gep(start, [offset]), [I64(part * vector.lanes)])

    sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(vector.llvm, None)) for cell in cells}
    for row, part in cells:
        if part * VECTOR_BYTES % CACHE_LINE == 0:
            prefetch_line(builder, address(out, out_stride, row, part))
    a_rows = [_opaque(builder, address(a, a_row_stride, row)) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        b_row = builder.gep(b, [builder.mul(loop.index, b_stride)])
        b_parts = [
            load_vector(builder, vector, builder.gep(b_row, [I64(part * vector.lanes)]))
            for part in range(PANEL_VECTORS)
        ]
        for row in range(rows):
            element = builder.load(builder.gep(a_rows[row], [builder.mul(loop.index, a_step)]))
            factor = splat(builder, element, vector.lanes)
            for part, b_part in enumerate(b_parts):
                total = multiply_add(builder, vector, factor, b_part, builder.load(sums[row, part]))
                builder.store(total, sums[row, part])
    for cell in cells:
        earlier = load_vector(builder, vector, address(addend, addend_stride, *cell))
        total = builder.fadd(earlier, builder.load(sums[cell]), flags=FLAGS)
        store_vector(builder, vector, address(out, out_stride, *cell), total)


def _emit_product(vector: Vector, has_queue: bool, builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Whole tiles, then the rows left over as tiles of 4, 2 and 1."""
    *operands, rows, queue = arguments

    def multiply_tile(first_row: ir.Value, height: int) -> None:
        name, emit = f"multiply_tile_{height}_{vector.suffix}", partial(_emit_tile, vector, height)
        if has_queue:
            emit_turn(builder, queue)
        builder.call(_shared_function(builder.module, name, [*operands, first_row], emit), [*operands, first_row])

    with cgutils.for_range(builder, builder.udiv(rows, I64(TILE_ROWS))) as loop:
        multiply_tile(builder.mul(loop.index, I64(TILE_ROWS)), TILE_ROWS)
    left_over = builder.urem(rows, I64(TILE_ROWS))
    for height in 4, 2, 1:
        with builder.if_then(builder.icmp_unsigned("!=", builder.and_(left_over, I64(height)), I64(0))):
            multiply_tile(builder.sub(rows, builder.and_(left_over, I64(2 * height - 1))), height)


@intrinsic
def multiply_panel(
    typing, out, out_stride, addend, addend_stride, a, a_row_stride, a_step, b, b_stride, depth, row_count, queue
):
    """out[row, :] = addend[row, :] + sum(a[row, step] * b[step, :] for step in range(depth)), over one panel.

    `a` is read an element at a time, so swapping its strides transposes it for free. `addend` is `out` to accumulate,
    or one row with stride 0: a bias, or zeros. `queue` is None, or one of `simd.lookahead`.
    """
    vector = vector_like(out)

    def generate(context, builder, signature, arguments):
        has_queue = isinstance(queue, types.CPointer)
        name, emit = f"multiply_panel_{vector.suffix}_{has_queue}", partial(_emit_product, vector, has_queue)
        builder.call(_shared_function(builder.module, name, arguments, emit), arguments)

    matrix = types.CPointer(vector.dtype), types.int64
    return types.void(*matrix, *matrix, *matrix, types.int64, *matrix, types.int64, types.int64, queue), generate


@intrinsic
def _transpose_square(typing, target, target_stride, source, source_stride):
    """Transpose lanes x lanes elements, by swapping the off-diagonal quarters of ever larger squares."""
    vector = vector_like(target)
    lanes = vector.lanes

    def generate(context, builder, signature, arguments):
        def row_of(start, stride, row):
            return builder.gep(start, [builder.mul(stride, I64(row))])

        rows = [load_vector(builder, vector, row_of(arguments[2], arguments[3], row)) for row in range(lanes)]
        for side in (1 << level for level in range(lanes.bit_length() - 1)):
            upper = constant(I32, [lanes + lane - side if lane & side else lane for lane in range(lanes)])
            lower = constant(I32, [lanes + lane if lane & side else lane + side for lane in range(lanes)])
            rows = [
                builder.shuffle_vector(rows[row & ~side], rows[row | side], lower if row & side else upper)
                for row in range(lanes)
            ]
        for row in range(lanes):
            store_vector(builder, vector, row_of(arguments[0], arguments[1], row), rows[row])

    return types.void(target, types.int64, target, types.int64), generate


@helper
def copy_transposed(target, target_stride, source, source_stride, rows, columns):
    """target[column, row] = source[row, column]"""
    keep_compact()
    lanes = simd.lanes(target)
    whole_rows, whole_columns = rows - rows % lanes, columns - columns % lanes
    for row in range(0, whole_rows, lanes):
        for column in range(0, whole_columns, lanes):
            corner = simd.pointer(source, row * source_stride + column)
            _transpose_square(simd.pointer(target, column * target_stride + row), target_stride, corner, source_stride)
    for row in range(rows):
        column = whole_columns if row < whole_rows else 0
        while column < columns:
            target[column * target_stride + row] = source[row * source_stride + column]
            column += 1


@helper
def copy_rows(target, target_stride, source, source_stride, rows, columns):
    keep_compact()
    for row in range(rows):
        for column in range(0, columns, simd.lanes(target)):
            value = simd.load_part(source, row * source_stride + column, columns - column, 0)
            simd.store_part(target, row * target_stride + column, columns - column, value)


@helper
def clear_rows(target, stride, rows, columns):
    keep_compact()
    for row in range(rows):
        for column in range(0, columns, simd.lanes(target)):
            simd.store_part(target, row * stride + column, columns - column, simd.full(target, 0))


@helper
def round_up(count, multiple):
    return (count + multiple - 1) // multiple * multiple


@helper
def pack_panels(target, source, step_stride, column_stride, depth, columns):
    """Lay out a [depth, columns] matrix as [panel, depth, panel width], with zeros past the last column.

    One of the two strides is 1.
    """
    keep_compact()
    width, lanes = panel_width(target), simd.lanes(target)
    whole = columns - columns % width
    if whole < columns:
        clear_rows(simd.pointer(target, whole * depth), width, depth, width)
    if column_stride != 1:
        for first in range(0, columns, width):
            panel, rows = simd.pointer(target, first * depth), simd.pointer(source, first * column_stride)
            copy_transposed(panel, width, rows, column_stride, min(width, columns - first), depth)
        return
    # A few rows at a time, so that reads and writes both move along cache lines that are already on their way.
    for first_step in range(0, depth, 8):
        for first in range(0, whole, width):
            for step in range(first_step, min(first_step + 8, depth)):
                for part in range(PANEL_VECTORS):
                    value = simd.load(source, step * step_stride + first + part * lanes)
                    simd.store(target, first * depth + step * width + part * lanes, value)
    if whole < columns:
        last_panel = simd.pointer(target, whole * depth)
        copy_rows(last_panel, width, simd.pointer(source, whole), step_stride, depth, columns - whole)


@intrinsic
def aligned_start(typing, workspace):
    """The first element of an array that begins a cache line. Allocate CACHE_LINE spare elements for it."""

    def generate(context, builder, signature, arguments):
        start = element_address(context, builder, workspace, arguments[0], I64(0))
        gap = builder.and_(builder.neg(builder.ptrtoint(start, I64)), I64(CACHE_LINE - 1))
        return builder.gep(start, [builder.udiv(gap, I64(workspace.dtype.bitwidth // 8))])

    return types.CPointer(workspace.dtype)(workspace), generate
