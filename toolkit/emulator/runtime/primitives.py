"""Raw memory, records by address and bit tricks for the runtime, which has no arrays and no exceptions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from toolkit.emulator import layout
from toolkit.emulator.layout import LANES

Function = TypeVar("Function", bound=Callable[..., Any])

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
POINTER = I8.as_pointer()

Machine: Any = numba.from_dtype(layout.MACHINE)
Warp: Any = numba.from_dtype(layout.WARP)
Op: Any = numba.from_dtype(layout.OP)
Region: Any = numba.from_dtype(layout.REGION)
Counters: Any = numba.from_dtype(layout.COUNTERS)
Sanitizer: Any = numba.from_dtype(layout.SANITIZER)
SharedShadow: Any = numba.from_dtype(layout.SHARED_SHADOW)
GlobalShadow: Any = numba.from_dtype(layout.GLOBAL_SHADOW)

WARPS, HOSTS, STAGING, SPARE, ZEROS = (
    layout.offset_of(layout.MACHINE, name) for name in ("warps", "hosts", "staging", "spare", "zeros")
)
FAILED, SCATTERED, CONTIGUOUS = range(3)


def native(function: Function) -> Function:
    """Compile now, for the annotated argument types, to code that does not need Python."""
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    signature = tuple(types.int64 if annotation is int else annotation for annotation in annotations)
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "boundscheck": False}
    return numba.njit(signature, error_model="numpy", **options)(function)


def _builtin(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that native code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context, *given):
            return result(*arguments), lambda context, builder, signature, values: emit(builder, *values)

        names = ["context", *(f"argument{index}" for index in range(len(arguments)))]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        typer.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])  # type: ignore[attr-defined]
        return intrinsic(typer)

    return define


def _record_reader(record: Any) -> Any:
    @_builtin(record, types.int64, types.int64)
    def record_at(builder, address, index):
        start = builder.add(address, builder.mul(index, I64(record.size)))
        return builder.inttoptr(start, ir.ArrayType(I8, record.size).as_pointer())

    return record_at


def _loader(bits: int) -> Any:
    @_builtin(types.int64, types.int64)
    def load(builder, address):
        value = builder.load(builder.inttoptr(address, ir.IntType(bits).as_pointer()), align=1)
        return builder.zext(value, I64)

    return load


def _storer(bits: int) -> Any:
    @_builtin(types.int64, types.int64, types.int64)
    def store(builder, address, value):
        word = ir.IntType(bits)
        builder.store(builder.trunc(value, word), builder.inttoptr(address, word.as_pointer()), align=1)
        return value

    return store


machine_at, warp_at, op_at, region_at = map(_record_reader, (Machine, Warp, Op, Region))
counters_at, sanitizer_at = map(_record_reader, (Counters, Sanitizer))
shared_shadow_at, global_shadow_at = map(_record_reader, (SharedShadow, GlobalShadow))
load8, load32, load64 = map(_loader, (8, 32, 64))
store8, store32, store64 = map(_storer, (8, 32, 64))


@_builtin(types.int64, Machine)
def address_of(builder, machine):
    return builder.ptrtoint(machine, I64)


@_builtin(types.int64, types.int64)
def lowest_lane(builder, lanes):
    return builder.cttz(lanes, ir.IntType(1)(0))


@_builtin(types.int64, types.int64)
def lane_count(builder, lanes):
    return builder.ctpop(lanes)


@_builtin(types.int64, types.int64)
def take_ticket(builder, counter):
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "monotonic")


@_builtin(types.int64, types.int64, Op, types.int64, types.int64, Machine)
def call_handler(builder, handler, op, registers, lanes, machine):
    arguments = [op, builder.inttoptr(registers, POINTER), builder.trunc(lanes, I32), machine]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(handler, signature.as_pointer()), arguments)
    return lanes


def _lane_placer(bits: int) -> Any:
    """Check and translate 32 addresses of `bits` bits at once, supposing that one region holds them all."""
    wide = ir.VectorType(I64, LANES)

    @_builtin(types.int64, *[types.int64] * 10)
    def place_lanes(builder, hosts, register, offset, start, last, size, host, stride, lanes, idle):
        def spread(scalar):
            first = builder.insert_element(wide(None), scalar, I32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(I32, LANES)([0] * LANES))

        def any_set(vector):
            signature = ir.FunctionType(I64, [wide])
            reduce = numba.core.cgutils.get_or_insert_function(
                builder.module, signature, f"llvm.vector.reduce.or.v{LANES}i64"
            )
            return builder.call(reduce, [vector])

        lane = wide(list(range(LANES)))
        stored = builder.load(builder.inttoptr(register, ir.VectorType(ir.IntType(bits), LANES).as_pointer()), align=1)
        stored = stored if bits == 64 else builder.zext(stored, wide)
        relative = builder.add(stored, spread(builder.sub(offset, start)))
        first = builder.extract_element(relative, I32(0))
        steps = builder.shl(lane, spread(builder.cttz(size, ir.IntType(1)(0))))
        gaps = any_set(builder.xor(builder.sub(relative, steps), spread(first)))
        irregular = builder.or_(builder.or_(gaps, stride), builder.xor(lanes, I64(layout.ALL_LANES)))
        # The sign bit of `relative | last - relative` is set exactly when a lane is outside the region.
        outside = builder.or_(relative, builder.sub(spread(last), relative))
        skew = builder.and_(builder.add(relative, spread(start)), spread(builder.sub(size, I64(1))))
        bits_of_lanes = wide([1 << each for each in range(LANES)])
        active = builder.icmp_unsigned("==", builder.and_(spread(lanes), bits_of_lanes), bits_of_lanes)
        faults = builder.or_(builder.and_(outside, spread(I64(np.iinfo(np.int64).min))), skew)
        failed = builder.icmp_unsigned("!=", any_set(builder.select(active, faults, wide(None))), I64(0))
        strides = builder.mul(lane, spread(builder.and_(stride, I64(layout.ALL_LANES))))
        placed = builder.add(builder.add(relative, spread(host)), strides)
        builder.store(builder.select(active, placed, spread(idle)), builder.inttoptr(hosts, wide.as_pointer()), align=1)
        pattern = builder.select(builder.icmp_unsigned("==", irregular, I64(0)), I64(CONTIGUOUS), I64(SCATTERED))
        return builder.select(failed, I64(FAILED), pattern)

    return place_lanes


place_lanes32, place_lanes64 = map(_lane_placer, (32, 64))
