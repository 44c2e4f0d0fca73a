"""A copy keeps any placement. In a write, the target decides."""

from __future__ import annotations

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation


@einsum_rule
def clone(x: Spec) -> Notation:
    return Notation("...->...", linear=(0,), reduce=x.reduce)


def write(target: Spec, source: Spec) -> tuple[list[Spec], list[Spec]]:
    return [target, target], []
