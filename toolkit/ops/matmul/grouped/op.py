"""The ops work on x [batch, parts, rows, k] and counts [batch, groups]: see `segments.py`.

Each token shard of a dropless layer is one of the batch, and under expert parallelism each device has one part.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES
from toolkit.ops.matmul.grouped import rules
from toolkit.ops.memory.op import full
from toolkit.sharding.spec import replicated


def _check_rows(x: TensorType, counts: TensorType) -> None:
    check_given(x=x, counts=counts)
    check_dtype("x", x)
    check_shape("x", x, "batch", "parts", "rows", "k")
    check_dtype("counts", counts, INDICES)
    check_shape("counts", counts, x.shape[0], "groups")
    if not counts.shape[1] or not x.shape[1]:
        raise ValueError("counts: got none, wanted at least one group")


def _infer(x: TensorType, weights: TensorType, counts: TensorType, bias: TensorType | None, **attrs: Any) -> TensorType:
    _check_rows(x, counts)
    check_given(weights=weights)
    check_dtype("weights", weights, x.dtype)
    is_transposed = attrs.get("transpose", False)
    check_shape("weights", weights, counts.shape[1], *(("n", x.shape[3]) if is_transposed else (x.shape[3], "n")))
    columns = weights.shape[1 if is_transposed else 2]
    check_dtype("bias", bias, x.dtype)
    check_shape("bias", bias, counts.shape[1], columns)
    return TensorType((*x.shape[:3], columns), x.dtype)


def _infer_weights_grad(x: TensorType, out_grad: TensorType, counts: TensorType, **attrs: Any) -> TensorType:
    _check_rows(x, counts)
    check_given(out_grad=out_grad)
    check_dtype("out_grad", out_grad, x.dtype)
    check_shape("out_grad", out_grad, *x.shape[:3], "n")
    return TensorType((counts.shape[1], x.shape[3], out_grad.shape[3]), x.dtype)


def _rows(x: TensorType, routed: int | None = None, **attrs: Any) -> int:
    """`routed` is how many rows are in use, where the buffer is known to be larger."""
    return x.shape[0] * x.shape[1] * x.shape[2] if routed is None else routed


def _backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, counts, is_transposed = call.x, call.counts, call.attrs.get("transpose", False)
    attrs = {"routed": call.attrs.get("routed"), "like": call.spec("weights").placements}
    x_grad = weights_grad = bias_grad = None
    if call.wants("x"):
        x_grad = grouped_matmul_op(
            grad, call.weights, counts, None, transpose=not is_transposed, routed=attrs["routed"]
        )
    if call.wants("weights"):
        weights_grad = weights_grad_op(*((grad, x) if is_transposed else (x, grad)), counts, **attrs)
    if call.wants("bias"):
        ones = full(replicated((*x.shape[:3], 1), x.spec.mesh), 1, x.dtype, x._device)
        bias_grad = weights_grad_op(ones, grad, counts, **attrs).reshape(call.type("bias").shape)
    return x_grad, weights_grad, None, bias_grad


weights_grad_op = Op(
    "grouped_matmul_weights_grad",
    inputs=("x", "out_grad", "counts"),
    outputs=("weights_grad",),
    infer=_infer_weights_grad,
    rule=rules.weights_grad,
    flops=lambda x, out_grad, counts, **attrs: 2 * _rows(x, **attrs) * x.shape[3] * out_grad.shape[3],
    integer_inputs=("counts",),
    **launchers(__name__, "weights_backward", cuda="variants"),
)
grouped_matmul_op: Op = Op(
    "grouped_matmul",
    inputs=("x", "weights", "counts", "bias"),
    infer=_infer,
    rule=rules.grouped_matmul,
    saves=("x", "weights", "counts"),
    backward=_backward,
    flops=lambda x, weights, *others, **attrs: 2 * _rows(x, **attrs) * weights.shape[1] * weights.shape[2],
    integer_inputs=("counts",),
    **launchers(__name__, "forward", cuda="variants"),
)


def grouped_matmul(x: Any, weights: Any, counts: Any, bias: Any = None) -> Tensor:
    """x [rows, k] @ weights [groups, k, n] + bias [groups, n], where `counts[g]` consecutive rows use `weights[g]`.

    The integer `counts` stay on the device, and may be 0. Rows after the last group give zeros.
    """
    check_given(x=x, weights=weights, counts=counts)
    x, weights, counts, bias = as_tensors(x, weights, counts, bias)
    check_shape("x", x, "rows", "k")
    check_shape("weights", weights, "groups", x.shape[1], "n")
    check_shape("counts", counts, len(weights))
    out = grouped_matmul_op(x.reshape(1, 1, *x.shape), weights, counts.reshape(1, len(counts)), bias)
    return out.reshape(out.shape[2:])
