"""Rectangles of global and shared memory, and the copies between them, for matmul and attention.

A `Tile` is an address, a shape and two strides. The shape and strides of a shared tile are constants, so once the
device functions are inlined all of the bookkeeping below folds into immediate offsets.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic
from numpy import int32, int64, uint32

from toolkit.jit.target import Target
from toolkit.kernel import ptx
from toolkit.kernel.loops import rolled, unrolled
from toolkit.kernel.vectors import copy_vector
from toolkit.kernel.warp import THREADS, blocks_for, device_function, divmod32, thread_index

CHUNK_BYTES = 16
"""What one thread copies at a time."""
CHUNKS_A_LINE = 8
"""Neighbouring threads copy one 128-byte line: whole sectors of global memory, and each shared bank once."""

_I8, _I64 = ir.IntType(8), ir.IntType(64)


class Tile(NamedTuple):
    address: int
    rows: int64
    columns: int64
    row_bytes: int  # from one row to the next
    column_bytes: int
    dtype: Any


@intrinsic
def _start_of(typing_context, array):
    def generate(context, builder, signature, args):
        data = builder.bitcast(context.make_array(array)(context, builder, args[0]).data, _I8.as_pointer())
        return builder.ptrtoint(builder.addrspacecast(data, _I8.as_pointer(ptx.GLOBAL)), _I64)

    return types.int64(array), generate


@intrinsic
def _itemsize(typing_context, array):
    """As a constant. Numba reads `array.itemsize` from the kernel's arguments."""
    return types.int64(array), lambda *_: _I64(array.dtype.bitwidth // 8)


@intrinsic
def shared_start(typing_context):
    """The address of the shared memory that the launch asked for."""

    def generate(context, builder, signature, args):
        memory = builder.module.globals.get("tile_memory")
        if memory is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(_I8, 0), "tile_memory", ptx.SHARED)
            memory.linkage, memory.align = "external", CHUNK_BYTES * CHUNKS_A_LINE
        return builder.ptrtoint(memory, _I64)

    return types.int64(), generate


def _elements_in(space: int) -> Any:
    @intrinsic
    def elements(typing_context, dtype, address):
        """An array that starts at an address, for `load`, `load_vector` and `store`."""
        kind = types.Array(dtype.dtype, 1, "C")

        def generate(context, builder, signature, args):
            array = cgutils.create_struct_proxy(kind)(context, builder)
            generic = builder.addrspacecast(builder.inttoptr(args[1], _I8.as_pointer(space)), _I8.as_pointer())
            array.data = builder.bitcast(generic, array.data.type)
            return array._getvalue()

        return kind(dtype, types.int64), generate

    return elements


shared_elements, _global_elements = _elements_in(ptx.SHARED), _elements_in(ptx.GLOBAL)


def row_pitch(columns, itemsize):
    """The bytes between rows of a shared tile. A chunk of padding puts eight rows of a column in different banks."""
    filled = columns * itemsize
    return filled + CHUNK_BYTES * (filled > CHUNK_BYTES)


_row_pitch = device_function(row_pitch)


@device_function
def shared_tile(address, rows, columns, like):
    """A tile of shared memory with the dtype of the array `like`."""
    itemsize = _itemsize(like)
    return Tile(address, int64(rows), int64(columns), _row_pitch(columns, itemsize), itemsize, like.dtype)


@device_function
def global_tile(array, start, rows, columns, row_stride):
    """A matrix inside an array. `start` and `row_stride` count elements, of which an array has under 2^31."""
    itemsize = _itemsize(array)
    address = _start_of(array) + uint32(start) * itemsize
    return Tile(address, int64(rows), int64(columns), uint32(row_stride) * itemsize, itemsize, array.dtype)


@device_function
def address_of(tile, row, column):
    return tile.address + row * tile.row_bytes + column * tile.column_bytes


@device_function
def bytes_of(tile):
    return max(tile.rows * tile.row_bytes, tile.columns * tile.column_bytes)


@device_function
def end_of(tile):
    """Where the next shared tile can start."""
    return tile.address + bytes_of(tile)


@device_function
def window(tile, row, column, rows, columns):
    """`tile[row : row + rows, column : column + columns]`"""
    address = address_of(tile, row, column)
    return Tile(address, int64(rows), int64(columns), tile.row_bytes, tile.column_bytes, tile.dtype)


@device_function
def rest_of(tile, row, column):
    """`tile[row:, column:]`"""
    return window(tile, row, column, tile.rows - row, tile.columns - column)


@device_function
def moved(tile, offset):
    """The same tile `offset` bytes on: its place in another stage of a pipeline."""
    return Tile(tile.address + offset, tile.rows, tile.columns, tile.row_bytes, tile.column_bytes, tile.dtype)


@device_function
def transposed(tile, wanted):
    """The tile with rows and columns exchanged if `wanted`. No data moves."""
    if wanted:
        return Tile(tile.address, tile.columns, tile.rows, tile.column_bytes, tile.row_bytes, tile.dtype)
    return tile


@device_function
def is_row_major(tile):
    return tile.column_bytes < tile.row_bytes


@device_function
def _fetch_row(shared, source, target, origin, column, is_inside):
    """Start this thread's chunks of one row: the one at `column`, and one in each later line."""
    line_bytes = CHUNK_BYTES * CHUNKS_A_LINE
    for line in unrolled(max(shared.columns * shared.column_bytes // line_bytes, 1)):
        offset = line * line_bytes
        wanted = is_inside & (int32(column + offset // shared.column_bytes) < int32(source.columns))
        ptx.copy_async(target + offset, origin + offset, wanted)


@device_function
def fetch(shared, source, threads):
    """The block starts filling a shared tile from the corner of a global one, with zeros past the source's edges.

    Both lie in memory the same way round. The source's rows must start on chunk boundaries and hold
    whole chunks; see `with_whole_chunks`.
    """
    by_columns = not is_row_major(shared)
    shared, source = transposed(shared, by_columns), transposed(source, by_columns)
    across = min(shared.columns * shared.column_bytes // CHUNK_BYTES, CHUNKS_A_LINE)
    down = threads // across
    row, chunk = divmod32(cuda.threadIdx.x, across)
    if 2 * across == CHUNKS_A_LINE:
        # Two rows share a pass through the banks. With padding, rows four apart fit together; neighbours do not.
        row = uint32(row & ~7 | (row & 1) << 2 | row >> 1 & 3)
    column = chunk * (CHUNK_BYTES // shared.column_bytes)
    target, origin = address_of(shared, row, column), address_of(source, row, column)
    if down <= shared.rows and int32(source.rows) >= shared.rows:
        for _ in unrolled(shared.rows // down):
            _fetch_row(shared, source, target, origin, column, down > 0)
            target, origin = target + down * shared.row_bytes, origin + down * source.row_bytes
    elif down <= shared.rows or row < shared.rows:
        for turn in rolled(max(shared.rows // down, 1)):
            _fetch_row(shared, source, target, origin, column, int32(row + turn * down) < int32(source.rows))
            target, origin = target + down * shared.row_bytes, origin + down * source.row_bytes


@intrinsic
def _copy_chunk(typing_context, global_address, shared_address):
    def generate(context, builder, signature, args):
        chunk = ir.VectorType(ir.IntType(32), CHUNK_BYTES // 4)
        value = builder.load(builder.inttoptr(args[1], chunk.as_pointer(ptx.SHARED)), align=CHUNK_BYTES)
        builder.store(value, builder.inttoptr(args[0], chunk.as_pointer(ptx.GLOBAL)), align=CHUNK_BYTES)

    return types.none(types.int64, types.int64), generate


@device_function
def write_back(target, shared, threads):
    """The block copies a shared tile to the corner of a global one, as far as the target's edges."""
    is_aligned = (target.address | target.row_bytes | target.columns * target.column_bytes) % CHUNK_BYTES == 0
    if is_aligned:
        width = CHUNK_BYTES // shared.column_bytes
        for turn in rolled(shared.rows * shared.columns // (width * threads)):
            row, chunk = divmod32(turn * threads + cuda.threadIdx.x, shared.columns // width)
            if (row < target.rows) & (chunk * width < target.columns):
                _copy_chunk(address_of(target, row, chunk * width), address_of(shared, row, chunk * width))
    else:
        for turn in rolled(min(shared.rows, target.rows) * shared.columns // threads + 1):
            row, column = divmod32(turn * threads + cuda.threadIdx.x, shared.columns)
            if (row < min(shared.rows, target.rows)) & (column < target.columns):
                element = shared_elements(shared.dtype, address_of(shared, row, column))
                copy_vector(_global_elements(target.dtype, address_of(target, row, column)), 0, element, 0, 1)


@cuda.jit(lineinfo=True)
def pad_rows(padded, rows):
    """One thread an element of `padded`: the element of `rows` in that place, or zero past the end of its row."""
    row, column = divmod32(thread_index(), padded.shape[1])
    if row < padded.shape[0]:
        padded[row, column] = rows[row, column] if column < rows.shape[1] else 0


def with_whole_chunks(ctx: Any, array: Any) -> Any:
    """The array itself if its rows are whole chunks, else a copy with zeros after each row.

    cp.async needs aligned addresses. One pass over an odd-sized operand costs less than loading it element by
    element in every block that uses it, and leaves the main loops with a single path.
    """
    *leading, length = array.shape
    width = CHUNK_BYTES // array.dtype.itemsize
    if length % width == 0:
        return array
    padded = ctx.empty((*leading, blocks_for(length, width) * width), array.dtype)
    if array.size:
        bits = f"int{8 * array.dtype.itemsize}"
        matrices = [each.reshape(-1, each.shape[-1]).view(bits) for each in (padded, array)]
        ctx.launch(pad_rows, blocks_for(padded.size), THREADS, *matrices)
    return padded


def shared_memory_budget(target: Target) -> int:
    """The most shared memory that a block should take: on sm_90, little enough for two blocks a multiprocessor."""
    return min(target.limits.shared_bytes_per_block, 113 * 1024)
