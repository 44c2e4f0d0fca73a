"""Routes: blocks that go from one device to another along a mesh axis, at sizes that are known in advance."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from toolkit.sharding.mesh import Mesh
from toolkit.sharding.placements import Shard
from toolkit.sharding.spec import Spec


class Leg(NamedTuple):
    """From one position on the mesh axis to another. Without a `length`, the whole piece goes."""

    sender: int
    receiver: int
    source_start: int = 0
    target_start: int = 0
    length: int | None = None


class Block(NamedTuple):
    """Part of a rank's piece, and the rank of `Route.mesh` that it goes to or comes from."""

    peer: int
    start: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Route:
    """Every group along mesh axis `dim` takes the same `legs`. What no leg fills is zero, and none is filled twice.

    Like a reshard's step, it has a `kind`, a `source` and a `target`. Those two may lie on different stages of `mesh`.
    """

    kind: str
    dim: int
    source: Spec
    target: Spec
    legs: tuple[Leg, ...]
    axis: int = 0
    """The tensor axis that the legs' starts and lengths refer to."""
    adds = False

    @property
    def mesh(self) -> Mesh:
        return self.source.mesh.whole

    @functools.cached_property
    def communicates(self) -> bool:
        return any(leg.sender != leg.receiver for leg in self.legs)

    def outgoing(self, rank: int) -> list[Block]:
        """What a rank of `mesh` sends, itself included, in the order in which each peer's `incoming` has it."""
        group, own = self.mesh.group(rank, self.dim), self.mesh.coordinates(rank)[self.dim]
        legs = (leg for leg in self.legs if leg.sender == own)
        return [self._block(self.source, rank, group[leg.receiver], leg.source_start, leg.length) for leg in legs]

    def incoming(self, rank: int) -> list[Block]:
        group, own = self.mesh.group(rank, self.dim), self.mesh.coordinates(rank)[self.dim]
        legs = (leg for leg in self.legs if leg.receiver == own)
        return [self._block(self.target, rank, group[leg.sender], leg.target_start, leg.length) for leg in legs]

    def _block(self, spec: Spec, rank: int, peer: int, first: int, length: int | None) -> Block:
        shape = list(spec.region(spec.mesh.nearest(self.mesh, rank))[1])
        start = [0] * len(shape)
        if length is not None:
            start[self.axis], shape[self.axis] = first, length
        return Block(peer, tuple(start), tuple(shape))

    def bytes_sent(self, itemsize: int, result_itemsize: int) -> int:
        """Over the whole mesh."""
        return self.elements_sent * itemsize

    @functools.cached_property
    def elements_sent(self) -> int:
        source = self.source
        others = [(size, source.placements[dim]) for dim, size in enumerate(self.mesh.shape) if dim != self.dim]
        held = math.prod(source.shape) * math.prod(size for size, each in others if not isinstance(each, Shard))
        shards = source.mesh.shape[self.dim] if isinstance(source.placements[self.dim], Shard) else 1
        return sum(
            held // shards if leg.length is None else held // max(source.shape[self.axis], 1) * leg.length
            for leg in self.legs
            if leg.sender != leg.receiver
        )

    def backwards(self, source: Spec, target: Spec) -> Route:
        """The way of the gradient, if no block goes to two places."""
        legs = (Leg(leg.receiver, leg.sender, leg.target_start, leg.source_start, leg.length) for leg in self.legs)
        return Route(self.kind, self.dim, source, target, tuple(legs), self.axis)


def permutation(spec: Spec, dim: int, pairs: Iterable[tuple[int, int]]) -> Route:
    """Whole pieces, which must be of one size, go from the first of each pair of positions to the second."""
    return Route("ppermute", dim, spec, spec, tuple(Leg(*pair) for pair in pairs))


@functools.lru_cache(maxsize=4096)
def from_stage(source: Spec, mesh: Mesh) -> Route:
    """A send to another stage, or a broadcast if `mesh` is that of all the stages."""
    dim = mesh.dim(source.mesh.stage_axis or "")
    stages = mesh.whole.shape[dim]
    receivers = range(stages) if mesh.stage_axis is None else [mesh.chunk % stages]
    legs = tuple(Leg(source.mesh.chunk % stages, receiver) for receiver in receivers)
    return Route("broadcast" if mesh.stage_axis is None else "send", dim, source, source.on(mesh), legs)
