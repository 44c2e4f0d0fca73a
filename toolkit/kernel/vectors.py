"""Loads and stores for CUDA kernels, of single elements and of `Vector`s: the few elements that one access moves.

Values come out in the compute type (float32 for 16-bit data) and go back in the array's, so one kernel serves every
dtype. Indices are flat, non-negative and below 2^32. Arithmetic on packs is elementwise, and a scalar operand takes
the pack's type, which keeps float64 out of float32 kernels::

    values = load_vector(x, first, width)
    store(y, first, (values - mean) * rstd)
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic, models, overload, register_model

from toolkit.kernel.ptx import narrow_half, narrow_pair, widen_half

ACCESS_BYTES = 16
_I16, _I32 = ir.IntType(16), ir.IntType(32)
_HALVES = (types.float16, types.uint16)  # bfloat16 arrives as uint16


def vector_width(length: int, dtype: np.dtype) -> int:
    """The elements in a 128-bit access if rows of this `length` stay aligned to one, else 1."""
    width = ACCESS_BYTES // dtype.itemsize
    return width if length % width == 0 else 1


class Vector(types.Type):
    """The Numba type of `width` values in registers."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype} x {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pack: Vector) -> None:
        super().__init__(manager, pack, ir.VectorType(manager.lookup(pack.dtype).get_value_type(), pack.width))


def _compute_type(source: Any) -> Any:
    element = types.unliteral(getattr(source, "dtype", source))
    return types.float32 if element in _HALVES else element


def _items(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_element(vector, _I32(index)) for index in range(vector.type.count)]


def _vector(builder: Any, items: list[Any]) -> Any:
    vector = ir.VectorType(items[0].type, len(items))(ir.Undefined)
    for index, item in enumerate(items):
        vector = builder.insert_element(vector, item, _I32(index))
    return vector


def _operand(context: Any, builder: Any, value: Any, kind: Any, dtype: Any, width: int) -> list[Any]:
    """The elements of a pack, or copies of a scalar, as `dtype`."""
    if isinstance(kind, Vector):
        return [context.cast(builder, item, kind.dtype, dtype) for item in _items(builder, value)]
    return [context.cast(builder, value, kind, dtype)] * width


class _Access:
    """The `width` elements of a contiguous array that start at a flat index."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any, width: int) -> None:
        self.context, self.builder, self.dtype, self.width = context, builder, kinds[0].dtype, width
        self.stored = _I16 if self.dtype in _HALVES else context.get_data_type(self.dtype)
        self.alignment = min(context.get_abi_sizeof(self.stored) * width, ACCESS_BYTES)
        # Pairs of 16-bit values move as 32-bit words; NVVM would otherwise split the access.
        self.paired = self.stored == _I16 and width % 2 == 0
        unit, count = (_I32, width // 2) if self.paired else (self.stored, width)
        data = context.make_array(kinds[0])(context, builder, values[0]).data
        index = builder.zext(context.cast(builder, values[1], kinds[1], types.uint32), ir.IntType(64))
        self.address = builder.bitcast(
            builder.gep(data, [index], inbounds=True), ir.VectorType(unit, count).as_pointer()
        )

    def read_bits(self) -> Any:
        return self.builder.load(self.address, align=self.alignment)

    def write_bits(self, bits: Any) -> None:
        self.builder.store(bits, self.address, align=self.alignment)

    def read(self) -> list[Any]:
        builder = self.builder
        items = _items(builder, self.read_bits())
        if self.paired:
            items = [builder.trunc(builder.lshr(word, _I32(shift)), _I16) for word in items for shift in (0, 16)]
        if self.dtype in _HALVES:
            return [widen_half(builder, item, self.dtype == types.uint16) for item in items]
        return [self.context.data_model_manager[self.dtype].from_data(builder, item) for item in items]

    def write(self, value: Any, kind: Any) -> None:
        builder, is_bfloat = self.builder, self.dtype == types.uint16
        items = _operand(self.context, builder, value, kind, _compute_type(self.dtype), self.width)
        if self.dtype not in _HALVES:
            items = [self.context.data_model_manager[self.dtype].as_data(builder, item) for item in items]
        elif self.paired:
            items = [
                narrow_pair(builder, low, high, is_bfloat) for low, high in zip(items[::2], items[1::2], strict=True)
            ]
        else:
            items = [narrow_half(builder, item, is_bfloat) for item in items]
        self.write_bits(builder.bitcast(_vector(builder, items), self.address.type.pointee))


@intrinsic
def load(typing_context, array, index):
    """One element, in the compute type."""

    def generate(context, builder, signature, args):
        return _Access(context, builder, signature.args, args, 1).read()[0]

    return _compute_type(array)(array, index), generate


@intrinsic
def store(typing_context, array, index, value):
    """Write a scalar or a pack, rounded to the array's type. A pack's index must be a multiple of its width."""

    def generate(context, builder, signature, args):
        _Access(context, builder, signature.args, args, getattr(value, "width", 1)).write(args[2], value)

    return types.none(array, index, value), generate


@intrinsic
def load_vector(typing_context, array, index, width):
    """`width` elements, in the compute type. The width is a constant, and the index a multiple of it."""

    def generate(context, builder, signature, args):
        return _vector(builder, _Access(context, builder, signature.args, args, width.literal_value).read())

    if isinstance(width, types.IntegerLiteral):
        return Vector(_compute_type(array), width.literal_value)(array, index, width), generate


@intrinsic
def copy_vector(typing_context, target, target_index, source, source_index, width):
    """Move `width` elements, bit for bit, between arrays of one dtype."""

    def generate(context, builder, signature, args):
        into = _Access(context, builder, signature.args[:2], args[:2], width.literal_value)
        into.write_bits(_Access(context, builder, signature.args[2:], args[2:], width.literal_value).read_bits())

    if isinstance(width, types.IntegerLiteral) and target.dtype == source.dtype:
        return types.none(target, target_index, source, source_index, width), generate


@intrinsic
def cast_like(typing_context, model, value):
    """A scalar in the compute type of an array, a pack or another scalar."""

    def generate(context, builder, signature, args):
        return context.cast(builder, args[1], value, signature.return_type)

    return _compute_type(model)(model, value), generate


@intrinsic
def splat(typing_context, value, width):
    """A pack of `width` copies of a scalar."""

    def generate(context, builder, signature, args):
        return _vector(builder, [args[0]] * width.literal_value)

    if isinstance(width, types.IntegerLiteral):
        return Vector(types.unliteral(value), width.literal_value)(value, width), generate


def _maximum(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    if not isinstance(dtype, types.Float):
        compare = builder.icmp_signed if getattr(dtype, "signed", False) else builder.icmp_unsigned
        return builder.select(compare(">", left, right), left, right)
    left_wins = builder.or_(builder.fcmp_ordered(">", left, right), builder.fcmp_unordered("uno", left, left))
    return builder.select(left_wins, left, right)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            return getattr(builder, on_floats)(left, right)
        return getattr(builder, on_integers)(left, right)

    return emit


def _elementwise(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def combine(typing_context, left, right):
        result = right if isinstance(right, Vector) and not isinstance(left, Vector) else types.unliteral(left)
        dtype, width = _compute_type(result), getattr(result, "width", 1)

        def generate(context, builder, signature, args):
            sides = [_operand(context, builder, *side, dtype, width) for side in zip(args, signature.args, strict=True)]
            items = [emit(builder, dtype, *pair) for pair in zip(*sides, strict=True)]
            return _vector(builder, items) if isinstance(result, Vector) else items[0]

        if getattr(right, "width", width) == width:
            return result(left, right), generate

    return combine


def _reduction(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(typing_context, pack):
        def generate(context, builder, signature, args):
            items = _items(builder, args[0])
            while len(items) > 1:
                items = [*items[2:], emit(builder, pack.dtype, *items[:2])]
            return items[0]

        return pack.dtype(pack), generate

    return reduce


maximum = _elementwise(_maximum)
"""The larger of two scalars or packs, in the type of the first. A NaN wins."""
vector_sum = _reduction(_arithmetic("fadd", "add"))
vector_max = _reduction(_maximum)


def _define_operator(name: str, emit: Callable[..., Any]) -> None:
    combine = _elementwise(emit)

    def choose(left, right):
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: combine(left, right)

    for spelling in (name, f"i{name}"):
        overload(getattr(operator, spelling), target="cuda")(choose)


_define_operator("add", _arithmetic("fadd", "add"))
_define_operator("sub", _arithmetic("fsub", "sub"))
_define_operator("mul", _arithmetic("fmul", "mul"))
_define_operator("truediv", _arithmetic("fdiv", "sdiv"))


@intrinsic
def _extract(typing_context, pack, index):
    """One element. Unless the compiler can unroll the index to a constant, the pack goes to local memory."""

    def generate(context, builder, signature, args):
        return builder.extract_element(*args)

    return pack.dtype(pack, types.int32), generate


@overload(operator.getitem, target="cuda")
def _getitem(vector, index):
    if isinstance(vector, Vector) and isinstance(index, types.Integer):
        return lambda vector, index: _extract(vector, index)


@intrinsic
def with_item(typing_context, pack, index, value):
    """The pack with one element replaced."""

    def generate(context, builder, signature, args):
        return builder.insert_element(args[0], args[2], args[1])

    return pack(pack, types.int32, pack.dtype), generate


@intrinsic
def mask_vector(typing_context, bits, pack):
    """Element i of the pack where bit i is set, and zero elsewhere, even in place of a NaN."""

    def generate(context, builder, signature, args):
        def kept(index: int, value: Any) -> Any:
            is_set = builder.icmp_unsigned("!=", builder.and_(args[0], _I32(1 << index)), _I32(0))
            return builder.select(is_set, value, value.type(0))

        return _vector(builder, [kept(*each) for each in enumerate(_items(builder, args[1]))])

    return pack(types.uint32, pack), generate


@intrinsic
def map_vector(typing_context, function, *packs):
    """Apply a function of scalars, such as `math.exp` or a device function, to the elements of one or more packs."""
    kinds = tuple(packs[0]) if isinstance(packs[0], types.BaseTuple) else packs
    call = typing_context.resolve_function_type(function, tuple(pack.dtype for pack in kinds), {})

    def generate(context, builder, signature, args):
        apply = context.get_function(function, call)
        columns = [_items(builder, builder.extract_value(args[1], index)) for index in range(len(kinds))]
        return _vector(builder, [apply(builder, list(row)) for row in zip(*columns, strict=True)])

    return Vector(call.return_type, kinds[0].width)(function, types.StarArgTuple.from_types(kinds)), generate


@intrinsic
def load_master(typing_context, array, exact, index, width):
    """A pack of the 16-bit `array` from its float32 copy `exact`, but from `array` where that was written since."""

    def generate(context, builder, signature, args):
        is_bfloat = array.dtype == types.uint16
        stored, precise = (
            _Access(context, builder, (kind, index), (value, args[2]), width.literal_value).read()
            for kind, value in ((array, args[0]), (exact, args[1]))
        )

        def choose(narrow: Any, wide: Any) -> Any:
            rounded = widen_half(builder, narrow_half(builder, wide, is_bfloat), is_bfloat)
            return builder.select(builder.fcmp_ordered("==", rounded, narrow), wide, narrow)

        return _vector(builder, list(map(choose, stored, precise)))

    if isinstance(width, types.IntegerLiteral):
        return Vector(types.float32, width.literal_value)(array, exact, index, width), generate
