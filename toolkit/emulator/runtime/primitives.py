"""Raw memory, records by address and bit tricks for the runtime, which has no arrays and no exceptions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from toolkit.emulator import layout
from toolkit.emulator.layout import LANES
from toolkit.jit.numba_compat import cpu_pipeline

Function = TypeVar("Function", bound=Callable[..., Any])

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
POINTER = I8.as_pointer()

Machine: Any = numba.from_dtype(layout.MACHINE)
Warp: Any = numba.from_dtype(layout.WARP)
Op: Any = numba.from_dtype(layout.OP)
Region: Any = numba.from_dtype(layout.REGION)
Counters: Any = numba.from_dtype(layout.COUNTERS)
Sanitizer: Any = numba.from_dtype(layout.SANITIZER)
Shadow: Any = numba.from_dtype(layout.SHADOW)
Dataflow: Any = numba.from_dtype(layout.DATAFLOW)
Marks: Any = numba.from_dtype(layout.MARKS)

WARPS, HOSTS, STAGING, SPARE, ZEROS = (
    layout.offset_of(layout.MACHINE, name) for name in ("warps", "hosts", "staging", "spare", "zeros")
)


def native(function: Function) -> Function:
    """Compile now, for the annotated argument types, to code that does not need Python."""
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    signature = tuple(types.int64 if annotation is int else annotation for annotation in annotations)
    options = {"_nrt": False, "boundscheck": False, "pipeline_class": cpu_pipeline(is_helper=True)}
    return numba.njit(signature, error_model="numpy", **options)(function)


def builtin(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that native code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context, *given):
            return result(*arguments), lambda context, builder, signature, values: emit(builder, *values)

        names = ["context", *(f"argument{index}" for index in range(len(arguments)))]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        typer.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])  # type: ignore[attr-defined]
        return intrinsic(typer)

    return define


def record_reader(record: Any) -> Any:
    @builtin(record, types.int64, types.int64)
    def record_at(builder, address, index):
        start = builder.add(address, builder.mul(index, I64(record.size)))
        return builder.inttoptr(start, ir.ArrayType(I8, record.size).as_pointer())

    return record_at


def _loader(bits: int) -> Any:
    @builtin(types.int64, types.int64)
    def load(builder, address):
        value = builder.load(builder.inttoptr(address, ir.IntType(bits).as_pointer()), align=1)
        return builder.zext(value, I64)

    return load


def _storer(bits: int) -> Any:
    @builtin(types.int64, types.int64, types.int64)
    def store(builder, address, value):
        word = ir.IntType(bits)
        builder.store(builder.trunc(value, word), builder.inttoptr(address, word.as_pointer()), align=1)
        return value

    return store


machine_at, warp_at, op_at, region_at = map(record_reader, (Machine, Warp, Op, Region))
counters_at, sanitizer_at = map(record_reader, (Counters, Sanitizer))
shadow_at, dataflow_at, marks_at = map(record_reader, (Shadow, Dataflow, Marks))
load8, load32, load64 = map(_loader, (8, 32, 64))
store8, store32, store64 = map(_storer, (8, 32, 64))


@builtin(types.int64, Machine)
def address_of(builder, machine):
    return builder.ptrtoint(machine, I64)


@builtin(types.int64, types.int64)
def lowest_lane(builder, lanes):
    return builder.cttz(lanes, ir.IntType(1)(0))


@builtin(types.int64, types.int64)
def lane_count(builder, lanes):
    return builder.ctpop(lanes)


@builtin(types.int64, types.int64)
def take_ticket(builder, counter):
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "monotonic")


@builtin(types.int64, types.int64, Op, types.int64, types.int64, Machine)
def call_handler(builder, handler, op, registers, lanes, machine):
    arguments = [op, builder.inttoptr(registers, POINTER), builder.trunc(lanes, I32), machine]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(handler, signature.as_pointer()), arguments)
    return lanes


def _checker(*integers: Any) -> Any:
    @builtin(types.IntEnumMember(layout.Status, types.int64), types.int64, Machine, Warp, Op, *integers)
    def call_check(builder, function, *given):
        """Call a native function that returns a Status. Numba's convention: result, exception, arguments."""
        status = cgutils.alloca_once(builder, I64)
        arguments = [status, POINTER(None), *given]
        signature = ir.FunctionType(I32, [argument.type for argument in arguments])
        builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)
        return builder.load(status)

    return call_check


call_check_access, call_check_lanes = _checker(*[types.int64] * 2), _checker(*[types.int64] * 3)
call_hopper = call_check_lanes  # with an event for its last argument

WIDE = ir.VectorType(I64, LANES)


def _spread(builder: Any, scalar: Any) -> Any:
    vector = ir.VectorType(scalar.type, LANES)
    first = builder.insert_element(vector(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, LANES)([0] * LANES))


def _any_set(builder: Any, vector: Any) -> Any:
    element = vector.type.element
    signature = ir.FunctionType(element, [vector.type])
    reduce = cgutils.get_or_insert_function(builder.module, signature, f"llvm.vector.reduce.or.v{LANES}{element}")
    return builder.zext(builder.icmp_unsigned("!=", builder.call(reduce, [vector]), element(0)), I64)


def _load_register(builder: Any, address: Any, bits: int) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(ir.IntType(bits), LANES).as_pointer()), align=1)


def _gap_finder(bits: int) -> Any:
    @builtin(types.int64, types.int64, types.int64)
    def has_gaps(builder, register, size):
        """Whether the lanes' addresses are anything but `size` bytes apart."""
        addresses = _load_register(builder, register, bits)
        shift = builder.trunc(builder.cttz(size, ir.IntType(1)(0)), addresses.type.element)
        steps = builder.shl(addresses.type(list(range(LANES))), _spread(builder, shift))
        expected = builder.add(_spread(builder, builder.extract_element(addresses, I32(0))), steps)
        return _any_set(builder, builder.xor(addresses, expected))

    return has_gaps


def _lane_placer(bits: int) -> Any:
    @builtin(types.int64, *[types.int64] * 10)
    def place_lanes(builder, hosts, register, offset, start, last, size, host, stride, lanes, idle):
        """Translate 32 addresses at once into one region. Returns whether any is outside it or misaligned."""
        spread = functools.partial(_spread, builder)
        stored = builder.zext(_load_register(builder, register, bits), WIDE)
        relative = builder.add(stored, spread(builder.sub(offset, start)))
        # The sign bit of `relative | last - relative` is set exactly when a lane is outside the region.
        outside = builder.and_(builder.or_(relative, builder.sub(spread(last), relative)), spread(I64(-(2**63))))
        skew = builder.and_(builder.add(relative, spread(start)), spread(builder.sub(size, I64(1))))
        bit_of_lane = WIDE([1 << lane for lane in range(LANES)])
        active = builder.icmp_unsigned("==", builder.and_(spread(lanes), bit_of_lane), bit_of_lane)
        strides = builder.mul(WIDE(list(range(LANES))), spread(builder.zext(builder.trunc(stride, I32), I64)))
        placed = builder.add(builder.add(relative, spread(host)), strides)
        builder.store(builder.select(active, placed, spread(idle)), builder.inttoptr(hosts, WIDE.as_pointer()), align=1)
        return _any_set(builder, builder.select(active, builder.or_(outside, skew), WIDE(None)))

    return place_lanes


has_gaps32, has_gaps64 = map(_gap_finder, (32, 64))
place_lanes32, place_lanes64 = map(_lane_placer, (32, 64))
