from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import THREADS, blocks_for, load_vector, store, thread_index, vector_width


@functools.cache
def _cast_kernel(width: int) -> Any:
    @cuda.jit
    def cast(out, x):
        """One thread per vector."""
        first = uint32(thread_index() * width)
        if first < out.size:
            store(out, first, load_vector(x, first, width))

    return cast


def cast(ctx: Context, x: DeviceArray, out: DeviceArray, *, dtype: np.dtype) -> None:
    width = vector_width(x.size, max(x.dtype, out.dtype, key=lambda each: each.itemsize))
    ctx.launch(_cast_kernel(width), blocks_for(x.size // width), THREADS, out.reshape(-1), x.reshape(-1))
