"""A matrix held in the registers of one warp, and two ways to add a product to it.

Each lane holds a *fragment*: two neighbouring elements from every 8x8 patch of the matrix. The four lanes of a *quad*
share a row::

              column   0  1   2  3   4  5   6  7 | 8  9  10 11 ...
    row 0      lane    0  0   1  1   2  2   3  3 | 0  0   1  1
    row 1      lane    4  4   5  5   6  6   7  7 | 4  4   5  5
    ...
    row 8      lane    0  0   1  1   2  2   3  3 | 0  0   1  1

So `f[i, j]` is the element at row `f.lane_row + f.row_offset(i)` and column `f.lane_column + f.column_offset(j)`.
This is the layout that the tensor cores produce. `mma_simt` keeps to it too, and therefore a kernel is written once and
handed either that or `mma`.

Put another way, lanes take turns at *runs* of one row and of two columns. A kernel that uses only `mma_simt` may choose
longer runs, and so read its operands in wider loads.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import models, register_model

from toolkit.dtypes import bfloat16, float16, float32
from toolkit.kernel import ptx
from toolkit.kernel.extending import (
    I32,
    Code,
    Definition,
    Int,
    KernelType,
    builtin,
    check_integers,
    constant,
    extend,
    known,
)
from toolkit.kernel.indices import WARP_SIZE
from toolkit.kernel.tiles import SharedTileType
from toolkit.kernel.vectors import HALVES, compute_type

PATCH = 8
QUAD = 4
MMA = 16
"""One mma instruction takes 16 rows and 16 of depth, for 8 columns."""
TF32_DEPTH = 8
SIMT_DEPTH = 4
"""`mma_simt` reads this much of the depth at a time: a 128-bit load of float32."""


def has_tensor_cores(dtype: Any, compute_capability: tuple[int, int], allow_tf32: bool = False) -> bool:
    """Whether `mma` serves this dtype on this card. `mma_simt` serves all.

    `mma` rounds float32 to TF32, so that counts only with `allow_tf32`, for which a launcher passes `ctx.allow_tf32`.
    """
    dtype = np.dtype(dtype)
    if dtype == float16:
        return compute_capability >= (7, 5)
    return (dtype == bfloat16 or (dtype == float32 and bool(allow_tf32))) and compute_capability >= (8, 0)


class Fragment(KernelType):
    """Its value points to this lane's elements, which stay in registers if every index is a constant."""

    mutable = True

    def __init__(self, dtype: Any, rows: int, columns: int, runs: tuple[int, int]) -> None:
        self.dtype, self.rows, self.columns, self.runs = dtype, rows, columns, runs
        self.shape = rows // PATCH, columns // QUAD
        super().__init__(f"Fragment({rows} x {columns} {dtype}{f', runs of {runs}' * (runs != (1, 2))})")

    def pointer(self, code: Code, value: Any, i: Any, j: Any) -> Any:
        index = i * self.shape[1] + j
        return code.builder.gep(value, [index.value if isinstance(index, Int) else I32(index)], inbounds=True)

    def read(self, code: Code, value: Any) -> dict[tuple[int, int], Any]:
        places = itertools.product(*map(range, self.shape))
        return {(i, j): code.builder.load(self.pointer(code, value, i, j)) for i, j in places}

    def write(self, code: Code, value: Any, elements: dict[tuple[int, int], Any]) -> None:
        for (i, j), element in elements.items():
            code.builder.store(element, self.pointer(code, value, i, j))

    def corner(self, code: Code) -> tuple[Int, Int]:
        """The row and the column of this lane's first element."""
        lane = _lane(code)
        return lane // QUAD * self.runs[0], lane % QUAD * self.runs[1]

    def offset(self, axis: int, index: Any) -> Any:
        """How far an element lies from that corner."""
        run = self.runs[axis]
        return index // run * (run * (PATCH, QUAD)[axis]) + index % run

    def get_rows(self) -> Definition:
        return known(self.rows)

    def get_columns(self) -> Definition:
        return known(self.columns)

    def get_shape(self) -> Definition:
        return known(self.shape)

    def get_dtype(self) -> Definition:
        return known(types.NumberClass(self.dtype))

    def get_lane_row(self) -> Definition:
        return types.int64, lambda code, _: self.corner(code)[0]

    def get_lane_column(self) -> Definition:
        return types.int64, lambda code, _: self.corner(code)[1]

    def call_row_offset(self, i):
        check_integers(i=i)
        return types.int64, lambda code, _, index: self.offset(0, code.int(index, i))

    def call_column_offset(self, j):
        check_integers(j=j)
        return types.int64, lambda code, _, index: self.offset(1, code.int(index, j))


@register_model(Fragment)
class _FragmentModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Fragment) -> None:
        super().__init__(manager, kind, manager.lookup(kind.dtype).get_value_type().as_pointer())


def _lane(code: Code) -> Int:
    return code.special("tid.x") % WARP_SIZE


def _element(kind: Fragment, index: Any) -> Any:
    """A function that gives the pointer to `fragment[index]`."""
    if len(index) != 2:
        raise TypeError(f"index: got {index}, wanted two integers")
    check_integers(i=index[0], j=index[1])
    if not all(0 <= getattr(at, "literal_value", 0) < size for at, size in zip(index, kind.shape, strict=True)):
        raise TypeError(f"index: got {index}, wanted one inside a lane's share, which has shape {kind.shape}")

    def pointer(code: Code, value: Any, pair: Any) -> Any:
        i, j = (code.int(*each) for each in zip(cgutils.unpack_tuple(code.builder, pair), index, strict=True))
        return kind.pointer(code, value, i, j)

    return pointer


def _get_element(kind: Fragment, index: Any) -> Definition:
    pointer = _element(kind, index)
    return kind.dtype, lambda code, *values: code.builder.load(pointer(code, *values))


def _set_element(kind: Fragment, index: Any, number: Any) -> Definition:
    pointer = _element(kind, index)

    def emit(code, value, pair, written):
        code.builder.store(code.cast(written, number, kind.dtype), pointer(code, value, pair))

    return types.none, emit


def _scale(kind: Fragment, number: Any) -> Definition:
    def emit(code, value, factor):
        factor = code.cast(factor, number, kind.dtype)
        kind.write(code, value, {at: code.builder.fmul(each, factor) for at, each in kind.read(code, value).items()})
        return value

    return kind, emit


def _define_operators() -> None:
    extend(operator.getitem, _get_element, (Fragment, types.BaseTuple))
    extend(operator.setitem, _set_element, (Fragment, types.BaseTuple, types.Number))
    extend(operator.imul, _scale, (Fragment, types.Number))


_define_operators()


@builtin
def fragment(rows, columns, like, row_run=1, column_run=2):
    """A warp's matrix of zeros, in the compute type of `like`: an array, a tile or a scalar type."""
    size = constant("rows", rows), constant("columns", columns)
    runs, dtype = (constant("row_run", row_run), constant("column_run", column_run)), compute_type(like)
    if not isinstance(dtype, types.Float):
        raise TypeError(f"like: got {like}, wanted floats")
    if runs[0] not in (1, 2, 4) or runs[1] not in (2, 4):
        raise TypeError(f"row_run and column_run: got {runs}, wanted 1, 2 or 4, and 2 or 4")
    if min(size) < 1 or size[0] % (PATCH * runs[0]) or size[1] % (QUAD * runs[1]):
        raise TypeError(f"got {size[0]} x {size[1]}, wanted multiples of {PATCH * runs[0]} x {QUAD * runs[1]}")
    result = Fragment(dtype, *size, runs)

    def emit(code, *_):
        element = code.context.get_value_type(dtype)
        whole = ir.ArrayType(element, result.shape[0] * result.shape[1])
        return code.builder.bitcast(cgutils.alloca_once_value(code.builder, whole(None)), element.as_pointer())

    return result, emit


def _store(code: Code, tile: SharedTileType, address: Int, kind: Fragment, value: Any) -> None:
    corner, dtype = address + tile.offset(*kind.corner(code)), compute_type(tile)
    elements = {at: code.cast(each, kind.dtype, dtype) for at, each in kind.read(code, value).items()}
    for i, j in itertools.product(range(kind.shape[0]), range(0, kind.shape[1], 2)):
        pair = tile.access(code, corner + tile.offset(kind.offset(0, i), kind.offset(1, j)), 2)
        pair.write([elements[i, j], elements[i, j + 1]])


def _check_room(name: str, tile: Any, kind: Fragment) -> None:
    if (
        not isinstance(tile, SharedTileType)
        or tile.is_transposed
        or tile.rows < kind.rows
        or tile.columns < kind.columns
    ):
        raise TypeError(f"{name}: got {tile}, wanted a shared tile that is not transposed and has room for {kind}")


@builtin
def store_fragment(target, source):
    """The warp writes its matrix to the corner of a shared tile, rounded to the tile's dtype."""
    if not isinstance(source, Fragment):
        raise TypeError(f"source: got {source}, wanted a fragment")
    _check_room("target", target, source)
    return types.none, lambda code, address, value: _store(code, target, code.int(address), source, value)


def _check_product(acc: Any, a: Any, b: Any, depth_step: int) -> None:
    if not (isinstance(acc, Fragment) and isinstance(a, Fragment | SharedTileType) and isinstance(b, SharedTileType)):
        raise TypeError(f"got {acc}, {a} and {b}; wanted a fragment, a shared tile or a fragment, and a shared tile")
    if (a.rows, a.columns, b.columns) != (acc.rows, b.rows, acc.columns):
        raise TypeError(f"got {acc} += {a} @ {b}, wanted shapes [m, n] += [m, k] @ [k, n]")
    if acc.dtype != compute_type(b) or a.dtype != (acc.dtype if isinstance(a, Fragment) else b.dtype):
        raise TypeError(f"got {acc} += {a} @ {b}, wanted tiles of one dtype, and fragments of its compute type")
    if b.rows % depth_step:
        raise TypeError(f"got {a} @ {b}, wanted a depth that is a multiple of {depth_step}")


def _load_square(code: Code, tile: SharedTileType, corner: Any, is_left: bool) -> Any:
    """A function that loads the 16x16 square at (row, column), a register per patch, going down first.

    mma wants a register's two elements to be neighbours in depth: along a row of its left operand, and down a column of
    its right one. Where the tile is stored the other way round, ldmatrix transposes as it loads.
    """
    lane = _lane(code).i32
    down, across, line = lane // PATCH % 2 * PATCH, lane // (2 * PATCH) * PATCH, lane % PATCH
    start = code.int(corner).i32 + tile.offset(
        *((down, across + line) if tile.is_transposed else (down + line, across))
    )
    return lambda *at: ptx.ldmatrix(code.builder, (start + tile.offset(*at)).value, tile.is_transposed == is_left)


class _Operands(NamedTuple):
    """How one kind of mma gets its registers, for 16 rows or columns and one instruction's depth."""

    depth: int
    left: Callable[[int, int], Sequence[Any]]  # by row and depth
    right: Callable[[int, int], Sequence[Any]]  # by depth and column: two registers for each 8 columns
    multiply: Callable[..., list[Any]]


def _half_operands(code: Code, a: Any, left: Any, b: SharedTileType, right: Any) -> _Operands:
    is_bfloat, right_square = b.dtype == types.uint16, _load_square(code, b, right, is_left=False)
    if isinstance(a, Fragment):
        held = a.read(code, left)

        def left_square(row, column):
            """Rounded to 16 bits, a fragment is already laid out as mma wants."""
            patches = [(row // PATCH + down, column // QUAD + across) for across in (0, 2) for down in (0, 1)]
            return [ptx.narrow_pair(code.builder, held[i, j], held[i, j + 1], is_bfloat) for i, j in patches]
    else:
        left_square = _load_square(code, a, left, is_left=True)
    return _Operands(MMA, left_square, right_square, functools.partial(ptx.mma, code.builder, is_bfloat=is_bfloat))


def _load_floats(code: Code, tile: SharedTileType, corner: Any, in_pairs: bool) -> Any:
    """A function that loads 16 rows by 8 of depth, at (row, depth), going down first. `tile` is [rows, depth].

    A lane gets two rows, 8 apart. Lane t of a quad gets depths t and t + 4, or with `in_pairs`, 2t and 2t + 1.
    """
    lane = _lane(code)
    if not (tile.is_transposed or in_pairs):  # to ldmatrix, four floats are a row of eight 16-bit elements
        start = code.int(corner).i32 + tile.offset(lane.i32 % MMA, lane.i32 // MMA * QUAD)
        return lambda *at: ptx.ldmatrix(code.builder, (start + tile.offset(*at)).value, False)
    first, second = (2, 1) if in_pairs else (1, QUAD)
    start = code.int(corner) + tile.offset(lane // QUAD, lane % QUAD * first)
    places = [(down, across) for across in (0, second) for down in (0, PATCH)]
    return lambda row, depth: [
        tile.access(code, start + tile.offset(row + down, depth + across), 1).read()[0] for down, across in places
    ]


def _tf32_operands(code: Code, a: Any, left: Any, b: SharedTileType, right: Any) -> _Operands:
    """A sum may take its terms in any order, if both operands agree on it.

    Depths in pairs are what a fragment holds, and they keep the lanes in different banks where the depth runs down a
    tile. Where it runs along one, ldmatrix fixes the other order.
    """
    in_pairs = isinstance(a, Fragment) or (a.is_transposed and not b.is_transposed)
    load_right = _load_floats(code, b.transposed(), right, in_pairs)
    if isinstance(a, Fragment):
        held = a.read(code, left)

        def load_left(row, depth):
            return [held[row // PATCH + down, depth // QUAD + across] for across in (0, 1) for down in (0, 1)]
    else:
        load_left = _load_floats(code, a, left, in_pairs)

    def rounded(values: Sequence[Any], order: Sequence[int]) -> list[Any]:
        return [ptx.round_to_tf32(code.builder, values[index]) for index in order]

    return _Operands(
        TF32_DEPTH,
        lambda row, depth: rounded(load_left(row, depth), (0, 1, 2, 3)),
        lambda depth, column: rounded(load_right(column, depth), (0, 2, 1, 3)),
        functools.partial(ptx.mma_tf32, code.builder),
    )


@builtin
def mma(acc, a, b, staging=None):
    """The warp does acc += a @ b on the tensor cores: float16 on any card, bfloat16 and float32 from sm_80.

    float32 operands are rounded to TF32, which has 10 bits of mantissa; the sums are float32. `a` may be a fragment,
    which is rounded as b is. `staging` is not needed; it lets `mma_simt` stand in.
    """
    _check_product(acc, a, b, MMA)
    if b.dtype not in (*HALVES, types.float32):
        raise TypeError(f"got {b}, wanted float16, bfloat16 or float32; mma_simt takes any floats")
    if acc.rows % MMA or acc.columns % MMA or {acc.runs, getattr(a, "runs", acc.runs)} != {(1, 2)}:
        raise TypeError(f"got {acc} += {a} @ {b}, wanted sizes that are multiples of {MMA}, and the default runs")

    def emit(code, value, left, right, _):
        sums = acc.read(code, value)
        operands = (_half_operands if b.dtype in HALVES else _tf32_operands)(code, a, left, b, right)
        for depth in range(0, b.rows, operands.depth):
            squares = {row: operands.left(row, depth) for row in range(0, acc.rows, MMA)}
            for column in range(0, acc.columns, MMA):
                patches = operands.right(depth, column)
                for (row, square), half in itertools.product(squares.items(), (0, 2)):
                    i, j = row // PATCH, column // QUAD + half
                    places = (i, j), (i, j + 1), (i + 1, j), (i + 1, j + 1)
                    after = operands.multiply(square, patches[half : half + 2], [sums[at] for at in places])
                    sums.update(zip(places, after, strict=True))
        acc.write(code, value, sums)

    return types.none, emit


def _read_run(code: Code, tile: SharedTileType, address: Int, run: int) -> list[Any]:
    """[run][SIMT_DEPTH]: the first elements of the rows at `address`, with the widest loads possible."""
    if not tile.is_transposed:
        return [tile.access(code, address + tile.offset(row, 0), SIMT_DEPTH).read() for row in range(run)]
    columns = [tile.access(code, address + tile.offset(0, depth), run).read() for depth in range(SIMT_DEPTH)]
    return list(zip(*columns, strict=True))


def _multiply_add(code: Code, acc: Fragment, value: Any, a: Any, left: Int, b: Any, right: Int) -> None:
    """A value read from shared memory serves a whole row or column of the fragment, and lanes that want the same
    value get it in one broadcast.
    """
    builder, (row, column), (row_run, column_run) = code.builder, acc.corner(code), acc.runs

    def step(_: Int, left: Int, right: Int) -> None:
        sums, rows = acc.read(code, value), []
        for first in range(0, acc.shape[0], row_run):
            rows += _read_run(code, a, left + a.offset(acc.offset(0, first), 0), row_run)
        for first in range(0, acc.shape[1], column_run):
            columns = _read_run(code, b.transposed(), right + b.offset(0, acc.offset(1, first)), column_run)
            for depth, i, j in itertools.product(range(SIMT_DEPTH), range(acc.shape[0]), range(column_run)):
                sums[i, first + j] = builder.fadd(sums[i, first + j], builder.fmul(rows[i][depth], columns[j][depth]))
        acc.write(code, value, sums)

    cursors = (left + a.offset(row, 0), a.offset(0, SIMT_DEPTH)), (right + b.offset(0, column), b.offset(SIMT_DEPTH, 0))
    code.loop(b.rows // SIMT_DEPTH, step, *cursors)


def _syncwarp(code: Code) -> None:
    ptx.emit(code.builder, "bar.warp.sync -1;", [], [], pure=False)


@builtin
def mma_simt(acc, a, b, staging=None):
    """The warp does acc += a @ b with plain multiply-adds: any float dtype, on any card.

    A lane needs whole rows of `a`, so a fragment passes through `staging`: a shared tile in which each warp of the
    block has that many rows.
    """
    _check_product(acc, a, b, SIMT_DEPTH)
    if isinstance(a, Fragment):
        _check_room("staging", staging, a)

    def emit(code, value, left, right, scratch):
        if not isinstance(a, Fragment):
            return _multiply_add(code, acc, value, a, code.int(left), b, code.int(right))
        own = code.int(scratch) + staging.offset(code.special("tid.x") // WARP_SIZE * a.rows, 0)
        _syncwarp(code)
        _store(code, staging, own, a, left)
        _syncwarp(code)
        _multiply_add(code, acc, value, staging, own, b, code.int(right))

    return types.none, emit
