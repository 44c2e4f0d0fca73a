"""Softmax and its logarithm, along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.core.arguments import check_axis, check_dtype, check_given, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.formula.symbols import exp_flushed
from toolkit.ops.builders.op import rowwise


def _shifted(x: Any) -> Any:
    """A row of -inf subtracts no -inf from itself."""
    return x - np.where(x.max() == -math.inf, 0, x.max())


def probabilities(x: Any) -> Any:
    """The largest entry alone adds 1 to the sum, so only a row of -inf has less."""
    weights = exp_flushed(_shifted(x))
    return weights * (1 / max(weights.sum(), 1))


softmax_op = rowwise("softmax", probabilities, lambda grad, *, out: out * (grad - (out * grad).sum()))
log_softmax_op = rowwise(
    "log_softmax",
    lambda x: _shifted(x) - math.log(exp_flushed(_shifted(x)).sum()),
    lambda grad, x: grad - probabilities(x) * grad.sum(),
)


def _along(axis: int, op: Callable[..., Tensor] | None, **values: Any) -> Tensor:
    """The kernels work along the last axis, so any other is swapped there and back."""
    assert op is not None
    check_given(**values)
    tensors = as_tensors(*values.values())
    first = tensors[0]
    check_dtype(next(iter(values)), first)
    for name, tensor in zip(values, tensors, strict=True):
        check_shape(name, tensor, *first.shape)
        check_dtype(name, tensor, first.dtype)
    if check_axis("axis", axis, first.ndim) == first.ndim - 1:
        return op(*tensors)
    return op(*(tensor.transpose(axis, -1) for tensor in tensors)).transpose(axis, -1)


def softmax(x: Any, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis, which may be given as `dim`. A row of nothing but -inf gives zeros."""
    return _along(axis if dim is None else dim, softmax_op, x=x)


def log_softmax(x: Any, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """x - logsumexp(x) along an axis, which may be given as `dim`."""
    return _along(axis if dim is None else dim, log_softmax_op, x=x)


def softmax_grad(out: Any, out_grad: Any, axis: int = -1) -> Tensor:
    """The gradient for the x that `softmax` turned into `out`: out * (out_grad - sum(out * out_grad))."""
    return _along(axis, softmax_op.grad, out=out, out_grad=out_grad)
