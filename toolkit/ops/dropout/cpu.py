from __future__ import annotations

import math

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.dropout.rows import global_rows
from toolkit.philox import threshold
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel
from toolkit.simd.random import bits_to_mask, keep_bits

BITS_PER_DRAW = 64


@inline
def global_row(row, first_row, layout):
    """The rows of `layout` are the sizes and the strides of a `GlobalRows`."""
    for axis in range(layout.shape[1] - 1, -1, -1):
        first_row += row % layout[0, axis] * layout[1, axis]
        row //= layout[0, axis]
    return first_row


@kernel
def dropout_rows(start, stop, out, x, key, first_row, layout, first_column, limit, keep_scale):
    width = x.shape[1]
    for row in range(start, stop):
        row_in_whole = global_row(row, first_row, layout)
        for first in range(0, width, BITS_PER_DRAW):
            bits = keep_bits(key, row_in_whole, first_column + first, limit)
            for column in range(first, min(first + BITS_PER_DRAW, width), simd.lanes(x)):
                values = simd.load_part(x, row * width + column, width - column, 0)
                kept = simd.select(bits_to_mask(x, bits >> (column - first)), values * keep_scale, 0)
                simd.store_part(out, row * width + column, width - column, kept)


@in_float32
def dropout(ctx: Context, x: np.ndarray, key: np.ndarray, out: np.ndarray, *, rate: float, keep_scale: float) -> None:
    rows, width = global_rows(ctx, "x", x.shape), math.prod(x.shape[-1:])
    place = (rows.first, np.array([rows.sizes, rows.strides], np.int64), rows.first_column)
    args = (out.reshape(-1, width), x.reshape(-1, width), key, *place, threshold(rate), x.dtype.type(keep_scale))
    ctx.parallel(dropout_rows, x.size // width, *args, cost=6 * x.size)
