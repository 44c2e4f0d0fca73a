"""A product over groups of axes. Flattening each group gives a plain batched matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Groups(NamedTuple):
    """a is [batch, rows, inner], b is [batch, inner, columns] and the product is [batch, rows, columns].

    Each name stands for any number of axes. A transposed operand has its last two groups the other way round.
    """

    batch: Any
    rows: Any
    inner: Any
    columns: Any


def split_axes(
    a: Sequence[Any],
    b: Sequence[Any],
    batch_axes: int = 0,
    inner_axes: int = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Groups:
    """The groups of two shapes, with batch and inner as `a` has them."""
    a_rest, b_rest = a[batch_axes:], b[batch_axes:]
    cut = inner_axes if transpose_a else len(a_rest) - inner_axes
    inner, rows = (a_rest[:cut], a_rest[cut:]) if transpose_a else (a_rest[cut:], a_rest[:cut])
    columns = b_rest[: len(b_rest) - inner_axes] if transpose_b else b_rest[inner_axes:]
    return Groups(a[:batch_axes], rows, inner, columns)


def operand_axes(groups: Groups, transpose_a: bool = False, transpose_b: bool = False, **attrs: Any) -> tuple[Any, ...]:
    """The axes of a, b, the bias and the product."""
    batch, rows, inner, columns = groups
    a = batch + inner + rows if transpose_a else batch + rows + inner
    b = batch + columns + inner if transpose_b else batch + inner + columns
    return a, b, batch + columns, batch + rows + columns
