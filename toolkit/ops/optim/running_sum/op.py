from __future__ import annotations

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.op import Op, TensorType, launchers
from toolkit.dtypes import HALVES, float32
from toolkit.sharding import Spec


def _infer(rounded: TensorType, total: TensorType, addend: TensorType) -> tuple[()]:
    check_given(rounded=rounded, total=total, addend=addend)
    check_dtype("rounded", rounded, HALVES)
    for name, value, dtype in (("total", total, float32), ("addend", addend, rounded.dtype)):
        check_dtype(name, value, dtype)
        check_shape(name, value, *rounded.shape)
    return ()


def _rule(rounded: Spec, total: Spec, addend: Spec) -> tuple[list[Spec], list[Spec]]:
    return [rounded] * 3, []


accumulate_in_float32 = Op(
    "accumulate_in_float32",
    inputs=("rounded", "total", "addend"),
    outputs=(),
    infer=_infer,
    rule=_rule,
    mutates=("rounded", "total"),
    **launchers(__name__, "accumulate"),
)
"""total += addend, and `rounded` gets the result. Where `total` does not round to `rounded`, it starts from that."""
