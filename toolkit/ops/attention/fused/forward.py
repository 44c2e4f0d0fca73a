"""The two routes through the block. They draw the same keys in the same order, and so drop the same elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.reshard import move
from toolkit.core.tensor import Tensor
from toolkit.dtypes import boolean, uint8
from toolkit.ops.attention.context.active import scope_for
from toolkit.ops.attention.fused.block import Block, Dropout
from toolkit.ops.attention.op import attend_packed, attention_op
from toolkit.ops.dropout.op import dropout_op
from toolkit.ops.elementwise.functions import log
from toolkit.ops.matmul.op import contract, matmul
from toolkit.ops.memory.op import full
from toolkit.ops.norm.layer_norm.op import layer_norm
from toolkit.ops.norm.residual.op import bias_dropout_residual_op
from toolkit.ops.softmax import softmax
from toolkit.ops.views.op import concatenate
from toolkit.sharding import Replicate


def fused(block: Block) -> tuple[Tensor, Tensor | None]:
    """The output and the extended cache, with nothing of size length x length in between."""
    x, dropout, cache = block.x, block.attention_dropout, None
    hidden = layer_norm(x, block.norm_scale, block.norm_bias, block.epsilon) if block.pre_norm else x
    qkv = _project(block, hidden, block.qkv_bias)
    key = dropout.draw_key(x.device)
    attrs = {"causal_offset": block.causal_offset, "dropout_rate": dropout.rate, "keep_scale": dropout.keep_scale}
    if block.cache is None:
        attended = attend_packed(qkv, block.mask, key, **attrs)
    else:
        scope_for(qkv, is_decoding=True)  # refuses tokens in zigzag order
        cache = concatenate([block.cache, qkv[:, :, 1:].transpose(2, 0, 3, 1, 4)], axis=3)
        k, v = (cache[part].transpose(1, 2) for part in range(2))
        attended, _ = attention_op(qkv[:, :, 0], k, v, block.mask, key, **attrs)
    projected = contract(attended, block.out_weight, inner_axes=2)
    return _finish(block, projected, block.out_dropout.draw_key(x.device))[0], cache


def unfused(block: Block) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
    """The output, the extended cache, and the result of every step by its name."""
    saved: dict[str, Tensor] = {}
    x, hidden, cache = block.x, block.x, None
    if block.pre_norm:
        hidden, mean, variance = layer_norm(x, block.norm_scale, block.norm_bias, block.epsilon, return_stats=True)
        saved |= {"ln_out": hidden, "ln_mean": mean.reshape(-1), "ln_var": variance.reshape(-1)}

    qkv = _project(block, hidden, None)
    if scope_for(qkv, is_decoding=block.cache is not None):
        raise ValueError("return_intermediates: they hold every score, which context parallelism never forms")
    saved["qkv_out"] = qkv.reshape(*x.shape[:2], *block.qkv_axes)
    if block.qkv_bias is not None:
        qkv = qkv + block.qkv_bias
        saved["qkv_bias_out"] = qkv.reshape(saved["qkv_out"].shape)
    saved["transpose_out_2"] = by_head = qkv.transpose(2, 0, 3, 1, 4) * block.query_scale()
    q, kv = by_head[0], by_head[1:]
    if block.cache is not None:
        cache = kv = concatenate([block.cache, kv], axis=3)

    saved["qk_out"] = scores = matmul(q, kv[0], transpose_b=True)
    for addend in _additive_masks(block):
        saved["src_mask_out"] = scores = scores + addend
    saved["softmax_out"] = weights = softmax(scores)
    dropout = block.attention_dropout
    if (key := dropout.draw_key(x.device)) is not None:
        saved["attn_dropout_mask_out"] = _keep_mask(weights, dropout, key)
        saved["attn_dropout_out"] = weights = dropout_op(weights, key, rate=dropout.rate, keep_scale=dropout.keep_scale)
    elif dropout.rate:
        saved["attn_dropout_out"] = weights = weights * dropout.keep_scale
    saved["qktv_out"] = matmul(weights, kv[1])
    saved["fmha_out"] = saved["qktv_out"].transpose(1, 2)

    saved["out_linear_out"] = projected = summed_over_heads(contract(saved["fmha_out"], block.out_weight, inner_axes=2))
    if (key := block.out_dropout.draw_key(x.device)) is not None:
        saved["dropout_mask_out"] = _keep_mask(projected, block.out_dropout, key)
    out, summed, mean, variance = _finish(block, projected, key)
    if not block.pre_norm:
        saved |= {"bias_dropout_residual_out": summed, "ln_mean_2": mean.reshape(-1), "ln_var_2": variance.reshape(-1)}
    return out, cache, saved


def summed_over_heads(value: Tensor) -> Tensor:
    """The one all-reduce of a pass whose heads are split."""
    return move(value, value.spec.reduced(), "fused_attention", "each device has the sum over its own heads")


def _project(block: Block, hidden: Tensor, bias: Tensor | None) -> Tensor:
    """q, k and v as [batch, length, 3, heads, size]."""
    return contract(block.on_ring(hidden, Replicate()), block.qkv_weight, bias, transpose_b=not block.width_first)


def _finish(block: Block, projected: Tensor, key: Tensor | None) -> Any:
    """Bias, dropout, residual and any post-norm, in one kernel."""
    norm = (None, None) if block.pre_norm else (block.norm_scale, block.norm_bias)
    return bias_dropout_residual_op(
        projected,
        block.out_bias,
        block.x if block.add_residual else None,
        key,
        *norm,
        rate=block.out_dropout.rate,
        keep_scale=block.out_dropout.keep_scale,
        epsilon=None if block.pre_norm else block.epsilon,
    )


def _additive_masks(block: Block) -> list[Any]:
    mask, dtype = block.mask, block.x.dtype
    addends: list[Any] = []
    if mask is not None:
        addends.append(log(mask.astype(dtype)) if mask.dtype == boolean else mask)  # log 1 = 0 and log 0 = -inf
    if block.causal_offset is not None:
        is_seen = np.tri(block.x.shape[1], block.keys, block.causal_offset, bool)
        addends.append(np.where(is_seen, 0, -np.inf).astype(dtype))
    return addends


def _keep_mask(like: Tensor, dropout: Dropout, key: Tensor) -> Tensor:
    ones = full(like.spec, 1, like.dtype, like._device)
    return dropout_op(ones, key, rate=dropout.rate, keep_scale=1.0).astype(uint8)
