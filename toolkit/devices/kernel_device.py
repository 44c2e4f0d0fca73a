"""All that `cuda` and `emulator` share, which is everything but allocating, transferring and starting a kernel."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from toolkit.devices import cuda_copy
from toolkit.devices.arrays import DeviceArray, Window
from toolkit.devices.base import Device
from toolkit.devices.graph import Graph, capturing
from toolkit.dtypes import bfloat16
from toolkit.jit.compile_errors import drop_frames
from toolkit.jit.target import Target

Dimensions = int | tuple[int, ...]
MAX_ELEMENTS = 2**31 - 1
"""Kernels index with 32 bits, which takes a quarter of the instructions that 64 do."""
ARRIVAL_COUNTERS = 1024


def kernel_dtype(dtype: np.dtype) -> np.dtype:
    """Kernels see bfloat16 as its bits; no tensor is uint16, so the type tells `load` and `store` what it is."""
    return np.dtype(np.uint16) if dtype == bfloat16 else dtype


def _three(dimensions: Dimensions) -> Any:
    sizes = dimensions if isinstance(dimensions, tuple) else (dimensions,)
    return (*map(int, sizes), 1, 1)[: max(3, len(sizes))]


class KernelDevice(Device):
    """A device that runs `@cuda.jit` kernels."""

    family = "cuda"
    target: Target
    card: str | None = None
    """The name of the GPU, where there is a real one."""

    @property
    def compute_capability(self) -> tuple[int, int]:
        return self.target.compute_capability

    @functools.cached_property
    def arrivals(self) -> DeviceArray:
        """Counters at which a launch's blocks note that they have finished. They are zero between launches."""
        return self.from_host(np.zeros(ARRIVAL_COUNTERS, np.uint32))

    def capture(self) -> AbstractContextManager[Graph]:  # type: ignore[override]
        _ = self.arrivals  # its first use uploads it
        return super().capture()

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any: ...

    @abstractmethod
    def _start(self, kernel: Any, grid: Any, block: Any, args: tuple[Any, ...], shared_bytes: int) -> None: ...

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        size = math.prod(shape)
        if size > MAX_ELEMENTS:
            raise ValueError(
                f"shape: got {shape}, {size:,} elements; a shard on {self.name} holds at most {MAX_ELEMENTS:,}"
            )
        return DeviceArray(shape, dtype, self._allocate(size * dtype.itemsize))

    def launch(self, kernel: Any, grid: Dimensions, block: Dimensions, *args: Any, shared_bytes: int = 0) -> None:
        """Start a kernel within the hardware's limits. A grid with no blocks launches nothing."""
        blocks, threads = _three(grid), _three(block)
        if 0 not in blocks:
            self.target.check_launch(blocks, threads, shared_bytes)
            if graph := capturing.get():
                graph.add(self._start, (kernel, blocks, threads, args, shared_bytes))
                return
            try:
                self._start(kernel, blocks, threads, args, shared_bytes)
            except Exception as error:
                drop_frames(error)
                raise

    def fill(self, array: DeviceArray, value: float) -> None:
        cuda_copy.fill(self.launch, array, value)

    def copy(self, target: Window, source: Window) -> None:
        cuda_copy.copy(self.launch, target, source)

    def accumulate(self, target: DeviceArray, source: DeviceArray, reduce: str = "sum") -> None:
        cuda_copy.accumulate(self.launch, target, source, reduce)
