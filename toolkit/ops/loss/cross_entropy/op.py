"""A row's loss is log(total) - picked, where total = sum(exp(logits - largest)) and picked = logits[label] - largest.

One kernel reads the logits for those terms, and one writes their gradient. The rest is arithmetic on a number a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.context import Context
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.reshard import move
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.devices.errors import error_code
from toolkit.dtypes import INDICES, compute_dtype
from toolkit.ops.builders.op import elementwise
from toolkit.ops.loss.cross_entropy import rules
from toolkit.ops.norm.layer_norm.op import check_types

BAD_LABEL = error_code("cross_entropy: labels: got {}, wanted a class from 0 to {}, or ignore_index ({})", IndexError)
in_microbatch: ContextVar[Callable[[Tensor, str, Tensor, int], Tensor] | None] = ContextVar(
    "in_microbatch", default=None
)
"""Set by a pipeline: from a loss, its reduction, its labels and the ignored one, to its part in the whole batch's."""
REDUCTIONS = ("mean", "sum", "none")


def class_settings(ctx: Context, logits: Any, ignore_index: int = -100) -> tuple[int, ...]:
    """For the kernels: a shard's classes, its first class, all the classes, and the label to ignore."""
    return logits.shape[-1], ctx.offset("logits")[-1], ctx.global_shape("logits")[-1], int(ignore_index)


def row_type(logits: TensorType, labels: TensorType, ignore_index: int) -> TensorType:
    check_given(logits=logits, labels=labels)
    check_dtype("logits", logits)
    if not logits.shape or not logits.shape[-1]:
        raise ValueError(f"logits: got shape {logits.shape}, wanted [..., classes] with at least one class")
    check_dtype("labels", labels, INDICES)
    check_shape("labels", labels, *logits.shape[:-1])
    check_integer("ignore_index", ignore_index, -(2**62), 2**62)
    return TensorType(labels.shape, compute_dtype(logits.dtype))


def _infer(
    logits: TensorType, labels: TensorType, shift: TensorType | None, *, ignore_index: int = -100
) -> tuple[TensorType | None, ...]:
    row = row_type(logits, labels, ignore_index)
    if shift is not None:
        check_types(row, shift=shift)
    return row, row, row, row if shift is None else None


def _infer_grad(logits: TensorType, labels: TensorType, *rows: TensorType, ignore_index: int = -100) -> TensorType:
    check_types(
        row_type(logits, labels, ignore_index), **dict(zip(cross_entropy_grad_op.inputs[2:], rows, strict=True))
    )
    return logits


def _backward(call: Call, total_grad: Tensor | None, picked_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    largest = call.largest if call.shift is None else call.shift
    given: Any = picked_grad if total_grad is None else total_grad
    grads = [given * 0 if grad is None else grad for grad in (total_grad, picked_grad)]
    return cross_entropy_grad_op(call.logits, call.labels, largest, *grads, **call.attrs), None, None


cross_entropy_grad_op: Op = Op(
    "cross_entropy_grad",
    inputs=("logits", "labels", "largest", "total_grad", "picked_grad"),
    outputs=("logits_grad",),
    infer=_infer_grad,
    rule=rules.cross_entropy_grad,
    integer_inputs=("labels",),
    flops=lambda logits, *others, **attrs: 3 * logits.size,
    **launchers(__name__, "backward"),
)
cross_entropy_op = Op(
    "cross_entropy",
    inputs=("logits", "labels", "shift"),
    outputs=("total", "picked", "counted", "largest"),
    constant_outputs=("counted", "largest"),
    infer=_infer,
    rule=rules.cross_entropy,
    saves=("logits", "labels", "shift", "largest"),
    backward=_backward,
    grad=cross_entropy_grad_op,
    integer_inputs=("labels",),
    flops=lambda logits, *others, **attrs: 4 * logits.size,
    **launchers(__name__, "forward"),
)
"""The terms of each row's loss. `shift` is the largest logit, if it is known; else the op finds it, as `largest`.

The loss does not depend on the shift, so the gradient treats it as a constant.
An ignored row has total 1, picked 0 and counted 0; any other has counted 1.
"""


_row_losses = elementwise(
    "cross_entropy_rows",
    lambda total, picked: math.log(total) - picked,
    lambda grad, total, picked: (grad / total, -grad),
)
_shares_of_mean = elementwise(
    "cross_entropy_mean",
    lambda total, picked, rows: (math.log(total) - picked) / max(rows, 1),
    lambda grad, total, picked, rows: (grad / max(rows, 1) / total, -grad / max(rows, 1), None),
)


def cross_entropy(logits: Any, labels: Any, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """-log(softmax(logits)[label]) for logits [..., classes] and integer labels [...].

    A row whose label is `ignore_index` has no loss or gradient. `reduction` is "mean" (over the other rows; 0 if there
    are none), "sum" or "none". The loss of 16-bit logits is float32.
    """
    check_given(logits=logits, labels=labels)
    check_reduction(reduction)
    logits, labels = as_tensors(logits, labels)
    shift = None
    if logits.size and logits.ndim and logits.spec.splits[-1]:
        with no_grad():
            shift = _largest(logits)
    total, picked, counted, _ = cross_entropy_op(logits, labels, shift, ignore_index=ignore_index)
    return reduced_loss(total, picked, counted, reduction, labels, ignore_index)


def check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction: got {reduction!r}, wanted one of {REDUCTIONS}")


def reduced_loss(
    total: Tensor, picked: Tensor, counted: Tensor, reduction: str, labels: Any, ignore_index: int = -100
) -> Tensor:
    if reduction == "none":
        return _row_losses(total, picked)
    if reduction == "sum":
        loss = _row_losses(total, picked).sum()
    else:
        loss = _shares_of_mean(total, picked, counted.sum()).sum()
        loss = move(loss, loss.spec.reduced(), "cross_entropy_mean", "every device gets the mean loss")
    return weigh(loss, reduction, as_tensors(loss, labels)[1], ignore_index) if (weigh := in_microbatch.get()) else loss


def _largest(logits: Tensor) -> Tensor:
    return logits.max(-1).astype(compute_dtype(logits.dtype))
