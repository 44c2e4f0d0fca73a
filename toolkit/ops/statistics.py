"""The reductions that are formulas of sums and maxima."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from toolkit.core.arguments import check_number
from toolkit.core.tensor import Tensor
from toolkit.formula.symbols import exp_flushed
from toolkit.ops.builders.reduction import reduction
from toolkit.ops.reduce.op import Axes, check_not_empty
from toolkit.ops.softmax import probabilities


def _logsumexp(x: Any) -> Any:
    shift = np.where(math.isinf(x.max()), 0, x.max())
    return math.log(exp_flushed(x - shift).sum()) + shift


def _variance(x: Any, correction: float = 1.0) -> Any:
    return ((x - x.mean()) ** 2).sum() / max(x.size - correction, 0)


def _variance_backward(grad: Any, x: Any, correction: float) -> Any:
    return (x - x.mean()) * (2 * grad / max(x.size - correction, 0))


def _deviation_backward(grad: Any, x: Any, correction: float) -> Any:
    """The deviation is found again, since a 16-bit result has been rounded."""
    root = math.sqrt(_variance(x, correction))
    return _variance_backward(np.where(root == 0, 0, grad / (2 * root)), x, correction)


_min = reduction("min", lambda x: x.min(), lambda grad, x, *, out: (x == out) * (grad / (x == out).sum()))
_any = reduction("any", lambda x: (x != 0).max() > 0)
_all = reduction("all", lambda x: (x == 0).max() <= 0)
_logsumexp_op = reduction("logsumexp", _logsumexp, lambda grad, x: grad * probabilities(x))
_var = reduction("var", _variance, _variance_backward)
_std = reduction("std", lambda x, correction=1.0: math.sqrt(_variance(x, correction)), _deviation_backward)


def smallest(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Elements that tie for the minimum share its gradient."""
    check_not_empty("min", x, axis)
    return _min(x, axis=axis, keepdims=keepdims).astype(x.dtype)


def any_of(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return _any(x, axis=axis, keepdims=keepdims)


def all_of(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return _all(x, axis=axis, keepdims=keepdims)


def log_sum_exp(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return _logsumexp_op(x, axis=axis, keepdims=keepdims)


def variance(x: Tensor, axis: Axes, keepdims: bool, correction: float) -> Tensor:
    return _var(x, axis=axis, keepdims=keepdims, correction=check_number("correction", correction))


def deviation(x: Tensor, axis: Axes, keepdims: bool, correction: float) -> Tensor:
    return _std(x, axis=axis, keepdims=keepdims, correction=check_number("correction", correction))
