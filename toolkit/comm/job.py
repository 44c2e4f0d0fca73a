"""The MPI job that this process belongs to, and what keeps its ranks from waiting for ever.

Each rank counts the exchanges that it has entered, channel by channel. One that has waited for long, or whose script
has ended, sends its counts to the others. From those a waiting rank can tell that a peer will never come.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from toolkit.comm.launcher import start_mpi
from toolkit.devices.base import Device

_SECONDS_OF_SPINNING = 0.002
_SECONDS_OF_A_NAP = 0.0002
_POLLS_BETWEEN_NAPS = 32
_SECONDS_BEFORE_A_NOTICE = 2.0
_SECONDS_FOR_OTHERS_TO_REPORT = 5.0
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


def in_sections(doing: str) -> str:
    return " in ".join([doing, *_sections.get()])


class Turn(NamedTuple):
    """An exchange that is complete only once each of `peers` has entered `channel` this many times."""

    channel: Hashable
    number: int
    peers: tuple[int, ...]
    doing: str


class _Notice(NamedTuple):
    entered: Counter[Hashable]
    waits_for: Sequence[Turn]
    ending: str = ""


class Job:
    def __init__(self) -> None:
        self.MPI = start_mpi()
        self.world = self.MPI.COMM_WORLD.Dup()  # apart from any messages of the user's own
        self.rank, self.size = self.world.rank, self.world.size
        self.unchecked: set[Device] = set()
        """Devices whose error record the ranks have yet to look at together."""
        self.failure = ""
        """Why no further exchange can succeed."""
        self.at_exit: list[Callable[[], None]] = []
        """Called once all ranks have ended in step."""
        self._board = self.world.Dup()
        self._notices: dict[int, _Notice] = {}
        self._entered: Counter[Hashable] = Counter()
        self._peers: dict[Hashable, tuple[int, ...]] = {}
        self._pending: list[Any] = []
        self._notices_read, self._reading = 0, threading.Lock()
        self._process = os.getpid()
        if self.size > 1:
            end_job_on_error()
            atexit.register(self._leave)

    def enter(self, channel: Hashable, peers: tuple[int, ...], doing: str) -> Turn:
        if self.failure:
            raise RuntimeError(self.failure)
        self._entered[channel] += 1
        self._peers[channel] = peers
        return Turn(channel, self._entered[channel], peers, doing)

    def keep(self, *requests: Any) -> None:
        """Hold requests, and with them their buffers, until they complete, whether or not anyone waits for them."""
        self._pending = [*(each for each in self._pending if not each.Test()), *requests]

    def wait(self, requests: Sequence[Any], turns: Sequence[Turn] = ()) -> None:
        self.wait_until(lambda: not [each for each in requests if not each.Test()], turns)

    def wait_until(self, is_done: Callable[[], bool], turns: Sequence[Turn] = ()) -> None:
        """Raises if `turns` can never complete. MPI's own wait would starve a rank on this core, and ignore Ctrl-C."""
        start, has_told, considered = time.monotonic(), not turns, 0
        self._read_notices()
        while not is_done():
            waited = time.monotonic() - start
            if waited < _SECONDS_OF_SPINNING:
                getattr(os, "sched_yield", int)()
                continue
            if waited > _SECONDS_BEFORE_A_NOTICE and not has_told:
                self._tell(_Notice(self._entered, turns))
                has_told, considered = True, 0
            if considered < (considered := self._read_notices()) and (failure := self._why_stuck(turns, has_told)):
                self.failure = failure
                raise RuntimeError(failure)
            for request in self._pending[:1] * _POLLS_BETWEEN_NAPS:  # a long message moves by one chunk a call
                request.Test()
            time.sleep(_SECONDS_OF_A_NAP)

    def _tell(self, notice: _Notice) -> None:
        self.keep(*(self._board.isend(notice, rank) for rank in range(self.size) if rank != self.rank))

    def _read_notices(self) -> int:
        """How many have come in all."""
        with self._reading:
            while self._board.iprobe(status=(status := self.MPI.Status())):
                self._notices = self._notices | {status.source: self._board.recv(source=status.source)}
                self._notices_read += 1
            return self._notices_read

    def _absent(self, turns: Sequence[Turn], notices: dict[int, _Notice]) -> Iterator[tuple[int, Turn]]:
        """The peers that had not come to these turns when they last gave notice."""
        for turn in turns:
            late = (peer for peer in turn.peers if peer in notices)
            yield from ((peer, turn) for peer in late if notices[peer].entered[turn.channel] < turn.number)

    def who_has_ended(self, turns: Sequence[Turn]) -> str:
        """The message for a peer that has ended before one of these turns, or "". Any thread may ask."""
        self._read_notices()
        for peer, _ in self._absent(turns, self._notices):
            if ending := self._notices[peer].ending:
                return f"rank {peer} {ending}, so it cannot join a collective"
        return ""

    def _why_stuck(self, turns: Sequence[Turn], seeks_cycles: bool) -> str:
        """An old notice cannot mislead: ranks that each came to their wait before the next one's wait for ever."""
        if ended := self.who_has_ended(turns):
            return ended
        notices = self._notices | {self.rank: _Notice(self._entered, turns)}
        paths, seen = [(self.rank, "")] * seeks_cycles, set()
        for rank, path in paths:
            for peer, turn in self._absent(notices[rank].waits_for, notices):
                longer = f"{path}\n  rank {rank} waits for rank {peer}: {turn.doing}"
                if peer == self.rank:
                    return f"the ranks disagree on the next collective, and wait for each other:{longer}"
                if peer not in seen:
                    seen.add(peer)
                    paths.append((peer, longer))
        return ""

    def check_devices(self) -> None:
        while self.unchecked:
            self.unchecked.pop().synchronize()

    def _have_all_ended(self) -> bool:
        return sum(bool(each.ending) for each in self._notices.values()) == self.size - 1

    def _leave(self) -> None:
        if os.getpid() != self._process or self.MPI.Is_finalized():
            return
        try:
            last = getattr(sys, "last_value", None)  # set by test runners and by interactive shells
            self._tell(_Notice(self._entered, (), f"has ended after {last!r}" if last else "has ended"))
            deadline = time.monotonic() + (_SECONDS_FOR_OTHERS_TO_REPORT if self.failure else math.inf)
            self.wait_until(lambda: self._have_all_ended() or time.monotonic() > deadline)
            if self.failure:
                raise RuntimeError(self.failure)
            turns = [Turn(channel, self._entered[channel], peers, "") for channel, peers in self._peers.items()]
            for peer, _ in self._absent(turns, self._notices):
                raise RuntimeError(f"rank {peer} has ended without joining a send or a collective")
            self.wait(self._pending)
            self.check_devices()
            for close in self.at_exit:
                close()
        except Exception as error:  # MPI cannot finish in order, and Python would ignore this
            report_and_abort(type(error), error, None)


@functools.cache
def job() -> Job:
    """Starts MPI on first use."""
    return Job()


@functools.cache
def end_job_on_error() -> None:
    """Have an uncaught exception end every rank, where it would otherwise leave the others waiting."""
    sys.excepthook = report_and_abort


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
