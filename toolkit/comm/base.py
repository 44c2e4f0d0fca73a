"""The interface to collectives, and the two reshard steps that need no communication."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.devices.arrays import Array, Window, window
from toolkit.devices.base import Device
from toolkit.sharding import Mesh, Partial, Spec
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.reshard import Step
from toolkit.sharding.routes import Route


@functools.lru_cache(maxsize=8192)
def overlap_slices(held: Spec, holder: int, wanted: Spec, wanter: int) -> tuple[slice, ...]:
    """The index, in `holder`'s piece, of what also lies in the block of `wanter` under another Spec."""
    found = []
    for own, other in zip(held.slices(holder), wanted.slices(wanter), strict=True):
        start = max(own.start, other.start)
        found.append(slice(start - own.start, max(min(own.stop, other.stop), start) - own.start))
    return tuple(found)


def overlap(array: Array, held: Spec, holder: int, wanted: Spec, wanter: int) -> Window:
    """That part of `holder`'s array."""
    index = overlap_slices(held, holder, wanted, wanter)
    return window(array, [each.start for each in index], [each.stop - each.start for each in index])


class Transfer(NamedTuple):
    """One tensor's part in a collective: the arguments of `Communicator.run`."""

    step: Step | Route
    pieces: Sequence[Array]
    dtype: np.dtype


Flight = Callable[[], list[list[Array]]]
"""Gives the pieces of each transfer that was started, ready for the device's later work. It is called at most once."""


class Communicator(ABC):
    """Moves the pieces of a tensor. A list of pieces has one for each of `ranks`; replicas share one array."""

    def __init__(self, mesh: Mesh, ranks: Sequence[int]) -> None:
        self.mesh = mesh
        self.ranks = tuple(ranks)
        """The ranks that this process plays."""

    def each_distinct(self, spec: Spec, make: Callable[[int], Array]) -> list[Array]:
        """Pieces for `spec`, calling ``make(rank)`` once for each set of replicas."""
        made: dict[int, Array] = {}
        for rank in self.ranks:
            if spec.owner(rank) not in made:
                made[spec.owner(rank)] = make(rank)
        return [made[spec.owner(rank)] for rank in self.ranks]

    def run(self, step: Step | Route, device: Device, pieces: Sequence[Array], dtype: np.dtype) -> list[Array]:
        """Carry out one step of a reshard. The result shares no memory with `pieces`.

        It has `dtype`, which only a step that adds may change: between 16 bits and float32.
        """
        if isinstance(step, Route):
            return self.follow(step, device, pieces, dtype)
        held = dict(zip(self.ranks, pieces, strict=True))
        if step.communicates:
            return self.exchange(step, device, held, dtype)

        def keep(rank: int) -> Array:
            if step.target.placements[step.dim] == Partial("sum") and self.mesh.coordinates(rank)[step.dim] > 0:
                return device.zeros(held[rank].shape, held[rank].dtype)
            return device.clone(overlap(held[rank], step.source, rank, step.target, rank))

        return self.each_distinct(step.target, keep)

    def start(self, device: Device, bucket: Sequence[Transfer]) -> Flight:
        """Begin transfers that communicate, and have one kind, mesh axis, reduction and pair of dtypes.

        The caller may then write to their pieces, or drop them. A flight that is never called completes all the same.
        """
        results = [self.run(step, device, pieces, dtype) for step, pieces, dtype in bucket]
        return lambda: results

    def overlaps(self, device: Device) -> bool:
        """Whether what `start` begins goes on beside the device's kernels."""
        return False

    def share(self, doing: str, values: list[Any]) -> list[Any]:
        """From a small Python value for each of `ranks`, one for each rank of the mesh."""
        return values

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.share("waits for the other ranks", [None] * len(self.ranks))

    def check_now(self, device: Device) -> None:
        """After an op that can report a bad value: if one rank's kernel did, every rank raises."""
        device.check_now()

    def agree(self, doing: str, device: Device) -> None:
        """Wait for the device, and check that every rank is about to do the same."""
        device.synchronize()

    @abstractmethod
    def exchange_rows(self, route: Exchange, device: Device, held: dict[int, Array], counts: np.ndarray) -> list[Array]:
        """An uneven all-to-all. Rows that nothing fills are zeros."""

    @abstractmethod
    def exchange(self, step: Step, device: Device, held: dict[int, Array], dtype: np.dtype) -> list[Array]:
        """An all-gather, all-to-all, all-reduce or reduce-scatter, given the piece of each of `ranks`."""

    @abstractmethod
    def follow(self, route: Route, device: Device, pieces: Sequence[Array], dtype: np.dtype) -> list[Array]:
        """Point-to-point moves. `pieces` and the result are for the `local_ranks` of the source's and target's mesh."""
