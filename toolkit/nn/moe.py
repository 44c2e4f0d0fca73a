"""A mixture of experts."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from toolkit import ops
from toolkit.core.arguments import check_integer, check_number
from toolkit.core.reshard import move
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype, int32, int64
from toolkit.nn import dropless
from toolkit.nn.initial import Initializer, check_sizes
from toolkit.nn.mlp import MLP, check_activation, two_layers
from toolkit.nn.module import Module, on_device_of
from toolkit.nn.routers import Choice, Router, TopK, checked_choice
from toolkit.ops.matmul.op import contract
from toolkit.ops.moe.assign.op import assign_op, kept_weights, spread_op
from toolkit.ops.views.shapes import pad
from toolkit.sharding import Replicate, Shard


class Routing(NamedTuple):
    """Where one call sent its tokens. The tensors are those of `tk.ops.moe_gate_dispatch`."""

    aux_loss: Tensor
    gates: Tensor
    combine_weights: Tensor
    scatter_index: Tensor
    expert_offset: Tensor
    expert_id: Tensor
    capacity: int | None
    """None where nothing is dropped: the rows are then packed, group by group."""
    groups: int


class MoE(Module):
    """Sends each token to `k` of `experts` two-layer networks, and adds their outputs, weighted by the gates.

    capacity_factor
        With None nothing is dropped, and no row is padding. With a number, training cuts the tokens into `groups`
        equal runs, and an expert takes at most ``capacity_factor * k / experts`` of a run. Evaluation drops nothing.
    corr_bias
        A buffer of that name is added to the gates for the choice alone; `update_bias` moves it.
    router
        `TopK(...)`, `ExpertChoice(...)` or your own ``router(x, logits, k, bias)``, which returns a `Choice` and may be
        a module. By default `TopK()`. The logits come from the layer's parameter `router` [width, experts].
    activation
        "gelu", or "swiglu", whose experts have a third matrix and no biases.
    shared_hidden
        The hidden units of a shared expert, which every token also passes through.
    max_imbalance
        Dropless experts on a mesh keep room for every row to go to one device. With a number they keep so many times
        a device's even share, and more rows than that raise an error.
    """

    reshard_points = ("slots", "answers")
    _tensor_axes = (("gate_weight", 2), ("up_weight", 2), ("up_bias", 1), ("down_weight", 1))
    _expert_parameters = ("gate_weight", "up_weight", "up_bias", "down_weight", "down_bias")
    gate_weight: Tensor | None = None
    shared: MLP | None = None

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        k: int = 2,
        capacity_factor: float | None = 1.25,
        groups: int | str = 1,
        corr_bias: bool = False,
        dtype: Any = None,
        device: str | None = None,
        *,
        router: Router | None = None,
        activation: str = "gelu",
        shared_hidden: int = 0,
        max_imbalance: float | None = None,
        std: float | None = None,
    ) -> None:
        check_sizes(width=width, hidden=hidden, experts=experts)
        if router is not None and (not callable(router) or isinstance(router, type)):
            raise TypeError(f"router: got {router!r}, wanted one such as tk.nn.TopK(), or a function")
        self.k, self.choose = check_integer("k", k, 1, experts), router
        self.capacity_factor = None if capacity_factor is None else check_number("capacity_factor", capacity_factor, 0)
        self.groups = groups if groups == "per_shard" else check_integer("groups", groups, least=1)
        self.max_imbalance = None if max_imbalance is None else check_number("max_imbalance", max_imbalance, least=1)
        make, is_gated = Initializer(dtype, device), check_activation(activation) == "swiglu"
        self.router = make.matrix(width, experts, std=std, default_std=width**-0.5)
        if is_gated:
            self.gate_weight = make.matrix(experts, width, hidden, std=std, default_std=(3 * width) ** -0.5)
        self.up_weight = make.matrix(experts, width, hidden, std=std, default_std=(3 * width) ** -0.5)
        self.up_bias = None if is_gated else make.constant(experts, hidden)
        self.down_weight = make.matrix(experts, hidden, width, std=std, default_std=(3 * hidden) ** -0.5)
        self.down_bias = None if is_gated else make.constant(experts, width)
        self.corr_bias = (
            Initializer(compute_dtype(make.dtype), device).constant(experts).detach() if corr_bias else None
        )
        if check_integer("shared_hidden", shared_hidden, least=0):
            self.shared = MLP(width, shared_hidden, activation, not is_gated, dtype, device, std)

    def forward(self, x: Any, return_routing: bool = False) -> Any:
        """`x` is [..., width]. With `return_routing`, the result is a pair of the output and its `Routing`."""
        x, width = on_device_of(self.router, x), self.router.shape[0]
        if x.shape[-1:] != (width,):
            raise ValueError(f"x: got shape {x.shape}, wanted a last axis of width = {width}")
        weights = {name: self._used(name) for name in self._expert_parameters}
        uses_dispatch = self.choose is None and self.capacity_factor is not None
        traded = self._by_sequences(x)
        tokens = traded.reshape(-1, width)
        y, routing = (self._dispatch if uses_dispatch else self._route)(tokens, weights, return_routing)
        y = self._placed("output", self._as_before(y.reshape(x.shape), x, traded))
        if self.shared is not None:  # by way of `tokens`, where the two partial gradients meet before they are reduced
            y = y + self.shared(tokens.reshape(x.shape) if traded is x else x)
        return (y, routing) if return_routing else y

    def _by_sequences(self, x: Tensor) -> Tensor:
        """A split of the length becomes one of the batch, if that comes out even: a row of tokens cannot keep it."""
        if x.ndim != 3 or not x.spec.splits[1] or self.capacity_factor is not None or len(x) == 1:
            return x
        mesh, weight = x.spec.mesh, self.up_weight
        busy = {
            name
            for name, each in zip(weight.spec.mesh.axis_names, weight.placements, strict=True)
            if each != Replicate()
        }
        dims = [dim for dim in x.spec.splits[1] if mesh.axis_names[dim] not in busy - set(weight._sliced)]
        if not dims or len(x) % math.prod(mesh.shape[dim] for dim in (*x.spec.splits[0], *dims)):
            return x
        target = functools.reduce(lambda spec, dim: spec.placed(dim, Shard(0)), dims, x.spec)
        return move(x, target, "MoE", "each device routes whole sequences")

    @staticmethod
    def _as_before(y: Tensor, x: Tensor, traded: Tensor) -> Tensor:
        dims = [dim for dim in x.spec.splits[1] if dim not in traded.spec.splits[1]]
        target = functools.reduce(lambda spec, dim: spec.placed(dim, Shard(1)), dims, y.spec)
        return move(y, target, "MoE", "the output is placed like the input")

    def _dispatch(self, tokens: Tensor, weights: dict[str, Any], wants_routing: bool) -> tuple[Tensor, Routing | None]:
        """`moe_gate_dispatch` chooses and copies in one op."""
        gates = ops.softmax((tokens @ self._used("router")).astype(compute_dtype(tokens.dtype)))
        capacity, groups = self._capacity_and_groups(tokens)
        slots, *routed = ops.moe_gate_dispatch(
            tokens, gates, self.corr_bias, k=self.k, capacity=capacity, groups=groups
        )
        y = ops.moe_combine(self._run_padded(slots, weights), routed[0], routed[1], groups)
        if not wants_routing:
            return y, None
        return y, Routing._make([ops.moe_aux_loss(gates, routed[2], self.k), gates, *routed, capacity, groups])

    def _route(self, given: Tensor, weights: dict[str, Any], wants_routing: bool) -> tuple[Tensor, Routing | None]:
        is_dropless = self.capacity_factor is None or not self.training
        tokens = dropless.split_over_experts(given, weights["up_weight"]) if is_dropless else given
        dtype, experts = compute_dtype(tokens.dtype), self.router.shape[1]
        logits = tokens.astype(dtype) @ self._used("router").astype(dtype)
        choice = checked_choice((self.choose or TopK())(tokens, logits, self.k, self.corr_bias), logits)
        capacity, groups = self._layout(tokens, choice, is_dropless)

        index, kept, counts = assign_op(choice.expert_id, experts=experts, groups=groups, capacity=capacity)
        rows = (1, kept.size) if capacity is None else (experts, groups * capacity)
        buffer = spread_op(tokens, kept, index, rows=rows, groups=groups)
        if capacity is None:
            axis, run = dropless.expert_axis(weights["up_weight"]), functools.partial(_run_experts, weights)
            answers = dropless.run_experts(buffer, counts, axis, self.max_imbalance, run)
        else:
            answers = self._run_padded(buffer, weights)
        combine_weights = kept_weights(choice.weights, kept)
        y = ops.moe_combine(answers, combine_weights, index, groups)
        if tokens is not given and (dim := dropless.expert_axis(weights["up_weight"])) is not None:
            y = move(y, y.spec.placed(dim, Replicate()), "MoE", "the output is placed like the input")
        if not wants_routing:
            return y, None
        offsets = counts.sum(0).astype(int64).cumsum(0)
        gates = ops.softmax(logits) if choice.gates is None else choice.gates
        loss = ops.moe_aux_loss(gates, offsets, self.k)
        loss = loss if choice.loss is None else loss + choice.loss
        return y, Routing(
            loss, gates, combine_weights, index, offsets, choice.expert_id.astype(int32), capacity, groups
        )

    def _layout(self, tokens: Tensor, choice: Choice, is_dropless: bool) -> tuple[int | None, int]:
        if choice.capacity is not None:
            return check_integer("router: capacity", choice.capacity, least=1), choice.groups
        if not is_dropless:
            return self._capacity_and_groups(tokens)
        shards = dropless.token_shards(tokens)
        return None, 1 if len(tokens) % shards else shards

    def _capacity_and_groups(self, tokens: Tensor) -> tuple[int, int]:
        shards = dropless.token_shards(tokens)
        if not self.training or self.capacity_factor is None:
            groups = math.gcd(shards, len(tokens))
            return max(len(tokens) // groups, 1), groups
        groups = shards if self.groups == "per_shard" else int(self.groups)
        return ops.moe_capacity(self.capacity_factor, self.k, -(-len(tokens) // groups), self.router.shape[1]), groups

    def _run_padded(self, slots: Tensor, weights: dict[str, Any]) -> Tensor:
        answers = _run_experts(weights, self._placed("slots", slots), functools.partial(contract, batch_axes=1))
        return self._placed("answers", answers)

    def update_bias(self, routing: Routing, rate: float = 1e-3) -> None:
        """Balance without a loss, as DeepSeek-V3 does: move `corr_bias` up for idle experts, and down for busy ones."""
        if self.corr_bias is None:
            raise ValueError("update_bias: this layer has no corr_bias; make it with corr_bias=True")
        if not isinstance(routing, Routing):
            raise TypeError(f"routing: got {type(routing).__name__}, wanted this layer's tk.nn.Routing")
        with no_grad():
            ends, dtype = routing.expert_offset, self.corr_bias.dtype
            shortfall = ends[-1] - (ends - pad(ends[:-1], (1, 0))) * len(ends)
            self.corr_bias += check_number("rate", rate, least=0) * shortfall.clamp(-1, 1).astype(dtype)


def _run_experts(weights: dict[str, Any], rows: Tensor, product: dropless.Product) -> Tensor:
    def layer(name: str) -> Any:
        matrices, bias = weights[f"{name}_weight"], weights.get(f"{name}_bias")
        return None if matrices is None else lambda x: product(x, matrices, bias)

    return two_layers(rows, layer("gate"), layer("up"), layer("down"))
