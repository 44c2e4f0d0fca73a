"""A mixture of experts."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from toolkit import ops
from toolkit.core.arguments import check_integer, check_number
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype
from toolkit.nn.initial import Initializer, check_sizes
from toolkit.nn.module import Module, on_device_of
from toolkit.ops.matmul.op import contract


class Routing(NamedTuple):
    """Where one call sent its tokens. The tensors are those of `tk.ops.moe_gate_dispatch`."""

    aux_loss: Tensor
    gates: Tensor
    combine_weights: Tensor
    scatter_index: Tensor
    expert_offset: Tensor
    expert_id: Tensor
    capacity: int
    groups: int


class MoE(Module):
    """Sends each token to its `k` best of `experts` two-layer networks, and adds their outputs, weighted by the gates.

    In training, tokens are cut into `groups` equal runs, and an expert takes at most
    ``capacity_factor * k / experts`` of a run. In evaluation nothing is dropped, so no token depends on another.
    With `corr_bias`, a buffer of that name is added to the gates for the choice alone.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        k: int = 2,
        capacity_factor: float = 1.25,
        groups: int | str = 1,
        corr_bias: bool = False,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        check_sizes(width=width, hidden=hidden, experts=experts)
        self.k = check_integer("k", k, 1, experts)
        self.capacity_factor = check_number("capacity_factor", capacity_factor, least=0)
        self.groups = groups if groups == "per_shard" else check_integer("groups", groups, least=1)
        make = Initializer(dtype, device)
        self.router = make.normal(width, experts, std=width**-0.5)
        self.up_weight = make.normal(experts, width, hidden, std=(3 * width) ** -0.5)
        self.up_bias = make.constant(experts, hidden)
        self.down_weight = make.normal(experts, hidden, width, std=(3 * hidden) ** -0.5)
        self.down_bias = make.constant(experts, width)
        self.corr_bias = (
            Initializer(compute_dtype(make.dtype), device).constant(experts).detach() if corr_bias else None
        )

    def forward(self, x: Any, return_routing: bool = False) -> Any:
        """`x` is [..., width]. With `return_routing`, the result is a pair of the output and its `Routing`."""
        x = self._placed("input", on_device_of(self.router, x))
        width, experts = self.router.shape
        if x.shape[-1:] != (width,):
            raise ValueError(f"x: got shape {x.shape}, wanted a last axis of width = {width}")
        tokens = x.reshape(-1, width)
        gates = ops.softmax((tokens @ self._used("router")).astype(compute_dtype(x.dtype)))
        capacity, groups = self._capacity_and_groups(tokens, experts)
        slots, weights, scatter_index, expert_offset, expert_id = ops.moe_gate_dispatch(
            tokens, gates, self.corr_bias, k=self.k, capacity=capacity, groups=groups
        )
        slots = self._placed("slots", slots)
        hidden = ops.gelu(contract(slots, self._used("up_weight"), self._used("up_bias"), batch_axes=1), "tanh")
        answers = contract(hidden, self._used("down_weight"), self._used("down_bias"), batch_axes=1)
        y = ops.moe_combine(self._placed("answers", answers), weights, scatter_index, groups)
        y = self._placed("output", y.reshape(x.shape))
        if not return_routing:
            return y
        aux_loss = ops.moe_aux_loss(gates, expert_offset, self.k)
        return y, Routing(aux_loss, gates, weights, scatter_index, expert_offset, expert_id, capacity, groups)

    def _capacity_and_groups(self, tokens: Tensor, experts: int) -> tuple[int, int]:
        shards = math.prod(tokens.spec.mesh.shape[dim] for dim in tokens.spec.splits[0])
        if not self.training:
            groups = math.gcd(shards, len(tokens))
            return max(len(tokens) // groups, 1), groups
        groups = shards if self.groups == "per_shard" else int(self.groups)
        return ops.moe_capacity(self.capacity_factor, self.k, -(-len(tokens) // groups), experts), groups
