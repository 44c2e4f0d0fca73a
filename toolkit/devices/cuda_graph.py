"""A real CUDA graph, made by stream capture through the driver API."""

from __future__ import annotations

import weakref

from cuda.bindings import driver
from numba import cuda

from toolkit.devices.cuda import CudaDevice, checked
from toolkit.devices.graph import Calls


class CudaGraph:
    """Call it to launch, in order with the device's other work, the kernels that `calls` start."""

    def __init__(self, device: CudaDevice, calls: Calls) -> None:
        self._device = device
        self._calls = calls  # their arguments own the memory whose addresses the graph holds
        device._enter()
        # A stream of its own keeps other threads' work out. Relaxed mode lets a kernel's first launch load its module.
        stream = cuda.stream()
        handle, mode = int(stream.handle), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with cuda.defer_cleanup():  # freeing memory synchronises the device, which would void the capture
            checked(driver.cuStreamBeginCapture(handle, mode))
            try:
                for start, args in calls:
                    start(*args, stream=stream)
            except BaseException:
                status, unfinished = driver.cuStreamEndCapture(handle)
                if status == driver.CUresult.CUDA_SUCCESS:
                    driver.cuGraphDestroy(unfinished)
                raise
            (graph,) = checked(driver.cuStreamEndCapture(handle))
        try:
            (self._executable,) = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def __call__(self) -> None:
        checked(driver.cuGraphLaunch(self._executable, self._device._enter()))
