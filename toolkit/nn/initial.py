"""Initial values of parameters. They are drawn on the host, so no device or mesh changes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.arguments import check_integer, check_number
from toolkit.core.creation import from_pieces
from toolkit.core.random import host_generator
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import as_dtype, float32
from toolkit.sharding.spec import replicated


class Initializer:
    """Makes the parameters of one layer. On the `meta` device it draws nothing."""

    def __init__(self, dtype: Any = None, device: str | None = None) -> None:
        self.dtype, self.device = float32 if dtype is None else as_dtype(dtype), get_device(device)

    def normal(self, *shape: int, std: float) -> Tensor:
        return self._parameter(shape, lambda: host_generator().standard_normal(shape, np.float32) * np.float32(std))

    def matrix(self, *shape: int, std: float | None, default_std: float) -> Tensor:
        """For a layer whose caller may choose the `std`."""
        return self.normal(*shape, std=default_std if std is None else check_number("std", std, least=0))

    def constant(self, *shape: int, value: float = 0) -> Tensor:
        return self._parameter(shape, lambda: np.full(shape, value, np.float32))

    def _parameter(self, shape: tuple[int, ...], draw: Any) -> Tensor:
        def piece(rank: int) -> Any:
            return self.device.from_host(draw().astype(self.dtype, copy=False))

        parameter = from_pieces(replicated(shape), self.dtype, self.device, piece)
        parameter.requires_grad = True
        return parameter


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        check_integer(name, size, least=1)
