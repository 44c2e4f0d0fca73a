"""Plans a reshard: the cheapest chain of steps, each of which changes the placement on one mesh axis."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import operator
from dataclasses import dataclass

from toolkit.sharding.mesh import Mesh
from toolkit.sharding.placements import Partial, Placement, Replicate, Shard
from toolkit.sharding.spec import Spec, piece_bounds, piece_runs

_KINDS = {
    (Replicate, Shard): "slice",
    (Replicate, Partial): "make_partial",
    (Shard, Replicate): "all_gather",
    (Shard, Shard): "all_to_all",
    (Partial, Replicate): "all_reduce",
    (Partial, Shard): "reduce_scatter",
}
_LOCAL_KINDS = ("slice", "make_partial", "vary")
Cost = tuple[int, ...]
"""Elements sent; then, to break ties: collectives, traffic on early mesh axes (whose links are slowest), and steps."""


@dataclass(frozen=True)
class Step:
    """One change of placement on mesh axis `dim`."""

    kind: str
    dim: int
    source: Spec
    target: Spec

    @property
    def mesh(self) -> Mesh:
        return self.source.mesh

    @property
    def communicates(self) -> bool:
        return self.kind not in _LOCAL_KINDS and self.source.mesh.shape[self.dim] > 1

    @property
    def adds(self) -> bool:
        return self.communicates and self.source.placements[self.dim] == Partial("sum")

    def bytes_sent(self, itemsize: int, result_itemsize: int) -> int:
        """Over the whole mesh. An all-reduce sends terms in its first half, and their sums in its second."""
        if self.kind == "all_reduce":
            return self.elements_sent // 2 * (itemsize + result_itemsize)
        return self.elements_sent * itemsize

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
        rest = math.prod(size for axis, size in enumerate(whole.shape) if axis not in axes)
        return rest * sum(
            old_times * new_times * _crossings(old, new, devices)
            for (old, old_times), (new, new_times) in itertools.product(*map(whole.shard_lengths, axes))
        )


@functools.lru_cache(maxsize=4096)
def _crossings(first: int, second: int, devices: int) -> int:
    """The sum, over devices, of the product of a device's pieces of two lengths."""
    runs = piece_runs(first, devices), piece_runs(second, devices)
    edges = sorted({0, *(edge for each in runs for edge in itertools.accumulate(times for _, times in each))})
    return sum(
        (stop - start) * piece_bounds(first, devices, start)[1] * piece_bounds(second, devices, start)[1]
        for start, stop in itertools.pairwise(edges)
    )


@functools.lru_cache(maxsize=4096)
def plan_reshard(source: Spec, target: Spec) -> tuple[Step, ...]:
    """The steps that send the fewest elements; among those, the fewest collectives. Found by Dijkstra's search.

    A mesh axis that is placed alike at both ends takes no part, unless its split is nested in one that changes.
    """
    if (source.shape, source.mesh) != (target.shape, target.mesh):
        raise ValueError(f"target: got shape {target.shape} on {target.mesh}, wanted {source.shape} on {source.mesh}")
    if source.varying != target.varying:
        return _plan_varying(source, target)
    movable = _movable_dims(source, target)
    tie_break = itertools.count()
    best: dict[Spec, Cost] = {source: (0, 0, 0, 0)}
    queue: list[tuple[Cost, int, Spec, tuple[Step, ...]]] = [(best[source], next(tie_break), source, ())]
    while True:
        cost, _, spec, steps = heapq.heappop(queue)
        if spec == target:
            return steps
        if cost > best[spec]:
            continue
        for dim in movable:
            wanted = target.placements[dim]
            for step, added in _steps_from(spec, dim, wanted if isinstance(wanted, Partial) else None):
                total = tuple(map(operator.add, cost, added))
                if step.target not in best or total < best[step.target]:
                    best[step.target] = total
                    heapq.heappush(queue, (total, next(tie_break), step.target, (*steps, step)))


def _plan_varying(source: Spec, target: Spec) -> tuple[Step, ...]:
    """What all devices hold can become each one's own; the way back takes a collective, which the user must choose."""
    if lost := [source.mesh.axis_names[dim] for dim in source.varying if dim not in target.varying]:
        raise ValueError(
            f"a tensor {source} differs between the devices along {lost[0]!r}, so it has no global value; "
            "use tk.collectives.psum or all_gather, or return it from shard_map"
        )
    dim = next(dim for dim in target.varying if dim not in source.varying)
    shared = target.placed(dim, Replicate())
    return (*plan_reshard(source, shared), Step("vary", dim, shared, target))


def _movable_dims(source: Spec, target: Spec) -> list[int]:
    movable: list[int] = []
    for dim, (old, new) in enumerate(zip(source.placements, target.placements, strict=True)):
        in_the_way = isinstance(old, Shard) and any(
            old in (source.placements[outer], target.placements[outer]) for outer in movable
        )
        if old != new or in_the_way:
            movable.append(dim)
    return movable


@functools.lru_cache(maxsize=8192)
def _steps_from(spec: Spec, dim: int, partial: Partial | None) -> list[tuple[Step, Cost]]:
    """The steps on one mesh axis, with their costs. `partial` is the one that it may become."""
    sizes, old = spec.mesh.shape, spec.placements[dim]

    # Splits nest in mesh order, so only the innermost split of a tensor axis can be added or undone.
    def innermost(placement: Placement) -> bool:
        inner = spec.splits[placement.axis] if isinstance(placement, Shard) and sizes[dim] > 1 else ()
        return all(other <= dim or sizes[other] == 1 for other in inner)

    choices: list[Placement] = [Replicate(), *map(Shard, range(spec.ndim))]
    if partial and all(spec.placements[other] == partial for other in spec.partial):
        choices.append(partial)
    steps = [
        Step(_KINDS[type(old), type(new)], dim, spec, spec.placed(dim, new))
        for new in (choices if innermost(old) else [])
        if (type(old), type(new)) in _KINDS and new != old and innermost(new)
    ]
    return [(step, (step.elements_sent, step.communicates, -dim * step.elements_sent, 1)) for step in steps]
