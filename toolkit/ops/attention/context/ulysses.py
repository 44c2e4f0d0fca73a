"""Ulysses (Jacobs et al., 2023): all-to-alls trade the split of the length for a split of the heads, and back."""

from __future__ import annotations

from typing import Any

from toolkit.core.reshard import move, onto
from toolkit.core.tensor import Tensor
from toolkit.ops.attention.context.active import mesh_with
from toolkit.ops.attention.context.heads import repeated_for
from toolkit.ops.attention.context.placement import head_counts, other_axes, placed
from toolkit.ops.attention.op import attend_plainly
from toolkit.sharding import Shard

NAME = "ulysses_attention"


def attend_by_heads(axis: str, q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, **attrs: Any) -> Any:
    home = mesh = mesh_with(axis, q, k, v)
    assert home is not None and mesh is not None
    if Shard(2) in other_axes(home, axis, (q, k, v))[home.dim(axis) :]:
        # Splits nest in mesh order, and an all-to-all can add only the innermost.
        mesh = home[[*(name for name in home.axis_names if name != axis), axis]]
    dim, by_head = mesh.dim(axis), other_axes(mesh, axis, (q, k, v))
    by_head[dim] = Shard(2)
    k, v = (repeated_for(each, q.shape[2], head_counts(mesh, by_head)) for each in (k, v))
    q, k, v = (placed(each, mesh, by_head, NAME, "a device takes every token of its heads") for each in (q, k, v))

    def by_token(x: Tensor, length_axis: int) -> Tensor:
        reason = "a device takes back its own tokens"
        x = move(x, x.spec.placed(x.spec.mesh.dim(axis), Shard(length_axis)), NAME, reason)
        return onto(x, home, NAME, reason)

    found = attend_plainly(q, k, v, *others, **attrs)
    return (by_token(found[0], 1), by_token(found[1], 2)) if isinstance(found, tuple) else by_token(found, 1)
