"""A device that holds some of the vocabulary (v) gives zeros for the other ids, so its output is partial.

The table is by far the largest tensor, so where it conflicts with the ids, they move.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from toolkit.sharding import Replicate, Shard, Spec, einsum_rule
from toolkit.sharding.notation import Notation, axis_letters
from toolkit.sharding.rules import EinsumRule, RuleResult, Shapes, Specs


def _id_letters(ids: Spec) -> str:
    return axis_letters(ids.ndim, skip=26)


@einsum_rule
def embedding(ids: Spec, table: Spec, **attrs: Any) -> Notation:
    return Notation(f"{_id_letters(ids)},vh->{_id_letters(ids)}h", order=(1, 0))


def _describe_grad(ids: Spec, table: Spec, out_grad: Spec, **attrs: Any) -> Notation:
    return Notation(f"{_id_letters(ids)},vh,{_id_letters(ids)}h->vh", order=(1, 0, 2))


class _GradRule(EinsumRule):
    def place(self, inputs: Specs, output_shapes: Shapes, attrs: Mapping[str, Any]) -> RuleResult:
        """The table's values are not read, so it stays where it is. Its gradient keeps its split of the vocabulary."""
        ids, table, out_grad = inputs
        assert table is not None
        placements = [each if each == Shard(0) else Replicate() for each in table.placements]
        rows_only = Spec.from_placements(table.shape, table.mesh, placements)
        found = super().place([ids, rows_only, out_grad], output_shapes, attrs)
        return dataclasses.replace(
            found,
            inputs=(found.inputs[0], table, found.inputs[2]),
            given=tuple(inputs),
            reasons=(found.reasons[0], "", found.reasons[2]),
        )


embedding_grad = _GradRule(_describe_grad)
