"""The ops that are made of formulas: a forward op, and a gradient op that gives every wanted gradient in one launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.core.apply import apply
from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, boolean, compute_dtype
from toolkit.formula.graph import Graph
from toolkit.formula.symbols import COUNT
from toolkit.ops.builders.declaration import OUT, OUT_GRAD, Declaration, check_bits, common_dtype, declare
from toolkit.ops.views.op import broadcast_to, sum_to_shape
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

WANTED = "gradients"
"""The gradient op's attribute that names the inputs whose gradients it gives. By default, all."""


def broadcast_shape(names: Sequence[str], values: Sequence[Any]) -> tuple[int, ...]:
    shape: tuple[int, ...] = ()
    for name, value in zip(names, values, strict=True):
        try:
            shape = shape if value is None else np.broadcast_shapes(shape, value.shape)
        except ValueError:
            raise ValueError(f"{name}: got shape {value.shape}, wanted one that broadcasts with {shape}") from None
    return shape


class FormulaOp(Op):
    """Its outputs are nodes of a graph, on inputs that broadcast. An input that is None may be a number in `attrs`."""

    _untraced = (*Op._untraced, "declaration", "kernels")
    is_pure = True

    def __init__(self, name: str, declaration: Declaration, **fields: Any) -> None:
        self.declaration, self.has_rows = declaration, declaration.kind == "rowwise"
        self.kernels: dict[Any, Any] = {}
        """For the launchers."""
        launcher = launchers(__name__, "rowwise" if self.has_rows else "elementwise")
        super().__init__(
            name, infer=self._infer, rule=einsum_rule(self._notation), flops=self._flops, **launcher, **fields
        )

    def results(self, attrs: Mapping[str, Any]) -> tuple[Graph, list[int | None]]:
        """The node of each output, or None for one that is not wanted."""
        raise NotImplementedError

    def output_dtype(self, dtype: np.dtype, is_truth: bool) -> np.dtype:
        return boolean if is_truth else dtype

    def present_results(self, attrs: Mapping[str, Any]) -> tuple[Graph, list[int]]:
        graph, nodes = self.results(attrs)
        return graph, [node for node in nodes if node is not None]

    def prepared(self, make: Callable[..., Any], attrs: Mapping[str, Any], *settings: Any) -> Any:
        """``make(graph, nodes, *settings)``, once for each variant of the formula."""
        key = (make, self.declaration.variant(attrs), attrs.get(WANTED), *settings)
        if key not in self.kernels:
            self.kernels[key] = make(*self.present_results(attrs), *settings)
        return self.kernels[key]

    def arguments_of(
        self, arrays: Sequence[Any], attrs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[Any], np.dtype]:
        """For a launcher: the arrays and numbers by name, the outputs to fill, and the dtype to compute in."""
        outputs = [array for array in arrays[len(self.inputs) :] if array is not None]
        named = {**self.declaration.options, **attrs}
        named.update((name, array) for name, array in zip(self.inputs, arrays, strict=False) if array is not None)
        if self.has_rows:
            named[COUNT] = outputs[0].shape[-1]
        return named, outputs, compute_dtype(common_dtype([array.dtype for array in arrays if array is not None]))

    def _infer(self, /, *inputs: TensorType | None, **attrs: Any) -> list[TensorType | None]:
        graph, nodes = self.results(attrs)
        present = [node for node in nodes if node is not None]
        tensors = {name: kind for name, kind in zip(self.inputs, inputs, strict=True) if kind is not None}
        for name in graph.inputs(present):
            if name not in (*tensors, *attrs, *self.declaration.options, COUNT):
                raise TypeError(f"{name}: got None, wanted a tensor")
        dtype, shape = common_dtype([kind.dtype for kind in tensors.values()]), broadcast_shape(self.inputs, inputs)
        check_bits(graph, present, dtype)
        if dtype not in FLOATS and not all(map(graph.keeps_integers, present)):
            raise TypeError(f"{next(iter(tensors))}: got dtype {dtype}, wanted a floating-point one")
        for name, kind in tensors.items() if self.has_rows else ():
            if kind.dtype != dtype or not kind.shape or kind.shape[-1] != shape[-1] or not _is_row_or_all(kind, shape):
                raise ValueError(f"{name}: got {kind.dtype} {kind.shape}, wanted {dtype} {shape}, or one row of it")
        return [
            None if node is None else TensorType(shape, self.output_dtype(dtype, graph.is_truth[node]))
            for node in nodes
        ]

    def _notation(self, /, *inputs: Spec | None, **attrs: Any) -> Notation:
        """Any axis may be split, but a row. Partial sums pass where the formula is linear in all its tensors."""
        term = "...1" if self.has_rows else "..."
        graph, nodes = self.present_results(attrs)
        tensors = {name: index for index, name in enumerate(self.inputs) if inputs[index] is not None}
        linear = tuple(tensors.values()) if graph.is_linear(nodes, tensors) else ()
        return Notation(f"{','.join([term] * len(inputs))}->{','.join([term] * len(self.outputs))}", linear=linear)

    def _flops(self, /, *inputs: TensorType | None, **attrs: Any) -> int:
        """One for each element, and two more for each sweep that reduces its row."""
        graph, nodes = self.present_results(attrs)
        return int(np.prod(broadcast_shape(self.inputs, inputs))) * (
            1 + 2 * len(graph.reductions(nodes)) * self.has_rows
        )


def _is_row_or_all(value: Any, shape: tuple[int, ...]) -> bool:
    return value.shape[-1:] == shape[-1:] and value.size in (shape[-1], np.prod(shape))


class GradientOp(FormulaOp):
    """Its inputs are those that backward takes, then `out` if it does, then `out_grad`."""

    def __init__(self, declaration: Declaration) -> None:
        inputs = [*declaration.inputs * declaration.reads_inputs, *[OUT] * declaration.reads_out, OUT_GRAD]
        outputs = [f"{name}_grad" for name in declaration.inputs]
        if not declaration.options:  # a sum, for one, passes its gradient on as it is, and never needs this op
            graph, _, gradients, _ = declaration.traced({})
            self.is_listed = any(graph.code[node] != ("input", OUT_GRAD) for node in gradients.values())
        super().__init__(f"{declaration.name}_grad", declaration, inputs=inputs, outputs=outputs)

    def results(self, attrs: Mapping[str, Any]) -> tuple[Graph, list[int | None]]:
        traced, inputs = self.declaration.traced(attrs), self.declaration.inputs
        return traced.graph, [
            traced.gradients.get(name) if name in attrs.get(WANTED, inputs) else None for name in inputs
        ]


class ForwardOp(FormulaOp):
    def __init__(self, declaration: Declaration) -> None:
        grad = None if declaration.backward is None else GradientOp(declaration)
        fields = {"grad": grad, "backward": self._backward, "saves": grad.inputs[:-1]} if grad else {}
        super().__init__(declaration.name, declaration, inputs=declaration.inputs, **fields)
        self.__doc__ = declaration.forward.__doc__ or f"The {declaration.kind} op {self.name}."

    def __call__(self, /, *values: Any, **options: Any) -> Tensor:
        if options or self.declaration.options or self.has_rows or not self._are_ready(values):
            values, options = self.declaration.bind(values, options)  # type: ignore[assignment]
        return apply(self, self._as_rows(values) if self.has_rows else values, options)[0]

    def _are_ready(self, values: Sequence[Any]) -> bool:
        """The usual call, of floats in one dtype, needs no conversion."""
        for value in values:
            if type(value) is not Tensor or value.dtype != values[0].dtype:
                return False
        return len(values) == len(self.inputs) and values[0].dtype in FLOATS

    def _as_rows(self, values: Sequence[Any]) -> Sequence[Any]:
        if len(values) == 1 and values[0].ndim:
            return values
        try:
            shape = broadcast_shape(self.inputs, values)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        if not shape:
            raise ValueError(f"{self.name}: got a tensor with no axes, wanted rows")
        return [each if each is None or _is_row_or_all(each, shape) else broadcast_to(each, shape) for each in values]

    def results(self, attrs: Mapping[str, Any]) -> tuple[Graph, list[int | None]]:
        traced = self.declaration.traced(attrs)
        return traced.graph, [traced.result]

    def saved_for(self, inputs: Sequence[TensorType | None]) -> Sequence[str]:
        """Only what the gradients of these inputs read: ``x * 2`` does not keep x."""
        if self.declaration.options:
            return self.saves
        traced = self.declaration.traced({})
        floats = [name for name, kind in zip(self.inputs, inputs, strict=True) if kind and kind.dtype in FLOATS]
        read = traced.graph.inputs([traced.gradients[name] for name in floats if name in traced.gradients])
        return [name for name in self.saves if name in read]

    def _backward(self, call: Call, grad: Tensor) -> list[Tensor | None]:
        assert isinstance(self.grad, GradientOp)
        wanted = tuple([name for name in self.inputs if call.wants(name)])
        key = (self.declaration.variant(call.attrs), wanted)
        if key not in self.kernels:
            self.kernels[key] = self._route(call.attrs, wanted)
        passed, computed, read = self.kernels[key]
        grads = dict.fromkeys(passed, grad)
        if computed:
            saved = [call.saved(name) if name in read else None for name in self.grad.inputs[:-1]]
            found = apply(self.grad, [*saved, grad], {**call.attrs, WANTED: computed})
            grads.update((name, each) for name, each in zip(self.inputs, found, strict=True) if each is not None)
        return [sum_to_shape(grads[name], call.type(name).shape) if name in grads else None for name in self.inputs]

    def _route(self, attrs: Mapping[str, Any], wanted: Sequence[str]) -> tuple[Any, ...]:
        """The inputs whose gradient is the output's as it is, those that need the gradient op, and what that reads."""
        graph, _, gradients, _ = self.declaration.traced(attrs)
        wanted = [name for name in wanted if name in gradients]
        passed = [name for name in wanted if graph.code[gradients[name]] == ("input", OUT_GRAD)]
        computed = tuple(name for name in wanted if name not in passed)
        return passed, computed, graph.inputs([gradients[name] for name in computed])


def elementwise(name: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Op:
    """An op from two functions of numbers, with CUDA and cpu kernels and a sharding rule::

        silu = tk.elementwise(
            "silu",
            lambda x: x / (1 + math.exp(-x)),
            lambda grad, x: grad / (1 + math.exp(-x)) * (1 + x / (1 + math.exp(x))),
        )

    ``forward(*inputs, **options)``
        Its parameters that have no default are the op's inputs: tensors, which broadcast, or numbers. It may use
        operators, `if`, loops of a fixed length, `math`, NumPy's functions and other such formulas. It computes in
        float32 for 16-bit data, and otherwise in the data's dtype. A comparison gives booleans.
    ``backward(grad, *inputs, **options)``
        The gradient of each input, or None for one that has none. A keyword-only parameter `out` gets the result.

    Both run once, here, on symbols, which fixes the globals that they read. What should vary is an option: a float is
    an argument of the kernel, and any other value compiles its own.
    """
    return declare(ForwardOp, "elementwise", name, forward, backward)


def rowwise(name: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Op:
    """As `elementwise`, but any value also has `sum()`, `mean()`, `max()`, `min()` and `size`, along the last axis.

        centre = tk.rowwise("centre", lambda x: x - x.mean(), lambda grad: grad - grad.mean())

    One kernel does a whole formula, and reads each input once. On a mesh, rows stay whole.
    """
    return declare(ForwardOp, "rowwise", name, forward, backward)
