"""Reducing a split axis leaves each device with a partial result."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import WHOLE, Notation, axis_letters
from toolkit.sharding.rules import EinsumRule


def reduction(reduce: str) -> EinsumRule:
    def describe(x: Spec, *, axes: tuple[int, ...], keepdims: bool = False, **attrs: Any) -> Notation:
        letters = axis_letters(x.ndim)
        kept = "".join(WHOLE * keepdims if axis in axes else letter for axis, letter in enumerate(letters))
        return Notation(f"{letters}->{kept}", linear=(0,), reduce=reduce)

    return einsum_rule(describe)
