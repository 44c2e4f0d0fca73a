"""The `context_parallel` block that is open, if any: the seam through which plain attention reaches this folder."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from toolkit.core.recording import recorder
from toolkit.core.tensor import Tensor
from toolkit.sharding.mesh import Mesh, common_mesh


class Scope(NamedTuple):
    axis: str
    is_zigzag: bool
    attend: Callable[..., Any]
    """Takes q, k, v, the mask, the random key, the two segment ids, and the attributes of `varlen_attention`."""
    description: str
    trace: object
    """The recorder under which the block was opened."""


open_scope: ContextVar[Scope | None] = ContextVar("context_parallel", default=None)


class _Ambient:
    @property
    def context_parallel(self) -> str | None:
        return scope.description if (scope := open_scope.get()) else None


_ambient = _Ambient()


def mesh_with(axis: str, *tensors: Tensor) -> Mesh | None:
    """Where these tensors meet, if that mesh has the axis."""
    meshes = [each.mesh for each in tensors if each.mesh is not None]
    mesh = common_mesh(meshes) if meshes else None
    return mesh if mesh is not None and axis in mesh.axis_names else None


def scope_for(*operands: Tensor, is_decoding: bool = False) -> Scope | None:
    """The open block, if it applies to attention on these q, k and v."""
    scope, tracing = open_scope.get(), recorder.get()
    if tracing and (scope is None or scope.trace is not tracing):
        tracing.read_setting(_ambient, "context_parallel")  # a call in another block needs another trace
    if scope is None:
        return None
    mesh = mesh_with(scope.axis, *operands)
    if scope.is_zigzag and (mesh is None or is_decoding):
        cause = "decodes, or has more or fewer keys than queries" if mesh else f"lies on no mesh with {scope.axis!r}"
        raise ValueError(f"is_zigzag: only the ring reads tokens in that order, and this attention {cause}")
    if mesh is None or is_decoding or mesh.shape[mesh.dim(scope.axis)] == 1:
        return None
    return scope if all(each.size for each in operands) else None
