"""The two halves of `moe_gate_dispatch` that follow the choice of experts.

With a capacity, the buffer is as dispatch pads it. With none it is [1, tokens * k, width], and each group's rows are
packed by expert and then by token, as with ``use_pad=False``. Either way `moe_combine` reads it.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.context import Context
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.devices.arrays import Array
from toolkit.dtypes import INDICES, float32, int32
from toolkit.ops.builders.op import elementwise
from toolkit.ops.moe.combine.op import MAX_ROWS, check_buffer, check_routing, combine_op
from toolkit.ops.moe.combine.rules import grouped
from toolkit.ops.moe.gate_dispatch.queues import Queues
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

NO_EXPERT = -1


def _infer_assign(
    expert_id: TensorType, *, experts: int, groups: int = 1, capacity: int | None = None
) -> tuple[TensorType, ...]:
    check_given(expert_id=expert_id)
    check_dtype("expert_id", expert_id, INDICES)
    check_shape("expert_id", expert_id, "tokens", "k")
    tokens, k = expert_id.shape
    queues = check_integer("experts", experts, least=1) * check_integer("groups", groups, least=1)
    if capacity is None and tokens % groups:
        raise ValueError(f"groups: got {groups}, wanted a divisor of the {tokens} tokens")
    if max(tokens * k, queues * check_integer("capacity", capacity or 1, least=1)) > MAX_ROWS:
        raise ValueError(f"expert_id: got {tokens:,} tokens with k={k}, wanted at most {MAX_ROWS:,} choices and rows")
    return TensorType((k, tokens), int32), TensorType((tokens, k), float32), TensorType((groups, experts), int32)


def queues_of(ctx: Context, counts: Array, k: int, capacity: int | None) -> Queues:
    groups = ctx.global_shape("counts")[0]
    group_tokens = max(-(-ctx.global_shape("expert_id")[0] // groups), 1)
    rows = int(capacity or group_tokens * k)
    return Queues(counts.shape[0], ctx.offset("counts")[0], groups, group_tokens, rows, capacity is not None)


@einsum_rule
def _assign_rule(expert_id: Spec, *, groups: int = 1, **attrs: Any) -> Notation:
    return grouped("sk->ks,sk,se", expert_id.shape[0], groups, True)


assign_op = Op(
    "moe_assign",
    inputs=("expert_id",),
    outputs=("scatter_index", "kept", "counts"),
    constant_outputs=("scatter_index", "kept", "counts"),
    infer=_infer_assign,
    rule=_assign_rule,
    integer_inputs=("expert_id",),
    **launchers(__name__, "assign"),
)
"""Each choice's row; 1 if it has one and else 0; and each group's choices of each expert, before any is dropped."""


def _infer_spread(
    x: TensorType, kept: TensorType, scatter_index: TensorType, *, rows: tuple[int, int], groups: int = 1
) -> TensorType:
    check_given(x=x)
    check_shape("x", x, check_routing(kept, scatter_index)[0], "width")
    check_buffer("y", y := TensorType((*rows, x.shape[1]), x.dtype), groups)
    return y


@einsum_rule
def _spread_rule(x: Spec, *others: Spec, groups: int = 1, **attrs: Any) -> Notation:
    return grouped("sh,sk,ks->Y", x.shape[0], groups, True, order=(1, 2, 0), linear=(0,))


def _spread_backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    return combine_op(grad, call.combine_weights, call.scatter_index, groups=call.attrs.get("groups", 1)), None, None


spread_op = Op(
    "moe_spread",
    inputs=("x", "combine_weights", "scatter_index"),
    outputs=("y",),
    infer=_infer_spread,
    rule=_spread_rule,
    saves=("combine_weights", "scatter_index"),
    backward=_spread_backward,
    flops=lambda *inputs, **attrs: 0,
    integer_inputs=("scatter_index",),
    **launchers(__name__, "spread"),
)
"""Copies each token to the rows of its choices. Its weights are `kept`, with which `moe_combine` is its transpose."""

kept_weights = elementwise(
    "moe_kept_weights",
    lambda weight, kept: 0.0 if kept == 0 else -0.0 if weight == 0 else weight,
    lambda grad, weight, kept: (0 if kept == 0 else grad, None),
)
"""`moe_combine` takes row 0 with the weight +0 for a dropped choice, so a kept weight of zero becomes -0."""
