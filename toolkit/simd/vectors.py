"""Explicit vectors for `cpu` kernels: one register of float32 or float64, as wide as the target's.

    @kernel
    def softmax_row(x, out, first, width):
        step = simd.lanes(x)                      # a constant: 8 for float32 on AVX2
        largest = simd.full(x, -np.inf)
        for column in range(0, width, step):
            scores = simd.load_part(x, first + column, width - column, -np.inf)
            largest = simd.maximum(scores, largest)
        shift, total = simd.max_lanes(largest), simd.full(x, 0)
        for column in range(0, width, step):
            weights = simd.exp(simd.load_part(x, first + column, width - column, -np.inf) - shift)
            simd.store_part(out, first + column, width - column, weights)
            total += weights
        return simd.sum_lanes(total)

Vectors have `+ - * /`, unary `-` and `abs`; comparing them gives a mask, which has `& | ~` and
feeds `select`. A scalar operand takes the vector's dtype. Vector arithmetic may fuse a multiply
with an add, and is never reassociated, whatever the kernel's flags.

Memory is a C-contiguous array of any rank, indexed flat, or a `pointer`. Nothing checks bounds.
Dropout masks are in `simd.random`, matrix tiles in `simd.tiles`, and their prefetching in `simd.lookahead`.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from toolkit.simd.types import (
    FLAGS,
    I1,
    I32,
    I64,
    VECTOR_BYTES,
    Mask,
    Vector,
    as_vectors,
    call,
    common_vector,
    constant,
    element_address,
    fold_lanes,
    load_vector,
    multiply_add,
    pick,
    prefetch_line,
    splat,
    store_vector,
    vector_like,
    vector_pointer,
)


def lane_count(dtype: Any) -> int:
    """What `lanes` gives inside a kernel, for launchers."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


# Making vectors. `like` is an array, pointer, vector or scalar, and gives the dtype.


@intrinsic
def lanes(typing, like):
    """How many elements a vector holds."""
    count = vector_like(like).lanes
    return types.int64(like), lambda *_: I64(count)


@intrinsic
def full(typing, like, value):
    """`value` in every lane."""
    vector = vector_like(like)

    def generate(context, builder, signature, arguments):
        return as_vectors(context, builder, vector, signature.args[1:], arguments[1:])[0]

    return vector(like, value), generate


@intrinsic
def lane_numbers(typing, like):
    """0, 1, 2, ...; `lane_numbers(x) < count` masks a tail."""
    vector = vector_like(like)
    return vector(like), lambda *_: constant(vector.element, range(vector.lanes))


# Memory


@intrinsic
def pointer(typing, memory, index):
    """The address of an element. It indexes with no checks, and does not keep its array alive."""

    def generate(context, builder, signature, arguments):
        return element_address(context, builder, memory, *arguments)

    return types.CPointer(memory.dtype)(memory, types.int64), generate


@intrinsic
def load(typing, memory, index):
    vector = vector_like(memory)

    def generate(context, builder, signature, arguments):
        return load_vector(builder, vector, element_address(context, builder, memory, *arguments))

    return vector(memory, types.int64), generate


@intrinsic
def store(typing, memory, index, value):
    vector = vector_like(memory)

    def generate(context, builder, signature, arguments):
        address = element_address(context, builder, memory, *arguments[:2])
        store_vector(builder, vector, address, arguments[2])

    return types.void(memory, types.int64, vector), generate


def _first_lanes(builder: ir.IRBuilder, vector: Vector, count: ir.Value) -> ir.Value:
    count = builder.trunc(call(builder, "llvm.smax.i64", I64, count, I64(0)), I32)
    numbers = constant(I32, range(vector.lanes))
    return builder.icmp_signed("<", numbers, splat(builder, count, vector.lanes))


@intrinsic
def load_part(typing, memory, index, count, fill):
    """Read the first `count` lanes only (any integer will do), and put `fill` in the others."""
    vector = vector_like(memory)

    def generate(context, builder, signature, arguments):
        address = element_address(context, builder, memory, *arguments[:2])
        (padding,) = as_vectors(context, builder, vector, signature.args[3:], arguments[3:])
        is_whole = builder.icmp_signed(">=", arguments[2], I64(vector.lanes))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                plain = load_vector(builder, vector, address), builder.block
            with part:
                mask = _first_lanes(builder, vector, arguments[2])
                operands = vector_pointer(builder, vector, address), I32(vector.itemsize), mask, padding
                name = f"llvm.masked.load.{vector.suffix}.p0"
                masked = call(builder, name, vector.llvm, *operands), builder.block
        result = builder.phi(vector.llvm)
        result.add_incoming(*plain)
        result.add_incoming(*masked)
        return result

    return vector(memory, types.int64, types.int64, fill), generate


@intrinsic
def store_part(typing, memory, index, count, value):
    """Write the first `count` lanes only (any integer will do)."""
    vector = vector_like(memory)

    def generate(context, builder, signature, arguments):
        address = element_address(context, builder, memory, *arguments[:2])
        is_whole = builder.icmp_signed(">=", arguments[2], I64(vector.lanes))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                store_vector(builder, vector, address, arguments[3])
            with part:
                mask = _first_lanes(builder, vector, arguments[2])
                operands = arguments[3], vector_pointer(builder, vector, address), I32(vector.itemsize), mask
                call(builder, f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), *operands)

    return types.void(memory, types.int64, types.int64, vector), generate


def emit_stream(builder: ir.IRBuilder, vector: Vector, address: ir.Value, value: ir.Value) -> None:
    """The instruction needs an address aligned to a whole vector; any other gets a plain store."""
    excess = builder.and_(builder.ptrtoint(address, I64), I64(VECTOR_BYTES - 1))
    is_aligned = builder.icmp_unsigned("==", excess, I64(0))
    with builder.if_else(is_aligned, likely=True) as (aligned, unaligned):
        with aligned:
            write = store_vector(builder, vector, address, value)
            write.align = VECTOR_BYTES
            write.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        with unaligned:
            store_vector(builder, vector, address, value)
            # Without this LLVM merges the two stores into one plain store.
            builder.fence("release", "singlethread")


@intrinsic
def stream(typing, memory, index, value):
    """Store past the caches, for outputs too large for them. End the kernel with `fence()`."""
    vector = vector_like(memory)

    def generate(context, builder, signature, arguments):
        emit_stream(builder, vector, element_address(context, builder, memory, *arguments[:2]), arguments[2])

    return types.void(memory, types.int64, vector), generate


@intrinsic
def fence(typing):
    """Make this thread's streamed stores visible to other threads."""

    def generate(context, builder, signature, arguments):
        if binding.get_process_triple().startswith("x86"):
            call(builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            builder.fence("seq_cst")

    return types.void(), generate


def _prefetch(memory: Any, first_level: bool) -> Any:
    def generate(context, builder, signature, arguments):
        start = element_address(context, builder, memory, arguments[0], I64(0))
        prefetch_line(builder, builder.gep(start, [arguments[1]]), first_level)

    return types.void(memory, types.int64), generate


@intrinsic
def prefetch(typing, memory, index):
    """Start fetching the cache line of an element. An index past the end is harmless."""
    return _prefetch(memory, first_level=True)


@intrinsic
def prefetch_far(typing, memory, index):
    """The same, only as far as the second-level cache, which can wait for many more lines at once than the first."""
    return _prefetch(memory, first_level=False)


# Arithmetic


def _lanewise(emit: Any, *operands: Any) -> Any:
    """Type and lower `emit(builder, vector, *values)` for a mix of vectors and scalars."""
    vector = common_vector(*operands)
    if vector is None:
        return None

    def generate(context, builder, signature, arguments):
        values = as_vectors(context, builder, vector, signature.args, arguments)
        return emit(builder, vector, *values)

    return vector(*operands), generate


@intrinsic
def fma(typing, left, right, addend):
    """left * right + addend"""
    return _lanewise(multiply_add, left, right, addend)


@intrinsic
def maximum(typing, left, right):
    """The larger in each lane, and `right` where either is NaN."""
    return _lanewise(lambda builder, _, *values: pick(builder, ">", *values), left, right)


@intrinsic
def minimum(typing, left, right):
    """The smaller in each lane, and `right` where either is NaN."""
    return _lanewise(lambda builder, _, *values: pick(builder, "<", *values), left, right)


@intrinsic
def sqrt(typing, value):
    def emit(builder, vector, operand):
        return call(builder, f"llvm.sqrt.{vector.suffix}", vector.llvm, operand)

    return _lanewise(emit, value)


@intrinsic
def select(typing, mask, chosen, otherwise):
    """`chosen` where the mask is set. One of the two values may be a scalar."""
    vector = common_vector(chosen, otherwise)
    if vector is None:
        return None

    def generate(context, builder, signature, arguments):
        values = as_vectors(context, builder, vector, signature.args[1:], arguments[1:])
        return builder.select(arguments[0], *values)

    return vector(Mask(vector.lanes), chosen, otherwise), generate


@intrinsic
def sum_lanes(typing, value):
    def generate(context, builder, signature, arguments):
        return fold_lanes(builder, arguments[0], lambda *halves: builder.fadd(*halves, flags=FLAGS))

    return value.dtype(vector_like(value)), generate


@intrinsic
def max_lanes(typing, value):
    """The largest lane. A NaN lane may or may not win."""

    def generate(context, builder, signature, arguments):
        return fold_lanes(builder, arguments[0], lambda *halves: pick(builder, ">", *halves))

    return value.dtype(vector_like(value)), generate


@intrinsic
def first_lane(typing, mask):
    """The number of the first lane that is set, or the lane count if none is."""

    def generate(context, builder, signature, arguments):
        bits = builder.bitcast(arguments[0], ir.IntType(mask.lanes))
        return builder.zext(builder.cttz(bits, I1(0)), I64)

    return types.int64(mask), generate


_LN2_HIGH = 0.693145751953125  # so few bits that n * _LN2_HIGH is exact
_LN2_LOW = 1.4286068203094172e-06


def emit_exp(builder: ir.IRBuilder, vector: Vector, x: ir.Value) -> ir.Value:
    """exp(x) = 2^(n-1) * 2 exp(r), where n = round(x / ln 2) and r = x - n ln 2 is small."""
    fraction_bits, bias, degree = (23, 127, 7) if vector.itemsize == 4 else (52, 1023, 13)

    def number(value: float) -> ir.Constant:
        return constant(vector.element, [value] * vector.lanes)

    # At these limits the exponent field of 2^(n-1) is all zeros or all ones: 0 and infinity.
    x = pick(builder, ">", number((1 - bias) * math.log(2)), x)
    x = pick(builder, "<", number((2 + bias) * math.log(2)), x)
    # Adding this rounds to an integer and leaves that exponent field in the lowest bits.
    rounder = number(1.5 * 2**fraction_bits + bias - 1)
    rounded = multiply_add(builder, vector, x, number(1 / math.log(2)), rounder)
    n = builder.fsub(rounded, rounder, flags=FLAGS)
    r = multiply_add(builder, vector, n, number(-_LN2_HIGH), x)
    r = multiply_add(builder, vector, n, number(-_LN2_LOW), r)
    series = number(2 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = multiply_add(builder, vector, series, r, number(2 / math.factorial(power)))
    shift = constant(ir.IntType(8 * vector.itemsize), [fraction_bits] * vector.lanes)
    scale = builder.shl(builder.bitcast(rounded, shift.type), shift)
    return builder.fmul(series, builder.bitcast(scale, vector.llvm), flags=FLAGS)


@intrinsic
def exp(typing, value):
    """Within two units in the last place. Keeps NaN; a result near or below subnormal is 0."""
    return _lanewise(emit_exp, value)


# Operators


def _vector_operator(functions: list[Any], emit: Any, compares: bool = False) -> None:
    def infer(left, right):
        vector = common_vector(left, right)
        return Mask(vector.lanes) if compares and vector is not None else vector

    def lower(context, builder, signature, arguments):
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        values = as_vectors(context, builder, vector, signature.args, arguments)
        return emit(builder, *values, flags=FLAGS)

    for function in functions:
        type_callable(function)(lambda context: infer)
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *kinds)(lower)


def _closed_operator(function: Any, kinds: list[Any], emit: Any) -> None:
    """An operator whose one or two operands have the type of its result."""

    def infer(first, second=None):
        return first if isinstance(first, kinds[0]) and second in (None, first) else None

    def lower(context, builder, signature, arguments):
        return emit(builder, signature.return_type, *arguments)

    type_callable(function)(lambda context: infer)
    lower_builtin(function, *kinds)(lower)


def _comparison(symbol: str) -> Any:
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, left, right, flags: compare(builder, symbol, left, right, flags=flags)


def _emit_abs(builder: ir.IRBuilder, vector: Vector, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.{vector.suffix}", vector.llvm, value)


_vector_operator([operator.add, operator.iadd], ir.IRBuilder.fadd)
_vector_operator([operator.sub, operator.isub], ir.IRBuilder.fsub)
_vector_operator([operator.mul, operator.imul], ir.IRBuilder.fmul)
_vector_operator([operator.truediv, operator.itruediv], ir.IRBuilder.fdiv)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _vector_operator([getattr(operator, _name)], _comparison(_symbol), compares=True)
_closed_operator(operator.neg, [Vector], lambda builder, _, value: builder.fneg(value))
_closed_operator(abs, [Vector], _emit_abs)
_closed_operator(operator.and_, [Mask, Mask], lambda builder, _, *masks: builder.and_(*masks))
_closed_operator(operator.or_, [Mask, Mask], lambda builder, _, *masks: builder.or_(*masks))
_closed_operator(operator.invert, [Mask], lambda builder, _, mask: builder.not_(mask))
