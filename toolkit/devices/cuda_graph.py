"""A real CUDA graph, made by stream capture through the driver API."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from cuda.bindings import driver

from toolkit.devices.cuda_driver import checked
from toolkit.devices.cuda_kernel import LoadedKernel
from toolkit.devices.graph import Calls


class _Gpu(Protocol):
    capture_lock: Any

    @property
    def stream(self) -> Any: ...

    def activate(self) -> contextlib.AbstractContextManager[None]: ...

    def bind(self, kernel: Any, grid: Any, block: Any, args: Any, shared_bytes: int) -> tuple[LoadedKernel, Any]: ...


class CudaGraph:
    """Call it to launch, in order with the device's other work, the kernels that `calls` start."""

    def __init__(self, device: _Gpu, calls: Calls) -> None:
        self._device = device
        self._calls = calls  # their arguments own the memory whose addresses the graph holds
        self._can_raise: dict[LoadedKernel, Any] = {}
        with device.activate():
            # Compiling, loading and waiting for other libraries all come first, so the capture holds only launches.
            launches = []
            for _, (kernel, grid, block, args, shared_bytes) in calls:
                loaded, fields = device.bind(kernel, grid, block, args, shared_bytes)
                launches.append(functools.partial(loaded.launch, grid, block, shared_bytes, fields))
                if loaded.can_raise:
                    self._can_raise[loaded] = kernel
            with device.capture_lock:
                graph = _capture(launches)
            try:
                (self._executable,) = checked(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def __call__(self) -> None:
        with self._device.activate():
            checked(driver.cuGraphLaunch(self._executable, self._device.stream.handle))
            for loaded, kernel in self._can_raise.items():
                loaded.check_raised(kernel, self._device.stream.handle)


@contextlib.contextmanager
def _non_blocking_stream() -> Iterator[int]:
    """While a blocking stream captures, any thread's work on the default stream is an error."""
    (stream,) = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    try:
        yield int(stream)
    finally:
        driver.cuStreamDestroy(stream)


def _capture(launches: Sequence[Callable[[int], None]]) -> Any:
    # A stream of its own keeps other threads' work out. Relaxed mode lets them allocate meanwhile.
    with _non_blocking_stream() as handle:
        checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for launch in launches:
                launch(handle)
        except BaseException:
            status, unfinished = driver.cuStreamEndCapture(handle)
            if status == driver.CUresult.CUDA_SUCCESS:
                driver.cuGraphDestroy(unfinished)
            raise
        return checked(driver.cuStreamEndCapture(handle))[0]
