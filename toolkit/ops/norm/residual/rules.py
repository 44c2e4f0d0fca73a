"""A partial x is reduced first, so the bias and the residual count once. Only the layer norm needs whole rows."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation


@einsum_rule
def bias_dropout_residual(*inputs: Spec | None, epsilon: float | None = None, **attrs: Any) -> Notation:
    return Notation("...h,h,...h,1,h,h->...h,...h,...,...", whole="" if epsilon is None else "h")


@einsum_rule
def bias_dropout_residual_grad(*inputs: Spec | None, epsilon: float | None = None, **attrs: Any) -> Notation:
    # What the forward pass saved decides the split, and out_grad follows it.
    text = "...h,h,1,h,h,...h,...,...->...h,h,...h,h,h"
    return Notation(text, whole="" if epsilon is None else "h", order=(5, 6, 7, 0, 1))
