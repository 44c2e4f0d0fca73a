"""Collectives for a mesh with one MPI rank for each device. Data is staged through the host."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from toolkit.comm.base import Communicator, overlap_slices
from toolkit.comm.job import job
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.dtypes import HALVES, INDICES, float32, float64
from toolkit.sharding import Mesh
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.reshard import Step
from toolkit.sharding.routes import Route


class Mpi(Communicator):
    def __init__(self, mesh: Mesh) -> None:
        self.job = job()
        if self.job.size != mesh.size:
            raise ValueError(
                f"mesh: got {mesh}, which has {mesh.size} devices, in a job of {self.job.size}; "
                f"wanted one rank for each device, so start it with mpiexec -n {mesh.size}"
            )
        super().__init__(mesh, [self.job.rank])
        self._along: dict[int, Any] = {}

    def check_now(self, device: Device) -> None:
        self.job.agree("looks for a kernel's error", device.check_now)

    def share(self, doing: str, values: list[Any]) -> list[Any]:
        return self.job.share(doing, values[0])

    def agree(self, doing: str, device: Device) -> None:
        self.job.agree(doing, device.synchronize)

    def _group(self, dim: int) -> Any:
        if dim not in self._along:
            self._along[dim] = self.job.world.Split(color=self.mesh.group(self.job.rank, dim)[0], key=self.job.rank)
        return self._along[dim]

    def follow(self, route: Route, device: Device, pieces: Any, dtype: np.dtype) -> list[Array]:
        raise NotImplementedError("routes under MPI")

    def exchange_rows(self, route: Exchange, device: Device, held: dict[int, Array], counts: np.ndarray) -> list[Array]:
        rank, members = self.job.rank, self.mesh.group(self.job.rank, route.dim)
        own = held[rank] if isinstance(held[rank], np.ndarray) else device.download(held[rank])
        received = np.zeros(route.target.region(rank)[1], own.dtype)
        sources, targets = (each.reshape(each.shape[-2:]) for each in (own, received))
        outgoing = [[sources[row : row + n] for row, _, n in route.runs(counts, rank, member)] for member in members]
        incoming = [[targets[row : row + n] for _, row, n in route.runs(counts, member, rank)] for member in members]
        sizes = [[sum(part.size for part in parts) for parts in side] for side in (outgoing, incoming)]
        arrived = np.empty(sum(sizes[1]), own.dtype)
        leaving = _packed([sources[:0], *itertools.chain(*outgoing)])
        self._group(route.dim).Alltoallv([_bits(leaving), sizes[0]], [_bits(arrived), sizes[1]])
        _unpack(arrived, list(itertools.chain(*incoming)))
        return [device.from_host(received)]

    def exchange(self, step: Step, device: Device, held: dict[int, Array], dtype: np.dtype) -> list[Array]:
        piece = held[self.job.rank]
        result = device.empty(step.target.region(self.job.rank)[1], dtype)
        self._exchange_into(step, device, piece, result)
        return [result]

    def _exchange_into(self, step: Step, device: Device, piece: Array, result: Array) -> None:
        doing = f"{step.kind} of {piece.dtype} {step.source} to {result.dtype} {step.target} on {self.mesh}"
        self.agree(doing, device)
        rank, members = self.job.rank, self.mesh.group(self.job.rank, step.dim)
        group, on_host = self._group(step.dim), isinstance(piece, np.ndarray)
        own = piece if on_host else device.download(piece)
        received = result if on_host else np.empty(result.shape, result.dtype)
        # Views of what goes to each member, and of where each member's part lands.
        outgoing = [_view(own, overlap_slices(step.source, rank, step.target, member)) for member in members]
        incoming = [_view(received, overlap_slices(step.target, rank, step.source, member)) for member in members]
        if step.adds and (own.dtype in HALVES or received.dtype in HALVES):
            _sum_in_float32(group, step, own, outgoing, received)
        elif step.kind in ("all_reduce", "reduce_scatter"):
            _reduce(group, step, own, outgoing, received)
        else:
            _move(group, step, own, outgoing, incoming)
        if not on_host:
            device.upload(result, received)


def _reduce(group: Any, step: Step, own: np.ndarray, outgoing: list[np.ndarray], received: np.ndarray) -> None:
    carrier, operation = _reduction(own.dtype, step.source.reduce)
    into = received.reshape(-1).view(carrier)
    if step.kind == "all_reduce":
        group.Allreduce(own.reshape(-1).view(carrier), into, operation)
    else:
        group.Reduce_scatter(_packed(outgoing).view(carrier), into, [part.size for part in outgoing], operation)


def _sum_in_float32(group: Any, step: Step, own: np.ndarray, outgoing: list[np.ndarray], received: np.ndarray) -> None:
    """Each member gets its share of every term as it is, and adds them. MPI's own sum would round at every hop."""
    shares = np.array_split(own.reshape(-1), group.size) if step.kind == "all_reduce" else outgoing
    counts = [share.size for share in shares]
    terms = np.empty((group.size, counts[group.rank]), own.dtype)
    arriving = [_bits(terms), [terms.shape[1]] * group.size]
    group.Alltoallv([_bits(_packed(shares)), counts], arriving)
    with np.errstate(all="ignore"):
        total = functools.reduce(np.add, terms[1:], terms[0].astype(float32)).astype(received.dtype)
    if step.kind == "all_reduce":
        group.Allgatherv(_bits(total), [_bits(received), counts])
    else:
        received[...] = total.reshape(received.shape)


def _move(group: Any, step: Step, own: np.ndarray, outgoing: list[np.ndarray], incoming: list[np.ndarray]) -> None:
    counts = [math.prod(part.shape) for part in incoming]
    arrived = np.empty(sum(counts), own.dtype)
    if step.kind == "all_gather":
        group.Allgatherv(_bits(own), [_bits(arrived), counts])
    else:
        group.Alltoallv([_bits(_packed(outgoing)), [part.size for part in outgoing]], [_bits(arrived), counts])
    _unpack(arrived, incoming)


def _unpack(arrived: np.ndarray, parts: list[np.ndarray]) -> None:
    for part, end in zip(parts, itertools.accumulate(part.size for part in parts), strict=True):
        part[...] = arrived[end - part.size : end].reshape(part.shape)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def _view(array: Array, index: tuple[slice, ...]) -> np.ndarray:
    return array[*index, ...]  # the ellipsis keeps an array with no axes from becoming a number


def _packed(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.reshape(-1) for part in parts])


@functools.cache
def _reduction(dtype: np.dtype, reduce: str) -> tuple[np.dtype, Any]:
    """The type that MPI carries, and how it combines. MPI has no 16-bit floats, and its max may drop a NaN."""
    mpi = job().MPI
    if reduce == "sum" and dtype in (float32, float64, *INDICES):
        return dtype, mpi.SUM

    def combine(source: Any, target: Any, datatype: Any) -> None:
        total = np.frombuffer(target, dtype)
        with np.errstate(all="ignore"):
            (np.add if reduce == "sum" else np.maximum)(np.frombuffer(source, dtype), total, out=total)

    return np.dtype(f"u{dtype.itemsize}"), mpi.Op.Create(combine, commute=True)
