"""The arithmetic operators, and the functions that keep integers."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import numpy as np

from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, int64
from toolkit.ops.builders.op import elementwise

add = elementwise("add", lambda left, right: left + right, lambda grad: (grad, grad))
subtract = elementwise("subtract", lambda left, right: left - right, lambda grad: (grad, -grad))
multiply = elementwise(
    "multiply", lambda left, right: left * right, lambda grad, left, right: (grad * right, grad * left)
)
divide = elementwise(
    "divide",
    lambda left, right: left / right,
    lambda grad, left, right: (grad / right, -(grad * (left / right) / right)),
)
floor_divide_op = elementwise("floor_divide", lambda left, right: left // right, lambda grad: (None, None))
remainder_op = elementwise(
    "remainder", lambda left, right: left % right, lambda grad, left, right: (grad, -grad * (left // right))
)
square_op = elementwise("square", lambda x: x * x, lambda grad, x: grad * 2 * x)


def _power_backward(grad: Any, x: Any, exponent: Any) -> tuple[Any, Any]:
    for_x = 0 if exponent == 0 else grad * exponent * x ** (exponent - 1)
    return for_x, 0 if (x == 0) & (exponent >= 0) else grad * x**exponent * math.log(x)


power_op = elementwise("power", lambda x, exponent: x**exponent, _power_backward)
abs_op = elementwise("abs", lambda x: abs(x), lambda grad, x: grad * ((x > 0) - (x < 0)))


def _shared_in_a_tie(grad: Any, left_loses: Any, right_loses: Any, is_tie: Any) -> tuple[Any, Any]:
    share = grad * 0.5 if is_tie else grad
    return np.where(left_loses, 0, share), np.where(right_loses, 0, share)


maximum_op = elementwise(
    "maximum",
    lambda left, right: np.maximum(left, right),
    lambda grad, left, right: _shared_in_a_tie(grad, left < right, right < left, left == right),
)
minimum_op = elementwise(
    "minimum",
    lambda left, right: np.minimum(left, right),
    lambda grad, left, right: _shared_in_a_tie(grad, left > right, right > left, left == right),
)
clamp_op = elementwise(
    "clamp",
    lambda x, min, max: np.clip(x, min, max),
    lambda grad, x, min, max: (
        np.where((min <= x) & (x <= max), grad, 0),
        np.where((x < min) & (min < max), grad, 0),
        np.where((x > max) | (max < min), grad, 0),
    ),
)


def _refusing_zero(op: Any, left: Any, right: Any) -> Tensor:
    result = op(left, right)
    if result.dtype not in FLOATS and isinstance(right, numbers.Real) and right == 0:
        raise ZeroDivisionError(f"{op.name}: got integers and the divisor 0")
    return result


floor_divide = functools.partial(_refusing_zero, floor_divide_op)
remainder = functools.partial(_refusing_zero, remainder_op)


def _is_float(value: Any) -> bool:
    """NumPy takes None for float64, so that is no default for a missing dtype."""
    return isinstance(value, float) or getattr(value, "dtype", int64) in FLOATS


def power(x: Any, exponent: Any) -> Tensor:
    """As in PyTorch, integers to the power of a whole number stay integers."""
    if isinstance(x, Tensor) and isinstance(exponent, numbers.Real):
        if x.dtype not in FLOATS and isinstance(exponent, numbers.Integral):
            return _integer_power(x, int(exponent))
        if exponent == 2 and x.dtype in FLOATS:
            return square_op(x)
    result = power_op(x, exponent)
    if not any(map(_is_float, (x, exponent))):
        raise TypeError("exponent: got a tensor of integers for a base of integers; make one of the two a float")
    return result


def _integer_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 0:
        raise ValueError(f"exponent: got {exponent} for a tensor of integers, wanted a float, or at least 0")
    if exponent == 0:
        return x * 0 + 1
    squared = square_op(_integer_power(x, exponent // 2)) if exponent > 1 else 1
    return x * squared if exponent % 2 else squared  # type: ignore[return-value]


def keeping_dtype(op: Any, *values: Any, data: slice = slice(None)) -> Tensor:
    """Formulas compute in at least int32, and an op that only picks among booleans or bytes gives those back."""
    result, picked = op(*values), values[data]
    dtypes = {np.dtype(bool) if isinstance(each, bool) else getattr(each, "dtype", None) for each in picked}
    small = dtypes - {None}
    if result.dtype in FLOATS or len(small) != 1 or (np.dtype(bool) in small and None in dtypes):
        return result
    return result.astype(small.pop())


def absolute(x: Any) -> Tensor:
    """The magnitude of each element. Its gradient at 0 is 0."""
    return keeping_dtype(abs_op, x)


def maximum(left: Any, right: Any) -> Tensor:
    """The larger of each pair. A NaN wins, and a tie shares the gradient."""
    return keeping_dtype(maximum_op, left, right)


def minimum(left: Any, right: Any) -> Tensor:
    """The smaller of each pair. A NaN wins, and a tie shares the gradient."""
    return keeping_dtype(minimum_op, left, right)


def clamp(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Each element, but at least `min` and then at most `max`. Those are numbers or tensors, and one may be None."""
    if min is None and max is None:
        raise TypeError("clamp: got None for both min and max, wanted at least one")
    (x,) = as_tensors(x)
    if any(map(_is_float, (x, min, max))):
        return clamp_op(x, -math.inf if min is None else min, math.inf if max is None else max)
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


add_three = elementwise("add_three", lambda a, b, c: a + b + c, lambda grad: (grad, grad, grad))
"""Rounds once, in one pass."""
