"""A formula as a function for a cpu kernel: loops that load a vector of each input, compute, and store."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from toolkit.formula.emit import Emitter, call_pure, constant, convert, with_elements
from toolkit.formula.graph import Program
from toolkit.formula.sweeps import Schedule, Sweep
from toolkit.simd.types import I32, I64, VECTOR_BYTES, Vector, call, fold_lanes, pick, splat
from toolkit.simd.vectors import emit_exp, emit_stream

RUN = 1024
"""Long rows are summed in runs. In one running sum, the terms after a large one would each be rounded away."""
_IN_LLVM = ("fabs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{ {'float': 'f32', 'double': 'f64'}.get(str(kind.element), kind.element) }"


def _take_apart(builder: Any, name: str, x: Any, bits: int) -> Any:
    """The binade or the significand of a positive normal number, as `series.py` defines them."""
    integers = with_elements(x.type, ir.IntType(bits))
    shift = constant(integers, np.finfo(f"float{bits}").nmant)
    lowest = constant(integers, int(np.array(math.sqrt(0.5), f"float{bits}").view(f"int{bits}")))
    pattern = builder.bitcast(x, integers)
    binade = builder.ashr(builder.sub(pattern, lowest), shift)
    if name == "binade":
        return builder.sitofp(builder.trunc(binade, with_elements(x.type, I32)), x.type)
    return builder.bitcast(builder.sub(pattern, builder.shl(binade, shift)), x.type)


def _function(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    is_single = kind.element == ir.FloatType()
    if name in _IN_LLVM:
        return call(builder, f"llvm.{name}.{_suffix(kind)}", kind, *values)
    if name == "exp_flushed":
        return emit_exp(builder, Vector(types.float32 if is_single else types.float64), *values)
    if name in ("binade", "significand"):
        return _take_apart(builder, name, values[0], 32 if is_single else 64)
    result = kind(ir.Undefined)
    for lane in map(I32, range(kind.count)):
        scalars = [builder.extract_element(each, lane) for each in values]
        result = builder.insert_element(result, call_pure(builder, name + "f" * is_single, *scalars), lane)
    return result


class _Stream(NamedTuple):
    """Vector i is at ``address + i * step``, counted in vectors; `step` is 0 for a repeated value."""

    address: Any
    step: Any


class _Loops:
    def __init__(self, context: Any, builder: Any, compute: np.dtype, streams: bool = False) -> None:
        self.streamed = Vector(from_dtype(compute)) if streams else None
        self.context, self.builder, self.lanes = context, builder, VECTOR_BYTES // compute.itemsize
        self.kind = ir.VectorType(context.get_value_type(from_dtype(compute)), self.lanes)

    def arrays(self, kind: Any, value: Any) -> list[Any]:
        members = zip(kind, cgutils.unpack_tuple(self.builder, value, len(kind)), strict=True)
        return [self.context.make_array(each)(self.context, self.builder, array) for each, array in members]

    def stream(self, array: Any, offset: Any, repeats: Any = None) -> _Stream:
        """A repeated value is read from a vector of its copies, so that the loop needs no branch for it."""
        builder, first = self.builder, self.builder.gep(array.data, [offset])
        kind = with_elements(self.kind, array.data.type.pointee)
        address = builder.bitcast(first, kind.as_pointer())
        if repeats is None:
            return _Stream(address, I64(1))
        copies = cgutils.alloca_once(builder, kind)
        builder.store(splat(builder, builder.load(first), self.lanes), copies)
        return _Stream(builder.select(repeats, copies, address), builder.zext(builder.not_(repeats), I64))

    def _access(self, streams: Sequence[_Stream], index: Any, mask: Any, stored: Sequence[Any] = ()) -> list[Any]:
        builder, loaded = self.builder, []
        for stream, value in zip(streams, stored or [None] * len(streams), strict=True):
            address = builder.gep(stream.address, [builder.mul(index, stream.step)])
            kind = address.type.pointee
            if value is None and mask is None:
                loaded.append(builder.load(address, align=1))
            elif value is None:
                name = f"llvm.masked.load.{_suffix(kind)}.p0"
                loaded.append(call(builder, name, kind, address, I32(1), mask, constant(kind, 1)))
            elif mask is None and self.streamed:
                emit_stream(builder, self.streamed, address, value)
            elif mask is None:
                builder.store(value, address, align=1)
            else:
                call(builder, f"llvm.masked.store.{_suffix(kind)}.p0", ir.VoidType(), value, address, I32(1), mask)
        return loaded

    def _for_memory(self, value: Any, stream: _Stream) -> Any:
        kind = stream.address.type.pointee
        if kind == value.type:
            return value
        is_integer = isinstance(value.type.element, ir.IntType)
        compare = self.builder.icmp_signed if is_integer else self.builder.fcmp_unordered
        return self.builder.zext(compare("!=", value, constant(value.type, 0)), kind)

    def loop(
        self, start: Any, stop: Any, sources: Sequence[_Stream], targets: Sequence[_Stream], body: Callable[..., Any]
    ) -> None:
        """``body(loaded vectors, mask or None)`` gives the vectors to store. `start` is a whole number of vectors."""
        builder, lanes = self.builder, I64(self.lanes)

        def step(index: Any, mask: Any) -> None:
            values = [convert(builder, each, self.kind) for each in self._access(sources, index, mask)]
            results = body(values, mask)
            self._access(targets, index, mask, list(map(self._for_memory, results, targets)))

        whole, rest = builder.udiv(stop, lanes), builder.trunc(builder.urem(stop, lanes), I32)
        with cgutils.for_range(builder, whole, start=builder.udiv(start, lanes)) as vectors:
            step(vectors.index, None)
        with builder.if_then(builder.icmp_unsigned("!=", rest, I32(0))):
            numbers = ir.Constant(with_elements(self.kind, I32), list(range(self.lanes)))
            step(whole, builder.icmp_signed("<", numbers, splat(builder, rest, self.lanes)))

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        return Emitter(self.builder, self.kind, _function).run(program, inputs)


def elementwise_formula(program: Program, compute: np.dtype, streams: bool) -> Any:
    """With `streams`, the outputs have the compute dtype, and are stored past the caches."""

    @intrinsic
    def apply_formula(typing_context, outputs, inputs, layout, first, length):
        def generate(context, builder, signature, args):
            loops = _Loops(context, builder, compute, streams)
            table = context.make_array(layout)(context, builder, args[2])
            axes, arrays = builder.extract_value(table.shape, 1), loops.arrays(inputs, args[1])
            last = builder.sub(axes, I64(1))

            def entry(row: int, axis: Any) -> Any:
                return builder.load(builder.gep(table.data, [builder.add(builder.mul(axes, I64(row)), axis)]))

            rest, *offsets = (cgutils.alloca_once_value(builder, each) for each in (args[3], *[I64(0)] * len(arrays)))
            with cgutils.for_range(builder, axes) as inward:
                axis, index = builder.sub(last, inward.index), builder.load(rest)
                position = builder.urem(index, entry(0, axis))
                builder.store(builder.udiv(index, entry(0, axis)), rest)
                for row, offset in enumerate(offsets, 1):
                    builder.store(builder.add(builder.load(offset), builder.mul(position, entry(row, axis))), offset)
            sources = [
                loops.stream(array, builder.load(offset), builder.icmp_signed("==", entry(row, last), I64(0)))
                for row, (array, offset) in enumerate(zip(arrays, offsets, strict=True), 1)
            ]
            targets = [loops.stream(array, args[3]) for array in loops.arrays(outputs, args[0])]
            loops.loop(I64(0), args[4], sources, targets, lambda values, mask: loops.run(program, values))

        return types.void(outputs, inputs, layout, types.int64, types.int64), generate

    return apply_formula


def _reduce_row(loops: _Loops, sweep: Sweep, streams: tuple[Any, Any], inputs: Callable[..., Any], columns: Any) -> Any:
    """The sum or the maximum of the sweep's term, in every lane."""
    builder, takes_max = loops.builder, sweep.reduction == "max"
    neutral = constant(loops.kind, -math.inf if takes_max else 0)
    total, acc, nans = (cgutils.alloca_once_value(builder, each) for each in (neutral, neutral, neutral))

    def merge(left: Any, right: Any) -> Any:
        return pick(builder, ">", left, right) if takes_max else builder.fadd(left, right)

    def body(values: Sequence[Any], mask: Any) -> list[Any]:
        *held, term = loops.run(sweep.program, inputs(values))
        term = term if mask is None else builder.select(mask, term, neutral)
        builder.store(merge(term, builder.load(acc)), acc)
        if takes_max:  # the processor's maximum drops a NaN
            builder.store(builder.select(builder.fcmp_unordered("uno", term, term), term, builder.load(nans)), nans)
        return held

    with cgutils.for_range_slice(builder, I64(0), columns, I64(RUN)) as (start, _):
        builder.store(neutral, acc)
        loops.loop(start, call(builder, "llvm.smin.i64", I64, builder.add(start, I64(RUN)), columns), *streams, body)
        builder.store(merge(builder.load(acc), builder.load(total)), total)
    result = fold_lanes(builder, builder.load(total), merge)
    if takes_max:
        found = builder.bitcast(builder.fcmp_unordered("uno", *[builder.load(nans)] * 2), ir.IntType(loops.lanes))
        result = builder.select(builder.icmp_unsigned("!=", found, found.type(0)), result.type(math.nan), result)
    return splat(builder, result, loops.lanes)


def rowwise_formula(plan: Schedule, compute: np.dtype) -> Any:
    @intrinsic
    def apply_formula(typing_context, outputs, inputs, held, row, columns):
        def generate(context, builder, signature, args):
            loops, scratch = _Loops(context, builder, compute), context.make_array(held)(context, builder, args[2])
            length, statistics = args[4], list[Any]()
            first = builder.mul(args[3], length)

            def operand(array: Any) -> _Stream:
                offset = builder.select(builder.icmp_signed(">", array.nitems, length), first, I64(0))
                return loops.stream(array, offset, builder.icmp_signed("==", array.nitems, I64(1)))

            streams = {
                "operand": list(map(operand, loops.arrays(inputs, args[1]))),
                "held": [loops.stream(scratch, builder.mul(length, I64(number))) for number in range(plan.held)],
            }
            for sweep in plan.sweeps:

                def with_statistics(values: Sequence[Any], sweep: Sweep = sweep) -> list[Any]:
                    loaded = iter(values)
                    return [statistics[at] if source == "statistic" else next(loaded) for source, at in sweep.sources]

                sources = [streams[source][at] for source, at in sweep.sources if source != "statistic"]
                if sweep.reduction:
                    targets = [streams["held"][number] for number in sweep.holds]
                    statistics.append(_reduce_row(loops, sweep, (sources, targets), with_statistics, length))
            targets = [loops.stream(array, first) for array in loops.arrays(outputs, args[0])]
            last = plan.sweeps[-1].program
            loops.loop(I64(0), length, sources, targets, lambda values, mask: loops.run(last, with_statistics(values)))

        return types.void(outputs, inputs, held, types.int64, types.int64), generate

    return apply_formula
