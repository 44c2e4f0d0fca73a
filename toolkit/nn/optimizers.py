"""Optimizers. Their state is placed like the parameters, so sharding a parameter shards its state."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from toolkit.core.backward import settle
from toolkit.core.creation import shard, tensor
from toolkit.core.recording import recorder
from toolkit.core.tape import no_grad, setting
from toolkit.core.tensor import Tensor
from toolkit.dtypes import HALVES, compute_dtype, float32, int64
from toolkit.nn.loading import checked_writes, unmatched, write
from toolkit.nn.ownership import count_replaced
from toolkit.nn.param_groups import ParamGroup
from toolkit.ops.memory.op import zeros_like
from toolkit.ops.optim.dense.op import adamw_op, count_step_op, sgd_op
from toolkit.ops.optim.foreach import foreach
from toolkit.ops.optim.sparse.op import update

State = dict[str, Tensor]
Update = tuple[Tensor, Any, State]
"""A parameter, its gradient and its state."""
Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class Optimizer:
    """Holds the parameters, their state, and on the device the learning rates and the step count.

    `parameters` is a list of tensors, or of dicts that each have "params" and the settings that differ for those.
    """

    _untraced = ("_last_grads",)

    def __init__(self, parameters: Parameters, defaults: Mapping[str, Any], master_weights: bool) -> None:
        if not isinstance(master_weights, bool):
            raise TypeError(f"master_weights: got {master_weights!r}, wanted True or False")
        self._defaults, self._master_weights = dict(defaults), master_weights
        self.param_groups: tuple[ParamGroup, ...] = ()
        self.parameters: list[Tensor] = []
        self._groups: list[ParamGroup] = []  # this and the next two have an entry for each parameter
        self._state: list[State | None] = []
        self._last_grads: list[Any] = []
        given: list[Any] = [] if isinstance(parameters, Tensor) else list(parameters)
        for group in given if given and all(isinstance(each, Mapping) for each in given) else [{"params": given}]:
            self.add_param_group(group)
        if not self.parameters:
            raise ValueError("parameters: wanted a non-empty list of leaf tensors, such as model.parameters()")
        self._steps = tensor([0], int64, self.parameters[0].device)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more parameters from now on, with settings of their own."""
        if not isinstance(param_group, Mapping):
            raise TypeError(f"param_group: got {type(param_group).__name__}, wanted a dict that has 'params'")
        group = ParamGroup(param_group, self._defaults)
        every = [*self.parameters, *group.parameters]
        if len(set(every)) < len(every):
            raise ValueError(f"parameters: group {len(self.param_groups)} has one that is also in an earlier group")
        if len(devices := sorted({each.device for each in every})) > 1:
            raise ValueError(f"parameters: got tensors on {devices}, wanted one device")
        self._state += [None if each._is_frozen else self._new_state(each, group) for each in group.parameters]
        self.parameters += group.parameters
        self.param_groups += (group,)
        self._groups += [group] * len(group.parameters)
        self._last_grads += [None] * len(group.parameters)

    def _state_names(self, group: ParamGroup) -> tuple[str, ...]:
        raise NotImplementedError

    def _new_state(self, parameter: Tensor, group: ParamGroup) -> State:
        wide = compute_dtype(parameter.dtype)
        state = {
            name: tensor([0], int64, parameter.device) if name == "steps" else zeros_like(parameter, wide)
            for name in self._state_names(group)
        }
        if self._master_weights and parameter.dtype in HALVES:
            state["master"] = parameter.detach().astype(float32)
        return state

    @property
    def lr(self) -> float:
        """The learning rate, of the first group if there are several; set it between steps to follow a schedule."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        if len(self.param_groups) > 1 and len(rates := {group["lr"] for group in self.param_groups}) > 1:
            raise ValueError(f"lr: the groups have the rates {sorted(rates)}; set group['lr'] for each of param_groups")
        for group in self.param_groups:
            group["lr"] = value

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Update, in place, every parameter that has a gradient and is not frozen.

        A sparse gradient updates only its own rows: the others get no momentum and no decay in that step.
        """
        settle(self.parameters)
        grads = [None if each._is_frozen else each.grad for each in self.parameters]
        self._check_in_use(grads)
        # Dense gradients that need no reshard share one op call with the others of their group and placements.
        batches: dict[Any, list[Update]] = {}
        names = {group: set(self._state_names(group)) for group in self.param_groups}
        for index, (parameter, grad, group) in enumerate(zip(self.parameters, grads, self._groups, strict=True)):
            if grad is None:
                continue
            state, spec = self._state[index], parameter.spec
            if state is None or not state.keys() >= names[group]:
                with no_grad(), setting(recorder, None):  # it outlives any trace
                    state = self._state[index] = self._new_state(parameter, group) | (state or {})
            if spec.mesh.stage_axis is not None and any(each.mesh not in (None, spec.mesh) for each in state.values()):
                state = self._state[index] = _on_stage_of(parameter, state)
            is_ready = isinstance(grad, Tensor) and grad.spec.key == spec.key
            kind = (parameter.dtype, spec.mesh, spec.placements) if is_ready else index
            batches.setdefault((group, kind), []).append((parameter, grad, state))
        with no_grad():
            counts = [state["steps"] for batch in batches.values() for _, _, state in batch if "steps" in state]
            foreach(count_step_op, [(each,) for each in (self._steps, *counts)])
            for (group, _), batch in batches.items():
                self._update(group.rates[compute_dtype(batch[0][0].dtype)], batch, **group.settings)

    def _check_in_use(self, grads: list[Any]) -> None:
        """A parameter that got no new gradient may have been replaced in its model, which would then never learn."""
        marks = list(map(_mark, grads))
        last, is_traced = self._last_grads, recorder.get() is not None
        if not is_traced:
            self._last_grads = marks
            if None not in marks and not any(map(operator.eq, marks, last)):
                return
        trained = [index for index, each in enumerate(self.parameters) if not each._is_frozen]
        # In a trace, an old gradient cannot be told from a new one.
        idle = [index for index in trained if is_traced or marks[index] in (None, last[index])]
        lost = count_replaced([(self.parameters[index], grads[index] is None) for index in idle]) if idle else 0
        advice = "to(), parallelize() and assignment give a model new tensors, so make the optimizer afterwards"
        if lost and lost == len(trained):
            raise RuntimeError(f"step: the optimizer's parameters are no longer its model's; {advice}")
        if lost:
            warnings.warn(
                f"step: {lost} of the optimizer's parameters are no longer its model's; {advice}", stacklevel=3
            )
        elif trained and all(grad is None for grad in grads):
            warnings.warn("step: no parameter has a gradient; was backward called, and on this model?", stacklevel=3)

    def _update(self, rate: Tensor, batch: list[Update], **settings: Any) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """The step count and each parameter's state, by position. Settings such as `lr` are not part of it."""
        return self._named(self._state)

    def _named(self, states: Sequence[State | None]) -> dict[str, Tensor]:
        named = {"steps": self._steps}
        for index, state in enumerate(states):
            own = {"frozen": tensor([1], int64, self._steps.device)} if state is None else state
            named |= {f"{index}.{name}": value for name, value in own.items()}
        return named

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Nothing changes unless everything fits."""
        self._prepare_load(state)()

    def _prepare_load(self, stored: Mapping[str, Any]) -> Callable[[], None]:
        """Check `stored`, and return what loads it."""
        unmatched({}, stored)
        stored = self._with_todays_positions(stored)
        states = [
            None if f"{index}.frozen" in stored else self._new_state(each, group) if state is None else state
            for index, (each, group, state) in enumerate(zip(self.parameters, self._groups, self._state, strict=True))
        ]
        for index, (parameter, state) in enumerate(zip(self.parameters, states, strict=True)):
            # Format 1 has one step count for all, and no master weights.
            if state and "steps" in state and "steps" in stored:
                stored.setdefault(f"{index}.steps", stored["steps"])
            if state and "master" in state and f"{index}.master" not in stored:
                stored[f"{index}.master"] = parameter.detach().astype(float32)
            elif state is not None and "master" not in state and f"{index}.master" in stored:
                raise ValueError(f"state: it has {index}.master, wanted 16-bit parameters and master_weights=True")
        writes = checked_writes(self._named(states), stored)

        def load() -> None:
            write(writes)
            self._state[:] = states

        return load

    def _with_todays_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """When format 1 was written, `parameters()` left out the frozen ones, and those in dicts and nested lists."""
        parts = {name: str(name).partition(".") for name in stored}
        positions = {position for position, dot, _ in parts.values() if dot}
        is_later = any(key in ("frozen", "steps", "master") for _, _, key in parts.values())
        trained = [index for index, each in enumerate(self.parameters) if not each._is_frozen]
        found = [index for index in trained if not getattr(self.parameters[index]._listing, "is_nested", False)]
        listed = next((each for each in (trained, found) if positions == set(map(str, range(len(each))))), None)
        if is_later or not listed:
            return dict(stored)
        moved = {f"{listed[int(at)]}.{key}" if dot else at: stored[name] for name, (at, dot, key) in parts.items()}
        return moved | {f"{index}.frozen": [1] for index in range(len(self.parameters)) if index not in listed}


def _on_stage_of(parameter: Tensor, state: State) -> State:
    """An interleaved `Pipeline` moves parameters between stages, and their state follows."""
    mesh = parameter.spec.mesh
    with no_grad(), setting(recorder, None):
        return {
            name: value if value.mesh in (None, mesh) else shard(value, mesh, parameter.placements)
            for name, value in state.items()
        }


def _mark(grad: Any) -> tuple[int, int] | None:
    """Changes whenever a gradient is replaced or added to."""
    version = None if grad is None else (grad if isinstance(grad, Tensor) else grad._value)._version
    return None if version is None else (version.created, version.writes)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and L2 decay. `master_weights` is as in `AdamW`."""

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        weight_decay: float = 0,
        master_weights: bool = True,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}, master_weights)

    def _state_names(self, group: ParamGroup) -> tuple[str, ...]:
        return ("velocity",) if group.settings["momentum"] else ()

    def _update(self, rate: Tensor, batch: list[Update], **settings: Any) -> None:
        calls = [(rate, None, value, grad, state.get("velocity"), state.get("master")) for value, grad, state in batch]
        update(sgd_op, calls, **settings)


class AdamW(Optimizer):
    """Adam with decoupled weight decay. Each parameter counts its own steps.

    A 16-bit parameter has float32 moments and, with `master_weights`, a float32 copy that gets the updates: most are
    too small to change a 16-bit value by themselves.
    """

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        master_weights: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(parameters, defaults, master_weights)

    def _state_names(self, group: ParamGroup) -> tuple[str, ...]:
        return "mean", "square_mean", "steps"

    def _update(self, rate: Tensor, batch: list[Update], **settings: Any) -> None:
        calls = [
            (rate, state["steps"], parameter, grad, state["mean"], state["square_mean"], state.get("master"))
            for parameter, grad, state in batch
        ]
        (beta1, beta2), decay = settings["betas"], settings.get("weight_decay", 0.0)
        update(adamw_op, calls, beta1=beta1, beta2=beta2, epsilon=settings["eps"], weight_decay=decay)


class Adam(AdamW):
    """`AdamW` without weight decay."""

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        master_weights: bool = True,
    ) -> None:
        # With no such setting, since PyTorch's Adam would take a group's weight_decay for an L2 penalty.
        Optimizer.__init__(self, parameters, {"lr": lr, "betas": betas, "eps": eps}, master_weights)
