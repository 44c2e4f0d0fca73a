"""Collectives for a mesh with one MPI rank for each device: which blocks go to whom, in which process group."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.comm import agreement
from toolkit.comm.backends import backend, checks_agreement, process_group
from toolkit.comm.base import Communicator, Flight, Transfer, overlap
from toolkit.comm.job import job
from toolkit.comm.limits import within_limit
from toolkit.comm.packing import Parts, buffer_for, counts_of, pack, unpack
from toolkit.comm.process_group import ProcessGroup
from toolkit.devices.arrays import Array, Window, window
from toolkit.devices.base import Device
from toolkit.sharding import Mesh
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.reshard import Step
from toolkit.sharding.routes import Route


class Distributed(Communicator):
    def __init__(self, mesh: Mesh) -> None:
        if job().size != mesh.root.size:
            raise ValueError(
                f"mesh: got {mesh}, which has {mesh.size} devices, in a job of {job().size}; "
                f"wanted one rank for each device, so start it with mpiexec -n {mesh.size}"
            )
        super().__init__(mesh, [rank for rank, member in enumerate(mesh.members) if member == job().rank])

    def check_now(self, device: Device) -> None:
        if self.mesh.stage_axis is None and checks_agreement(device):
            agreement.agree(self.mesh.members, "looks for a kernel's error", device.check_now)
        else:
            job().unchecked.add(device)

    def share(self, doing: str, values: list[Any]) -> list[Any]:
        """The other stages take part, since they too must learn what lies on this one."""
        shared = agreement.share(self.mesh.whole.members, doing, values[0] if values else None, job().check_devices)
        return [shared[member] for member in self.mesh.members]

    def agree(self, doing: str, device: Device) -> None:
        """A stage leaves a kernel's error in the record until all stages meet, so that they raise it together."""
        job().unchecked.add(device)
        if self.ranks and checks_agreement(device):
            agreement.agree(self.mesh.members, doing, (lambda: None) if self.mesh.stage_axis else job().check_devices)

    def overlaps(self, device: Device) -> bool:
        return backend(device).overlaps

    def _along(self, dim: int) -> tuple[int, ...]:
        return tuple(self.mesh.members[rank] for rank in self.mesh.group(self.ranks[0], dim))

    def exchange(self, step: Step, device: Device, held: dict[int, Array], dtype: np.dtype) -> list[Array]:
        return self._start(device, [Transfer(step, list(held.values()), dtype)], may_alias=True)()[0]

    def follow(self, route: Route, device: Device, pieces: Sequence[Array], dtype: np.dtype) -> list[Array]:
        transfer = Transfer(route, pieces, dtype)
        if route.communicates:
            return self.start(device, [transfer])()[0]
        return self._route_blocks(device, transfer, (job().rank,))[0]

    def start(self, device: Device, bucket: Sequence[Transfer]) -> Flight:
        return self._start(device, bucket, may_alias=False)

    def _start(self, device: Device, bucket: Sequence[Transfer], may_alias: bool) -> Flight:
        batches: dict[tuple[int, ...], list[int]] = {}
        for index, (step, pieces, _) in enumerate(bucket):
            if pieces or step.target.mesh.local_ranks:
                batches.setdefault(self._members(step), []).append(index)
        flights = [
            (indices, self._start_batch(device, members, [bucket[index] for index in indices], may_alias))
            for members, batch in batches.items()
            for indices in within_limit(backend(device), {index: bucket[index].step for index in batch})
        ]
        count = len(bucket)

        def flight() -> list[list[Array]]:
            found = {index: pieces for indices, wait in flights for index, pieces in zip(indices, wait(), strict=True)}
            return [found.get(index, []) for index in range(count)]

        return flight

    def _members(self, step: Step | Route) -> tuple[int, ...]:
        """The job's ranks that carry out a step with this one. From stage to stage: the sender, then the receiver."""
        ends = [spec.mesh for spec in (step.source, step.target)]
        if ends[0] != ends[1] and all(mesh.stage_axis for mesh in ends):
            return tuple(mesh.members[mesh.nearest(self.mesh, self.ranks[0])] for mesh in ends)
        return self._along(step.dim)

    def _start_batch(self, device: Device, members: tuple[int, ...], bucket: list[Transfer], may_alias: bool) -> Flight:
        first, doing = bucket[0].step, " and ".join(map(_describe, bucket))
        if isinstance(first, Step) or first.kind == "broadcast":
            self.agree(doing, device)
        group = process_group(backend(device), members)
        if group.device is not device:
            bucket = [each._replace(pieces=list(map(device.download, each.pieces))) for each in bucket]
        if isinstance(first, Route):
            results, wait = self._start_routes(group, doing, bucket, checks_agreement(device))
        else:
            results, wait = self._start_steps(group, doing, bucket, may_alias or group.device is not device)

        def flight() -> list[list[Array]]:
            if any(results):  # a rank that only sends waits for nothing
                wait()
            return results if group.device is device else [list(map(device.from_host, each)) for each in results]

        return flight

    def _start_steps(
        self, group: ProcessGroup, doing: str, bucket: list[Transfer], may_alias: bool
    ) -> tuple[list[list[Array]], Callable[[], None]]:
        (rank,), device, (first, (sample,), dtype) = self.ranks, group.device, bucket[0]
        results = [device.empty(step.target.region(rank)[1], dtype) for step, _, _ in bucket]
        peers, kind, reduce = self.mesh.group(rank, first.dim), first.kind, first.source.reduce
        outgoing = [
            [overlap(pieces[0], step.source, rank, step.target, peer) for step, pieces, _ in bucket]
            for peer in (peers if kind in ("all_to_all", "reduce_scatter") else [rank])
        ]
        incoming = [
            [
                overlap(new, step.target, rank, step.source, peer)
                for new, (step, _, _) in zip(results, bucket, strict=True)
            ]
            for peer in (peers if kind in ("all_to_all", "all_gather") else [rank])
        ]
        leaving, arriving = pack(device, outgoing, sample.dtype, may_alias), buffer_for(device, incoming, dtype)
        sent, received = counts_of(outgoing), counts_of(incoming)
        work = {
            "all_gather": lambda: group.all_gather(leaving, arriving, received),
            "all_to_all": lambda: group.all_to_all(leaving, sent, arriving, received),
            "reduce_scatter": lambda: group.reduce_scatter(leaving, sent, arriving, reduce),
            "all_reduce": lambda: group.all_reduce(leaving, arriving, reduce),
        }
        return [[each] for each in results], _unpacking(device, group.begin(doing, work[kind]), arriving, incoming)

    def _start_routes(
        self, group: ProcessGroup, doing: str, bucket: list[Transfer], announces: bool
    ) -> tuple[list[list[Array]], Callable[[], None]]:
        device, dtype = group.device, bucket[0].dtype
        results, *sides = zip(*(self._route_blocks(device, each, group.members) for each in bucket), strict=True)
        outgoing, incoming = ([[*itertools.chain(*blocks)] for blocks in zip(*side, strict=True)] for side in sides)
        leaving, arriving = pack(device, outgoing, dtype, may_alias=False), buffer_for(device, incoming, dtype)
        sent, received = counts_of(outgoing), counts_of(incoming)

        def work() -> None:
            if announces:
                group.announce(sent, received)
            group.send_recv(leaving, sent, arriving, received)

        return list(results), _unpacking(device, group.begin(doing, work), arriving, incoming)

    def _route_blocks(
        self, device: Device, transfer: Transfer, members: tuple[int, ...]
    ) -> tuple[list[Array], Parts, Parts]:
        """The new pieces, with the blocks that stay on this rank in place; then the blocks that leave and arrive."""
        (route, pieces, dtype), (rank,) = transfer, self.ranks
        assert isinstance(route, Route)
        shapes = [route.target.region(own)[1] for own in route.target.mesh.local_ranks]
        filled = sum(math.prod(block.shape) for block in route.incoming(rank))
        results = [(device.empty if filled == math.prod(shape) else device.zeros)(shape, dtype) for shape in shapes]
        outgoing: list[list[Window]] = [[] for _ in members]
        incoming: list[list[Window]] = [[] for _ in members]
        for parts, arrays, blocks in ((outgoing, pieces, route.outgoing), (incoming, results, route.incoming)):
            for peer, start, shape in blocks(rank) if arrays else ():
                parts[members.index(self.mesh.members[peer])].append(window(arrays[0], start, shape))
        own = members.index(job().rank)
        for into, out_of in zip(incoming[own], outgoing[own], strict=True):
            device.copy(into, out_of)
        incoming[own], outgoing[own] = [], []
        return results, outgoing, incoming

    def exchange_rows(self, route: Exchange, device: Device, held: dict[int, Array], counts: np.ndarray) -> list[Array]:
        within_limit(backend(device), {0: route})
        ((rank, piece),), group = held.items(), process_group(backend(device), self._along(route.dim))
        piece = piece if group.device is device else device.download(piece)
        result, width = group.device.zeros(route.target.region(rank)[1], piece.dtype), piece.shape[-1]
        peers, runs = self.mesh.group(rank, route.dim), functools.partial(route.runs, counts)
        outgoing = [[Window(piece, row * width, (n * width,), (1,)) for row, _, n in runs(rank, to)] for to in peers]
        incoming = [[Window(result, row * width, (n * width,), (1,)) for _, row, n in runs(by, rank)] for by in peers]
        leaving = pack(group.device, outgoing, piece.dtype, may_alias=True)
        arriving = buffer_for(group.device, incoming, piece.dtype)
        work = functools.partial(group.all_to_all, leaving, counts_of(outgoing), arriving, counts_of(incoming))
        _unpacking(group.device, group.begin(f"uneven all_to_all of {route.source}", work), arriving, incoming)()
        return [result if group.device is device else device.from_host(result)]


def _unpacking(device: Device, wait: Callable[[], None], buffer: Array, parts: Parts) -> Callable[[], None]:
    def wait_and_unpack() -> None:
        wait()
        unpack(device, buffer, parts)

    return wait_and_unpack


def _describe(transfer: Transfer) -> str:
    step, pieces, dtype = transfer
    return _description(step, pieces[0].dtype if pieces else dtype, dtype)


@functools.lru_cache(maxsize=4096)
def _description(step: Step | Route, given: np.dtype, dtype: np.dtype) -> str:
    text = f"{step.kind} of {given} {step.source} to {dtype} {step.target} on {step.source.mesh}"
    if isinstance(step, Route):
        return f"{text}, to {step.target.mesh} by {[tuple(leg) for leg in step.legs]} of axis {step.axis}"
    return text
