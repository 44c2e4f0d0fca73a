"""The MPI back end, which moves host memory.

Collectives block: the ranks have just agreed, and MPI moves data only while both ends are inside one of its calls.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from toolkit.comm.agreement import DATA_TAG, exchange_headers, mpi_communicator
from toolkit.comm.job import job
from toolkit.comm.launcher import library_name
from toolkit.comm.packing import starts_of
from toolkit.comm.process_group import Counts, ProcessGroup
from toolkit.devices import get_device
from toolkit.dtypes import HALVES, float32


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

    def all_gather(self, leaving: np.ndarray, arriving: np.ndarray, counts: Counts) -> None:
        mpi_communicator(self.members).Allgatherv(_bits(leaving), [_bits(arriving), counts])

    def all_to_all(self, leaving: np.ndarray, sent: Counts, arriving: np.ndarray, received: Counts) -> None:
        mpi_communicator(self.members).Alltoallv([_bits(leaving), sent], [_bits(arriving), received])

    def announce(self, sent: Counts, received: Counts) -> None:
        self._waits.append(exchange_headers(self._doing, self.peers(sent), self.peers(received)))

    def send_recv(self, leaving: np.ndarray, sent: Counts, arriving: np.ndarray, received: Counts) -> None:
        outgoing, incoming, world = self._by_peer(leaving, sent), self._by_peer(arriving, received), job().world
        receives = [_Receive(part, peer) for peer, part in incoming.items()]
        self._waits.append(functools.partial(job().wait, receives))
        job().keep(*receives, *(world.Isend(part, peer, DATA_TAG) for peer, part in outgoing.items()))

    def combine(self, total: np.ndarray, terms: np.ndarray, reduce: str) -> None:
        first, *others = terms.reshape(self.size, total.size)
        acc = total if total.dtype not in HALVES else self.device.empty(total.shape, float32)
        acc[...] = first
        for term in others:
            self.device.accumulate(acc, term, reduce)
        if acc is not total:
            with np.errstate(all="ignore"):
                total[...] = acc

    def _by_peer(self, buffer: np.ndarray, counts: Counts) -> dict[int, np.ndarray]:
        spans = zip(self.members, starts_of(counts), counts, strict=True)
        return {peer: _bits(buffer)[start : start + count] for peer, start, count in spans if count}


class _Receive:
    """A request that takes its message only once it knows the size. Open MPI can crash on one that is too long."""

    _unmatched: ClassVar[defaultdict[int, deque[_Receive]]] = defaultdict(deque)

    def __init__(self, buffer: np.ndarray, peer: int) -> None:
        self._buffer, self._peer = buffer, peer
        self._request: Any = None
        self._unmatched[peer].append(self)

    def Test(self) -> bool:
        mpi, queue = job().MPI, self._unmatched[self._peer]
        while self._request is None:
            if not (message := job().world.Improbe(self._peer, DATA_TAG, status := mpi.Status())):
                return False
            first, nbytes = queue.popleft(), status.Get_count(mpi.BYTE)
            fits = nbytes == first._buffer.nbytes  # if not, the header reports it
            first._request = message.Irecv(first._buffer if fits else np.empty(nbytes, np.uint8))
        return bool(self._request.Test())


def _call_each(waits: list[Callable[[], None]]) -> None:
    while waits:
        waits.pop(0)()


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")  # MPI has no 16-bit floats
