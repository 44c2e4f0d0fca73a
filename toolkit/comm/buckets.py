"""Collectives that start together, and are waited for only when a result is first used."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from toolkit.comm.base import Communicator, Flight, Transfer
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device

REDUCTIONS_IN_FLIGHT = 2  # each holds a whole copy of its gradients
_numbers = itertools.count()
_reductions: ContextVar[collections.deque[Any] | None] = ContextVar("reductions", default=None)


class Arriving(Sequence[Array]):
    """Stands for the pieces of a tensor that may still be on their way."""

    def __init__(self, count: int, wait: Callable[[], Sequence[Array]]) -> None:
        self._count, self._found = count, wait

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if callable(self._found):
            self._found = self._found()  # type: ignore[assignment]
        return self._found[index]  # type: ignore[index]


class _Bucket:
    def __init__(self, start: Callable[[Sequence[Transfer]], Flight]) -> None:
        self._start = start
        self.transfers: list[Transfer] = []
        self.flight: Flight | None = None
        self._results: list[Any] | None = None

    def start(self) -> Flight:
        if self.flight is None:
            self.flight, self.transfers = self._start(self.transfers), []
        return self.flight

    def land(self) -> list[Any]:
        if self._results is None:
            self._results = self.start()()
            self.flight = list  # lets go of the buffers
        return self._results

    def take(self, index: int) -> Sequence[Array]:
        results = self.land()
        pieces, results[index] = results[index], []
        return pieces


Starter = Callable[[Communicator, Device, Sequence[Transfer]], Flight]


class Together:
    """The collectives of one `together` block, in a bucket for each kind."""

    def __init__(self, start: Starter) -> None:
        self.number, self._start = next(_numbers), start
        self._buckets: dict[Hashable, _Bucket] = {}

    def add(self, link: Communicator, device: Device, transfer: Transfer, source_dtype: Any) -> Arriving:
        step = transfer.step
        key = (link, device, step.kind, step.dim, step.source.reduce, source_dtype, transfer.dtype)
        pieces = list(transfer.pieces)  # if they are themselves arriving, their bucket starts now
        if key not in self._buckets or self._buckets[key].flight is not None:
            self._buckets[key] = _Bucket(functools.partial(self._start, link, device))
        bucket = self._buckets[key]
        bucket.transfers.append(transfer._replace(pieces=pieces))
        return Arriving(len(step.target.mesh.local_ranks), functools.partial(bucket.take, len(bucket.transfers) - 1))

    def start(self) -> None:
        reductions = [bucket for bucket in self._buckets.values() if bucket.transfers and bucket.transfers[0].step.adds]
        if reductions:
            _reductions.set(earlier := _reductions.get() or collections.deque())
            earlier.append(list(map(weakref.ref, reductions)))
            for find in earlier.popleft() if len(earlier) > REDUCTIONS_IN_FLIGHT else ():
                if bucket := find():
                    bucket.land()
        for bucket in self._buckets.values():
            bucket.start()


current: ContextVar[Together | None] = ContextVar("together", default=None)


def start_now(link: Communicator, device: Device, transfers: Sequence[Transfer]) -> Flight:
    return link.start(device, transfers)


@contextlib.contextmanager
def together(start: Starter = start_now) -> Iterator[None]:
    """The block asks only for collectives. They start at its end, and run beside the kernels that follow."""
    group = Together(start)
    token = current.set(group)
    try:
        yield
    finally:
        current.reset(token)
    group.start()
