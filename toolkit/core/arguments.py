"""Argument checks. Each error names the argument, what came and what was wanted."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.dtypes import FLOATS


def check_dtype(name: str, value: Any, wanted: np.dtype | Sequence[np.dtype] = FLOATS) -> None:
    """`value` is a tensor, a tensor type or None; by default it must be floating-point."""
    allowed = [wanted] if isinstance(wanted, np.dtype) else list(dict.fromkeys(wanted))
    if value is not None and value.dtype not in allowed:
        raise TypeError(f"{name}: got dtype {value.dtype}, wanted {' or '.join(map(str, allowed))}")


def check_shape(name: str, value: Any, *wanted: int | str) -> None:
    """A string, such as "tokens", names an axis of any length."""
    if value is None or value.shape == wanted:
        return
    pairs = zip(value.shape, wanted, strict=False)
    if len(value.shape) != len(wanted) or any(not isinstance(size, str) and got != size for got, size in pairs):
        raise ValueError(f"{name}: got shape {tuple(value.shape)}, wanted [{', '.join(map(str, wanted))}]")


def check_given(**values: Any) -> None:
    for name, value in values.items():
        if value is None:
            raise TypeError(f"{name}: got None, wanted a tensor")


def check_integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    if type(value) is int and least <= value <= most:  # abstract base classes are slow to ask
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}: got {value!r}, wanted a whole number")
    return int(check_number(name, value, least, most, kind="a whole number"))


def check_number(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf, kind: str = "a number"
) -> Any:
    if type(value) not in (int, float) and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name}: got {value!r}, wanted {kind}")
    if not least <= float(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name}: got {value!r}, wanted {kind} {bounds}")
    return value


def check_axis(name: str, axis: Any, ndim: int) -> int:
    """An axis counted from the front; a negative one counts from the back."""
    if type(axis) is int and -ndim <= axis < ndim:
        return axis % ndim
    if not -ndim <= check_integer(name, axis) < ndim:
        raise ValueError(f"{name}: got {axis}, wanted an axis of a tensor that has {ndim}")
    return int(axis) % ndim
