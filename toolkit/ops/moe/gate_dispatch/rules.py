"""A top-k needs all the experts, so they are never split. Each token shard counts its own part of `expert_offset`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from toolkit.ops.moe.combine.rules import PER_SHARD, Groups, grouped, token_shards
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation
from toolkit.sharding.rules import EinsumRule, Specs


def _describe(x: Spec, *others: Spec | None, use_pad: bool = True, groups: Groups = 1, **attrs: Any) -> Notation:
    return grouped("sh,se,e->Y,sk,ks,e,sk", x.shape[0], groups, use_pad, unsummed="h")


class _DispatchRule(EinsumRule):
    def settle(self, inputs: Specs, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Turn ``groups="per_shard"`` into the number of token shards that the inputs merge to."""
        if attrs.get("groups") != PER_SHARD:
            return dict(attrs)
        x = self.forward(*inputs, groups=PER_SHARD).inputs[0]
        assert x is not None
        return {**attrs, "groups": token_shards(x)}


dispatch = _DispatchRule(_describe)


@einsum_rule
def dispatch_grad(
    combine_weights: Spec,
    scatter_index: Spec,
    expert_id: Spec,
    y_grad: Spec | None,
    combine_weights_grad: Spec | None,
    *,
    use_pad: bool = True,
    groups: Groups = 1,
    **attrs: Any,
) -> Notation:
    """Partial gradients stay partial, so that the tokens' are reduced and not the buffer's."""
    return grouped("sk,ks,sk,Y,sk->sh,se", combine_weights.shape[0], groups, use_pad, unsummed="h", linear=(3, 4))
