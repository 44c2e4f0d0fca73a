"""Shared tiles in the layout that TMA writes and `wgmma` reads.

A tile is cut into *panels* of 64 columns, which lie one after another. A panel's rows are *lines* of 128 bytes, and
chunk c of line r, of 16 bytes, lies at chunk c ^ (r % 8). This *swizzle* puts eight rows of a column in different banks
with no padding. The hardware takes r from the address, so panels start at multiples of 1,024 bytes.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from numba.cuda import types
from numba.cuda.extending import models, register_model

from toolkit.dtypes import HALVES as HALF_DTYPES
from toolkit.jit.specializing import array_type
from toolkit.kernel import ptx
from toolkit.kernel.extending import I64, Definition, Int, KernelType, builtin, check_integers, constant, known
from toolkit.kernel.fragments import MMA, PATCH, Fragment
from toolkit.kernel.indices import WARP_SIZE
from toolkit.kernel.memory import VECTOR_BYTES
from toolkit.kernel.tiles import SharedTile, SharedTileType, dtype_name, shared_array
from toolkit.kernel.vectors import HALVES

ITEMSIZE = 2
LINE_BYTES = 128
PANEL = LINE_BYTES // ITEMSIZE
SWIZZLE_BYTES = PATCH * LINE_BYTES
"""The pattern repeats after eight lines."""


@dataclasses.dataclass(frozen=True)
class SwizzledTile(SharedTile):
    """A matrix of float16 or bfloat16 for a `SharedStorage` or a `Pipeline`. `.T` is the same memory, transposed."""

    skew: int = dataclasses.field(default=VECTOR_BYTES, init=False, repr=False)  # there is no padding to choose
    _alignment: ClassVar[int] = SWIZZLE_BYTES

    def __post_init__(self) -> None:
        super().__post_init__()
        rows, columns = self._stored
        if self.dtype not in HALF_DTYPES:
            raise ValueError(f"dtype: got {self.dtype}, wanted float16 or bfloat16")
        if rows % PATCH or columns % PANEL:
            raise ValueError(f"rows and columns: got {rows} and {columns}, wanted multiples of {PATCH} and {PANEL}")

    @property
    def _pitch(self) -> int:
        return self._stored[1] * ITEMSIZE

    @property
    def box(self) -> tuple[int, int]:
        """For the `TensorMap` of a matrix that fills this tile: one panel, as it is stored."""
        return self._stored[0], PANEL

    def _type(self) -> Any:
        dtype = array_type("tile", self.dtype, 1, "C").dtype
        return SwizzledTileType(dtype, self.rows, self.columns, self._stored[0] * LINE_BYTES, self.is_transposed)


class SwizzledTileType(KernelType):
    """Its value is the address of its corner."""

    def __init__(self, dtype: Any, rows: int, columns: int, panel_bytes: int, is_transposed: bool) -> None:
        self.dtype, self.rows, self.columns = dtype, rows, columns
        self.panel_bytes, self.is_transposed = panel_bytes, is_transposed
        self.stored: tuple[int, int] = (columns, rows) if is_transposed else (rows, columns)
        super().__init__(f"SwizzledTile({rows} x {columns} {dtype_name(dtype)}{', transposed' * is_transposed})")

    @property
    def key(self) -> Any:
        return self.name, self.panel_bytes

    @property
    def mangling_args(self) -> Any:
        return self.name, (self.panel_bytes,)

    def offset(self, row: Any, column: Any) -> Any:
        """Before the swizzle, which the hardware applies to the address."""
        line, across = (column, row) if self.is_transposed else (row, column)
        return across // PANEL * self.panel_bytes + line * LINE_BYTES + across % PANEL * ITEMSIZE

    def get_rows(self) -> Definition:
        return known(self.rows)

    def get_columns(self) -> Definition:
        return known(self.columns)

    def get_T(self) -> Definition:
        flipped = SwizzledTileType(self.dtype, self.columns, self.rows, self.panel_bytes, not self.is_transposed)
        return flipped, lambda code, address: address

    def get_elements(self) -> Definition:
        """All of them as an array, in the order of memory: line after line, and shuffled inside each."""
        if self.stored[1] > PANEL and self.stored[0] * LINE_BYTES != self.panel_bytes:
            raise TypeError(f"elements: got a part of a tile, {self}, whose panels do not touch; wanted the whole")
        result = types.Array(self.dtype, 1, "C")
        return result, lambda code, address: shared_array(code, result, code.int(address), self.rows * self.columns)

    def call_subtile(self, row, column, rows, columns):
        """`tile[row : row + rows, column : column + columns]`, for a constant size, in whole panels and eights."""
        check_integers(row=row, column=column)
        size = constant("rows", rows), constant("columns", columns)
        units = (PANEL, PATCH) if self.is_transposed else (PATCH, PANEL)
        for start, length, whole, unit in zip((row, column), size, (self.rows, self.columns), units, strict=True):
            first = getattr(start, "literal_value", 0)
            if length < 1 or not 0 <= first <= whole - length or first % unit or length % unit:
                raise TypeError(
                    f"got {size[0]} x {size[1]} at ({row}, {column}), wanted a part of {self} in whole pieces of "
                    f"{units[0]} x {units[1]}"
                )

        def emit(code, address, down, across, *_):
            return code.int(address) + self.offset(code.index(down, row), code.index(across, column))

        return SwizzledTileType(self.dtype, *size, self.panel_bytes, self.is_transposed), emit


@register_model(SwizzledTileType)
class _SwizzledTileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: SwizzledTileType) -> None:
        super().__init__(manager, kind, I64)


def rounded_square(code: Any, kind: Fragment, value: Any, column: Int | int, is_bfloat: bool) -> list[Any]:
    """The 16 x 16 square at a column of a warp's 16 rows, in four registers: as `stmatrix` and `wgmma` take it."""
    first, pairs = column // PATCH * 2, []
    for across in (0, 2):
        for i in (0, 1):
            low, high = (code.builder.load(kind.pointer(code, value, i, first + across + j)) for j in (0, 1))
            pairs.append(ptx.narrow_pair(code.builder, low, high, is_bfloat))
    return pairs


def check_fragment(name: str, kind: Any) -> None:
    is_right = isinstance(kind, Fragment) and (kind.rows, kind.dtype, kind.runs) == (MMA, types.float32, (1, 2))
    if not is_right:
        raise TypeError(f"{name}: got {kind}, wanted a float32 fragment of {MMA} rows, with the default runs")


@builtin
def stmatrix(target, source, first_column=0):
    """The warp fills a 16-row tile of either kind with its fragment, from `first_column` on, rounded to 16 bits."""
    check_fragment("source", source)
    check_integers(first_column=first_column)
    if not isinstance(target, SharedTileType | SwizzledTileType) or target.is_transposed or target.dtype not in HALVES:
        raise TypeError(f"target: got {target}, wanted a shared tile of float16 or bfloat16 that is not transposed")
    first = getattr(first_column, "literal_value", 0)
    if target.rows != MMA or target.columns % MMA or first % MMA or not 0 <= first <= source.columns - target.columns:
        raise TypeError(f"got {target} for {source} from column {first}, wanted whole squares of {MMA} x {MMA} of it")

    def emit(code, address, value, start):
        lane = code.special("tid.x").i32 % WARP_SIZE
        row, chunk = lane % MMA, lane // MMA
        for column in range(0, target.columns, MMA):
            if isinstance(target, SwizzledTileType):
                swizzled = code.builder.xor((chunk + column % PANEL // PATCH).value, (row % PATCH).value)
                offset = target.offset(row, column // PANEL * PANEL) + Int(code.builder, swizzled) * VECTOR_BYTES
            else:
                offset = target.offset(row, chunk * PATCH + column)
            at = code.index(start, first_column).i32 + column
            operands = [(code.int(address).i32 + offset).value]
            operands += rounded_square(code, source, value, at, target.dtype == types.uint16)
            text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
            ptx.emit(code.builder, text, [], operands, pure=False)

    return types.none, emit
