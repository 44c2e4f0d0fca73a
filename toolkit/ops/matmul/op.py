from __future__ import annotations

import math
from typing import Any

import numpy as np

from toolkit.core.apply import apply, plan_call
from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType
from toolkit.core.tape import is_recorded, record
from toolkit.core.tensor import Tensor
from toolkit.core.widen import in_float32
from toolkit.dtypes import compute_dtype
from toolkit.ops.matmul import launch, rules
from toolkit.ops.matmul.groups import operand_axes, split_axes
from toolkit.ops.reduce.op import leaves_16_bit_terms, sum_gradient
from toolkit.ops.views.op import broadcast_to, sum_to_shape


def infer_product(a: TensorType, b: TensorType, bias: TensorType | None, **attrs: Any) -> TensorType:
    check_given(a=a, b=b)
    check_dtype("a", a)
    check_dtype("b", b, a.dtype)
    check_dtype("bias", bias, a.dtype)
    batch_axes = check_integer("batch_axes", attrs.get("batch_axes", 0), 0, min(a.ndim, b.ndim))
    check_integer("inner_axes", attrs.get("inner_axes", 1), 0, min(a.ndim, b.ndim) - batch_axes)
    _, b_shape, bias_shape, out_shape = operand_axes(split_axes(a.shape, b.shape, **attrs), **attrs)
    if b.shape != b_shape:
        raise ValueError(f"b: got shape {b.shape}, wanted {b_shape} to go with a of shape {a.shape}")
    check_shape("bias", bias, *bias_shape)
    return TensorType(out_shape, a.dtype)


def _infer_with_sums(
    a: TensorType, b: TensorType, *, summed: int, unrounded: bool = False, **attrs: Any
) -> tuple[TensorType, ...]:
    out = infer_product(a, b, None, **attrs)
    check_integer("summed", summed, 0, 1)
    if attrs.get("transpose_b") if summed else not attrs.get("transpose_a"):
        raise ValueError(f"summed: got {summed}, wanted an operand that has its inner axes first")
    groups = split_axes(a.shape, b.shape, **attrs)
    shape = groups.batch + (groups.columns if summed else groups.rows)
    return out, TensorType(shape, compute_dtype(a.dtype) if unrounded else a.dtype)


def _backward(call: Call, grad: Tensor) -> tuple[Any, ...]:
    """a_grad = grad @ b.T and b_grad = a.T @ grad, each written in its operand's own layout."""
    a_grad = None
    if call.wants("a"):
        b, flip_a, flip_b = call.b, call.attrs.get("transpose_a", False), call.attrs.get("transpose_b", False)
        batch, inner = call.attrs.get("batch_axes", 0), call.attrs.get("inner_axes", 1)
        left, right, flip_left, flip_right = (b, grad, flip_b, True) if flip_a else (grad, b, False, not flip_b)
        a_grad = contract(left, right, None, batch, b.ndim - batch - inner, flip_left, flip_right)
    return a_grad, *right_gradients(call, grad, **call.attrs)


def right_gradients(
    call: Call,
    grad: Tensor,
    batch_axes: int = 0,
    inner_axes: int = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """Those of b and the bias. The product that gives the first sums `grad` on its way, unless it must move `grad`."""
    row_axes = tuple(range(batch_axes, call.type("a").ndim - inner_axes))
    b_grad = None
    if call.wants("b"):
        operands = (grad, call.a) if transpose_b else (call.a, grad)
        attrs: dict[str, Any] = {"batch_axes": batch_axes, "inner_axes": len(row_axes)}
        attrs |= {"transpose_a": transpose_b or not transpose_a, "transpose_b": transpose_b and transpose_a}
        summed = int(not transpose_b)
        if call.wants("bias") and plan_call(matmul_op, (*operands, None), attrs).placed.inputs[summed] == grad.spec:
            wide = {"unrounded": True} if leaves_16_bit_terms(grad, row_axes) else {}
            return matmul_with_sums_op(*operands, **attrs, summed=summed, **wide)
        b_grad = matmul_op(*operands, None, **attrs)
    return b_grad, sum_gradient(grad, row_axes) if call.wants("bias") else None


def _flops(a: TensorType, b: TensorType, bias: TensorType | None, **attrs: Any) -> int:
    return 2 * a.size * math.prod(split_axes(a.shape, b.shape, **attrs).columns)


matmul_op = Op(
    "matmul",
    inputs=("a", "b", "bias"),
    infer=infer_product,
    cuda=launch.launch,
    cpu=in_float32(launch.launch),
    rule=rules.matmul,
    saves=("a", "b"),
    backward=_backward,
    flops=_flops,
)
matmul_with_sums_op = Op(
    "matmul_with_sums",
    inputs=("a", "b"),
    outputs=("out", "sums"),
    infer=_infer_with_sums,
    cuda=launch.launch_with_sums,
    cpu=in_float32(launch.launch_with_sums),
    rule=rules.matmul_with_sums,
    flops=lambda a, b, summed, unrounded=False, **attrs: _flops(a, b, None, **attrs) + (a, b)[summed].size,
)
"""Also the sums over the inner axes of the operand `summed`, 0 or 1; if `unrounded`, in float32 for 16-bit data."""


def contract(
    a: Any,
    b: Any,
    bias: Any = None,
    batch_axes: int = 0,
    inner_axes: int = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """A product over groups of axes (see `Groups`). With no reshape on the way, every split of every axis survives."""
    attrs = {"batch_axes": batch_axes, "inner_axes": inner_axes, "transpose_a": transpose_a, "transpose_b": transpose_b}
    return apply(matmul_op, (a, b, bias), attrs)[0]


def matmul(a: Any, b: Any, bias: Any = None, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """``a @ b + bias`` by NumPy's rules. A transpose swaps an operand's last two axes at no cost.

    The bias is [columns], or ``[*batch, columns]`` to give each matrix of a batch its own.
    """
    check_given(a=a, b=b)
    a, b, bias = as_tensors(a, b, bias)
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim == 0:
            raise ValueError(f"matmul: {name}: got a scalar, wanted at least one axis")
    transpose_a, transpose_b = bool(transpose_a) and a.ndim > 1, bool(transpose_b) and b.ndim > 1
    has_batched_bias = bias is not None and bias.ndim > 1
    if b.ndim <= 2 and not (transpose_a and a.ndim > 2) and not has_batched_bias:
        return contract(a, b, bias, 0, 1, transpose_a, transpose_b)
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: b: got shape {b.shape}, wanted batch axes that broadcast with {a.shape}") from None
    a, b = (broadcast_to(operand, batch + operand.shape[-2:]) for operand in (a, b))
    if bias is None or bias.shape[:-1] == batch:
        return contract(a, b, bias, len(batch), 1, transpose_a, transpose_b)
    for_each_matrix = broadcast_to(bias.detach(), batch + bias.shape[-1:])
    product = contract(a, b, for_each_matrix, len(batch), 1, transpose_a, transpose_b)
    return _with_shared_bias(product, bias, product.ndim - len(batch) - 1)


def _with_shared_bias(product: Tensor, bias: Tensor, row_axes: int) -> Tensor:
    """Gives a bias that matrices share its gradient in one sum, where a sum for each matrix would round each."""
    if not is_recorded([bias]):
        return product
    shape, out = bias.shape, product.detach()
    as_added = (*shape[:-1], *[1] * row_axes, shape[-1])
    record("matmul", [product, bias], [out], lambda grad: [grad, sum_to_shape(grad, as_added).reshape(shape)])
    return out
