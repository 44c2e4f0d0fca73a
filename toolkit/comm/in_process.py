"""Collectives for a mesh whose shards all live in this process, made of visible copies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from toolkit.comm.base import Communicator, overlap
from toolkit.devices.arrays import Array, Window, window
from toolkit.devices.base import Device
from toolkit.dtypes import HALVES, float32
from toolkit.sharding import Mesh, Partial
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.reshard import Step
from toolkit.sharding.routes import Route


class InProcess(Communicator):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, range(mesh.size))

    def exchange(self, step: Step, device: Device, held: dict[int, Array], dtype: np.dtype) -> list[Array]:
        source, target = step.source, step.target
        placement = source.placements[step.dim]

        def receive(rank: int) -> Array:
            senders = self.mesh.group(rank, step.dim)
            parts = [overlap(held[sender], source, sender, target, rank) for sender in senders]
            if isinstance(placement, Partial):
                return reduced(device, parts, placement.reduce, dtype)
            joined = device.empty(target.region(rank)[1], dtype)
            for sender, part in zip(senders, parts, strict=True):
                device.copy(overlap(joined, target, rank, source, sender), part)
            return joined

        return self.each_distinct(target, receive)

    def follow(self, route: Route, device: Device, pieces: Sequence[Array], dtype: np.dtype) -> list[Array]:
        source, target, mesh = route.source, route.target, self.mesh
        rank_at = {member: rank for rank, member in enumerate(mesh.members)}

        def receive(own: int) -> Array:
            rank, joined = rank_at[target.mesh.members[own]], device.zeros(target.region(own)[1], dtype)
            for sender in dict.fromkeys(block.peer for block in route.incoming(rank)):
                piece = pieces[source.mesh.nearest(mesh, sender)]
                sent = (block for block in route.outgoing(sender) if block.peer == rank)
                received = (block for block in route.incoming(rank) if block.peer == sender)
                for out_of, into in zip(sent, received, strict=True):
                    device.copy(window(joined, into.start, into.shape), window(piece, out_of.start, out_of.shape))
            return joined

        return InProcess(target.mesh).each_distinct(target, receive)

    def exchange_rows(self, route: Exchange, device: Device, held: dict[int, Array], counts: np.ndarray) -> list[Array]:
        def rows_of(array: Array, first: int, count: int) -> Window:
            return window(array.reshape(-1), (first * array.shape[-1],), (count * array.shape[-1],))

        def receive(rank: int) -> Array:
            joined = device.zeros(route.target.region(rank)[1], held[rank].dtype)
            for sender in self.mesh.group(rank, route.dim):
                for source_row, target_row, rows in route.runs(counts, sender, rank):
                    device.copy(rows_of(joined, target_row, rows), rows_of(held[sender], source_row, rows))
            return joined

        return self.each_distinct(route.target, receive)


def reduced(device: Device, parts: Sequence[Window], reduce: str, dtype: np.dtype) -> Array:
    """The sum or max of the parts, in their order, rounded once."""
    shape, terms = parts[0].shape, parts[0].array.dtype
    # Two 16-bit terms are added in float32 by any kernel; more need a float32 total.
    widens = reduce == "sum" and terms in HALVES and (len(parts) > 2 or dtype != terms)
    total = device.zeros(shape, float32) if widens else device.clone(parts[0])
    for part in parts[0 if widens else 1 :]:
        device.accumulate(total, part.array if part.shape == part.array.shape else device.clone(part), reduce)
    if total.dtype == dtype:
        return total
    rounded = device.zeros(shape, dtype)
    device.accumulate(rounded, total)
    return rounded
