"""Formulas on `Bounded` arrays that the references of several ops share."""

import numpy as np

from tests.bounded import Bounded, bounded, compute_eps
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


def rms_norm(x, scale=1, epsilon=1e-6, saved=None):
    """The backward reads `saved` in place of x, if x itself is not kept."""

    def normalised(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)

    again, scale = (x if saved is None else saved).detach(), bounded(scale)
    root, x_hat = np.sqrt((again * again).mean(-1, keepdims=True) + epsilon), normalised(again)

    def backward(grad):
        weighted = grad * scale.detach()
        return (weighted - x_hat * (weighted * x_hat).mean(-1, keepdims=True)) / root

    return (normalised(x.detach()) * scale.detach()).with_backward(
        (x, backward), (scale, lambda grad: (grad * x_hat).reshape(-1, x.shape[-1]).sum(0))
    )


def rope(x, positions=None, theta=10000.0, interleaved=False):
    size = x.shape[3]
    positions = np.arange(x.shape[1]) if positions is None else positions
    angles = positions[..., None, None] * theta ** -(np.arange(0, size, 2) / size)
    # An angle is good to a last place of the compute dtype, or as far as a float64 frequency carries.
    variance = (compute_eps(x.dtype) + compute_eps(np.float64) * angles) ** 2
    sine, cosine = (Bounded(each(angles), variance, x.dtype) for each in (np.sin, np.cos))
    order = np.arange(size).reshape(-1, 2).T.ravel() if interleaved else np.arange(size)
    a, b = x[..., order[: size // 2]], x[..., order[size // 2 :]]
    return np.concatenate([a * cosine - b * sine, a * sine + b * cosine], -1)[..., np.argsort(order)]


def grouped_matmul(x, weights, counts, bias=None):
    ends = np.cumsum(counts)
    parts = [
        x[end - count : end] @ weights[group] + (0 if bias is None else bias[group])
        for group, (count, end) in enumerate(zip(counts, ends, strict=True))
    ]
    return np.concatenate([*parts, np.zeros((x.shape[0] - ends[-1], weights.shape[2]), x.dtype)])


def rounded_gradient(x):
    """x stays wide, but its gradient is an operand of tensor cores."""
    return x.with_backward((x, lambda grad: grad.rounded()))
