"""The product reads zeros past the weight's last row, so only the cross-entropy kernels know of the padding."""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.ops.loss.cross_entropy.cuda import find_gradient, find_terms
from toolkit.ops.loss.padded_logits.launch import multiply_back, multiply_forward, settings


def forward(ctx: Context, x: Any, weight: Any, labels: Any, *outputs: Any) -> None:
    *terms, logits = outputs
    multiply_forward(ctx, x, weight, None, logits)
    find_terms(ctx, settings(weight.shape[0], weight), logits, labels, None, *terms)


def backward(ctx: Context, x: Any, weight: Any, labels: Any, logits: Any, *arrays: Any, **attrs: Any) -> None:
    *terms, x_grad, weight_grad = arrays
    logits_grad = ctx.empty(logits.shape, logits.dtype)
    find_gradient(ctx, settings(weight.shape[0], weight), logits, labels, *terms, logits_grad)
    multiply_back(ctx, logits_grad, x, weight, x_grad, weight_grad)
