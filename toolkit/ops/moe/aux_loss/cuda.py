from __future__ import annotations

from numba import cuda

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    WARP_SIZE,
    blocks_for,
    cast_like,
    device_function,
    divmod32,
    lane_index,
    load,
    store,
    thread_index,
    warp_sum,
)
from toolkit.ops.moe.aux_loss.op import loss_scale
from toolkit.ops.reduce.cuda import reduce


@device_function
def choices_of(expert_offset, expert):
    return load(expert_offset, expert) - (load(expert_offset, expert - 1) if expert > 0 else 0)


@cuda.jit
def aux_loss(loss, gate_sums, expert_offset, scale):
    """One warp: scale * dot(gate_sums, choices)."""
    total = cast_like(scale, 0)
    for expert in range(lane_index(), gate_sums.size, WARP_SIZE):
        total += load(gate_sums, expert) * cast_like(scale, choices_of(expert_offset, expert))
    total = warp_sum(total)
    if lane_index() == 0:
        store(loss, 0, scale * total)


@cuda.jit
def aux_loss_backward(gates_grad, expert_offset, loss_grad, scale):
    """One thread per gate. Every token has the same gradient."""
    index = thread_index()
    if index < gates_grad.size:
        expert = divmod32(index, expert_offset.size)[1]
        store(gates_grad, index, load(loss_grad, 0) * scale * cast_like(scale, choices_of(expert_offset, expert)))


def forward(ctx: Context, gates: DeviceArray, expert_offset: DeviceArray, loss: DeviceArray, *, k: int = 1) -> None:
    gate_sums = ctx.empty(expert_offset.shape, compute_dtype(gates.dtype))
    reduce(ctx, gates, gate_sums, axes=(0,))
    ctx.launch(
        aux_loss, 1, WARP_SIZE, loss.reshape(1), gate_sums, expert_offset, gate_sums.dtype.type(loss_scale(ctx, k))
    )


def backward(ctx: Context, *arrays: DeviceArray, k: int = 1) -> None:
    gates, expert_offset, loss_grad, gates_grad = arrays
    args = (gates_grad, expert_offset, loss_grad.reshape(1), compute_dtype(gates.dtype).type(loss_scale(ctx, k)))
    ctx.launch(aux_loss_backward, blocks_for(gates.size), THREADS, *args)
