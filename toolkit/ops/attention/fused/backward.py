"""The block's gradients, for callers who do without the tape."""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.reshard import place_gradient
from toolkit.core.tape import grad_enabled, propagate, setting
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype, uint8
from toolkit.ops.attention.fused.block import WEIGHTS, Block, Dropout
from toolkit.ops.attention.fused.forward import fused, summed_over_heads
from toolkit.ops.matmul.op import contract, matmul
from toolkit.ops.norm.layer_norm.op import layer_norm_grad
from toolkit.ops.softmax import softmax_grad
from toolkit.ops.views.op import concatenate

INTERMEDIATES = (
    *("ln_out", "ln_mean", "ln_var", "qkv_out", "qkv_bias_out", "transpose_out_2", "qk_out", "src_mask_out"),
    *("softmax_out", "attn_dropout_mask_out", "attn_dropout_out", "qktv_out", "fmha_out", "out_linear_out"),
    *("dropout_mask_out", "bias_dropout_residual_out", "ln_mean_2", "ln_var_2"),
)


def by_recomputing(block: Block, arguments: dict[str, Any], out_grad: Tensor) -> dict[str, Tensor]:
    """Run the fused route again on a tape of its own, and walk that back."""
    for prefix, dropout in ("attn_dropout", block.attention_dropout), ("dropout", block.out_dropout):
        if dropout.drops and dropout.fixed_seed is None:
            raise ValueError(
                f"{prefix}_fix_seed: got False, so the forward pass's mask cannot be drawn again; "
                "wanted True, or the intermediates of that pass"
            )
    leaves = {name: value.detach() for name, value in _trained(block).items()}
    for leaf in leaves.values():
        leaf.requires_grad = True
    constants = {name: None if value is None else value.detach() for name, value in block.given.items()}
    with setting(grad_enabled, True):
        out, _ = fused(Block(arguments | constants | leaves))
    found = {id(leaf): grad for leaf, grad in propagate([out], [out_grad])}
    return {f"{name}_grad": place_gradient(found[id(leaf)], leaf) for name, leaf in leaves.items()}


def step_by_step(block: Block, saved: dict[str, Any], out_grad: Tensor) -> dict[str, Tensor]:
    """Undo the unfused route from its last step to its first. The result is keyed like its saved tensors."""
    _check_saved(block, saved)
    x, grads = block.x, dict[str, Any]()

    def through_norm(source: Tensor, mean_name: str, variance_name: str, grad: Tensor) -> Tensor:
        mean, variance = (saved[name].reshape(x.shape[:2]) for name in (mean_name, variance_name))
        found = layer_norm_grad(source, block.norm_scale, block.norm_bias, mean, variance, grad, block.epsilon)
        grads.update(zip(block.norm_names, found[1:], strict=True))
        return found[0]

    summed_grad = out_grad
    if not block.pre_norm:
        summed_grad = through_norm(saved["bias_dropout_residual_out"], "ln_mean_2", "ln_var_2", out_grad)
        grads["bias_dropout_residual_out"] = summed_grad
    grads["out_linear_out"] = grad = _through_dropout(summed_grad, block.out_dropout, saved.get("dropout_mask_out"))
    if block.out_bias is not None:
        grads["out_linear_bias"] = grad.sum((0, 1))
    grads["out_linear_weight"] = contract(saved["fmha_out"], grad, inner_axes=2, transpose_a=True)
    grads["fmha_out"] = contract(grad, block.out_weight, transpose_b=True)

    grads |= _through_attention(block, saved, grads["fmha_out"])
    grad = grads["transpose_out_2"].transpose(1, 3, 0, 2, 4)
    grads["qkv_out"] = grad.reshape(*x.shape[:2], *block.qkv_axes)
    if block.qkv_bias is not None:
        grads["qkv_bias_out"], grads["qkv_bias"] = grads["qkv_out"], grad.sum((0, 1))
    hidden = saved["ln_out"] if block.pre_norm else x
    operands = (hidden, grad) if block.width_first else (grad, hidden)
    grads["qkv_weight"] = contract(*operands, inner_axes=2, transpose_a=True)
    grad = summed_over_heads(contract(grad, block.qkv_weight, inner_axes=3, transpose_b=block.width_first))
    if block.pre_norm:
        grads["ln_out"] = grad
        grad = through_norm(x, "ln_mean", "ln_var", grad)
    grads["x"] = grad + summed_grad if block.add_residual else grad

    for name, value in _trained(block).items():
        grads[name] = place_gradient(grads[name].reshape(value.shape), value)
    return {f"{name}_grad": grad for name, grad in grads.items() if grad is not None}


def _through_attention(block: Block, saved: dict[str, Any], fmha_out_grad: Tensor) -> dict[str, Tensor]:
    scaled_q, k, v = (saved["transpose_out_2"][part] for part in range(3))
    dropout, grads = block.attention_dropout, {"qktv_out": fmha_out_grad.transpose(1, 2)}
    v_grad = matmul(saved["attn_dropout_out" if dropout.drops else "softmax_out"], grads["qktv_out"], transpose_a=True)
    grad = matmul(grads["qktv_out"], v, transpose_b=True)
    if dropout.drops:
        grads["attn_dropout_out"] = grad
    grads["softmax_out"] = grad = _through_dropout(grad, dropout, saved.get("attn_dropout_mask_out"))
    grads["qk_out"] = grad = softmax_grad(saved["softmax_out"], grad)
    if block.mask is not None or block.causal_offset is not None:
        grads["src_mask_out"] = grad
    # Q was saved scaled, but this is the gradient for the unscaled Q, ready to be transposed back.
    parts = matmul(grad, k), matmul(grad, scaled_q, transpose_a=True), v_grad
    grads["transpose_out_2"] = concatenate([part.reshape(1, *part.shape) for part in parts]) * block.query_scale()
    return grads


def _through_dropout(grad: Tensor, dropout: Dropout, mask: Any) -> Tensor:
    return grad * mask.astype(grad.dtype) * dropout.keep_scale if dropout.drops else grad


def _trained(block: Block) -> dict[str, Tensor]:
    return {name: block.given[name] for name in ("x", *WEIGHTS, *block.norm_names) if block.given[name] is not None}


def _check_saved(block: Block, saved: dict[str, Any]) -> None:
    """Only what the backward pass reads must be there."""
    x, (batch, length, _) = block.x, block.x.shape
    scores, statistics = (batch, block.heads, length, length), ((batch * length,), compute_dtype(x.dtype))
    wanted = {
        "transpose_out_2": ((3, batch, block.heads, length, block.size), x.dtype),
        "softmax_out": (scores, x.dtype),
        "fmha_out": ((batch, length, block.heads, block.size), x.dtype),
    }
    if block.pre_norm:
        wanted |= {"ln_out": (x.shape, x.dtype), "ln_mean": statistics, "ln_var": statistics}
    else:
        wanted |= {"bias_dropout_residual_out": (x.shape, x.dtype), "ln_mean_2": statistics, "ln_var_2": statistics}
    if block.attention_dropout.drops:
        wanted |= {"attn_dropout_out": (scores, x.dtype), "attn_dropout_mask_out": (scores, uint8)}
    if block.out_dropout.drops:
        wanted["dropout_mask_out"] = (x.shape, uint8)
    for name, (shape, dtype) in wanted.items():
        check_given(**{name: saved.get(name)})
        check_shape(name, saved[name], *shape)
        check_dtype(name, saved[name], dtype)
