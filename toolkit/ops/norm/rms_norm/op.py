from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_given
from toolkit.core.call import Call
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.ops.norm.layer_norm.op import Optional, check_types, statistics_type
from toolkit.sharding import einsum_rule


def _infer(
    x: TensorType, scale: Optional, residual: Optional, *, epsilon: float = 1e-6, in_stream: bool = False
) -> tuple[Optional, ...]:
    """With `in_stream`, as in `add_layer_norm`, there is a `summed` even with no residual, and it is rounded first."""
    statistics_type(x, epsilon, scale=scale)
    check_types(x, residual=residual or x)
    return x, x if in_stream else residual


def _infer_grad(
    x: TensorType, scale: Optional, out_grad: TensorType, summed_grad: Optional, **attrs: Any
) -> tuple[Optional, ...]:
    _infer(x, scale, None, **attrs)
    check_types(x, out_grad=out_grad, summed_grad=summed_grad or x)
    return x, scale


def _backward(call: Call, out_grad: Tensor | None, summed_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if out_grad is None:
        return summed_grad, None, summed_grad
    normalised = call.x if call.type("residual") is None else call.summed
    attrs = {name: value for name, value in call.attrs.items() if name != "in_stream"}
    x_grad, scale_grad = rms_norm_grad_op(normalised, call.scale, out_grad, summed_grad, **attrs)
    return x_grad, scale_grad, x_grad


class _RmsNorm(Op):
    def saved_for(self, inputs: Any) -> tuple[str, ...]:
        return ("x" if inputs[2] is None else "summed", "scale")


rms_norm_grad_op = Op(
    "rms_norm_grad",
    inputs=("x", "scale", "out_grad", "summed_grad"),
    outputs=("x_grad", "scale_grad"),
    infer=_infer_grad,
    rule=einsum_rule("...1,1,...1,...1->...1,1"),
    flops=lambda x, *others, **attrs: 11 * x.size,
    **launchers(__name__, "backward"),
)
rms_norm_op = _RmsNorm(
    "rms_norm",
    inputs=("x", "scale", "residual"),
    outputs=("out", "summed"),
    infer=_infer,
    rule=einsum_rule("...1,1,...1->...1,...1"),
    saves=("x", "summed", "scale"),
    backward=_backward,
    grad=rms_norm_grad_op,
    flops=lambda x, scale, residual, **attrs: (4 + (residual is not None)) * x.size,
    **launchers(__name__, "forward"),
)


def rms_norm(x: Any, scale: Any = None, epsilon: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x^2) + epsilon) * scale, along the last axis. For 16-bit x, `scale` may be float32."""
    return rms_norm_op(x, scale, None, epsilon=epsilon)[0]


def add_rms_norm(x: Any, residual: Any, scale: Any = None, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """``(rms_norm(x + residual), x + residual)`` in one pass. Both results are differentiable."""
    check_given(residual=residual)
    return rms_norm_op(x, scale, residual, epsilon=epsilon)
