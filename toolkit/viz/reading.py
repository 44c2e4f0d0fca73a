"""Reads the objects that pictures are drawn from."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np

from toolkit.core.tensor import Tensor
from toolkit.sharding import Mesh, Spec
from toolkit.viz.style import elided


def values_of(value: Any) -> np.ndarray:
    """The global value. It is read in an empty context, so that no open ledger or profile counts the reading."""
    return contextvars.Context().run(value.numpy) if isinstance(value, Tensor) else np.asarray(value)


def spec_of(name: str, value: Any) -> Spec:
    if not isinstance(value, Tensor | Spec):
        raise TypeError(f"{name}: got {type(value).__name__}, wanted a Tensor or a Spec")
    return value.spec if isinstance(value, Tensor) else value


def check_type(name: str, value: Any, kind: type, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: got {type(value).__name__}, wanted {wanted}")


def mesh_name(mesh: Mesh) -> str:
    return ", ".join(f"{name}={size}" for name, size in zip(mesh.axis_names, mesh.shape, strict=True)) or "one device"


def numbering_of(mesh: Mesh) -> str | None:
    """A part of a mesh numbers its ranks from 0, as `Tensor.local` does."""
    if mesh.root is mesh:
        return None
    part = "submesh" if mesh.stage_axis is None else f"stage {mesh.chunk} along {mesh.stage_axis}"
    members = ", ".join("…" if at is None else str(mesh.members[at]) for at in elided(mesh.size, 9))
    return f"Numbered within this {part}. In the whole mesh they are devices {members}."
