"""Flattens the groups of axes, and hands the product to a device's `gemm`."""

from __future__ import annotations

import functools
import math
from typing import Any

from toolkit import interrupts
from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import Array
from toolkit.ops.matmul.groups import Groups, operand_axes, split_axes


@functools.lru_cache(maxsize=1024)
def _flat_shapes(a: tuple[int, ...], b: tuple[int, ...], **attrs: Any) -> tuple[Any, ...]:
    return operand_axes(Groups(*((math.prod(group),) for group in split_axes(a, b, **attrs))), **attrs)


@functools.cache
def gemm_for(family: str) -> Any:
    return interrupts.import_module(f"toolkit.ops.matmul.{'variants' if family == 'cuda' else family}").gemm


def launch(ctx: Context, a: Array, b: Array, bias: Array, out: Array, **attrs: Any) -> None:
    a_shape, b_shape, bias_shape, out_shape = _flat_shapes(a.shape, b.shape, **attrs)
    flat = (
        a.reshape(a_shape),
        b.reshape(b_shape),
        None if bias is None else bias.reshape(bias_shape),
        out.reshape(out_shape),
    )
    gemm_for(ctx.device.family)(ctx, *flat, attrs.get("transpose_a", False), attrs.get("transpose_b", False))


launch_on_cpu = in_float32(launch)
