"""Rows stay whole, since the counts say which group a row is in. The batch (d), the groups (e), k and n may be split.

With one part, a device that holds some of the matrices fills their rows and zeroes the others: a partial sum. With
several, it holds the part that goes with its matrices.
"""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Shard, Spec, einsum_rule
from toolkit.sharding.notation import Notation


def _notation(text: str, x: Spec, **options: Any) -> Notation:
    """`text` has P for the axis of the parts."""
    parts = x.shape[1]

    def veto(letter: str, counts: tuple[int, ...]) -> str | None:
        is_fine = letter != "e" or parts == 1 or [count for count in counts if count > 1] in ([], [parts])
        return None if is_fine else f"the rows are in {parts} parts, for one mesh axis of that size"

    return Notation(text.replace("P", "1" if parts == 1 else "e"), veto=veto, **options)


@einsum_rule
def grouped_matmul(x: Spec, *others: Spec | None, transpose: bool = False, **attrs: Any) -> Notation:
    return _notation(f"dP1k,e{'nk' if transpose else 'kn'},d1,en->dP1n", x, addends=(3,), order=(0, 1))


@einsum_rule
def weights_grad(x: Spec, *others: Spec, like: Any = (), **attrs: Any) -> Notation:
    """`like` is how the weights were placed: a device computes the gradients of its own matrices alone."""
    prefer = tuple((dim, "e") for dim, each in enumerate(like) if each == Shard(0))
    return _notation("dP1k,dP1n,d1->ekn", x, order=(0, 1), prefer=prefer)
