"""What gate dispatch returned, as arrays, whichever form it comes in."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from toolkit.core.arguments import check_integer
from toolkit.nn.moe import Routing
from toolkit.sharding import Spec
from toolkit.sharding.spec import replicated
from toolkit.viz.reading import values_of


class Choices(NamedTuple):
    """Arrays of [tokens, k], one entry for each choice of an expert by a token."""

    expert: np.ndarray
    row: np.ndarray
    weight: np.ndarray
    kept: np.ndarray
    experts: int
    slots: int | None
    """An expert's capacity over all groups, if it is known."""
    is_padded: bool
    tokens: Spec
    """How these arrays lie on the mesh."""

    @property
    def dropped(self) -> np.ndarray:
        """A router may leave a choice empty, which is not a drop."""
        return ~self.kept & (self.expert >= 0)

    def load(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.expert[mask], minlength=self.experts)


def is_routing(value: Any) -> bool:
    if isinstance(value, Routing):
        return True
    return isinstance(value, tuple | list) and len(value) == 5 and all(hasattr(each, "shape") for each in value)


def read_routing(routing: Any, capacity: int | None = None) -> Choices:
    if not is_routing(routing):
        raise TypeError(
            f"routing: got {type(routing).__name__}, wanted a tk.nn.Routing or the five results of moe_gate_dispatch"
        )
    slots: int | None
    if isinstance(routing, Routing):
        tensors = (routing.combine_weights, routing.scatter_index, routing.expert_offset, routing.expert_id)
        slots, is_padded = routing.capacity and routing.capacity * routing.groups, routing.capacity is not None
    else:
        tensors, is_padded = routing[1:], len(routing[0].shape) == 3
        slots = routing[0].shape[1] if is_padded else capacity and check_integer("capacity", capacity, least=0)
    weight, row, offsets, expert = map(values_of, tensors)
    tokens = getattr(tensors[-1], "spec", None) or replicated(expert.shape)
    # Dispatch marks a dropped choice with weight +0 and row 0.
    kept = (weight != 0) | np.signbit(weight) | (row.T != 0)
    return Choices(expert, row.T, weight, kept, len(offsets), slots, is_padded, tokens)
