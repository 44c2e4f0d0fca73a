"""Plans a reshard: the cheapest chain of steps, each of which changes the placement on one mesh axis."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.sharding.placements import Partial, Placement, Replicate, Shard
from toolkit.sharding.spec import Spec, piece_bounds, split_bounds

_KINDS = {
    (Replicate, Shard): "slice",
    (Replicate, Partial): "make_partial",
    (Shard, Replicate): "all_gather",
    (Shard, Shard): "all_to_all",
    (Partial, Replicate): "all_reduce",
    (Partial, Shard): "reduce_scatter",
}
_LOCAL_KINDS = ("slice", "make_partial")


@dataclass(frozen=True)
class Step:
    """One change of placement on mesh axis `dim`."""

    kind: str
    dim: int
    source: Spec
    target: Spec

    @property
    def communicates(self) -> bool:
        return self.kind not in _LOCAL_KINDS and self.source.mesh.shape[self.dim] > 1

    @functools.cached_property
    def elements_sent(self) -> int:
        """Elements that leave one device for another, over the whole mesh, by a bandwidth-optimal algorithm."""
        if not self.communicates:
            return 0
        source, devices = self.source, self.source.mesh.shape[self.dim]
        copies = math.prod(
            size
            for size, placement in zip(source.mesh.shape, source.placements, strict=True)
            if not isinstance(placement, Shard)
        )
        held = math.prod(source.shape) * copies
        if self.kind == "all_gather":
            return held * (devices - 1)
        if self.kind == "all_to_all":
            return held - copies * self._elements_kept()
        return held // devices * (devices - 1) * (2 if self.kind == "all_reduce" else 1)

    def _elements_kept(self) -> int:
        """In an all-to-all, device i keeps the block where its old slice and its new slice cross."""
        whole = self.source.placed(self.dim, Replicate())
        devices = whole.mesh.shape[self.dim]
        axes = [spec.placements[self.dim].axis for spec in (self.source, self.target)]  # type: ignore[union-attr]

        def lengths(axis: int) -> list[int]:
            outer = split_bounds(whole.shape[axis], [whole.mesh.shape[dim] for dim in whole.splits[axis]])
            return [sum(piece_bounds(size, devices, index)[1] for _, size in outer) for index in range(devices)]

        rest = math.prod(size for axis, size in enumerate(whole.shape) if axis not in axes)
        return rest * sum(old * new for old, new in zip(*map(lengths, axes), strict=True))


@functools.lru_cache(maxsize=4096)
def plan_reshard(source: Spec, target: Spec) -> tuple[Step, ...]:
    """The steps that send the fewest elements; among those, the fewest collectives. Found by Dijkstra's search."""
    if (source.shape, source.mesh) != (target.shape, target.mesh):
        raise ValueError(f"target: got shape {target.shape} on {target.mesh}, wanted {source.shape} on {source.mesh}")
    tie_break = itertools.count()
    queue: list[tuple[tuple[int, int, int], int, Spec, tuple[Step, ...]]] = [((0, 0, 0), 0, source, ())]
    settled = set()
    while True:
        (elements, collectives, length), _, spec, steps = heapq.heappop(queue)
        if spec == target:
            return steps
        if spec in settled:
            continue
        settled.add(spec)
        for step in _steps_from(spec, target):
            cost = (elements + step.elements_sent, collectives + step.communicates, length + 1)
            heapq.heappush(queue, (cost, next(tie_break), step.target, (*steps, step)))


def _steps_from(spec: Spec, target: Spec) -> Iterator[Step]:
    # Splits nest in mesh order, so only the innermost split of a tensor axis can be added or undone.
    def innermost(dim: int, placement: Placement) -> bool:
        return not isinstance(placement, Shard) or dim >= max(spec.splits[placement.axis], default=-1)

    # Mesh axes before the first difference stay as they are; later ones may have to make way.
    first = next(dim for dim in range(spec.mesh.ndim) if spec.placements[dim] != target.placements[dim])
    for dim in range(first, spec.mesh.ndim):
        old = spec.placements[dim]
        choices = [target.placements[dim], Replicate(), *map(Shard, range(spec.ndim))]
        for new in dict.fromkeys(choices):
            kind = _KINDS.get((type(old), type(new)))
            mixes_reductions = isinstance(new, Partial) and any(spec.placements[other] != new for other in spec.partial)
            if kind and new != old and innermost(dim, old) and innermost(dim, new) and not mixes_reductions:
                yield Step(kind, dim, spec, spec.placed(dim, new))
