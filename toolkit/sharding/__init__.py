"""Meshes, placements, sharding rules and reshard plans. Pure Python: nothing here touches an array."""

from toolkit.sharding.mesh import Mesh
from toolkit.sharding.placements import Partial, Replicate, Shard
from toolkit.sharding.rules import einsum_rule
from toolkit.sharding.spec import Spec

__all__ = ["Mesh", "Partial", "Replicate", "Shard", "Spec", "einsum_rule"]


def __dir__() -> list[str]:
    return __all__
