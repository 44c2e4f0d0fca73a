"""How this package adds functions and types to Numba.

Each is written as a function of the arguments' Numba types. It refuses wrong ones with a TypeError, and returns the
result's type and `emit(code, *values)`, which writes LLVM IR. That compiles many times faster than a device function
or an `@overload`, for each of which Numba runs its whole pipeline.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, cudaimpl, descriptor, types
from numba.cuda.extending import models, register_model
from numba.cuda.typing import templates

from toolkit.jit import numba_compat

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
Definition = tuple[Any, Callable[..., Any]]


def _operation(name: str, *before: str, **keywords: Any) -> Callable[..., Int]:
    def apply(self: Int, other: Int | int) -> Int:
        operands = self.value, other.value if isinstance(other, Int) else self.value.type(other)
        return Int(self.builder, getattr(self.builder, name)(*before, *operands, **keywords))

    return apply


class Int:
    """An LLVM integer with Python's operators, for index arithmetic. Only non-negative ones may be divided."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _operation("add", flags=["nsw"])
    __mul__ = __rmul__ = _operation("mul", flags=["nsw"])
    __sub__ = _operation("sub", flags=["nsw"])
    __floordiv__, __mod__ = _operation("udiv"), _operation("urem")
    below = _operation("icmp_unsigned", "<")
    __and__, __or__, __lshift__, __rshift__ = map(_operation, ("and_", "or_", "shl", "lshr"))
    __lt__, __le__, __gt__, __ge__, equals = (_operation("icmp_signed", how) for how in ("<", "<=", ">", ">=", "=="))

    @property
    def i32(self) -> Int:
        return Int(self.builder, self.builder.trunc(self.value, I32))

    @property
    def i64(self) -> Int:
        return Int(self.builder, self.builder.zext(self.value, I64))

    def min(self, other: int) -> Int:
        return Int(self.builder, self.builder.select((self < other).value, self.value, self.value.type(other)))


class Code:
    """The function that is being written."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def cast(self, value: Any, kind: Any, wanted: Any) -> Any:
        return self.context.cast(self.builder, value, kind, wanted)

    def int(self, value: Any, kind: Any = types.int64) -> Int:
        return Int(self.builder, self.cast(value, kind, types.int64))

    def index(self, value: Any, kind: Any) -> Int:
        """A non-negative integer below 2^32, which the compiler may then keep in one register."""
        return Int(self.builder, self.cast(value, kind, types.uint32)).i64

    def special(self, name: str) -> Int:
        """A special register, such as "tid.x", which is threadIdx.x."""
        read = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(I32, []), f"llvm.nvvm.read.ptx.sreg.{name}"
        )
        return Int(self.builder, self.builder.call(read, [])).i64

    def array(self, value: Any, kind: Any) -> Any:
        return self.context.make_array(kind)(self.context, self.builder, value)

    def shape(self, value: Any, kind: Any) -> list[Int]:
        return [self.int(size) for size in cgutils.unpack_tuple(self.builder, self.array(value, kind).shape)]

    def call(self, function: Any, values: Sequence[Any] = (), kinds: Sequence[Any] = ()) -> Any:
        """Call anything that a kernel can."""
        callee, signature = resolve(function, *kinds)
        self.context.refresh()
        operands = [self.cast(*each) for each in zip(values, kinds, signature.args, strict=True)]
        return self.context.get_function(callee, signature)(self.builder, operands)

    def when(self, condition: Any) -> Any:
        """`with code.when(condition):` is an `if`, on an `Int` or on True."""
        return contextlib.nullcontext() if condition is True else self.builder.if_then(condition.value)

    def loop(self, count: Any, body: Callable[..., None], *cursors: tuple[Int, Any]) -> None:
        """A loop that the compiler will not unroll. Each cursor is a start and a step: `body(index, *positions)`."""
        builder, cursors = self.builder, ((Int(self.builder, I32(0)), 1), *cursors)
        slots = [cgutils.alloca_once_value(builder, first.value) for first, _ in cursors]
        start = builder.append_basic_block("loop")
        builder.branch(start)
        builder.position_at_end(start)
        positions = [Int(builder, builder.load(slot)) for slot in slots]
        with self.when(positions[0] < count):
            body(*positions)
            for slot, position, (_, step) in zip(slots, positions, cursors, strict=True):
                builder.store((position + step).value, slot)
            builder.branch(start).set_metadata("llvm.loop", loop_hint(builder.module, "llvm.loop.unroll.disable"))


def loop_hint(module: Any, hint: str) -> Any:
    option = module.add_metadata([hint])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, option)
    return loop


def typeof(value: Any) -> Any:
    """The type of a constant. Integers keep their values."""
    if isinstance(value, tuple):
        return types.Tuple([typeof(item) for item in value])
    if type(value) in (int, bool):
        return types.literal(value)
    context = descriptor.cuda_target.typing_context
    context.refresh()
    return context.resolve_value_type(value)


def resolve(function: Any, *kinds: Any) -> tuple[Any, Any]:
    """A function's Numba type, and its signature for these arguments."""
    callee = function if isinstance(function, types.Type) else typeof(function)
    return callee, descriptor.cuda_target.typing_context.resolve_function_type(callee, kinds, {})


def constant(name: str, kind: Any) -> int:
    """The value of an argument that must be known when the kernel compiles."""
    if not isinstance(kind, types.IntegerLiteral):
        raise TypeError(
            f"{name}: got a run-time {kind}, wanted a constant integer: a literal, a global or a closure variable "
            "(arithmetic in a kernel gives no constant)"
        )
    return kind.literal_value


def check_integers(**kinds: Any) -> None:
    for name, kind in kinds.items():
        if not isinstance(kind, types.Integer):
            raise TypeError(f"{name}: got {kind}, wanted an integer")


def _define(name: str, function: Callable[..., Definition], kinds: Sequence[Any]) -> Definition:
    try:
        return function(*kinds)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def _bind(name: str, signature: inspect.Signature, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """The type of every parameter, in order. A `*rest` gives one for each of its arguments."""
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"{name}({', '.join(signature.parameters)}): {error}") from None
    bound.apply_defaults()
    return [kind if isinstance(kind, types.Type) else typeof(kind) for kind in bound.args]


def _emit(emit: Callable[..., Any], context: Any, builder: Any, values: Sequence[Any]) -> Any:
    result = emit(Code(context, builder), *values)
    return context.get_dummy_value() if result is None else result.value if isinstance(result, Int) else result


def builtin(function: Callable[..., Definition], *first: Any) -> Any:
    """A function for kernels. `first` are Python objects that the definition gets ahead of the types."""

    def define(typing_context, *args, **keywords):
        name, own = function.__name__, functools.partial(function, *first)
        signature = inspect.signature(own)
        kinds = _bind(name, signature, args, keywords)
        result, emit = _define(name, own, kinds)
        if not any(each.kind == each.VAR_POSITIONAL for each in signature.parameters.values()):
            return result(*kinds), lambda context, builder, _, values: _emit(emit, context, builder, values)

        def generate(context, builder, _, values):
            return _emit(emit, context, builder, [*values[:-1], *cgutils.unpack_tuple(builder, values[-1])])

        named = len(signature.parameters) - 1
        return result(*kinds[:named], types.StarArgTuple.from_types(kinds[named:])), generate

    context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = list(inspect.signature(function).parameters.values())[len(first) :]
    define.__name__, define.__doc__ = function.__name__, function.__doc__
    define.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    return numba_compat.literal_intrinsic(define)


def _lower(key: Any, name: str, function: Callable[..., Definition], pattern: Sequence[Any]) -> None:
    def generate(context, builder, signature, values):
        return _emit(_define(name, function, signature.args)[1], context, builder, values)

    cudaimpl.lower(key, *pattern)(generate)


def extend(target: Any, function: Callable[..., Definition], *patterns: Sequence[Any]) -> None:
    """Define an operator, or a function such as `math.exp`, for arguments of these classes of types."""

    def generic(self, args, keywords):
        if not keywords and any(len(each) == len(args) and all(map(isinstance, args, each)) for each in patterns):
            return _define(target.__name__, function, args)[0](*args)

    members = {"key": target, "generic": generic, "prefer_literal": True}
    templates.infer_global(target, types.Function(type(target.__name__, (templates.AbstractTemplate,), members)))
    for pattern in patterns:
        _lower(target, target.__name__, function, pattern)


class KernelType(types.Type):
    """A type with attributes in kernels: `x.name` is defined by `get_name`, and `x.name(...)` by `call_name`."""

    def attribute(self, name: str) -> Definition | None:
        getter = getattr(self, f"get_{name}", None)
        return getter and getter()

    def lower_constant(self, code: Code, value: Any) -> Any:
        return code.context.get_dummy_value()


def known(value: Any) -> Definition:
    """An attribute whose value is known when the kernel compiles."""
    kind = value if isinstance(value, types.NumberClass) else typeof(value)

    def emit(code, _):
        if not isinstance(kind, types.Callable):
            return code.context.get_constant_generic(code.builder, kind, value)

    return kind, emit


@functools.cache
def _method(owner: Any, name: str) -> Any:
    function = getattr(owner, f"call_{name}")
    signature = inspect.Signature(list(inspect.signature(function).parameters.values())[1:])

    def generic(self, args, keywords):
        kinds = _bind(name, signature, args, keywords)
        result = _define(name, function, [self.this, *kinds])[0]
        return templates.signature(result, *kinds, recvr=self.this).replace(pysig=signature)

    _lower((owner, name), name, function, (owner, types.VarArg(types.Any)))
    return type(name, (templates.AbstractTemplate,), {"key": (owner, name), "generic": generic, "prefer_literal": True})


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):
    key = KernelType

    def generic_resolve(self, kind: KernelType, name: str) -> Any:
        if hasattr(kind, f"call_{name}"):
            return types.BoundFunction(_method(type(kind), name), kind)  # type: ignore[arg-type]
        found = kind.attribute(name)
        return found and found[0]


@cudaimpl.lower_getattr_generic(KernelType)
def _lower_attribute(context, builder, kind, value, name):
    return _emit(kind.attribute(name)[1], context, builder, [value])


@cudaimpl.lower_constant(KernelType)
def _lower_constant(context, builder, kind, value):
    return kind.lower_constant(Code(context, builder), value)


class Static(KernelType):
    """The type of a frozen dataclass that a kernel closes over. Its public attributes are constants there."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(repr(value))

    def attribute(self, name: str) -> Definition | None:
        return known(getattr(self.value, name)) if name[0] != "_" and hasattr(self.value, name) else None


@register_model(Static)
class StaticModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Static) -> None:
        super().__init__(manager, kind, I8.as_pointer())


def keep_constants(module_name: str) -> None:
    """Numba forgets the value of `module.CONSTANT`, so that it could not be an array's length."""

    def generic_resolve(self, kind, name):
        value = vars(kind.pymod).get(name)
        return types.literal(value) if type(value) is int else None

    members = {"key": types.Module(sys.modules[module_name]), "generic_resolve": generic_resolve}
    templates.infer_getattr(type("Constants", (templates.AttributeTemplate,), members))
