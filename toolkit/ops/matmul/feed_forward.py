"""``down(activation(up(x)))``, with the activation and its derivative in the epilogues of the products beside them.

`matmul_activation` gives the product `up`, and as a constant, `activated`: GELU in its tanh form, or with a gate,
SwiGLU. `activated_matmul` multiplies that, and sends its gradient straight to `up` and `gate`. Weights are [out, in].
"""

from __future__ import annotations

import functools
from typing import Any

from toolkit.core.call import Call
from toolkit.core.context import Context
from toolkit.core.op import Op, TensorType
from toolkit.core.tensor import Tensor
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import Array
from toolkit.formula.graph import Program
from toolkit.ops.elementwise.functions import gelu_op, swiglu_op
from toolkit.ops.matmul import launch, rules
from toolkit.ops.matmul.epilogue import Epilogue, on_product
from toolkit.ops.matmul.op import contract, infer_product, right_gradients
from toolkit.ops.norm.layer_norm.op import Optional, check_types


@functools.cache
def _formula(is_gated: bool, is_backward: bool) -> tuple[Program, list[str]]:
    op, product, attrs = (swiglu_op, "up", {}) if is_gated else (gelu_op, "x", {"approximate": "tanh"})
    return on_product(op.grad, "out_grad", False, **attrs) if is_backward else on_product(op, product, True, **attrs)


def _forward(ctx: Context, a: Array, b: Array, bias: Array, gate: Array, up: Array, activated: Array) -> None:
    epilogue = Epilogue(_formula(gate is not None, False)[0], () if gate is None else (gate,), (activated,))
    launch.multiply(ctx, a, b, bias, up, epilogue, transpose_b=True)


def _backward(ctx: Context, out_grad: Array, b: Array, up: Array, gate: Array, *grads: Array) -> None:
    formula, names = _formula(gate is not None, True)
    first, *others = (grad for grad in grads if grad is not None)
    epilogue = Epilogue(formula, tuple(gate if name == "gate" else up for name in names), tuple(others))
    launch.multiply(ctx, out_grad, b, None, first, epilogue)


def _multiply(ctx: Context, a: Array, b: Array, bias: Array, up: Array, gate: Array, out: Array) -> None:
    launch.multiply(ctx, a, b, bias, out, None, transpose_b=True)


def _infer(a: TensorType, b: TensorType, bias: Optional, gate: Optional) -> tuple[TensorType, ...]:
    up = infer_product(a, b, bias, transpose_b=True)
    check_types(up, gate=gate or up)
    return up, up


def _infer_grad(out_grad: TensorType, b: TensorType, up: TensorType, gate: Optional) -> tuple[Optional, ...]:
    check_types(infer_product(out_grad, b, None), up=up, gate=gate or up)
    return gate, up


def _infer_activated(a: TensorType, b: TensorType, bias: Optional, up: TensorType, gate: Optional) -> TensorType:
    out = infer_product(a, b, bias, transpose_b=True)
    check_types(a, up=up, gate=gate or up)
    return out


def _up_backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    return contract(grad, call.b) if call.wants("a") else None, *right_gradients(call, grad, transpose_b=True), None


def _down_backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    gate_grad = up_grad = None
    if call.wants("up") or call.wants("gate"):
        gate_grad, up_grad = matmul_activation_grad_op(grad, call.b, call.up, call.gate)
    return None, *right_gradients(call, grad, transpose_b=True), up_grad, gate_grad


def _declare(name: str, launcher: Any, **fields: Any) -> Op:
    return Op(name, cuda=launcher, cpu=in_float32(launcher), rule=getattr(rules, name), **fields)


matmul_activation_op = _declare(
    "matmul_activation",
    _forward,
    inputs=("a", "b", "bias", "gate"),
    outputs=("up", "activated"),
    constant_outputs=("activated",),
    infer=_infer,
    saves=("a", "b"),
    backward=_up_backward,
    flops=lambda a, b, *others: 2 * a.size * b.shape[0] + _infer(a, b, *others)[0].size,
)
matmul_activation_grad_op = _declare(
    "matmul_activation_grad",
    _backward,
    inputs=("out_grad", "b", "up", "gate"),
    outputs=("gate_grad", "up_grad"),
    infer=_infer_grad,
    flops=lambda out_grad, b, up, gate: 2 * out_grad.size * b.shape[1] + up.size,
)
activated_matmul_op = _declare(
    "activated_matmul",
    _multiply,
    inputs=("a", "b", "bias", "up", "gate"),
    infer=_infer_activated,
    saves=("a", "b", "up", "gate"),
    backward=_down_backward,
    flops=lambda a, b, *others: 2 * a.size * b.shape[0],
)


def activate(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None = None) -> tuple[Any, ...]:
    """The first half: ``(activated, up, gate)``, for `project`."""
    up, activated = matmul_activation_op(x, weight, bias, None if gate is None else gate.detach())
    return activated, up, gate


def project(hidden: tuple[Any, ...], weight: Tensor, bias: Tensor | None) -> Tensor:
    """The second half: ``activated @ weight.T + bias``."""
    return activated_matmul_op(hidden[0], weight, bias, *hidden[1:])
