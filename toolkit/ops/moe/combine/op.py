from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES
from toolkit.ops.moe.combine import rules
from toolkit.ops.moe.combine.rules import PER_SHARD, Groups

MAX_ROWS = 2**31 - 1
"""`scatter_index` is int32."""


def check_groups(groups: Groups) -> None:
    if not isinstance(groups, str):
        check_integer("groups", groups, least=1)
    elif groups != PER_SHARD:
        raise ValueError(f"groups: got {groups!r}, wanted a whole number or {PER_SHARD!r}")


def check_routing(combine_weights: TensorType, scatter_index: TensorType) -> tuple[int, ...]:
    """Returns the number of tokens, and k."""
    check_given(combine_weights=combine_weights, scatter_index=scatter_index)
    check_dtype("combine_weights", combine_weights)
    check_shape("combine_weights", combine_weights, "tokens", "k")
    check_dtype("scatter_index", scatter_index, INDICES)
    check_shape("scatter_index", scatter_index, *combine_weights.shape[::-1])
    return combine_weights.shape


def check_buffer(name: str, buffer: TensorType, groups: Groups) -> None:
    check_dtype(name, buffer)
    check_groups(groups)
    if buffer.ndim not in (2, 3):
        raise ValueError(f"{name}: got shape {buffer.shape}, wanted [experts, slots, width] or [rows, width]")
    if buffer.size > MAX_ROWS * buffer.shape[-1]:
        raise ValueError(f"{name}: got shape {buffer.shape}, wanted at most {MAX_ROWS:,} rows")
    if buffer.ndim == 3 and not isinstance(groups, str) and buffer.shape[1] % groups:
        raise ValueError(f"groups: got {groups}, wanted a divisor of the {buffer.shape[1]} slots of {name}")


def _infer(y: TensorType, combine_weights: TensorType, scatter_index: TensorType, *, groups: Groups = 1) -> TensorType:
    check_given(y=y)
    check_buffer("y", y, groups)
    tokens, _ = check_routing(combine_weights, scatter_index)
    return TensorType((tokens, y.shape[-1]), y.dtype)


def _infer_grad(y: Any, combine_weights: Any, scatter_index: Any, out_grad: Any, **attrs: Any) -> tuple[Any, Any]:
    out = _infer(y, combine_weights, scatter_index, **attrs)
    check_given(out_grad=out_grad)
    check_shape("out_grad", out_grad, *out.shape)
    check_dtype("out_grad", out_grad, out.dtype)
    return y, combine_weights


def _backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *combine_grad_op(call.y, call.combine_weights, call.scatter_index, grad, **call.attrs), None


_INPUTS = ("y", "combine_weights", "scatter_index")
combine_grad_op = Op(
    "moe_combine_grad",
    inputs=(*_INPUTS, "out_grad"),
    outputs=("y_grad", "combine_weights_grad"),
    infer=_infer_grad,
    rule=rules.combine_grad,
    flops=lambda y, weights, *others, **attrs: 3 * weights.size * y.shape[-1],
    integer_inputs=("scatter_index",),
    **launchers(__name__, "backward"),
)
combine_op = Op(
    "moe_combine",
    inputs=_INPUTS,
    infer=_infer,
    rule=rules.combine,
    saves=_INPUTS,
    backward=_backward,
    grad=combine_grad_op,
    flops=lambda y, weights, index, **attrs: 2 * weights.size * y.shape[-1],
    integer_inputs=("scatter_index",),
    **launchers(__name__, "forward"),
)


def moe_combine(y: Any, combine_weights: Any, scatter_index: Any, groups: Groups = 1) -> Tensor:
    """out[s] = sum over j of combine_weights[s, j] * (row scatter_index[j, s] of y). A zero weight skips its row.

    The three tensors are laid out as `moe_gate_dispatch` returns them. With its `groups`, a token split is kept.
    """
    check_given(y=y, combine_weights=combine_weights, scatter_index=scatter_index)
    y, combine_weights, scatter_index = as_tensors(y, combine_weights, scatter_index)
    check_groups(groups)
    if groups == PER_SHARD:
        groups = rules.token_shards(combine_weights.spec)
    return combine_op(y, combine_weights, scatter_index, groups=groups)
