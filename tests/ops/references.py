"""Formulas on `Bounded` arrays that the references of several ops share."""

import numpy as np

from tests.bounded import bounded
from toolkit.philox import philox, threshold


def softmax(x, axis=-1):
    """A row of -inf gives zeros. The backward reads the output as it was stored, in the data's dtype."""
    largest = x.value.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x.detach() - np.where(largest == -np.inf, 0, largest))
    total = weights.sum(axis, keepdims=True)
    out = weights / np.where(total.value == 0, 1, total)
    return out.with_backward((x, lambda grad: softmax_grad(out.rounded(), grad, axis)))


def softmax_grad(out, out_grad, axis=-1):
    return out * (out_grad - (out * out_grad).sum(axis, keepdims=True))


def layer_norm(x, scale=1, bias=0, epsilon=1e-5, saved=None):
    """The output, mean and variance. The backward reads `saved` in place of x, if x itself is not kept."""
    # The kernels measure a row from its first element, so that a large mean costs no precision.
    origin = x.value[..., :1]
    offset = (x.detach() - origin).mean(-1, keepdims=True)
    mean, centred = offset + origin, x.detach() - origin - offset
    variance = (centred**2).mean(-1, keepdims=True)
    deviation = np.sqrt(variance + epsilon)
    again = ((x if saved is None else saved).detach() - mean) / deviation

    def backward(grad):
        return (grad - grad.mean(-1, keepdims=True) - again * (grad * again).mean(-1, keepdims=True)) / deviation

    normalised = (centred / deviation).with_backward((x, backward))
    scale = bounded(scale)
    scaled = (normalised.detach() * scale.detach()).with_backward(
        (normalised, lambda grad: grad * scale.detach()),
        (scale, lambda grad: (grad * again).reshape(-1, x.shape[-1]).sum(0)),
    )
    return scaled + bias, mean[..., 0], variance[..., 0]


def dropout_mask(shape, rate, seed, call=0):
    rows, columns = np.indices((int(np.prod(shape[:-1])), shape[-1]))
    words = np.stack(philox(np.full(rows.shape, seed), np.full(rows.shape, call), rows, columns // 8))
    draws = np.take_along_axis(words, (columns % 8 // 2)[None], 0)[0] >> (16 * (columns % 2)) & 0xFFFF
    return (draws >= threshold(rate)).reshape(shape)


def cross_entropy(logits, labels, reduction="mean", ignore_index=-100):
    counted = labels != ignore_index
    shifted = logits - logits.value.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, np.where(counted, labels, 0)[..., None], -1)[..., 0]
    losses = (np.log(np.exp(shifted).sum(-1)) - picked) * counted
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)
