"""Norms that leave the normalised axis split. A row's statistics are means, so each shard gives a partial sum of them.

Layer norm measures a row from its `origin`, a first estimate of the mean, so that a large mean costs no precision. With
d = x - origin, its `moments` are mean(d) and mean(d * d). RMSNorm has no origin, and only the second moment. Backward
sends the same means with g = out_grad * scale in place of one d.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_given, check_integer
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.ops.norm.layer_norm.op import Optional, check_types, statistics_type
from toolkit.sharding import einsum_rule


def _per_row(x: TensorType, count: int) -> TensorType:
    statistics = statistics_type(x, 0)
    return TensorType((*statistics.shape, count), statistics.dtype)


def _infer_moments(x: TensorType, origin: Optional, out_grad: Optional, scale: Optional, *, order: int) -> TensorType:
    """The moment of that order; with an origin, the first and the second."""
    statistics_type(x, 0, scale=scale)
    check_integer("order", order, 1 if origin is None else 2, 2)
    check_types(x, out_grad=out_grad or x)
    check_types(_per_row(x, 1), origin=origin or _per_row(x, 1))
    return _per_row(x, 1 if origin is None else 2)


def _infer(
    x: TensorType, scale: Optional, bias: Optional, origin: Optional, moments: TensorType, *, epsilon: float
) -> TensorType:
    statistics_type(x, epsilon, scale=scale, bias=bias)
    check_types(_infer_moments(x, origin, None, None, order=2), moments=moments)
    return x


def _infer_grad(*inputs: Any, epsilon: float) -> tuple[Optional, ...]:
    x, scale, bias, origin, moments, out_grad, grad_moments = inputs
    check_types(_infer(x, scale, bias, origin, moments, epsilon=epsilon), out_grad=out_grad)
    check_types(moments, grad_moments=grad_moments)
    return x, scale, bias


def _backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    """x's gradient includes the part that comes by way of the moments."""
    grad_moments = row_moments_op(call.x, call.origin, grad, call.scale, order=2)
    return *split_norm_grad_op(*map(call.saved, _INPUTS), grad, grad_moments, **call.attrs), None, None


_INPUTS = ("x", "scale", "bias", "origin", "moments")
row_moments_op = Op(
    "row_moments",
    inputs=("x", "origin", "out_grad", "scale"),
    infer=_infer_moments,
    rule=einsum_rule("...c,...1,...c,c->...1"),
    flops=lambda x, *others, **attrs: 4 * x.size,
    **launchers(__name__, "moments"),
)
split_norm_grad_op = Op(
    "split_norm_grad",
    inputs=(*_INPUTS, "out_grad", "grad_moments"),
    outputs=("x_grad", "scale_grad", "bias_grad"),
    infer=_infer_grad,
    rule=einsum_rule("...c,c,c,...1,...1,...c,...1->...c,c,c"),
    flops=lambda x, *others, **attrs: 11 * x.size,
    **launchers(__name__, "backward"),
)
split_norm_op = Op(
    "split_norm",
    inputs=_INPUTS,
    infer=_infer,
    rule=einsum_rule("...c,c,c,...1,...1->...c"),
    saves=_INPUTS,
    backward=_backward,
    grad=split_norm_grad_op,
    flops=lambda x, *others, **attrs: 5 * x.size,
    **launchers(__name__, "forward"),
)


def _split_norm(x: Any, scale: Any, bias: Any, epsilon: float, is_centred: bool) -> Tensor:
    check_given(x=x)
    x, scale, bias = as_tensors(x, scale, bias)
    with no_grad():  # scale is passed for its split alone, which x then takes too
        origin = row_moments_op(x, None, None, scale, order=1) if is_centred else None
        moments = row_moments_op(x, origin, None, scale, order=2)
    return split_norm_op(x, scale, bias, origin, moments, epsilon=epsilon)


def split_layer_norm(x: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Tensor:
    """`layer_norm` along the last axis, which stays split, as do `scale` and `bias`.

    For each row, three numbers are all-reduced in the forward pass, and two in the backward pass.
    """
    return _split_norm(x, scale, bias, epsilon, is_centred=True)


def split_rms_norm(x: Any, scale: Any = None, epsilon: float = 1e-6) -> Tensor:
    """`rms_norm` whose last axis stays split, as does `scale`. Each pass all-reduces one number for each row."""
    return _split_norm(x, scale, None, epsilon, is_centred=False)
