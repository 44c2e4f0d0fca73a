"""`Call`: what an op's `backward` knows of the forward call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from toolkit.core.creation import as_tensors
from toolkit.core.op import TensorType
from toolkit.core.planning import Plan
from toolkit.core.precision import forward_precision
from toolkit.core.recording import replay_log
from toolkit.core.reshard import is_unrounded, rounded_gradient
from toolkit.core.seams import functions
from toolkit.core.selected_rows import SelectedRows
from toolkit.core.sliced import fetch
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


class Regathered(Saved):
    """A sharded parameter's gathered copy. Only the slices are kept."""

    __slots__ = ("leaf",)

    def __init__(self, value: Tensor) -> None:
        self.leaf, self.writes, _ = value._version.origin
        self.tensor, self.version = None, self.leaf._version


def _kept(value: Tensor) -> Saved:
    origin = value._version.origin
    is_copy = origin is not None and origin.spec == value.spec and not value._version.writes
    return Regathered(value) if is_copy and not replay_log.get() else Saved(value)  # a replay gathers it anyway


class Backward:
    """What the tape keeps of an op call. `run` takes the gradients of the outputs, and gives those of the inputs."""

    __slots__ = ("attrs", "plan", "saved", "wanted")

    def __init__(self, plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any], attrs: dict[str, Any]) -> None:
        self.plan, self.attrs = plan, attrs
        self.wanted: list[bool] = []
        for value in inputs:
            self.wanted.append(value is not None and value._requires_grad)
        self.saved: dict[str, Saved | None] = {}
        for name, position in plan.saves:
            value = inputs[position] if position < len(inputs) else outputs[position - len(inputs)]
            self.saved[name] = None if value is None else _kept(value) if value._version.origin else Saved(value)

    def run(self, *output_grads: Any) -> list[Any]:
        op = self.plan.op
        if op.backward is None:
            raise NotImplementedError(f"{op.name}: it has no backward; detach its inputs, or call it under no_grad()")
        if self.plan.rounds_gradients:
            output_grads = tuple(map(self._rounded, self.plan.tracked, output_grads))
        token = forward_precision.set(self.plan.precision)
        try:
            found = op.backward(Call(self), *output_grads)
        finally:
            forward_precision.reset(token)
        grads = list(found) if isinstance(found, (tuple, list)) else [found]
        if len(grads) != len(op.inputs):
            raise ValueError(f"{op.name}: its backward gave {len(grads)} gradients, wanted one for each of {op.inputs}")
        for index, grad in enumerate(grads):
            kind = self.plan.input_types[index]
            if grad is None or kind is None or not self.wanted[index]:
                grads[index] = None
            elif type(grad) is not Tensor or (grad.spec.shape, grad.dtype) != kind:
                grads[index] = self._conformed(op.inputs[index], grad, kind)
        return grads

    def _rounded(self, output: int | None, grad: Any) -> Any:
        kind = None if output is None else self.plan.output_types[output]
        is_ready = grad is None or kind is None or grad.dtype == kind.dtype
        return grad if is_ready else rounded_gradient(grad, kind.dtype, self.plan.op.name)  # type: ignore[union-attr]

    def _conformed(self, name: str, grad: Any, kind: TensorType) -> Any:
        if isinstance(grad, SelectedRows):
            return grad
        if not isinstance(grad, Tensor):
            grad = as_tensors(grad)[0].to(self.plan.device.name)
        if grad.shape != kind.shape:
            raise ValueError(
                f"{self.plan.op.name}: its backward gave shape {grad.shape} for {name}, wanted {kind.shape}"
            )
        return grad if is_unrounded(grad, kind.dtype) else grad.astype(kind.dtype)


class Call:
    """The values that the op `saves`, as attributes by their names, and `attrs`.

    Saved inputs are the resharded ones that the kernel saw.
    """

    def __init__(self, kept: Backward) -> None:
        for name, saved in kept.saved.items():
            if type(saved) is Saved and not saved.is_stale and name not in _CALL_METHODS:
                self.__dict__[name] = saved.tensor  # found much faster than through `__getattr__`
        self.attrs, self._plan, self._kept = kept.attrs, kept.plan, kept

    def saved(self, name: str) -> Any:
        """The saved value of that name."""
        op = self._plan.op
        if name not in self._kept.saved:
            raise AttributeError(f"{op.name}: its backward reads {name!r}, but it saves only {op.saves}")
        saved = self._kept.saved[name]
        if saved is not None and saved.is_stale:
            raise RuntimeError(f"{op.name}: its backward needs {name}, which was changed in place after the forward")
        if isinstance(saved, Regathered):
            copies = self.__dict__.setdefault("_copies", {})
            if name not in copies:
                copies[name] = fetch(saved.leaf, op.name)
            return copies[name]
        return saved and saved.tensor

    def _shaped_like(self, name: str) -> Any:
        """A saved value of which only the shape and placements matter, so that a sharded one need not be gathered."""
        if not isinstance(self._kept.saved[name], Regathered):
            return self.saved(name)
        return functions.full(self.spec(name), 0, self.type(name).dtype, self._plan.device)

    def __getattr__(self, name: str) -> Any:
        return self.saved(name)

    def wants(self, name: str) -> bool:
        """Whether the input of that name needs a gradient."""
        return self._kept.wanted[self._plan.op.inputs.index(name)]

    def type(self, name: str) -> Any:
        """The shape and dtype of an input or output, saved or not; None if it was absent."""
        plan = self._plan
        return (plan.input_types + plan.output_types)[plan.op.arguments.index(name)]

    def spec(self, name: str) -> Spec:
        """How an input or output was placed when the kernel ran."""
        spec = (*self._plan.placed.inputs, *self._plan.placed.outputs)[self._plan.op.arguments.index(name)]
        assert spec is not None
        return spec


_CALL_METHODS = frozenset(vars(Call))
