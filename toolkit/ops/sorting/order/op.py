from __future__ import annotations

import math
from typing import Any, NamedTuple

from toolkit.core.arguments import check_axis, check_given, check_integer
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.reshard import move_once
from toolkit.core.tensor import Tensor
from toolkit.dtypes import int64
from toolkit.ops.indexing.op import gather_op
from toolkit.ops.memory.constants import arange
from toolkit.sharding import Replicate, einsum_rule

MAX_LENGTH = 2**31 - 1


class Sorted(NamedTuple):
    """What `sort` and `topk` give: the values, and the int64 position that each had."""

    values: Tensor
    indices: Tensor


def _infer(x: TensorType, *, k: int, descending: bool, nan_first: bool) -> TensorType:
    if not x.ndim or x.shape[-1] > MAX_LENGTH:
        raise ValueError(f"x: got shape {x.shape}, wanted an axis of at most {MAX_LENGTH:,} elements to put in order")
    return TensorType((*x.shape[:-1], check_integer("k", k, 0, x.shape[-1])), int64)


argsort_op = Op(
    "argsort",
    inputs=("x",),
    outputs=("indices",),
    infer=_infer,
    rule=einsum_rule("...1->...1"),
    constant_outputs=("indices",),
    flops=lambda x, *, k, **attrs: x.size * k.bit_length(),
    **launchers(__name__, "argsort"),
)
"""The positions of the first `k` elements of each row, in a stable sort along the last axis."""


def _pieces(x: Tensor, axis: int) -> int:
    return math.prod(x.spec.mesh.shape[dim] for dim in x.spec.splits[axis])


def _placed(x: Tensor, k: int, axis: int) -> Tensor:
    """`x` moves once, for both the search and the values. The axis stays split if candidates are less to send."""
    spec, length, pieces, size = x.spec.reduced(), x.shape[axis], _pieces(x, axis), x.dtype.itemsize
    if length % pieces or not 0 < k * pieces * (size + int64.itemsize) < length * size:
        for dim in spec.splits[axis]:
            spec = spec.placed(dim, Replicate())
    return x if spec == x.spec else move_once(x, spec, "argsort", f"x: the values along axis {axis} are compared")


def _first_in_rows(x: Tensor, k: int, **order: bool) -> Tensor:
    """Of a split row, each device offers its own first `k`, and only those travel."""
    (*batch, length), pieces = x.shape, _pieces(x, -1)
    if pieces == 1:
        return argsort_op(x, k=k, **order)
    x = x.reshape(*batch, pieces, length // pieces)
    local = argsort_op(x, k=k, **order)
    values = gather_op(x, local, dim=x.ndim - 1).flatten(-2)
    positions = (local + arange(0, length, length // pieces, device=x.device).unsqueeze(1)).flatten(-2)
    found = gather_op(positions, argsort_op(values, k=k, **order), dim=len(batch))
    return found.reshard(found.spec.reduced().placements)


def _first(x: Tensor, k: int, axis: int, descending: bool, nan_first: bool) -> Tensor:
    x, order = _placed(x, k, axis).detach(), {"descending": descending, "nan_first": nan_first}
    if axis == x.ndim - 1:
        return _first_in_rows(x, k, **order)
    return _first_in_rows(x.transpose(axis, -1), k, **order).transpose(axis, -1)


def _prepared(x: Any, dim: int, **flags: Any) -> tuple[Tensor, int, bool]:
    """`x` with at least one axis, `dim` counted from the front, and whether `x` had none."""
    check_given(x=x)
    for name, flag in flags.items():
        if flag not in (True, False):
            raise TypeError(f"{name}: got {flag!r}, wanted True or False")
    (x,) = as_tensors(x)
    return x if x.ndim else x.reshape(1), check_axis("dim", dim, max(x.ndim, 1)), not x.ndim


def _with_values(x: Tensor, k: int, axis: int, descending: bool, is_scalar: bool) -> Sorted:
    x = _placed(x, k, axis)
    indices = _first(x, k, axis, descending, nan_first=descending)
    values = gather_op(x, indices, dim=axis, unique=True)
    return Sorted(values.squeeze(), indices.squeeze()) if is_scalar else Sorted(values, indices)


def sort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Sorted:
    """The values in order along an axis, and their positions. Equal ones always keep their order; NaN is largest."""
    x, axis, is_scalar = _prepared(x, dim, descending=descending, stable=stable)
    return _with_values(x, x.shape[axis], axis, bool(descending), is_scalar)


def argsort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The indices of `sort`."""
    x, axis, is_scalar = _prepared(x, dim, descending=descending, stable=stable)
    indices = _first(x, x.shape[axis], axis, bool(descending), nan_first=bool(descending))
    return indices.squeeze() if is_scalar else indices


def topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sorted:
    """The `k` largest or smallest values along an axis, and their positions: always the start of what `sort` gives."""
    x, axis, is_scalar = _prepared(x, dim, largest=largest, sorted=sorted)
    return _with_values(x, check_integer("k", k, 0, x.shape[axis]), axis, bool(largest), is_scalar)


def _extreme(name: str, x: Any, dim: int | None, keepdim: bool, axis: int | None, keepdims: bool) -> Tensor:
    if dim is not None and axis is not None:
        raise TypeError(f"{name}: got both dim and axis, wanted one of them")
    dim = axis if dim is None else dim
    x, axis, is_scalar = _prepared(x, 0 if dim is None else dim, keepdim=keepdim, keepdims=keepdims)
    searched = x.reshape(x.size) if dim is None else x
    if not searched.shape[axis]:
        raise ValueError(f"{name}: got shape {x.shape}, wanted at least one element to choose from")
    indices = _first(searched, 1, axis, descending=name == "argmax", nan_first=True)
    if is_scalar or not (keepdim or keepdims):
        return indices.squeeze(axis)
    return indices.reshape([1] * x.ndim) if dim is None else indices


def argmax(
    x: Any, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    """The position of the first largest value along an axis, or by default in the flat tensor. A NaN wins."""
    return _extreme("argmax", x, dim, keepdim, axis, keepdims)


def argmin(
    x: Any, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    """The position of the first smallest value along an axis, or by default in the flat tensor. A NaN wins."""
    return _extreme("argmin", x, dim, keepdim, axis, keepdims)
