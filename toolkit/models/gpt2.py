"""GPT-2: layer norm, learned positions, GELU and biases."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from toolkit.models import llama
from toolkit.models.config import DecoderConfig
from toolkit.models.settings import Settings
from toolkit.models.weights import Stored, as_matrix
from toolkit.parallel import Colwise, Rowwise

_NAMES = {
    "tokens": "wte",
    "norm": "ln_f",
    "head": "lm_head",
    "attention_norm": "ln_1",
    "attention.out": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


def read_config(settings: Settings) -> DecoderConfig:
    settings.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh")
    settings.one_of("scale_attn_by_inverse_layer_idx", False)
    settings.one_of("n_special", 0)
    for name in "n_ctx", "predict_special_tokens", "reorder_and_upcast_attn":  # our scores are always float32
        settings.optional(name)
    return DecoderConfig(
        vocabulary=settings.size("vocab_size", 50257),
        context=settings.size("n_positions", 1024),
        width=settings.size("n_embd", 768),
        layers=settings.size("n_layer", 12),
        heads=settings.size("n_head", 12),
        hidden=settings.optional_size("n_inner"),
        tie_embeddings=settings.flag("tie_word_embeddings", True),
        norm="layer",
        epsilon=settings.number("layer_norm_epsilon", 1e-5),
        positions="learned",
        attention_scale=None if settings.flag("scale_attn_weights", True) else 1.0,
        attention_bias=True,
        activation="gelu",
        mlp_bias=True,
        embedding_dropout=settings.number("embd_pdrop", 0.1),
        attention_dropout=settings.number("attn_pdrop", 0.1),
        residual_dropout=settings.number("resid_pdrop", 0.1),
        init_std=settings.number("initializer_range", 0.02),
    )


def stored_as(config: DecoderConfig, name: str, shape: tuple[int, ...]) -> Stored:
    """A block's matrices are stored as [in, out], with q, k and v side by side."""
    if name == "positions":
        return Stored("wpe.weight", shape)
    block = ""
    if name.startswith("blocks."):
        _, index, name = name.split(".", 2)
        block = f"h.{index}."
    layer, _, kind = name.rpartition(".")
    if layer not in _NAMES:
        third, sizes = "qkv".index(layer[-1]), (*shape[2:], 3 * math.prod(shape[:2]))
        return Stored(f"{block}attn.c_attn.{kind}", sizes, lambda joined: np.split(joined, 3, axis=-1)[third].T)
    if block and len(shape) > 1:
        return Stored(f"{block}{_NAMES[layer]}.{kind}", as_matrix(shape, 1)[::-1], np.transpose)
    return Stored(f"{block}{_NAMES[layer]}.{kind}", shape)


def plan(config: DecoderConfig, tp: str, ep: str) -> dict[str, Any]:
    feed_forward = {"blocks.*.feed_forward.up": Colwise(tp), "blocks.*.feed_forward.down": Rowwise(tp)}
    return llama.table_plan(config, tp) | llama.attention_plan(tp) | feed_forward
