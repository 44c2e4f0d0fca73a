"""`Module`: a tree of layers and their tensors."""

from __future__ import annotations

import contextlib
import inspect
import operator
import reprlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from toolkit.comm.ledger import running_layer
from toolkit.core.creation import as_tensors, tensor
from toolkit.core.reshard import onto
from toolkit.core.sliced import gathered
from toolkit.core.tape import no_grad, setting
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS
from toolkit.nn.assignments import caller_has_read, is_set_by_method, running_call
from toolkit.nn.hooks import Hook, HookHandle, call_with_hooks
from toolkit.nn.loading import checked_writes, unmatched, write
from toolkit.nn.nesting import SCALARS, attributes, members, with_replaced
from toolkit.nn.ownership import OPAQUE_HOLDERS, Listing, warn_of_lost_parameters
from toolkit.nn.points import ENDS, Constraint, constrained, entered
from toolkit.ops.attention.context.scope import context_parallel
from toolkit.sharding import Mesh

_setting_modes: ContextVar[tuple[int, ...]] = ContextVar("setting_modes", default=())

zigzag: ContextVar[bool] = ContextVar("zigzag", default=False)
"""Whether the model has put its tokens in the order that a ring wants."""

Members = list[tuple[str, Any]]


class Slot(NamedTuple):
    """A tensor of a model, with its dotted name there, its layer, and its name in that."""

    name: str
    module: Module
    key: str
    tensor: Tensor
    is_nested: bool
    """Whether the way to it passes any container but a list of layers. Such parameters come last, since an optimizer's
    state is stored by position, and format 1 did not know them."""

    @property
    def is_saved(self) -> bool:
        return self.module._saves.get(self.key, True)


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it and write `forward`.

    Layers and parameters belong to it when they are attributes, or lie in attributes that are lists, tuples, dicts or
    dataclasses. A parameter is a tensor that was made with `requires_grad`, frozen since or not. Any other tensor that
    is an attribute is a buffer, which is saved but not trained, unless it is a kept result: a method put it there, and
    had not read the attribute before; and that method is `forward` or `loss`, or no other reads the attribute.
    """

    training = True
    reshard_points: tuple[str, ...] = ()
    """The names that `forward` gives to `reshard_point`."""
    _untraced = ()  # tells `to_static` that a trace may depend on any attribute
    _planned_path = ""  # in the model that last got a plan
    _constraints: Mapping[str, Constraint] = {}
    _stage: Mesh | None = None  # of the layer with which a pipeline stage begins
    _context: tuple[str, str] | None = None  # the mesh axis and the method of the attention inside it
    _is_planned = False  # whether a call of it does anything for those three
    _stages: tuple[Any, ...] = ()  # of a model: the entries of its plan that made its stages
    _saves: Mapping[str, bool] = {}  # whether an attribute is state, where its value does not tell
    _transient: tuple[str, ...] = ()  # the buffers that are not persistent
    _hooks: tuple[Hook, ...] = ()
    _tensor_axes: tuple[tuple[str, int], ...] = ()  # the parameters that tensor parallelism splits, each with its axis
    _weight_axes: tuple[int, int] | None = None  # those of `weight` along which its outputs and its inputs begin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = running_layer.set(self._planned_path or type(self).__name__)
        try:
            if self._is_planned:
                return self._call_as_planned(args, kwargs)
            if self._hooks:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs)  # type: ignore[attr-defined]
        finally:
            running_layer.reset(token)

    def _running(self) -> contextlib.AbstractContextManager[None]:
        """For the ledger, where its work is done without a call."""
        return setting(running_layer, self._planned_path or type(self).__name__)

    def _call_as_planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            args = (self._entered(args[0]), *args[1:])
        elif first := next((name for name in inspect.signature(self.forward).parameters if name in kwargs), None):  # type: ignore[attr-defined]
            kwargs = {**kwargs, first: self._entered(kwargs[first])}
        with context_parallel(*self._context, is_zigzag=zigzag.get()) if self._context else contextlib.nullcontext():
            result = call_with_hooks(self, args, kwargs)
        return self._placed("output", result)

    def _entered(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and "input" in self._constraints and (slots := self._slots()):
            value = on_device_of(slots[0].tensor, value)
        seen = entered.get()
        if self._stage is not None and isinstance(value, Tensor) and id(self) not in (seen or ()):
            (set() if seen is None else seen).add(id(self))
            value = onto(value, self._stage, type(self).__name__, "a stage begins here")
        return self._placed("input", value)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) not in SCALARS and (found := [each for _, each in members(name, value, (Tensor, Module))]):
            self._note_role(name, found)
        super().__setattr__(name, value)

    def _note_role(self, name: str, found: list[Any]) -> None:
        """Tells a result that a method keeps from state that it updates, or makes on first use."""
        arguments, old = running_call(Module, self, name), getattr(self, name, None)
        if arguments is None and name not in self._saves:
            return
        if name in self._saves:
            is_state = self._saves[name]
        else:
            held = [each for _, each in members(name, old, (Tensor, Module))]
            is_state = any(isinstance(each, Module) or each._node is None for each in held) or caller_has_read(name)
        if new := {id(each) for each in found if isinstance(each, Module) or each._is_parameter}:
            is_state |= not new <= {id(each) for each in (*(arguments or ()), *self.state_dict().values())}
        if is_state or arguments is not None:
            self._set_saved(name, is_state)

    def _set_saved(self, name: str, is_saved: bool) -> None:
        if self._saves.get(name) != is_saved:
            self._saves = {**self._saves, name: is_saved}

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Make an attribute a buffer, even from `forward`. One that is not `persistent` is moved, but not saved."""
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"tensor: got {type(tensor).__name__}, wanted a tensor or None")
        setattr(self, name, tensor)
        self._set_saved(name, bool(persistent))
        if not persistent and name not in self._transient:
            self._transient = (*self._transient, name)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call ``hook(module, args, output)`` after each call. What it returns, unless None, replaces the output."""
        return HookHandle(self, Hook(hook, False, with_kwargs), prepend)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call ``hook(module, args)`` before each call. What it returns, unless None, replaces the arguments."""
        return HookHandle(self, Hook(hook, True, with_kwargs), prepend)

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, by dotted name."""
        return ((name, module) for name, module, _, _ in self._tree(prefix))

    def _tree(
        self, prefix: str = "", above: tuple[int, ...] = (), is_nested: bool = False
    ) -> Iterator[tuple[str, Module, Members, bool]]:
        yield prefix, self, (own := self._members()), is_nested
        above = (*above, id(self))
        for name, child in own:
            if isinstance(child, Module) and id(child) not in above:  # a layer may refer back to its model
                holder, *keys = name.split(".")
                is_plain = not keys or (len(keys) == 1 and isinstance(getattr(self, holder, None), list | tuple))
                yield from child._tree(f"{prefix}.{name}" if prefix else name, above, is_nested or not is_plain)

    def _members(self) -> Members:
        """Its layers, tensors and opaque holders. Of a kept result only a bare tensor counts, which moves with it."""
        found: Members = []
        for name, value in attributes(self).items():
            if isinstance(value, Tensor):
                found.append((name, value))
            elif type(value) not in SCALARS and name not in ("_constraints", "_hooks") and self._saves.get(name, True):
                found += members(name, value, (Tensor, Module, *OPAQUE_HOLDERS))
        return found

    def _children(self) -> Iterator[tuple[str, Module]]:
        return ((name, each) for name, each in self._members() if isinstance(each, Module))

    def _tensors(self, kinds: Any = Tensor) -> list[Slot]:
        return [
            Slot(f"{prefix}.{key}" if prefix else key, module, key, value, is_nested or "." in key)
            for prefix, module, own, is_nested in self._tree()
            for key, value in own
            if isinstance(value, kinds)
        ]

    def _slots(self) -> list[Slot]:
        """Parameters, buffers, and the kept results that have no history."""
        return list(filter(_is_held, self._tensors()))

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers by dotted name. They are the module's own tensors, not copies."""
        state: dict[str, Tensor] = {}
        for slot in self._slots():
            if slot.is_saved and state.setdefault(slot.name, slot.tensor) is not slot.tensor:
                raise ValueError(f"{type(self).__name__}: two tensors have the name {slot.name}; rename a key")
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys | None:
        """Copy global values into the module, whatever its mesh. Nothing changes unless everything fits.

        With ``strict=False``, names that only one side has are returned, as `missing_keys` and `unexpected_keys`.
        """
        load, unmatched_keys = self._prepare_load(state, strict)
        load()
        return None if strict else unmatched_keys

    def _prepare_load(self, state: Mapping[str, Any], strict: bool = True) -> tuple[Callable[[], None], UnmatchedKeys]:
        """Check `state`, and return what loads it."""
        unmatched({}, state)
        slots, layers = self._slots(), dict(self.named_modules())
        own = {slot.name: slot.tensor for slot in slots if slot.is_saved or slot.name in state}
        # A new model lacks the tensors that its methods make on first use.
        device, late = slots[0].tensor.device if slots else None, []
        for name in (name for name in state if isinstance(name, str) and name not in own):
            prefix, _, key = name.rpartition(".")
            layer = layers.get(prefix)
            is_unset = layer is not None and type(getattr(layer, key, None)) in SCALARS
            if is_unset and is_set_by_method(Module, type(layer), key):
                own[name] = tensor(state[name], device=device)
                late.append((layer, key, own[name]))
        writes = checked_writes(own, state, strict)

        def load() -> None:
            write(writes)
            for layer, key, value in late:
                setattr(layer, key, value)

        return load, UnmatchedKeys(*unmatched(own, state))

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Frozen ones too. A parameter that two layers share is listed once, under its first name."""
        slots = self._tensors((Tensor, *OPAQUE_HOLDERS))
        found = self._parameters_among(slot for slot in slots if isinstance(slot.tensor, Tensor))
        warn_of_lost_parameters(self, slots, found.keys())
        return [(slot.name, slot.tensor) for slot in found.values()]

    def _parameters_among(self, slots: Iterable[Slot]) -> dict[int, Slot]:
        found: dict[int, Slot] = {}
        for slot in sorted(slots, key=operator.attrgetter("is_nested")):
            if slot.tensor._is_parameter and slot.is_saved and found.setdefault(id(slot.tensor), slot) is slot:
                slot.tensor._listing = Listing(weakref.ref(self), weakref.ref(slot.module), slot.is_nested)
        return found

    def parameters(self) -> list[Tensor]:
        return [value for _, value in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Persistent or not. One that two layers share is listed once."""
        found: dict[Tensor, str] = {}
        for slot in self._slots():
            if not slot.tensor._is_parameter and (slot.is_saved or slot.key in slot.module._transient):
                found.setdefault(slot.tensor, slot.name)
        return [(name, value) for value, name in found.items()]

    def buffers(self) -> list[Tensor]:
        return [value for _, value in self.named_buffers()]

    def zero_grad(self) -> None:
        for slot in self._slots():
            if slot.tensor._is_parameter and slot.is_saved:
                slot.tensor.grad = None

    def train(self, mode: bool = True) -> Self:
        """Each layer's own `train` is called, so one that overrides it can keep a part in evaluation."""
        self.training, above = bool(mode), (*_setting_modes.get(), id(self))
        with setting(_setting_modes, above):
            for _, child in self._children():
                if id(child) not in above:
                    child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move every tensor, or convert the parameters. They are new tensors, so make the optimizer afterwards."""
        if isinstance(device, np.dtype | type):
            device, dtype = None, device
        return self._replace_tensors(
            lambda value: value.to(device, dtype if value._is_parameter and value.dtype in FLOATS else None)
        )

    def _replace_tensors(self, replace: Callable[[Tensor], Tensor], keeps_slices: bool = True) -> Self:
        slots = self._slots()
        self._parameters_among(slots)
        replaced: dict[int, Tensor] = {}
        with no_grad():
            for value in (slot.tensor for slot in slots):
                if id(value) not in replaced:
                    replaced[id(value)] = new = replace(value)
                    new._layer = value._layer
                    if value._is_parameter:
                        new.requires_grad, new._is_parameter = value.requires_grad, True
                        new._sliced = new._sliced or (value._sliced if new.spec == value.spec and keeps_slices else ())
        for module in {id(slot.module): slot.module for slot in slots}.values():
            for name, value in list(attributes(module).items()):
                object.__setattr__(module, name, with_replaced(value, replaced, Module))
        return self

    def reshard_point(self, name: str, value: Any) -> Any:
        """`value`, placed as the plan wants it at this point of `forward`. List the name in `reshard_points`."""
        if name not in self.reshard_points:
            raise ValueError(
                f"name: got {name!r}, wanted one of {type(self).__name__}.reshard_points = {self.reshard_points}"
            )
        return self._placed(name, value)

    def _placed(self, point: str, value: Any) -> Any:
        if point not in self._constraints:
            return value
        with self._running():
            return constrained(value, self._constraints[point], type(self).__name__)

    def _note_plan(self) -> None:
        self._is_planned = bool(self._stage or self._context or any(end in self._constraints for end in ENDS))

    def _used(self, name: str) -> Any:
        """A parameter as `forward` needs it: gathered, if the plan stores it in slices."""
        value = getattr(self, name)
        return gathered(value, type(self).__name__) if getattr(value, "_sliced", None) else value

    def _splits(self, name: str, axis: int) -> bool:
        """Whether `_used` gives a parameter that is split along that axis."""
        value = getattr(self, name)
        return any(value.spec.mesh.axis_names[dim] not in value._sliced for dim in value.spec.splits[axis])

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        own = [f"{slot.key}={slot.tensor.spec}" for slot in self._slots() if slot.module is self and slot.is_saved]
        children = [f"\n{name}: {child!r}".replace("\n", "\n  ") for name, child in self._children()]
        return f"{type(self).__name__}({', '.join(own)}{''.join(children)}{chr(10) * bool(children)})"


def on_device_of(model: Tensor, value: Any) -> Tensor:
    """A layer's input as a tensor; arrays go to the layer's device."""
    return as_tensors(model, value)[1]


def _is_held(slot: Slot) -> bool:
    if "." in slot.key:  # it is in a container, where results are often collected
        return slot.tensor._is_parameter
    return slot.tensor._node is None or slot.module._saves.get(slot.key, False)


def runs_plainly(layer: Any, kind: Any, placing: str = "") -> bool:
    """Whether calling `layer` is just `kind.forward`, so that its parent may fuse that work with a neighbour's.

    The parent takes care of the point that `placing` names.
    """
    is_inherited = getattr(getattr(layer, "forward", None), "__func__", None) is kind.forward
    if not is_inherited or type(layer).__call__ is not Module.__call__ or layer._hooks:
        return False
    return not layer._is_planned or not (
        layer._stage or layer._context or layer._constraints.keys() & {*ENDS} - {placing}
    )
