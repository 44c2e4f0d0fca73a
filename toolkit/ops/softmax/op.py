from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_axis, check_dtype, check_given, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.ops.softmax import rules


def _infer(x: TensorType) -> TensorType:
    check_dtype("x", x)
    check_axis("axis", -1, x.ndim)
    return x


def _infer_grad(out: TensorType, out_grad: TensorType) -> TensorType:
    check_dtype("out", out)
    check_shape("out_grad", out_grad, *out.shape)
    check_dtype("out_grad", out_grad, out.dtype)
    return _infer(out)


softmax_grad_op = Op(
    "softmax_grad",
    inputs=("out", "out_grad"),
    outputs=("x_grad",),
    infer=_infer_grad,
    rule=rules.softmax_grad,
    flops=lambda out, out_grad: 4 * out.size,
    **launchers(__name__, "backward"),
)
softmax_op = Op(
    "softmax",
    inputs=("x",),
    infer=_infer,
    rule=rules.softmax,
    saves=("out",),
    backward=lambda call, grad: softmax_grad_op(call.out, grad),
    grad=softmax_grad_op,
    flops=lambda x: 5 * x.size,
    **launchers(__name__, "forward"),
)


def _along(axis: int, op: Op, **values: Any) -> Tensor:
    """The kernels work along the last axis, so any other is swapped there and back."""
    check_given(**values)
    tensors = as_tensors(*values.values())
    if check_axis("axis", axis, tensors[0].ndim) == tensors[0].ndim - 1:
        return op(*tensors)
    for name, tensor in zip(values, tensors, strict=True):
        check_shape(name, tensor, *tensors[0].shape)
    return op(*(tensor.transpose(axis, -1) for tensor in tensors)).transpose(axis, -1)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis. A row in which every entry is -inf gives zeros."""
    return _along(axis, softmax_op, x=x)


def softmax_grad(out: Any, out_grad: Any, axis: int = -1) -> Tensor:
    """The gradient for the x that `softmax` turned into `out`: out * (out_grad - sum(out * out_grad))."""
    return _along(axis, softmax_grad_op, out=out, out_grad=out_grad)
