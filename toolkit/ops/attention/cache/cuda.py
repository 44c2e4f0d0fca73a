from __future__ import annotations

import functools
from typing import Any

from numba import cuda

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import THREADS, blocks_for, copy_vector, divmod32, load, report_error, thread_index, vector_width
from toolkit.ops.attention.cache.op import CACHE_IS_FULL


@functools.cache
def _kernel(width: int) -> Any:
    @cuda.jit
    def cache_write(errors, cache, new, start, first_held, capacity):
        """One thread per vector of `new` [batch, length, heads, size]."""
        (_, length, heads, size), held = new.shape, cache.shape[1]
        first, position = thread_index() * width, load(start, 0)
        if position < 0 or position > capacity - length:
            if first == 0:
                report_error(errors, CACHE_IS_FULL, length, position, capacity)
        elif first < new.size:
            token, column = divmod32(first, heads * size)
            batch, member = divmod32(token, length)
            row = position + member - first_held
            if 0 <= row < held:
                copy_vector(cache, (batch * held + row) * heads * size + column, new, first, width)

    return cache_write


def write(ctx: Context, cache: DeviceArray, new: DeviceArray, start: DeviceArray) -> None:
    width = vector_width(new.shape[2] * new.shape[3], new.dtype)
    place = start.reshape(1), ctx.offset("cache")[1], ctx.global_shape("cache")[1]
    ctx.launch(_kernel(width), blocks_for(new.size // width), THREADS, ctx.errors, cache, new, *place)
