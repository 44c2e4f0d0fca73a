"""The settings of a `Decoder`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.core.arguments import check_integer, check_number
from toolkit.nn.initial import check_sizes
from toolkit.nn.mlp import ACTIVATIONS
from toolkit.nn.module import Module
from toolkit.nn.routers import Router
from toolkit.ops.attention.rope.frequencies import checked_scaling
from toolkit.ops.attention.shapes import LARGEST_HEAD_SIZE

_CHOICES = {
    "norm": ("rms", "layer"),
    "norm_placement": ("pre", "post", "sandwich"),
    "positions": ("rope", "learned", "none"),
    "activation": ACTIVATIONS,
}


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """DeepSeek's multi-head latent attention: keys and values come from one narrow vector for each token."""

    kv_rank: int
    rope_size: int
    """Of a head's `head_size`, the part that is turned by position. All heads share that part of the key."""
    value_size: int
    q_rank: int | None = None
    """Queries may come from a narrow vector too."""
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_sizes(kv_rank=self.kv_rank, rope_size=self.rope_size, q_rank=1 if self.q_rank is None else self.q_rank)
        check_integer("value_size", self.value_size, 1, LARGEST_HEAD_SIZE)


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """By default, a small Llama."""

    vocabulary: int = 256
    context: int = 64
    """The most tokens that learned positions cover, and that `generate` looks back."""
    width: int = 64
    layers: int = 2
    tie_embeddings: bool = True
    padding_idx: int | None = None
    """A token whose lookup passes no gradient to the table."""

    norm: str = "rms"
    """Or "layer"."""
    norm_placement: str = "pre"
    """For a layer f: "pre" is x + f(norm(x)), "post" is norm(x + f(x)), and "sandwich" is x + norm(f(norm(x)))."""
    qk_norm: bool = False
    """Whether each head's query and key are normalised, before they are turned."""
    epsilon: float = 1e-6

    positions: str = "rope"
    """Or "learned", or "none"."""
    rope_theta: float = 10000.0
    rope_interleaved: bool = False
    rope_scaling: Mapping[str, Any] | None = None

    heads: int = 4
    kv_heads: int | None = None
    """By default, `heads`."""
    head_size: int | None = None
    """By default, width / heads."""
    latent: LatentConfig | None = None
    window: int | None = None
    attention_scale: float | None = None
    attention_bias: bool = False

    hidden: int | None = None
    """The inner width of a dense layer; by default 4 * width."""
    activation: str = "swiglu"
    """Or "gelu"."""
    mlp_bias: bool = False

    experts: int = 0
    """0 gives dense layers alone. Otherwise this and the next eight go to `nn.MoE`."""
    k: int = 2
    expert_hidden: int | None = None
    """By default, `hidden`."""
    shared_hidden: int = 0
    router: Router | None = None
    corr_bias: bool = False
    capacity_factor: float | None = None
    groups: int | str = 1
    max_imbalance: float | None = None
    expert_layers: Sequence[int] | None = None
    """The blocks that have experts; by default all."""
    aux_loss_weight: float = 0.01
    pooled_aux_loss: bool = False
    """Whether the balancing loss is as in transformers: over all layers' tokens together, and k times as large."""

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    init_std: float = 0.02
    recompute: bool = False
    """Whether each block saves only its input, and runs again in backward: see `tk.recompute`."""

    def __post_init__(self) -> None:
        check_sizes(vocabulary=self.vocabulary, context=self.context, width=self.width, layers=self.layers)
        check_sizes(heads=self.heads, hidden=self.inner_width, window=1 if self.window is None else self.window)
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name}: got {getattr(self, name)!r}, wanted {' or '.join(map(repr, allowed))}")
        for name in "embedding_dropout", "attention_dropout", "residual_dropout":
            check_number(name, getattr(self, name), 0, 1)
        if not check_number("init_std", self.init_std) > 0:
            raise ValueError(f"init_std: got {self.init_std}, wanted a number above 0")
        if self.padding_idx is not None:
            check_integer("padding_idx", self.padding_idx, 0, self.vocabulary - 1)
        check_integer("experts", self.experts, least=0)
        for layer in self.expert_layers or ():
            check_integer("expert_layers", layer, 0, self.layers - 1)
            check_integer("experts", self.experts, least=1)
        if isinstance(self.router, Module):
            raise ValueError(
                "router: got a module, which all blocks would share; set each MoE layer's `choose` instead"
            )
        self._check_heads()

    def _check_heads(self) -> None:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"heads: got {self.heads}, wanted a divisor of width = {self.width}, or a head_size")
        check_integer("head_size", self.key_size, 1, LARGEST_HEAD_SIZE)
        if self.heads % check_integer("kv_heads", self.key_heads, least=1):
            raise ValueError(f"kv_heads: got {self.kv_heads}, wanted a divisor of heads = {self.heads}")
        turned = self.latent.rope_size if self.latent else self.key_size
        if self.positions == "rope" and turned % 2:
            raise ValueError(
                f"{'rope_size' if self.latent else 'head_size'}: got {turned}, wanted an even one for rope"
            )
        checked_scaling(self.rope_scaling)
        if self.latent and (self.key_heads != self.heads or turned >= self.key_size):
            raise ValueError("latent: wanted as many kv_heads as heads, and a rope_size below head_size")

    @property
    def inner_width(self) -> int:
        return 4 * self.width if self.hidden is None else self.hidden

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    @property
    def key_size(self) -> int:
        return self.width // self.heads if self.head_size is None else self.head_size

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.key_size

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and (self.expert_layers is None or layer in self.expert_layers)
