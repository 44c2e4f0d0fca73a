"""Runs a scalar function on symbols, along every path through its `if`s, and joins the results with selects."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import numbers
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.formula import symbols
from toolkit.formula.graph import LEAVES, REDUCTIONS
from toolkit.formula.symbols import Path, Symbol, Trace, trace_of, where

MAX_PATHS = 256


def run(trace: Trace, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """What the function returns, with symbols where that depends on its arguments."""
    translate = _Translator(trace).translate
    return translate(function)(*args, **{name: translate(value) for name, value in options.items()})


def _every_path(trace: Trace, function: Callable[[], Any]) -> Any:
    counter, earlier = itertools.count(), range(len(trace.code))

    def follow(planned: list[bool]) -> Any:
        if next(counter) == MAX_PATHS:
            raise ValueError(
                f"got over {MAX_PATHS} ways through a formula's conditions; use np.where, or move some into functions"
            )
        trace.paths.append(path := Path(planned))
        try:
            result = function()
        finally:
            trace.paths.pop()
        conditions, answers = list(path.answers), list(path.answers.values())
        for depth in reversed(range(len(planned), len(answers))):
            otherwise = follow([*answers[:depth], False])
            result = _join(
                Symbol(trace, conditions[depth]), path.computed_before[depth].union(earlier), result, otherwise
            )
        return result

    return follow([])


def _join(condition: Symbol, known: frozenset[int], chosen: Any, otherwise: Any) -> Any:
    """``chosen if condition else otherwise``. What both arms do alike is done once, on selected operands.

    The `known` nodes were computed before the condition, so they cost nothing more.
    """
    trace = condition.trace
    if chosen is otherwise:
        return chosen
    if isinstance(chosen, tuple | list) and isinstance(otherwise, tuple | list) and len(chosen) == len(otherwise):
        return tuple(_join(condition, known, *pair) for pair in zip(chosen, otherwise, strict=True))
    if not all(isinstance(each, Symbol | numbers.Real | np.bool_) for each in (chosen, otherwise)):
        kinds = " and a ".join(type(each).__name__ for each in (chosen, otherwise))
        raise TypeError(f"got a {kinds} from two arms of an `if` in a formula, wanted numbers; is an `else` missing?")

    @functools.cache
    def join(left: int, right: int) -> int:
        if left == right:
            return left
        (name, *these), (other_name, *those) = trace.code[left], trace.code[right]
        if name == other_name and name not in (*LEAVES, *REDUCTIONS) and known.isdisjoint((left, right)):
            pairs = list(zip(these, those, strict=True))
            if all(trace.is_truth[this] == trace.is_truth[that] for this, that in pairs):
                return trace.add(name, *itertools.starmap(join, pairs))
        return trace.add("select", condition.node, left, right)

    return Symbol(trace, join(*trace.alike(chosen, otherwise)))


def _on_symbols(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: (symbolic if trace_of(*args) else plain)(*args, **options)


def _first_extreme(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Python's `max` and `min`, with no branch."""

    def pick(best: Any, *others: Any) -> Any:
        if not others:
            raise TypeError("got max() or min() of one value in a formula; a row's are x.max() and x.min()")
        return functools.reduce(lambda best, each: where(beats(each, best), each, best), others, best)

    return pick


_BUILTINS = {
    max: _first_extreme(lambda each, best: each > best),
    min: _first_extreme(lambda each, best: each < best),
}
_CASTS: dict[type, Callable[[Symbol], Any]] = {
    **dict.fromkeys((float, np.float32, np.float64), lambda x: x * 1.0),  # the op's dtype stands in for all three
    int: lambda x: x * 1 if x.trace.is_truth[x.node] else symbols.call("trunc", x),
}


class _Cast(type):
    """Stands for `float` or `int`, also in `isinstance`."""

    plain: type

    def __call__(cls, *args: Any) -> Any:
        return _on_symbols(cls.plain, _CASTS[cls.plain])(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.plain) or (cls.plain is float and isinstance(value, Symbol))


class _Module:
    def __init__(self, module: types.ModuleType, translate: Callable[[Any], Any]) -> None:
        self._module, self._translate = module, translate

    def __getattr__(self, name: str) -> Any:
        return self._translate(getattr(self._module, name))


class _Scope(dict[str, Any]):
    """A function's globals, translated as they are looked up."""

    def __init__(self, scope: dict[str, Any], translate: Callable[[Any], Any]) -> None:
        def import_module(*args: Any) -> Any:
            return translate(builtins.__import__(*args))

        known: dict[str, Any] = {name: scope[name] for name in ("__name__", "__package__") if name in scope}
        super().__init__(known, __builtins__={**vars(builtins), "__import__": import_module})
        self.scope, self.translate = scope, translate

    def __missing__(self, name: str) -> Any:
        return self.translate(self.scope[name] if name in self.scope else vars(builtins)[name])


class _Translator:
    """`math.exp` insists on a float, so a function runs as a copy in which such names mean their symbolic twins."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def translate(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return _Module(value, self.translate)
        if isinstance(value, types.BuiltinFunctionType):
            if value.__self__ is math:
                return _on_symbols(value, lambda *args: symbols.function(value.__name__)(*args))
            return _on_symbols(value, _BUILTINS[value]) if value in _BUILTINS else value
        if isinstance(value, type):
            return _Cast(value.__name__, (), {"plain": value}) if value in _CASTS else value
        if isinstance(value, functools.partial):
            return functools.partial(self.translate(value.func), *value.args, **value.keywords)
        if isinstance(value, types.MethodType):
            return functools.partial(self.translate(value.__func__), value.__self__)
        if not callable(value):
            return value
        function = getattr(value, "py_func", value)  # of one that Numba compiles
        if not isinstance(function, types.FunctionType) or function.__globals__ is vars(symbols):
            return value

        def every_path(*args: Any, **options: Any) -> Any:
            return _every_path(self.trace, functools.partial(self._copy(function), *args, **options))

        return every_path

    def _copy(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType(self.translate(cell.cell_contents)) for cell in function.__closure__ or ())
        defaults = tuple(map(self.translate, function.__defaults__ or ()))
        scope = _Scope(function.__globals__, self.translate)
        copy = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy
