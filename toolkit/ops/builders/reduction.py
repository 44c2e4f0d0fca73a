"""Reductions from formulas. Each sum or maximum is a stage of its own, so only its partial results cross a mesh."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.core.apply import apply
from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType
from toolkit.core.reshard import move_once
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import boolean, compute_dtype
from toolkit.formula.graph import Graph
from toolkit.formula.symbols import COUNT
from toolkit.ops.builders.declaration import OUT, OUT_GRAD, Declaration, declare
from toolkit.ops.builders.op import FormulaOp, broadcast_shape
from toolkit.ops.reduce.op import max_op, reduced_axes, reduced_shape, sum_op
from toolkit.ops.views.op import broadcast_op, broadcast_to
from toolkit.sharding import Spec


class _Stage(FormulaOp):
    """An elementwise op for one node, given the reductions before it. The last input gives a constant its shape."""

    is_listed = False

    def __init__(self, declaration: Declaration, graph: Graph, node: int, dtype: np.dtype) -> None:
        program, sources = graph.extract([node], given=graph.reductions([node]))
        names = [graph.code[each][1] if graph.code[each][0] == "input" else f"statistic{each}" for each in sources]
        self.graph, self.dtype, self.sources = Graph(), dtype, sources
        for name, *rest in program.code:
            self.graph.add(name, *([names[rest[0]]] if name == "input" else rest))
        super().__init__(declaration.name, declaration, inputs=[*names, "<shape>"], outputs=["result"])

    def results(self, attrs: Mapping[str, Any]) -> tuple[Graph, list[int | None]]:
        return self.graph, [len(self.graph.code) - 1]

    def output_dtype(self, dtype: np.dtype, is_truth: bool) -> np.dtype:
        return self.dtype


class _Result(Op):
    """Joins a finished result to the inputs on the tape, and moves nothing."""

    is_listed, is_pure = False, True


def _as_they_are(value: Spec, *inputs: Spec, **attrs: Any) -> tuple[list[Spec], list[Spec]]:
    return [value, *inputs], [value]


class Reduction:
    """Call it as ``op(*inputs, axis=None, keepdims=False, **options)``."""

    _untraced = ("declaration", "_stages")

    def __init__(self, declaration: Declaration) -> None:
        self.declaration, self.__name__ = declaration, declaration.name
        self._stages: dict[Any, _Stage] = {}
        self._result = _Result(
            declaration.name,
            inputs=["result", *declaration.inputs],
            infer=lambda value, *inputs, **attrs: value,
            rule=_as_they_are,
            saves=[*declaration.inputs * declaration.reads_inputs, *[OUT] * declaration.reads_out],
            backward=self._backward if declaration.backward else None,
            flops=lambda *inputs, **attrs: 0,
            view=True,
        )

    def __call__(self, /, *values: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        names = self.declaration.inputs
        if len(values) == len(names) + 1 and axis is None:
            *inputs, axis = values
            values = tuple(inputs)
        axis, keepdims = options.pop("dim", axis), options.pop("keepdim", keepdims)
        tensors, attrs = self.declaration.bind(values, options)
        shape = broadcast_shape(names, tensors)
        tensors = [broadcast_to(each, shape) for each in tensors]
        axes, traced = reduced_axes(tensors[0], axis), self.declaration.traced(attrs)
        dtype = boolean if traced.graph.is_truth[traced.result] else tensors[0].dtype
        if not traced.graph.reductions([traced.result]):
            raise ValueError(f"{self.__name__}: forward: it reduces no input, wanted a sum, mean, max or min of one")
        with no_grad():
            (value,) = self._evaluate(
                [traced.result], dict(zip(names, tensors, strict=True)), shape, axes, attrs, dtype
            )
        result = apply(self._result, [value, *tensors], {**attrs, "axis": axes})[0]
        return result.reshape(reduced_shape(shape, axes, bool(keepdims)))

    def _evaluate(
        self,
        nodes: Sequence[int],
        tensors: Mapping[str, Tensor],
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        attrs: Mapping[str, Any],
        dtype: np.dtype,
    ) -> list[Tensor]:
        """Terms and statistics are kept in the compute dtype, so a 16-bit result is rounded once."""
        graph, model = self.declaration.traced(attrs).graph, next(iter(tensors.values()))
        numbers = {**attrs, COUNT: math.prod(shape[axis] for axis in axes)}
        statistics: dict[int, Tensor] = {}

        def compute(node: int, dtype: np.dtype) -> Tensor:
            if node in statistics:
                return statistics[node].astype(dtype)
            key = (graph, node, dtype)
            if key not in self._stages:
                self._stages[key] = _Stage(self.declaration, graph, node, dtype)
            stage = self._stages[key]
            sources = zip(stage.sources, stage.inputs, strict=False)
            inputs = [statistics.get(source, tensors.get(name)) for source, name in sources]
            return stage(*inputs, model if all(each is None for each in inputs) else None, **numbers)

        for node in graph.reductions(nodes):
            name, term = graph.code[node]
            is_input = graph.code[term][0] == "input"
            terms = tensors[graph.code[term][1]] if is_input else compute(term, compute_dtype(model.dtype))
            partial = {"sum": sum_op, "max": max_op}[name](terms, axes=axes, keepdims=True, unrounded=True)
            statistics[node] = move_once(partial, partial.spec.reduced(), self.__name__, f"each row's {name} is needed")
        return [compute(node, dtype) for node in nodes]

    def _backward(self, call: Call, grad: Tensor) -> list[Tensor | None]:
        attrs = dict(call.attrs)
        axes, names = attrs.pop("axis"), self.declaration.inputs
        gradients = self.declaration.traced(attrs).gradients
        wanted = [name for name in names if call.wants(name) and name in gradients]
        tensors = {OUT_GRAD: grad, **{name: call.saved(name) for name in self._result.saves}}
        whole: TensorType = call.type(names[0])
        found = self._evaluate([gradients[name] for name in wanted], tensors, whole.shape, axes, attrs, whole.dtype)
        grads = {
            name: each
            if each.shape == whole.shape
            else broadcast_op(each, shape=whole.shape, like=call.spec(name).placements)
            for name, each in zip(wanted, found, strict=True)
        }
        return [None, *map(grads.get, names)]

    def __repr__(self) -> str:
        return f"Reduction({self.__name__}: {', '.join(self.declaration.inputs)})"


def reduction(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Callable[..., Tensor]:
    """As `rowwise`, but `forward` gives one value for a row, and the caller picks the axes: ``op(x, axis, keepdims=)``.

    For example::

        norm = tk.reduction("norm", lambda x: math.sqrt((x * x).sum()), lambda grad, x, *, out: grad * x / out)

    On a mesh the reduced axes may be split; only the sums and maxima travel.
    """
    return declare(Reduction, "reduction", name, forward, backward)
