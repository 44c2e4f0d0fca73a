"""Partial sums pass through only where the op is linear in all of them: a constant must not be added twice."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

additive = einsum_rule("...,...->...", linear=(0, 1))
nonlinear = einsum_rule("...,...->...")
cast = einsum_rule("...->...")


@einsum_rule
def with_scalar(x: Spec, *, operation: str, scalar_first: bool = False, **attrs: Any) -> Notation:
    scales = operation == "multiply" or (operation == "divide" and not scalar_first)
    return Notation("...->...", linear=(0,) if scales else ())
