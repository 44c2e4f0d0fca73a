"""A split of the inner axes leaves a partial sum, to which the bias is added once."""

from __future__ import annotations

from typing import Any

from toolkit.ops.matmul.groups import Groups, operand_axes, split_axes
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

# Familiar letters first, so that a plain product reads "mk,kn->mn".
_LETTERS = Groups(batch="bcdefghBCDEFGH", rows="mlstuvMLSTUV", inner="kijaKIJA", columns="nopqrwNOPQRW")


def _letters(a: Spec, b: Spec, **attrs: Any) -> Groups:
    groups = split_axes(a.shape, b.shape, **attrs)
    return Groups(*(pool[: len(group)] for pool, group in zip(_LETTERS, groups, strict=True)))


@einsum_rule
def matmul(a: Spec, b: Spec, bias: Spec | None = None, **attrs: Any) -> Notation:
    terms = operand_axes(_letters(a, b, **attrs), **attrs)
    return Notation("{},{},{}->{}".format(*terms), addends=(2,), order=(0, 1))


@einsum_rule
def matmul_with_sums(a: Spec, b: Spec, *, summed: int, unrounded: bool = False, **attrs: Any) -> Notation:
    """Devices that split the other operand's axes each find the same sums."""
    letters = _letters(a, b, **attrs)
    left, right, _, out = operand_axes(letters, **attrs)
    kept, other = (letters.columns, letters.rows) if summed else (letters.rows, letters.columns)
    return Notation(f"{left},{right}->{out},{letters.batch}{kept}", unsummed=other)


@einsum_rule
def matmul_activation(a: Spec, b: Spec, *others: Spec | None) -> Notation:
    """The inner axis stays whole, since an activation cannot be applied to a partial sum."""
    letters = _letters(a, b, transpose_b=True)
    text = "{0},{1},{2},{3}->{3},{3}".format(*operand_axes(letters, transpose_b=True))
    return Notation(text, whole=letters.inner, order=(0, 1, 3))


@einsum_rule
def matmul_activation_grad(out_grad: Spec, b: Spec, *others: Spec | None) -> Notation:
    letters = _letters(out_grad, b)
    return Notation("{0},{1},{3},{3}->{3},{3}".format(*operand_axes(letters)), whole=letters.inner)


@einsum_rule
def activated_matmul(a: Spec, b: Spec, *others: Spec | None) -> Notation:
    terms = operand_axes(_letters(a, b, transpose_b=True), transpose_b=True)
    return Notation("{0},{1},{2},{0},{0}->{3}".format(*terms), addends=(2,), order=(0, 1))
