"""The ops for one step of a ring. Their tensors are in the ring's layout, and k and v are the visiting ones.

The segment ids are whole on every rank, in the caller's order: `ids_in_layout` says if that is the layout's.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.op import Op, TensorType, launchers
from toolkit.dtypes import compute_dtype
from toolkit.ops.attention.context.layout import Ring, work
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

OPERANDS = ("q", "k", "v", "key", "query_segments", "key_segments")


class RingOp(Op):
    is_listed = False  # it is right only on the mesh that its `ring` describes, so it has no rule to ask about


def ring_rule(rest: str) -> Any:
    """`rest` follows the terms of `OPERANDS`, and has ``{kv}`` for the axes of keys and values."""

    def describe(q: Spec, k: Spec, *others: Spec | None, **attrs: Any) -> Notation:
        kv = "bt11" if k.shape[2] == 1 != q.shape[2] else "bth1"
        return Notation(f"bth1,{{kv}},{{kv}},1,b1,b1,{rest}".format(kv=kv))

    return einsum_rule(describe)


def _flops(key_products: int, value_products: int) -> dict[str, Any]:
    def per_pair(q_shape: tuple[int, ...], v: Any) -> int:
        return 2 * q_shape[0] * q_shape[2] * (key_products * q_shape[3] + value_products * v.shape[3])

    def total(q: Any, k: Any, v: Any, *others: Any, ring: Ring, step: int, **attrs: Any) -> int:
        return per_pair(q.shape, v) * work(ring, step)[0]

    def slowest(q: Spec, k: Spec, v: Spec, *others: Any, ring: Ring, step: int, **attrs: Any) -> int:
        return per_pair(q.region(0)[1], v) * work(ring, step)[1]

    return {"flops": total, "flops_per_device": slowest}


def _infer(q: TensorType, k: TensorType, v: TensorType, *others: Any, **attrs: Any) -> list[TensorType]:
    (batch, rows, heads, _), wide = q.shape, compute_dtype(q.dtype)
    return [TensorType((batch, rows, heads, v.shape[3]), wide), TensorType((batch, heads, rows, 2), wide)]


step_op = RingOp(
    "ring_attention_step",
    inputs=(*OPERANDS, "earlier_out", "earlier_stats"),
    outputs=("out", "stats"),
    infer=_infer,
    rule=ring_rule("bth1,bht1->bth1,bht1"),
    **_flops(1, 1),
    **launchers(__package__, "step"),
)
"""Attention over the keys of this step and of the earlier ones, unrounded."""

step_grad_op = RingOp(
    "ring_attention_step_grad",
    inputs=(*OPERANDS, "out", "stats", "out_grad", "lse_grad"),
    outputs=("q_grad", "k_grad", "v_grad"),
    infer=lambda *inputs, **attrs: [(each.shape, compute_dtype(each.dtype)) for each in inputs[:3]],
    rule=ring_rule("bth1,bht1,bth1,bht->bth1,{kv},{kv}"),
    **_flops(3, 2),
    **launchers(__package__, "step_grad"),
)
"""This step's terms of the gradients, given the output and the statistics over all the keys."""
