"""`Symbol`: what a formula gets in place of a number. Its operators add to a graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from toolkit.formula.graph import Graph

COUNT = "<count>"
"""The input that holds a row's length."""
MAX_MULTIPLIED_POWER = 8


class Path:
    """One way through a function's `if`s: the `planned` answers, and after them yes."""

    def __init__(self, planned: list[bool]) -> None:
        self.planned = planned
        self.answers: dict[int, bool] = {}
        self.computed: set[int] = set()
        self.computed_before: list[frozenset[int]] = []  # each question


class Trace(Graph):
    """A graph that is being written."""

    MAX_CONDITIONS = 64

    def __init__(self, has_rows: bool = False) -> None:
        super().__init__()
        self.has_rows = has_rows
        self.paths: list[Path] = []  # of each function that is running

    def add(self, *instruction: Any, varies: bool = False) -> int:
        node = super().add(*instruction, varies=varies)
        for path in self.paths:
            path.computed.add(node)
        return node

    def input(self, name: Any, varies: bool = True) -> Symbol:
        return Symbol(self, self.add("input", name, varies=varies))

    def symbol(self, value: Any) -> Symbol:
        if isinstance(value, np.ndarray) and value.shape == ():
            value = value.item()
        if isinstance(value, Symbol) and value.trace is self:
            return value
        if isinstance(value, bool | np.bool_):
            return Symbol(self, self.add("truth", str(int(value))))
        if isinstance(value, numbers.Real):  # as text, because 0.0 == -0.0 == 0
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            return Symbol(self, self.add("constant", repr(number)))
        raise TypeError(f"got a {type(value).__name__} in a formula, wanted a number; pass tensors as arguments")

    def number(self, value: Any) -> int:
        node = self.symbol(value).node
        return self.add("number", node) if self.is_truth[node] else node

    def truth(self, value: Any) -> int:
        node = self.symbol(value).node
        return node if self.is_truth[node] else self.add("not_equal", node, self.number(0))

    def alike(self, *values: Any) -> list[int]:
        """As truth values if all are, else as numbers."""
        nodes = [self.symbol(value).node for value in values]
        return nodes if all(self.is_truth[node] for node in nodes) else list(map(self.number, values))

    def answer(self, condition: int) -> bool:
        path = self.paths[-1]
        if condition not in path.answers:
            if (depth := len(path.answers)) == self.MAX_CONDITIONS:
                raise ValueError(
                    f"got over {depth} conditions in a row in a formula, wanted loops of a fixed length; "
                    "for any other, write a kernel with tk.Op"
                )
            path.answers[condition] = path.planned[depth] if depth < len(path.planned) else True
            path.computed_before.append(frozenset(path.computed))
        return path.answers[condition]


def trace_of(*values: Any) -> Trace | None:
    return next((value.trace for value in values if isinstance(value, Symbol)), None)


def call(name: str, *values: Any) -> Symbol:
    """An operation on numbers, of which at least one is a symbol."""
    trace = trace_of(*values)
    assert trace is not None
    return Symbol(trace, trace.add(name, *map(trace.number, values)))


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if not isinstance(condition, Symbol):
        return chosen if condition else otherwise
    trace = condition.trace
    return Symbol(trace, trace.add("select", trace.truth(condition), *trace.alike(chosen, otherwise)))


def power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Symbol) or exponent not in range(-MAX_MULTIPLIED_POWER, MAX_MULTIPLIED_POWER + 1):
        return call("sqrt", base) if type(exponent) is float and exponent == 0.5 else call("pow", base, exponent)
    if exponent < 0:
        return power(1 / base, -exponent)
    if exponent < 2:
        return base * (exponent if isinstance(exponent, float) else 1) if exponent else 1
    half = power(base, int(exponent) // 2) if exponent > 3 else base
    return half * half * base if exponent % 2 else half * half


def exp_flushed(x: Any) -> Any:
    """`math.exp`, but a subnormal result may be zero, which is quicker on `cpu`."""
    return call("exp_flushed", x) if isinstance(x, Symbol) else math.exp(x)


def _operator(name: str, swapped: bool = False) -> Callable[[Symbol, Any], Symbol]:
    return lambda self, other: call(name, other, self) if swapped else call(name, self, other)


def _bitwise(name: str) -> Callable[..., Symbol]:
    return lambda self, *other: Symbol(self.trace, self.trace.add(name, *self.trace.alike(self, *other)))


class Symbol:
    """An element of a tensor. In a row-wise op or a reduction it also stands for its row: `sum`, `max`, `size`."""

    __slots__ = ("node", "trace")

    def __init__(self, trace: Trace, node: int) -> None:
        self.trace, self.node = trace, node

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _bitwise("and")
    __or__ = __ror__ = _bitwise("or")
    __xor__ = __rxor__ = _bitwise("xor")
    __invert__ = _bitwise("invert")
    __pow__ = power

    def __rpow__(self, base: Any) -> Symbol:
        return call("pow", base, self)

    def __neg__(self) -> Symbol:
        return call("negate", self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return call("abs", self)

    def __round__(self) -> Symbol:
        return call("rint", self)

    def __bool__(self) -> bool:
        return self.trace.answer(self.trace.truth(self))

    def _has_no_value(self) -> NoReturn:
        raise TypeError(
            "a formula's argument has no value here: it works with operators, conditions, and the functions of math "
            "and NumPy, and not as an index, a count or an argument of compiled code"
        )

    __float__ = __int__ = __index__ = _has_no_value

    def _reduce(self, name: str, axis: int | None, keepdims: bool) -> Symbol:
        trace = self._rows(name)
        if axis not in (None, -1):
            raise ValueError(f"axis: got {axis} in a formula, wanted none; the op's caller picks the axes")
        if any(trace.varies[condition] for path in trace.paths for condition in path.answers):
            raise ValueError(
                f"got a row's {name}() after an `if` on its elements, wanted it before; "
                "or use np.where, or move the `if` into a function of its own"
            )
        if not trace.varies[self.node]:
            return self * self.size if name == "sum" else self
        return call(name, self)

    def _rows(self, name: str) -> Trace:
        if not self.trace.has_rows:
            raise TypeError(f"got {name} in an elementwise formula; tk.rowwise and tk.reduction have it")
        return self.trace

    @property
    def size(self) -> Symbol:
        return self._rows("size").input(COUNT, varies=False)

    def sum(self, axis: int | None = None, keepdims: bool = True) -> Symbol:
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: int | None = None, keepdims: bool = True) -> Symbol:
        return self.sum(axis) / self.size

    def max(self, axis: int | None = None, keepdims: bool = True) -> Symbol:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = True) -> Symbol:
        return call("reverse", call("reverse", self).max(axis))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = [
            each.item() if isinstance(each, np.generic | np.ndarray) and not each.ndim else each for each in inputs
        ]
        if method != "__call__" or options:
            raise TypeError(f"got {ufunc.__name__} with options in a formula, wanted a plain call")
        return function(ufunc.__name__)(*plain)

    def __array_function__(self, called: Any, types: Any, args: Any, options: Any) -> Any:
        return function(called.__name__)(*args, **options)

    def __repr__(self) -> str:
        return f"<symbol {self.node}: {self.trace.code[self.node][0]}>"


def maximum(left: Any, right: Any) -> Any:
    """A NaN wins, as in NumPy."""
    return where((right > left) | (right != right), right, left)


def minimum(left: Any, right: Any) -> Any:
    return where((right < left) | (right != right), right, left)


def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _of_the_c_library(name: str) -> Callable[..., Symbol]:
    return lambda *values: call(name, *values)


_C_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log1p", "log2", "log10", "sqrt", "cbrt", "hypot", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "trunc", "rint", "copysign", "fmod"),
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _of_the_c_library(name) for name in _C_FUNCTIONS},
    **{f"arc{name[1:]}": _of_the_c_library(name) for name in _C_FUNCTIONS if name[0] == "a"},
    **{name: _of_the_c_library(name) for name in ("add", "subtract", "multiply", "divide", "floor_divide")},
    **{name: _of_the_c_library(name) for name in ("remainder", "less", "less_equal", "equal", "not_equal")},
    "greater": lambda left, right: left > right,
    "greater_equal": lambda left, right: left >= right,
    "bitwise_and": lambda left, right: left & right,
    "bitwise_or": lambda left, right: left | right,
    "logical_and": lambda left, right: (left != 0) & (right != 0),
    "logical_or": lambda left, right: (left != 0) | (right != 0),
    "logical_not": lambda x: x == 0,
    "negative": lambda x: -x,
    "absolute": abs,
    "fabs": abs,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "pow": power,
    "power": power,
    "log": lambda x, base=None: call("log", x) if base is None else np.log(x) / np.log(base),
    "gamma": _of_the_c_library("tgamma"),
    "expit": lambda x: 1 / (1 + call("exp", -x)),
    "ndtr": lambda x: 0.5 * call("erfc", x * -math.sqrt(0.5)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "where": where,
    "maximum": maximum,
    "minimum": minimum,
    "clip": _clip,
    **{name: getattr(Symbol, name) for name in ("sum", "mean", "max", "min")},
}
"""By the names that `math`, NumPy and `scipy.special` give them."""


def function(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise TypeError(f"got the function {name} in a formula, wanted one of {', '.join(sorted(FUNCTIONS))}")
    return FUNCTIONS[name]
