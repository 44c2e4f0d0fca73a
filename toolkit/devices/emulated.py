"""The `emulator` device: the PTX of the CUDA kernels, run on host memory."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from toolkit import emulator
from toolkit.devices.arrays import DeviceArray
from toolkit.devices.cpu import host_block
from toolkit.devices.graph import capturing, refuse_in_capture
from toolkit.devices.kernel_device import KernelDevice, kernel_dtype
from toolkit.devices.pool import Pool
from toolkit.jit.limits import Architecture
from toolkit.jit.target import emulated_target
from toolkit.jit.tensor_map import TensorMap


def _host_view(array: DeviceArray, dtype: np.dtype) -> np.ndarray:
    return array.memory[: array.nbytes].view(dtype).reshape(array.shape)


def _argument(value: Any) -> Any:
    if isinstance(value, DeviceArray):
        return _host_view(value, kernel_dtype(value.dtype))
    if isinstance(value, TensorMap):
        return value.of(_argument(value.array))
    if isinstance(value, tuple):
        items = map(_argument, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, np.ndarray):
        raise TypeError("kernel argument: got a host array, wanted one that the device allocated")
    return value


class EmulatorDevice(KernelDevice):
    def __init__(self, name: str, architecture: Architecture) -> None:
        self.name, self.target = name, emulated_target(architecture)
        self.pool = Pool(host_block)
        self._stream = threading.RLock()  # as on a GPU, one launch follows another, so they can share `arrivals`

    def _allocate(self, nbytes: int) -> np.ndarray:
        memory = (capturing.get() or self).pool.lend(nbytes, lambda block: np.frombuffer(block, np.uint8, nbytes))
        # Fresh memory reads as NaN or -1, so a kernel that forgets to write an element cannot pass by luck.
        memory.fill(0xFF)
        return memory

    def upload(self, target: DeviceArray, values: np.ndarray) -> None:
        refuse_in_capture("a copy from the host")
        _host_view(target, target.dtype)[...] = values

    def download(self, array: DeviceArray) -> np.ndarray:
        refuse_in_capture("a copy to the host")
        return _host_view(array, array.dtype).copy()

    def _start(self, kernel: Any, grid: Any, block: Any, args: tuple[Any, ...], shared_bytes: int) -> None:
        with self._stream:
            try:
                emulator.run(kernel, grid, block, _argument(args), shared_bytes, self.target.compiled_for)
            except BaseException:  # such as Stop, which leaves some blocks counted
                if "arrivals" in vars(self):
                    self.arrivals.memory.fill(0)
                raise
