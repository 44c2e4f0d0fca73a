"""The cpu's kernels need no padding, so to give the same shapes they run on more words, which are never likely."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import window
from toolkit.ops.loss.cross_entropy.cpu import find_gradient, find_terms
from toolkit.ops.loss.padded_logits.launch import multiply_back, multiply_forward, settings


def _with_rows(ctx: Context, weight: np.ndarray, rows: int) -> np.ndarray:
    padded = ctx.zeros((rows, weight.shape[1]), weight.dtype)
    ctx.device.copy(window(padded, None, weight.shape), window(weight))
    return padded


@in_float32
def forward(ctx: Context, x: Any, weight: Any, labels: Any, *outputs: Any) -> None:
    *terms, logits = outputs
    words = logits.shape[-1]
    bias = ctx.zeros((1, words), x.dtype)
    ctx.fill(bias[0, len(weight) :], -np.inf)
    multiply_forward(ctx, x, _with_rows(ctx, weight, words), bias, logits)
    find_terms(ctx, settings(words, weight), logits, labels, None, *terms)


@in_float32
def backward(ctx: Context, x: Any, weight: Any, labels: Any, logits: Any, *arrays: Any, **attrs: Any) -> None:
    *terms, x_grad, weight_grad = arrays
    logits_grad, padded = ctx.empty(logits.shape, logits.dtype), _with_rows(ctx, weight, logits.shape[-1])
    find_gradient(ctx, settings(len(padded), weight), logits, labels, *terms, logits_grad)
    padded_grad = None if weight_grad is None else ctx.empty(padded.shape, padded.dtype)
    multiply_back(ctx, logits_grad, x, padded, x_grad, padded_grad)
    if padded_grad is not None:
        ctx.device.copy(window(weight_grad), window(padded_grad, None, weight.shape))
