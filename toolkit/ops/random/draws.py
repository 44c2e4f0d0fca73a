"""From Philox's bits to values, in plain Python that `@cuda.jit` and `@njit` compile.

Elements ``4 * group`` to ``4 * group + 3`` are drawn together: from one block of 128 bits, or two if each takes 64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy import float32, int64, uint64

from toolkit.core.context import Context
from toolkit.devices.arrays import Array, contiguous_strides, merge_axes
from toolkit.dtypes import compute_dtype
from toolkit.philox import philox

GROUP = 4


class Runs(NamedTuple):
    """A shard as runs of `length` elements that are consecutive in the whole tensor too.

    A run's number, taken apart by `sizes` and put together by `strides`, says how many times `pitch` it lies after the
    global element `first`.
    """

    length: int
    first: int
    pitch: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def runs_of(ctx: Context, out: Array) -> Runs:
    whole = ctx.global_shape("out")
    axis = max((axis for axis, size in enumerate(whole) if out.shape[axis] != size), default=0)
    first = sum(index * stride for index, stride in zip(ctx.offset("out"), contiguous_strides(whole), strict=True))
    sizes, strides = merge_axes(out.shape[:axis], contiguous_strides(whole[:axis]))
    return Runs(math.prod(out.shape[axis:]), first, math.prod(whole[axis:]), sizes, strides)


def kind_and_bounds(dtype: np.dtype, distribution: str, low: int = 0, high: int = 0) -> tuple[str, Any]:
    """Which of `draw_functions` serves, and its last argument."""
    if distribution == "integer":
        return distribution, (int64(low), int64(high - 1))
    wide = compute_dtype(dtype)
    return f"{distribution}_{wide}", wide.type(1 - float(ml_dtypes.finfo(dtype).epsneg))


def draw_functions(jit: Any, on_circle32: Any, on_circle64: Any, log32: Any) -> dict[str, Callable[..., Any]]:
    """Functions from (seed, call, group, bounds) to four values. `on_circle` gives the cosine and sine of turns.

    Normal values come in pairs, by Box and Muller: a point at a random angle, at the distance sqrt(-2 log u).
    """
    block = jit(philox)

    @jit
    def long_words(seed, call, group):
        a0, a1, b0, b1 = block(seed, call, group, 0)
        c0, c1, d0, d1 = block(seed, call, group, 1)
        shift = uint64(32)
        first = uint64(a1) << shift | uint64(a0), uint64(b1) << shift | uint64(b0)
        return first[0], first[1], uint64(c1) << shift | uint64(c0), uint64(d1) << shift | uint64(d0)

    @jit
    def fraction32(word):
        return float32(np.int32(word >> 8)) * float32(2.0**-24)

    @jit
    def fraction64(word):
        return int64(word >> uint64(11)) * 2.0**-53

    @jit
    def uniform_float32(seed, call, group, top):
        """`top` is the last value below 1 in the tensor's dtype, to which more might otherwise be rounded up."""
        a, b, c, d = block(seed, call, group, 0)
        return min(fraction32(a), top), min(fraction32(b), top), min(fraction32(c), top), min(fraction32(d), top)

    @jit
    def uniform_float64(seed, call, group, top):
        a, b, c, d = long_words(seed, call, group)
        return fraction64(a), fraction64(b), fraction64(c), fraction64(d)

    @jit
    def pair32(first, second):
        radius = float32(math.sqrt(float32(-2) * log32((float32(first) + float32(0.5)) * float32(2.0**-32))))
        cosine, sine = on_circle32(fraction32(second))
        return radius * cosine, radius * sine

    @jit
    def pair64(first, second):
        radius = math.sqrt(-2 * math.log(1 - fraction64(first)))
        cosine, sine = on_circle64(fraction64(second))
        return radius * cosine, radius * sine

    @jit
    def normal_float32(seed, call, group, top):
        a, b, c, d = block(seed, call, group, 0)
        return pair32(a, b) + pair32(c, d)

    @jit
    def normal_float64(seed, call, group, top):
        a, b, c, d = long_words(seed, call, group)
        return pair64(a, b) + pair64(c, d)

    @jit
    def between(word, bounds):
        least, most = uint64(bounds[0]), uint64(bounds[1])
        return int64(least + word % (most - least + uint64(1)))

    @jit
    def integer(seed, call, group, bounds):
        a, b, c, d = long_words(seed, call, group)
        return between(a, bounds), between(b, bounds), between(c, bounds), between(d, bounds)

    functions = uniform_float32, uniform_float64, normal_float32, normal_float64, integer
    return {each.py_func.__name__: each for each in functions}
