"""Moving elements about commutes with any reduction, so partial inputs stay partial."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from toolkit.sharding import Shard, Spec, einsum_rule
from toolkit.sharding.notation import WHOLE, Notation, axis_letters
from toolkit.sharding.spec import Shape, same_cuts

Ranges = tuple[range, ...]


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[int, int]]:
    """Pairs of axes that have the same number of elements before them, and so lead the same run of memory."""
    leaders = {math.prod(new[:axis]): axis for axis, size in enumerate(new) if size > 1}
    for axis, size in enumerate(old):
        if size > 1 and math.prod(old[:axis]) in leaders and 0 not in old:
            yield axis, leaders[math.prod(old[:axis])]


@einsum_rule
def reshape(x: Spec, *, shape: Shape) -> Notation:
    """A split survives where the shards of the old axis and of the new one cover the same elements."""
    old, new = [WHOLE] * x.ndim, [WHOLE] * len(shape)
    pairs = dict(zip(axis_letters(x.ndim), _matching_axes(x.shape, shape), strict=False))
    for letter, (old_axis, new_axis) in pairs.items():
        old[old_axis] = new[new_axis] = letter

    def veto(letter: str, counts: tuple[int, ...]) -> str | None:
        before, after = (
            (sizes[axis], math.prod(sizes[axis + 1 :]))
            for sizes, axis in zip((x.shape, shape), pairs[letter], strict=True)
        )
        return None if same_cuts(before, after, counts) else "shard boundaries differ in the new shape"

    return Notation(f"{''.join(old)}->{''.join(new)}", linear=(0,), reduce=x.reduce, veto=veto)


@einsum_rule
def transpose(x: Spec, *, axes: tuple[int, ...]) -> Notation:
    letters = axis_letters(x.ndim)
    return Notation(f"{letters}->{''.join(letters[axis] for axis in axes)}", linear=(0,), reduce=x.reduce)


def _untouched(shape: Shape, ranges: Ranges) -> str:
    axes = zip(axis_letters(len(shape)), shape, ranges, strict=True)
    return "".join(letter if taken == range(size) else WHOLE for letter, size, taken in axes)


@einsum_rule
def take(x: Spec, *, ranges: Ranges) -> Notation:
    letters = _untouched(x.shape, ranges)
    return Notation(f"{letters}->{letters}", linear=(0,), reduce=x.reduce)


@einsum_rule
def take_grad(out_grad: Spec, *, ranges: Ranges, shape: Shape) -> Notation:
    letters = _untouched(shape, ranges)
    return Notation(f"{letters}->{letters}", linear=(0,), reduce=out_grad.reduce)


@einsum_rule
def concatenate(first: Spec, second: Spec, *, axis: int) -> Notation:
    letters = axis_letters(axis) + WHOLE + axis_letters(first.ndim - axis - 1, skip=axis)
    return Notation(f"{letters},{letters}->{letters}", linear=(0, 1), reduce=first.reduce)


@einsum_rule
def broadcast(x: Spec, *, shape: Shape, like: Any = ()) -> Notation:
    """Each device can make its own slice of a stretched axis, so those are split as the placements `like` are."""
    new = axis_letters(len(shape))
    lead = len(shape) - x.ndim
    old = "".join(new[lead + axis] if size == shape[lead + axis] else WHOLE for axis, size in enumerate(x.shape))
    prefer = tuple((dim, new[each.axis]) for dim, each in enumerate(like) if isinstance(each, Shard))
    return Notation(f"{old}->{new}", linear=(0,), reduce=x.reduce, prefer=prefer)
