"""Mixtral: Llama with a window, and with experts in every block."""

from __future__ import annotations

import functools

from toolkit.models import llama
from toolkit.models.config import DecoderConfig
from toolkit.models.settings import Settings
from toolkit.nn.routers import TopK

_DEFAULTS = llama.Defaults(hidden=14336, kv_heads=8, context=131072, epsilon=1e-5, theta=1e6)
_NAMES = llama.NAMES | {
    "feed_forward.router": "block_sparse_moe.gate.weight",
    "feed_forward.gate_weight": "block_sparse_moe.experts.{}.w1.weight",
    "feed_forward.down_weight": "block_sparse_moe.experts.{}.w2.weight",
    "feed_forward.up_weight": "block_sparse_moe.experts.{}.w3.weight",
}
stored_as = functools.partial(llama.stored_as, names=_NAMES)


def read_config(settings: Settings) -> DecoderConfig:
    settings.one_of("router_jitter_noise", 0)
    return DecoderConfig(
        **llama.shared_settings(settings, _DEFAULTS),
        **llama.aux_loss_settings(settings),
        window=settings.optional_size("sliding_window"),
        experts=settings.size("num_local_experts", 8),
        k=settings.size("num_experts_per_tok", 2),
        router=TopK(normalize=True),
    )


plan = llama.plan
