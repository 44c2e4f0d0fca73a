"""Attention may be split by batch (b), head (h) and query (q). Every query needs all the keys of its head."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation
from toolkit.sharding.spec import split_bounds


def _notation(text: str, q: Spec, k: Spec) -> Notation:
    """`text` has ``{kv}`` for the axes of keys and values."""
    heads, kv_heads = q.shape[2], k.shape[2]
    if kv_heads == 1 and heads != 1:
        # Every device needs the one shared head, and so has a part of its gradient.
        return Notation(text.format(kv="b111"))

    def cuts_per_group(letter: str, counts: tuple[int, ...]) -> str | None:
        if letter != "h" or heads == kv_heads:
            return None
        group = heads // kv_heads
        groups = [(start * group, size * group) for start, size in split_bounds(kv_heads, counts)]
        if groups == split_bounds(heads, counts):
            return None
        return f"the split would part some of the {heads} query heads from their {kv_heads} key-value heads"

    return Notation(text.format(kv="b1h1"), veto=cuts_per_group)


@einsum_rule
def attention_rule(q: Spec, k: Spec, *others: Spec | None, **attrs: Any) -> Notation:
    return _notation("bqh1,{kv},{kv},bhq1,1->bqh1,bhq1", q, k)


@einsum_rule
def attention_grad_rule(q: Spec, k: Spec, *others: Spec | None, **attrs: Any) -> Notation:
    """The gradients of keys and values lack q, so a query split leaves them partial."""
    return _notation("bqh1,{kv},{kv},bhq1,1,bqh1,bhq1,bqh1->bqh1,{kv},{kv}", q, k)


@einsum_rule
def varlen_rule(q: Spec, k: Spec, *others: Spec | None, **attrs: Any) -> Notation:
    return _notation("bqh1,{kv},{kv},bhq1,1,bq,b1,->bqh1,bhq1,bhq", q, k)


@einsum_rule
def varlen_grad_rule(q: Spec, k: Spec, *others: Spec | None, **attrs: Any) -> Notation:
    return _notation("bqh1,{kv},{kv},bhq1,1,bq,b1,,bqh1,bhq1,bqh1,bhq->bqh1,{kv},{kv}", q, k)


# Packed queries share their token axis with the keys, so it stays whole.
packed_attention_rule = einsum_rule("b11h1,bh11,1->b1h1,bh11")
packed_attention_grad_rule = einsum_rule("b11h1,bh11,1,b1h1,bh11,b1h1->b11h1")
