"""Activations and the other functions of one number. Integers count as float32."""

from __future__ import annotations

import math
from typing import Any

from toolkit.core.arguments import check_number
from toolkit.core.tensor import Tensor
from toolkit.formula.symbols import exp_flushed
from toolkit.ops.builders.op import elementwise

# GPT-2's GELU is x * sigmoid(LINEAR * x + CUBIC * x^3), which is the usual tanh form without its cancellation.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
ROOT_HALF, NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
FLAT_BEYOND = 40.0
"""GELU is x or 0 from here on, even in float64. Clamping keeps an overflow times zero from making a NaN."""


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + exp_flushed(-x))


def _sigmoid_slope(x: Any) -> Any:
    """sigmoid * (1 - sigmoid) would cancel: in float32 it is 0 from x = 17 on."""
    decay = exp_flushed(-abs(x))
    return decay / (1 + decay) ** 2


def _gelu_gate(x: Any, approximate: str) -> Any:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate: got {approximate!r}, wanted 'none' or 'tanh'")
    return _sigmoid(x * (LINEAR + CUBIC * x * x)) if approximate == "tanh" else 0.5 * math.erfc(x * -ROOT_HALF)


def _gelu_backward(grad: Any, x: Any, approximate: str) -> Any:
    gate, near = _gelu_gate(x, approximate), min(max(x, -FLAT_BEYOND), FLAT_BEYOND)
    if approximate == "tanh":
        return grad * gate * (1 + (1 - gate) * near * (LINEAR + 3 * CUBIC * near * near))
    return grad * (gate + near * NORMAL_PEAK * exp_flushed(-((x * -ROOT_HALF) ** 2)))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = beta * x
    return x if scaled > threshold else (max(scaled, 0) + math.log1p(exp_flushed(-abs(scaled)))) / beta


gelu_op = elementwise(
    "gelu", lambda x, approximate="none": max(x, -FLAT_BEYOND) * _gelu_gate(x, approximate), _gelu_backward
)
relu_op = elementwise("relu", lambda x: 0.0 if x <= 0 else x, lambda grad, x: 0 if x <= 0 else grad)
sigmoid_op = elementwise("sigmoid", _sigmoid, lambda grad, x: grad * _sigmoid_slope(x))
silu_op = elementwise(
    "silu", lambda x: x * _sigmoid(x), lambda grad, x: grad * _sigmoid(x) * (1 + x * (1 - _sigmoid(x)))
)
swiglu_op = elementwise(
    "swiglu",
    lambda gate, up: gate * _sigmoid(gate) * up,
    lambda grad, gate, up: (
        grad * up * _sigmoid(gate) * (1 + gate * (1 - _sigmoid(gate))),
        grad * (gate * _sigmoid(gate)),
    ),
)
softplus_op = elementwise(
    "softplus", _softplus, lambda grad, x, beta, threshold: grad if beta * x > threshold else grad * _sigmoid(beta * x)
)
tanh_op = elementwise("tanh", math.tanh, lambda grad, x: grad * (4 * _sigmoid_slope(2 * x)))
exp_op = elementwise("exp", math.exp, lambda grad, x: grad * math.exp(x))
log_op = elementwise("log", lambda x: math.log(x), lambda grad, x: grad / x)
sqrt_op = elementwise("sqrt", math.sqrt, lambda grad, x: grad * 0.5 / math.sqrt(x))
rsqrt_op = elementwise("rsqrt", lambda x: 1 / math.sqrt(x), lambda grad, x: grad * -0.5 / math.sqrt(x) / x)
sin_op = elementwise("sin", math.sin, lambda grad, x: grad * math.cos(x))
cos_op = elementwise("cos", math.cos, lambda grad, x: -grad * math.sin(x))


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x times the normal distribution function at x. ``approximate="tanh"`` is the form that GPT-2 uses."""
    return gelu_op(x, approximate=approximate)


def relu(x: Any) -> Tensor:
    """max(x, 0). Its gradient at 0 is 0."""
    return relu_op(x)


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))."""
    return sigmoid_op(x)


def silu(x: Any) -> Tensor:
    """x * sigmoid(x)."""
    return silu_op(x)


def swiglu(gate: Any, up: Any) -> Tensor:
    """silu(gate) * up, in one pass."""
    return swiglu_op(gate, up)


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x itself where beta * x is over the threshold."""
    return softplus_op(x, beta=check_number("beta", beta), threshold=check_number("threshold", threshold))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent of each element."""
    return tanh_op(x)


def exp(x: Any) -> Tensor:
    """e to the power of each element."""
    return exp_op(x)


def log(x: Any) -> Tensor:
    """The natural logarithm of each element."""
    return log_op(x)


def sqrt(x: Any) -> Tensor:
    """The square root of each element."""
    return sqrt_op(x)


def rsqrt(x: Any) -> Tensor:
    """1 / sqrt(x)."""
    return rsqrt_op(x)


def sin(x: Any) -> Tensor:
    """The sine of each element, in radians."""
    return sin_op(x)


def cos(x: Any) -> Tensor:
    """The cosine of each element, in radians."""
    return cos_op(x)
