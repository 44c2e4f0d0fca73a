"""Three weights [heads, size, width] and biases [heads, size] become [3, heads, size, width] and [3, heads, size]."""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.op import Op, TensorType, launchers
from toolkit.ops.norm.layer_norm.op import Optional, check_types
from toolkit.sharding import einsum_rule

_PARTS = tuple(f"{part}_{kind}" for kind in ("weight", "bias") for part in "qkv")


def _infer(*parts: Any) -> tuple[Optional, ...]:
    weight, named = parts[0], dict(zip(_PARTS, parts, strict=True))
    check_given(q_weight=weight)
    check_dtype("q_weight", weight)
    check_shape("q_weight", weight, "heads", "size", "width")
    check_types(weight, **{name: named[name] for name in _PARTS[:3]})
    if bias := TensorType(weight.shape[:2], weight.dtype) if any(parts[3:]) else None:
        check_types(bias, **{name: named[name] for name in _PARTS[3:]})
    return tuple(each and TensorType((3, *each.shape), each.dtype) for each in (weight, bias))


def _infer_unpack(weight: Optional, bias: Optional) -> list[Optional]:
    check_shape("weight", weight, 3, "heads", "size", "width")
    check_shape("bias", bias, *(weight.shape[:3] if weight else (3, "heads", "size")))
    return [each and TensorType(each.shape[1:], each.dtype) for each in (weight, bias) for _ in range(3)]


class _Pack(Op):
    only_copies = True


unpack_op = Op(
    "unpack_qkv",
    inputs=("weight", "bias"),
    outputs=_PARTS,
    infer=_infer_unpack,
    rule=einsum_rule("1hsw,1hs->hsw,hsw,hsw,hs,hs,hs", unsummed="w", linear=(0, 1)),
    flops=lambda *inputs: 0,
    **launchers(__name__, "unpack"),
)
pack_op = _Pack(
    "pack_qkv",
    inputs=_PARTS,
    outputs=("weight", "bias"),
    infer=_infer,
    rule=einsum_rule("hsw,hsw,hsw,hs,hs,hs->1hsw,1hs", unsummed="w"),
    backward=lambda call, *grads: unpack_op(*grads),
    grad=unpack_op,
    flops=lambda *inputs: 0,
    **launchers(__name__, "pack"),
)
