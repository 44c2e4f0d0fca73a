"""Each launcher describes a window, and the device's strided-copy kernel does the rest."""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.devices.arrays import Array, Window, contiguous_strides, window
from toolkit.ops.views.rules import Ranges


def transpose(ctx: Context, x: Array, out: Array, *, axes: tuple[int, ...]) -> None:
    strides = contiguous_strides(x.shape)
    ctx.device.copy(window(out), Window(x, 0, out.shape, tuple(strides[axis] for axis in axes)))


def _taken(whole: Array, part: Array, ranges: Ranges) -> Window:
    """A split axis is never cut, so its range starts at 0 and steps by 1 on every shard."""
    offset = window(whole, [taken.start for taken in ranges]).offset
    strides = (stride * taken.step for stride, taken in zip(contiguous_strides(whole.shape), ranges, strict=True))
    return Window(whole, offset, part.shape, tuple(strides))


def take(ctx: Context, x: Array, out: Array, *, ranges: Ranges) -> None:
    ctx.device.copy(window(out), _taken(x, out, ranges))


def take_grad(ctx: Context, out_grad: Array, x_grad: Array, *, ranges: Ranges, shape: Any) -> None:
    ctx.fill(x_grad, 0)
    ctx.device.copy(_taken(x_grad, out_grad, ranges), window(out_grad))


def concatenate(ctx: Context, first: Array, second: Array, out: Array, *, axis: int) -> None:
    start = [0] * out.ndim
    for part in (first, second):
        ctx.device.copy(window(out, start, part.shape), window(part))
        start[axis] += part.shape[axis]


def broadcast_strides(shape: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """Strides with which an array of `shape` repeats over `ndim` axes."""
    strides = (0 if size == 1 else stride for size, stride in zip(shape, contiguous_strides(shape), strict=True))
    return (*[0] * (ndim - len(shape)), *strides)


def broadcast(ctx: Context, x: Array, out: Array, **attrs: Any) -> None:
    ctx.device.copy(window(out), Window(x, 0, out.shape, broadcast_strides(x.shape, out.ndim)))
