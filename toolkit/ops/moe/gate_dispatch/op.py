from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_number, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES, int32, int64
from toolkit.ops.moe.combine.op import MAX_ROWS, check_buffer, check_groups, check_routing
from toolkit.ops.moe.combine.rules import PER_SHARD, Groups
from toolkit.ops.moe.gate_dispatch import rules
from toolkit.sharding.spec import replicated


def _check_tokens(x: Any, gate_logits: Any, corr_bias: Any) -> None:
    check_given(x=x, gate_logits=gate_logits)
    check_shape("x", x, "tokens", "width")
    check_shape("gate_logits", gate_logits, x.shape[0], "experts")
    check_shape("corr_bias", corr_bias, gate_logits.shape[1])
    for name, value in {"x": x, "gate_logits": gate_logits, "corr_bias": corr_bias}.items():
        check_dtype(name, value)


def _infer(
    x: Any, gate_logits: Any, corr_bias: Any, *, k: int, capacity: int, use_pad: bool = True, groups: int = 1
) -> tuple[TensorType, ...]:
    _check_tokens(x, gate_logits, corr_bias)
    (tokens, width), experts = x.shape, gate_logits.shape[1]
    k = check_integer("k", k, 1, experts)
    slots = check_integer("groups", groups, 1, MAX_ROWS) * check_integer("capacity", capacity, least=1)
    if tokens * k > MAX_ROWS:
        raise ValueError(f"x: got {tokens:,} tokens with k={k}, wanted at most {MAX_ROWS:,} choices in all")
    if use_pad and experts * slots > MAX_ROWS:
        raise ValueError(f"capacity: got {experts * slots:,} rows for all experts, wanted at most {MAX_ROWS:,}")
    return (
        TensorType((experts, slots, width) if use_pad else (tokens * k, width), x.dtype),
        TensorType((tokens, k), gate_logits.dtype),
        TensorType((k, tokens), int32),
        TensorType((experts,), int64),
        TensorType((tokens, k), int32),
    )


def _infer_grad(
    combine_weights: TensorType,
    scatter_index: TensorType,
    expert_id: TensorType,
    y_grad: TensorType | None,
    combine_weights_grad: TensorType | None,
    *,
    k: int,
    capacity: int,
    use_pad: bool = True,
    groups: Groups = 1,
    num_experts: int | None = None,
) -> tuple[TensorType | None, TensorType | None]:
    tokens, _ = check_routing(combine_weights, scatter_index)
    check_shape("combine_weights", combine_weights, tokens, check_integer("k", k, least=1))
    check_integer("capacity", capacity, least=1)
    check_groups(groups)
    check_given(expert_id=expert_id)
    check_shape("expert_id", expert_id, tokens, k)
    check_dtype("expert_id", expert_id, INDICES)
    check_shape("combine_weights_grad", combine_weights_grad, tokens, k)
    check_dtype("combine_weights_grad", combine_weights_grad, combine_weights.dtype)
    if y_grad is not None:
        slots = "slots" if isinstance(groups, str) else groups * capacity
        check_shape("y_grad", y_grad, *((num_experts or "experts", slots) if use_pad else (tokens * k,)), "width")
        check_buffer("y_grad", y_grad, groups)
        num_experts = y_grad.shape[0] if use_pad else num_experts
    x_grad = y_grad and TensorType((tokens, y_grad.shape[-1]), y_grad.dtype)
    if combine_weights_grad is None:
        return x_grad, None
    if num_experts is None:
        raise TypeError("num_experts: got None, wanted the number of experts, which only a padded y_grad shows")
    return x_grad, TensorType((tokens, check_integer("num_experts", num_experts, least=k)), combine_weights.dtype)


def _backward(call: Call, y_grad: Tensor | None, weights_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    grads = (y_grad if call.wants("x") else None, weights_grad if call.wants("gate_logits") else None)
    routing = (call.combine_weights, call.scatter_index, call.expert_id)
    return *dispatch_grad_op(*routing, *grads, num_experts=call.type("gate_logits").shape[1], **call.attrs), None


dispatch_grad_op = Op(
    "moe_gate_dispatch_grad",
    inputs=("combine_weights", "scatter_index", "expert_id", "y_grad", "combine_weights_grad"),
    outputs=("x_grad", "gate_logits_grad"),
    infer=_infer_grad,
    rule=rules.dispatch_grad,
    flops=lambda weights, index, ids, y_grad, weights_grad, **attrs: weights.size * (y_grad.shape[-1] if y_grad else 0),
    integer_inputs=("scatter_index", "expert_id"),
    **launchers(__name__, "backward"),
)
dispatch_op = Op(
    "moe_gate_dispatch",
    inputs=("x", "gate_logits", "corr_bias"),
    outputs=("y", "combine_weights", "scatter_index", "expert_offset", "expert_id"),
    infer=_infer,
    rule=rules.dispatch,
    saves=("combine_weights", "scatter_index", "expert_id"),
    backward=_backward,
    constant_outputs=("scatter_index", "expert_offset", "expert_id"),
    grad=dispatch_grad_op,
    flops=lambda x, gate_logits, corr_bias, *, k, **attrs: k * gate_logits.size,
    **launchers(__name__, "forward"),
)


def moe_gate_dispatch(
    x: Any, gate_logits: Any, corr_bias: Any = None, *, k: int, capacity: int, use_pad: bool = True, groups: Groups = 1
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Send each token of x [tokens, width] to the k experts with the largest ``gate_logits + corr_bias``.

    The gates [tokens, experts] are used as given, with no softmax; ties go to the lower expert. The tokens form
    `groups` runs of equal length (the last may be shorter), and an expert takes `capacity` choices from each run.
    ``groups="per_shard"`` makes one group of each token shard, so the mesh then changes the routing. Returns:

    y
        The tokens by expert: [experts, groups * capacity, width], or [tokens * k, width] without `use_pad`.
        Unused rows are zeros.
    combine_weights [tokens, k], scatter_index [k, tokens]
        Each choice's gate, and its row of y. Both are 0 for a choice that found its expert full.
    expert_offset [experts]
        The choices of this expert and all lower ones, counted before any is dropped.
    expert_id [tokens, k]
        The chosen experts, the best first.
    """
    inputs = as_tensors(x, gate_logits, corr_bias)
    attrs = {"k": k, "capacity": capacity, "use_pad": bool(use_pad), "groups": groups}
    check_groups(groups)
    if groups == PER_SHARD:
        _check_tokens(*inputs)
        mesh = (inputs[0] if inputs[0].mesh else inputs[1]).spec.mesh
        specs = [each.spec if each.spec.mesh == mesh else replicated(each.shape, mesh) for each in inputs[:2]]
        attrs = rules.dispatch.settle([*specs, None], attrs)
    return dispatch_op(*inputs, **attrs)


def moe_gate_dispatch_grad(
    combine_weights: Any,
    scatter_index: Any,
    expert_id: Any,
    y_grad: Any,
    combine_weights_grad: Any,
    *,
    k: int,
    capacity: int,
    use_pad: bool = True,
    groups: Groups = 1,
    num_experts: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and gate_logits. A dropped choice passes none. Without `use_pad`, give `num_experts`."""
    check_given(y_grad=y_grad, combine_weights_grad=combine_weights_grad)
    inputs = as_tensors(combine_weights, scatter_index, expert_id, y_grad, combine_weights_grad)
    check_groups(groups)
    if groups == PER_SHARD:
        shape = inputs[3].shape
        groups = max(shape[1] // check_integer("capacity", capacity, least=1), 1) if len(shape) == 3 else 1
    attrs = {"k": k, "capacity": capacity, "use_pad": bool(use_pad), "groups": groups, "num_experts": num_experts}
    return dispatch_grad_op(*inputs, **attrs)


def moe_capacity(factor: float, k: int, tokens: int, experts: int, groups: int = 1) -> int:
    """ceil(factor * k * tokens of a group / experts), and at least 1. The factor 1.1 counts as exactly 11/10."""
    if not 0 < check_number("factor", factor) < math.inf:
        raise ValueError(f"factor: got {factor!r}, wanted a finite number above 0")
    experts = check_integer("experts", experts, least=1)
    group_tokens = -(-check_integer("tokens", tokens, least=0) // check_integer("groups", groups, least=1))
    exact = Fraction(str(factor)).limit_denominator(10**9)
    return max(math.ceil(exact * check_integer("k", k, 1, experts) * group_tokens / experts), 1)
