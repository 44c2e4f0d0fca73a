"""These ops need only what every device offers, so one launcher serves them all."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_shape
from toolkit.core.context import Context
from toolkit.core.creation import from_pieces, host_values, shard, tensor
from toolkit.core.op import Op, TensorType
from toolkit.core.recording import recorder
from toolkit.core.reshard import gather, move
from toolkit.core.tape import grad_enabled, no_grad
from toolkit.core.tensor import Tensor
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.dtypes import compute_dtype, float32
from toolkit.ops.memory import rules
from toolkit.sharding import Spec


def _infer_write(target: TensorType, source: TensorType) -> tuple[()]:
    check_shape("source", source, *target.shape)
    check_dtype("source", source, target.dtype)
    return ()


def _infer_sum(target: TensorType, source: TensorType) -> tuple[()]:
    """A 16-bit array may meet a float32 one."""
    is_mixed = compute_dtype(target.dtype) == compute_dtype(source.dtype) and float32 in (target.dtype, source.dtype)
    return _infer_write(target, source._replace(dtype=target.dtype) if is_mixed else source)


def _clone(ctx: Context, x: Array, out: Array) -> None:
    ctx.device.copy_whole(out, x)


def _assign(ctx: Context, target: Array, source: Array) -> None:
    ctx.device.copy_whole(target, source)


def _accumulate(ctx: Context, target: Array, source: Array) -> None:
    ctx.device.accumulate(target, source)


def device_op(name: str, launcher: Any, **fields: Any) -> Op:
    """An op that only moves data, with one launcher for every device."""
    op = Op(name, cuda=launcher, cpu=launcher, **{"flops": lambda *types, **attrs: 0, **fields})
    op.only_copies = True
    return op


_WRITES: dict[str, Any] = {
    "inputs": ("target", "source"),
    "outputs": (),
    "infer": _infer_write,
    "rule": rules.write,
    "mutates": ("target",),
}
clone = device_op("clone", _clone, inputs=("x",), rule=rules.clone, backward=lambda call, grad: grad)
assign_op = device_op("assign", _assign, **_WRITES)
accumulate = device_op("accumulate", _accumulate, flops=None, **{**_WRITES, "infer": _infer_sum})


def full(spec: Spec, value: float, dtype: np.dtype, device: Device) -> Tensor:
    """A tensor in which every piece holds `value`; where `spec` is partial, that is right for zero only."""
    if tracing := recorder.get():
        return tracing.call(
            "full", functools.partial(full, spec, value, dtype, device), [], Tensor(spec, dtype, device, [])
        )

    def piece(rank: int) -> Array:
        array = device.empty(spec.region(rank)[1], dtype)
        device.fill(array, value)
        return array

    return from_pieces(spec, dtype, device, piece)


def zeros_like(model: Tensor, dtype: np.dtype | None = None) -> Tensor:
    return full(model.spec, 0, model.dtype if dtype is None else dtype, model._device)


def conform(name: str, values: Any, model: Tensor) -> Tensor:
    """`values` with the shape, dtype, device and mesh of `model`."""
    if isinstance(values, Tensor):
        check_shape(name, values, *model.shape)
        if values.mesh not in (None, model.mesh):
            values = gather(values, name, "the value comes from another mesh")
        return values.to(model.device).astype(model.dtype)
    array = host_values(values, model.dtype, name)
    if array.ndim:
        check_shape(name, array, *model.shape)
    array = np.broadcast_to(array, model.shape)
    if model.mesh is None:
        return tensor(array, device=model.device)
    return shard(array, model.mesh, model.spec.reduced().placements, model.device)


def assign(target: Tensor, values: Any) -> None:
    if target.requires_grad and grad_enabled.get():
        raise RuntimeError("a tensor that requires a gradient can be changed in place only under tk.no_grad()")
    with no_grad():
        source = conform("values", values, target)
        assign_op(target, move(source, target.spec, "assign", "the target keeps its placements"))


def update(target: Tensor, result: Tensor) -> Tensor:
    """``x += y`` writes in place, unless the tape needs the old value; then it is ``x = x + y``."""
    is_trained_leaf = target.requires_grad and target._node is None
    if result.requires_grad and not is_trained_leaf:
        return result
    if not np.can_cast(result.dtype, target.dtype, "same_kind") and target.dtype.kind in "biu":
        raise TypeError(f"in-place result: got dtype {result.dtype}, wanted one that fits {target.dtype}")
    assign(target, result)
    return target
