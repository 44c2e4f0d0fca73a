"""Times work on the GPU, ours and PyTorch's alike, for the tuner and the benchmark."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from toolkit.devices.cuda_events import elapsed_seconds

LEGACY_STREAM = 0
"""PyTorch's, unless it is told otherwise. It and our stream wait for each other."""
ROUND_SECONDS = 0.01
MAX_CALLS_PER_ROUND = 20  # their launches must fit the driver's queue
MAX_HEAD_START = 0.03
CALIBRATION_STEPS = 1 << 18


@cuda.jit
def wait_for_host(out, steps):
    """One thread, through a chain of dependent instructions."""
    state = out[0]
    for _ in range(steps):
        state = state * state + 1
    out[0] = state


class Work(NamedTuple):
    call: Callable[[], Any]
    stream: int | None = None
    """Where it launches, if that is not our stream."""


class Stopwatch:
    """Before each round the GPU is kept busy until Python has queued it all, so the events see kernels alone."""

    def __init__(self, device: Any, rounds: int = 5) -> None:
        self.device, self.rounds = device, rounds
        self._state = device.from_host(np.zeros(1, np.int64))
        calibrate = functools.partial(self._delay, CALIBRATION_STEPS)
        calibrate()
        self._steps_per_second = CALIBRATION_STEPS / min(self._elapsed(calibrate, None) for _ in range(3))

    def _delay(self, steps: int) -> None:
        self.device.launch(wait_for_host, 1, 1, self._state, steps)

    def _elapsed(self, call: Callable[[], Any], stream: int | None) -> float:
        if self.device.card is not None:
            return elapsed_seconds(self.device, call, stream)
        start = time.perf_counter()  # the emulator has no queue, and no clock
        call()
        return time.perf_counter() - start

    def _round(self, work: Work, calls: int, head_start: float) -> tuple[float, float]:
        """The seconds of one call: on the GPU, and in Python."""
        on_host = 0.0

        def queue() -> None:
            nonlocal on_host
            start = time.perf_counter()
            for _ in range(calls):
                work.call()
            on_host = time.perf_counter() - start

        if head_start:
            self._delay(math.ceil(min(head_start, MAX_HEAD_START) * self._steps_per_second))
        return self._elapsed(queue, work.stream) / calls, on_host / calls

    def race(
        self,
        runners: Mapping[str, Work],
        turn: Callable[[str], AbstractContextManager[Any]] = contextlib.nullcontext,
        with_python: bool = False,
    ) -> dict[str, float]:
        """The median seconds of a call. Runners take turns, so a clock that sinks as the card warms up slows them all.

        Each round runs inside ``turn(name)``. `with_python` lets the GPU wait for the host, as it does in a program.
        """
        plans = {}
        for name, work in runners.items():
            with turn(name):
                self._round(work, 1, 0)  # allocates
                on_gpu, on_host = self._round(work, 1, 0)
            calls = max(1, min(int(ROUND_SECONDS / max(on_gpu, on_host)), MAX_CALLS_PER_ROUND))
            plans[name] = calls, 0 if with_python else 2 * calls * on_host + 2e-4  # and the events' own calls
        times: dict[str, list[float]] = {name: [] for name in runners}
        for _ in range(self.rounds):
            for name, work in runners.items():
                with turn(name):
                    times[name].append(self._round(work, *plans[name])[0])
        return {name: statistics.median(found) for name, found in times.items()}

    def host_seconds(self, work: Work, calls: int = 200) -> float:
        """What a call costs Python. Its kernels should be short, so that the driver's queue never fills."""
        return statistics.median([self._round(work, calls, 0)[1] for _ in range(self.rounds + 1)][1:])


class Passes:
    """A function of tensors, ours or PyTorch's, whose forward and backward passes can each be repeated alone."""

    def __init__(self, function: Callable[..., Any], inputs: list[Any]) -> None:
        self.function, self.inputs = function, inputs
        self.leaves = [each for each in inputs if each.requires_grad]

    def forward(self) -> list[Any]:
        out = self.function(*self.inputs)
        return list(out) if isinstance(out, tuple | list) else [out]

    def backward(self, outputs: list[Any], grads: list[Any]) -> list[Any]:
        for leaf in self.leaves:
            leaf.grad = None
        for out, grad in zip(outputs, grads, strict=True):
            out.backward(grad, retain_graph=True)
        return [leaf.grad for leaf in self.leaves]
