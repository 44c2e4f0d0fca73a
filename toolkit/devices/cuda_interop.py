"""GPU arrays of other libraries, in and out, through `__cuda_array_interface__` and DLPack."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from toolkit.devices import dlpack
from toolkit.devices.arrays import DeviceArray, Window, contiguous_strides
from toolkit.devices.cuda_driver import check_pointer
from toolkit.devices.kernel_device import MAX_ELEMENTS
from toolkit.devices.pool import ALIGNMENT
from toolkit.dtypes import as_dtype, bfloat16

_BFLOAT_TYPESTRS = ("<V2", "|V2")  # the interface has no name for bfloat16; PyTorch writes the first


def copy_in(device: Any, source: Any) -> DeviceArray:
    """A contiguous copy, made on the GPU."""
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("array: got a masked GPU array, wanted a plain one")
    dtype = bfloat16 if interface["typestr"] in _BFLOAT_TYPESTRS else as_dtype(interface["typestr"])
    shape, pointer = tuple(interface["shape"]), interface["data"][0]
    if 0 in shape:
        return device.empty(shape, dtype)
    with device.activate():
        check_pointer("array", pointer)
    byte_strides = interface.get("strides")
    strides = tuple(stride // dtype.itemsize for stride in byte_strides) if byte_strides else contiguous_strides(shape)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    # The copy kernel takes an aligned base, and indices that are not negative.
    base = (pointer + sum(min(reach, 0) for reach in reaches) * dtype.itemsize) // ALIGNMENT * ALIGNMENT
    offset = (pointer - base) // dtype.itemsize
    span = offset + sum(max(reach, 0) for reach in reaches) + 1
    if span > MAX_ELEMENTS:
        raise ValueError(f"array: it spans {span:,} elements of GPU memory, wanted at most {MAX_ELEMENTS:,}")
    device.wait_for_all_streams()
    copy = device.clone(Window(DeviceArray((span,), dtype, SimpleNamespace(pointer=base)), offset, shape, strides))
    device.synchronize()  # the owner may free or change its array as soon as we return
    return copy


def describe(device: Any, array: DeviceArray) -> dict[str, Any]:
    """The `__cuda_array_interface__` of one of ours. It waits for our stream, so the reader need not."""
    device.synchronize()
    typestr = _BFLOAT_TYPESTRS[0] if array.dtype == bfloat16 else array.dtype.str
    pointer = array.memory.pointer if array.size else 0
    return {"version": 3, "shape": array.shape, "typestr": typestr, "data": (pointer, False), "strides": None}


def make_capsule(device: Any, array: DeviceArray) -> Any:
    interface = {**describe(device, array), "typestr": f"<u{array.dtype.itemsize}"}
    interface["data"] = (array.memory.pointer, False)
    address = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return dlpack.make_capsule(address.view(array.dtype), (dlpack.CUDA, device.index))
