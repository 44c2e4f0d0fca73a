"""Where the operands lie while their length is split: other mesh axes keep their splits of the batch and the heads."""

from __future__ import annotations

from collections.abc import Sequence

from toolkit.core.reshard import move
from toolkit.core.tensor import Tensor
from toolkit.sharding import Mesh, Replicate, Shard, Spec
from toolkit.sharding.placements import Placement, Varying


def other_axes(mesh: Mesh, axis: str, operands: Sequence[Tensor]) -> list[Placement]:
    """For each mesh axis but `axis`, the first split of the batch or the heads among q, k and v."""
    specs = [each.spec.on(mesh) for each in operands]
    varying = {dim for spec in specs for dim in spec.varying}
    if mesh.dim(axis) in varying:
        raise ValueError(f"axis: got {axis!r}, along which q, k or v varies inside shard_map; wanted global tensors")

    def kept(dim: int) -> Placement:
        splits = (spec.placements[dim] for spec in specs if spec.placements[dim] in (Shard(0), Shard(2)))
        return Varying() if dim in varying else next(splits, Replicate())  # type: ignore[return-value]

    return [Replicate() if name == axis else kept(dim) for dim, name in enumerate(mesh.axis_names)]


def head_counts(mesh: Mesh, placements: Sequence[Placement]) -> list[int]:
    """The sizes of the mesh axes that split the heads, outermost first."""
    return [size for size, each in zip(mesh.shape, placements, strict=True) if each == Shard(2)]


def without_heads(placements: Sequence[Placement]) -> list[Placement]:
    return [Replicate() if each == Shard(2) else each for each in placements]


def placed(x: Tensor, mesh: Mesh, placements: Sequence[Placement], op: str, reason: str) -> Tensor:
    return move(x, Spec.from_placements(x.shape, mesh, placements), op, reason)
