from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.simd.jit import kernel

DIGIT_BITS = 11
DIGIT_MASK = (1 << DIGIT_BITS) - 1


@kernel
def move_by_digit(new_keys, new_order, keys, order, starts, shift):
    """A counting sort on one digit. The first pass numbers the entries."""
    for digit in range(starts.size):
        starts[digit] = 0
    for key in keys:
        starts[key >> shift & DIGIT_MASK] += 1
    total = 0
    for digit in range(starts.size):
        starts[digit], total = total, total + starts[digit]
    for entry in range(keys.size):
        digit = keys[entry] >> shift & DIGIT_MASK
        place = starts[digit]
        starts[digit] += 1
        new_keys[place], new_order[place] = keys[entry], entry if shift == 0 else order[entry]


def sort_keys(ctx: Context, keys: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable radix sort of int32 keys from 0 to `largest`: the sorted keys, and the entry that each came from."""
    order, starts = keys, ctx.empty((DIGIT_MASK + 1,), np.int32)
    for shift in range(0, max(largest.bit_length(), 1), DIGIT_BITS):
        moved = ctx.empty(keys.shape, np.int32), ctx.empty(keys.shape, np.int32)
        ctx.run(move_by_digit, *moved, keys, order, starts, shift)
        keys, order = moved
    return keys, order
