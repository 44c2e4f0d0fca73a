from __future__ import annotations

import math
from typing import Any

from toolkit.core.arguments import check_axis, check_dtype, check_given, check_number, check_shape
from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype
from toolkit.ops.norm.layer_norm import rules

Optional = TensorType | None


def statistics_type(x: TensorType, epsilon: float, begin_norm_axis: int = -1, **parameters: Optional) -> TensorType:
    """Check a layer norm of `x` with these parameters, and give the type of its mean and of its variance."""
    check_given(x=x)
    check_dtype("x", x)
    check_number("epsilon", epsilon, 0)
    axis = check_axis("begin_norm_axis", begin_norm_axis, x.ndim)
    columns, compute = math.prod(x.shape[axis:]), compute_dtype(x.dtype)
    if not columns:
        raise ValueError(f"x: got shape {x.shape}, wanted at least one element to normalise from axis {axis} on")
    for name, parameter in parameters.items():
        check_shape(name, parameter, columns)
        check_dtype(name, parameter, (x.dtype, compute))
    return TensorType(x.shape[:axis], compute)


def check_types(wanted: TensorType, **values: Optional) -> None:
    """Each value is given, and has this shape and dtype."""
    check_given(**values)
    for name, value in values.items():
        check_shape(name, value, *wanted.shape)
        check_dtype(name, value, wanted.dtype)


def _infer(
    x: TensorType, scale: Optional, bias: Optional, *, epsilon: float = 1e-5, begin_norm_axis: int = -1
) -> tuple[TensorType, ...]:
    statistics = statistics_type(x, epsilon, begin_norm_axis, scale=scale, bias=bias)
    return x, statistics, statistics


def _infer_grad(
    x: TensorType,
    scale: Optional,
    bias: Optional,
    mean: TensorType,
    variance: TensorType,
    out_grad: TensorType,
    **attrs: Any,
) -> tuple[Optional, ...]:
    check_types(_infer(x, scale, bias, **attrs)[1], mean=mean, variance=variance)
    check_types(x, out_grad=out_grad)
    return x, scale, bias


def _infer_fast(x: TensorType, scale: TensorType, bias: TensorType, *, epsilon: float = 1e-5) -> tuple[TensorType, ...]:
    check_given(scale=scale, bias=bias)
    statistics = statistics_type(x, epsilon, scale=scale, bias=bias)
    check_dtype("bias", bias, scale.dtype)
    return TensorType(x.shape, scale.dtype), statistics, statistics


def _infer_fast_grad(
    x: TensorType, scale: TensorType, mean: TensorType, invvar: TensorType, y_grad: TensorType, *, epsilon: float = 1e-5
) -> tuple[TensorType, ...]:
    y, statistics, _ = _infer_fast(x, scale, scale, epsilon=epsilon)
    check_types(statistics, mean=mean, invvar=invvar)
    check_types(y, y_grad=y_grad)
    return x, scale, scale


def _backward(call: Call, grad: Tensor) -> Any:
    return layer_norm_grad_op(call.x, call.scale, call.bias, call.mean, call.variance, grad, **call.attrs)


def _fast_backward(call: Call, grad: Tensor) -> Any:
    return fast_ln_grad_op(call.x, call.scale, call.mean, call.invvar, grad, **call.attrs)


_FORWARD: dict[str, Any] = {
    "inputs": ("x", "scale", "bias"),
    "rule": rules.layer_norm,
    "flops": lambda x, *others, **attrs: 8 * x.size,
    **launchers(__name__, "forward"),
}
_BACKWARD: dict[str, Any] = {
    "outputs": ("x_grad", "scale_grad", "bias_grad"),
    "flops": lambda x, *others, **attrs: 13 * x.size,
}

layer_norm_grad_op = Op(
    "layer_norm_grad",
    inputs=("x", "scale", "bias", "mean", "variance", "out_grad"),
    infer=_infer_grad,
    rule=rules.layer_norm_grad,
    **_BACKWARD,
    **launchers(__name__, "backward"),
)
layer_norm_op = Op(
    "layer_norm",
    outputs=("out", "mean", "variance"),
    constant_outputs=("mean", "variance"),
    infer=_infer,
    saves=("x", "scale", "bias", "mean", "variance"),
    backward=_backward,
    grad=layer_norm_grad_op,
    **_FORWARD,
)
fast_ln_grad_op = Op(
    "fast_ln_grad",
    inputs=("x", "scale", "mean", "invvar", "y_grad"),
    infer=_infer_fast_grad,
    rule=rules.fast_ln_grad,
    **_BACKWARD,
    **launchers(__name__, "fast_backward"),
)
fast_ln_op = Op(
    "fast_ln",
    outputs=("y", "mean", "invvar"),
    constant_outputs=("mean", "invvar"),
    infer=_infer_fast,
    saves=("x", "scale", "mean", "invvar"),
    backward=_fast_backward,
    grad=fast_ln_grad_op,
    **_FORWARD,
)


def layer_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
    return_stats: bool = False,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `begin_norm_axis` on.

    `scale` and `bias` are flat, with an entry for each normalised element; for 16-bit x they may be float32.
    With `return_stats` the result is ``(out, mean, variance)``. The statistics have the shape of the leading axes,
    are float32 (float64 for float64), and carry no gradient.
    """
    outputs = layer_norm_op(x, scale, bias, epsilon=epsilon, begin_norm_axis=begin_norm_axis)
    return outputs if return_stats else outputs[0]


def layer_norm_grad(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    out_grad: Any,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `layer_norm` for x, scale and bias. That of an absent parameter is None."""
    return layer_norm_grad_op(
        x, scale, bias, mean, variance, out_grad, epsilon=epsilon, begin_norm_axis=begin_norm_axis
    )


def fast_ln(x: Any, scale: Any, bias: Any, epsilon: float = 1e-5) -> tuple[Tensor, Tensor, Tensor]:
    """Layer norm over the last axis: ``(y, mean, invvar)``, where invvar = 1 / sqrt(variance + epsilon).

    y has the dtype of `scale`.
    """
    return fast_ln_op(x, scale, bias, epsilon=epsilon)


def fast_ln_grad(
    x: Any, scale: Any, mean: Any, invvar: Any, y_grad: Any, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `fast_ln` for x, scale and bias."""
    return fast_ln_grad_op(x, scale, mean, invvar, y_grad, epsilon=epsilon)
