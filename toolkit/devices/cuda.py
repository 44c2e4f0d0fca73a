"""The `cuda` device: the only code that needs a GPU. All work runs in order on one stream, so buffers reuse safely."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv.driver import CudaAPIError
from numba.cuda.np.numpy_support import from_dtype
from numba.cuda.typing.typeof import typeof, typeof_impl

from toolkit.devices.arrays import DeviceArray, contiguous_strides
from toolkit.devices.graph import Calls, capturing, refuse_in_capture
from toolkit.devices.kernel_device import KernelDevice, kernel_dtype
from toolkit.devices.pool import Pool
from toolkit.machine import place_on_machine

_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values of a driver call, which returns its status first."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[1:]


class GpuMemory:
    """A loan of one pooled block."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.pointer: int = block.pointer if isinstance(block, GpuMemory) else block.__cuda_array_interface__["data"][0]


@functools.cache
def _array_type(dtype: np.dtype, ndim: int) -> Any:
    return types.Array(from_dtype(kernel_dtype(dtype)), ndim, "C")


@typeof_impl.register(DeviceArray)
def _type_device_array(array: DeviceArray, context: Any) -> Any:
    return _array_type(array.dtype, array.ndim)


class _Arguments:
    """A numba-cuda argument extension that passes a `DeviceArray` or None to a kernel."""

    @staticmethod
    def prepare_args(kind: Any, value: Any, **launch: Any) -> tuple[Any, Any]:
        if value is None:
            return types.uint64, 0
        if not isinstance(value, DeviceArray):
            return kind, value
        itemsize = value.dtype.itemsize
        strides = [stride * itemsize for stride in contiguous_strides(value.shape)]
        # The fields of a Numba array: meminfo, parent, size, itemsize, data, shape, strides.
        fields = (0, 0, value.size, itemsize, value.memory.pointer, *value.shape, *strides)
        return types.UniTuple(types.int64, len(fields)), fields


def _gpu_block(nbytes: int) -> Any:
    try:
        return cuda.device_array(nbytes, np.uint8)
    except CudaAPIError as error:
        if error.code != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise
        raise MemoryError(f"the GPU has no room for {nbytes:,} more bytes") from error


class CudaDevice(KernelDevice):
    name = "cuda"

    def __init__(self) -> None:
        if (place := place_on_machine()) and place[1] > 1:
            cuda.select_device(place[0] % len(cuda.gpus))  # each MPI rank takes its own GPU
        self._gpu = cuda.get_current_device()
        self._process = os.getpid()
        self._shared_limits: dict[Any, int] = {}
        self.compute_capability = tuple(self._gpu.compute_capability)
        self.stream = cuda.stream()
        self.pool = Pool(_gpu_block)
        # Small problems make small grids; the warning about them is meant for whoever picks the grid.
        cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False

    def _enter(self) -> int:
        """Make the GPU's context current in this thread, and return the stream's handle."""
        if os.getpid() != self._process:
            raise RuntimeError("CUDA cannot be used in a forked child; start processes with the 'spawn' method")
        cuda.current_context(self._gpu.id)
        return int(self.stream.handle)

    def _allocate(self, nbytes: int) -> GpuMemory:
        self._enter()
        return (capturing.get() or self).pool.lend(nbytes, GpuMemory)

    def upload(self, target: DeviceArray, values: np.ndarray) -> None:
        refuse_in_capture("a copy from the host")
        host = np.ascontiguousarray(values)
        if host.size:
            checked(driver.cuMemcpyHtoDAsync(target.memory.pointer, host.ctypes.data, host.nbytes, self._enter()))
            self.stream.synchronize()

    def download(self, array: DeviceArray) -> np.ndarray:
        refuse_in_capture("a copy to the host")
        host = np.empty(array.shape, array.dtype)
        if host.size:
            checked(driver.cuMemcpyDtoHAsync(host.ctypes.data, array.memory.pointer, host.nbytes, self._enter()))
            self.stream.synchronize()
        return host

    @property
    def index(self) -> int:
        return self._gpu.id

    def wait_for_all_streams(self) -> None:
        self._enter()
        cuda.synchronize()

    def check_now(self) -> None:
        """Errors surface at the next synchronisation; waiting after each op would stall the GPU."""

    def block_for_graph(self, nbytes: int) -> GpuMemory:
        return self.pool.lend(nbytes, GpuMemory)

    def bundle(self, calls: Calls) -> Callable[[], None]:
        from toolkit.devices.cuda_graph import CudaGraph

        return CudaGraph(self, calls)

    def _start(self, kernel: Any, grid: Any, block: Any, args: Any, shared_bytes: int, stream: Any = None) -> None:
        self._enter()
        if _Arguments not in kernel.extensions:
            kernel.extensions.append(_Arguments)
        if shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
            self._allow_shared_memory(kernel.compile(tuple(map(typeof, args))), shared_bytes)
        kernel[grid, block, self.stream if stream is None else stream, shared_bytes](*args)

    def _allow_shared_memory(self, compiled: Any, shared_bytes: int) -> None:
        if self._shared_limits.get(compiled, 0) < shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(
                driver.cuKernelSetAttribute(limit, shared_bytes, compiled.library.get_cufunc().handle, self._gpu.id)
            )
            self._shared_limits[compiled] = shared_bytes
