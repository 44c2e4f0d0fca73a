"""The worker threads of the `cpu` device.

Kernels release the GIL and take a range of tasks, so plain threads are enough. Unlike Numba's `prange`, this compiles
quickly, costs nothing on small inputs, and survives both a fork and calls from several threads at once.
"""

from __future__ import annotations

import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

from toolkit.machine import thread_count

# Waking a thread takes tens of microseconds; a range must hold about this many operations to be worth one.
_LEAST_COST_OF_A_RANGE = 200_000
_MOST_ROUNDS = 5

THREADS = thread_count()
_jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
_workers: list[threading.Thread] = []


@functools.lru_cache(maxsize=1024)
def _shrinking_ranges(count: int, threads: int, cost: int) -> tuple[tuple[int, int], ...]:
    """Each round gives every thread a range, and halves what is left. So threads of unequal speed end together."""
    most_ranges = min(count, cost // _LEAST_COST_OF_A_RANGE)
    rounds = min((most_ranges // threads).bit_length(), _MOST_ROUNDS)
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

    def work(self) -> None:
        for start, stop in self.ranges:
            assert self.call is not None
            try:
                self.call[0](start, stop, *self.call[1])
            except BaseException as error:
                self.outcomes.put(error)
            else:
                self.outcomes.put(None)


def _serve(jobs: queue.SimpleQueue[_Job]) -> None:
    while True:
        jobs.get().work()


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
        _workers.append(threading.Thread(target=_serve, args=(_jobs,), name="toolkit-cpu", daemon=True))
        _workers[-1].start()
    ranges = _shrinking_ranges(int(count), int(threads), int(cost))
    job = _Job(kernel, ranges, args)
    for _ in range(threads - 1):
        _jobs.put(job)
    job.work()
    outcomes = [job.outcomes.get() for _ in ranges]
    job.call = None  # a worker that has yet to wake must not keep the arrays alive
    for error in filter(None, outcomes):
        raise error


def _forget_workers() -> None:
    global _jobs
    _jobs = queue.SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
