"""What only CUDA tensors need. Our kernels stay on our stream, and events order it with PyTorch's current one."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from toolkit.devices import dlpack
from toolkit.devices.arrays import DeviceArray


class _TorchMemory(NamedTuple):
    pointer: int
    storage: Any


class _Loan:
    """Lives for as long as PyTorch holds one of our blocks."""


class Gpu:
    """A call is `begin`, `wait_for_torch`, our kernels, then `end`. None of them makes the host wait."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.stream = torch.cuda.ExternalStream(int(device.stream.handle), device.index)
        self._returned: collections.deque[tuple[DeviceArray, Any]] = collections.deque()
        """Blocks that PyTorch has dropped, each with the stream whose queued kernels may still use it."""
        self._errors = self._as_torch(device.errors, device.errors)
        self._error_copy: tuple[torch.Tensor, Any] | None = None
        self._lock = threading.Lock()

    def _torch_stream(self) -> Any:
        return torch.cuda.current_stream(self.device.index)

    def begin(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "to_torch: it cannot be captured in a PyTorch CUDA graph, whose replays would use memory that the "
                "toolkit's pool has lent again; call it outside the capture"
            )
        with self._lock:
            returned = [self._returned.popleft() for _ in range(len(self._returned))]
            for stream in {stream for _, stream in returned}:
                self.stream.wait_stream(stream)
            del returned  # only now may the pool lend these blocks again
            self._raise_reported_error()

    def wait_for_torch(self) -> None:
        self.stream.wait_stream(self._torch_stream())

    def end(self) -> None:
        """After this wait, PyTorch may also reuse the memory that we read, so that needs no `record_stream`."""
        stream = self._torch_stream()
        stream.wait_stream(self.stream)
        with self._lock:
            if self._error_copy is None:
                self._error_copy = (self._errors.to("cpu", non_blocking=True), stream.record_event())

    def _raise_reported_error(self) -> None:
        """A bad id raises at the toolkit's next synchronisation, and a PyTorch program may never make one."""
        if self._error_copy is not None and self._error_copy[1].query():
            record, self._error_copy = self._error_copy[0], None
            if record[0]:
                self.device.synchronize()

    def borrow(self, tensor: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        from toolkit.devices.kernel_device import MAX_ELEMENTS  # it needs numba-cuda, which `cpu` does not

        if tensor.device.index != self.device.index:
            raise ValueError(
                f"to_torch: got a tensor on {tensor.device}, but 'cuda' is GPU {self.device.index} in this process; "
                "move it there, or choose the GPU with CUDA_VISIBLE_DEVICES"
            )
        if tensor.numel() > MAX_ELEMENTS:
            raise ValueError(f"to_torch: got a tensor of shape {shape}, wanted at most {MAX_ELEMENTS:,} elements")
        return DeviceArray(shape, dtype, _TorchMemory(tensor.data_ptr(), tensor.untyped_storage()))

    def lend(self, array: DeviceArray) -> torch.Tensor:
        loan = _Loan()
        # The finalizer makes no CUDA call, because it can run on any thread, and in the middle of a capture.
        weakref.finalize(loan, self._returned.append, (array, self._torch_stream()))
        return self._as_torch(array, loan)

    def _as_torch(self, array: DeviceArray, owner: Any) -> torch.Tensor:
        address = dlpack.array_at(array.memory.pointer, array.shape, array.dtype, owner)
        return torch.from_dlpack(dlpack.make_capsule(address, (dlpack.CUDA, self.device.index)))


gpu_of = functools.cache(Gpu)
