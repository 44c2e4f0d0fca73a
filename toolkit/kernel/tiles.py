"""Typed tiles of shared and global memory, and the copies between them.

A shared tile's dtype, shape and strides are part of its type, and only its address is a value. So a wrong shape is an
error when the kernel compiles, and the address arithmetic folds into immediate offsets.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import models, register_model

from toolkit.dtypes import as_dtype
from toolkit.jit.specializing import array_type
from toolkit.kernel import ptx
from toolkit.kernel.extending import (
    I8,
    I64,
    Code,
    Definition,
    Int,
    KernelType,
    Static,
    StaticModel,
    builtin,
    check_integers,
    constant,
    extend,
    known,
)
from toolkit.kernel.indices import THREADS, WARP_SIZE, blocks_for, divmod32, thread_index
from toolkit.kernel.loops import rolled, unrolled
from toolkit.kernel.memory import VECTOR_BYTES, Access, check_array, copy_vector, vector_width

CHUNKS_PER_LINE = 8
"""A thread copies a 16-byte chunk at a time, and eight neighbours a line: whole sectors, and each shared bank once."""


# On the host: what a block keeps in shared memory.


@dataclasses.dataclass(frozen=True)
class SharedTile:
    """A matrix in shared memory, for a `SharedStorage`. It is row-major; `.T` is the same memory, seen transposed.

    Rows lie an odd multiple of `skew` bytes apart, which puts the rows of a column in different banks.
    """

    rows: int
    columns: int
    dtype: Any
    is_transposed: bool = dataclasses.field(default=False, kw_only=True)
    skew: int = dataclasses.field(default=VECTOR_BYTES, kw_only=True)
    _alignment: ClassVar[int] = VECTOR_BYTES

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if not all(type(size) is int and size > 0 for size in (self.rows, self.columns)):
            raise ValueError(f"rows and columns: got {self.rows!r} and {self.columns!r}, wanted positive integers")
        if (length := self._stored[1]) * self.dtype.itemsize % VECTOR_BYTES:
            raise ValueError(f"columns: got {length} of {self.dtype}, wanted a multiple of {VECTOR_BYTES} bytes")
        if type(self.skew) is not int or self.skew not in (16, 32):
            raise ValueError(f"skew: got {self.skew!r}, wanted 16 or 32")

    @property
    def T(self) -> SharedTile:
        return dataclasses.replace(self, rows=self.columns, columns=self.rows, is_transposed=not self.is_transposed)

    @property
    def _stored(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)

    @property
    def _pitch(self) -> int:
        """The bytes between rows."""
        return (blocks_for(self._stored[1] * self.dtype.itemsize, self.skew) | 1) * self.skew

    @property
    def nbytes(self) -> int:
        return self._stored[0] * self._pitch

    def _type(self) -> SharedTileType:
        stored = SharedTileType(array_type("tile", self.dtype, 1, "C").dtype, *self._stored, self._pitch, False)
        return stored.transposed() if self.is_transposed else stored


@dataclasses.dataclass(frozen=True, init=False)
class Ring:
    """A pipeline's circular buffer, for a `SharedStorage`: `stages` copies of these tiles."""

    stages: int
    tiles: tuple[SharedTile, ...]
    _alignment: ClassVar[int] = VECTOR_BYTES

    def __init__(self, stages: int, *tiles: SharedTile) -> None:
        if type(stages) is not int or stages < 2:
            raise ValueError(f"stages: got {stages!r}, wanted an integer of at least 2")
        if not tiles or not all(type(tile) is SharedTile for tile in tiles):
            raise TypeError(f"tiles: got {tiles}, wanted one or more of SharedTile")
        vars(self).update(stages=stages, tiles=tiles)

    @property
    def nbytes(self) -> int:
        return self.stages * sum(tile.nbytes for tile in self.tiles)

    def _type(self) -> RingType:
        return RingType(self)


@dataclasses.dataclass(frozen=True, init=False)
class SharedStorage:
    """A block's dynamic shared memory: named tiles and rings, one after another. Launch with `shared_bytes=nbytes`.

    A kernel that closes over it reads each part as an attribute. A part may be None.
    """

    _parts: tuple[tuple[str, SharedTile | Ring | None, int], ...]
    nbytes: int

    def __init__(self, **parts: SharedTile | Ring | None) -> None:
        placed, offset = [], 0
        for name, part in parts.items():
            if not isinstance(part, SharedTile | Ring | None):
                raise TypeError(f"{name}: got {part!r}, wanted a SharedTile, a Ring or None")
            if name in ("nbytes", "union"):
                raise ValueError(f"{name}: wanted another name, as this is one of SharedStorage's own")
            offset += -offset % part._alignment if part else 0
            placed.append((name, part, offset))
            offset += part.nbytes if part else 0
        vars(self).update(_parts=tuple(placed), nbytes=offset)

    def union(self, **parts: SharedTile | Ring | None) -> SharedStorage:
        """With more parts that reuse the same bytes, as in a C union. A barrier must separate the two uses."""
        if taken := [name for name, _, _ in self._parts if name in parts]:
            raise ValueError(f"{taken[0]}: wanted a name that the storage does not have yet")
        both = SharedStorage(**parts)
        vars(both).update(_parts=self._parts + both._parts, nbytes=max(self.nbytes, both.nbytes))
        return both

    @property
    def _numba_type_(self) -> _StorageType:
        return _StorageType(self)

    if TYPE_CHECKING:  # in a kernel

        def __getattr__(self, name: str) -> Any: ...


# In kernels.


class _StorageType(Static):
    def attribute(self, name: str) -> Definition | None:
        alignment = max((part._alignment for _, part, _ in self.value._parts if part), default=0)
        for own_name, part, offset in self.value._parts:
            if own_name == name:
                return (part._type(), functools.partial(_address, offset, alignment)) if part else known(None)
        return super().attribute(name)


def _address(offset: int, alignment: int, code: Code, _: Any) -> Int:
    module = code.builder.module
    memory = module.globals.get("tile_memory")
    if memory is None:
        memory = ir.GlobalVariable(module, ir.ArrayType(I8, 0), "tile_memory", ptx.SHARED)
        memory.linkage, memory.align = "external", VECTOR_BYTES * CHUNKS_PER_LINE
    memory.align = max(memory.align, alignment)
    return code.int(code.builder.ptrtoint(memory, I64)) + offset


def _pointer(code: Code, address: Int, space: int) -> Any:
    return code.builder.addrspacecast(code.builder.inttoptr(address.value, I8.as_pointer(space)), I8.as_pointer())


def shared_array(code: Code, kind: Any, address: Int, length: int) -> Any:
    array, itemsize = code.array(None, kind), getattr(kind.dtype, "bitwidth", 8) // 8
    array.data = code.builder.bitcast(_pointer(code, address, ptx.SHARED), array.data.type)
    array.nitems, array.itemsize = I64(length), I64(itemsize)
    array.shape, array.strides = (ir.ArrayType(I64, 1)([each]) for each in (length, itemsize))
    return array._getvalue()


def dtype_name(dtype: Any) -> str:
    return "bfloat16" if dtype == types.uint16 else str(dtype)


class SharedTileType(KernelType):
    """Its value is the address of its corner."""

    def __init__(self, dtype: Any, rows: int, columns: int, pitch: int, is_transposed: bool) -> None:
        self.dtype, self.rows, self.columns, self.pitch, self.is_transposed = dtype, rows, columns, pitch, is_transposed
        self.itemsize: int = getattr(dtype, "bitwidth", 8) // 8
        self.row_bytes: int = self.itemsize if is_transposed else pitch
        self.column_bytes: int = pitch if is_transposed else self.itemsize
        super().__init__(f"SharedTile({rows} x {columns} {dtype_name(dtype)}{', transposed' * is_transposed})")

    @property
    def key(self) -> Any:
        return self.name, self.pitch

    @property
    def mangling_args(self) -> Any:
        return self.name, (self.pitch,)

    def transposed(self) -> SharedTileType:
        return SharedTileType(self.dtype, self.columns, self.rows, self.pitch, not self.is_transposed)

    def offset(self, row: Any, column: Any) -> Any:
        return row * self.row_bytes + column * self.column_bytes

    def access(self, code: Code, address: Int, width: int) -> Access:
        return Access(code, self.dtype, _pointer(code, address, ptx.SHARED), width)

    def get_rows(self) -> Definition:
        return known(self.rows)

    def get_columns(self) -> Definition:
        return known(self.columns)

    def get_T(self) -> Definition:
        return self.transposed(), lambda code, address: address

    def call_subtile(self, row, column, rows, columns):
        """`tile[row : row + rows, column : column + columns]`, for a constant size."""
        check_integers(row=row, column=column)
        size = constant("rows", rows), constant("columns", columns)
        for start, length, whole in zip((row, column), size, (self.rows, self.columns), strict=True):
            if length < 1 or not 0 <= getattr(start, "literal_value", 0) <= whole - length:
                raise TypeError(f"got {size[0]} x {size[1]} at ({row}, {column}), wanted a part of {self}")

        def emit(code, address, down, across, *_):
            return code.int(address) + self.offset(code.int(down, row), code.int(across, column))

        return SharedTileType(self.dtype, *size, self.pitch, self.is_transposed), emit

    def call_row(self, index):
        """One row as an array, for `load`, `load_vector` and `store`."""
        check_integers(index=index)
        if self.is_transposed:
            raise TypeError(f"got {self}, whose rows are not contiguous; wanted its `.T`")
        result = types.Array(self.dtype, 1, "C")

        def emit(code, address, at):
            return shared_array(code, result, code.int(address) + code.int(at, index) * self.pitch, self.columns)

        return result, emit


class RingType(KernelType):
    """Its value is the address of its first stage."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        super().__init__(f"Ring({ring.stages} of {', '.join(str(tile._type()) for tile in ring.tiles)})")

    def get_stages(self) -> Definition:
        return known(self.ring.stages)

    def call_commit(self):
        """Close one step's copies. Every step commits once, even if it has nothing to copy."""
        return _commit()

    def call_wait(self):
        """With `stages - 1` steps committed ahead: the oldest has arrived, and the block has left the stage before."""

        def emit(code, _):
            ptx.from_sm_80(code.builder, f"cp.async.wait_group {self.ring.stages - 2};")
            code.call(cuda.syncthreads)

        return types.none, emit


def _stage(kind: RingType, step: Any) -> Definition:
    """`ring[step]`: the tiles of the stage whose turn it is."""
    ring = kind.ring
    result = types.BaseTuple.from_types([tile._type() for tile in ring.tiles])

    def emit(code, start, at):
        stage = (code.index(at, step).i32 % ring.stages).i64
        address, addresses = code.int(start) + stage * (ring.nbytes // ring.stages), []
        for tile in ring.tiles:
            addresses.append(address.value)
            address += tile.nbytes
        return code.context.make_tuple(code.builder, result, addresses)

    return result, emit


class GlobalTileType(KernelType):
    """Its value is an address, and the rows, the columns and the bytes between rows as it lies in memory."""

    def __init__(self, dtype: Any, is_transposed: bool, is_mutable: bool) -> None:
        self.dtype, self.is_transposed, self.is_mutable = dtype, is_transposed, is_mutable
        self.itemsize = getattr(dtype, "bitwidth", 8) // 8
        details = ", transposed" * is_transposed + ", read-only" * (not is_mutable)
        super().__init__(f"GlobalTile({dtype_name(dtype)}{details})")

    def fields(self, code: Code, value: Any) -> list[Int]:
        return [code.int(field) for field in cgutils.unpack_tuple(code.builder, value)]

    def build(self, code: Code, *fields: Int) -> Any:
        return cgutils.pack_array(code.builder, [field.value for field in fields])

    def get_rows(self) -> Definition:
        return types.int64, lambda code, value: self.fields(code, value)[1 + self.is_transposed]

    def get_columns(self) -> Definition:
        return types.int64, lambda code, value: self.fields(code, value)[2 - self.is_transposed]

    def get_T(self) -> Definition:
        return GlobalTileType(self.dtype, not self.is_transposed, self.is_mutable), lambda code, value: value

    def call_at(self, row, column):
        """`tile[row:, column:]`"""
        check_integers(row=row, column=column)

        def emit(code, value, down, across):
            address, rows, columns, pitch = self.fields(code, value)
            down, across = (code.int(down, row), code.int(across, column))[:: -1 if self.is_transposed else 1]
            corner = address + down * pitch + across * self.itemsize
            return self.build(code, corner, rows - down, columns - across, pitch)

        return self, emit


@register_model(SharedTileType)
@register_model(RingType)
@register_model(GlobalTileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.ArrayType(I64, 4) if isinstance(kind, GlobalTileType) else I64)


register_model(_StorageType)(StaticModel)
extend(operator.getitem, _stage, (RingType, types.Integer))


@builtin
def global_tile(array, start=None, rows=None, columns=None, row_stride=None):
    """A 2-D array as a tile, or a matrix inside any array. `start` and `row_stride` count elements."""
    check_array("array", array)
    given = {"start": start, "rows": rows, "columns": columns, "row_stride": row_stride}
    if is_whole := all(kind == types.none for kind in given.values()):
        if array.ndim != 2:
            raise TypeError(f"array: got {array}, wanted two axes, or else a start, rows, columns and a row_stride")
    else:
        check_integers(**given)
    result = GlobalTileType(array.dtype, False, array.mutable)

    def emit(code, value, *values):
        builder = code.builder
        data = builder.bitcast(code.array(value, array).data, I8.as_pointer())
        address = code.int(builder.ptrtoint(builder.addrspacecast(data, I8.as_pointer(ptx.GLOBAL)), I64))
        if is_whole:
            down, across = code.shape(value, array)
            return result.build(code, address, down, across, across.i32.i64 * result.itemsize)
        first, down, across, stride = (code.int(*each) for each in zip(values, given.values(), strict=True))
        corner = address + first.i32.i64 * result.itemsize
        return result.build(code, corner, down, across, stride.i32.i64 * result.itemsize)

    return result, emit


def check_copy(shared: Any, other: Any, threads: Any) -> tuple[SharedTileType, int]:
    """Returns the shared tile as it lies in memory, and the number of threads."""
    if not isinstance(shared, SharedTileType) or not isinstance(other, GlobalTileType):
        raise TypeError(f"got {shared} and {other}, wanted a tile of a SharedStorage and a global_tile")
    if (shared.dtype, shared.is_transposed) != (other.dtype, other.is_transposed):
        raise TypeError(f"got {shared} and {other}, wanted one dtype, and both or neither transposed")
    count, stored = constant("threads", threads), shared.transposed() if shared.is_transposed else shared
    if count < 1 or count % WARP_SIZE:
        raise TypeError(f"threads: got {count}, wanted the size of the block, which is whole warps")
    if stored.columns * stored.itemsize % VECTOR_BYTES:
        raise TypeError(f"got {shared}, wanted rows of a multiple of {VECTOR_BYTES} bytes")
    return stored, count


@builtin
def load_async(target, source, threads):
    """The block starts filling a shared tile from the corner of a global one, with zeros past the source's edges.

    The source's rows start on 16-byte boundaries and hold a multiple of 16 bytes; see `pad_rows`.
    """
    tile, count = check_copy(target, source, threads)
    width = VECTOR_BYTES // tile.itemsize
    across = math.gcd(tile.columns // width, CHUNKS_PER_LINE)  # threads side by side in a row
    down = count // across

    def emit(code, corner, value, _):
        start, rows, columns, pitch = source.fields(code, value)
        thread = code.special("tid.x").i32
        row, column = thread // across, thread % across * width
        if 2 * across == CHUNKS_PER_LINE:
            # Two rows share a pass through the banks. With padding, rows four apart fit together; neighbours do not.
            row = row & ~7 | (row & 1) << 2 | row >> 1 & 3
        into = code.int(corner).i32 + tile.offset(row, column)
        out_of = start + (row.i64 * pitch + (column * tile.itemsize).i64)

        def copy_row(into: Int, out_of: Int, is_inside: Int | None = None) -> None:
            for later in range(0, tile.columns, across * width):
                wanted, skipped = column + later < columns.i32, later * tile.itemsize
                wanted = wanted if is_inside is None else is_inside & wanted
                ptx.cp_async(code.builder, (into + skipped).value, (out_of + skipped).value, wanted.value)

        def copy_edge_row(turn: Int, into: Int, out_of: Int) -> None:
            own_row = row + turn * down
            with code.when(tile.rows % down == 0 or own_row < tile.rows):
                copy_row(into, out_of, own_row < rows.i32)

        def copy_edge_tile() -> None:
            code.loop(blocks_for(tile.rows, down), copy_edge_row, (into, down * tile.pitch), (out_of, pitch * down))

        if tile.rows % down:
            return copy_edge_tile()
        with code.builder.if_else((rows.i32 >= tile.rows).value) as (whole_tile, edge_tile):
            with whole_tile:
                address = out_of
                for turn in range(tile.rows // down):
                    copy_row(into + turn * down * tile.pitch, address)
                    address += pitch * down
            with edge_tile:
                copy_edge_tile()

    return types.none, emit


def _commit() -> Definition:
    return types.none, lambda code, *_: ptx.from_sm_80(code.builder, "cp.async.commit_group;")


@builtin
def cp_async_commit():
    """Close the group of copies that this thread has started since its last commit."""
    return _commit()


@builtin
def cp_async_wait(pending):
    """Wait until at most `pending` (a constant) of this thread's newest groups are unfinished."""
    if (count := constant("pending", pending)) < 0:
        raise TypeError(f"pending: got {count}, wanted at least 0")
    return types.none, lambda code, _: ptx.from_sm_80(code.builder, f"cp.async.wait_group {count};")


@builtin
def store_tile(target, source, threads):
    """The block copies a shared tile to the corner of a global one, as far as the target's edges."""
    tile, count = check_copy(source, target, threads)
    if not target.is_mutable:
        raise TypeError(f"target: got {target}, wanted one that can be written")

    def emit(code, value, corner, _):
        start, rows, columns, pitch = target.fields(code, value)

        def copy(width: int, end_row: Int, turn: Int) -> None:
            index = turn * count + code.special("tid.x").i32
            row, column = (index // (tile.columns // width)).i64, (index % (tile.columns // width) * width).i64
            with code.when((row < end_row) & (column < columns)):
                bits = tile.access(code, code.int(corner) + tile.offset(row, column), width).read_bits()
                address = _pointer(code, start + row * pitch + column * tile.itemsize, ptx.GLOBAL)
                Access(code, tile.dtype, address, width).write_bits(bits)

        is_aligned = ((start | pitch | columns * tile.itemsize) & VECTOR_BYTES - 1).equals(0)
        with code.builder.if_else(is_aligned.value) as (in_chunks, in_elements):
            with in_chunks:
                width = VECTOR_BYTES // tile.itemsize
                turns, rest = divmod(tile.rows * tile.columns, width * count)
                code.loop(turns + (rest > 0), functools.partial(copy, width, rows.min(tile.rows) if rest else rows))
            with in_elements, code.when(rows > 0):
                end_row = rows.min(tile.rows)
                code.loop(end_row.i32 * tile.columns // count + 1, functools.partial(copy, 1, end_row))

    return types.none, emit


@functools.cache
def _padding_kernel(width: int) -> Any:
    WINDOW, LEVELS = 2 * width, width.bit_length() - 1

    @cuda.jit(lineinfo=True)
    def _pad_rows(padded, rows):
        """One thread per vector of `padded`. It shifts its elements out of the two aligned vectors that hold them."""
        row, vector = divmod32(thread_index(), padded.shape[1] // width)
        if row >= padded.shape[0]:
            return
        first, left = np.uint32(row * rows.shape[1] + vector * width), rows.shape[1] - vector * width
        window, skipped = cuda.local.array(WINDOW, rows.dtype, alignment=16), first % width
        if first - skipped + WINDOW > rows.size:  # the array's end
            for index in rolled(width):
                padded[row, vector * width + index] = rows[row, vector * width + index] if index < left else 0
            return
        copy_vector(window, 0, rows, first - skipped, width)
        copy_vector(window, width, rows, first - skipped + width, width)
        # With masks for choices, every index is a constant, and the window stays in registers.
        for level in unrolled(LEVELS):
            moves = -np.int64(skipped >> level & 1)
            for index in unrolled(WINDOW):
                later = window[min(index + (1 << level), WINDOW - 1)]
                window[index] = later & moves | window[index] & ~moves
        for index in unrolled(width):
            window[index] &= -np.int64(index < left)
        copy_vector(padded, thread_index() * width, window, 0, width)

    return _pad_rows


def pad_rows(ctx: Any, array: Any) -> Any:
    """In a launcher: the array itself if its rows are a multiple of 16 bytes, else a copy with zeros after each.

    cp.async needs aligned addresses. One pass over an odd-sized operand costs less than loading it element by
    element in every block that uses it, and leaves the main loops with a single path.
    """
    *leading, length = array.shape
    width = vector_width(0, array.dtype)
    if length % width == 0:
        return array
    padded = ctx.empty((*leading, blocks_for(length, width) * width), array.dtype)
    if array.size:
        bits = np.dtype(f"int{8 * array.dtype.itemsize}")
        matrices = [each.reshape(-1, each.shape[-1]).view(bits) for each in (padded, array)]
        ctx.launch(_padding_kernel(width), blocks_for(padded.size // width), THREADS, *matrices)
    return padded
