"""The decoder's attention layers. Their weights keep heads as an axis of their own, so that a mesh can split it."""

from __future__ import annotations

from typing import Any, NamedTuple

from toolkit import ops
from toolkit.core.tensor import Tensor
from toolkit.models.config import DecoderConfig
from toolkit.nn.initial import Initializer
from toolkit.nn.kv_cache import KVCache
from toolkit.nn.layers import LayerNorm, Linear, RMSNorm
from toolkit.nn.module import Module, runs_plainly
from toolkit.ops.attention.op import packed_attention
from toolkit.ops.attention.packing.op import pack_op
from toolkit.ops.matmul.op import contract
from toolkit.ops.views.op import broadcast_op


class Sequences(NamedTuple):
    """What every layer of one call knows about the tokens."""

    positions: Tensor | None
    segment_ids: Tensor | None
    cache: KVCache | None


def make_norm(config: DecoderConfig, size: int, dtype: Any, device: str | None) -> LayerNorm | RMSNorm:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(size, config.epsilon, dtype, device)


class Projection(Module):
    """A `Linear` between groups of axes: `weight` is [*outputs, *inputs]."""

    def __init__(
        self, inputs: tuple[int, ...], outputs: tuple[int, ...], bias: bool, make: Initializer, std: float
    ) -> None:
        self.inner_axes, self._weight_axes = len(inputs), (0, len(outputs))
        self.weight = make.normal(*outputs, *inputs, std=std)
        self.bias = make.constant(*outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return contract(x, self._used("weight"), self._used("bias"), inner_axes=self.inner_axes, transpose_b=True)


class Attention(Module):
    """Causal grouped-query attention."""

    _tensor_axes: tuple[tuple[str, int], ...] = (
        *((f"{part}.{kind}", 0) for part in ("q", "k", "v", "kv") for kind in ("weight", "bias")),
        ("out.weight", 1),
    )

    def __init__(self, config: DecoderConfig, layer: int, dtype: Any, device: str | None) -> None:
        self.config, self.layer = config, layer
        self._make_inputs(dtype, device)
        sizes = (config.heads, config.value_size), (config.width,)
        self.out = Projection(*sizes, config.attention_bias, Initializer(dtype, device), config.init_std)
        self.q_norm, self.k_norm = (
            make_norm(config, config.key_size, dtype, device) if config.qk_norm else None for _ in range(2)
        )

    def _make_inputs(self, dtype: Any, device: str | None) -> None:
        config, make = self.config, Initializer(dtype, device)
        self.q, self.k, self.v = (
            Projection((config.width,), (heads, config.key_size), config.attention_bias, make, config.init_std)
            for heads in (config.heads, config.key_heads, config.key_heads)
        )

    def _inputs(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k = self._normalised(self.q(x), self.k(x))
        return self._turned(q, positions), self._turned(k, positions), self.v(x)

    def _normalised(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (self.q_norm(q), self.k_norm(k)) if self.q_norm and self.k_norm else (q, k)

    def _turned(self, x: Tensor, positions: Tensor | None) -> Tensor:
        config = self.config
        if config.positions != "rope":
            return x
        return ops.rope(x, positions, config.rope_theta, config.rope_interleaved, scaling=config.rope_scaling)

    def _can_pack(self, x: Tensor, sequences: Sequences) -> bool:
        """Whether one product may give q, k and v. That copies the weights, so it pays only for many tokens."""
        config = self.config
        is_plain = config.positions != "rope" and not (config.latent or self.q_norm or config.window)
        is_plain &= config.attention_scale is None and sequences.cache is None and sequences.segment_ids is None
        if not is_plain or config.heads != config.key_heads or x.size < config.width**2:
            return False
        parts = self.q, self.k, self.v
        if not all(runs_plainly(part, Projection, "input") and not part.weight._sliced for part in parts):
            return False
        return len({(part.weight.spec, part.bias is None) for part in parts}) == 1

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        config = self.config
        options: Any = {"scale": config.attention_scale, "window": config.window}
        rate = config.attention_dropout if self.training else 0.0
        if self._can_pack(x, sequences):
            parts, x = (self.q, self.k, self.v), self.q._placed("input", x)
            weight, bias = pack_op(*(part._used(name) for name in ("weight", "bias") for part in parts))
            mixed = packed_attention(contract(x, weight, bias, transpose_b=True), causal=True, dropout_rate=rate)
        elif sequences.cache is not None:
            mixed = sequences.cache.attend(self.layer, *self._inputs(x, sequences.positions), **options)
        else:
            inputs = self._inputs(x, sequences.positions)
            mixed = ops.attention(*inputs, None, True, rate, segment_ids=sequences.segment_ids, **options)
        return self.out(mixed)


class LatentAttention(Attention):
    """Keys and values are expanded before attention, so a cache holds them expanded too."""

    def _make_inputs(self, dtype: Any, device: str | None) -> None:
        config, latent, make, std = self.config, self.config.latent, Initializer(dtype, device), self.config.init_std
        assert latent is not None
        self.q_down = self.q_down_norm = None
        if latent.q_rank is not None:
            self.q_down = Linear(config.width, latent.q_rank, config.attention_bias, dtype, device, std)
            self.q_down_norm = RMSNorm(latent.q_rank, latent.epsilon, dtype, device)
        self.q = Projection((latent.q_rank or config.width,), (config.heads, config.key_size), False, make, std)
        self.kv_down = Linear(
            config.width, latent.kv_rank + latent.rope_size, config.attention_bias, dtype, device, std
        )
        self.kv_down_norm = RMSNorm(latent.kv_rank, latent.epsilon, dtype, device)
        self.rank, self.plain_size = latent.kv_rank, config.key_size - latent.rope_size
        self.kv = Projection((self.rank,), (config.heads, self.plain_size + latent.value_size), False, make, std)

    def _inputs(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q(self.q_down_norm(self.q_down(x)) if self.q_down and self.q_down_norm else x)
        narrow, plain = self.kv_down(x), self.plain_size
        expanded = self.kv(self.kv_down_norm(narrow[..., : self.rank]))
        shared = narrow[:, :, None, self.rank :]
        if self.config.qk_norm:  # the norm makes the shared part differ between heads
            q, k = self._normalised(q, _joined(expanded[..., :plain], shared))
            k = _joined(k[..., :plain], self._turned(k[..., plain:], positions))
        else:
            k = _joined(expanded[..., :plain], self._turned(shared, positions))
        return _joined(q[..., :plain], self._turned(q[..., plain:], positions)), k, expanded[..., plain:]


def _joined(plain: Tensor, turned: Tensor) -> Tensor:
    """A part that the heads share is repeated only for a device's own heads."""
    if turned.shape[2] != plain.shape[2]:
        turned = broadcast_op(turned, shape=(*plain.shape[:3], turned.shape[3]), like=plain.spec.placements)
    return ops.concatenate([plain, turned], axis=3)
