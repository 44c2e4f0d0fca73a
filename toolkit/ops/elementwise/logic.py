"""Comparisons, logic, and choosing by a mask."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_given, check_integer
from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, boolean, float64, int64
from toolkit.ops.builders.op import elementwise
from toolkit.ops.elementwise.arithmetic import keeping_dtype, multiply
from toolkit.ops.memory.constants import arange, full

RELATIONS = {
    "equal": elementwise("equal", lambda left, right: left == right),
    "not_equal": elementwise("not_equal", lambda left, right: left != right),
    "less": elementwise("less", lambda left, right: left < right),
    "less_equal": elementwise("less_equal", lambda left, right: left <= right),
}
BITWISE = {
    "and": elementwise("bitwise_and", lambda left, right: left & right),
    "or": elementwise("bitwise_or", lambda left, right: left | right),
    "xor": elementwise("bitwise_xor", lambda left, right: left ^ right),
}
where_op = elementwise(
    "where",
    lambda condition, x, y: x if condition else y,
    lambda grad, condition, x, y: (None, grad if condition else 0, 0 if condition else grad),
)


def compare(relation: str, left: Any, right: Any) -> Tensor:
    """As in PyTorch, a number is first rounded to the dtype of a floating-point tensor."""
    for scalar, other, order in ((right, left, 1), (left, right, -1)):
        if isinstance(scalar, numbers.Real):
            if other.dtype in FLOATS:
                dtype = other.dtype
            else:
                dtype = int64 if isinstance(scalar, numbers.Integral) and -(2**63) <= int(scalar) < 2**63 else float64
            with np.errstate(over="ignore"):
                value = np.array(scalar, int64 if dtype == int64 else float64).astype(dtype).item()
            return RELATIONS[relation](*(other.detach().astype(dtype), value)[::order])
    return RELATIONS[relation](left, right)


def bitwise(name: str, left: Any, right: Any) -> Tensor:
    return keeping_dtype(BITWISE[name], left, right)


def invert(x: Tensor) -> Tensor:
    return bitwise("xor", x, True if x.dtype == boolean else 255 if x.dtype.kind == "u" else -1)


def _truths(**values: Any) -> list[Tensor]:
    check_given(**values)
    return [each if each.dtype == boolean else each != 0 for each in as_tensors(*values.values())]


def logical_and(left: Any, right: Any) -> Tensor:
    """Where both are non-zero."""
    return bitwise("and", *_truths(left=left, right=right))


def logical_or(left: Any, right: Any) -> Tensor:
    """Where at least one is non-zero."""
    return bitwise("or", *_truths(left=left, right=right))


def logical_xor(left: Any, right: Any) -> Tensor:
    """Where exactly one is non-zero."""
    return bitwise("xor", *_truths(left=left, right=right))


def logical_not(x: Any) -> Tensor:
    """Where it is zero."""
    return invert(*_truths(x=x))


def _beside(name: str, mask: Any, *others: Any) -> Tensor:
    """A mask as a tensor, on the device of the others."""
    check_given(**{name: mask})
    found = as_tensors(mask, *(each for each in others if isinstance(each, Tensor)))[0]
    check_dtype(name, found, boolean)
    return found


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere. All three broadcast, and `x` and `y` may be numbers."""
    condition = _beside("condition", condition, x, y)
    if isinstance(x, numbers.Real) and isinstance(y, numbers.Real):
        x = full((), x, device=condition.device)  # type: ignore[arg-type]
    return keeping_dtype(where_op, condition, x, y, data=slice(1, None))


def masked_fill(x: Any, mask: Any, value: Any) -> Tensor:
    """`x`, with `value` where the mask is set. The result has the shape and dtype of `x`."""
    check_given(x=x, value=value)
    x, mask = as_tensors(x, mask)[0], _beside("mask", mask, x)
    if len(mask.shape) > x.ndim or any(
        size not in (1, own) for size, own in zip(mask.shape[::-1], x.shape[::-1], strict=False)
    ):
        raise ValueError(f"mask: got shape {mask.shape}, wanted one that broadcasts to {x.shape}")
    if not isinstance(value, numbers.Real):
        value = as_tensors(value, x)[0].astype(x.dtype)
        if value.ndim:
            raise ValueError(f"value: got shape {value.shape}, wanted a number or a tensor with no axes; see tk.where")
    elif x.dtype not in FLOATS:
        value = full((), value, dtype=x.dtype, device=x.device)  # type: ignore[arg-type]
    return where(mask, value, x)


def _offsets(x: Any, diagonal: int) -> tuple[Tensor, Tensor, Tensor]:
    check_given(x=x)
    (x,) = as_tensors(x)
    if x.ndim < 2:
        raise ValueError(f"x: got shape {x.shape}, wanted at least two axes")
    first, (rows, columns) = check_integer("diagonal", diagonal, -(2**62), 2**62), x.shape[-2:]
    return x, arange(first, first + rows, device=x.device).reshape(rows, 1), arange(columns, device=x.device)


def tril(x: Any, diagonal: int = 0) -> Tensor:
    """With zeros above that diagonal of the last two axes. 0 is the main one, and 1 the one above it."""
    x, row, column = _offsets(x, diagonal)
    return masked_fill(x, column > row, 0)


def triu(x: Any, diagonal: int = 0) -> Tensor:
    """With zeros below that diagonal of the last two axes."""
    x, row, column = _offsets(x, diagonal)
    return masked_fill(x, column < row, 0)


def times(left: Any, right: Any) -> Tensor:
    """The product of two masks is a mask."""
    if getattr(left, "dtype", None) == boolean and getattr(right, "dtype", None) == boolean:
        return bitwise("and", left, right)
    return multiply(left, right)
