"""Flattens the groups of axes, and hands the product to a device's `gemm`."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import Array
from toolkit.ops.matmul.groups import Groups, operand_axes, split_axes


@functools.lru_cache(maxsize=1024)
def _flat_shapes(a: tuple[int, ...], b: tuple[int, ...], **attrs: Any) -> tuple[Any, ...]:
    return operand_axes(Groups(*((math.prod(group),) for group in split_axes(a, b, **attrs))), **attrs)


@functools.cache
def _gemm(family: str) -> Any:
    return importlib.import_module(f"toolkit.ops.matmul.{family}").gemm


def launch(ctx: Context, *arrays: Array, **attrs: Any) -> None:
    shapes = _flat_shapes(arrays[0].shape, arrays[1].shape, **attrs)
    flat = [None if array is None else array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]
    _gemm(ctx.device.family)(ctx, *flat, attrs.get("transpose_a", False), attrs.get("transpose_b", False))


launch_on_cpu = in_float32(launch)
