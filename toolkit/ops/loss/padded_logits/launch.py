"""The three products, which either device's launchers call."""

from __future__ import annotations

import math

from toolkit.core.context import Context
from toolkit.devices.arrays import Array
from toolkit.ops.loss.padded_logits.op import IGNORE_INDEX
from toolkit.ops.matmul.launch import gemm_for


def settings(columns: int, weight: Array) -> tuple[int, ...]:
    """For the cross-entropy kernels, which read so many `columns` of each row."""
    return columns, 0, weight.shape[0], IGNORE_INDEX


def _matrix(array: Array) -> Array:
    return array.reshape(1, math.prod(array.shape[:-1]), array.shape[-1])


def multiply_forward(ctx: Context, x: Array, weight: Array, bias: Array, logits: Array) -> None:
    gemm_for(ctx.device.family)(ctx, _matrix(x), _matrix(weight), bias, _matrix(logits), False, True)


def multiply_back(ctx: Context, logits_grad: Array, x: Array, weight: Array, x_grad: Array, weight_grad: Array) -> None:
    for other, grad, is_transposed in (weight, x_grad, False), (x, weight_grad, True):
        if grad is not None:
            operands = _matrix(logits_grad), _matrix(other), None, _matrix(grad)
            gemm_for(ctx.device.family)(ctx, *operands, is_transposed, False)
