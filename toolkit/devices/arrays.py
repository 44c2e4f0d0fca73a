"""Local arrays. On `cpu` they are NumPy's; elsewhere they are opaque, so that no op can compute on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any  # a NumPy array or a DeviceArray; always C-contiguous


class DeviceArray:
    """A shape and a dtype laid over a device's memory. Its contents are reached only by kernels and copies."""

    __slots__ = ("dtype", "memory", "shape", "size")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, memory: Any) -> None:
        self.shape, self.dtype, self.memory = shape, dtype, memory
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, *sizes: Any) -> DeviceArray:
        shape = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        if -1 in shape:
            missing = self.size // max(-math.prod(shape), 1)
            shape = tuple(missing if size == -1 else size for size in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"shape: got {shape}, wanted one with the {self.size} elements of {self.shape}")
        return DeviceArray(shape, self.dtype, self.memory)

    def view(self, dtype: Any) -> DeviceArray:
        """The same bytes as another type; as in NumPy, the last axis takes up the change of size."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == self.dtype.itemsize:
            return DeviceArray(self.shape, dtype, self.memory)
        last, remainder = divmod(self.shape[-1] * self.dtype.itemsize, dtype.itemsize)
        if remainder:
            raise ValueError(f"dtype: got {dtype}, wanted one that divides a row of {self}")
        return DeviceArray((*self.shape[:-1], last), dtype, self.memory)

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype})"


class Window(NamedTuple):
    """Part of an array, as seen by a strided copy. The offset and the strides count elements."""

    array: Array
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def window(array: Array, start: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> Window:
    """The block of `shape` that begins at `start`; by default the whole array."""
    strides = contiguous_strides(array.shape)
    offset = 0 if start is None else sum(index * stride for index, stride in zip(start, strides, strict=True))
    return Window(array, offset, tuple(array.shape if shape is None else shape), strides)


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """Drop axes of length 1 and join neighbours that every operand steps through evenly.

    Returns the new shape, then each operand's new strides. At least one axis remains.
    """
    merged: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if merged and all(outer == step * size for outer, step in zip(merged[-1][1:], steps, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *steps))
    return list(zip(*(merged or [(1,) * (1 + len(strides))]), strict=True))


def flat(*arrays: Any) -> list[Any]:
    """One-dimensional views, so that one compiled kernel serves every rank. None stays None."""
    return [None if array is None else array.reshape(-1) for array in arrays]
