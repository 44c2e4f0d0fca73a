"""The kernels are those of `bias_dropout_residual`. They compute in float32, so 16-bit data takes two passes each way,
between which the sum or its gradient is rounded.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.core.widen import convert, widened
from toolkit.dtypes import HALVES, float32
from toolkit.ops.norm.residual.cpu import add_and_normalise, gradients


def _wide(ctx: Context, *arrays: Any) -> list[Any]:
    return [None if array is None else widened(ctx, array) for array in arrays]


def _run(ctx: Context, launcher: Any, inputs: Any, outputs: Any, **attrs: Any) -> None:
    """On float32 copies of 16-bit arrays."""
    wide = [ctx.empty(out.shape, float32) if out is not None and out.dtype in HALVES else out for out in outputs]
    launcher(ctx, *_wide(ctx, *inputs), *wide, **attrs)
    for out, found in zip(outputs, wide, strict=True):
        if out is not found:
            convert(ctx, out, found)


def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, **dropping: Any) -> None:
    x, residual, key, scale, bias, out, summed, *statistics = arrays
    if x.dtype in HALVES:
        _run(ctx, add_and_normalise, (x, None, residual, key, None, None), (summed, None, None, None), **dropping)
        x, residual, key, summed, dropping = summed, None, None, ctx.empty(x.shape, float32), {}
    inputs = x, None, residual, key, scale, bias
    _run(ctx, add_and_normalise, inputs, (out, summed, *statistics), epsilon=epsilon, **dropping)


def backward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, **dropping: Any) -> None:
    summed, key, scale, _, mean, variance, out_grad, summed_grad, x_grad, residual_grad, *grads = arrays
    drops_later = key is not None and summed.dtype in HALVES
    inputs = summed_grad, out_grad, None, key, scale, None, summed, mean, variance
    outputs = None if drops_later else x_grad, None, residual_grad, *grads
    _run(ctx, gradients, inputs, outputs, epsilon=epsilon, **dropping)
    if drops_later:
        _run(
            ctx, add_and_normalise, (residual_grad, None, None, key, None, None), (x_grad, None, None, None), **dropping
        )
