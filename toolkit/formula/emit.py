"""Writes a program as LLVM instructions: on scalars for CUDA, and on whole vectors for a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from toolkit.formula.graph import COMPARISONS, Program

_RELATIONS = dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True))
_ON_FLOATS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_ON_INTEGERS = {"add": "add", "subtract": "sub", "multiply": "mul", "negate": "neg", "reverse": "not_"}
_ON_BITS = {"and": "and_", "or": "or_", "xor": "xor", "invert": "not_"}


def element_type(kind: Any) -> Any:
    return getattr(kind, "element", kind)


def with_elements(kind: Any, element: Any) -> Any:
    """The type that has the shape of `kind`, and these elements."""
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def constant(kind: Any, value: float) -> ir.Constant:
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def convert(builder: Any, value: Any, kind: Any) -> Any:
    """A truth value, a byte that holds one, or a number, as a number of the type `kind`."""
    if value.type == kind:
        return value
    if element_type(value.type) != ir.IntType(1):
        assert element_type(value.type) == ir.IntType(8)
        value = builder.icmp_unsigned("!=", value, constant(value.type, 0))
    return builder.select(value, constant(kind, 1), constant(kind, 0))


def call_pure(builder: Any, name: str, *values: Any) -> Any:
    """Call a function of the C library, of libdevice or of LLVM, whose result has its operands' type."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(values[0].type, [each.type for each in values]), name)
    return builder.call(function, values, attrs=("nounwind", "readnone"))


class Emitter:
    """Computes in `kind`. ``call(builder, name, *values)`` emits a function of the C library, by its name for doubles.

    It emits no instruction twice, so what the lanes of a CUDA thread's vector have in common is computed once.
    """

    def __init__(self, builder: Any, kind: Any, call: Callable[..., Any]) -> None:
        self.builder, self.kind, self.call = builder, kind, call
        self.is_float = not isinstance(element_type(kind), ir.IntType)
        self._emitted: dict[Any, Any] = {}

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, as numbers."""
        values: list[Any] = []
        for name, *rest in program.code:
            if name == "input":
                values.append(inputs[rest[0]])
                continue
            sources = rest if name in ("constant", "truth") else [values[each] for each in rest]
            key = (name, *(each if isinstance(each, str) else id(each) for each in sources))
            if key not in self._emitted:
                self._emitted[key] = self._emit(name, *sources), sources  # which keeps their ids taken
            values.append(self._emitted[key][0])
        return [convert(self.builder, values[each], self.kind) for each in program.outputs]

    def _emit(self, name: str, *values: Any) -> Any:
        builder = self.builder
        if name == "constant":
            return constant(self.kind, (float if self.is_float else int)(values[0]))
        if name == "truth":
            return constant(with_elements(self.kind, ir.IntType(1)), int(values[0]))
        if name == "number":
            return convert(builder, values[0], self.kind)
        if name == "select":
            return builder.select(*values)
        if name in _ON_BITS:
            return getattr(builder, _ON_BITS[name])(*values)
        return (self._on_floats if self.is_float else self._on_integers)(name, *values)

    def _on_floats(self, name: str, *values: Any) -> Any:
        builder = self.builder
        if name in _ON_FLOATS:
            return getattr(builder, _ON_FLOATS[name])(*values)
        if name in _RELATIONS:  # a NaN is unequal to everything, and neither less nor greater
            return (builder.fcmp_unordered if name == "not_equal" else builder.fcmp_ordered)(_RELATIONS[name], *values)
        if name in ("negate", "reverse"):
            return builder.fsub(constant(self.kind, -0.0), values[0])
        if name in ("floor_divide", "remainder"):
            rest = self.call(builder, "fmod", *values)
            whole = self.call(builder, "rint", builder.fdiv(builder.fsub(values[0], rest), values[1]))
            whole = builder.select(self._emit("equal", values[1], constant(self.kind, 0)), builder.fdiv(*values), whole)
            return self._rounded_down(name, whole, rest, values[1])
        return self.call(builder, "fabs" if name == "abs" else name, *values)

    def _on_integers(self, name: str, *values: Any) -> Any:
        builder, zero = self.builder, constant(self.kind, 0)
        if name in _ON_INTEGERS:
            return getattr(builder, _ON_INTEGERS[name])(*values)
        if name in _RELATIONS:
            return builder.icmp_signed(_RELATIONS[name], *values)
        if name == "abs":
            return builder.select(self._emit("less", values[0], zero), builder.neg(values[0]), values[0])
        # A processor traps on a division by 0, and on that of the least integer by -1. For those, NumPy's results.
        top, divisor = values
        is_trivial = builder.icmp_unsigned("<=", builder.add(divisor, constant(self.kind, 1)), constant(self.kind, 2))
        safe = builder.select(is_trivial, constant(self.kind, 1), divisor)
        whole = builder.select(is_trivial, builder.mul(top, divisor), builder.sdiv(top, safe))
        return self._rounded_down(name, whole, builder.srem(top, safe), divisor)

    def _rounded_down(self, name: str, whole: Any, rest: Any, divisor: Any) -> Any:
        """Python's `//` or `%`, from a division that rounds toward zero."""
        builder, zero = self.builder, constant(self.kind, 0)
        signs_differ = builder.xor(self._emit("less", rest, zero), self._emit("less", divisor, zero))
        is_off = builder.and_(self._emit("not_equal", rest, zero), signs_differ)
        if name == "remainder":
            return builder.select(is_off, self._emit("add", rest, divisor), rest)
        return builder.select(is_off, self._emit("subtract", whole, constant(self.kind, 1)), whole)
