from __future__ import annotations

from typing import Any

from toolkit.core.op import Op, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import as_dtype
from toolkit.sharding import einsum_rule

cast_op: Op = Op(
    "cast",
    inputs=("x",),
    infer=lambda x, *, dtype: (x.shape, as_dtype(dtype)),
    rule=einsum_rule("...->..."),
    backward=lambda call, grad: grad.astype(call.type("x").dtype),
    **launchers(__name__, "cast"),
)


def cast(x: Tensor, dtype: Any) -> Tensor:
    wanted = as_dtype(dtype)
    return x if x.dtype == wanted else cast_op(x, dtype=wanted)
