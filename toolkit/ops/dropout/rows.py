"""Where a shard's rows lie among the global rows, which is what the random bits are keyed by."""

from __future__ import annotations

from typing import NamedTuple

from toolkit.core.context import Context
from toolkit.devices.arrays import contiguous_strides, merge_axes


class GlobalRows(NamedTuple):
    """A local row, taken apart by `sizes` and put together by `strides`, lies that far after global row `first`."""

    first: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    first_column: int


def global_rows(ctx: Context, name: str, local_shape: tuple[int, ...]) -> GlobalRows:
    *leading, first_column = ctx.offset(name) or (0,)
    strides = contiguous_strides(ctx.global_shape(name)[:-1])
    first = sum(index * stride for index, stride in zip(leading, strides, strict=True))
    sizes, steps = merge_axes(local_shape[:-1], strides)
    return GlobalRows(first, sizes, steps, first_column)
