"""PyTorch's everyday changes of shape. Each is made of reshapes, slices, broadcasts and concatenations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from toolkit.core.arguments import check_axis, check_integer, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.ops.builders.declaration import common_dtype
from toolkit.ops.memory.constants import full
from toolkit.ops.views.op import broadcast_to, concatenate
from toolkit.sharding import Replicate, Shard

Axes = int | Sequence[int]


def _listed(values: Axes) -> list[int]:
    return list(values) if isinstance(values, Sequence) else [values]


def _along(x: Tensor, axis: int, start: int | None, stop: int | None = None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def squeeze(x: Any, dim: Axes | None = None) -> Tensor:
    """Without those of these axes, by default all, that have length 1."""
    (x,) = as_tensors(x)
    axes = range(x.ndim) if dim is None else [check_axis("dim", each, max(x.ndim, 1)) for each in _listed(dim)]
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def unsqueeze(x: Any, dim: int) -> Tensor:
    """With a new axis of length 1 at that position."""
    (x,) = as_tensors(x)
    axis = check_axis("dim", dim, x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """With the axes from `start_dim` to `end_dim`, both included, joined into one."""
    (x,) = as_tensors(x)
    first, last = check_axis("start_dim", start_dim, max(x.ndim, 1)), check_axis("end_dim", end_dim, max(x.ndim, 1))
    if first > last:
        raise ValueError(f"start_dim: got {start_dim}, wanted an axis that is not after end_dim = {end_dim}")
    return x.reshape((*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def expand(x: Any, size: Sequence[int]) -> Tensor:
    """Repeated along new leading axes, and along those of length 1; -1 keeps a length. The result is a copy."""
    (x,) = as_tensors(x)
    sizes = [check_integer("size", each, least=-1) for each in size]
    new = len(sizes) - x.ndim
    if new < 0 or -1 in sizes[:new]:
        raise ValueError(
            f"size: got {tuple(size)}, wanted a length for each axis of {x.shape}, and for any before them"
        )
    return broadcast_to(x, [x.shape[axis - new] if each == -1 else each for axis, each in enumerate(sizes)])


def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = as_tensors(*tensors)
    for each in parts:
        check_shape("tensors", each, *parts[0].shape)
    if len(dtypes := {each.dtype for each in parts}) > 1:
        parts = [each.astype(common_dtype(list(dtypes))) for each in parts]
    return concatenate([unsqueeze(each, dim) for each in parts], dim)


def split(x: Any, split_size_or_sections: Axes, dim: int = 0) -> tuple[Tensor, ...]:
    """Copies of consecutive parts: of that length, and then the rest; or of those lengths."""
    (x,) = as_tensors(x)
    axis, name = check_axis("dim", dim, x.ndim), "split_size_or_sections"
    length = x.shape[axis]
    if not isinstance(split_size_or_sections, Sequence):
        step = check_integer(name, split_size_or_sections, least=1)
        return tuple(_along(x, axis, start, start + step) for start in range(0, max(length, 1), step))
    sizes = [check_integer(name, each, least=0) for each in split_size_or_sections]
    if sum(sizes) != length:
        raise ValueError(f"{name}: got {sizes}, wanted lengths that add up to {length}")
    return tuple(_along(x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def roll(x: Any, shifts: Axes, dims: Axes | None = None) -> Tensor:
    """Shifted along those axes, or else as a flat array. What leaves at one end comes in at the other."""
    (x,) = as_tensors(x)
    if dims is None:
        return roll(x.reshape(-1), shifts, 0).reshape(x.shape)
    if len(_listed(shifts)) != len(_listed(dims)) or not _listed(dims):
        raise ValueError(f"shifts: got {shifts}, wanted one for each of dims = {dims}")
    for shift, dim in zip(_listed(shifts), _listed(dims), strict=True):
        axis = check_axis("dims", dim, x.ndim)
        cut = -check_integer("shifts", shift) % max(x.shape[axis], 1)
        x = concatenate([_along(x, axis, cut), _along(x, axis, 0, cut)], axis)
    return x


def pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """With `value` added before and after the last axis, then the one before it, and so on. A negative count cuts."""
    (x,) = as_tensors(x)
    counts = [check_integer("pad", each) for each in _listed(pad)]
    if len(counts) % 2 or len(counts) > 2 * x.ndim:
        raise ValueError(f"pad: got {pad}, wanted two counts for each of at most {x.ndim} axes")
    if mode != "constant":
        raise ValueError(f"mode: got {mode!r}, wanted 'constant'")
    for axis, before, after in zip(reversed(range(x.ndim)), counts[::2], counts[1::2], strict=False):
        start, stop = max(-before, 0), x.shape[axis] + min(after, 0)
        if start > stop:
            raise ValueError(f"pad: got {pad}, which cuts more than the {x.shape[axis]} elements of axis {axis}")
        middle = x if stop - start == x.shape[axis] else _along(x, axis, start, stop)
        head, tail = ([_border(x, axis, count, value)] if count > 0 else [] for count in (before, after))
        x = concatenate([*head, middle, *tail], axis)
    return x


def _border(x: Tensor, axis: int, length: int, value: float) -> Tensor:
    """It is split like `x` on the other axes, so that joining the two moves nothing more."""
    placements = [Replicate() if each == Shard(axis) else each for each in x.spec.reduced().placements]
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return full(shape, value, dtype=x.dtype, device=x.device, mesh=x.mesh, placements=placements)
