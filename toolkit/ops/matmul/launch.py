"""Flattens the groups of axes, and hands the product to a device's `gemm`."""

from __future__ import annotations

import functools
import math
from typing import Any

from toolkit import interrupts
from toolkit.core.context import Context
from toolkit.devices.arrays import Array
from toolkit.ops.matmul.epilogue import Epilogue
from toolkit.ops.matmul.groups import Groups, operand_axes, split_axes


@functools.lru_cache(maxsize=1024)
def _flat_shapes(a: tuple[int, ...], b: tuple[int, ...], **attrs: Any) -> tuple[Any, ...]:
    return operand_axes(Groups(*((math.prod(group),) for group in split_axes(a, b, **attrs))), **attrs)


@functools.cache
def gemm_for(family: str) -> Any:
    return interrupts.import_module(f"toolkit.ops.matmul.{'variants' if family == 'cuda' else family}").gemm


def multiply(
    ctx: Context, a: Array, b: Array, bias: Array, out: Array, epilogue: Epilogue | None, **attrs: Any
) -> None:
    a_shape, b_shape, bias_shape, out_shape = _flat_shapes(a.shape, b.shape, **attrs)
    flat = (
        a.reshape(a_shape),
        b.reshape(b_shape),
        None if bias is None else bias.reshape(bias_shape),
        out.reshape(out_shape),
    )
    if epilogue is not None and epilogue.sums is not None:
        epilogue = epilogue._replace(sums=epilogue.sums.reshape(out_shape[0], out_shape[1 + epilogue.summed]))
    transposes = attrs.get("transpose_a", False), attrs.get("transpose_b", False)
    gemm_for(ctx.device.family)(ctx, *flat, *transposes, epilogue=epilogue)


def launch(ctx: Context, a: Array, b: Array, bias: Array, out: Array, **attrs: Any) -> None:
    multiply(ctx, a, b, bias, out, None, **attrs)


def launch_with_sums(
    ctx: Context, a: Array, b: Array, out: Array, sums: Array, *, summed: int, unrounded: bool = False, **attrs: Any
) -> None:
    multiply(ctx, a, b, None, out, Epilogue(sums=sums, summed=summed), **attrs)
