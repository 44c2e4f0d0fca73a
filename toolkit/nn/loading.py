"""Copies stored values into a model's or an optimizer's tensors: all of them, or none."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.core.creation import host_values
from toolkit.core.recording import recorder
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS

Writes = list[tuple[Tensor, Any]]


def unmatched(own: Mapping[str, Tensor], state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The names that are missing from `state`, and those that it has too many. One name is enough for a tied tensor."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state: got {type(state).__name__}, wanted a dict by name, such as tk.load(path) returns")
    covered = {id(value) for name, value in own.items() if name in state}
    missing = [name for name, value in own.items() if id(value) not in covered]
    return sorted(missing), sorted(str(name) for name in state if name not in own)


@no_grad()
def checked_writes(own: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool = True) -> Writes:
    """Each tensor with the values that it is to get. Whatever could go wrong is raised here."""
    kinds = zip(("missing", "unexpected"), unmatched(own, state), strict=True)
    problems = [f"{kind} {some(names)}" for kind, names in kinds if names and strict]
    targets = {name: target for name, target in own.items() if name in state}
    given = {name: _as_array(name, state[name], target) for name, target in targets.items()}
    if misfits := [f"{name} {fault}" for name in given if (fault := _misfit(given[name], targets[name]))]:
        problems.append(some(misfits))
    else:
        problems += _conflicts(targets, given)
    if problems and "random.seed" in state:
        raise ValueError("state: it is a file of save_checkpoint's; read it with tk.load_checkpoint(path, model)")
    if problems:
        raise ValueError(f"state: it does not fit: {'; '.join(problems)}")
    if lost := [name for name, value in given.items() if targets[name].device == "meta" and _has_values(value)]:
        warnings.warn(f"state: a tensor on 'meta' holds no values, so those of {some(lost)} are dropped", stacklevel=5)
    # A value may be one of the targets, as when two layers swap their weights.
    written = {target._version for target in targets.values()}
    return [
        (targets[name], value.clone() if isinstance(value, Tensor) and value._version in written else value)
        for name, value in given.items()
        if value is not targets[name]
    ]


@no_grad()
def write(writes: Writes) -> None:
    for target, values in writes:
        target.copy_(values)


def _has_values(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.device != "meta"


def _as_array(name: str, value: Any, target: Tensor) -> Any:
    """A tensor stays on its device, unless its values must be looked at."""
    if isinstance(value, Tensor) and (value.dtype == target.dtype or not _has_values(value) or recorder.get()):
        return value
    return host_values(value, name=f"state: {name}", python_floats=np.dtype(float))


def _misfit(value: Any, target: Tensor) -> str | None:
    if value.shape != target.shape:
        return f"is {value.shape}, wanted {target.shape}"
    if not _has_values(value) and _has_values(target):
        return "is on 'meta', and has no values"
    return None if isinstance(value, Tensor) else lossy_cast(value, target.dtype)


def lossy_cast(values: np.ndarray, dtype: np.dtype) -> str | None:
    """What a conversion would do to `values`, if that is more than rounding."""
    if values.dtype == dtype:
        return None
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        lost = np.isinf(converted) & ~np.isinf(values) if dtype in FLOATS else converted != values
    return f"has the value {values[lost].flat[0]}, which {dtype} cannot hold" if lost.any() else None


def _conflicts(targets: Mapping[str, Tensor], given: Mapping[str, Any]) -> list[str]:
    first_names: dict[Any, str] = {}
    found = []
    for name, target in targets.items():
        first = first_names.setdefault(target._version, name)
        pair = given[first], given[name]
        if pair[0] is not pair[1] and all(map(_has_values, pair)) and not recorder.get():
            one, other = (host_values(each, target.dtype).tobytes() for each in pair)
            if one != other:
                found.append(f"{first} and {name} are one tensor here, but have different values")
    return found


def some(names: list[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
