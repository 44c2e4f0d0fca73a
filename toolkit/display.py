"""The seam through which objects of every layer show richly in a notebook, without importing `toolkit.viz`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

renderers: list[Callable[[Any], Any]] = []
"""Functions from an object to a MIME bundle. The last one is used."""


class Displayable:
    __slots__ = ()

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return renderers[-1](self) if renderers else None
