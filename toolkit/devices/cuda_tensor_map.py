"""Has the driver encode a `TensorMap` as the 128 bytes that a kernel takes."""

from __future__ import annotations

import ctypes
import functools

from cuda.bindings import driver

from toolkit.devices.cuda_driver import checked
from toolkit.jit.tensor_map import TENSOR_MAP_BYTES, TensorMap

Sizes = tuple[int, ...]


def encode(view: TensorMap) -> bytes:
    itemsize = view.array.dtype.itemsize
    address = view.array.memory.pointer + view.start * itemsize
    return _encode(address, itemsize, view.shape, view.strides, view.box, view.swizzle)


@functools.lru_cache(maxsize=4096)  # the pool gives a training step the same addresses again
def _encode(address: int, itemsize: int, shape: Sizes, strides: Sizes, box: Sizes, swizzle: int) -> bytes:
    """A copy that fills with zeros needs only the elements' size. The driver lists the contiguous axis first."""
    (encoded,) = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            len(shape),
            address,
            [driver.cuuint64_t(size) for size in shape[::-1]],
            [driver.cuuint64_t(stride * itemsize) for stride in strides[-2::-1] or (0,)],
            [driver.cuuint32_t(size) for size in box[::-1]],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
