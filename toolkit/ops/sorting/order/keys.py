"""Every dtype is sorted as integers, rising. `key_of` is plain Python that `@cuda.jit` and `@njit` compile."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from toolkit.dtypes import FLOATS


class Order(NamedTuple):
    """How the bits of a value, read as a signed integer, become its key. The defaults leave them as they are."""

    magnitude: int = 0
    """The bits of a float that are not its sign."""
    infinity: int = 0
    flip: int = 0
    """-1 reverses the order."""
    nan_key: int = 0


@functools.cache
def order_for(dtype: np.dtype, descending: bool, nan_first: bool) -> Order:
    if dtype not in FLOATS:
        return Order(flip=-descending)
    magnitude = 2 ** (8 * dtype.itemsize - 1) - 1
    infinity = int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}"))
    return Order(magnitude, infinity, -descending, ~magnitude if nan_first else magnitude)


def key_of(bits, order):
    """A negative float's key is minus its magnitude, so -0 ties with 0. All NaNs tie too."""
    key = (bits ^ order.magnitude) + (order.magnitude & 1) if bits < 0 else bits
    return order.nan_key if bits & order.magnitude > order.infinity else key ^ order.flip
