from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    divmod32,
    dropout_mask,
    load_vector,
    mask_vector,
    store,
    strided_layout,
    strided_offset,
    thread_index,
    vector_width,
)
from toolkit.ops.dropout.rows import global_rows
from toolkit.philox import threshold


@functools.cache
def _kernel(width: int) -> Any:
    @cuda.jit
    def dropout(out, x, key, columns, first_row, row_axes, first_column, limit, keep_scale):
        """One thread per vector. It finds the vector's global row and column, and draws the bits that belong there."""
        first = uint32(thread_index() * width)
        if first < x.size:
            row, column = divmod32(first, columns)
            kept = dropout_mask(key, first_row + strided_offset(row, row_axes), first_column + column, limit)
            store(out, first, mask_vector(kept, load_vector(x, first, width) * keep_scale))

    return dropout


def dropout(
    ctx: Context, x: DeviceArray, key: DeviceArray, out: DeviceArray, *, rate: float, keep_scale: float
) -> None:
    rows, columns = global_rows(ctx, "x", x.shape), math.prod(x.shape[-1:])
    width = vector_width(math.gcd(columns, rows.first_column), x.dtype)
    place = (columns, rows.first, strided_layout(rows.sizes, rows.strides), rows.first_column)
    args = (out.reshape(-1), x.reshape(-1), key, *place, threshold(rate), compute_dtype(x.dtype).type(keep_scale))
    ctx.launch(_kernel(width), blocks_for(x.size // width), THREADS, *args)
