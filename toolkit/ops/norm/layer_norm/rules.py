"""The leading axes may be split. Each device then sums its own rows, so the parameter gradients are partial."""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_axis
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import WHOLE, Notation, axis_letters


def _terms(x: Spec, begin_norm_axis: int) -> tuple[str, str]:
    """The letters of x, and those of its statistics."""
    rows = axis_letters(check_axis("begin_norm_axis", begin_norm_axis, x.ndim))
    return rows.ljust(x.ndim, WHOLE), rows


@einsum_rule
def layer_norm(x: Spec, *others: Spec | None, begin_norm_axis: int = -1, **attrs: Any) -> Notation:
    full, rows = _terms(x, begin_norm_axis)
    return Notation(f"{full},1,1->{full},{rows},{rows}")


@einsum_rule
def layer_norm_grad(x: Spec, *others: Spec | None, begin_norm_axis: int = -1, **attrs: Any) -> Notation:
    full, rows = _terms(x, begin_norm_axis)
    return Notation(f"{full},1,1,{rows},{rows},{full}->{full},1,1")


@einsum_rule
def fast_ln_grad(x: Spec, *others: Spec | None, **attrs: Any) -> Notation:
    full, rows = _terms(x, -1)
    return Notation(f"{full},1,{rows},{rows},{full}->{full},1,1")
