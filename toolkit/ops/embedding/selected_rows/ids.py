"""Which ids a kernel takes, in plain Python that `@cuda.jit` and `@njit` compile."""

from __future__ import annotations

from typing import NamedTuple

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.devices.arrays import Array
from toolkit.devices.errors import error_code

BAD_ID = error_code("ids: got {}, wanted a row of a table that has {} rows", IndexError)


class Section(NamedTuple):
    """The `held` rows of a table that start at `first`."""

    height: int
    first: int
    held: int
    padding: int
    """An id that selects nothing."""
    lowest: int
    """The least id that is not an error."""


def selected_section(
    height: int, section: range | None = None, padding_idx: int | None = None, allows_empty: bool = True
) -> Section:
    """A range of a table's rows; by default all."""
    rows = range(height) if section is None else section
    padding = EMPTY if padding_idx is None else int(padding_idx)
    return Section(int(height), rows.start, len(rows), padding, EMPTY if allows_empty else 0)


def shard_section(
    ctx: Context, name: str, shard: Array, padding_idx: int | None = None, allows_empty: bool = False
) -> Section:
    """The rows that this device holds of the table with that name."""
    first = ctx.offset(name)[0]
    return selected_section(ctx.global_shape(name)[0], range(first, first + shard.shape[0]), padding_idx, allows_empty)


def is_bad(row_id, section):
    return row_id < section.lowest or row_id >= section.height


def row_in(row_id, section):
    """The id's row in the section, or EMPTY."""
    is_held = section.first <= row_id < section.first + section.held
    return row_id - section.first if is_held and row_id != section.padding else EMPTY
