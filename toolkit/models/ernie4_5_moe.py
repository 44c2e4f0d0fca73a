"""Baidu's ERNIE 4.5: Llama with interleaved rope, shared experts, and the correction bias of Paddle's gate dispatch."""

from __future__ import annotations

from toolkit.models import llama
from toolkit.models.config import DecoderConfig
from toolkit.models.settings import Settings
from toolkit.models.weights import Stored
from toolkit.nn.routers import TopK

_DEFAULTS = llama.Defaults(103424, 2560, 12288, 28, 20, 4, 131072, 1e-5, 5e5, tie_embeddings=True, padding_idx=0)
_NAMES = llama.NAMES | {"feed_forward.corr_bias": "mlp.moe_statics.e_score_correction_bias"}


def read_config(settings: Settings) -> DecoderConfig:
    settings.one_of("use_bias", False)
    settings.one_of("moe_gate", "topk")
    settings.one_of("moe_use_aux_free", True)
    for name in "num_mtp_layers", "num_nextn_predict_layers":  # their tensors are refused, if a file has them
        settings.optional(name)
    shared, hidden = llama.shared_settings(settings, _DEFAULTS), settings.size("moe_intermediate_size", 1536)
    first, last = settings.size("moe_layer_start_index", 1, least=0), settings.size("moe_layer_end_index", -1, least=-1)
    layers, interval = (
        range(shared["layers"])[first : None if last == -1 else last + 1],
        settings.size("moe_layer_interval", 1),
    )
    return DecoderConfig(
        **shared,
        **llama.aux_loss_settings(settings),
        rope_interleaved=True,
        experts=settings.size("moe_num_experts", 64),
        k=settings.size("moe_k", 6),
        expert_hidden=hidden,
        shared_hidden=hidden * settings.size("moe_num_shared_experts", 2, least=0),
        expert_layers=tuple(layer for layer in layers if (layer + 1) % interval == 0),
        router=TopK(normalize=True, min_sum=settings.number("moe_norm_min", 1e-12)),
        corr_bias=True,
    )


def stored_as(config: DecoderConfig, name: str, shape: tuple[int, ...]) -> Stored | list[Stored]:
    found = llama.stored_as(config, name, shape, _NAMES)
    return found._replace(shape=(1, *shape)) if isinstance(found, Stored) and name.endswith("corr_bias") else found


plan = llama.plan
