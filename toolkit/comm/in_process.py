"""Collectives for a mesh whose shards all live in this process, made of visible copies."""

from __future__ import annotations

from toolkit.comm.base import Communicator, overlap
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.sharding import Mesh, Partial
from toolkit.sharding.reshard import Step


class InProcess(Communicator):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, range(mesh.size))

    def exchange(self, step: Step, device: Device, held: dict[int, Array]) -> list[Array]:
        source, target = step.source, step.target
        placement = source.placements[step.dim]

        def receive(rank: int) -> Array:
            senders = self.mesh.group(rank, step.dim)
            parts = [overlap(held[sender], source, sender, target, rank) for sender in senders]
            if isinstance(placement, Partial):
                total = device.clone(parts[0])
                for part in parts[1:]:
                    addend = part.array if part.shape == part.array.shape else device.clone(part)
                    device.accumulate(total, addend, placement.reduce)
                return total
            joined = device.empty(target.region(rank)[1], held[rank].dtype)
            for sender, part in zip(senders, parts, strict=True):
                device.copy(overlap(joined, target, rank, source, sender), part)
            return joined

        return self.each_distinct(target, receive)
