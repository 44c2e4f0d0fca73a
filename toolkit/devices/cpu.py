"""The `cpu` device: NumPy arrays from a pool, and Numba kernels on worker threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.devices.arrays import Window
from toolkit.devices.base import Device
from toolkit.devices.graph import Calls, capturing
from toolkit.devices.pool import ALIGNMENT, Pool, as_block
from toolkit.devices.threads import is_worth_threads, run_in_parallel
from toolkit.jit.numba_compat import entry_point


def host_block(nbytes: int) -> Any:
    """Aligned host memory."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return as_block(raw[start : start + nbytes])


@functools.lru_cache(maxsize=4096)
def array_layout(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, Callable[[Any], np.ndarray]]:
    """An array's bytes, and what makes it from a block."""
    return math.prod(shape) * dtype.itemsize, functools.partial(np.ndarray, shape, dtype)  # type: ignore[arg-type]


def _strided(part: Window) -> np.ndarray:
    itemsize = part.array.itemsize
    strides = [stride * itemsize for stride in part.strides]
    bits = part.array.reshape(-1).view(f"u{itemsize}")
    return np.ndarray(part.shape, bits.dtype, bits, part.offset * itemsize, strides)


def _copy_range(start: int, stop: int, target: np.ndarray, source: np.ndarray) -> None:
    target[start:stop] = source[start:stop]


def _fill_range(start: int, stop: int, array: np.ndarray, value: float) -> None:
    array[start:stop] = value


def _accumulate_range(start: int, stop: int, combine: np.ufunc, target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        combine(target[start:stop], source[start:stop], out=target[start:stop])


class CpuDevice(Device):
    name = family = "cpu"

    def __init__(self) -> None:
        self.pool = Pool(host_block)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes, wrap = array_layout(shape, dtype)
        return (capturing.get() or self).pool.lend(nbytes, wrap)

    def upload(self, target: np.ndarray, values: np.ndarray) -> None:
        target[...] = values

    def download(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def check_now(self) -> None:
        if self.errors[0]:
            self.synchronize()

    def bundle(self, calls: Calls) -> Callable[[], None]:
        """A graph's arguments never change, so Numba need not look at their types each time."""
        return super().bundle([(entry_point(kernel, args), args) for kernel, args in calls])

    def run(self, kernel: Callable[..., Any], *args: Any) -> None:
        """Call a kernel once, or note it in the graph that is being captured."""
        if graph := capturing.get():
            graph.add(kernel, args)
        else:
            kernel(*args)

    def parallel(self, kernel: Callable[..., None], count: int, *args: Any, cost: int) -> None:
        """Call ``kernel(start, stop, *args)`` over ``range(count)``; `cost` is the rough number of operations."""
        if is_worth_threads(cost):
            self.run(run_in_parallel, kernel, count, args, cost)
        elif count and capturing.get():
            self.run(kernel, 0, count, *args)
        elif count:
            kernel(0, count, *args)

    def fill(self, array: np.ndarray, value: float) -> None:
        self.parallel(_fill_range, array.size, array.reshape(-1), value, cost=array.size)

    def copy(self, target: Window, source: Window) -> None:
        size = math.prod(target.shape)
        if size:
            into, out_of = (np.atleast_1d(_strided(part).squeeze()) for part in (target, source))
            self.parallel(_copy_range, len(into), into, out_of, cost=size)

    def copy_whole(self, target: np.ndarray, source: np.ndarray) -> None:
        if is_worth_threads(target.size):
            super().copy_whole(target, source)
        else:
            self.run(np.copyto, target, source)

    def accumulate(self, target: np.ndarray, source: np.ndarray, reduce: str = "sum") -> None:
        combine = np.add if reduce == "sum" else np.maximum
        self.parallel(_accumulate_range, target.size, combine, target.reshape(-1), source.reshape(-1), cost=target.size)
