"""`Vector`, a few values in one thread's registers, and elementwise arithmetic on vectors and scalars alike.

A scalar operand takes the vector's type, which keeps float64 out of float32 kernels::

    values = load_vector(x, first, width)
    store(y, first, math.exp(-values) * 0.5)
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import libdevice, types
from numba.cuda.extending import models, register_model

from toolkit.kernel import ptx
from toolkit.kernel.extending import I32, Code, Definition, KernelType, builtin, constant, extend, known, resolve

HALVES = (types.float16, types.uint16)  # bfloat16 arrives as uint16
Operation = Callable[..., Any]
"""Of (code, dtype, *elements): writes the IR for one element."""


class Vector(KernelType):
    """The Numba type of `width` values in registers."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(self.describe())

    def describe(self) -> str:
        return f"Vector({self.dtype} x {self.width})"

    def of(self, dtype: Any) -> Vector:
        return Vector(dtype, self.width)

    def elements(self, code: Code, value: Any) -> list[Any]:
        return unpack(code.builder, value)

    def build(self, code: Code, elements: list[Any], model: Any = None) -> Any:
        """A value of this type. `model` is one that it was computed from."""
        return pack(code.builder, elements)

    def get_width(self) -> Definition:
        return known(self.width)

    def get_dtype(self) -> Definition:
        return known(types.NumberClass(self.dtype))


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.width))


def unpack(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_element(vector, I32(index)) for index in range(vector.type.count)]


def pack(builder: Any, elements: Sequence[Any]) -> Any:
    vector = ir.VectorType(elements[0].type, len(elements))(ir.Undefined)
    for index, element in enumerate(elements):
        vector = builder.insert_element(vector, element, I32(index))
    return vector


def compute_type(source: Any) -> Any:
    """What the elements of an array, a tile, a vector or a scalar are calculated in: float32 for 16-bit floats."""
    element = types.unliteral(getattr(source, "dtype", source))
    if not isinstance(element, types.Float | types.Integer | types.Boolean):
        raise TypeError(f"got {source}, wanted floats, integers or booleans")
    return types.float32 if element in HALVES else element


def check_value(name: str, kind: Any) -> None:
    if not isinstance(kind, Vector | types.Float | types.Integer | types.Boolean):
        raise TypeError(f"{name}: got {kind}, wanted a number or a vector")


def elements_of(code: Code, value: Any, kind: Any, dtype: Any, width: int) -> list[Any]:
    """The elements of a vector, or copies of a scalar, as `dtype`."""
    if isinstance(kind, Vector):
        return [code.cast(element, kind.dtype, dtype) for element in kind.elements(code, value)]
    return [code.cast(value, kind, dtype)] * width


def _common_type(*kinds: Any) -> Any:
    """The widest vector's type, or else the first scalar's. Floats come before integers, and those before booleans."""
    for kind in kinds:
        check_value("operand", kind)
    for family in (types.Float, types.Integer):
        members = [kind for kind in kinds if isinstance(compute_type(kind), family)]
        if dtypes := [kind.dtype for kind in members if isinstance(kind, Vector)]:
            return max(dtypes, key=lambda dtype: dtype.bitwidth)
        if members:
            return compute_type(members[0])
    return types.boolean


def _elementwise(operation: Operation, kinds: Sequence[Any], dtypes: Sequence[Any], result: Any) -> Definition:
    """Each operand is cast to its dtype, and `operation` gives elements of type `result`."""
    for kind in kinds:
        check_value("operand", kind)
    places = [place for place, kind in enumerate(kinds) if isinstance(kind, Vector)]
    if len({kinds[place].of(result) for place in places}) > 1:
        raise TypeError(f"got {' and '.join(str(kinds[place]) for place in places)}, wanted vectors of one width")
    vector = kinds[places[0]].of(result) if places else None

    def emit(code, *values):
        width = vector.width if vector else 1
        operands = [elements_of(code, *each, width) for each in zip(values, kinds, dtypes, strict=True)]
        elements = [operation(code, dtypes[-1], *each) for each in zip(*operands, strict=True)]
        return vector.build(code, elements, values[places[0]]) if vector else elements[0]

    return vector or result, emit


def _compare(code: Code, dtype: Any, left: Any, right: Any, *, how: str) -> Any:
    if isinstance(dtype, types.Float):
        return (code.builder.fcmp_unordered if how == "!=" else code.builder.fcmp_ordered)(how, left, right)
    is_signed = getattr(dtype, "signed", False)
    return (code.builder.icmp_signed if is_signed else code.builder.icmp_unsigned)(how, left, right)


def _extreme(code: Code, dtype: Any, left: Any, right: Any, *, how: str) -> Any:
    left_wins = _compare(code, dtype, left, right, how=how)
    if isinstance(dtype, types.Float):
        left_wins = code.builder.or_(left_wins, code.builder.fcmp_unordered("uno", left, left))
    return code.builder.select(left_wins, left, right)


def _instruction(code: Code, dtype: Any, left: Any, right: Any, *, name: str) -> Any:
    return getattr(code.builder, f"f{name}" if isinstance(dtype, types.Float) else name)(left, right)


larger, add = functools.partial(_extreme, how=">"), functools.partial(_instruction, name="add")


def _arithmetic(name: str, left: Any, right: Any) -> Definition:
    dtype, is_bitwise = _common_type(left, right), name in ("and_", "or_")
    if isinstance(dtype, types.Float) if is_bitwise else name == "div" and not isinstance(dtype, types.Float):
        raise TypeError(f"got {left} and {right}, wanted {'integers or booleans' if is_bitwise else 'floats'}")
    dtype = types.int32 if dtype == types.boolean and not is_bitwise else dtype
    return _elementwise(functools.partial(_instruction, name=name), (left, right), (dtype, dtype), dtype)


def _comparison(how: str, left: Any, right: Any) -> Definition:
    dtype = _common_type(left, right)
    return _elementwise(functools.partial(_compare, how=how), (left, right), (dtype, dtype), types.boolean)


def _mapped(function: Any, *kinds: Any, dtypes: Sequence[Any] = ()) -> Definition:
    dtypes = dtypes or [types.unliteral(getattr(kind, "dtype", kind)) for kind in kinds]
    callee, signature = resolve(function, *dtypes)
    return _elementwise(lambda code, _, *each: code.call(callee, each, dtypes), kinds, dtypes, signature.return_type)


def _power(base: Vector, exponent: Any) -> Definition:
    is_whole = isinstance(exponent, types.Integer)
    return _mapped(operator.pow, base, exponent, dtypes=(base.dtype, types.int32 if is_whole else base.dtype))


def _element(vector: Vector, index: Any) -> Definition:
    """Unless the compiler can unroll the index to a constant, the vector goes to local memory."""
    if type(vector) is not Vector:
        raise TypeError(f"got {vector}, whose elements lie in many threads; wanted a Vector")
    if not 0 <= getattr(index, "literal_value", 0) < vector.width:
        raise TypeError(f"index: got {index.literal_value}, wanted 0 to {vector.width - 1}")
    return vector.dtype, lambda code, value, at: code.builder.extract_element(value, code.cast(at, index, types.int32))


def _define_operators() -> None:
    either = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)
    for name in ("add", "sub", "mul", "truediv", "and_", "or_"):
        for spelling in (name, f"i{name.rstrip('_')}"):
            extend(getattr(operator, spelling), functools.partial(_arithmetic, name.removeprefix("true")), *either)
    for name, how in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
        extend(getattr(operator, name), functools.partial(_comparison, how), *either)
    names = "exp", "expm1", "log", "log1p", "log2", "sqrt", "sin", "cos", "tanh", "erf", "isnan", "isinf", "isfinite"
    for function in (operator.neg, operator.invert, abs, *(getattr(math, name) for name in names)):
        extend(function, functools.partial(_mapped, function), (Vector,))
    extend(operator.pow, _power, (Vector, types.Number))
    extend(operator.getitem, _element, (Vector, types.Integer))


_define_operators()


@builtin
def cast_like(model, value):
    """A scalar or a vector in the compute type of `model`: an array, a tile, a fragment, a vector or a scalar."""
    dtype = compute_type(model)
    result, emit = _elementwise(lambda code, _, element: element, (value,), (dtype,), dtype)
    return result, lambda code, _, value: emit(code, value)


@builtin
def splat(value, width):
    """A vector of `width` copies of a scalar."""
    result = Vector(_scalar_type(value), constant("width", width))
    return result, lambda code, scalar, _: result.build(code, [scalar] * result.width)


@builtin
def make_vector(*values):
    """A vector of these scalars."""
    for value in values:
        _scalar_type(value)
    result = Vector(_common_type(*values), len(values))

    def emit(code, *scalars):
        return result.build(code, [code.cast(*each, result.dtype) for each in zip(scalars, values, strict=True)])

    return result, emit


def _scalar_type(value: Any) -> Any:
    if not isinstance(value, types.Float | types.Integer | types.Boolean):
        raise TypeError(f"value: got {value}, wanted a scalar")
    return types.unliteral(value)


@builtin
def maximum(left, right):
    """The larger of two scalars or vectors. A NaN wins."""
    dtype = _common_type(left, right)
    return _elementwise(larger, (left, right), (dtype, dtype), dtype)


@builtin
def minimum(left, right):
    """The smaller of two scalars or vectors. A NaN wins."""
    dtype = _common_type(left, right)
    return _elementwise(functools.partial(_extreme, how="<"), (left, right), (dtype, dtype), dtype)


@builtin
def where(condition, chosen, other):
    """`chosen if condition else other`, element by element, without a branch."""
    dtype, kinds = _common_type(chosen, other), (condition, chosen, other)
    return _elementwise(lambda code, _, *each: code.builder.select(*each), kinds, (types.boolean, dtype, dtype), dtype)


def _on_floats(operation: Operation, *kinds: Any) -> Definition:
    dtype = _common_type(*kinds)
    if not isinstance(dtype, types.Float):
        raise TypeError(f"got {' and '.join(map(str, kinds))}, wanted floats")
    return _elementwise(operation, kinds, [dtype] * len(kinds), dtype)


@builtin
def rsqrt(value):
    """1 / sqrt(value), as CUDA's `rsqrtf` and `rsqrt`."""

    def operation(code, dtype, element):
        return code.call(libdevice.rsqrtf if dtype == types.float32 else libdevice.rsqrt, [element], [dtype])

    return _on_floats(operation, value)


@builtin
def fast_exp(value):
    """e ** value. In float32 it is CUDA's `__expf`: a multiplication and one instruction, with subnormals flushed."""

    def operation(code, dtype, element):
        if dtype != types.float32:
            return code.call(math.exp, [element], [dtype])
        power = code.builder.fmul(element, element.type(math.log2(math.e)))
        return ptx.emit(code.builder, "ex2.approx.ftz.f32 $0, $1;", [element.type], [power])

    return _on_floats(operation, value)


@builtin
def mul_rn(left, right):
    """left * right, rounded on its own as by CUDA's `__fmul_rn`: never fused with a later addition."""

    def operation(code, dtype, *factors):
        return ptx.emit(code.builder, f"mul.rn.f{dtype.bitwidth} $0, $1, $2;", [factors[0].type], factors)

    return _on_floats(operation, left, right)


@builtin
def map_vector(function, *vectors):
    """Apply a function of scalars, such as a device function, to the elements of vectors. Scalars pass as they are."""
    if len(vectors) == 1 and isinstance(vectors[0], types.BaseTuple):
        result, emit = _mapped(function, *vectors[0])
        fields = range(len(vectors[0]))
        return result, lambda code, _, group: emit(code, *(code.builder.extract_value(group, at) for at in fields))
    result, emit = _mapped(function, *vectors)
    return result, lambda code, _, *values: emit(code, *values)


def _check_vector(vector: Any) -> None:
    if type(vector) is not Vector:
        raise TypeError(f"vector: got {vector}, wanted a Vector")


@builtin
def mask_vector(bits, vector):
    """Element i where bit i is set, and zero elsewhere, even in place of a NaN."""
    _check_vector(vector)

    def emit(code, mask, value):
        builder, mask = code.builder, code.cast(mask, bits, types.uint32)
        is_set = (builder.icmp_unsigned("!=", builder.and_(mask, I32(1 << bit)), I32(0)) for bit in range(vector.width))
        return pack(builder, [builder.select(next(is_set), each, each.type(0)) for each in unpack(builder, value)])

    return vector, emit


def reduce_tree(code: Code, operation: Operation, dtype: Any, elements: list[Any]) -> Any:
    while len(elements) > 1:
        elements = [*elements[2:], operation(code, dtype, *elements[:2])]
    return elements[0]


def _reduction(operation: Operation, vector: Any, dtype: Any) -> Definition:
    _check_vector(vector)
    return dtype, lambda code, value: reduce_tree(code, operation, dtype, elements_of(code, value, vector, dtype, 0))


@builtin
def vector_sum(vector):
    """The sum of a vector's elements, as a tree. Booleans are counted."""
    dtype = compute_type(vector)
    return _reduction(add, vector, types.int32 if dtype == types.boolean else dtype)


@builtin
def vector_max(vector):
    """The largest of a vector's elements. A NaN wins."""
    return _reduction(larger, vector, compute_type(vector))
