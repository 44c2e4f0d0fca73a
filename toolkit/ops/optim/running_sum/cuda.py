from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray, flat
from toolkit.kernel import THREADS, blocks_for, load_master, load_vector, store, thread_index, vector_width


@functools.cache
def _kernel(width: int) -> Any:
    @cuda.jit
    def accumulate_in_float32(rounded, total, addend):
        """One thread per vector."""
        first = uint32(thread_index() * width)
        if first < total.size:
            values = load_master(rounded, total, first, width) + load_vector(addend, first, width)
            store(total, first, values)
            store(rounded, first, values)

    return accumulate_in_float32


def accumulate(ctx: Context, rounded: DeviceArray, total: DeviceArray, addend: DeviceArray) -> None:
    width = vector_width(rounded.size, rounded.dtype)
    ctx.launch(_kernel(width), blocks_for(rounded.size // width), THREADS, *flat(rounded, total, addend))
