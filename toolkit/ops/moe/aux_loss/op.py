from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.context import Context
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES
from toolkit.ops.moe.aux_loss import rules


def loss_scale(ctx: Context, k: int) -> float:
    """The factor on the sum over tokens and experts of gate * count."""
    tokens, experts = ctx.global_shape("gates")
    return experts / (k * max(tokens, 1) ** 2)


def _infer(gates: TensorType, expert_offset: TensorType, *, k: int = 1) -> TensorType:
    check_given(gates=gates, expert_offset=expert_offset)
    check_dtype("gates", gates)
    check_shape("gates", gates, "tokens", "experts")
    check_dtype("expert_offset", expert_offset, INDICES)
    check_shape("expert_offset", expert_offset, gates.shape[1])
    check_integer("k", k, 1, gates.shape[1])
    return TensorType((), gates.dtype)


def _infer_grad(gates: TensorType, expert_offset: TensorType, loss_grad: TensorType, *, k: int = 1) -> TensorType:
    _infer(gates, expert_offset, k=k)
    check_given(loss_grad=loss_grad)
    check_shape("loss_grad", loss_grad)
    check_dtype("loss_grad", loss_grad, gates.dtype)
    return gates


aux_loss_grad_op = Op(
    "moe_aux_loss_grad",
    inputs=("gates", "expert_offset", "loss_grad"),
    outputs=("gates_grad",),
    infer=_infer_grad,
    rule=rules.loss_grad,
    integer_inputs=("expert_offset",),
    **launchers(__name__, "backward"),
)
aux_loss_op = Op(
    "moe_aux_loss",
    inputs=("gates", "expert_offset"),
    outputs=("loss",),
    infer=_infer,
    rule=rules.loss,
    saves=("gates", "expert_offset"),
    backward=lambda call, grad: (aux_loss_grad_op(call.gates, call.expert_offset, grad, **call.attrs), None),
    grad=aux_loss_grad_op,
    integer_inputs=("expert_offset",),
    **launchers(__name__, "forward"),
)


def moe_aux_loss(gates: Any, expert_offset: Any, k: int = 1) -> Tensor:
    """experts / k * the sum over experts of (its choices / tokens) * (its mean gate).

    `gates` is [tokens, experts], and `expert_offset` is as `moe_gate_dispatch` returns it. Given dispatch's `k`, an
    even load has loss 1.
    """
    return aux_loss_op(gates, expert_offset, k=k)
