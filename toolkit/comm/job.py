"""The MPI job that this process belongs to, and the agreement that keeps its ranks from waiting for ever.

MPI hangs or mixes up data when ranks call different collectives. So before each one, all ranks compare a checksum of
what they are about to do. A rank that has met a bad value, or whose script has ended, says so in the same exchange.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from toolkit.comm.launcher import start_mpi

_SECONDS_OF_SPINNING = 0.002
_SECONDS_OF_A_NAP = 0.0002
_SECONDS_TO_FORWARD_OUTPUT = 0.3
_sections: ContextVar[tuple[str, ...]] = ContextVar("sections", default=())


@contextlib.contextmanager
def section(name: str) -> Iterator[None]:
    """Collectives in this block pair up only with those of ranks that are in a section of the same name.

    For a program that catches one rank's failure and goes on, as a test runner does.
    """
    if not isinstance(name, str):
        raise TypeError(f"name: got {type(name).__name__}, wanted a string")
    token = _sections.set((name, *_sections.get()))
    try:
        yield
    finally:
        _sections.reset(token)


class _Status(NamedTuple):
    doing: str
    error: tuple[type[Exception], str] | None
    has_ended: bool


class Job:
    def __init__(self) -> None:
        self.MPI = start_mpi()
        self.world = self.MPI.COMM_WORLD.Dup()  # apart from any messages of the user's own
        self.rank, self.size = self.world.rank, self.world.size
        self._ended = ""
        self._process = os.getpid()
        if self.size > 1:
            end_job_on_error()
            atexit.register(self._leave)

    def agree(self, doing: str, check: Callable[[], None] = lambda: None) -> None:
        """Return once every rank is `doing` the same and has passed its `check`; otherwise raise on all of them."""
        if self._ended:
            raise RuntimeError(self._ended)
        error = None
        try:
            check()
        except Exception as caught:
            error = (type(caught), str(caught))
        statuses = self._compare(_Status(" in ".join([doing, *_sections.get()]), error, False))
        for status in statuses:
            if status.error:
                raise status.error[0](status.error[1])
        if statuses:
            listing = "".join(f"\n  rank {rank}: {status.doing}" for rank, status in enumerate(statuses))
            raise RuntimeError(self._ended or f"the ranks disagree on the next collective:{listing}")

    def share(self, doing: str, value: Any) -> list[Any]:
        """Every rank's `value`, which is a small Python object."""
        self.agree(doing)
        return self.world.allgather(value)

    def _compare(self, own: _Status) -> list[_Status]:
        """Nothing if all ranks have the same status and no error; else the status of each."""
        checksum = zlib.crc32(own.doing.encode())
        largest = np.array([checksum, -checksum, own.error is not None], np.int64)
        _wait(self.world.Iallreduce(self.MPI.IN_PLACE, largest, self.MPI.MAX))
        if largest[0] == -largest[1] and not largest[2]:
            return []
        statuses: list[_Status] = self.world.allgather(own)
        for rank, status in enumerate(statuses):
            if status.has_ended:
                self._ended = self._ended or f"rank {rank} {status.doing}, so it cannot join a collective"
        return statuses

    def _leave(self) -> None:
        if not self._ended and os.getpid() == self._process and not self.MPI.Is_finalized():
            last = getattr(sys, "last_value", None)  # set by test runners and by interactive shells
            self._compare(_Status(f"has ended after {last!r}" if last else "has ended", None, True))


@functools.cache
def job() -> Job:
    """Starts MPI on first use."""
    return Job()


def _wait(request: Any) -> None:
    """MPI's own wait spins, which starves a slower rank on the same core and ignores Ctrl-C."""
    patience = time.monotonic() + _SECONDS_OF_SPINNING
    while not request.Test():
        if time.monotonic() > patience:
            time.sleep(_SECONDS_OF_A_NAP)
        elif hasattr(os, "sched_yield"):
            os.sched_yield()


@functools.cache
def end_job_on_error() -> None:
    """Have an uncaught exception end every rank, where it would otherwise leave the others waiting."""

    def report_and_abort(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        world = mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
        who = "a rank" if world is None else f"rank {world.rank} of {world.size}"
        sys.stdout.flush()
        sys.stderr.write(f"{who} failed:\n{''.join(traceback.format_exception(kind, error, trace))}")
        sys.stderr.flush()
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
        if world is not None:
            world.Abort(1)
        # Before MPI has started, a launcher takes a plain exit for a rank that never meant to use it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    sys.excepthook = report_and_abort
