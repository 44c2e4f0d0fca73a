from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.moe.aux_loss.op import loss_scale
from toolkit.ops.reduce.cpu import reduce
from toolkit.simd.jit import inline, kernel


@inline
def choices_of(expert_offset, expert):
    return expert_offset[expert] - (expert_offset[expert - 1] if expert > 0 else 0)


@kernel
def aux_loss(loss, gate_sums, expert_offset, scale):
    total = 0.0
    for expert in range(gate_sums.size):
        total += gate_sums[expert] * choices_of(expert_offset, expert)
    loss[0] = scale * total


@kernel
def aux_loss_backward(start, stop, gates_grad, expert_offset, loss_grad, scale):
    factor = loss_grad[0] * scale
    for token in range(start, stop):
        for expert in range(expert_offset.size):
            gates_grad[token, expert] = factor * choices_of(expert_offset, expert)


@in_float32
def forward(ctx: Context, gates: np.ndarray, expert_offset: np.ndarray, loss: np.ndarray, *, k: int = 1) -> None:
    gate_sums = ctx.empty(expert_offset.shape, gates.dtype)
    reduce(ctx, gates, gate_sums, axes=(0,))
    ctx.run(aux_loss, loss.reshape(1), gate_sums, expert_offset, loss_scale(ctx, k))


@in_float32
def backward(ctx: Context, *arrays: np.ndarray, k: int = 1) -> None:
    gates, expert_offset, loss_grad, gates_grad = arrays
    args = (gates_grad, expert_offset, loss_grad.reshape(1), loss_scale(ctx, k))
    ctx.parallel(aux_loss_backward, len(gates), *args, cost=2 * gates.size)
