from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_axis, check_dtype, check_given
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, as_dtype, int64
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation, axis_letters


def _infer(x: TensorType, *, dim: int, reverse: bool = False) -> TensorType:
    check_dtype("x", x, (*FLOATS, int64))
    check_axis("dim", dim, x.ndim)
    return x


@einsum_rule
def _rule(x: Spec, *, dim: int, **attrs: Any) -> Notation:
    letters = axis_letters(x.ndim)
    return Notation(f"{letters}->{letters}", whole=letters[dim], linear=(0,))


cumsum_op: Op = Op(
    "cumsum",
    inputs=("x",),
    infer=_infer,
    rule=_rule,
    backward=lambda call, grad: cumsum_op(grad, dim=call.attrs["dim"], reverse=not call.attrs.get("reverse")),
    **launchers(__name__, "cumsum"),
)
cumsum_op.grad = cumsum_op  # the gradient is the running sum from the other end


def cumsum(x: Any, dim: int | None = None, *, dtype: Any = None, axis: int | None = None) -> Tensor:
    """The running sum along an axis, after a cast to `dtype`. By default, integers and booleans give int64."""
    check_given(x=x)
    if (dim is None) == (axis is None):
        raise TypeError(f"dim and axis: got {'neither' if dim is None else 'both'}, wanted one of them")
    (x,) = as_tensors(x)
    dim = check_axis("dim", axis if dim is None else dim, max(x.ndim, 1))
    if dtype is not None:
        x = x.astype(as_dtype(dtype))
    terms = x if x.dtype in FLOATS else x.astype(int64)
    sums = cumsum_op(terms.reshape(x.shape or (1,)), dim=dim).reshape(x.shape)
    return sums if dtype is None else sums.astype(x.dtype)
