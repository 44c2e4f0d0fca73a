"""Tokens (s) and the buffer's slots share a letter: a device that holds whole groups holds all their slots."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation
from toolkit.sharding.rules import EinsumRule, RuleResult, Shapes, Specs

PER_SHARD = "per_shard"
Groups = int | str


def grouped(text: str, tokens: int, groups: Groups, is_padded: bool, **options: Any) -> Notation:
    """A notation in which the experts (e) and the choices (k) stay whole, and no token split cuts a group.

    In `text`, Y stands for the axes of the buffer.
    """

    def veto(letter: str, counts: tuple[int, ...]) -> str | None:
        shards = math.prod(counts)
        if letter != "s":
            return None
        if not is_padded:
            return "use_pad=False packs the rows of all tokens together"
        if isinstance(groups, str) or shards == 1 or tokens % groups == groups % shards == 0:
            return None
        return f"{shards} shards of {tokens} tokens would cut a capacity group (groups={groups})"

    return Notation(text.replace("Y", "esh" if is_padded else "1h"), whole="ek", veto=veto, **options)


def token_shards(spec: Spec) -> int:
    """The number of pieces that the first axis is split into."""
    return math.prod(spec.mesh.shape[dim] for dims in spec.splits[:1] for dim in dims)


@einsum_rule
def combine(y: Spec, combine_weights: Spec, scatter_index: Spec, *, groups: Groups = 1) -> Notation:
    """A partial buffer stays partial, so that the tokens are reduced and not their k rows each."""
    return grouped("Y,sk,ks->sh", combine_weights.shape[0], groups, y.ndim == 3, order=(1, 2, 0), linear=(0,))


def _describe_grad(
    y: Spec, combine_weights: Spec, scatter_index: Spec, out_grad: Spec, *, groups: Groups = 1
) -> Notation:
    """A weight's gradient is a sum over the width, so it is partial where that is split, and where y is partial."""
    return grouped("Y,sk,ks,sh->Y,sk", combine_weights.shape[0], groups, y.ndim == 3, order=(1, 2, 0, 3), linear=(0,))


class _CombineGradRule(EinsumRule):
    def place(self, inputs: Specs, output_shapes: Shapes, attrs: Mapping[str, Any]) -> RuleResult:
        """y's gradient does not depend on y, so it is never partial."""
        placed = super().place(inputs, output_shapes, attrs)
        y_grad, weights_grad = placed.outputs
        return dataclasses.replace(placed, outputs=(y_grad and y_grad.reduced(), weights_grad))


combine_grad = _CombineGradRule(_describe_grad)
