"""Optimizers. Their state is placed like the parameters, so sharding a parameter shards its state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from toolkit.core.arguments import check_number
from toolkit.core.creation import tensor
from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.devices.dtypes import compute_dtype, int64
from toolkit.nn.module import load_tensors
from toolkit.ops.activations.op import sqrt
from toolkit.ops.clip.op import clip_op, sum_of_squares_op
from toolkit.ops.memory.op import zeros_like
from toolkit.ops.optimizers.op import adamw_op, count_step_op, sgd_op
from toolkit.ops.sparse_optimizers.op import update


class Optimizer:
    """Holds the parameters, their state, and on the device the learning rate and the step count."""

    _untraced = ("_lr",)  # a traced step reads the copy on the device

    def __init__(self, parameters: Iterable[Tensor], lr: float, state_names: tuple[str, ...]) -> None:
        self.parameters = (
            [] if isinstance(parameters, Tensor) else list({id(each): each for each in parameters}.values())
        )
        if not self.parameters or not all(isinstance(each, Tensor) and each._node is None for each in self.parameters):
            raise ValueError("parameters: wanted a non-empty list of leaf tensors, such as model.parameters()")
        devices = sorted({each.device for each in self.parameters})
        if len(devices) > 1:
            raise ValueError(f"parameters: got tensors on {devices}, wanted one device")
        self._lr = check_number("lr", lr, least=0)
        dtypes = {compute_dtype(each.dtype) for each in self.parameters}
        self._rates = {dtype: tensor([lr], dtype, devices[0]) for dtype in dtypes}
        self._steps = tensor([0], int64, devices[0])
        self._state = [
            {name: zeros_like(each, compute_dtype(each.dtype)) for name in state_names} for each in self.parameters
        ]

    @property
    def lr(self) -> float:
        """The learning rate; set it between steps to follow a schedule."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = check_number("lr", value, least=0)
        for rate in self._rates.values():
            rate.copy_(np.array([value]))

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Update, in place, every parameter that has a gradient.

        A sparse gradient updates only its own rows: the others get no momentum and no decay in that step.
        """
        with no_grad():
            count_step_op(self._steps)
            for parameter, state in zip(self.parameters, self._state, strict=True):
                if parameter.grad is not None:
                    self._update(self._rates[compute_dtype(parameter.dtype)], parameter, state)

    def _update(self, rate: Tensor, parameter: Tensor, state: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """The step count and each parameter's state, by position. Settings such as `lr` are not part of it."""
        named = {f"{index}.{name}": value for index, state in enumerate(self._state) for name, value in state.items()}
        return {"steps": self._steps, **named}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_tensors(self.state_dict(), state)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and L2 decay."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-3, momentum: float = 0, weight_decay: float = 0
    ) -> None:
        self._settings = {
            "momentum": float(check_number("momentum", momentum, 0, 1)),
            "weight_decay": float(check_number("weight_decay", weight_decay, least=0)),
        }
        super().__init__(parameters, lr, ("velocity",) if momentum else ())

    def _update(self, rate: Tensor, parameter: Tensor, state: dict[str, Tensor]) -> None:
        update(sgd_op, rate, None, parameter, parameter.grad, state.get("velocity"), **self._settings)


class AdamW(Optimizer):
    """Adam with decoupled weight decay. Moments are float32 for 16-bit parameters; there is one step count for all."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas: got {betas}, wanted two numbers from 0 up to, but not including, 1")
        self._settings = {
            "beta1": float(betas[0]),
            "beta2": float(betas[1]),
            "epsilon": float(check_number("eps", eps, least=0)),
            "weight_decay": float(check_number("weight_decay", weight_decay, least=0)),
        }
        super().__init__(parameters, lr, ("mean", "square_mean"))

    def _update(self, rate: Tensor, parameter: Tensor, state: dict[str, Tensor]) -> None:
        update(adamw_op, rate, self._steps, parameter, parameter.grad, *state.values(), **self._settings)


class Adam(AdamW):
    """`AdamW` without weight decay."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay=0)


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients so that their joint 2-norm is at most `max_norm`, and return the norm that they had.

    Nothing is read back from the device. The repeated rows of a sparse gradient are summed first.
    """
    limit = float(check_number("max_norm", max_norm, least=0))
    given = [parameters] if isinstance(parameters, Tensor) else list({id(each): each for each in parameters}.values())
    for each in given:
        if not isinstance(each, Tensor):
            raise TypeError(f"parameters: got {type(each).__name__}, wanted tensors such as model.parameters()")
    with no_grad():
        grads = [_scalable_gradient(each) for each in given if each.grad is not None]
        if not grads:
            return tensor(0.0, device=given[0].device if given else None)
        # Sums that are placed alike are added first, so the collectives do not grow with the number of parameters.
        alike: dict[Any, list[Tensor]] = {}
        for squares in map(sum_of_squares_op, grads):
            alike.setdefault(squares.spec, []).append(squares)
        norm = sqrt(reduce(add, (reduce(add, terms) for terms in alike.values())))
        for grad in grads:
            clip_op(grad, norm.astype(compute_dtype(grad.dtype)), max_norm=limit)
    return norm


def _scalable_gradient(parameter: Tensor) -> Tensor:
    """The tensor to scale in place. A `SelectedRows` may share its memory, so the parameter gets a copy of its own."""
    if not isinstance(parameter.grad, SelectedRows):
        return parameter.grad
    merged = parameter.grad.merge()
    parameter.grad = merged._with(_value=merged._value.clone())
    return parameter.grad._value
