"""What the two kinds of kernel must agree on: which tokens queue together, and the errors."""

from __future__ import annotations

from typing import NamedTuple

from toolkit.core.context import Context
from toolkit.devices.arrays import Array
from toolkit.devices.errors import error_code

NAN_GATE = error_code("gate_logits: got NaN (corr_bias included) in token row {}, expert {}; wanted a number")
BAD_EXPERT = error_code("expert_id: got {} for token {}, wanted one of the {} experts", IndexError)


class Queues(NamedTuple):
    """A shard's groups. In each, pairs queue at their experts: by choice and then token if padded, else by token."""

    groups: int
    first_group: int
    all_groups: int
    group_tokens: int
    """The last groups may have fewer."""
    capacity: int
    is_padded: bool


def queues_of(ctx: Context, y: Array, capacity: int, use_pad: bool, groups: int) -> Queues:
    group_tokens = max(-(-ctx.global_shape("x")[0] // groups), 1)
    held, first = (y.shape[1] // capacity, ctx.offset("y")[1] // capacity) if use_pad else (groups, 0)
    # No queue is longer than its group, so without padding any larger capacity means the same.
    limit = capacity if use_pad else min(capacity, group_tokens)
    return Queues(int(held), int(first), int(groups), int(group_tokens), int(limit), bool(use_pad))


def padded_row(queues, expert, group, position):
    """The global row, and the row in this shard, of a place in the queue of a local group."""
    slot = group * queues.capacity + position
    first_row = (expert * queues.all_groups + queues.first_group) * queues.capacity
    return first_row + slot, expert * queues.groups * queues.capacity + slot
