from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_given
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, HALVES, INDICES, as_dtype, boolean, float32, float64, int32, int64
from toolkit.ops.arithmetic import rules
from toolkit.ops.arithmetic.operations import RELATIONS
from toolkit.ops.views.op import sum_to_shape

cast_op: Op = Op(
    "cast",
    inputs=("x",),
    infer=lambda x, *, dtype: (x.shape, as_dtype(dtype)),
    rule=rules.cast,
    backward=lambda call, grad: grad.astype(call.type("x").dtype),
    **launchers(__name__, "cast"),
)


def cast(x: Tensor, dtype: Any) -> Tensor:
    wanted = as_dtype(dtype)
    return x if x.dtype == wanted else cast_op(x, dtype=wanted)


def _infer_binary(left: TensorType, right: TensorType, allowed: tuple[np.dtype, ...]) -> TensorType:
    check_dtype("left", left, allowed)
    check_dtype("right", right, left.dtype)
    try:
        return TensorType(np.broadcast_shapes(left.shape, right.shape), left.dtype)
    except ValueError:
        raise ValueError(f"right: got shape {right.shape}, wanted one that broadcasts with {left.shape}") from None


def _binary_op(name: str, rule: Any, saves: tuple[str, ...] = (), *partials: Callable[[Call, Tensor], Tensor]) -> Op:
    def backward(call: Call, grad: Tensor) -> list[Tensor | None]:
        return [
            sum_to_shape(partial(call, grad), call.type(side).shape) if call.wants(side) else None
            for side, partial in zip(("left", "right"), partials, strict=True)
        ]

    return Op(
        name,
        inputs=("left", "right"),
        infer=functools.partial(_infer_binary, allowed=FLOATS if name == "divide" else (*FLOATS, *INDICES)),
        rule=rule,
        saves=saves,
        backward=backward if partials else None,
        constant_outputs=() if partials else ("out",),
        **launchers(__name__, "binary"),
    )


add_op = _binary_op("add", rules.additive, (), lambda call, grad: grad, lambda call, grad: grad)
subtract_op = _binary_op("subtract", rules.additive, (), lambda call, grad: grad, lambda call, grad: -grad)
multiply_op = _binary_op(
    "multiply",
    rules.nonlinear,
    ("left", "right"),
    lambda call, grad: grad * call.right,
    lambda call, grad: grad * call.left,
)
divide_op = _binary_op(
    "divide",
    rules.nonlinear,
    ("right", "out"),
    lambda call, grad: grad / call.right,
    lambda call, grad: -(grad * call.out / call.right),
)
relation_ops = {name: _binary_op(name, rules.nonlinear) for name in RELATIONS}
"""1 where the relation holds and 0 elsewhere, in the operands' dtype."""
equal_op = relation_ops["equal"]


def _with_scalar_backward(call: Call, grad: Tensor) -> Tensor:
    operation = call.attrs["operation"]
    if operation in ("multiply", "divide"):
        return with_scalar_op(grad, **call.attrs)
    return -grad if operation == "subtract" and call.attrs.get("scalar_first") else grad


_WITH_SCALAR: dict[str, Any] = {"inputs": ("x",), "rule": rules.with_scalar, **launchers(__name__, "with_scalar")}
with_scalar_op = Op("with_scalar", backward=_with_scalar_backward, **_WITH_SCALAR)
scalar_over_op = Op(
    "scalar_over", saves=("x", "out"), backward=lambda call, grad: -(grad * call.out / call.x), **_WITH_SCALAR
)


def _result_dtype(dtypes: list[np.dtype], needs_float: bool) -> np.dtype:
    """As in PyTorch, any float beats any integer."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if floats == set(HALVES) or (needs_float and not floats):
        return float32
    return max(floats or [int32, *dtypes], key=lambda dtype: dtype.itemsize)


def combine(op: Op, left: Any, right: Any) -> Tensor:
    if type(left) is Tensor and type(right) is Tensor and left.dtype == right.dtype and left.dtype in FLOATS:
        return op(left, right)
    check_given(left=left, right=right)
    divides = op is divide_op
    for scalar, other, scalar_first in ((right, left, False), (left, right, True)):
        if isinstance(scalar, numbers.Real):
            dtype = _result_dtype([other.dtype], divides or not isinstance(scalar, numbers.Integral))
            value = float(scalar) if dtype in FLOATS else int(scalar)  # type: ignore[call-overload]
            chosen = scalar_over_op if divides and scalar_first else with_scalar_op
            return chosen(cast(other, dtype), operation=op.name, scalar=value, scalar_first=scalar_first)
    operands = as_tensors(left, right)
    dtype = _result_dtype([each.dtype for each in operands], divides)
    return op(*(cast(each, dtype) for each in operands))


@no_grad()
def compare(relation: str, left: Any, right: Any) -> Tensor:
    """As in PyTorch, a number is first rounded to the dtype of a floating-point tensor."""
    check_given(left=left, right=right)
    for scalar, other, scalar_first in ((right, left, False), (left, right, True)):
        if isinstance(scalar, numbers.Real):
            if other.dtype in FLOATS:
                dtype = other.dtype
            else:
                dtype = int64 if isinstance(scalar, numbers.Integral) and -(2**63) <= int(scalar) < 2**63 else float64
            with np.errstate(over="ignore"):
                value = np.array(scalar, int64 if dtype == int64 else float64).astype(dtype).item()
            found = with_scalar_op(cast(other, dtype), operation=relation, scalar=value, scalar_first=scalar_first)
            return cast(found, boolean)
    return cast(combine(relation_ops[relation], left, right), boolean)
