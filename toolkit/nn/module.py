"""`Module`: a tree of layers and their tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from toolkit.core.creation import as_tensors
from toolkit.core.reshard import move
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.program.wrapper import unwrapped
from toolkit.sharding import Mesh, Replicate, Spec
from toolkit.sharding.placements import Placement


class Module:
    """Subclass it and write `forward`.

    Tensors, modules and lists of modules that are set as attributes belong to it. Its parameters are the tensors that
    require a gradient; the others are buffers, which are saved but not trained.
    """

    training = True
    _untraced = ()  # tells `to_static` that a trace may depend on any attribute
    _constraints: Mapping[str, tuple[Mesh, Mapping[int, Placement], str]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, by dotted name."""
        yield prefix, self
        for name, child in self._children():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def _children(self) -> Iterator[tuple[str, Module]]:
        for name, value in vars(self).items():
            if isinstance(value := unwrapped(value), Module):
                yield name, value
            elif isinstance(value, list | tuple):
                value = list(map(unwrapped, value))
                yield from ((f"{name}.{index}", each) for index, each in enumerate(value) if isinstance(each, Module))

    def _slots(self) -> Iterator[tuple[str, Module, str, Tensor]]:
        """Each tensor's dotted name, its module, its attribute there, and itself. A kept result is not state."""
        for prefix, module in self.named_modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor) and value._node is None:
                    yield f"{prefix}.{name}" if prefix else name, module, name, value

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers by dotted name. They are the module's own tensors, not copies."""
        return {name: value for name, _, _, value in self._slots()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy global values into the module, whatever its mesh. Nothing changes unless everything fits."""
        load_tensors(self.state_dict(), state)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """A parameter that two layers share is listed once, under its first name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, value in self.state_dict().items():
            if value.requires_grad:
                found.setdefault(id(value), (name, value))
        return list(found.values())

    def parameters(self) -> list[Tensor]:
        return [value for _, value in self.named_parameters()]

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        for _, module in self.named_modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move every tensor, or convert the parameters. They are new tensors, so make the optimizer afterwards."""
        if isinstance(device, np.dtype | type):
            device, dtype = None, device
        return self._replace_tensors(
            lambda module, name, value: value.to(device, dtype if value.requires_grad else None)
        )

    def _replace_tensors(self, replace: Callable[[Module, str, Tensor], Tensor]) -> Self:
        slots = list(self._slots())
        replaced: dict[int, Tensor] = {}
        with no_grad():
            for _, module, name, value in slots:
                if id(value) not in replaced:
                    replaced[id(value)] = replace(module, name, value)
                    replaced[id(value)].requires_grad = value.requires_grad
        for _, module, name, value in slots:
            setattr(module, name, replaced[id(value)])
        return self

    def _constrain(self, point: str, mesh: Mesh, placements: Mapping[int, Placement], reason: str) -> None:
        """Have `_placed` reshard the value at a named point, on the mesh axes that are given."""
        self._constraints = {**self._constraints, point: (mesh, placements, reason)}

    def _placed(self, point: str, value: Any) -> Any:
        """A point in `forward` at which a parallel strategy may ask for a reshard."""
        if value is None or point not in self._constraints:
            return value
        mesh, wanted, reason = self._constraints[point]
        now = value.placements if value.mesh else [Replicate()] * mesh.ndim
        target = Spec.from_placements(value.shape, mesh, [wanted.get(dim, each) for dim, each in enumerate(now)])
        return move(value, target, type(self).__name__, reason)

    def _used(self, name: str) -> Any:
        """A parameter as `forward` needs it: gathered, if the strategy stores it sharded."""
        return self._placed(name, getattr(self, name))

    def __repr__(self) -> str:
        own = [f"{name}={value.spec}" for name, value in vars(self).items() if isinstance(value, Tensor)]
        children = [f"\n{name}: {child!r}".replace("\n", "\n  ") for name, child in self._children()]
        return f"{type(self).__name__}({', '.join(own)}{''.join(children)}{chr(10) * bool(children)})"


def on_device_of(model: Tensor, value: Any) -> Tensor:
    """A layer's input as a tensor; arrays go to the layer's device."""
    return as_tensors(model, value)[1]


def load_tensors(own: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Copy `state` into the tensors of the same names, after checking all of it."""
    missing, unexpected = sorted(set(own) - set(state)), sorted(set(state) - set(own))
    problems = [f"{kind} {_some(names)}" for kind, names in (("missing", missing), ("unexpected", unexpected)) if names]
    shapes = {
        name: tuple(getattr(state[name], "shape", None) or np.shape(state[name])) for name in own if name in state
    }
    misfits = [
        f"{name} is {shape}, wanted {own[name].shape}" for name, shape in shapes.items() if shape != own[name].shape
    ]
    if problems or misfits:
        raise ValueError(f"state: it does not fit: {'; '.join([*problems, *filter(None, [_some(misfits)])])}")
    with no_grad():
        for name, target in own.items():
            target.copy_(state[name])


def _some(names: list[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
