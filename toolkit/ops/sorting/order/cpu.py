"""A thread takes whole rows. It collects the candidates of one, and sorts them whenever its buffer is full."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64

from toolkit.core.context import Context
from toolkit.ops.indexing.axes import as_bits
from toolkit.ops.sorting.order.keys import key_of, order_for
from toolkit.simd.jit import inline, kernel

MAX_COUNTED = 96
"""Up to this many keys, comparing every pair in vectors is quicker than clearing and scanning histograms."""
CHUNK = 64
"""The elements that are passed over together if none of them is a candidate."""
DIGITS = 256
_key_of = inline(key_of)


@inline
def move_by_rank(new_keys, new_order, keys, order, count):
    """An entry's place is the number of smaller keys, plus the equal ones before it."""
    for entry in range(count):
        key, place = keys[entry], 0
        for other in range(count):
            place += (keys[other] < key) | ((keys[other] == key) & (other < entry))
        new_keys[uint64(place)], new_order[uint64(place)] = key, order[entry]


@inline
def move_by_digit(new_keys, new_order, keys, order, count, starts, least, shift):
    """A counting sort on one byte of ``key - least``."""
    starts[:] = 0
    for entry in range(count):
        starts[uint64((keys[entry] - least) >> shift & DIGITS - 1)] += 1
    total = 0
    for each in range(DIGITS):
        starts[each], total = total, total + starts[each]
    for entry in range(count):
        digit = uint64((keys[entry] - least) >> shift & DIGITS - 1)
        place = uint64(starts[digit])
        starts[digit] += 1
        new_keys[place], new_order[place] = keys[entry], order[entry]


@kernel
def sort_entries(keys, order, side, count, starts):
    """Sort the first `count` of keys[side] and order[side], stably. Passes swap the two sides; return the last."""
    if count <= MAX_COUNTED:
        move_by_rank(keys[1 - side], order[1 - side], keys[side], order[side], count)
        return 1 - side
    least, differing = keys[side, 0], 0
    for entry in range(count):
        least = min(least, keys[side, entry])
    for entry in range(count):
        differing |= keys[side, entry] - least
    for shift in range(0, 64, 8):
        if differing >> shift & DIGITS - 1:
            move_by_digit(keys[1 - side], order[1 - side], keys[side], order[side], count, starts, least, shift)
            side = 1 - side
    return side


@inline
def least_key(row, begin, end, ordering):
    least = _key_of(row[begin], ordering)
    for column in range(uint64(begin), uint64(end)):
        least = min(least, _key_of(row[column], ordering))
    return least


@kernel
def first_of_rows(start, stop, out, x, ordering):
    """The chunk that has the least key is found in vectors, and then searched."""
    length = x.shape[1]
    for row in range(start, stop):
        values, best, column = x[row], 0, 0
        for begin in range(0, length, 4 * CHUNK):
            least = least_key(values, begin, min(begin + 4 * CHUNK, length), ordering)
            if begin == 0 or least < best:
                best, column = least, begin
        while _key_of(values[column], ordering) != best:
            column += 1
        out[row, 0] = column


@kernel
def sort_rows(start, stop, out, x, ordering, capacity):
    """After a sort, the k-th key is a bar that later elements must pass to be candidates."""
    length, k = x.shape[1], out.shape[1]
    keys, order = np.empty((2, capacity), np.int64), np.empty((2, capacity), np.int32)
    starts = np.empty(DIGITS, np.int32)
    for row in range(start, stop):
        values, side, count, begin = x[row], np.int64(0), capacity, capacity
        for column in range(capacity):
            keys[0, column], order[0, column] = _key_of(values[column], ordering), column
        while True:
            side, count = sort_entries(keys, order, side, count, starts), k
            bar = keys[side, k - 1]
            while begin < length and count + CHUNK <= capacity:
                end = min(begin + CHUNK, length)
                if least_key(values, begin, end, ordering) < bar:
                    for column in range(uint64(begin), uint64(end)):
                        key = _key_of(values[column], ordering)
                        keys[uint64(side), uint64(count)], order[uint64(side), uint64(count)] = key, column
                        count += key < bar
                begin = end
            if count == k:
                break
        for place in range(k):
            out[row, place] = order[side, place]


def argsort(ctx: Context, x: np.ndarray, indices: np.ndarray, *, k: int, **attrs: Any) -> None:
    length = x.shape[-1]
    args = (indices.reshape(-1, k), as_bits(x).reshape(-1, length), order_for(x.dtype, **attrs))
    if k == 1:
        ctx.parallel(first_of_rows, x.size // length, *args, cost=2 * x.size)
    else:
        ctx.parallel(
            sort_rows, x.size // length, *args, min(length, 4 * k + CHUNK), cost=4 * x.size + 40 * indices.size
        )
