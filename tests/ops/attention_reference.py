"""Attention in plain float64 NumPy, with every score stored."""

import numpy as np

from tests.support import exact


def probabilities(scores, mask=None, causal=False):
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + exact(mask)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries if causal == "last" else 0, bool), scores, -np.inf)
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(largest == -np.inf, 0, largest))
    total = weights.sum(-1, keepdims=True)
    return weights / np.where(total == 0, 1, total)


def attention(q, k, v, out_grad=None, mask=None, causal=False, dropout_factors=1):
    """The output, then the gradients of q, k and v if `out_grad` is given."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5
    q = exact(q).swapaxes(1, 2)
    k, v = (exact(each).swapaxes(1, 2).repeat(group, axis=1) for each in (k, v))
    p = probabilities(q @ k.mT * scale, mask, causal)
    out = (p * dropout_factors @ v).swapaxes(1, 2)
    if out_grad is None:
        return out

    def summed_over_groups(grad):
        batch, heads, keys, size = grad.shape
        return grad.reshape(batch, heads // group, group, keys, size).sum(2).swapaxes(1, 2)

    out_grad = exact(out_grad).swapaxes(1, 2)
    p_grad = out_grad @ v.mT * dropout_factors
    score_grad = p * (p_grad - (p * p_grad).sum(-1, keepdims=True)) * scale
    k_grad, v_grad = score_grad.mT @ q, (p * dropout_factors).mT @ out_grad
    return out, (score_grad @ k).swapaxes(1, 2), summed_over_groups(k_grad), summed_over_groups(v_grad)
