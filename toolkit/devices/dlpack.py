"""DLPack, by way of NumPy's. NumPy knows neither bfloat16 nor GPU memory, so its capsules are relabelled."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from toolkit.dtypes import bfloat16

CPU, CUDA = 1, 2
_UNSIGNED, _BFLOAT = 1, 4
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    return _Header.from_address(_capsule_pointer(capsule, b"dltensor"))


class _Offer:
    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def read_host_array(source: Any) -> np.ndarray:
    """A view of another library's array in host memory."""
    capsule = source.__dlpack__()
    is_bfloat = _header(capsule).type_code == _BFLOAT
    if is_bfloat:
        _header(capsule).type_code = _UNSIGNED
    array = np.from_dlpack(_Offer(capsule))  # type: ignore[arg-type]
    return array.view(bfloat16) if is_bfloat else array


def array_at(pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any) -> np.ndarray:
    """A writable, contiguous array at an address. It keeps `owner` alive, and making it reads nothing."""
    interface = {"version": 3, "shape": shape, "typestr": f"<u{dtype.itemsize}", "data": (pointer, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def make_capsule(array: np.ndarray, device: tuple[int, int] = (CPU, 0)) -> Any:
    """A capsule that keeps `array` alive. For a GPU, `array` only carries the address and is never read."""
    capsule = (array.view(np.uint16) if array.dtype == bfloat16 else array).__dlpack__()
    header = _header(capsule)
    header.device_type, header.device_id = device
    if array.dtype == bfloat16:
        header.type_code = _BFLOAT
    return capsule
