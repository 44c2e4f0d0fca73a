"""Runs experts on packed rows: one grouped product for each layer, and an uneven all-to-all each way."""

from __future__ import annotations

import math
from collections.abc import Callable

from toolkit.core.exchange import exchange_rows
from toolkit.core.reshard import move
from toolkit.core.tensor import Tensor
from toolkit.ops.matmul.grouped.op import grouped_matmul_op
from toolkit.sharding import Shard
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.spec import replicated

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From rows, the experts' weights and their biases."""


def token_shards(tokens: Tensor) -> int:
    return math.prod(tokens.spec.mesh.shape[dim] for dim in tokens.spec.splits[0])


def expert_axis(weights: Tensor) -> int | None:
    """The mesh axis that splits the experts, if exactly one does."""
    dims = [dim for dim in weights.spec.splits[0] if weights.spec.mesh.shape[dim] > 1]
    return dims[0] if len(dims) == 1 else None


def split_over_experts(tokens: Tensor, weights: Tensor) -> Tensor:
    """Tokens that all the experts' devices hold are shared out among them, if that comes out even."""
    dim, mesh = expert_axis(weights), weights.spec.mesh
    spec = tokens.spec if tokens.mesh else replicated(tokens.shape, mesh)
    if dim is None or dim in spec.splits[0] or len(tokens) % (token_shards(tokens) * mesh.shape[dim]):
        return tokens
    return move(tokens, spec.placed(dim, Shard(0)), "MoE", "each of the experts' devices routes some tokens")


def run_experts(
    buffer: Tensor, counts: Tensor, dim: int | None, max_imbalance: float | None, experts: Callable[..., Tensor]
) -> Tensor:
    """``experts(rows, product)`` on a buffer [1, rows, width], whose groups have `counts` [groups, experts].

    If the tokens are not split over the experts' mesh axis `dim`, nothing is exchanged: each device computes the rows
    of its own experts, and the results are partial sums.
    """
    (groups, expert_count), (_, routed, width) = counts.shape, buffer.shape
    rows = buffer.reshape(groups, routed // groups, width)

    def product_by(counts: Tensor) -> Product:
        return lambda x, weights, bias: grouped_matmul_op(x, weights, counts, bias, routed=routed)

    if dim is None or dim not in rows.spec.splits[0] or groups != token_shards(rows):
        return experts(rows.reshape(groups, 1, *rows.shape[1:]), product_by(counts)).reshape(buffer.shape)

    mesh, devices = rows.spec.mesh, rows.spec.mesh.shape[dim]
    counts = move(counts, replicated(counts.shape, mesh), "MoE", "every device learns how many rows to expect")
    # A router may name one expert twice, so at worst every row goes to one device.
    room = math.ceil(rows.shape[1] * min(devices, max_imbalance or devices))
    route = Exchange(dim, rows.spec, room)
    inner = math.prod(mesh.shape[other] for other in rows.spec.splits[0] if other > dim)
    arriving = counts.reshape(-1, devices, inner, expert_count).sum(1).reshape(-1, expert_count)
    answers = experts(exchange_rows(rows, counts, route, False, "MoE"), product_by(arriving))
    return exchange_rows(answers, counts, route, True, "MoE").reshape(buffer.shape)
