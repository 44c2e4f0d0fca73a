"""How `scatter_index` names a row of the experts' buffer, in plain Python that `@cuda.jit` and `@njit` compile.

A *pair* is a token and one of its k choices, numbered ``token * k + choice``. The buffer is [experts, slots, width],
and a shard holds some consecutive slots of every expert. An unpadded buffer counts as one expert.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from toolkit.core.context import Context
from toolkit.devices.arrays import Array
from toolkit.devices.errors import error_code

NO_ROW = -1
BAD_ROW = error_code(
    "scatter_index: got row {} for token {}, wanted one of the {} rows of y, and on a mesh one in the token's group",
    IndexError,
)
REPEATED_ROW = error_code("scatter_index: got row {} more than once, wanted a row of its own for each choice")


class Slots(NamedTuple):
    """The part of the buffer that one shard holds."""

    experts: int
    total: int
    first: int
    held: int


def slots_of(ctx: Context, name: str, buffer: Array) -> Slots:
    *experts, total, _ = ctx.global_shape(name)
    return Slots(math.prod(experts), total, ctx.offset(name)[-2], buffer.shape[-2])


def as_rows(buffer: Array) -> Array:
    return buffer.reshape(math.prod(buffer.shape[:-1]), buffer.shape[-1])


def is_dropped(row, weight):
    """A dropped pair has row 0 and weight +0. Dispatch gives the true owner of row 0 the weight -0 if its gate is 0."""
    return row == 0 and weight == 0 and math.copysign(np.float32(1), weight) > 0


def local_row(row, slots):
    """Where a global row lies in this shard, or NO_ROW."""
    if row < 0 or row >= slots.experts * slots.total:
        return NO_ROW
    expert = row // slots.total
    slot = row - expert * slots.total - slots.first
    return expert * slots.held + slot if 0 <= slot < slots.held else NO_ROW
