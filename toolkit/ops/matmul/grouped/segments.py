"""Where each group's rows lie, in plain Python that `@cuda.jit` and `@njit` compile.

x is [batch, parts, rows, k]. Part p holds the rows of the p-th piece of the groups, packed from its row 0. A *segment*
is the rows of one group, or the unused rows at the end of a part. So a shard's segments follow each other with no gap.
"""

from __future__ import annotations

from typing import NamedTuple

from toolkit.core.context import Context
from toolkit.devices.arrays import Array
from toolkit.devices.errors import error_code

NO_MATRIX = -1
NEGATIVE_COUNT = error_code("grouped_matmul: counts: got {} for group {}, wanted at least 0")
TOO_MANY_ROWS = error_code("grouped_matmul: counts: they add up to {} or more, wanted at most the {} rows of x")


class Layout(NamedTuple):
    """Of one shard."""

    segments: int
    rows: int  # of a part
    parts: int
    first_part: int
    groups_per_part: int
    first_matrix: int
    matrices: int


def layout_of(ctx: Context, x: Array, counts: Array, matrices: str, count: int) -> Layout:
    """`matrices` names the argument that has a matrix for each group, of which this shard holds `count`."""
    batch, parts, rows, _ = x.shape
    per_part = -(-counts.shape[1] // ctx.global_shape("x")[1])
    segments = batch * parts * (per_part + 1)
    return Layout(segments, rows, parts, ctx.offset("x")[1], per_part, ctx.offset(matrices)[0], count)


def make_segment_start(report):
    """`report` is the device's way to set the error record."""

    def segment_start(errors, counts, layout, segment):
        """Its first row in the shard; for the segment after the last, the number of rows."""
        part, place = divmod(segment, layout.groups_per_part + 1)
        first_group, total = (layout.first_part + part % layout.parts) * layout.groups_per_part, 0
        for group in range(first_group, min(first_group + place, counts.shape[1])):
            count = counts[part // layout.parts, group]
            if count < 0:
                report(errors, NEGATIVE_COUNT, count, group, 0)
            total += min(max(count, 0), layout.rows + 1)
        if total > layout.rows:
            report(errors, TOO_MANY_ROWS, total, layout.rows, 0)
        return part * layout.rows + min(total, layout.rows)

    return segment_start


def matrix_of_segment(layout, segment):
    """Which of the shard's matrices a segment uses. With none, its product is zero."""
    part, place = divmod(segment, layout.groups_per_part + 1)
    matrix = (layout.first_part + part % layout.parts) * layout.groups_per_part + place - layout.first_matrix
    return matrix if place < layout.groups_per_part and 0 <= matrix < layout.matrices else NO_MATRIX


def segment_of_matrix(layout, batch, matrix):
    part, place = divmod(layout.first_matrix + matrix, layout.groups_per_part)
    return (batch * layout.parts + part - layout.first_part) * (layout.groups_per_part + 1) + place
