"""`gather` and `scatter` pair each index with one element; `take` pairs it with a whole slice."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.core.arguments import check_axis, check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, INDICES, compute_dtype, int32, int64
from toolkit.ops.indexing import rules
from toolkit.ops.memory.constants import arange, full_like, zeros_like
from toolkit.ops.views.op import broadcast_to, concatenate
from toolkit.sharding.spec import Shape

SUMMABLE = (*FLOATS, *INDICES)


def _no_flops(*types: Any, **attrs: Any) -> int:
    return 0


def _check_index(index: TensorType, lengths: Shape, numbers: Sequence[int]) -> None:
    """No kernel runs for an empty result, so none would notice an index into an empty axis."""
    check_dtype("index", index, INDICES)
    if index.size and 0 in lengths:
        raise IndexError(f"index: got indices for axis {numbers[lengths.index(0)]}, which has length 0")


def _check_elements(shape: Shape, index: TensorType, dim: int) -> None:
    check_shape("index", index, *shape[:dim], "any", *shape[dim + 1 :])
    _check_index(index, shape[dim : dim + 1], [dim])


def _infer_gather(x: TensorType, index: TensorType, *, dim: int, unique: bool = False, lowest: int = 0) -> TensorType:
    _check_elements(x.shape, index, dim)
    return TensorType(index.shape, x.dtype)


def _infer_scatter_sum(src: TensorType, index: TensorType, *, dim: int, length: int, **attrs: Any) -> TensorType:
    check_dtype("src", src, SUMMABLE)
    check_shape("src", src, *index.shape)
    _check_index(index, (length,), [dim])
    return TensorType((*src.shape[:dim], length, *src.shape[dim + 1 :]), src.dtype)


def _infer_scatter(x: TensorType, index: TensorType, src: TensorType, *, dim: int) -> TensorType:
    _check_elements(x.shape, index, dim)
    check_shape("src", src, *index.shape)
    check_dtype("src", src, x.dtype)
    return x


def _gather_backward(call: Call, grad: Tensor) -> tuple[Tensor, None]:
    length, like = call.type("x").shape[call.attrs["dim"]], call.spec("x").placements
    index, attrs = call.index, call.attrs
    if attrs.get("lowest"):
        grad, index, attrs = grad.masked_fill(index < 0, 0), index.clamp(0), {"dim": attrs["dim"]}
    return scatter_sum_op(grad, index, length=length, like=like, **attrs), None


def _surviving(index: Tensor, like: Tensor, dim: int) -> Tensor:
    """`index`, with -1 wherever a later entry names the same place."""
    if index.shape[dim] <= 1:
        return index
    turns = arange(index.shape[dim], dtype=int32, device=index.device).reshape(-1, *[1] * (index.ndim - dim - 1))
    turns = turns + zeros_like(index, dtype=int32)
    last_turns = scatter_op(zeros_like(like, dtype=int32), index, turns, dim=dim)
    return (index + 1) * gather_op(last_turns, index, dim=dim).eq(turns) - 1


def _scatter_backward(call: Call, grad: Tensor) -> list[Tensor | None]:
    index, dim = call.index, call.attrs["dim"]
    x_grad = scatter_op(grad, index, zeros_like(index, dtype=grad.dtype), dim=dim) if call.wants("x") else None
    src_grad = gather_op(grad, _surviving(index, grad, dim), dim=dim, lowest=-1) if call.wants("src") else None
    return [x_grad, None, src_grad]


_INDEXED: dict[str, Any] = {"saves": ("index",), "integer_inputs": ("index",)}
scatter_sum_op: Op = Op(
    "scatter_sum",
    inputs=("src", "index"),
    infer=_infer_scatter_sum,
    rule=rules.scatter_sum,
    backward=lambda call, grad: (gather_op(grad, call.index, dim=call.attrs["dim"]), None),
    flops=lambda src, index, **attrs: src.size,
    **_INDEXED,
    **launchers(__name__, "scatter_sum"),
)
"""`scatter_add` into zeros that have `length` positions on `dim`."""
gather_op: Op = Op(
    "gather",
    inputs=("x", "index"),
    infer=_infer_gather,
    rule=rules.gather,
    backward=_gather_backward,
    grad=scatter_sum_op,
    flops=_no_flops,
    **_INDEXED,
    **launchers(__name__, "gather"),
)
"""`unique` promises that no place is named twice, which spares backward a sort. With ``lowest=-1``, -1 gives zero."""
scatter_op: Op = Op(
    "scatter",
    inputs=("x", "index", "src"),
    infer=_infer_scatter,
    rule=rules.scatter,
    backward=_scatter_backward,
    flops=_no_flops,
    **_INDEXED,
    **launchers(__name__, "scatter"),
)


def _infer_take(x: TensorType, indices: TensorType, *, dim: int, numbers: Shape, wraps: bool) -> TensorType:
    end = dim + len(numbers)
    check_shape("indices", indices, len(numbers), *indices.shape[1:])
    _check_index(indices, x.shape[dim:end], numbers)
    return TensorType((*x.shape[:dim], *indices.shape[1:], *x.shape[end:]), x.dtype)


def _infer_take_grad(out_grad: TensorType, indices: TensorType, *, shape: Shape, like: Any = (), **attrs: Any) -> Any:
    check_dtype("out_grad", out_grad)
    check_shape("out_grad", out_grad, *_infer_take(TensorType(shape, out_grad.dtype), indices, **attrs).shape)
    return TensorType(shape, out_grad.dtype)


def _take_backward(call: Call, grad: Tensor) -> tuple[Tensor, None]:
    x = call.spec("x")
    return take_grad_op(grad, call.indices, shape=x.shape, like=x.placements, **call.attrs), None


take_grad_op = Op(
    "take_grad",
    inputs=("out_grad", "indices"),
    outputs=("x_grad",),
    infer=_infer_take_grad,
    rule=rules.take_grad,
    flops=lambda out_grad, indices, **attrs: out_grad.size,
    integer_inputs=("indices",),
    **launchers(__name__, "take_grad"),
)
take_op = Op(
    "take",
    inputs=("x", "indices"),
    infer=_infer_take,
    rule=rules.take,
    saves=("indices",),
    backward=_take_backward,
    grad=take_grad_op,
    flops=_no_flops,
    integer_inputs=("indices",),
    **launchers(__name__, "take"),
)
"""``x[:, ..., indices[0], indices[1], ...]``, from axis `dim` on. Errors call those axes by their `numbers`."""


def take(x: Tensor, indices: Sequence[Tensor], dim: int, numbers: Sequence[int], wraps: bool = True) -> Tensor:
    """Index consecutive axes by tensors that broadcast together. With `wraps`, a negative index counts from the end."""
    try:
        shape = np.broadcast_shapes(*(each.shape for each in indices))
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in indices)
        raise IndexError(f"index: got shapes {shapes}, wanted ones that broadcast together") from None
    if len({each.dtype for each in indices}) > 1:
        indices = [each.astype(int64) for each in indices]
    stacked = concatenate([broadcast_to(each, shape).unsqueeze(0) for each in indices])
    return take_op(x, stacked, dim=dim, numbers=tuple(numbers), wraps=wraps)


def _infer_one_hot(index: TensorType, *, classes: int) -> TensorType:
    _check_index(index, (classes,), [index.ndim])
    return TensorType((*index.shape, classes), int64)


one_hot_op = Op(
    "one_hot",
    inputs=("index",),
    infer=_infer_one_hot,
    rule=rules.one_hot,
    flops=_no_flops,
    integer_inputs=("index",),
    **launchers(__name__, "one_hot"),
)


def _as_index(index: Tensor) -> Tensor:
    """An empty list has no integer dtype of its own."""
    check_dtype("index", index if index.size else None, INDICES)
    return index if index.dtype in INDICES else index.astype(int64)


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


def _check_within(name: str, shape: Shape, index: Tensor, dim: int | None) -> None:
    pairs = enumerate(zip(index.shape, shape, strict=False))
    if index.ndim != len(shape) or any(ours > theirs for axis, (ours, theirs) in pairs if axis != dim):
        which = "any" if dim is None else f"any but axis {dim}"
        raise ValueError(f"index: got shape {index.shape}, wanted the axes of {name} {shape}, and no longer on {which}")


def _corner(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else x[tuple(map(slice, shape))]


def gather(x: Any, dim: int, index: Any) -> Tensor:
    """``out[i, j] = x[i, index[i, j]]`` for ``dim=1``, and likewise for any axis. No index may be negative."""
    check_given(x=x, index=index)
    x, given = as_tensors(x, index)
    x, index = _with_an_axis(x), _with_an_axis(_as_index(given))
    dim = check_axis("dim", dim, x.ndim)
    _check_within("x", x.shape, index, dim)
    x = _corner(x, (*index.shape[:dim], x.shape[dim], *index.shape[dim + 1 :]))
    return gather_op(x, index, dim=dim).reshape(given.shape)


def _in_corner(write: Callable[[Tensor], Tensor], x: Tensor, shape: Shape, dim: int) -> Tensor:
    """`x`, with `write` applied to the part that an index of that shape reaches."""
    for axis, length in enumerate(shape):
        if axis != dim and length < x.shape[axis]:
            reached, rest = x.split([length, x.shape[axis] - length], axis)
            return concatenate([_in_corner(write, reached, shape, dim), rest], axis)
    return write(x)


def _scatter(write: Callable[..., Tensor], given: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    x, index, src = map(_with_an_axis, (given, _as_index(index), src))
    dim = check_axis("dim", dim, x.ndim)
    check_dtype("src", src, x.dtype)
    _check_within("x", x.shape, index, dim)
    _check_within("src", src.shape, index, None)
    src = _corner(src, index.shape)
    return _in_corner(lambda part: write(part, index, src, dim=dim), x, index.shape, dim).reshape(given.shape)


def scatter(x: Any, dim: int, index: Any, src: Any = None, *, value: float | None = None) -> Tensor:
    """A copy of `x` with ``out[i, index[i, j]] = src[i, j]`` for ``dim=1``. `src` may be a number, also called `value`.

    Where an index repeats, the last one along `dim` wins, and only it gets a gradient.
    """
    if (src is None) == (value is None):
        raise TypeError(f"src and value: got {'neither' if src is None else 'both'}, wanted one of them")
    check_given(x=x, index=index)
    if value is not None or isinstance(src, numbers.Real | np.bool_):
        x, index = as_tensors(x, index)
        src = full_like(index, src if value is None else value, dtype=x.dtype)
    x, index, src = as_tensors(x, index, src)
    return _scatter(scatter_op, x, dim, index, src)


def _add_at(x: Tensor, index: Tensor, src: Tensor, *, dim: int) -> Tensor:
    wide = compute_dtype(x.dtype) if x.dtype in SUMMABLE else int32
    sums = scatter_sum_op(src.astype(wide), index, dim=dim, length=x.shape[dim], like=x.spec.placements)
    return (x.astype(wide) + sums).astype(x.dtype)


def scatter_add(x: Any, dim: int, index: Any, src: Any) -> Tensor:
    """A copy of `x` with ``out[i, index[i, j]] += src[i, j]`` for ``dim=1``.

    The terms are added in a fixed order; those of 16 bits in float32, and rounded once.
    """
    check_given(x=x, index=index, src=src)
    x, index, src = as_tensors(x, index, src)
    return _scatter(_add_at, x, dim, index, src)


def index_select(x: Any, dim: int, index: Any) -> Tensor:
    """The slices of `x` along `dim` that a vector of indices names. No index may be negative."""
    check_given(x=x, index=index)
    given, index = as_tensors(x, index)
    x, index = _with_an_axis(given), _with_an_axis(_as_index(index))
    check_shape("index", index, "count" if given.ndim else 1)
    dim = check_axis("dim", dim, x.ndim)
    out = take(x, [index], dim, [dim], wraps=False)
    return out if given.ndim else out.reshape(())


def one_hot(index: Any, num_classes: int = -1) -> Tensor:
    """int64 zeros of shape [..., num_classes], with a one at each index. `num_classes` must be given."""
    check_given(index=index)
    if check_integer("num_classes", num_classes, -1) == -1:
        raise ValueError("num_classes: got -1, wanted their number; a shape cannot depend on a tensor's values")
    return one_hot_op(_as_index(*as_tensors(index)), classes=int(num_classes))
