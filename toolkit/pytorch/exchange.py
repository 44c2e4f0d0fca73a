"""`Exchange`: passes memory between PyTorch and the toolkit, for one forward or backward call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from toolkit.core.tensor import Tensor, Version, clock
from toolkit.devices import dlpack
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.dtypes import DTYPES
from toolkit.pytorch.gpu import Gpu, gpu_of
from toolkit.sharding.spec import replicated

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
TOOLKIT_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
CUDA_ALIGNMENT = 16
"""Bytes, for 128-bit accesses. The cpu kernels need only each element to be aligned."""


class Exchange:
    """A context manager. Inside it, PyTorch may not touch the data of what `give` returns."""

    def __init__(self, device: Device) -> None:
        self.device, self.started = device, next(clock)
        self.shared: dict[Version, torch.Tensor] = {}
        """The torch tensor for each block of memory that has gone either way."""
        self._gpu: Gpu | None = gpu_of(device) if device.name == "cuda" else None

    def __enter__(self) -> Exchange:
        if self._gpu:
            self._gpu.begin()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._gpu:
            self._gpu.end()

    def take(self, tensors: Sequence[torch.Tensor]) -> list[Tensor]:
        """Toolkit tensors on the same memory; or on a copy, where our kernels could not use it."""
        usable = list(map(self._usable, tensors))
        if self._gpu:
            self._gpu.wait_for_torch()  # after the copies, which are on PyTorch's stream
        taken = []
        for each in usable:
            shape, dtype = tuple(each.shape), TOOLKIT_DTYPES[each.dtype]
            taken.append(Tensor(replicated(shape), dtype, self.device, [self._array(each, shape, dtype)]))
            self.shared[taken[-1]._version] = each
        return taken

    def _usable(self, tensor: torch.Tensor) -> torch.Tensor:
        alignment = CUDA_ALIGNMENT if self._gpu else tensor.element_size()
        if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % alignment == 0:
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)

    def _array(self, tensor: torch.Tensor, shape: tuple[int, ...], dtype: Any) -> Array:
        if 0 in shape:  # its pointer may be null
            return self.device.empty(shape, dtype)
        if self._gpu:
            return self._gpu.borrow(tensor, shape, dtype)
        # Not `numpy()`, after which PyTorch can never resize the storage, as FSDP does.
        array = dlpack.array_at(tensor.data_ptr(), shape, dtype, tensor.untyped_storage())
        return array if self.device.family == "cpu" else self.device.from_host(array)

    def is_new(self, tensor: Tensor) -> bool:
        """Whether its memory was taken or made in this call."""
        return tensor._version.created > self.started

    def give(self, tensor: Tensor) -> torch.Tensor:
        """A torch tensor on the same memory. If PyTorch has that memory already, a view, so that it knows the alias."""
        if (known := self.shared.get(tensor._version)) is not None:
            return known.view(tensor.shape)
        return self.give_unaliased(tensor)

    def give_unaliased(self, tensor: Tensor) -> torch.Tensor:
        """A torch tensor that PyTorch may overwrite: on the same memory if nothing else uses that, else on a copy."""
        if tensor._version in self.shared or not self.is_new(tensor):
            tensor = tensor.detach().clone()
        (array,) = tensor._pieces
        if self._gpu:
            given = self._gpu.lend(array)
        else:
            host = array if self.device.family == "cpu" else self.device.download(array)
            given = torch.from_dlpack(dlpack.make_capsule(host))
        self.shared[tensor._version] = given
        return given
