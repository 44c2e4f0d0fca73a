"""Tensors of one value, made where they are to lie, and ranges."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from toolkit.core.arguments import check_integer, check_number
from toolkit.core.creation import as_tensors, shard, tensor
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import FLOATS, as_dtype, boolean, float32, int64
from toolkit.ops.memory import op as memory
from toolkit.sharding import Mesh, Replicate, Spec
from toolkit.sharding.mesh import ONE_DEVICE
from toolkit.sharding.placements import Placement

Size = int | Sequence[int]


class Options(TypedDict, total=False):
    """What every function here takes. With a `mesh` and no `placements`, the tensor is replicated."""

    dtype: Any
    device: str | None
    requires_grad: bool
    mesh: Mesh | None
    placements: Sequence[Placement] | None


def full(
    size: Size,
    fill_value: float,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
    mesh: Mesh | None = None,
    placements: Sequence[Placement] | None = None,
) -> Tensor:
    """A tensor of that shape and value; by default bool, int64 or float32, as the value is.

    On a `mesh`, each device makes only its own piece.
    """
    spec = spec_for(size, mesh, placements)
    if not isinstance(fill_value, numbers.Real | np.bool_):
        raise TypeError(f"fill_value: got {fill_value!r}, wanted a number")
    dtype = _dtype_for([fill_value]) if dtype is None else as_dtype(dtype)
    whole = memory.full(spec.reduced(), _held_by(dtype, fill_value), dtype, get_device(device))
    return whole.reshard(spec.placements).requires_grad_(requires_grad)


def zeros(*size: Size, **options: Unpack[Options]) -> Tensor:
    """Zeros of that shape, by default float32. The keywords are those of `full`."""
    return full(joined(size), 0.0, **options)


def ones(*size: Size, **options: Unpack[Options]) -> Tensor:
    """Ones of that shape, by default float32. The keywords are those of `full`."""
    return full(joined(size), 1.0, **options)


def full_like(x: Any, fill_value: float, **options: Unpack[Options]) -> Tensor:
    """`full` with the shape of `x`, and unless they are given, its dtype, device, mesh and splits."""
    (x,) = as_tensors(x)
    return full(x.shape, fill_value, **options_like(x, options))


def options_like(x: Tensor, options: Options) -> Any:
    like: Any = {"dtype": x.dtype, "device": x.device, "mesh": x.mesh}
    if options.get("mesh") is None:
        like["placements"] = x.spec.reduced().placements
    return like | {name: value for name, value in options.items() if value is not None}


def zeros_like(x: Any, **options: Unpack[Options]) -> Tensor:
    """Zeros, placed as by `full_like`."""
    return full_like(x, 0, **options)


def ones_like(x: Any, **options: Unpack[Options]) -> Tensor:
    """Ones, placed as by `full_like`."""
    return full_like(x, 1, **options)


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
    mesh: Mesh | None = None,
    placements: Sequence[Placement] | None = None,
) -> Tensor:
    """From `start` up to `end`, or from 0 up to a lone argument; int64 for whole numbers. It is made on the host."""
    bounds = [0, start, step] if end is None else [start, end, step]
    largest = np.finfo(float).max
    for name, value in zip(("start", "end", "step"), bounds, strict=True):
        check_number(name, value, -largest, largest, kind="a finite number")
    if step == 0:
        raise ValueError("step: got 0, wanted a number that leads somewhere")
    dtype = _dtype_for(bounds) if dtype is None else as_dtype(dtype)
    values = np.arange(*bounds)
    for extreme in values[[0, -1]].tolist() if values.size else ():
        _held_by(dtype, extreme)
    spec = spec_for(values.shape, mesh, placements)
    if mesh is None:
        return tensor(values, dtype, device, requires_grad)
    return shard(values.astype(dtype), mesh, spec.placements, device, requires_grad)


def joined(size: tuple[Any, ...]) -> Size:
    return size[0] if len(size) == 1 else size


def spec_for(size: Size, mesh: Mesh | None, placements: Sequence[Placement] | None) -> Spec:
    shape = tuple(check_integer("size", each, least=0) for each in (size if isinstance(size, Sequence) else [size]))
    if not isinstance(mesh, Mesh | None) or (mesh is None and placements):
        raise TypeError(f"mesh: got {mesh!r}, wanted a tk.Mesh")
    mesh = mesh or ONE_DEVICE
    return Spec.from_placements(shape, mesh, [Replicate()] * mesh.ndim if placements is None else placements)


def _dtype_for(values: Sequence[Any]) -> np.dtype:
    if all(isinstance(each, bool | np.bool_) for each in values):
        return boolean
    return int64 if all(isinstance(each, numbers.Integral) for each in values) else float32


def _held_by(dtype: np.dtype, value: Any) -> Any:
    """`value` as that dtype has it. Rounding is expected, but not overflow."""
    if dtype == boolean:
        return bool(value)
    with np.errstate(over="ignore"):
        if dtype in FLOATS and np.isinf(np.array(float(value)).astype(dtype)) == np.isinf(float(value)):
            return float(value)
    if dtype not in FLOATS and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return int(value)
    raise ValueError(f"got the value {value}, which {dtype} cannot hold")
