"""Streams whose work goes on beside the device's own, ordered against it by events."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from toolkit.devices.cuda import CudaDevice, Stream
from toolkit.devices.cuda_driver import checked

_in_flight: weakref.WeakKeyDictionary[CudaDevice, dict[Any, Any]] = weakref.WeakKeyDictionary()
"""By the event that ends it, what owns the memory of some work. The pool would lend that memory to the main stream."""


class SideStream:
    def __init__(self, device: CudaDevice) -> None:
        self._device, self._in_flight = device, _in_flight.setdefault(device, {})
        with device.activate():
            _, highest = checked(driver.cuCtxGetStreamPriorityRange())  # or a large grid would keep its blocks out
            flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = Stream(*checked(driver.cuStreamCreateWithPriority(flags, highest)))

    def run(self, work: Callable[[], None]) -> Callable[[], None]:
        """Put `work` here, behind all that is on the main stream so far. The result puts the main stream behind it.

        The arrays that `work` refers to or allocates are held until then, or until it is found to be complete.
        """
        device = self._device
        with device.activate():
            self._release_completed()
            _wait_for(_record(device.stream), self.stream)
            with device.on_stream(self.stream) as loans:
                work()
            self._in_flight[key := object()] = (_record(self.stream), work, loans)

        def join() -> None:
            if held := self._in_flight.pop(key, None):
                with device.activate():
                    _wait_for(held[0], device.stream)

        return join

    def _release_completed(self) -> None:
        for key, (event, *_) in list(self._in_flight.items()):
            if (status := driver.cuEventQuery(event))[0] != driver.CUresult.CUDA_ERROR_NOT_READY:
                checked(status)
                checked(driver.cuEventDestroy(self._in_flight.pop(key)[0]))


def _record(stream: Stream) -> Any:
    (event,) = checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
    checked(driver.cuEventRecord(event, stream.handle))
    return event


def _wait_for(event: Any, stream: Stream) -> None:
    checked(driver.cuStreamWaitEvent(stream.handle, event, 0))
    checked(driver.cuEventDestroy(event))  # the driver keeps it for as long as the wait needs it
