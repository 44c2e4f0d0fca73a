"""A formula as a function for a CUDA kernel: it loads a vector of each input, computes each lane, and stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from toolkit.formula.emit import Emitter, call_pure
from toolkit.formula.graph import Program
from toolkit.formula.sweeps import Schedule, Sweep
from toolkit.kernel import Vector, load, load_vector, store, strided_offset

_I32 = ir.IntType(32)
Typed = tuple[Any, Any]
"""A Numba type and an LLVM value."""


def _libdevice(builder: Any, name: str, *values: Any) -> Any:
    name = "exp" if name == "exp_flushed" else name
    return call_pure(builder, f"__nv_{name}{'f' if values[0].type == ir.FloatType() else ''}", *values)


class _Lanes:
    """Works on lists of `width` scalars of the compute type."""

    def __init__(self, context: Any, builder: Any, compute: np.dtype, width: int) -> None:
        self.context, self.builder, self.width = context, builder, width
        self.compute = getattr(types, compute.name)
        self.vector = Vector(self.compute, width)

    def call(self, function: Any, *arguments: Typed) -> Typed:
        """As a kernel would call a function of `tk.kernel`."""
        context, typing = self.context, self.context.typing_context
        kind = typing.resolve_value_type(function)
        signature = typing.resolve_function_type(kind, tuple(each for each, _ in arguments), {})
        pairs = zip(arguments, signature.args, strict=True)
        values = [context.cast(self.builder, value, given, wanted) for (given, value), wanted in pairs]
        return signature.return_type, context.get_function(kind, signature)(self.builder, values)

    def members(self, kind: Any, value: Any) -> list[Typed]:
        return list(zip(kind, cgutils.unpack_tuple(self.builder, value, len(kind)), strict=True))

    def repeat(self, kind: Any, value: Any) -> list[Any]:
        return [self.context.cast(self.builder, value, kind, self.compute)] * self.width

    def load(self, array: Typed, index: Any) -> list[Any]:
        width = types.literal(self.width), self.context.get_constant(types.intp, self.width)
        kind, vector = self.call(load_vector, array, (types.uint32, index), width)
        lanes = (self.builder.extract_element(vector, _I32(lane)) for lane in range(self.width))
        return [self.context.cast(self.builder, each, kind.dtype, self.compute) for each in lanes]

    def load_broadcast(self, array: Typed, layout: Typed, repeats: Typed, index: Any) -> list[Any]:
        builder, offset = self.builder, self.call(strided_offset, (types.uint32, index), layout)
        with builder.if_else(repeats[1]) as (one, many):
            with one:
                first = self.repeat(*self.call(load, array, offset)), builder.block
            with many:
                second = self.load(array, self.context.cast(builder, offset[1], offset[0], types.uint32)), builder.block
        merged = [builder.phi(each.type) for each in first[0]]
        for values, block in (first, second):
            for phi, value in zip(merged, values, strict=True):
                phi.add_incoming(value, block)
        return merged

    def pack(self, lanes: Sequence[Any]) -> Any:
        vector = self.context.get_value_type(self.vector)(ir.Undefined)
        for lane, value in enumerate(lanes):
            vector = self.builder.insert_element(vector, value, _I32(lane))
        return vector

    def store(self, array: Typed, index: Any, lanes: Sequence[Any]) -> None:
        self.call(store, array, (types.uint32, index), (self.vector, self.pack(lanes)))

    def run(self, program: Program, inputs: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        emitter = Emitter(self.builder, self.context.get_value_type(self.compute), _libdevice)
        results = [emitter.run(program, [each[lane] for each in inputs]) for lane in range(self.width)]
        return list(zip(*results, strict=True))


def elementwise_formula(program: Program, compute: np.dtype, width: int) -> Any:
    """`inputs` are those of the elementwise kernel; or a Vector that the thread holds, and a tuple of the others."""

    @intrinsic
    def apply_formula(typing_context, outputs, inputs, index):
        def generate(context, builder, signature, args):
            lanes, first = _Lanes(context, builder, compute, width), builder.mul(args[2], _I32(width))

            def read(kind: Any, value: Any) -> list[Any]:
                if isinstance(kind, types.BaseTuple):
                    array, layout, repeats = lanes.members(kind, value)
                    return lanes.load_broadcast(array, layout, repeats, args[2])
                if isinstance(kind, Vector):
                    return [builder.extract_element(value, _I32(lane)) for lane in range(width)]
                return lanes.load((kind, value), first) if isinstance(kind, types.Array) else lanes.repeat(kind, value)

            given = lanes.members(inputs, args[1])
            if isinstance(given[0][0], Vector):
                given = [given[0], *lanes.members(*given[1])]
            results = lanes.run(program, [read(*each) for each in given])
            for array, result in zip(lanes.members(outputs, args[0]), results, strict=True):
                lanes.store(array, first, result)

        return types.void(outputs, inputs, types.uint32), generate

    return apply_formula


def rowwise_formula(plan: Schedule, compute: np.dtype, width: int) -> Any:
    """It switches on the sweep, a constant once the kernel's loop is unrolled, and gives the term to reduce."""

    def emit_sweep(lanes: _Lanes, sweep: Sweep, arguments: Sequence[Typed]) -> Any:
        builder, (outputs, inputs, held, statistics) = lanes.builder, arguments[:4]
        row, columns, column, place = (value for _, value in arguments[4:])
        held_shape = lanes.context.make_array(held[0])(lanes.context, builder, held[1]).shape
        held_length = builder.trunc(builder.extract_value(held_shape, 1), _I32)

        def in_held(number: int) -> Any:
            return builder.add(builder.mul(held_length, _I32(number)), place)

        def read(source: str, number: int) -> list[Any]:
            if source == "held":
                return lanes.load(held, in_held(number))
            if source == "statistic":
                return lanes.repeat(*lanes.call(load, statistics, (types.uint32, _I32(number))))
            kind, value = lanes.members(*inputs)[number]
            if not isinstance(kind, types.BaseTuple):
                return lanes.repeat(kind, value)
            array, (_, row_stride) = lanes.members(kind, value)
            return lanes.load(array, builder.add(builder.mul(row, row_stride), column))

        results = lanes.run(sweep.program, [read(*each) for each in sweep.sources])
        for number, result in zip(sweep.holds, results, strict=False):
            lanes.store(held, in_held(number), result)
        if sweep.reduction is None:
            for array, result in zip(lanes.members(*outputs), results, strict=True):
                lanes.store(array, builder.add(builder.mul(row, columns), column), result)
        return lanes.pack(results[-1])

    @intrinsic
    def apply_sweep(typing_context, sweep, outputs, inputs, held, statistics, row, columns, column, place):
        def generate(context, builder, signature, args):
            lanes, end = _Lanes(context, builder, compute, width), builder.append_basic_block("swept")
            blocks = [builder.append_basic_block("sweep") for _ in plan.sweeps]
            switch, terms = builder.switch(args[0], blocks[-1]), []
            for index, (each, block) in enumerate(zip(plan.sweeps, blocks, strict=True)):
                switch.add_case(_I32(index), block)
                builder.position_at_end(block)
                terms.append((emit_sweep(lanes, each, list(zip(signature.args, args, strict=True))[1:]), builder.block))
                builder.branch(end)
            builder.position_at_end(end)
            term = builder.phi(terms[0][0].type)
            for incoming in terms:
                term.add_incoming(*incoming)
            return term

        result = Vector(getattr(types, compute.name), width)
        return result(types.uint32, outputs, inputs, held, statistics, *[types.uint32] * 4), generate

    return apply_sweep
