"""A split of the inner axes leaves a partial sum, to which the bias is added once."""

from __future__ import annotations

from typing import Any

from toolkit.ops.matmul.groups import Groups, operand_axes, split_axes
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

# Familiar letters first, so that a plain product reads "mk,kn->mn".
_LETTERS = Groups(batch="bcdefghBCDEFGH", rows="mlstuvMLSTUV", inner="kijaKIJA", columns="nopqrwNOPQRW")


@einsum_rule
def matmul(a: Spec, b: Spec, bias: Spec | None = None, **attrs: Any) -> Notation:
    groups = split_axes(a.shape, b.shape, **attrs)
    letters = Groups(*(pool[: len(group)] for pool, group in zip(_LETTERS, groups, strict=True)))
    return Notation("{},{},{}->{}".format(*operand_axes(letters, **attrs)), addends=(2,), order=(0, 1))
