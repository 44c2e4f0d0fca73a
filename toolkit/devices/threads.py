"""The worker threads of the `cpu` device.

Kernels release the GIL and take a range of tasks, so plain threads are enough. Unlike Numba's `prange`, this compiles
quickly, costs nothing on small inputs, and survives both a fork and calls from several threads at once.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from toolkit import interrupts
from toolkit.machine import thread_count

# Waking a thread takes tens of microseconds; a range must hold about this many operations to be worth one.
_LEAST_COST_OF_A_RANGE = 200_000
_MAX_ROUNDS = 5

THREADS = thread_count()
_jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
_workers: list[threading.Thread] = []


@functools.lru_cache(maxsize=1024)
def _shrinking_ranges(count: int, threads: int, cost: int) -> tuple[tuple[int, int], ...]:
    """Each round gives every thread a range, and halves what is left. So threads of unequal speed end together."""
    most_ranges = min(count, cost // _LEAST_COST_OF_A_RANGE)
    rounds = min((most_ranges // threads).bit_length(), _MAX_ROUNDS)
    edges = [0]
    for rounds_left in reversed(range(rounds)):
        first, left = edges[-1], count - edges[-1]
        share = max(left // (2 * threads), 1) * threads if rounds_left else left
        edges += [first + share * (thread + 1) // threads for thread in range(threads)]
    return tuple(itertools.pairwise(edges))


class _Job:
    def __init__(self, kernel: Callable[..., None], ranges: Iterable[tuple[int, int]], args: tuple[Any, ...]) -> None:
        self.call: tuple[Callable[..., None], tuple[Any, ...]] | None = (kernel, args)
        self.ranges = iter(ranges)
        self.outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self.caller = threading.get_ident()
        self.context = contextvars.copy_context()  # Jupyter finds in it the cell that output belongs to
        self.helpers: list[None] = []  # one for each worker inside `help`; a list, because append and pop are atomic
        self.is_abandoned = False

    def work(self) -> int:
        """Take ranges on the calling thread, and return how many."""
        assert self.call is not None
        (kernel, args), taken = self.call, 0
        for start, stop in self.ranges:
            kernel(start, stop, *args)
            taken += 1
        return taken

    def help(self) -> None:
        """Take ranges on a worker, and report the outcome of each."""
        self.helpers.append(None)
        for start, stop in self.ranges:
            if self.is_abandoned:
                break
            assert self.call is not None
            try:
                self.call[0](start, stop, *self.call[1])
            except BaseException as error:
                self.outcomes.put(error)
            else:
                self.outcomes.put(None)
        self.helpers.pop()

    def should_stop(self) -> bool:
        """Whether a worker should give up its compile, which the caller may be waiting behind."""
        return self.is_abandoned or (interrupts.is_pending() and self.caller == threading.main_thread().ident)

    def abandon(self) -> None:
        """Start no more ranges, and wait for those that run: they must not write into what the caller does next."""
        self.is_abandoned = True
        while self.helpers:
            time.sleep(0.001)


def _serve(jobs: queue.SimpleQueue[_Job]) -> None:
    while True:
        job = jobs.get()
        interrupts.stop_when(job.should_stop)
        job.context.copy().run(job.help)


def is_worth_threads(cost: int) -> bool:
    return THREADS > 1 and cost >= 2 * _LEAST_COST_OF_A_RANGE


def run_in_parallel(kernel: Callable[..., None], count: int, args: tuple[Any, ...], cost: int) -> None:
    """Call ``kernel(start, stop, *args)`` on ranges that together cover ``range(count)``."""
    threads = min(THREADS, count, cost // _LEAST_COST_OF_A_RANGE)
    if threads <= 1:
        if count:
            kernel(0, count, *args)
        return
    while len(_workers) < threads - 1:
        with interrupts.deferred():
            _workers.append(threading.Thread(target=_serve, args=(_jobs,), name="toolkit-cpu", daemon=True))
            _workers[-1].start()
    ranges = _shrinking_ranges(int(count), int(threads), int(cost))
    job = _Job(kernel, ranges, args)
    try:
        for _ in range(threads - 1):
            _jobs.put(job)
        for _ in range(len(ranges) - job.work()):
            if error := job.outcomes.get():
                raise error
    except BaseException:
        job.abandon()
        job.call = None
        raise
    job.call = None  # a worker that has yet to wake must not keep the arrays alive


def _forget_workers() -> None:
    global _jobs
    _jobs = queue.SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
