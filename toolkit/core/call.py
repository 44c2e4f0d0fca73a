"""`Call`: what an op's `backward` knows of the forward call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from toolkit.core.creation import as_tensors
from toolkit.core.planning import Plan
from toolkit.core.reshard import is_unrounded, rounded_gradient
from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tensor import Tensor
from toolkit.sharding import Spec


class Saved:
    """A value that backward will read. In a recomputed block, `tensor` is None until then."""

    __slots__ = ("__weakref__", "tensor", "version", "writes")

    def __init__(self, value: Tensor) -> None:
        self.hold(value)

    def hold(self, value: Tensor) -> None:
        self.tensor: Any = value.detach()  # or a saved output and its node would keep each other alive
        self.version, self.writes = value._version, value._version.writes

    @property
    def is_stale(self) -> bool:
        return self.version.writes != self.writes


class Call:
    """The values that the op `saves`, as attributes by their names, and `attrs`.

    Saved inputs are the resharded ones that the kernel saw.
    """

    __slots__ = ("_plan", "_saved", "_wanted", "attrs")

    def __init__(self, plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any], attrs: dict[str, Any]) -> None:
        self._plan, self.attrs = plan, attrs
        self._wanted = [value is not None and value._requires_grad for value in inputs]
        values = (*inputs, *outputs)
        self._saved: dict[str, Saved | None] = {}
        for name, position in plan.saves:
            value = values[position]
            self._saved[name] = None if value is None else Saved(value)

    def __getattr__(self, name: str) -> Any:
        op = self._plan.op
        if name not in self._saved:
            raise AttributeError(f"{op.name}: its backward reads {name!r}, but it saves only {op.saves}")
        saved = self._saved[name]
        if saved is not None and saved.is_stale:
            raise RuntimeError(f"{op.name}: its backward needs {name}, which was changed in place after the forward")
        return saved and saved.tensor

    def wants(self, name: str) -> bool:
        """Whether the input of that name needs a gradient."""
        return self._wanted[self._plan.op.inputs.index(name)]

    def type(self, name: str) -> Any:
        """The shape and dtype of an input or output, saved or not; None if it was absent."""
        return (*self._plan.input_types, *self._plan.output_types)[self._plan.op.arguments.index(name)]

    def spec(self, name: str) -> Spec:
        """How an input or output was placed when the kernel ran."""
        spec = (*self._plan.placed.inputs, *self._plan.placed.outputs)[self._plan.op.arguments.index(name)]
        assert spec is not None
        return spec

    def backward(self, *output_grads: Any) -> list[Any]:
        op = self._plan.op
        if op.backward is None:
            raise NotImplementedError(f"{op.name}: it has no backward; detach its inputs, or call it under no_grad()")
        if self._plan.rounds_gradients:
            output_grads = tuple(map(self._rounded, self._plan.tracked, output_grads))
        found = op.backward(self, *output_grads)
        grads = list(found) if isinstance(found, (tuple, list)) else [found]
        if len(grads) != len(op.inputs):
            raise ValueError(f"{op.name}: its backward gave {len(grads)} gradients, wanted one for each of {op.inputs}")
        return list(map(self._checked, op.inputs, grads, self._plan.input_types, self._wanted))

    def _rounded(self, output: tuple[int, bool], grad: Any) -> Any:
        kind: Any = self._plan.output_types[output[0]]
        is_ready = grad is None or grad.dtype == kind.dtype
        return grad if is_ready else rounded_gradient(grad, kind.dtype, self._plan.op.name)

    def _checked(self, name: str, grad: Any, kind: Any, wanted: bool) -> Any:
        if grad is None or not wanted:
            return None
        if not isinstance(grad, Tensor):
            if isinstance(grad, SelectedRows):
                return grad
            grad = as_tensors(grad)[0].to(self._plan.device.name)
        if grad.spec.shape != kind.shape:
            raise ValueError(
                f"{self._plan.op.name}: its backward gave shape {grad.shape} for {name}, wanted {kind.shape}"
            )
        return grad if grad.dtype == kind.dtype or is_unrounded(grad, kind.dtype) else grad.astype(kind.dtype)
