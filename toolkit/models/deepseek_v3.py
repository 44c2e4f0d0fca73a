"""DeepSeek-V3: latent attention, and a sigmoid router that is limited to some groups of experts."""

from __future__ import annotations

from typing import Any

from toolkit.models import llama
from toolkit.models.config import DecoderConfig, LatentConfig
from toolkit.models.settings import Settings
from toolkit.models.weights import Stored
from toolkit.nn.routers import TopK
from toolkit.ops.attention.rope.frequencies import yarn_gain
from toolkit.parallel import Colwise, Rowwise

_DEFAULTS = llama.Defaults(129280, 7168, 18432, 61, 128, 128, 4096)
_NAMES = llama.NAMES | {
    "attention.q_down": "self_attn.q_a_proj",
    "attention.q_down_norm": "self_attn.q_a_layernorm",
    "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_down_norm": "self_attn.kv_a_layernorm",
    "attention.kv": "self_attn.kv_b_proj",
    "feed_forward.corr_bias": "mlp.gate.e_score_correction_bias",
}


def read_config(settings: Settings) -> DecoderConfig:
    for name, only in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        settings.one_of(name, only)
    # The layers that predict further tokens are refused if a file has them. transformers has no balancing loss here.
    for name in "num_mtp_layers", "num_nextn_predict_layers", "output_router_logits":
        settings.optional(name)
    shared, hidden = llama.shared_settings(settings, _DEFAULTS), settings.size("moe_intermediate_size", 2048)
    latent = LatentConfig(
        q_rank=settings.optional_size("q_lora_rank", 1536),
        kv_rank=settings.size("kv_lora_rank", 512),
        rope_size=settings.size("qk_rope_head_dim", 64),
        value_size=settings.size("v_head_dim", 128),
    )
    size, scaling = settings.size("qk_nope_head_dim", 128) + latent.rope_size, shared["rope_scaling"]
    settings.one_of("qk_head_dim", size)
    settings.one_of("head_dim", latent.rope_size)
    shared["head_size"] = size
    return DecoderConfig(
        **shared,
        latent=latent,
        attention_scale=size**-0.5 * (yarn_gain(scaling, scaling.get("mscale_all_dim", 0)) ** 2 if scaling else 1),
        attention_bias=settings.flag("attention_bias", False),
        rope_interleaved=settings.flag("rope_interleave", True),
        experts=settings.size("n_routed_experts", 256),
        k=settings.size("num_experts_per_tok", 8),
        expert_hidden=hidden,
        shared_hidden=hidden * settings.size("n_shared_experts", 1, least=0),
        expert_layers=tuple(range(settings.size("first_k_dense_replace", 3, least=0), shared["layers"])),
        router=TopK(
            "sigmoid",
            normalize=settings.flag("norm_topk_prob", True),
            scale=settings.number("routed_scaling_factor", 2.5),
            expert_groups=settings.size("n_group", 8),
            top_groups=settings.size("topk_group", 4),
        ),
        corr_bias=True,
        aux_loss_weight=0.0,
    )


def stored_as(config: DecoderConfig, name: str, shape: tuple[int, ...]) -> Stored | list[Stored]:
    has_narrow_queries = config.latent and config.latent.q_rank
    return llama.stored_as(
        config, name, shape, _NAMES | ({"attention.q": "self_attn.q_b_proj"} if has_narrow_queries else {})
    )


def plan(config: DecoderConfig, tp: str, ep: str) -> dict[str, Any]:
    """The narrow projections stay whole: all heads share them."""
    attention = {"blocks.*.attention.{q,kv}": Colwise(tp), "blocks.*.attention.out": Rowwise(tp)}
    return llama.table_plan(config, tp) | attention | llama.feed_forward_plan(config, tp, ep)
