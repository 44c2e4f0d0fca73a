"""A launch's arguments as the scalar parameters of a Numba kernel."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.devices import cuda_tensor_map
from toolkit.devices.arrays import DeviceArray, contiguous_strides
from toolkit.devices.kernel_device import kernel_dtype
from toolkit.jit import numba_compat
from toolkit.jit.pointers import Pointers
from toolkit.jit.specializing import array_type
from toolkit.jit.tensor_map import TensorMap

WANTED = "an array, a number, None, or a tuple of those"


@dataclass
class StridedArray:
    """GPU memory that is not a `DeviceArray`. The strides count bytes."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    is_readonly: bool
    owner: Any

    @property
    def layout(self) -> str:
        for layout, order in ("C", 1), ("F", -1):
            shape = self.shape[::order]
            steps = zip(shape, self.strides[::order], byte_strides(shape, self.dtype.itemsize), strict=True)
            if all(size == 1 or stride == dense for size, stride, dense in steps):
                return layout
        return "A"


@dataclass
class Record:
    """A NumPy record, which a kernel takes by the address of its copy."""

    value: np.void
    copy: DeviceArray


class ForeignArgumentError(TypeError):
    """`flatten` met something that is not yet a `StridedArray` or a `Record`, or cannot become one."""


@functools.lru_cache(maxsize=4096)
def byte_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride in contiguous_strides(shape))


def flatten(value: Any, fields: list[Any]) -> Any:
    """Append the value's parameters to `fields`. The result is equal for two values only if their Numba types are."""
    kind = type(value)
    if kind is DeviceArray:
        shape, itemsize = value.shape, value.dtype.itemsize
        # A Numba array is meminfo, parent, size, itemsize, data, shape and strides.
        fields += (0, 0, value.size, itemsize, value.memory.pointer, *shape, *byte_strides(shape, itemsize))
        return value.dtype, len(shape)
    if kind is int:
        fields.append(value)
        return kind if -(2**63) <= value < 2**63 else (kind, value >> 64)
    if kind is Pointers:
        fields += [array.memory.pointer for array in value.arrays]
        return kind, value.arrays[0].dtype, len(value.arrays)
    if isinstance(value, tuple):
        return kind, *[flatten(item, fields) for item in value]
    if value is None:
        fields.append(0)
    elif isinstance(value, enum.Enum):
        return kind, flatten(value.value, fields)
    elif isinstance(value, np.datetime64 | np.timedelta64):
        fields.append(value.view(np.int64))
        return kind, value.dtype
    elif isinstance(value, complex | np.complexfloating):
        fields += (value.real, value.imag)
    elif isinstance(value, int | float | np.number | np.bool_):
        fields.append(value)
    elif kind is StridedArray:
        fields += (0, 0, math.prod(value.shape), value.dtype.itemsize, value.pointer, *value.shape, *value.strides)
        return kind, value.dtype, len(value.shape), value.layout, value.is_readonly
    elif kind is TensorMap:
        if type(value.array) is not DeviceArray:
            raise TypeError(f"TensorMap: got a {type(value.array).__name__}, wanted an array that the device allocated")
        fields.append(cuda_tensor_map.encode(value))
        return kind, value.array.dtype, value.box, value.swizzle
    elif kind is Record:
        fields.append(value.copy.memory.pointer)
        return kind, value.value.dtype
    else:
        raise ForeignArgumentError(f"kernel argument: got a {kind.__name__}, wanted {WANTED}")
    return kind


def type_array(name: str, value: DeviceArray | StridedArray | Record) -> Any:
    if isinstance(value, Record):
        return numba_compat.scalar_type(value.value)
    if isinstance(value, DeviceArray):
        return array_type(name, kernel_dtype(value.dtype), value.ndim, "C")
    return array_type(name, kernel_dtype(value.dtype), len(value.shape), value.layout, value.is_readonly)
