"""summed = residual + dropout(x + bias), and out = layer_norm(summed) or summed itself.

::

    out, summed, mean, variance = bias_dropout_residual_op(
        x, bias, residual, key, ln_scale, ln_bias, rate=0.0, keep_scale=1.0, epsilon=None)

    x_grad, bias_grad, summed_grad, ln_scale_grad, ln_bias_grad = bias_dropout_residual_grad_op(
        out_grad, bias, key, ln_scale, ln_bias, summed, mean, variance, rate=0.0, keep_scale=1.0, epsilon=None)

x and residual are [..., columns], and bias, ln_scale and ln_bias are [columns]. Every input but x may be None, and
the gradient of an absent parameter is None. For 16-bit x, the three parameters may be float32.

key, rate, keep_scale
    With a key, the elements that `dropout_op` would drop for that key and rate are dropped. What is kept, which
    without a key is everything, is multiplied by `keep_scale`.
epsilon
    A number turns the layer norm on. `summed` is its input, and `mean` and `variance` [...] are its statistics; these
    three carry no gradient. `summed_grad` is the residual's gradient.
    With None there is no layer norm, and those four are None: the residual's gradient is out_grad itself.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_number, check_shape
from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype
from toolkit.ops.dropout.op import check_key
from toolkit.ops.norm.layer_norm.op import Optional, check_types, statistics_type
from toolkit.ops.norm.residual import rules


def _infer(
    x: TensorType,
    bias: Optional,
    residual: Optional,
    key: Optional,
    ln_scale: Optional,
    ln_bias: Optional,
    *,
    rate: float = 0.0,
    keep_scale: float = 1.0,
    epsilon: float | None = None,
) -> tuple[Optional, ...]:
    check_given(x=x)
    check_dtype("x", x)
    if not x.shape:
        raise ValueError("x: got shape (), wanted [..., columns]")
    check_shape("bias", bias, x.shape[-1])
    check_dtype("bias", bias, (x.dtype, compute_dtype(x.dtype)))
    check_types(x, residual=residual or x)
    check_key(key, x)
    check_number("rate", rate, 0, 1)
    check_number("keep_scale", keep_scale)
    if epsilon is not None:
        statistics = statistics_type(x, epsilon, ln_scale=ln_scale, ln_bias=ln_bias)
        return x, x, statistics, statistics
    if ln_scale or ln_bias:
        raise ValueError("epsilon: got None, which means no layer norm; wanted a number to go with ln_scale or ln_bias")
    return x, None, None, None


def _infer_grad(
    out_grad: TensorType,
    bias: Optional,
    key: Optional,
    ln_scale: Optional,
    ln_bias: Optional,
    summed: Optional,
    mean: Optional,
    variance: Optional,
    **attrs: Any,
) -> tuple[Optional, ...]:
    check_given(out_grad=out_grad)
    statistics = _infer(out_grad, bias, None, key, ln_scale, ln_bias, **attrs)[-1]
    if statistics is not None:
        check_types(out_grad, summed=summed)
        check_types(statistics, mean=mean, variance=variance)
    elif summed or mean or variance:
        raise ValueError("epsilon: got None, which means no layer norm; wanted a number to go with summed")
    return out_grad, bias, summed, ln_scale, ln_bias


def _backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = (getattr(call, name) for name in _SAVED)
    x_grad, bias_grad, summed_grad, *ln_grads = bias_dropout_residual_grad_op(grad, *saved, **call.attrs)
    return x_grad, bias_grad, grad if summed_grad is None else summed_grad, None, *ln_grads


_SAVED = ("bias", "key", "ln_scale", "ln_bias", "summed", "mean", "variance")

bias_dropout_residual_grad_op = Op(
    "bias_dropout_residual_grad",
    inputs=("out_grad", *_SAVED),
    outputs=("x_grad", "bias_grad", "summed_grad", "ln_scale_grad", "ln_bias_grad"),
    infer=_infer_grad,
    rule=rules.bias_dropout_residual_grad,
    integer_inputs=("key",),
    flops=lambda grad, *others, epsilon=None, **attrs: (2 if epsilon is None else 15) * grad.size,
    **launchers(__name__, "backward"),
)
bias_dropout_residual_op = Op(
    "bias_dropout_residual",
    inputs=("x", "bias", "residual", "key", "ln_scale", "ln_bias"),
    outputs=("out", "summed", "mean", "variance"),
    constant_outputs=("summed", "mean", "variance"),
    infer=_infer,
    rule=rules.bias_dropout_residual,
    saves=_SAVED,
    backward=_backward,
    grad=bias_dropout_residual_grad_op,
    integer_inputs=("key",),
    flops=lambda x, bias, *others, epsilon=None, **attrs: (
        ((2 if epsilon is None else 10) + (bias is not None)) * x.size
    ),
    **launchers(__name__, "forward"),
)
