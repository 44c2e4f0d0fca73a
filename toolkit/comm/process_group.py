"""What a back end offers to some ranks of a job: collectives on flat buffers. Counts are in elements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from toolkit.comm.job import job
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device

Counts = Sequence[int]
"""One for each member."""


class ProcessGroup(ABC):
    """Only its members make it and call it, all in one order."""

    device: Device
    """Where the buffers lie."""
    overlaps = False

    def __init__(self, members: tuple[int, ...]) -> None:
        self.members, self.rank, self.size = members, members.index(job().rank), len(members)

    @classmethod
    @abstractmethod
    def max_count(cls) -> tuple[int, str]:
        """The most elements in a buffer, and why."""

    @abstractmethod
    def begin(self, doing: str, work: Callable[[], None]) -> Callable[[], None]:
        """`work` calls the methods below. Its buffers are ready for the device once the result has been called."""

    @abstractmethod
    def all_gather(self, leaving: Array, arriving: Array, counts: Counts) -> None: ...

    @abstractmethod
    def all_to_all(self, leaving: Array, sent: Counts, arriving: Array, received: Counts) -> None: ...

    @abstractmethod
    def send_recv(self, leaving: Array, sent: Counts, arriving: Array, received: Counts) -> None:
        """An all-to-all in which a member depends only on those that send it something."""

    @abstractmethod
    def announce(self, sent: Counts, received: Counts) -> None:
        """Before `send_recv`: a receiver raises, before it has the data, if its sender is doing something else."""

    @abstractmethod
    def combine(self, total: Array, terms: Array, reduce: str) -> None:
        """`terms` is [members, total.size], flat. They are taken in order, and 16-bit ones are added in float32."""

    def peers(self, counts: Counts) -> list[int]:
        return [member for member, count in zip(self.members, counts, strict=True) if count]

    def reduce_scatter(self, leaving: Array, counts: Counts, arriving: Array, reduce: str) -> None:
        """Each member gets its share of every term as it is, and adds them in order, as one process would.

        A ring would send as many bytes, but round a 16-bit sum at every hop, and its max may drop a NaN.
        """
        count = counts[self.rank]
        terms = self.device.empty((self.size * count,), leaving.dtype)
        self.all_to_all(leaving, counts, terms, [count] * self.size)
        self.combine(arriving, terms, reduce)

    def all_reduce(self, leaving: Array, arriving: Array, reduce: str) -> None:
        counts = [len(range(member, leaving.size, self.size)) for member in range(self.size)]
        share = self.device.empty((counts[self.rank],), arriving.dtype)
        self.reduce_scatter(leaving, counts, share, reduce)
        self.all_gather(share, arriving, counts)
