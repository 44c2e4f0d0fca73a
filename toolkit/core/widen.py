"""Lets `cpu` kernels, which have no 16-bit arithmetic, work on float16 and bfloat16."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.op import Launcher
from toolkit.dtypes import HALVES, float32


def _convert_range(start: int, stop: int, target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        target[start:stop] = source[start:stop]


def convert(ctx: Context, target: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` into `target`, which may have another dtype."""
    ctx.parallel(_convert_range, source.size, target.reshape(-1), source.reshape(-1), cost=2 * source.size)


def widened(ctx: Context, array: np.ndarray) -> np.ndarray:
    """`array`, or a float32 copy if it has 16 bits. For launchers that must not widen all their arrays."""
    if array.dtype not in HALVES:
        return array
    wide = ctx.empty(array.shape, float32)
    convert(ctx, wide, array)
    return wide


def _follow_range(start: int, stop: int, exact: np.ndarray, rounded: np.ndarray) -> None:
    exact, rounded = exact[start:stop], rounded[start:stop]
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(exact, rounded, where=exact.astype(rounded.dtype) != rounded)


def follow_writes(ctx: Context, exact: np.ndarray, rounded: np.ndarray) -> None:
    """Update the float32 copy of a 16-bit array wherever it no longer rounds to that array's value."""
    ctx.parallel(_follow_range, exact.size, exact.reshape(-1), rounded.reshape(-1), cost=3 * exact.size)


def in_float32(launcher: Launcher) -> Launcher:
    """The launcher gets float32 copies of 16-bit arrays; what it writes is rounded back once, at the end."""

    @functools.wraps(launcher)
    def launch(ctx: Context, *arrays: Any, **attrs: Any) -> None:
        for array in arrays:
            if array is not None and array.itemsize == 2:
                break
        else:
            return launcher(ctx, *arrays, **attrs)
        halves = [index for index, array in enumerate(arrays) if array is not None and array.dtype in HALVES]
        inputs, wide = ctx.op.inputs, list(arrays)
        for index in halves:
            wide[index] = ctx.empty(arrays[index].shape, float32)
            if index < len(inputs):
                convert(ctx, wide[index], arrays[index])
        launcher(ctx, *wide, **attrs)
        for index in halves:
            if index >= len(inputs) or inputs[index] in ctx.op.mutates:
                convert(ctx, arrays[index], wide[index])

    return launch
