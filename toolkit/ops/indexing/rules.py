"""Axes that are not indexed stay split. So may an indexed one: a device then serves only the indices that it holds.

A read gives zeros for the others, so its output is a partial sum. That is worth it only if the output is the smaller.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from toolkit.sharding import Shard, Spec, einsum_rule
from toolkit.sharding.notation import WHOLE, Notation, axis_letters
from toolkit.sharding.spec import Shape


def preferred(like: Sequence[Any], letters: str, given: Spec) -> tuple[tuple[int, str], ...]:
    """For `Notation.prefer`: mesh axes that no input uses split the output as the placements `like` do."""
    pairs = enumerate(like[: given.mesh.ndim])
    return tuple((dim, letters[each.axis]) for dim, each in pairs if isinstance(each, Shard))


def _replaced(letters: str, dim: int, new: str, count: int = 1) -> str:
    return letters[:dim] + new + letters[dim + count :]


def _read(text: str, x: Spec, indexed: str, out_size: int) -> Notation:
    if out_size <= math.prod(x.shape):
        return Notation(text, linear=(0,))
    return Notation(text, whole=indexed)


@einsum_rule
def gather(x: Spec, index: Spec, *, dim: int, **attrs: Any) -> Notation:
    whole = axis_letters(x.ndim)
    picked = _replaced(whole, dim, "Z")
    return _read(f"{whole},{picked}->{picked}", x, whole[dim], math.prod(index.shape))


@einsum_rule
def scatter_sum(src: Spec, index: Spec, *, dim: int, like: Sequence[Any] = (), **attrs: Any) -> Notation:
    whole = axis_letters(src.ndim)
    picked = _replaced(whole, dim, "Z")
    return Notation(f"{picked},{picked}->{whole}", linear=(0,), prefer=preferred(like, whole, src))


@einsum_rule
def scatter(x: Spec, index: Spec, src: Spec, *, dim: int) -> Notation:
    """Which of two equal indices is the later is known only where both are, so their axis stays whole."""
    whole = axis_letters(x.ndim)
    picked = _replaced(whole, dim, WHOLE)
    return Notation(f"{whole},{picked},{picked}->{whole}")


@einsum_rule
def take(x: Spec, indices: Spec, *, dim: int, **attrs: Any) -> Notation:
    count, whole, batch = indices.shape[0], axis_letters(x.ndim), axis_letters(indices.ndim - 1, skip=26)
    size = math.prod((*x.shape[:dim], *indices.shape[1:], *x.shape[dim + count :]))
    return _read(f"{whole},1{batch}->{_replaced(whole, dim, batch, count)}", x, whole[dim : dim + count], size)


@einsum_rule
def take_grad(out_grad: Spec, indices: Spec, *, dim: int, shape: Shape, like: Any = (), **attrs: Any) -> Notation:
    whole, batch = axis_letters(len(shape)), axis_letters(indices.ndim - 1, skip=26)
    text = f"{_replaced(whole, dim, batch, indices.shape[0])},1{batch}->{whole}"
    return Notation(text, linear=(0,), prefer=preferred(like, whole, out_grad))


one_hot = einsum_rule("...->...1")
