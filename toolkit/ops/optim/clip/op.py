from __future__ import annotations

from toolkit.core.arguments import check_dtype, check_given, check_number, check_shape
from toolkit.core.op import Op, TensorType, launchers
from toolkit.dtypes import compute_dtype
from toolkit.ops.optim.clip import rules

EPSILON = 1e-6
"""Added to the norm, as in PyTorch."""


def _infer_sum(x: TensorType) -> TensorType:
    check_dtype("x", x)
    return TensorType((), compute_dtype(x.dtype))


def _infer_clip(grad: TensorType, norm: TensorType, *, max_norm: float) -> tuple[()]:
    check_given(grad=grad, norm=norm)
    check_dtype("grad", grad)
    check_shape("norm", norm)
    check_dtype("norm", norm, compute_dtype(grad.dtype))
    check_number("max_norm", max_norm, least=0)
    return ()


sum_of_squares_op = Op(
    "sum_of_squares",
    inputs=("x",),
    infer=_infer_sum,
    rule=rules.sum_of_squares,
    saves=("x",),
    backward=lambda call, grad: call.x * (2 * grad),
    flops=lambda x: 2 * x.size,
    **launchers(__name__, "sum_of_squares"),
)
clip_op = Op(
    "clip_to_norm",
    inputs=("grad", "norm"),
    outputs=(),
    infer=_infer_clip,
    rule=rules.clip,
    mutates=("grad",),
    **launchers(__name__, "clip"),
)
"""Multiplies `grad` by max_norm / (norm + EPSILON), unless that is 1 or more."""
