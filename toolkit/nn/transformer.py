"""A GPT-2-style decoder, whose feed-forward layers may be mixtures of experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit import ops
from toolkit.core.arguments import check_integer, check_number, check_shape
from toolkit.core.tape import setting
from toolkit.core.tensor import Tensor
from toolkit.nn.initial import Initializer, check_sizes
from toolkit.nn.language_model import LanguageModel, choose_tokens, evaluation_of, is_bare_head, prompt_of
from toolkit.nn.layers import Embedding, LayerNorm, Linear
from toolkit.nn.mlp import MLP
from toolkit.nn.module import Module, on_device_of, runs_plainly, zigzag
from toolkit.nn.moe import MoE, Routing
from toolkit.nn.stream import Stream, through_blocks
from toolkit.ops.attention.op import packed_attention
from toolkit.ops.loss.padded_logits.op import needs_padding, padded_cross_entropy
from toolkit.ops.matmul.op import contract


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The sizes of a `Transformer`."""

    vocabulary: int = 256
    context: int = 64
    """The most tokens in a sequence."""
    width: int = 64
    layers: int = 2
    heads: int = 4
    hidden: int | None = None
    """The inner width of a feed-forward layer or an expert; by default 4 * width."""
    experts: int = 0
    """0 gives plain feed-forward layers; otherwise this and the next three go to `MoE`."""
    k: int = 2
    capacity_factor: float | None = 1.25
    groups: int | str = 1
    aux_loss_weight: float = 0.01
    dropout: float = 0.0
    epsilon: float = 1e-5
    tie_embeddings: bool = True
    """Whether the token table also gives the logits."""
    sparse_embeddings: bool = False
    """Whether the token lookup has a sparse gradient; a tied table's total is dense all the same."""
    recompute: bool = False
    """Whether each block saves only its input, and runs again in backward: see `tk.recompute`."""

    def __post_init__(self) -> None:
        check_sizes(vocabulary=self.vocabulary, context=self.context, width=self.width, layers=self.layers)
        check_sizes(heads=self.heads, hidden=self.inner_width)
        check_integer("experts", self.experts, least=0)
        check_number("dropout", self.dropout, 0, 1)
        if self.width % self.heads:
            raise ValueError(f"heads: got {self.heads}, wanted a divisor of width = {self.width}")

    @property
    def inner_width(self) -> int:
        return 4 * self.width if self.hidden is None else self.hidden


class SelfAttention(Module):
    """Causal attention. The weights keep heads as an axis of their own, so that a mesh can split it."""

    _tensor_axes = (("qkv_weight", 2), ("qkv_bias", 1), ("out_weight", 0))

    def __init__(self, config: TransformerConfig, dtype: Any, device: str | None) -> None:
        width, heads, make = config.width, config.heads, Initializer(dtype, device)
        self.dropout = config.dropout
        self.qkv_weight = make.normal(width, 3, heads, width // heads, std=(3 * width) ** -0.5)
        self.qkv_bias = make.constant(3, heads, width // heads)
        self.out_weight = make.normal(heads, width // heads, width, std=(6 * config.layers * width) ** -0.5)
        self.out_bias = make.constant(width)

    def forward(self, x: Tensor, cache: dict[Any, Any] | None = None) -> Tensor:
        qkv = contract(x, self._used("qkv_weight"), self._used("qkv_bias"))
        rate = self.dropout if self.training else 0.0
        if cache is None:
            mixed = packed_attention(qkv, causal=True, dropout_rate=rate)
        else:
            q, k, v = (qkv[:, :, part] for part in range(3))
            if self in cache:
                k, v = (ops.concatenate(pair, axis=1) for pair in zip(cache[self], (k, v), strict=True))
            cache[self] = (k, v)
            mixed = ops.attention(q, k, v, causal="last", dropout_rate=rate)
        return contract(mixed, self._used("out_weight"), self._used("out_bias"), inner_axes=2)


class FeedForward(MLP):
    def __init__(self, config: TransformerConfig, dtype: Any, device: str | None) -> None:
        super().__init__(config.width, config.inner_width, dtype=dtype, device=device)


class Block(Module):
    """Attention, then a feed-forward layer; each reads a normalised copy of the stream and adds to the stream."""

    def __init__(self, config: TransformerConfig, dtype: Any, device: str | None) -> None:
        self.dropout = config.dropout
        self.attention_norm = LayerNorm(config.width, config.epsilon, dtype, device)
        self.attention = SelfAttention(config, dtype, device)
        self.feed_forward_norm = LayerNorm(config.width, config.epsilon, dtype, device)
        routing = (config.experts, config.k, config.capacity_factor, config.groups)
        self.feed_forward = (
            MoE(config.width, config.inner_width, *routing, dtype=dtype, device=device)
            if config.experts
            else FeedForward(config, dtype, device)
        )

    def forward(self, x: Tensor, cache: dict[Any, Any] | None = None, routings: list[Routing] | None = None) -> Tensor:
        return self._extend(Stream(x), cache, routings).total()

    def _extend(self, stream: Stream, cache: dict[Any, Any] | None, routings: list[Routing] | None) -> Stream:
        rate = self.dropout if self.training else 0.0
        normalised, x = stream.normalised(self.attention_norm)
        normalised, x = Stream(self.attention(normalised, cache), x, rate).normalised(self.feed_forward_norm)
        if routings is not None and isinstance(self.feed_forward, MoE):
            update, routing = self.feed_forward(normalised, return_routing=True)
            routings.append(routing)
        else:
            update = self.feed_forward(normalised)
        return Stream(update, x, rate)

    def _count_dropouts(self) -> int:
        in_attention = type(self.attention) is SelfAttention and self.attention.training and self.attention.dropout > 0
        return 2 * (self.training and self.dropout > 0) + in_attention


class Transformer(LanguageModel):
    """Maps token ids [batch, length] to logits [batch, length, vocabulary]."""

    def __init__(self, config: TransformerConfig, dtype: Any = None, device: str | None = None) -> None:
        if not isinstance(config, TransformerConfig):
            raise TypeError(f"config: got {config!r}, wanted a tk.nn.TransformerConfig")
        self.config = config
        # Rows of about unit length; much shorter ones are drowned by what the first block adds.
        sizes, std = (config.vocabulary, config.width), config.width**-0.5
        self.tokens = Embedding(*sizes, sparse=config.sparse_embeddings, dtype=dtype, device=device, std=std)
        self.positions = Initializer(dtype, device).normal(config.context, config.width, std=std)
        self.blocks = [Block(config, dtype, device) for _ in range(config.layers)]
        self.norm = LayerNorm(config.width, config.epsilon, dtype, device)
        self.head = None if config.tie_embeddings else Linear(*sizes[::-1], bias=False, dtype=dtype, device=device)

    def forward(self, ids: Any, cache: dict[Any, Any] | None = None, routings: list[Routing] | None = None) -> Tensor:
        """To decode, pass an empty dict as `cache`, and then the same dict with only the new ids.

        A list passed as `routings` receives each MoE layer's `Routing`.
        """
        return self._logits(self._hidden_states(ids, cache, routings))

    def _hidden_states(
        self, ids: Any, cache: dict[Any, Any] | None, routings: list[Routing] | None, order: np.ndarray | None = None
    ) -> Tensor:
        """With an `order`, the tokens have been permuted by it."""
        ids = on_device_of(self.positions, ids)
        check_shape("ids", ids, "batch", "length")
        start = cache.get("length", 0) if cache else 0
        stop = start + ids.shape[1]
        if stop > self.config.context:
            raise ValueError(f"ids: got {stop} positions, wanted at most context = {self.config.context}")
        rows = self.tokens(self._placed("ids", ids))
        positions = self._used("positions")
        if order is not None:
            positions = ops.embedding(order, positions)
        elif ids.shape[1] != len(positions):
            positions = positions[start:stop]
        x = self._placed("embedded", rows) + positions
        stream = Stream(x, None, self.config.dropout if self.training else 0.0)
        x = through_blocks(stream, self.blocks, Block, self.config.recompute, self.norm, cache, routings)
        if cache is not None:
            cache["length"] = stop
        return self._placed("final", x)

    def _logits(self, x: Tensor) -> Tensor:
        return self.head(x) if self.head else ops.matmul(x, self.tokens._used("weight"), transpose_b=True)

    def loss(self, ids: Any, labels: Any, routings: list[Routing] | None = None) -> Tensor:
        """The mean cross-entropy; in training, plus the weighted mean of the MoE layers' auxiliary losses."""
        found: list[Routing] = []
        output = self.head or self.tokens
        is_plain = runs_plainly(self, Transformer) and (self.head is None or is_bare_head(self.head))
        ids, labels = on_device_of(self.positions, ids), on_device_of(self.positions, labels)
        is_by_token = is_plain and not self.config.experts and not (self.training and self.config.dropout)
        order = (
            self._ring_order(ids.shape[1], _KINDS)
            if is_by_token and ids.ndim == 2 and ids.shape == labels.shape
            else None
        )
        if order is not None:
            with setting(zigzag, True):
                loss = ops.cross_entropy(
                    self._logits(self._hidden_states(ids[:, order], None, None, order)), labels[:, order]
                )
        elif is_plain and needs_padding(output.weight) and not output._splits("weight", 0):
            loss = padded_cross_entropy(self._hidden_states(ids, None, found), output._used("weight"), labels)
        else:
            loss = ops.cross_entropy(self(ids, routings=found), labels)
        if routings is not None:
            routings += found
        if found and self.training:
            balance = sum((routing.aux_loss for routing in found[1:]), found[0].aux_loss)
            loss = loss + balance * (self.config.aux_loss_weight / len(found))
        return loss

    def generate(self, ids: Any, count: int, temperature: float = 0.0, seed: int = 0) -> np.ndarray:
        """`ids` [batch, length] followed by `count` new tokens: the likeliest, or drawn at a `temperature`.

        It runs in evaluation mode through the key-value cache. At the end of the context, it keeps the later half.
        """
        tokens, generator, context = (
            prompt_of(ids, count, temperature),
            np.random.default_rng(seed),
            self.config.context,
        )
        cache: dict[Any, Any] = {}
        fresh = tokens[:, -context:]
        with evaluation_of(self)():
            for _ in range(count):
                if cache.get("length") == context:
                    cache, fresh = {}, tokens[:, -max(context // 2, 1) :]
                fresh = choose_tokens(self(fresh, cache)[:, -1].numpy(), temperature, generator)
                tokens = np.concatenate([tokens, fresh], axis=1)
        return tokens


_KINDS = (Transformer, Block, SelfAttention, FeedForward, Embedding, LayerNorm, Linear)
