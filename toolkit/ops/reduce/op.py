from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from toolkit.core.arguments import check_axis, check_dtype
from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.reshard import move
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, HALVES, INDICES, compute_dtype, float32, int32, int64
from toolkit.ops.reduce import rules
from toolkit.ops.views.op import broadcast_op

Axes = int | Sequence[int] | None


def reduced_shape(shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def _infer(
    x: TensorType, *, axes: tuple[int, ...], keepdims: bool = False, divisor: int = 1, unrounded: bool = False
) -> TensorType:
    check_dtype("x", x, (*FLOATS, *INDICES))
    return TensorType(reduced_shape(x.shape, axes, keepdims), compute_dtype(x.dtype) if unrounded else x.dtype)


def _with_kept_axes(call: Call, reduced: Tensor) -> Tensor:
    return reduced.reshape(reduced_shape(call.type("x").shape, call.attrs["axes"], keepdims=True))


def _sum_backward(call: Call, grad: Tensor) -> Tensor:
    divisor = call.attrs.get("divisor", 1)
    scaled = _with_kept_axes(call, grad if divisor == 1 else grad / divisor).astype(call.type("x").dtype)
    return broadcast_op(scaled, shape=call.type("x").shape, like=call.spec("x").placements)


def _max_backward(call: Call, grad: Tensor) -> Tensor:
    """Elements that tie for the maximum share its gradient."""
    is_largest = call.x.eq(_with_kept_axes(call, call.out)).astype(grad.dtype)
    return is_largest * (_with_kept_axes(call, grad) / is_largest.sum(call.attrs["axes"], keepdims=True))


_REDUCTION: dict[str, Any] = {"inputs": ("x",), "infer": _infer, **launchers(__name__, "reduce")}
sum_op = Op("sum", rule=rules.reduction("sum"), backward=_sum_backward, **_REDUCTION)
max_op = Op("max", rule=rules.reduction("max"), saves=("x", "out"), backward=_max_backward, **_REDUCTION)


def reduced_axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = sorted(check_axis("axis", each, x.ndim) for each in given)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis: got {axis}, wanted no axis twice")
    return tuple(axes)


def leaves_16_bit_terms(x: Tensor, axes: tuple[int, ...]) -> bool:
    return x.dtype in HALVES and bool(x.spec.partial or any(x.spec.splits[axis] for axis in axes))


def sum_gradient(grad: Tensor, axis: Axes, keepdims: bool = False) -> Tensor:
    """A sum for a backward to return. The ranks' terms stay partial and in float32: see `reshard.is_unrounded`."""
    axes = reduced_axes(grad, axis)
    attrs = {"unrounded": True} if leaves_16_bit_terms(grad, axes) else {}
    return sum_op(grad, axes=axes, keepdims=keepdims, **attrs)


def _sum(x: Tensor, axes: tuple[int, ...], **attrs: Any) -> Tensor:
    """The ranks' terms of a 16-bit sum are reduced in float32, and rounded once."""
    if not leaves_16_bit_terms(x, axes):
        return sum_op(x, axes=axes, **attrs)
    terms = sum_op(x, axes=axes, unrounded=True, **attrs)
    return move(terms, terms.spec.reduced(), "sum", "partial sums are reduced before they are rounded").astype(x.dtype)


def total(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _sum(x if x.dtype in FLOATS else x.astype(int64), reduced_axes(x, axis), keepdims=bool(keepdims))


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Each shard divides by the global count, so uneven and empty shards add up to the true mean."""
    axes = reduced_axes(x, axis)
    count = math.prod(x.shape[each] for each in axes)
    return _sum(x if x.dtype in FLOATS else x.astype(float32), axes, keepdims=bool(keepdims), divisor=count)


def check_not_empty(name: str, x: Tensor, axis: Axes) -> None:
    axes = reduced_axes(x, axis)
    if any(x.shape[each] == 0 for each in axes):
        raise ValueError(f"{name}: got shape {x.shape}, wanted at least one element on the axes {axes}")


def largest(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    check_not_empty("max", x, axis)
    axes = reduced_axes(x, axis)
    wide = x if x.dtype in (*FLOATS, *INDICES) else x.astype(int32)
    return max_op(wide, axes=axes, keepdims=bool(keepdims)).astype(x.dtype)
