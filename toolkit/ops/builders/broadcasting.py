"""Where the elements of broadcast operands lie."""

from __future__ import annotations

import functools

from toolkit.devices.arrays import merge_axes
from toolkit.ops.views.launch import broadcast_strides

Shape = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def operand_strides(shape: Shape, *operands: Shape) -> list[Shape]:
    """The output's shape with axes merged, and the strides of each operand over it. The last strides are 0 or 1."""
    return merge_axes(shape, *(broadcast_strides(each, len(shape)) for each in operands))
