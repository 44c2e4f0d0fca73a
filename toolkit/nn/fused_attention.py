"""Paddle's attention block as a layer."""

from __future__ import annotations

from typing import Any

from toolkit import ops
from toolkit.core.arguments import check_number
from toolkit.nn.initial import Initializer, check_sizes
from toolkit.nn.module import Module, on_device_of


class FusedAttention(Module):
    """`tk.ops.fused_attention` with its parameters: self-attention, a residual connection and one layer norm.

    The norm comes first if `normalize_before`, and last otherwise. As in Paddle, both dropout rates default to 0.5.
    """

    _tensor_axes = (("qkv_weight", 1), ("qkv_bias", 1), ("out_linear_weight", 0))

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout_rate: float = 0.5,
        attn_dropout_rate: float = 0.5,
        normalize_before: bool = False,
        causal: bool = False,
        epsilon: float = 1e-5,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        check_sizes(embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads:
            raise ValueError(f"num_heads: got {num_heads}, wanted a divisor of embed_dim = {embed_dim}")
        self.dropout_rate = check_number("dropout_rate", dropout_rate, 0, 1)
        self.attn_dropout_rate = check_number("attn_dropout_rate", attn_dropout_rate, 0, 1)
        self.normalize_before, self.causal = normalize_before, causal
        self.epsilon = check_number("epsilon", epsilon, least=0)
        make, heads, std = Initializer(dtype, device), (num_heads, embed_dim // num_heads), (3 * embed_dim) ** -0.5
        self.qkv_weight = make.normal(3, *heads, embed_dim, std=std)
        self.qkv_bias = make.constant(3, *heads)
        self.out_linear_weight = make.normal(*heads, embed_dim, std=std)
        self.out_linear_bias = make.constant(embed_dim)
        self.ln_scale = make.constant(embed_dim, value=1)
        self.ln_bias = make.constant(embed_dim)

    def forward(self, x: Any, mask: Any = None, cache: Any = None) -> Any:
        """With a `cache` [2, batch, heads, earlier tokens, size], the result is the output and the longer cache."""
        suffix = "" if self.normalize_before else "_2"
        settings: dict[str, Any] = {f"{name}{suffix}": self._used(name) for name in ("ln_scale", "ln_bias")}
        settings |= {
            name: self._used(name) for name in ("qkv_weight", "qkv_bias", "out_linear_weight", "out_linear_bias")
        }
        return ops.fused_attention(
            on_device_of(self.qkv_weight, x),
            src_mask=mask,
            cache_kv=cache,
            pre_layer_norm=self.normalize_before,
            epsilon=self.epsilon,
            ln_epsilon=self.epsilon,
            attn_dropout_rate=self.attn_dropout_rate,
            dropout_rate=self.dropout_rate,
            is_test=not self.training,
            causal=self.causal,
            **settings,
        )
