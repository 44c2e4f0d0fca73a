"""Capture and replay. During a capture no kernel runs: each call is noted, with its arguments, to be launched later."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from toolkit.devices.arrays import DeviceArray
from toolkit.devices.pool import Pool

Calls = list[tuple[Callable[..., Any], tuple[Any, ...]]]


class _Device(Protocol):
    def block_for_graph(self, nbytes: int) -> Any: ...

    def bundle(self, calls: Calls) -> Callable[[], None]: ...


class Graph:
    """Kernel calls on fixed buffers. `Device.capture` makes one."""

    def __init__(self, device: _Device) -> None:
        self._device = device
        self.pool = Pool(device.block_for_graph)
        """What is freed during the capture serves later calls of this graph, and nothing outside it."""
        self._calls: Calls = []
        self._segments: list[Callable[[], None]] = []

    def add(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._calls.append((function, self.off_loan(args)))

    def cut(self, on_host: Callable[[], None] | None = None) -> None:
        """End the segment so far. `on_host` runs after it at each launch, and may wait for the device."""
        calls, self._calls = self._calls, []
        if calls:
            self._segments.append(self._device.bundle(calls))
        if on_host is not None:
            self._segments.append(on_host)

    def launch(self) -> None:
        for segment in self._segments:
            segment()

    def off_loan(self, value: Any) -> Any:
        """An argument on the same memory that does not keep the pool from lending that memory again."""
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.off_loan, value))
        if isinstance(value, DeviceArray):
            return DeviceArray(value.shape, value.dtype, self.pool.twin(value.memory))
        if isinstance(value, np.ndarray) and value.size:
            owner = value.base if isinstance(value.base, np.ndarray) else value
            if (twin := self.pool.twin(owner)) is not owner:
                offset = value.ctypes.data - twin.ctypes.data
                return np.ndarray(value.shape, value.dtype, twin, offset, value.strides)
        return value


capturing: ContextVar[Graph | None] = ContextVar("capturing", default=None)


def refuse_in_capture(action: str) -> None:
    if capturing.get():
        raise RuntimeError(f"{action} is not allowed while a graph is captured, since the work before it has not run")
