"""A task draws a chunk of whole groups, in a loop that LLVM vectorises, and keeps those of its own shard."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy import float32, int32, uint64

from toolkit.core.context import Context
from toolkit.core.widen import convert
from toolkit.dtypes import compute_dtype
from toolkit.ops.dropout.cpu import global_row
from toolkit.ops.random.draws import GROUP, draw_functions, kind_and_bounds, runs_of
from toolkit.simd.jit import inline, kernel

CHUNK = 2048
_ROOT_OF_HALF_BITS = int(np.array(0.5**0.5, float32).view(int32))


@inline
def log32(x):
    """A library call would keep the loop scalar. x = m 2^e with m near 1; log m = 2 atanh((m - 1) / (m + 1))."""
    bits = float32(x).view(int32)
    exponent = int32(int32(bits - _ROOT_OF_HALF_BITS) >> 23)
    mantissa = int32(bits - (exponent << 23)).view(float32)
    ratio = (mantissa - float32(1)) / (mantissa + float32(1))
    square = ratio * ratio
    series = float32(2 / 5) + square * (float32(2 / 7) + square * float32(2 / 9))
    return float32(exponent) * float32(math.log(2)) + ratio * (float32(2) + square * (float32(2 / 3) + square * series))


@inline
def on_circle32(turns):
    """Taylor series about the nearest quarter turn."""
    quarter = int32(turns * float32(4) + float32(0.5))
    angle = (turns - float32(quarter) * float32(0.25)) * float32(2 * math.pi)
    square = angle * angle
    odd = float32(-1 / 6) + square * (float32(1 / 120) + square * (float32(-1 / 5040) + square * float32(1 / 362880)))
    even = float32(-1 / 2) + square * (float32(1 / 24) + square * (float32(-1 / 720) + square * float32(1 / 40320)))
    cosine, sine = float32(1) + square * even, angle + angle * square * odd
    if quarter & 1:
        cosine, sine = -sine, cosine
    return (-cosine, -sine) if quarter & 2 else (cosine, sine)


@inline
def on_circle64(turns):
    return math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns)


@functools.cache
def _kernel(kind: str) -> Any:
    draw = draw_functions(inline, on_circle32, on_circle64, log32)[kind]

    @kernel
    def draw_chunks(start, stop, out, key, first, pitch, layout, bounds):
        length, seed, call = out.shape[1], key[0], key[1]
        chunks, drawn = -(-length // CHUNK), np.empty(CHUNK + GROUP, out.dtype)
        for task in range(start, stop):
            run, column = task // chunks, task % chunks * CHUNK
            count = min(CHUNK, length - column)
            group, skipped = divmod(first + global_row(run, 0, layout) * pitch + column, GROUP)
            for step in range(-(-(skipped + count) // GROUP)):
                values = draw(seed, call, group + step, bounds)
                at = GROUP * step
                drawn[at], drawn[at + 1], drawn[at + 2], drawn[at + 3] = values
            for offset in range(count):
                out[uint64(run), uint64(column + offset)] = drawn[uint64(skipped + offset)]

    return draw_chunks


def draw(ctx: Context, key: np.ndarray, out: np.ndarray, *, shape: Any, dtype: Any, like: Any = (), **law: Any) -> None:
    runs, (kind, bounds) = runs_of(ctx, out), kind_and_bounds(out.dtype, **law)
    wide = out if out.dtype == compute_dtype(out.dtype) else ctx.empty(out.shape, float32)
    rows, layout = wide.reshape(-1, runs.length), np.array([runs.sizes, runs.strides], np.int64)
    tasks = len(rows) * -(-runs.length // CHUNK)
    ctx.parallel(_kernel(kind), tasks, rows, key, runs.first, runs.pitch, layout, bounds, cost=8 * out.size)
    if wide is not out:
        convert(ctx, out, wide)
