from __future__ import annotations

import math
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_number, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.random import draw_key
from toolkit.core.tensor import Tensor
from toolkit.dtypes import int64
from toolkit.ops.dropout import rules

MAX_ROWS = 2**31 - 1


def check_key(key: TensorType | None, x: TensorType) -> None:
    """For any op that drops elements of `x`."""
    check_dtype("key", key, int64)
    check_shape("key", key, 2)
    if key is not None and math.prod(x.shape[:-1]) > MAX_ROWS:
        raise ValueError(f"x: got shape {x.shape}, wanted at most {MAX_ROWS:,} rows for dropout")


def _infer(x: TensorType, key: TensorType, *, rate: float, keep_scale: float) -> TensorType:
    check_given(x=x, key=key)
    check_dtype("x", x)
    check_key(key, x)
    check_number("rate", rate, 0, 1)
    return x


dropout_op: Op = Op(
    "dropout",
    inputs=("x", "key"),
    infer=_infer,
    rule=rules.dropout,
    saves=("key",),
    backward=lambda call, grad: (dropout_op(grad, call.key, **call.attrs), None),
    integer_inputs=("key",),
    **launchers(__name__, "dropout"),
)
dropout_op.grad = dropout_op  # the gradient goes through the same mask


def upscale(rate: float) -> float:
    """The factor on kept elements that leaves the mean unchanged."""
    return 0.0 if rate == 1 else 1 / (1 - rate)


def dropout(x: Any, rate: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest by 1 / (1 - rate)."""
    check_given(x=x)
    (x,) = as_tensors(x)
    if not check_number("rate", rate, 0, 1) or not training:
        return x
    return dropout_op(x, draw_key(x.device), rate=float(rate), keep_scale=upscale(rate))
