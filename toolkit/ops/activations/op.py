from __future__ import annotations

import sys
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_number, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, float32
from toolkit.ops.activations import rules


def _infer(x: TensorType, *, approximate: str = "none", exponent: float = 1.0) -> TensorType:
    check_dtype("x", x)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate: got {approximate!r}, wanted 'none' or 'tanh'")
    return x


def _infer_grad(x: TensorType, out_grad: TensorType, **attrs: Any) -> TensorType:
    check_given(x=x, out_grad=out_grad)
    check_shape("out_grad", out_grad, *x.shape)
    check_dtype("out_grad", out_grad, x.dtype)
    return _infer(x, **attrs)


def _activation(name: str) -> Op:
    """An op and its gradient op. Their launchers find the formulas by the op's name."""
    grad_op = Op(
        f"{name}_grad",
        inputs=("x", "out_grad"),
        outputs=("x_grad",),
        infer=_infer_grad,
        rule=rules.activation_grad,
        **launchers(__name__, "activate"),
    )
    return Op(
        name,
        inputs=("x",),
        infer=_infer,
        rule=rules.activation,
        saves=("x",),
        backward=lambda call, grad: grad_op(call.x, grad, **call.attrs),
        grad=grad_op,
        **launchers(__name__, "activate"),
    )


gelu_op, relu_op, exp_op, log_op, tanh_op, sqrt_op, power_op = map(
    _activation, ("gelu", "relu", "exp", "log", "tanh", "sqrt", "power")
)


def _floating(x: Any) -> Tensor:
    """Integers count as float32."""
    check_given(x=x)
    (x,) = as_tensors(x)
    return x if x.dtype in FLOATS else x.astype(float32)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x times the normal distribution function at x. ``approximate="tanh"`` is the form that GPT-2 uses."""
    return gelu_op(_floating(x), approximate=approximate)


def relu(x: Any) -> Tensor:
    """max(x, 0). Its gradient at 0 is 0."""
    return relu_op(_floating(x))


def exp(x: Any) -> Tensor:
    """e to the power of each element."""
    return exp_op(_floating(x))


def log(x: Any) -> Tensor:
    """The natural logarithm of each element."""
    return log_op(_floating(x))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent of each element."""
    return tanh_op(_floating(x))


def sqrt(x: Any) -> Tensor:
    """The square root of each element."""
    return sqrt_op(_floating(x))


def power(x: Tensor, exponent: float) -> Tensor:
    check_number("exponent", exponent, -sys.float_info.max, sys.float_info.max)
    return power_op(x, exponent=float(exponent))
