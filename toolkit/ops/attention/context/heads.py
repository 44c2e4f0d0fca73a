"""Grouped-query heads under a split that would part query heads from their key-value head."""

from __future__ import annotations

from collections.abc import Sequence

from toolkit.core.tensor import Tensor
from toolkit.ops.views.op import broadcast_to
from toolkit.sharding.spec import same_cuts


def repeated_for(x: Tensor, heads: int, counts: Sequence[int]) -> Tensor:
    """k or v, with each head repeated as few times as lets `counts` split it where it splits `heads` query heads."""
    batch, length, kv_heads, size = x.shape
    group = heads // kv_heads
    divisors = (times for times in range(1, group + 1) if group % times == 0)
    times = next(each for each in divisors if same_cuts((heads, 1), (kv_heads * each, group // each), counts))
    if times == 1:
        return x
    copies = broadcast_to(x.reshape(batch, length, kv_heads, 1, size), (batch, length, kv_heads, times, size))
    return copies.reshape(batch, length, kv_heads * times, size)
