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
from toolkit.core.reshard import move
from toolkit.core.rules import rule
from toolkit.core.tape import setting
from toolkit.core.tensor import Tensor
from toolkit.models.attention import Attention, LatentAttention, Projection, Sequences, make_norm
from toolkit.models.config import DecoderConfig
from toolkit.models.generation import stream_tokens
from toolkit.nn.initial import Initializer
from toolkit.nn.kv_cache import KVCache
from toolkit.nn.language_model import LanguageModel, is_bare_head, prompt_of
from toolkit.nn.layers import Embedding, LayerNorm, Linear, RMSNorm
from toolkit.nn.mlp import MLP
from toolkit.nn.module import Module, runs_plainly, zigzag
from toolkit.nn.moe import MoE, Routing
from toolkit.nn.routers import TopK
from toolkit.nn.stream import Stream, through_blocks
from toolkit.ops.elementwise.logic import where
from toolkit.ops.loss.padded_logits.op import needs_padding, padded_cross_entropy
from toolkit.ops.moe.assign.op import assign_op
from toolkit.sharding import Replicate, Shard, Spec

MAX_WHOLE_LOGITS = 2**26
"""Up to here `loss` makes the logits whole, which saves a product."""
ROOM_BESIDE_ACTIVATIONS = 8
"""It does for so many times more, if a token's logits and their gradient are less than the blocks save for it."""
SAVED_PER_LAYER = 16  # widths, for each token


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
        return self._extend(Stream(x), sequences, routings).total()

    def _extend(self, stream: Stream, sequences: Sequences, routings: list[Routing] | None) -> Stream:
        if self.config.norm_placement == "post":
            x = stream.total()
            x = self._added(self.attention(x, sequences), x).normalised(self.attention_norm)[0]
            return Stream(self._added(self._feed(x, routings), x).normalised(self.feed_forward_norm)[0])
        normalised, x = stream.normalised(self.attention_norm)
        stream = self._added(self.attention(normalised, sequences), x, self.attention_out_norm)
        normalised, x = stream.normalised(self.feed_forward_norm)
        return self._added(self._feed(normalised, routings), x, self.feed_forward_out_norm)

    def _count_dropouts(self) -> int:
        config, is_ours = self.config, type(self.attention) in (Attention, LatentAttention)
        in_attention = is_ours and self.attention.training and config.attention_dropout > 0
        return 2 * (self.training and config.residual_dropout > 0) + in_attention

    def _feed(self, x: Tensor, routings: list[Routing] | None) -> Tensor:
        if routings is None or not isinstance(self.feed_forward, MoE):
            return self.feed_forward(x)
        out, routing = self.feed_forward(x, return_routing=True)
        routings.append(routing)
        return out

    def _added(self, out: Tensor, x: Tensor, norm: Module | None = None) -> Stream:
        return Stream(out if norm is None else norm(out), x, self.config.residual_dropout if self.training else 0.0)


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
        self.model_type: str | None = None
        """Its family, as in config.json, if it came from one."""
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
        _, ids, positions, segment_ids = as_tensors(self._any_tensor(), ids, positions, segment_ids)
        check_shape("ids", ids, "batch", "length")
        if cache is not None:
            self._check_cache(cache, segment_ids)
            positions = cache.positions(ids.shape[1]) if positions is None else positions
        x, sequences = self._embedded(self._placed("ids", ids), positions), Sequences(positions, segment_ids, cache)
        stream = Stream(x, None, self.config.embedding_dropout if self.training else 0.0)
        x = through_blocks(stream, self.blocks, Block, self.config.recompute, self.norm, sequences, routings)
        if cache is not None:
            cache.advance(ids.shape[1])
        return self._placed("final", x)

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
            x = move(x, x.spec.reduced(), "embedding", "each device has a part of the table")  # once, for both uses
            x = where((ids == config.padding_idx).unsqueeze(2), x.detach(), x)
        if self.positions is not None and positions is not None:
            x = x + ops.embedding(positions, self._used("positions"))
        elif self.positions is not None:
            if ids.shape[1] > config.context:
                raise ValueError(f"ids: got {ids.shape[1]} positions, wanted at most context = {config.context}")
            table = self._used("positions")
            x = x + (table if ids.shape[1] == len(table) else table[: ids.shape[1]])
        return x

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
        given = {"routings": found if config.experts else None, "positions": positions, "segment_ids": segment_ids}
        has_own_logits = getattr(self.logits, "__func__", None) is not Decoder.logits
        if not runs_plainly(self, Decoder) or has_own_logits or (self.head is not None and not is_bare_head(self.head)):
            loss = ops.cross_entropy(
                self(ids, **{name: each for name, each in given.items() if each is not None}), labels
            )
        else:
            loss = self._plain_loss(ids, labels, positions, segment_ids, found, keeps_order=routings is not None)
        if routings is not None:
            routings += found or []
        return loss + self._aux_loss(found) * config.aux_loss_weight if found and is_balanced else loss

    def _plain_loss(
        self, ids: Any, labels: Any, positions: Any, segment_ids: Any, found: list[Routing] | None, keeps_order: bool
    ) -> Tensor:
        _, ids, labels, positions, segment_ids = as_tensors(self._any_tensor(), ids, labels, positions, segment_ids)
        check_shape("ids", ids, "batch", "length")
        by_token = [each for each in (labels, positions, segment_ids) if each is not None]
        can_permute = (
            not keeps_order and self._is_by_token() and all(each.shape[-1:] == ids.shape[1:] for each in by_token)
        )
        order = self._ring_order(ids.shape[1], _KINDS) if can_permute else None
        if order is not None:
            ids, labels, segment_ids = (
                None if each is None else each[..., order] for each in (ids, labels, segment_ids)
            )
            positions = order if positions is None else positions[..., order]
        with setting(zigzag, order is not None):
            hidden = self.hidden_states(ids, None, found, positions=positions, segment_ids=segment_ids)
        output = self.head or self.tokens
        if not self._has_room_for_logits(hidden):
            return ops.linear_cross_entropy(hidden, output._used("weight"), labels)
        if needs_padding(output.weight) and not output._splits("weight", 0):
            return padded_cross_entropy(hidden, output._used("weight"), labels)
        return ops.cross_entropy(self.logits(hidden), labels)

    def _is_by_token(self) -> bool:
        """Whether nothing but attention depends on the order of the tokens. Dropout's bits and a capacity do."""
        config = self.config
        drops = self.training and (config.embedding_dropout or config.residual_dropout)
        routes_alone = config.capacity_factor is None and (config.router is None or type(config.router) is TopK)
        return not drops and config.window is None and (routes_alone or not config.experts)

    def _any_tensor(self) -> Tensor:
        """For the device. The token table may be wrapped in a layer of the user's."""
        return self.tokens.weight if type(self.tokens) is Embedding else self._slots()[0].tensor

    def _has_room_for_logits(self, hidden: Tensor) -> bool:
        config, limit = self.config, MAX_WHOLE_LOGITS
        saved = SAVED_PER_LAYER * config.layers * config.width if hidden.requires_grad and not config.recompute else 0
        if 2 * config.vocabulary <= saved:
            limit *= ROOM_BESIDE_ACTIVATIONS
        return hidden.size // config.width * config.vocabulary <= limit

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
        config = self.config
        sizes = batch, capacity, config.key_heads, config.key_size
        caches = [self._cache_for(block.attention.out.weight, sizes) for block in self.blocks]
        cache = caches[0]
        cache.keys, cache.values = [each.keys[0] for each in caches], [each.values[0] for each in caches]
        return cache

    def _cache_for(self, weight: Tensor, sizes: tuple[int, int, int, int]) -> KVCache:
        """One layer's, on the mesh or the stage of its output weight."""
        config, placements = self.config, None
        if mesh := weight.mesh:
            by_ids = self._constraints["ids"].placements if "ids" in self._constraints else {}
            is_by_head = [
                each == Shard(1) and name not in weight._sliced
                for name, each in zip(mesh.axis_names, weight.placements, strict=True)
            ]
            wanted = [
                Shard(0) if by_ids.get(name) == Shard(0) else Shard(2) if by_head else Replicate()
                for name, by_head in zip(mesh.axis_names, is_by_head, strict=True)
            ]
            shapes = (sizes[0], 1, config.heads, sizes[3]), sizes
            q, k = (Spec.from_placements(shape, mesh, wanted) for shape in shapes)
            placements = rule("attention").forward(q, k, k).inputs[1].placements  # type: ignore[union-attr]
        return KVCache(1, *sizes, config.value_size, weight.dtype, weight.device, mesh, placements)

    def stream(self, ids: Any, count: int, temperature: float = 0.0, seed: int = 0) -> Iterator[np.ndarray]:
        """The new tokens of `generate` as they come, each as [batch, 1]."""
        return stream_tokens(self, prompt_of(ids, count, temperature), count, temperature, seed)

    def generate(self, ids: Any, count: int, temperature: float = 0.0, seed: int = 0) -> np.ndarray:
        """`ids` [batch, length] followed by `count` new tokens: the likeliest, or drawn at a `temperature`.

        It runs in evaluation mode, and replays a graph. At the end of the context, it keeps the later half.
        """
        return np.concatenate([np.asarray(ids), *self.stream(ids, count, temperature, seed)], axis=1)


_KINDS = (Decoder, Block, Attention, LatentAttention, Projection, MLP, MoE, Embedding, LayerNorm, RMSNorm, Linear)
