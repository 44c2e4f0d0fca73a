"""The seam through which `toolkit.ops` gives `core` its ops, so that `core` need not import them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from toolkit.core.op import Op

Function = TypeVar("Function", bound=Callable[..., Any])

ops: dict[str, Op] = {}
"""Every op by name. A later op of the same name takes over, as when a notebook cell is run again."""
functions: dict[str, Callable[..., Any]] = {}
"""What Tensor's operators and methods call."""


def provides(name: str) -> Callable[[Function], Function]:
    """Register the function behind a Tensor method."""

    def register(function: Function) -> Function:
        functions[name] = function
        return function

    return register
