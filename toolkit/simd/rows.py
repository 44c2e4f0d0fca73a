"""Whole-row writes for `cpu` kernels that only move memory. A kernel that uses them ends with `simd.fence()`."""

from __future__ import annotations

import numpy as np

from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline
from toolkit.simd.types import CACHE_LINE

_LEAST_STREAMED_BYTES = 8 << 20


def is_streamed(out: np.ndarray) -> bool:
    """Whether to write past the caches: `out` is too large for them, and its rows are whole cache lines."""
    return out.nbytes >= _LEAST_STREAMED_BYTES and out.shape[-1] * out.itemsize % CACHE_LINE == 0


@inline
def put_flat(out, index, count, values, streams):
    """Write up to `count` lanes. With `streams`, rows are whole vectors."""
    if streams:
        simd.stream(out, index, values)
    else:
        simd.store_part(out, index, count, values)


@inline
def put(out, row, column, values, streams):
    """Write a vector into a matrix, up to the end of the row."""
    width = out.shape[1]
    put_flat(out, row * width + column, width - column, values, streams)


@inline
def take(source, row, column):
    """Read a vector from a matrix, with zeros past the end of the row."""
    width = source.shape[1]
    return simd.load_part(source, row * width + column, width - column, 0)


@inline
def take_and_prefetch(source, row, column, later_row):
    """`take`, and start on the same part of a row that comes soon: a processor cannot foresee a jump between rows."""
    index = later_row * source.shape[1] + column
    if 0 <= later_row - row <= 2:  # in order, so the processor is already bringing it to the second level
        simd.prefetch(source, index)
    else:
        simd.prefetch_far(source, index)
    return take(source, row, column)


@inline
def zero_row(out, row, streams):
    for column in range(0, out.shape[1], simd.lanes(out)):
        put(out, row, column, simd.full(out, 0), streams)


@inline
def copy_row(out, row, source, source_row, later_row, streams):
    for column in range(0, out.shape[1], simd.lanes(out)):
        put(out, row, column, take_and_prefetch(source, source_row, column, later_row), streams)
