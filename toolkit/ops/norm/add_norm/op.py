"""summed = residual + dropout(x), and out = layer_norm(summed). Both have gradients, and `residual` may be None.

`key`, `rate` and `keep_scale` are as for `bias_dropout_residual`. The sum and its gradient are rounded to x's dtype
before anything uses them, so the bits are the same whether a block's last sum happens here or in an op before.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.ops.dropout.op import check_key, dropout_op
from toolkit.ops.norm.layer_norm.op import Optional, check_types, statistics_type
from toolkit.sharding import einsum_rule


def _infer(
    x: TensorType,
    residual: Optional,
    key: Optional,
    scale: Optional,
    bias: Optional,
    *,
    epsilon: float = 1e-5,
    rate: float = 0.0,
    keep_scale: float = 1.0,
) -> tuple[TensorType, ...]:
    statistics = statistics_type(x, epsilon, scale=scale, bias=bias)
    check_types(x, residual=residual or x)
    check_key(key, x)
    if key is None and (rate, keep_scale) != (0, 1):
        raise ValueError(f"key: got None, wanted one to go with rate {rate} and keep_scale {keep_scale}")
    return x, x, statistics, statistics


def _infer_grad(
    summed: TensorType,
    key: Optional,
    scale: Optional,
    bias: Optional,
    mean: TensorType,
    variance: TensorType,
    out_grad: TensorType,
    summed_grad: Optional,
    **attrs: Any,
) -> tuple[Optional, ...]:
    check_types(_infer(summed, None, key, scale, bias, **attrs)[-1], mean=mean, variance=variance)
    check_types(summed, out_grad=out_grad, summed_grad=summed_grad or summed)
    return key and summed, summed, scale, bias


def _backward(call: Call, out_grad: Tensor | None, summed_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if out_grad is None:
        dropping = {name: value for name, value in call.attrs.items() if name != "epsilon"}
        x_grad = summed_grad if call.key is None else dropout_op(summed_grad, call.key, **dropping)
        return x_grad, summed_grad, None, None, None
    x_grad, grad, *others = add_layer_norm_grad_op(*map(call.saved, _SAVED), out_grad, summed_grad, **call.attrs)
    return grad if x_grad is None else x_grad, grad, None, *others


_SAVED = ("summed", "key", "scale", "bias", "mean", "variance")

add_layer_norm_grad_op = Op(
    "add_layer_norm_grad",
    inputs=(*_SAVED, "out_grad", "summed_grad"),
    outputs=("x_grad", "residual_grad", "scale_grad", "bias_grad"),
    infer=_infer_grad,
    rule=einsum_rule("...1,1,1,1,...,...,...1,...1->...1,...1,1,1"),
    integer_inputs=("key",),
    flops=lambda summed, *others, **attrs: 14 * summed.size,
    **launchers(__name__, "backward"),
)
"""Without a key, `x_grad` is None: it would equal `residual_grad`."""
add_layer_norm_op = Op(
    "add_layer_norm",
    inputs=("x", "residual", "key", "scale", "bias"),
    outputs=("out", "summed", "mean", "variance"),
    constant_outputs=("mean", "variance"),
    infer=_infer,
    rule=einsum_rule("...1,...1,1,1,1->...1,...1,...,...", order=(1, 0)),
    saves=_SAVED,
    backward=_backward,
    grad=add_layer_norm_grad_op,
    integer_inputs=("key",),
    flops=lambda x, residual, key, *others, **attrs: (8 + (residual is not None) + (key is not None)) * x.size,
    **launchers(__name__, "forward"),
)
