"""Each published architecture in small, as its config.json would have it, for ``demo --model``."""

from __future__ import annotations

from typing import Any

_LLAMA = {
    **{"vocab_size": 256, "max_position_embeddings": 64, "hidden_size": 96, "intermediate_size": 192},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05},
    "rope_theta": 1000.0,
}
SMALL: dict[str, dict[str, Any]] = {
    "gpt2": {
        **{"vocab_size": 256, "n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4, "initializer_range": 0.05},
        **{"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0},
    },
    "llama": _LLAMA,
    "mixtral": _LLAMA
    | {"intermediate_size": 128, "num_local_experts": 4, "sliding_window": 32, "output_router_logits": True},
    "ernie4_5_moe": _LLAMA
    | {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 64, "moe_num_shared_experts": 1},
    "deepseek_v3": {
        **_LLAMA,
        **{"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 24},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 64},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2},
    },
}
