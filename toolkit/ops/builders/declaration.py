"""`Declaration`: a forward and a backward formula, their arguments, and their trace for each choice of options."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, HALVES, boolean, float32, int32
from toolkit.formula.graph import BITWISE, Graph
from toolkit.formula.symbols import Symbol, Trace
from toolkit.formula.tracing import run

Function = Callable[..., Any]
Parameter = inspect.Parameter
OUT, OUT_GRAD = "out", "out_grad"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Traced(NamedTuple):
    graph: Trace
    result: int
    gradients: dict[str, int]
    """Of the inputs that have one."""
    keeps_integers: bool


def common_dtype(dtypes: Sequence[np.dtype], needs_float: bool = False) -> np.dtype:
    """As in PyTorch, any float beats any integer."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if floats == set(HALVES) or (needs_float and not floats):
        return float32
    return max(floats or [int32, *dtypes], key=lambda dtype: dtype.itemsize)


def _parameters(role: str, function: Any) -> list[Parameter]:
    if not callable(function):
        raise TypeError(f"{role}: got {type(function).__name__}, wanted a function of numbers")
    if isinstance(function, np.ufunc):
        return [Parameter(name, Parameter.POSITIONAL_ONLY) for name in "xyz"[: function.nin]]
    return list(inspect.signature(getattr(function, "py_func", function)).parameters.values())


def declare(build: Callable[[Declaration], Any], kind: str, name: str, forward: Function, backward: Any) -> Any:
    """``build(declaration)``; or for ``forward(*xs)``, a function that builds one for each number of inputs."""
    if not isinstance(name, str):
        raise TypeError(f"name: got {type(name).__name__}, wanted a string, and then forward and backward")
    parameters = _parameters("forward", forward)
    inputs = [each.name for each in parameters if each.kind in _POSITIONAL and each.default is each.empty]
    star = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), None)
    if star is None:
        return build(Declaration(kind, name, forward, backward, inputs))

    @functools.cache
    def for_count(count: int) -> Any:
        names = [*inputs, *(f"{star}{index}" for index in range(count - len(inputs)))]
        return build(Declaration(kind, name, forward, backward, names))

    return lambda *values, **options: for_count(len(values))(*values, **options)


class Declaration:
    """`kind` is "elementwise", "rowwise" or "reduction"."""

    def __init__(self, kind: str, name: str, forward: Function, backward: Any, inputs: Sequence[str]) -> None:
        self.kind, self.name, self.forward, self.backward, self.inputs = kind, name, forward, backward, tuple(inputs)
        if not inputs or {OUT, OUT_GRAD} & set(inputs):
            raise ValueError(
                f"{name}: got the inputs {self.inputs}, wanted at least one, and none named out or out_grad"
            )
        named = [each for each in _parameters("forward", forward) if each.kind in (*_POSITIONAL, each.KEYWORD_ONLY)]
        self.options = {each.name: each.default for each in named if each.name not in inputs}
        self._positional = [
            *inputs,
            *(each.name for each in named if each.kind in _POSITIONAL and each.name not in inputs),
        ]
        self._backward = [] if backward is None else _parameters("backward", backward)
        self.reads_out = any(each.name == OUT and each.kind == each.KEYWORD_ONLY for each in self._backward)
        taken = [each for each in self._backward if each.kind in (*_POSITIONAL, each.VAR_POSITIONAL)]
        self.reads_inputs = len(taken) > 1 or any(each.kind == each.VAR_POSITIONAL for each in taken)
        self._traces: dict[Any, Traced] = {}
        if Parameter.empty not in map(self.options.get, self.options):
            self.traced({})  # so that a mistake shows where it was made

    def bind(self, values: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """A call's tensors, in one dtype, and its attributes. A number is an attribute, with None in its place."""
        if len(values) > len(self._positional):
            raise TypeError(f"{self.name}: got {len(values)} arguments, wanted {', '.join(self._positional)}")
        given = dict(zip(self._positional, values, strict=False))
        for key, value in keywords.items():
            if given.get(key) is not None or not (key in self.options or key in self.inputs):
                raise TypeError(
                    f"{self.name}: got the keyword {key!r}, wanted {', '.join([*self.inputs, *self.options])} once"
                )
            given[key] = value
        operands, attrs = [given.pop(name, None) for name in self.inputs], self._checked(given)
        for name, value in zip(self.inputs, operands, strict=True):
            if value is None:
                raise TypeError(f"{name}: got None, wanted a tensor")
        needs_float = self.kind == "rowwise" or not self.traced(attrs).keeps_integers
        if self.kind != "reduction" and not all(map(_is_number, operands)):
            for index, value in enumerate(operands):
                if _is_number(value):
                    attrs[self.inputs[index]], operands[index] = value, None
                    needs_float |= not isinstance(value, numbers.Integral | np.bool_)
        tensors = as_tensors(*operands)
        dtypes = [each.dtype for each in tensors if each is not None]
        dtype = common_dtype(dtypes, needs_float)
        for name in attrs.keys() & self.inputs:
            attrs[name] = float(attrs[name]) if dtype in FLOATS else self._integer(name, attrs[name], dtype)
        # Kernels read a mask as it is, unless it alone would tell them what to compute in.
        keeps_masks = self.kind == "elementwise" and (dtype == int32 or set(dtypes) != {boolean})
        return [
            each
            if each is None or (keeps_masks and each.dtype == boolean and not each.spec.partial)
            else each.astype(dtype)
            for each in tensors
        ], attrs

    def _integer(self, name: str, value: Any, dtype: np.dtype) -> int:
        if not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
            raise OverflowError(f"{self.name}: {name}: got {value}, wanted a number that fits the tensor's {dtype}")
        return int(value)

    def _checked(self, options: dict[str, Any]) -> dict[str, Any]:
        for name, default in self.options.items():
            value = options.get(name, default)
            if value is Parameter.empty:
                raise TypeError(f"{self.name}: got no {name}, which has no default")
            is_float = type(default) is float or (_is_number(value) and not isinstance(value, numbers.Integral))
            if is_float and _is_number(value):
                options[name] = float(value)
            elif isinstance(value, Tensor | np.ndarray | list | dict):
                raise TypeError(
                    f"{self.name}: {name}: got a {type(value).__name__}, wanted a number or a string: "
                    "only a positional parameter with no default takes a tensor"
                )
        return options

    def variant(self, attrs: Mapping[str, Any]) -> tuple[Any, ...]:
        """What of the options is compiled in. A float is an argument of the kernel, so any other value shares it."""
        values = [attrs.get(name, default) for name, default in self.options.items()]
        return tuple([float if type(value) is float else (type(value), value) for value in values])

    def traced(self, attrs: Mapping[str, Any]) -> Traced:
        key = self.variant(attrs)
        if key not in self._traces:
            try:
                self._traces[key] = self._trace({name: attrs.get(name, each) for name, each in self.options.items()})
            except Exception as error:
                error.add_note(f"while {self.name}'s formulas were traced")
                raise
        return self._traces[key]

    def _trace(self, options: dict[str, Any]) -> Traced:
        graph, reduces = Trace(has_rows=self.kind != "elementwise"), self.kind == "reduction"
        values = [graph.input(name) for name in self.inputs]
        options = {name: graph.input(name, False) if type(each) is float else each for name, each in options.items()}
        result = self._node(graph, "forward", run(graph, self.forward, *values, **options))
        if reduces and graph.varies[result]:
            raise ValueError("forward: it gave a value for each element, wanted one for a row, such as x.sum()")
        gradients = {}
        if self.backward is not None:
            names = {each.name for each in self._backward}
            if not any(each.kind == each.VAR_KEYWORD for each in self._backward):
                options = {name: each for name, each in options.items() if name in names}
            if self.reads_out:
                options[OUT] = graph.input(OUT, not reduces)
            arguments = graph.input(OUT_GRAD, not reduces), *(values if self.reads_inputs else ())
            found = run(graph, self.backward, *arguments, **options)
            found = list(found) if isinstance(found, tuple | list) else [found]
            if len(found) != len(self.inputs):
                raise ValueError(f"backward: it gave {len(found)} gradients, wanted one for each of {self.inputs}")
            for name, each in zip(self.inputs, found, strict=True):
                if each is not None:
                    gradients[name] = graph.number(Symbol(graph, self._node(graph, "backward", each)))
        keeps_integers = graph.keeps_integers(result) and not any(
            name in self.options for name in graph.inputs([result])
        )
        return Traced(graph, result, gradients, keeps_integers)

    def _node(self, graph: Trace, role: str, value: Any) -> int:
        try:
            return graph.symbol(value).node
        except TypeError:
            raise TypeError(f"{role}: it gave a {type(value).__name__}, wanted a number") from None


def check_bits(graph: Graph, nodes: Sequence[int], dtype: np.dtype) -> None:
    is_on_numbers = any(graph.code[node][0] in BITWISE and not graph.is_truth[node] for node in graph.reached(nodes))
    if is_on_numbers and dtype in FLOATS:
        raise TypeError(f"got dtype {dtype} for & | ^ or ~, wanted integers or the results of comparisons")


def _is_number(value: Any) -> bool:
    return type(value) is not Tensor and isinstance(value, float | int | numbers.Real | np.bool_)
