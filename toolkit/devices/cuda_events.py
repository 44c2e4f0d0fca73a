"""Measures time on the GPU's own clock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from toolkit.devices.cuda_driver import checked


def elapsed_seconds(device: Any, work: Callable[[], Any], stream: int | None = None) -> float:
    """Between two events around what `work` puts on a stream, by default ours. It waits for the second."""
    handle = int(device.stream.handle) if stream is None else stream
    with device.activate(), contextlib.ExitStack() as events:

        def new_event() -> Any:
            (event,) = checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DEFAULT)))
            events.callback(driver.cuEventDestroy, event)
            return event

        start, end = new_event(), new_event()
        checked(driver.cuEventRecord(start, handle))
        work()
        checked(driver.cuEventRecord(end, handle))
        checked(driver.cuEventSynchronize(end))
        return checked(driver.cuEventElapsedTime(start, end))[0] / 1000
