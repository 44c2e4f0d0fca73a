"""What the results of `to_static`, `recompute` and `complete` have in common."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Wrapper:
    """Stands for a function, a method or a layer, whose attributes can be read and set through it."""

    _untraced: tuple[str, ...] = ("name",)
    """The wrapper's own attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"function: got {type(function).__name__}, wanted a function or a layer")
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.name = getattr(function, "__name__", type(unwrapped(function)).__name__)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._untraced or name.startswith("__") or not hasattr(self.__wrapped__, name):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)


def unwrapped(value: Any) -> Any:
    """The layer or function behind `to_static` and `recompute`; anything else as it is."""
    return unwrapped(value.__wrapped__) if isinstance(value, Wrapper) else value


def by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, in order, under the names that the function gives them."""
    inner = unwrapped(function)
    try:
        parameters = list(inspect.signature(getattr(inner, "forward", inner)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"argument{index}" for index in range(len(names), len(args))]
    return dict(**dict(zip(names, args, strict=False)), **kwargs)
