"""Given each row's largest logit, the classes may be split: every term is then a partial sum over that split."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation


@einsum_rule
def cross_entropy(logits: Spec, labels: Spec, shift: Spec | None, **attrs: Any) -> Notation:
    return Notation("...v,...,...->...,...,...,...", whole="v" if shift is None else "")


cross_entropy_grad = einsum_rule("...v,...,...,...,...->...v")
