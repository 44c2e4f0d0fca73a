"""Llama: RMSNorm, rope, grouped-query attention and SwiGLU. The families with experts build on it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from toolkit.models.config import DecoderConfig
from toolkit.models.settings import Settings
from toolkit.models.weights import Stored, as_matrix
from toolkit.parallel import Colwise, Expert, Rowwise, Vocabulary
from toolkit.sharding import Shard

_PROJECTIONS = ("gate", "up", "down")
NAMES = {
    "tokens": "embed_tokens",
    "norm": "norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.out": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.router": "mlp.gate.weight",
    **{f"attention.{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"feed_forward.{each}": f"mlp.{each}_proj" for each in _PROJECTIONS},
    **{f"feed_forward.shared.{each}": f"mlp.shared_experts.{each}_proj" for each in _PROJECTIONS},
    **{f"feed_forward.{each}_weight": f"mlp.experts.{{}}.{each}_proj.weight" for each in _PROJECTIONS},
}
"""Of our layers, and of the parameters of `MoE` itself."""


class Defaults(NamedTuple):
    """A family's, in transformers."""

    vocabulary: int = 32000
    width: int = 4096
    hidden: int = 11008
    layers: int = 32
    heads: int = 32
    kv_heads: int | None = None
    context: int = 2048
    epsilon: float = 1e-6
    theta: float = 10000.0
    tie_embeddings: bool = False
    padding_idx: int | None = None


def shared_settings(settings: Settings, defaults: Defaults) -> dict[str, Any]:
    settings.one_of("hidden_act", "silu", "swish")
    vocabulary, padding = (
        settings.size("vocab_size", defaults.vocabulary),
        settings.optional("pad_token_id", defaults.padding_idx),
    )
    context = settings.size("max_position_embeddings", defaults.context)
    return {
        "vocabulary": vocabulary,
        "context": context,
        "width": settings.size("hidden_size", defaults.width),
        "hidden": settings.size("intermediate_size", defaults.hidden),
        "layers": settings.size("num_hidden_layers", defaults.layers),
        "heads": settings.size("num_attention_heads", defaults.heads),
        "kv_heads": settings.optional_size("num_key_value_heads", defaults.kv_heads),
        "head_size": settings.optional_size("head_dim"),
        "epsilon": settings.number("rms_norm_eps", defaults.epsilon),
        "tie_embeddings": settings.flag("tie_word_embeddings", defaults.tie_embeddings),
        "padding_idx": padding + vocabulary if isinstance(padding, int) and padding < 0 else padding,
        "attention_dropout": settings.number("attention_dropout", 0.0),
        "init_std": settings.number("initializer_range", 0.02),
        **settings.rope(defaults.theta, context),
    }


def aux_loss_settings(settings: Settings) -> dict[str, Any]:
    """transformers adds its balancing loss only with `output_router_logits`."""
    weight = settings.number("router_aux_loss_coef", 0.001) * settings.flag("output_router_logits", False)
    return {"aux_loss_weight": weight, "pooled_aux_loss": True}


def read_config(settings: Settings) -> DecoderConfig:
    settings.one_of("rope_interleaved", False)
    biases: dict[str, Any] = {name: settings.flag(name, False) for name in ("attention_bias", "mlp_bias")}
    return DecoderConfig(**shared_settings(settings, Defaults()) | biases)


def stored_as(
    config: DecoderConfig, name: str, shape: tuple[int, ...], names: Mapping[str, str] = NAMES
) -> Stored | list[Stored]:
    """Matrices are stored as [out, in], which for `MoE` is the transpose of ours."""
    block = ""
    if name.startswith("blocks."):
        _, index, name = name.split(".", 2)
        block = f"layers.{index}."
    if name in names and len(shape) == 3:
        return [Stored(block + names[name].format(expert), shape[:0:-1], np.transpose) for expert in range(shape[0])]
    if name in names:
        return Stored(block + names[name], shape[::-1], np.transpose)
    layer, _, kind = name.rpartition(".")
    if kind == "bias":
        shape = (math.prod(shape),)
    elif len(shape) == 3:
        shape = as_matrix(shape, 1 if layer == "attention.out" else 2)
    return Stored(f"{block}{names[layer]}.{kind}", shape)


def plan(config: DecoderConfig, tp: str, ep: str) -> dict[str, Any]:
    return table_plan(config, tp) | attention_plan(tp) | feed_forward_plan(config, tp, ep)


def table_plan(config: DecoderConfig, tp: str) -> dict[str, Any]:
    return {"tokens" if config.tie_embeddings else "{tokens,head}": Vocabulary(tp)}


def attention_plan(tp: str) -> dict[str, Any]:
    return {"blocks.*.attention.{q,k,v}": Colwise(tp), "blocks.*.attention.out": Rowwise(tp)}


def feed_forward_plan(config: DecoderConfig, tp: str, ep: str) -> dict[str, Any]:
    """For SwiGLU layers, dense or with experts. An expert's matrices are [experts, inputs, outputs]."""
    sparse = [layer for layer in range(config.layers) if config.has_experts(layer)]
    found: dict[str, Any] = {}
    if len(sparse) < config.layers:
        found |= {"blocks.*.feed_forward.{gate,up}": Colwise(tp), "blocks.*.feed_forward.down": Rowwise(tp)}
    if sparse:
        blocks = "*" if len(sparse) == config.layers else f"{{{','.join(map(str, sparse))}}}"
        found[f"blocks.{blocks}.feed_forward"] = Expert(ep)
        found["blocks.*.feed_forward.{gate,up}_weight"] = Colwise(tp)
        found["blocks.*.feed_forward.down_weight"] = Rowwise(tp)
    if sparse and config.shared_hidden:  # its partial sums are reduced together with the experts'
        found["blocks.*.feed_forward.shared.{gate,up}"] = Colwise(tp)
        found["blocks.*.feed_forward.shared.down.weight"] = {tp: Shard(1)}
    return found
