"""Hopper's records by address, and what every part of its runtime does with them."""

from typing import Any

import numba
from llvmlite import ir
from numba import types

from toolkit.emulator.hopper import layout
from toolkit.emulator.layout import LANES, Space, Status, offset_of
from toolkit.emulator.runtime.primitives import (
    I32,
    I64,
    POINTER,
    WARPS,
    Machine,
    Op,
    Warp,
    builtin,
    call_hopper,
    load32,
    load64,
    native,
    op_at,
    record_reader,
    region_at,
    sanitizer_at,
)

Hopper: Any = numba.from_dtype(layout.HOPPER)
Step: Any = numba.from_dtype(layout.STEP)
Copy: Any = numba.from_dtype(layout.COPY)
TensorMap: Any = numba.from_dtype(layout.TENSOR_MAP)
Mbarrier: Any = numba.from_dtype(layout.MBARRIER)
WarpState: Any = numba.from_dtype(layout.WARP_STATE)
Product: Any = numba.from_dtype(layout.PRODUCT)
Granule: Any = numba.from_dtype(layout.GRANULE)
Read: Any = numba.from_dtype(layout.READ)

step_at, copy_at, granule_at, read_at = map(record_reader, (Step, Copy, Granule, Read))
watch_at = record_reader(numba.from_dtype(layout.WATCH))


def _accessor(record: Any, owner: Any, locate: Any) -> Any:
    """`get(owner, index)`, which is inlined. `locate(builder, address)` gives the first record's address."""

    @builtin(record, owner, types.int64)
    def get(builder, given, index):
        start = builder.add(locate(builder, builder.ptrtoint(given, I64)), builder.mul(index, I64(record.size)))
        return builder.inttoptr(start, ir.ArrayType(ir.IntType(8), record.size).as_pointer())

    return get


def _inside(offset: int) -> Any:
    return lambda builder, address: builder.add(address, I64(offset))


def _behind(offset: int) -> Any:
    return lambda builder, address: builder.load(builder.inttoptr(builder.add(address, I64(offset)), I64.as_pointer()))


hopper_at = record_reader(Hopper)
warp_of = _accessor(Warp, Machine, _inside(WARPS))
map_of = _accessor(TensorMap, Copy, _inside(0))
mbarrier_of = _accessor(Mbarrier, Hopper, _inside(offset_of(layout.HOPPER, "mbarriers")))
state_of = _accessor(WarpState, Hopper, _behind(offset_of(layout.HOPPER, "warps")))
product_of = _accessor(Product, WarpState, _inside(offset_of(layout.WARP_STATE, "products")))
accumulator_of = _accessor(
    numba.from_dtype(layout.ACCUMULATOR), WarpState, _inside(offset_of(layout.WARP_STATE, "accumulators"))
)


def _words(builder: Any, address: Any, count: int) -> Any:
    return builder.inttoptr(address, ir.VectorType(I32, count).as_pointer())


def _copier(words: int) -> Any:
    @builtin(types.int64, types.int64, types.int64)
    def copy(builder, destination, source):
        value = builder.load(_words(builder, source, words), align=1)
        builder.store(value, _words(builder, destination, words), align=1)
        return source

    return copy


copy_chunk, copy_register = _copier(layout.CHUNK // 4), _copier(LANES)


@builtin(types.int64, types.int64, types.int64)
def fill_register(builder, register, value):
    vector = ir.VectorType(I32, LANES)
    first = builder.insert_element(vector(None), builder.trunc(value, I32), I32(0))
    builder.store(builder.shuffle_vector(first, first, vector([0] * LANES)), _words(builder, register, LANES), align=1)
    return value


@builtin(types.int64, types.int64, types.int64)
def raise_words(builder, destination, source):
    """The maximum, of a register's worth of unsigned words."""
    old, new = (builder.load(_words(builder, address, LANES), align=1) for address in (destination, source))
    larger = builder.select(builder.icmp_unsigned(">", new, old), new, old)
    builder.store(larger, _words(builder, destination, LANES), align=1)
    return source


@builtin(types.int64, *[types.int64] * 4)
def call_product(builder, handler, sums, tiles, staging):
    arguments = [builder.inttoptr(sums, POINTER), builder.trunc(tiles, I32), builder.inttoptr(staging, POINTER)]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(handler, signature.as_pointer()), arguments)
    return tiles


@native
def word(warp: Warp, op: Op, operand: int, lane: int) -> int:
    return load32(warp.registers + op.operands[operand] + 4 * lane)


@native
def long_word(warp: Warp, op: Op, operand: int, lane: int) -> int:
    return load64(warp.registers + op.operands[operand] + 8 * lane)


@native
def fail(hopper: Hopper, fault: int, detail: int) -> Status:
    """The op and the thread are the current ones, unless the caller has changed them."""
    hopper.fault, hopper.detail = fault, detail
    return Status.HOPPER_FAULT


@native
def notify(machine: Machine, warp: Warp, pc: int, detail: int, notice: int) -> Status:
    if not machine.sanitizer:
        return Status.OK
    function = sanitizer_at(machine.sanitizer, 0).observe
    return call_hopper(function, machine, warp, op_at(machine.ops, pc), pc, detail, notice)


@native
def shared_address(machine: Machine, offset: int) -> int:
    """The generic address of an offset in shared memory, in the last array that starts at or before it."""
    host, address, nearest = hopper_at(machine.hopper, 0).shared + offset, 0, 0
    for index in range(machine.region_count):
        region = region_at(machine.regions, index)
        if region.space == Space.SHARED and region.size and nearest <= region.host <= host:
            address, nearest = region.start + host - region.host, region.host
    return address
