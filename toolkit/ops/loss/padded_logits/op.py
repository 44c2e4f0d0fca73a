"""The op gives the terms of `cross_entropy`, and keeps the logits in rows that are padded to a multiple of 8.

A product reads only rows of whole 16-byte vectors. With GPT-2's 50,257 words, both of those that read the logits'
gradient would otherwise copy it first. What the padding holds is up to the device.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType
from toolkit.core.tensor import Tensor
from toolkit.ops.loss.cross_entropy.op import reduced_loss, row_type
from toolkit.ops.norm.layer_norm.op import check_types
from toolkit.sharding import einsum_rule

MULTIPLE = 8
IGNORE_INDEX = -100


def _infer(x: TensorType, weight: TensorType, labels: TensorType) -> tuple[TensorType, ...]:
    check_given(x=x, weight=weight)
    check_dtype("x", x)
    check_dtype("weight", weight, x.dtype)
    check_shape("x", x, *x.shape[:-1], "width")
    check_shape("weight", weight, "vocabulary", x.shape[-1])
    logits = TensorType((*x.shape[:-1], -(-weight.shape[0] // MULTIPLE) * MULTIPLE), x.dtype)
    return *[row_type(logits, labels, IGNORE_INDEX)] * 4, logits


def _infer_grad(*inputs: TensorType, wants: tuple[bool, bool] = (True, True)) -> tuple[Any, ...]:
    *_, row, logits = _infer(*inputs[:3])
    check_types(logits, logits=inputs[3])
    check_types(row, **dict(zip(grad_op.inputs[4:], inputs[4:], strict=True)))
    return tuple(kind if is_wanted else None for kind, is_wanted in zip(inputs, wants, strict=False))


def _backward(call: Call, total_grad: Tensor | None, picked_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    given: Any = picked_grad if total_grad is None else total_grad
    grads = [given * 0 if grad is None else grad for grad in (total_grad, picked_grad)]
    return *grad_op(*map(call.saved, _SAVED), *grads, wants=(call.wants("x"), call.wants("weight"))), None


_SAVED = ("x", "weight", "labels", "logits", "largest")

grad_op: Op = Op(
    "padded_cross_entropy_grad",
    inputs=(*_SAVED, "total_grad", "picked_grad"),
    outputs=("x_grad", "weight_grad"),
    infer=_infer_grad,
    rule=einsum_rule("...1,11,...,...1,...,...,...->...1,11"),
    integer_inputs=("labels",),
    flops=lambda x, weight, labels, *others, wants=(True, True): (
        (2 * sum(wants) * x.size + 3 * labels.size) * weight.shape[0]
    ),
    cuda=f"{__package__}.cuda_launch:backward",
    cpu=f"{__package__}.cpu:backward",
)
padded_cross_entropy_op = Op(
    "padded_cross_entropy",
    inputs=("x", "weight", "labels"),
    outputs=("total", "picked", "counted", "largest", "logits"),
    constant_outputs=("counted", "largest", "logits"),
    infer=_infer,
    rule=einsum_rule("...1,11,...->...,...,...,...,...1"),
    saves=_SAVED,
    backward=_backward,
    grad=grad_op,
    integer_inputs=("labels",),
    flops=lambda x, weight, labels: (2 * x.size + 4 * labels.size) * weight.shape[0],
    cuda=f"{__package__}.cuda_launch:forward",
    cpu=f"{__package__}.cpu:forward",
)


def needs_padding(weight: Tensor) -> bool:
    """Whether the CUDA kernels would copy the gradient of the logits that this [vocabulary, width] gives."""
    return weight._device.family == "cuda" and len(weight) * weight.dtype.itemsize % 16 != 0


def padded_cross_entropy(x: Any, weight: Any, labels: Any) -> Tensor:
    """``cross_entropy(x @ weight.T, labels)``, with the whole vocabulary on each device."""
    total, picked, counted, _, _ = padded_cross_entropy_op(*as_tensors(x, weight, labels))
    return reduced_loss(total, picked, counted, "mean", labels)
