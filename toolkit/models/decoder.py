"""A decoder-only transformer, in the forms that today's models take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from toolkit import ops
from toolkit.core.arguments import check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.rules import rule
from toolkit.core.tensor import Tensor
from toolkit.models.attention import Attention, LatentAttention, Sequences, make_norm
from toolkit.models.config import DecoderConfig
from toolkit.models.generation import stream_tokens
from toolkit.nn.initial import Initializer
from toolkit.nn.kv_cache import KVCache
from toolkit.nn.language_model import LanguageModel, prompt_of
from toolkit.nn.layers import Embedding, Linear, RMSNorm
from toolkit.nn.mlp import MLP
from toolkit.nn.module import Module
from toolkit.nn.moe import MoE, Routing
from toolkit.ops.elementwise.logic import where
from toolkit.ops.moe.assign.op import assign_op
from toolkit.program.recompute import recompute
from toolkit.sharding import Replicate, Shard, Spec

MAX_WHOLE_LOGITS = 2**26
"""Up to here `loss` makes the logits whole, which saves a product."""


class Block(Module):
    """Attention, then a feed-forward layer. Each adds to the stream."""

    def __init__(self, config: DecoderConfig, layer: int, dtype: Any, device: str | None) -> None:
        self.config, width, std = config, config.width, config.init_std
        self.attention_norm = make_norm(config, width, dtype, device)
        self.attention = (LatentAttention if config.latent else Attention)(config, layer, dtype, device)
        self.feed_forward_norm = make_norm(config, width, dtype, device)
        self.feed_forward: MLP | MoE
        if config.has_experts(layer):
            sizes = width, config.expert_hidden or config.inner_width, config.experts, config.k
            self.feed_forward = MoE(
                *(*sizes, config.capacity_factor, config.groups, config.corr_bias, dtype, device),
                router=config.router,
                activation=config.activation,
                shared_hidden=config.shared_hidden,
                max_imbalance=config.max_imbalance,
                std=std,
            )
        else:
            self.feed_forward = MLP(width, config.inner_width, config.activation, config.mlp_bias, dtype, device, std)
        self.attention_out_norm, self.feed_forward_out_norm = (
            make_norm(config, width, dtype, device) if config.norm_placement == "sandwich" else None for _ in range(2)
        )

    def forward(self, x: Tensor, sequences: Sequences, routings: list[Routing] | None = None) -> Tensor:
        if self.config.norm_placement == "post":
            x = _add_and_norm(self.attention_norm, self._update(self.attention(x, sequences)), x)[0]
            return _add_and_norm(self.feed_forward_norm, self._update(self._feed(x, routings)), x)[0]
        update = self._update(self.attention(self.attention_norm(x), sequences), self.attention_out_norm)
        normalised, x = _add_and_norm(self.feed_forward_norm, update, x)
        return x + self._update(self._feed(normalised, routings), self.feed_forward_out_norm)

    def _feed(self, x: Tensor, routings: list[Routing] | None) -> Tensor:
        if routings is None or not isinstance(self.feed_forward, MoE):
            return self.feed_forward(x)
        out, routing = self.feed_forward(x, return_routing=True)
        routings.append(routing)
        return out

    def _update(self, out: Tensor, norm: Module | None = None) -> Tensor:
        return ops.dropout(out if norm is None else norm(out), self.config.residual_dropout, self.training)


def _add_and_norm(norm: Module, update: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A hook expects a norm's plain input and output, so a norm that has one is not fused."""
    if type(norm) is RMSNorm and not norm._hooks:
        return norm(x, update)
    summed = x + update
    return norm(summed), summed


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


class Decoder(LanguageModel):
    """Maps token ids [batch, length] to logits [batch, length, vocabulary].

    For packed sequences, give `segment_ids` [batch, length], and `positions` that start again in each sequence.
    A list passed as `routings` receives each MoE layer's `Routing`.
    """

    def __init__(self, config: DecoderConfig, dtype: Any = None, device: str | None = None) -> None:
        if not isinstance(config, DecoderConfig):
            raise TypeError(f"config: got {type(config).__name__}, wanted a tk.models.DecoderConfig")
        self.config, width, std = config, config.width, config.init_std
        self.tokens = Embedding(config.vocabulary, width, dtype=dtype, device=device, std=std)
        is_learned = config.positions == "learned"
        self.positions = Initializer(dtype, device).normal(config.context, width, std=std) if is_learned else None
        self.blocks = [Block(config, layer, dtype, device) for layer in range(config.layers)]
        self.norm = None if config.norm_placement == "post" else make_norm(config, width, dtype, device)
        self.head = None if config.tie_embeddings else Linear(width, config.vocabulary, False, dtype, device, std)

    def forward(
        self,
        ids: Any,
        cache: KVCache | None = None,
        routings: list[Routing] | None = None,
        *,
        positions: Any = None,
        segment_ids: Any = None,
    ) -> Tensor:
        """To decode, pass what `new_cache` gives, under `tk.no_grad()`, and each time only the new ids."""
        return self.logits(self.hidden_states(ids, cache, routings, positions=positions, segment_ids=segment_ids))

    def hidden_states(
        self,
        ids: Any,
        cache: KVCache | None = None,
        routings: list[Routing] | None = None,
        *,
        positions: Any = None,
        segment_ids: Any = None,
    ) -> Tensor:
        """[batch, length, width]: what `logits` reads."""
        _, ids, positions, segment_ids = as_tensors(self.tokens.weight, ids, positions, segment_ids)
        check_shape("ids", ids, "batch", "length")
        if cache is not None:
            self._check_cache(cache, segment_ids)
            positions = cache.positions(ids.shape[1]) if positions is None else positions
        x, sequences = self._embedded(self._placed("ids", ids), positions), Sequences(positions, segment_ids, cache)
        for block in self.blocks:
            x = (recompute(block) if self.config.recompute else block)(x, sequences, routings)
        if cache is not None:
            cache.advance(ids.shape[1])
        return self._placed("final", x if self.norm is None else self.norm(x))

    def _check_cache(self, cache: KVCache, segment_ids: Tensor | None) -> None:
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache: got {type(cache).__name__}, wanted what model.new_cache(batch, capacity) gives")
        if segment_ids is not None:
            raise ValueError("segment_ids: a cache holds one sequence for each of the batch, so give one or the other")
        if self.training and self.config.attention_dropout:
            raise ValueError("cache: attention through it has no dropout; call model.eval() first")

    def _embedded(self, ids: Tensor, positions: Tensor | None) -> Tensor:
        config, x = self.config, self._placed("embedded", self.tokens(ids))
        if config.padding_idx is not None and x.requires_grad:
            x = where((ids == config.padding_idx).unsqueeze(2), x.detach(), x)
        if self.positions is not None and positions is not None:
            x = x + ops.embedding(positions, self._used("positions"))
        elif self.positions is not None:
            if ids.shape[1] > config.context:
                raise ValueError(f"ids: got {ids.shape[1]} positions, wanted at most context = {config.context}")
            x = x + self._used("positions")[: ids.shape[1]]
        return ops.dropout(x, config.embedding_dropout, self.training)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden) if self.head else ops.matmul(hidden, self.tokens._used("weight"), transpose_b=True)

    def loss(
        self,
        ids: Any,
        labels: Any,
        routings: list[Routing] | None = None,
        *,
        positions: Any = None,
        segment_ids: Any = None,
    ) -> Tensor:
        """The mean cross-entropy; in training, plus the MoE layers' weighted auxiliary loss.

        ``labels[b, i]`` is the token that should follow ``ids[b, i]``, or -100 for none: nothing is shifted here.
        """
        config = self.config
        is_balanced = self.training and config.aux_loss_weight != 0
        found: list[Routing] | None = [] if is_balanced or routings is not None else None
        hidden = self.hidden_states(ids, None, found, positions=positions, segment_ids=segment_ids)
        if hidden.size // config.width * config.vocabulary <= MAX_WHOLE_LOGITS or (self.head and self.head._hooks):
            loss = ops.cross_entropy(self.logits(hidden), labels)
        else:
            loss = ops.linear_cross_entropy(hidden, (self.head or self.tokens)._used("weight"), labels)
        if routings is not None:
            routings += found or []
        return loss + self._aux_loss(found) * config.aux_loss_weight if found and is_balanced else loss

    def _aux_loss(self, routings: list[Routing]) -> Tensor:
        config, layers = self.config, len(routings)
        if not config.pooled_aux_loss:
            return _total(routing.aux_loss for routing in routings) / layers
        gates, offsets = _total(each.gates for each in routings), (each.expert_offset for each in routings)
        if config.corr_bias:  # transformers counts the choices that the gates alone would make
            choices = (each.gates.detach().topk(config.k).indices for each in routings)
            offsets = (assign_op(each, experts=config.experts)[2][0].cumsum(0) for each in choices)
        return ops.moe_aux_loss(gates, _total(offsets)) / layers**2

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        """Room for `capacity` tokens, placed as attention wants its keys."""
        config, weight = self.config, self.blocks[0].attention.out._used("weight")
        sizes = batch, capacity, config.key_heads, config.key_size
        placements = None
        if mesh := weight.mesh:
            by_batch = self._constraints["ids"][1] if "ids" in self._constraints else {}
            wanted = [
                by_batch.get(dim, Shard(2) if each == Shard(1) else Replicate())
                for dim, each in enumerate(weight.placements)
            ]
            q, k = (Spec.from_placements(shape, mesh, wanted) for shape in [(batch, 1, config.heads, sizes[3]), sizes])
            placements = rule("attention").forward(q, k, k).inputs[1].placements  # type: ignore[union-attr]
        return KVCache(config.layers, *sizes, config.value_size, weight.dtype, weight.device, mesh, placements)

    def stream(self, ids: Any, count: int, temperature: float = 0.0, seed: int = 0) -> Iterator[np.ndarray]:
        """The new tokens of `generate` as they come, each as [batch, 1]."""
        return stream_tokens(self, prompt_of(ids, count, temperature), count, temperature, seed)

    def generate(self, ids: Any, count: int, temperature: float = 0.0, seed: int = 0) -> np.ndarray:
        """`ids` [batch, length] followed by `count` new tokens: the likeliest, or drawn at a `temperature`.

        It runs in evaluation mode, and replays a graph. At the end of the context, it keeps the later half.
        """
        return np.concatenate([np.asarray(ids), *self.stream(ids, count, temperature, seed)], axis=1)
