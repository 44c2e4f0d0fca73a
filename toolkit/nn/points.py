"""Reshard points: the places in a layer's `forward` at which a plan may move a value."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from toolkit.core.reshard import move_once, onto
from toolkit.core.tensor import Tensor
from toolkit.program.trees import flatten
from toolkit.sharding import Mesh, Replicate, Shard
from toolkit.sharding.mesh import common_mesh
from toolkit.sharding.placements import Placement

ENDS = ("input", "output")
"""The points that every layer has: its first argument, and its result or the first of its results."""
entered: ContextVar[set[int] | None] = ContextVar("entered", default=None)
"""In a pipeline's trace: the layers that have begun their stage. If one is called again, its weights travel instead."""


class Constraint(NamedTuple):
    mesh: Mesh
    placements: Mapping[str, Placement]
    """By mesh axis; the value stays as it is on the others."""
    reason: str
    is_default: bool = False
    """Whether it leaves alone a value that the user has put on a mesh."""


def constrained(value: Any, constraint: Constraint, layer: str) -> Any:
    mesh, wanted, reason, is_default = constraint
    if isinstance(value, tuple) and value and isinstance(value[0], Tensor):
        return getattr(value, "_make", tuple)([constrained(value[0], constraint, layer), *value[1:]])
    if not isinstance(value, Tensor):
        # A list or a dict may be changed in place by the layer or its caller, so it cannot be rebuilt.
        if is_default and isinstance(value, list | dict) and not _has_sharded(value):
            warnings.warn(
                f"{layer}: its first argument is a {type(value).__name__}, which is not split; shard what it holds",
                stacklevel=6,
            )
        if value is None or is_default or all(each == Replicate() for each in wanted.values()):
            return value
        raise TypeError(
            f"{layer}: the plan places a {type(value).__name__} ({reason}); "
            "wanted a tensor, or a tuple that starts with one"
        )
    if is_default and (value.mesh or not value.ndim):
        return value
    for placement in wanted.values():
        if isinstance(placement, Shard) and not -value.ndim <= placement.axis < value.ndim:
            raise ValueError(f"{layer}: the plan asks for {placement} ({reason}), but got shape {value.shape}")
    value = onto(value, common_mesh([mesh, value.mesh or mesh]) or mesh, layer, reason)
    target = value.spec
    for axis, placement in wanted.items():
        target = target.placed(target.mesh.dim(axis), placement)
    return value if target == value.spec else move_once(value, target, layer, reason)


def _has_sharded(tree: Any) -> bool:
    tensors: list[Tensor] = []
    flatten(tree, tensors)
    return any(each.mesh for each in tensors)
