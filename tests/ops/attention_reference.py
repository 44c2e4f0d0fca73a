"""Attention in NumPy on `Bounded` arrays, with every score stored."""

import numpy as np

from tests.bounded import bounded
from tests.ops.references import softmax


def masked(scores, mask=None, causal=False):
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries if causal == "last" else 0, bool), scores, -np.inf)
    return scores


def visible(queries, keys, causal=True, window=None, segment_ids=None):
    """A boolean mask [batch or 1, 1, queries, keys]."""
    behind = np.arange(queries)[:, None] + (keys - queries if causal == "last" else 0) - np.arange(keys)
    mask = ((behind >= 0) | (not causal)) & (behind < (window or np.inf))
    return (mask & (True if segment_ids is None else segment_ids[0][:, :, None] == segment_ids[1][:, None]))[
        ..., None, :, :
    ]


def attention(q, k, v, mask=None, causal=False, dropout_factors=1, device="cpu", scale=None, return_lse=False):
    """Tensor cores multiply 16-bit operands, so there the probabilities and the scores' gradients are rounded."""
    inputs = list(map(bounded, (q, k, v)))
    group, scale = q.shape[2] // k.shape[2], scale or q.shape[3] ** -0.5
    q, k, v = (each.detach().swapaxes(1, 2) for each in inputs)
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)

    def operand(values):
        return values if device == "cpu" else values.rounded()

    def summed_over_groups(grad):
        batch, heads, keys, size = grad.shape
        return grad.reshape(batch, heads // group, group, keys, size).sum(2).swapaxes(1, 2)

    def score_grad(out_grad):
        # The kernels find each row's sum of p * p_grad from the output as it was stored.
        delta = (out_grad * out.rounded()).sum(-1, keepdims=True)
        return operand(p * (out_grad @ v.mT * dropout_factors - delta)) * scale

    def with_gradients(result, score_grad, *others):
        return result.with_backward(
            (inputs[0], lambda grad: (score_grad(grad) @ k).swapaxes(1, 2)),
            (inputs[1], lambda grad: summed_over_groups(score_grad(grad).mT @ q)),
            *others,
        )

    scores = masked(q @ k.mT * scale, mask, causal)
    p = softmax(scores)
    kept = operand(p * dropout_factors)
    out = kept @ v
    result = with_gradients(out, score_grad, (inputs[2], lambda grad: summed_over_groups(kept.mT @ grad))).swapaxes(
        1, 2
    )
    if not return_lse:
        return result
    largest = np.nan_to_num(scores.value.max(-1, initial=-np.inf), neginf=0)
    lse = np.log(np.exp(scores - largest[..., None]).sum(-1)) + largest
    no_gradient = inputs[2], lambda grad: inputs[2].detach() * 0
    return result, with_gradients(lse, lambda grad: operand(p * grad[..., None]) * scale, no_gradient)
