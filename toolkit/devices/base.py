"""What every device offers to the layers above."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.devices.arrays import Array, DeviceArray, Window, window
from toolkit.devices.errors import RECORD_LENGTH, to_exception
from toolkit.devices.graph import Calls, Graph, capturing, refuse_in_capture
from toolkit.devices.pool import Pool, as_block
from toolkit.dtypes import int64


class Device(ABC):
    """Allocates and copies C-contiguous arrays."""

    name: str
    family: str
    """Which of an op's launchers runs here: "cuda", "cpu" or "meta"."""
    pool: Pool

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    @abstractmethod
    def upload(self, target: Array, values: np.ndarray) -> None:
        """Overwrite `target` with host values of the same shape and dtype."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """A host copy, once all earlier work is done."""

    @abstractmethod
    def fill(self, array: Array, value: float) -> None: ...

    @abstractmethod
    def copy(self, target: Window, source: Window) -> None:
        """Copy between two windows of one shape and dtype."""

    @abstractmethod
    def accumulate(self, target: Array, source: Array, reduce: str = "sum") -> None:
        """Replace `target` with its elementwise sum or max with `source`. A 16-bit array may meet a float32 one."""

    def zeros(self, shape: Sequence[int], dtype: Any) -> Array:
        array = self.empty(tuple(shape), np.dtype(dtype))
        self.fill(array, 0)
        return array

    def copy_whole(self, target: Array, source: Array) -> None:
        """Copy between two arrays of one shape and dtype."""
        self.copy(window(target), window(source))

    def clone(self, source: Window) -> Array:
        """A new array with the contents of a window."""
        array = self.empty(source.shape, source.array.dtype)
        self.copy(window(array), source)
        return array

    def from_host(self, values: np.ndarray) -> Array:
        refuse_in_capture("a copy from the host")
        array = self.empty(values.shape, values.dtype)
        self.upload(array, values)
        return array

    def to_host(self, array: Array) -> np.ndarray:
        refuse_in_capture("a copy to the host")
        self.synchronize()
        return self.download(array)

    @functools.cached_property
    def errors(self) -> Array:
        """The error record: see `toolkit.devices.errors`."""
        return self.from_host(np.zeros(RECORD_LENGTH, int64))

    def synchronize(self) -> None:
        """Wait for all work, and raise the error that a kernel reported, if any."""
        refuse_in_capture("a synchronisation")
        record = self.download(self.errors)
        if record[0]:
            self.upload(self.errors, np.zeros_like(record))
            raise to_exception(record.tolist())

    def check_now(self) -> None:
        """Called after an op that can report an error. A device that would have to wait overrides it to do nothing."""
        self.synchronize()

    @contextlib.contextmanager
    def capture(self) -> Iterator[Graph]:
        """Note the block's kernel calls in a graph, and run none. The block may not wait for the device."""
        refuse_in_capture("another capture")
        _ = self.errors  # its first use uploads it
        graph = Graph(self)
        token = capturing.set(graph)
        try:
            yield graph
        finally:
            capturing.reset(token)
        graph.cut()

    def block_for_graph(self, nbytes: int) -> Any:
        """A block for a graph's own pool, on loan from the device's. This serves pools of host memory."""
        return as_block(self.pool.lend(nbytes, lambda block: np.frombuffer(block, np.uint8, nbytes)))

    def bundle(self, calls: Calls) -> Callable[[], None]:
        """A function that makes these captured calls."""

        def launch() -> None:
            for function, args in calls:
                function(*args)

        return launch

    def __repr__(self) -> str:
        return f"<device {self.name}>"


class MetaDevice(Device):
    """Has shapes and no values. Tensors on it hold no arrays, so nothing here is ever copied."""

    name = family = "meta"

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return DeviceArray(shape, dtype, None)

    def _no_values(self, *args: Any, **options: Any) -> Any:
        raise RuntimeError("device: got 'meta', which has shapes but no values; wanted 'cpu', 'emulator' or 'cuda'")

    upload = download = fill = copy = accumulate = _no_values

    def synchronize(self) -> None:
        pass
