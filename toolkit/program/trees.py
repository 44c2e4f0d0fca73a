"""Takes nested arguments and results apart into tensors and a hashable layout, and puts them together again."""

from __future__ import annotations

import abc
import collections
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tensor import Tensor
from toolkit.program.object_state import slot_names
from toolkit.sharding import Mesh, Spec
from toolkit.sharding.placements import Placement

Layout = Any
"""None for a leaf, a `Fixed`, or (type, keys, children)."""
_EXACT = (type(None), bool, int, str, bytes, range, np.dtype, enum.Enum, Mesh, Spec, Placement)
_BY_TEXT = (float, complex, np.generic, slice)  # by text, 0.0 differs from -0.0 and a NaN equals itself


class AnyArray(abc.ABC):  # noqa: B024
    """For `isinstance`: a tensor, or an array of NumPy or another library."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic)


def identity(value: Any) -> Any:
    """Equal for two values only if a trace made with one serves the other."""
    if isinstance(value, _EXACT):
        return type(value), value
    return (type(value), repr(value)) if isinstance(value, _BY_TEXT) else id(value)


class Fixed:
    """Anything that is neither a tensor nor a container of them. It becomes part of the trace."""

    __slots__ = ("_identity", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._identity = value, identity(value)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._identity == other._identity


def flatten(tree: Any, leaves: list[Any], kinds: Any = Tensor) -> Layout:
    """Append the objects of those `kinds` to `leaves`, and return the rest."""
    if isinstance(tree, kinds):
        leaves.append(tree)
        return None
    kind = type(tree)
    keys: tuple[Any, ...] | None
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        keys, children = None, tree
    elif kind is dict or kind is collections.OrderedDict:
        keys, children = tuple(map(Fixed, tree)), tree.values()
    elif names := _field_names(tree):
        keys, children = names, [getattr(tree, name) for name in names]
    else:
        return Fixed(tree)
    return kind, keys, tuple([flatten(child, leaves, kinds) for child in children])


def unflatten(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    if type(layout) is Fixed:
        return layout.value
    kind, keys, children = layout
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    if issubclass(kind, dict):
        return kind(zip([key.value for key in keys], items, strict=True))
    record = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def leaf_names(layout: Layout, name: str) -> list[str]:
    """Dotted names for the leaves, such as "batch.ids" and "output.0"."""
    if layout is None or type(layout) is Fixed:
        return [name] * (layout is None)
    _, keys, children = layout
    labels = range(len(children)) if keys is None else [getattr(key, "value", key) for key in keys]
    return [
        found
        for label, child in zip(labels, children, strict=True)
        for found in leaf_names(child, f"{name}.{label}" if name else str(label))
    ]


def _field_names(value: Any) -> tuple[str, ...]:
    """The attributes of a plain record: a sparse gradient, or a dataclass that is not a layer."""
    is_record = isinstance(value, SelectedRows) or (dataclasses.is_dataclass(value) and not callable(value))
    if not is_record or isinstance(value, _EXACT):
        return ()
    return (*getattr(value, "__dict__", ()), *(name for name in slot_names(type(value)) if hasattr(value, name)))
