from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from toolkit.core.arguments import check_axis, check_dtype, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType
from toolkit.core.seams import functions
from toolkit.core.tensor import Tensor
from toolkit.ops.memory.op import device_op
from toolkit.ops.views import launch, rules
from toolkit.sharding.spec import Shape


def _with_shape(x: TensorType, *, shape: Shape, **attrs: Any) -> TensorType:
    return TensorType(shape, x.dtype)


reshape_op: Op = device_op(
    "reshape",
    None,
    inputs=("x",),
    infer=_with_shape,
    rule=rules.reshape,
    backward=lambda call, grad: reshape_op(grad, shape=call.type("x").shape),
    view=True,
)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = [check_integer("shape", size, least=-1) for size in shape]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes[sizes.index(-1)] = x.size // known
    if -1 in sizes or math.prod(sizes) != x.size:
        raise ValueError(f"shape: got {tuple(shape)}, wanted one with the {x.size} elements of {x.shape}")
    return x if tuple(sizes) == x.shape else reshape_op(x, shape=tuple(sizes))


def _transpose_backward(call: Call, grad: Tensor) -> Tensor:
    axes = call.attrs["axes"]
    return transpose_op(grad, axes=tuple(axes.index(axis) for axis in range(len(axes))))


transpose_op = device_op(
    "transpose",
    launch.transpose,
    inputs=("x",),
    infer=lambda x, *, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    rule=rules.transpose,
    backward=_transpose_backward,
)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = tuple(range(x.ndim))[::-1] if axes is None else tuple(check_axis("axes", axis, x.ndim) for axis in axes)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"axes: got {axes}, wanted each of the {x.ndim} axes once")
    return transpose_op(x, axes=order)


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    first, second = check_axis("axes", first, x.ndim), check_axis("axes", second, x.ndim)
    order[first], order[second] = second, first
    return transpose_op(x, axes=tuple(order))


def _infer_take(x: TensorType, *, ranges: rules.Ranges) -> TensorType:
    if any(
        taken and not 0 <= taken[end] < size for taken, size in zip(ranges, x.shape, strict=True) for end in (0, -1)
    ):
        raise ValueError(f"ranges: got {ranges}, wanted them inside the shape {x.shape}")
    return TensorType(tuple(map(len, ranges)), x.dtype)


take_grad_op = device_op(
    "slice_grad", launch.take_grad, inputs=("out_grad",), outputs=("x_grad",), infer=_with_shape, rule=rules.take_grad
)
take_op = device_op(
    "slice",
    launch.take,
    inputs=("x",),
    infer=_infer_take,
    rule=rules.take,
    backward=lambda call, grad: take_grad_op(grad, shape=call.type("x").shape, **call.attrs),
    grad=take_grad_op,
)


def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing: integers, slices, ``...`` and None. The result is a copy."""
    entries = list(key) if isinstance(key, tuple) else [key]
    named = sum(entry is not None and entry is not ... for entry in entries)
    if named > x.ndim or entries.count(...) > 1:
        raise IndexError(f"index: got {key!r}, wanted at most {x.ndim} entries and one '...' for shape {x.shape}")
    gap = entries.index(...) if ... in entries else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (x.ndim - named)

    ranges: list[range] = []
    shape = []
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        size = x.shape[len(ranges)]
        if isinstance(entry, slice):
            ranges.append(range(size)[entry])
            shape.append(len(ranges[-1]))
        elif -size <= entry < size:
            ranges.append(range(entry % size, entry % size + 1))
        else:
            raise IndexError(f"index: got {entry} for axis {len(ranges)}, wanted {-size} to {size - 1}")
    # Ranges of one element or none are equal whatever their step, so they are given one form.
    ranges = [taken if len(taken) > 1 else range(taken[0], taken[0] + 1) if taken else range(0) for taken in ranges]
    return reshape(take_op(x, ranges=tuple(ranges)), shape)


def _infer_concatenate(first: TensorType, second: TensorType, *, axis: int) -> TensorType:
    check_shape("tensors", second, *first.shape[:axis], "any", *first.shape[axis + 1 :])
    check_dtype("tensors", second, first.dtype)
    length = first.shape[axis] + second.shape[axis]
    return TensorType((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)


def _concatenate_backward(call: Call, grad: Tensor) -> list[Tensor | None]:
    axis = call.attrs["axis"]
    cut = call.type("first").shape[axis]
    parts = {"first": slice(cut), "second": slice(cut, None)}
    return [index(grad, (*[slice(None)] * axis, part)) if call.wants(name) else None for name, part in parts.items()]


concatenate_op = device_op(
    "concatenate",
    launch.concatenate,
    inputs=("first", "second"),
    infer=_infer_concatenate,
    rule=rules.concatenate,
    backward=_concatenate_backward,
)


def concatenate(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    if not len(tensors):
        raise ValueError("tensors: got none, wanted at least one")
    parts = as_tensors(*tensors)
    axis = check_axis("axis", axis, parts[0].ndim)
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    return concatenate_op(concatenate(parts[:middle], axis), concatenate(parts[middle:], axis), axis=axis)


def _infer_broadcast(x: TensorType, *, shape: Shape, like: Any = ()) -> TensorType:
    if x.ndim > len(shape) or any(old not in (1, new) for old, new in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"x: got shape {x.shape}, wanted one that broadcasts to {shape}")
    return TensorType(shape, x.dtype)


broadcast_op: Op = device_op(
    "broadcast",
    launch.broadcast,
    inputs=("x",),
    infer=_infer_broadcast,
    rule=rules.broadcast,
    backward=lambda call, grad: sum_to_shape(grad, call.type("x").shape),
)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else broadcast_op(x, shape=tuple(shape))


def sum_to_shape(grad: Tensor, shape: Shape) -> Tensor:
    """The gradient of broadcasting from `shape`."""
    if grad.shape == shape:
        return grad
    lead = grad.ndim - len(shape)
    stretched = tuple(lead + axis for axis, size in enumerate(shape) if size != grad.shape[lead + axis])
    # One sum, so that a 16-bit gradient is rounded once.
    total = functions.sum_gradient(grad, (*range(lead), *stretched), bool(stretched))
    return total if total.shape == shape else total.reshape(shape)
