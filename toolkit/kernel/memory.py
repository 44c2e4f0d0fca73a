"""Loads and stores, of single elements and of the vectors that one access moves.

Values come out in the compute type (float32 for 16-bit data) and go back in the array's, so one kernel serves every
dtype. An array is C-contiguous, of any rank. Indices are flat, non-negative and below 2^32.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from toolkit.kernel.extending import I16, I32, Code, Int, builtin, check_integers, constant
from toolkit.kernel.ptx import narrow_half, narrow_pair, widen_half
from toolkit.kernel.vectors import HALVES, Vector, check_value, compute_type, elements_of, pack, unpack

VECTOR_BYTES = 16
"""The widest access: 128 bits."""


def vector_width(length: int, dtype: Any) -> int:
    """The elements in a 128-bit access if rows of this `length` stay aligned to one, else 1."""
    width = VECTOR_BYTES // np.dtype(dtype).itemsize
    return width if length % width == 0 else 1


class Access:
    """The `width` elements that start at a pointer, which is aligned to them or to 16 bytes."""

    def __init__(self, code: Code, dtype: Any, pointer: Any, width: int) -> None:
        self.code, self.builder, self.dtype, self.width = code, code.builder, dtype, width
        stored = I16 if dtype in HALVES else code.context.get_data_type(dtype)
        self.alignment = min(code.context.get_abi_sizeof(stored) * width, VECTOR_BYTES)
        # Pairs of 16-bit values move as 32-bit words; NVVM would otherwise split the access.
        self.is_paired = stored == I16 and width % 2 == 0
        self.bits = ir.VectorType(I32, width // 2) if self.is_paired else ir.VectorType(stored, width)
        self.address = self.builder.bitcast(pointer, self.bits.as_pointer())

    def read_bits(self) -> Any:
        return self.builder.load(self.address, align=self.alignment)

    def write_bits(self, bits: Any) -> None:
        self.builder.store(bits, self.address, align=self.alignment)

    def decode(self, bits: Any) -> list[Any]:
        builder = self.builder
        elements = unpack(builder, bits)
        if self.is_paired:
            elements = [builder.trunc(builder.lshr(word, I32(shift)), I16) for word in elements for shift in (0, 16)]
        if self.dtype in HALVES:
            return [widen_half(builder, each, self.dtype == types.uint16) for each in elements]
        return [self.code.context.data_model_manager[self.dtype].from_data(builder, each) for each in elements]

    def read(self) -> list[Any]:
        return self.decode(self.read_bits())

    def write(self, elements: list[Any]) -> None:
        builder, is_bfloat = self.builder, self.dtype == types.uint16
        if self.dtype not in HALVES:
            elements = [self.code.context.data_model_manager[self.dtype].as_data(builder, each) for each in elements]
        elif self.is_paired:
            elements = [
                narrow_pair(builder, elements[at], elements[at + 1], is_bfloat) for at in range(0, self.width, 2)
            ]
        else:
            elements = [narrow_half(builder, each, is_bfloat) for each in elements]
        self.write_bits(builder.bitcast(pack(builder, elements), self.bits))


def access(code: Code, array: Any, kind: Any, index: Int, width: int) -> Access:
    pointer = code.builder.gep(code.array(array, kind).data, [index.value], inbounds=True)
    return Access(code, kind.dtype, pointer, width)


def check_array(name: str, kind: Any, is_written: bool = False) -> Any:
    """Returns its compute type."""
    if not isinstance(kind, types.Array) or kind.layout != "C":
        raise TypeError(f"{name}: got {kind}, wanted a C-contiguous array")
    if is_written and not kind.mutable:
        raise TypeError(f"{name}: got {kind}, wanted an array that can be written")
    return compute_type(kind)


def _checked_width(width: int) -> int:
    if width < 1 or width & (width - 1):
        raise TypeError(f"width: got {width}, wanted a power of two")
    return width


@builtin
def load(array, index):
    """One element, in the compute type."""
    dtype = check_array("array", array)
    check_integers(index=index)
    return dtype, lambda code, source, at: access(code, source, array, code.index(at, index), 1).read()[0]


@builtin
def load_vector(array, index, width):
    """`width` elements, in the compute type. The width is a constant, and the index a multiple of it."""
    result = Vector(check_array("array", array), _checked_width(constant("width", width)))
    check_integers(index=index)

    def emit(code, source, at, _):
        return result.build(code, access(code, source, array, code.index(at, index), result.width).read())

    return result, emit


@builtin
def store(array, index, value):
    """Write a scalar or a vector, rounded to the array's type. A vector's index is a multiple of its width."""
    dtype = check_array("array", array, is_written=True)
    check_integers(index=index)
    check_value("value", value)
    if isinstance(value, Vector) and type(value) is not Vector:
        raise TypeError(f"value: got {value}, wanted a number or a Vector; write a row with its layout's `store`")
    width = _checked_width(getattr(value, "width", 1))

    def emit(code, target, at, written):
        access(code, target, array, code.index(at, index), width).write(elements_of(code, written, value, dtype, width))

    return types.none, emit


@builtin
def copy_vector(target, target_index, source, source_index, width):
    """Move `width` elements, bit for bit, between arrays of one dtype."""
    check_array("target", target, is_written=True)
    check_array("source", source)
    check_integers(target_index=target_index, source_index=source_index)
    if target.dtype != source.dtype:
        raise TypeError(f"source: got {source.dtype}, wanted the target's {target.dtype}; `store` converts")
    count = _checked_width(constant("width", width))

    def emit(code, into, into_at, out_of, out_of_at, _):
        written = access(code, into, target, code.index(into_at, target_index), count)
        written.write_bits(access(code, out_of, source, code.index(out_of_at, source_index), count).read_bits())

    return types.none, emit


@builtin
def load_master(array, master, index, width):
    """A vector of the 16-bit `array` from its float32 `master` copy, but from `array` where that was written since."""
    check_array("array", array)
    check_array("master", master)
    check_integers(index=index)
    if array.dtype not in HALVES or master.dtype != types.float32:
        raise TypeError(f"got {array.dtype} and {master.dtype}, wanted a 16-bit array and a float32 master")
    result, is_bfloat = Vector(types.float32, _checked_width(constant("width", width))), array.dtype == types.uint16

    def emit(code, rounded, exact, at, _):
        builder, first = code.builder, code.index(at, index)

        def choose(narrow: Any, wide: Any) -> Any:
            is_current = builder.fcmp_ordered(
                "==", widen_half(builder, narrow_half(builder, wide, is_bfloat), is_bfloat), narrow
            )
            return builder.select(is_current, wide, narrow)

        both = [access(code, *each, first, result.width).read() for each in ((rounded, array), (exact, master))]
        return result.build(code, list(map(choose, *both)))

    return result, emit
