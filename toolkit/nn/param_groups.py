"""`ParamGroup`: some of an optimizer's parameters, and their settings."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from toolkit.core.arguments import check_number
from toolkit.core.creation import tensor
from toolkit.core.recording import recorder
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype


def _betas(name: str, betas: Any) -> tuple[float, ...]:
    if np.shape(betas) != (2,) or not all(0 <= check_number(name, beta) < 1 for beta in betas):
        raise ValueError(f"{name}: got {betas}, wanted two numbers from 0 up to, but not including, 1")
    return tuple(map(float, betas))


def _not_negative(name: str, value: Any) -> float:
    return float(check_number(name, value, least=0))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "betas": _betas,
    "eps": _not_negative,
    "momentum": lambda name, value: float(check_number(name, value, 0, 1)),
    "weight_decay": _not_negative,
}
_OPTIONS = (*_CHECKS, "lr", "params", "amsgrad", "dampening", "learning_rate", "master_weights", "maximize", "nesterov")
"""A key that is or resembles one of these is meant to have an effect, so it is not kept as a mere note."""


def distinct_leaves(parameters: Iterable[Tensor]) -> list[Tensor]:
    found = list({id(each): each for each in parameters}.values())
    if not all(isinstance(each, Tensor) and each._node is None for each in found):
        raise ValueError("parameters: wanted a non-empty list of leaf tensors, such as model.parameters()")
    return found


class ParamGroup(MutableMapping[str, Any]):
    """As in PyTorch: "params", "lr", the optimizer's other settings, and any notes of your own, such as a name."""

    _untraced = ("_lr", "_notes")  # a traced step reads the learning rate on the device
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        if "params" not in given:
            raise ValueError(f"parameters: got a group with the keys {list(given)}, wanted one that has 'params'")
        listed = given["params"]
        self.parameters = tuple(distinct_leaves([listed] if isinstance(listed, Tensor) else listed))
        kinds = dict.fromkeys((compute_dtype(each.dtype), each.device) for each in self.parameters)
        self.rates = {dtype: tensor([0], dtype, device) for dtype, device in kinds}
        self.settings: dict[str, Any] = {name: None for name in defaults if name != "lr"}
        self._lr: float = 0
        self._notes: dict[str, Any] = {}
        self.update({name: value for name, value in {**defaults, **given}.items() if name != "params"})

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return self.parameters
        if name in self.settings:
            return self.settings[name]
        field, tracing = "_lr" if name == "lr" else "_notes", recorder.get()
        value = tracing.read_setting(self, field) if tracing else getattr(self, field)
        return value if name == "lr" else value[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.settings:
            if (checked := _CHECKS[name](name, value)) != self.settings[name]:  # an equal tuple keeps its trace
                self.settings[name] = checked
        elif name == "lr":
            self._set("_lr", check_number("lr", value, least=0))
            for rate in self.rates.values():
                rate.copy_(np.array([value]))
        elif difflib.get_close_matches(str(name), _OPTIONS, cutoff=0.8):
            raise ValueError(f"{name}: it cannot be set for a group; wanted one of lr, {', '.join(self.settings)}")
        else:
            self._set("_notes", {**self._notes, name: value})

    def _set(self, field: str, value: Any) -> None:
        if tracing := recorder.get():
            tracing.write_setting(self, field, value)
        else:
            setattr(self, field, value)

    def __delitem__(self, name: str) -> None:
        if name not in self._notes:
            raise KeyError(f"{name}: only a note of your own can be taken out of a group")
        self._set("_notes", {key: value for key, value in self._notes.items() if key != name})

    def __iter__(self) -> Iterator[str]:
        return iter(("params", "lr", *self.settings, *self._notes))

    def __len__(self) -> int:
        return 2 + len(self.settings) + len(self._notes)

    def __repr__(self) -> str:
        return repr({**self, "params": f"<{len(self.parameters)} tensors>"})
