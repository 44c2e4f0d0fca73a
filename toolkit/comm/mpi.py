"""The MPI back end, which moves host memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.comm.agreement import DATA_TAG, exchange_headers, mpi_communicator
from toolkit.comm.job import job
from toolkit.comm.launcher import library_name
from toolkit.comm.packing import starts_of
from toolkit.comm.process_group import Counts, ProcessGroup
from toolkit.devices import get_device


class MpiGroup(ProcessGroup):
    def __init__(self, members: tuple[int, ...]) -> None:
        super().__init__(members)
        self.device = get_device("cpu")
        self._doing = ""
        self._waits: list[Callable[[], None]] = []

    @classmethod
    @functools.cache
    def max_count(cls) -> tuple[int, str]:
        limit = sys.maxsize if job().MPI.Get_version() >= (4, 0) else 2**31 - 1
        return limit, f"{library_name(job().MPI)} lacks the large counts of MPI 4, which MPICH has"

    def begin(self, doing: str, work: Callable[[], None]) -> Callable[[], None]:
        self._doing, self._waits = doing, []
        work()
        waits, self._waits = self._waits, []
        return functools.partial(_call_each, waits)

    def order(self) -> None:
        _call_each(self._waits)

    def _await(self, *requests: Any) -> None:
        job().keep(*requests)
        self._waits.append(functools.partial(job().wait, requests))

    def all_gather(self, leaving: np.ndarray, arriving: np.ndarray, counts: Counts) -> None:
        self._await(mpi_communicator(self.members).Iallgatherv(_bits(leaving), [_bits(arriving), counts]))

    def all_to_all(self, leaving: np.ndarray, sent: Counts, arriving: np.ndarray, received: Counts) -> None:
        self._await(mpi_communicator(self.members).Ialltoallv([_bits(leaving), sent], [_bits(arriving), received]))

    def announce(self, sent: Counts, received: Counts) -> None:
        self._waits.append(exchange_headers(self._doing, self.peers(sent), self.peers(received)))

    def send_recv(self, leaving: np.ndarray, sent: Counts, arriving: np.ndarray, received: Counts) -> None:
        outgoing, incoming, world = self._by_peer(leaving, sent), self._by_peer(arriving, received), job().world
        self._await(*(world.Irecv(part, peer, DATA_TAG) for peer, part in incoming.items()))
        job().keep(*(world.Isend(part, peer, DATA_TAG) for peer, part in outgoing.items()))

    def _by_peer(self, buffer: np.ndarray, counts: Counts) -> dict[int, np.ndarray]:
        spans = zip(self.members, starts_of(counts), counts, strict=True)
        return {peer: _bits(buffer)[start : start + count] for peer, start, count in spans if count}


def _call_each(waits: list[Callable[[], None]]) -> None:
    while waits:
        waits.pop(0)()


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")  # MPI has no 16-bit floats
