"""The axis that is indexed, as one device sees it. The checks are plain Python that `@cuda.jit` and `@njit` compile."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.devices.arrays import Array
from toolkit.devices.errors import error_code

BAD_INDEX = error_code("index: got {}, which is out of range for axis {} of length {}", IndexError)
_BITS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}


class Axis(NamedTuple):
    """Of an axis's `length` positions, this device has the `held` that start at `first`."""

    number: int
    """What an error calls it."""
    length: int
    first: int
    held: int
    lowest: int
    """The least index that is not an error."""
    wrap: int
    """What is added to a negative index."""


def local_axis(ctx: Context, name: str, array: Array, dim: int, lowest: int = 0) -> Axis:
    """An axis of the input or output of that name. Indices from `lowest` to -1 select nothing."""
    return Axis(dim, ctx.global_shape(name)[dim], ctx.offset(name)[dim], array.shape[dim], lowest, 0)


def subscripted_axes(
    ctx: Context, name: str, array: Array, dim: int, numbers: tuple[int, ...], wraps: bool
) -> list[Axis]:
    """The consecutive axes from `dim` on that errors call by these `numbers`."""
    axes = [local_axis(ctx, name, array, dim + each)._replace(number=number) for each, number in enumerate(numbers)]
    return [axis._replace(lowest=-axis.length, wrap=axis.length) if wraps else axis for axis in axes]


def is_bad(index, axis):
    return index < axis.lowest or index >= axis.length


def place_on(index, axis):
    """The position among those that this device holds, or EMPTY."""
    place = (index + axis.wrap if index < 0 else index) - axis.first
    return place if 0 <= place < axis.held else EMPTY


def around(array: Array, start: int, count: int = 1) -> Array:
    """A view as [outer, middle, inner], in which the middle is `count` axes from `start` on."""
    parts = array.shape[:start], array.shape[start : start + count], array.shape[start + count :]
    return array.reshape(tuple(map(math.prod, parts)))


def as_bits(array: Array) -> Array:
    """A view as integers of the same size, so that one kernel serves several dtypes and changes no bit."""
    return array.view(_BITS[array.dtype.itemsize])
