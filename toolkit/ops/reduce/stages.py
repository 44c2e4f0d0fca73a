"""Cuts a reduction into stages that both kinds of kernel can do, in a fixed order and with no atomics.

A stage reduces chunks of the middle axis: [outer, length, inner] becomes [outer, chunks, inner].
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.devices.arrays import Array
from toolkit.dtypes import FLOATS, compute_dtype


def reduce_in_stages(
    ctx: Context,
    x: Array,
    out: Array,
    axes: tuple[int, ...],
    divisor: int,
    chunk_length: Callable[[int, int, int], int],
    run_stage: Callable[..., None],
) -> None:
    """Calls ``run_stage(ctx, source, target, chunk, takes_max, neutral, divisor)``; only the last one divides."""
    takes_max = ctx.op.name == "max"
    neutral, stages = _plan_stages(x.shape, x.dtype, axes, takes_max, divisor, chunk_length)
    if x.size == 0:
        ctx.fill(out, neutral if divisor else np.nan)
    for stage in stages:
        source_shape, shape, chunk, scale = stage
        target = out.reshape(shape) if stage is stages[-1] else ctx.empty(shape, neutral.dtype)
        run_stage(ctx, x.reshape(source_shape), target, chunk, takes_max, neutral, scale)
        x = target


@functools.lru_cache(maxsize=1024)
def _plan_stages(
    shape: tuple[int, ...],
    dtype: np.dtype,
    axes: tuple[int, ...],
    takes_max: bool,
    divisor: int,
    chunk_length: Callable[[int, int, int], int],
) -> tuple[Any, list[tuple[Any, ...]]]:
    """The value that a reduction starts from; and each stage's source shape, target shape, chunk and divisor."""
    compute = compute_dtype(dtype)
    lowest = -np.inf if compute in FLOATS else np.iinfo(compute).min
    # Neighbouring axes merge into runs that are all reduced or all kept.
    groups = itertools.groupby(
        ((axis in axes, size) for axis, size in enumerate(shape) if size > 1), lambda each: each[0]
    )
    runs = [(is_reduced, math.prod(size for _, size in members)) for is_reduced, members in groups]
    sizes = [size for _, size in runs] + [1]
    pending = [index for index, (is_reduced, _) in enumerate(runs) if is_reduced] or [len(runs)]
    stages = []
    while pending and 0 not in shape:
        index = pending[-1]
        outer, length, inner = math.prod(sizes[:index]), sizes[index], math.prod(sizes[index + 1 :])
        chunk = chunk_length(outer, length, inner)
        sizes[index] = -(-length // chunk)
        if sizes[index] == 1:
            pending.pop()
        scale = compute.type(1 if pending else divisor)
        stages.append(((outer, length, inner), (outer, sizes[index], inner), chunk, scale))
    return compute.type(lowest if takes_max else 0), stages
