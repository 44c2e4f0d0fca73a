from __future__ import annotations

import inspect
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.tape import no_grad, phase, setting
from toolkit.core.tensor import Tensor
from toolkit.ops.attention.fused import backward, forward
from toolkit.ops.attention.fused.block import Block


def fused_attention(
    x: Any,
    qkv_weight: Any,
    out_linear_weight: Any,
    *,
    qkv_bias: Any = None,
    out_linear_bias: Any = None,
    src_mask: Any = None,
    ln_scale: Any = None,
    ln_bias: Any = None,
    ln_scale_2: Any = None,
    ln_bias_2: Any = None,
    cache_kv: Any = None,
    num_heads: int = -1,
    transpose_qkv_wb: bool = False,
    pre_layer_norm: bool = False,
    epsilon: float = 1e-5,
    attn_dropout_rate: float = 0.5,
    is_test: bool = False,
    attn_dropout_fix_seed: bool = False,
    attn_dropout_seed: int = 0,
    attn_dropout_implementation: str = "upscale_in_train",
    dropout_rate: float = 0.5,
    dropout_fix_seed: bool = False,
    dropout_seed: int = 0,
    dropout_implementation: str = "upscale_in_train",
    ln_epsilon: float = 1e-5,
    add_residual: bool = True,
    ring_id: int | str = -1,
    causal: bool | str = False,
    return_intermediates: bool = False,
) -> Any:
    """x + dropout(attention(x @ qkv_weight + qkv_bias) @ out_linear_weight + out_linear_bias), with one layer norm.

    x [batch, length, width]
        With `pre_layer_norm`, the attention reads x normalised by `ln_scale`, `ln_bias` and `epsilon`. Otherwise the
        result is normalised, by `ln_scale_2`, `ln_bias_2` and `ln_epsilon`. The other three are not used.
    qkv_weight [3, heads, size, width], qkv_bias [3, heads, size]
        With `transpose_qkv_wb` they are [width, 3 * num_heads * size] and [3 * num_heads * size], or else
        [width, 3, heads, size] and [3, heads, size], in which a mesh can split the heads. size is 1 to 256.
    out_linear_weight [heads * size, width] or [heads, size, width], out_linear_bias [width]
        The projection of the heads.
    src_mask
        As the mask of `attention`.
    cache_kv [2, batch, heads, cached length, size]
        The keys and values of earlier tokens, which `causal` lets every new token see.
    ``attn_dropout_*, dropout_*``
        For the attention probabilities and for the projected result; both rates are 0.5 unless you set them.
        "upscale_in_train" divides by 1 - rate in training, and "downgrade_in_infer" multiplies by it when `is_test`.
        With a fixed seed, every call draws the same mask.
    ring_id
        The position or name of a mesh axis to split the heads over. With -1, the inputs' placements decide.
    return_intermediates
        Take the unfused route, which stores every [length, length] matrix.

    The result is `out` alone, or a tuple of it, the extended cache if there is a `cache_kv`, and a dict of the
    intermediate tensors if they were asked for.
    """
    block = Block(dict(locals()))
    results = forward.unfused(block) if return_intermediates else forward.fused(block)
    out, *others = (result for result in results if result is not None)
    return (out, *others) if others else out


def fused_attention_grad(
    out_grad: Any, x: Any, qkv_weight: Any, out_linear_weight: Any, **arguments: Any
) -> dict[str, Tensor]:
    """The gradients of `fused_attention`, keyed "x_grad", "qkv_weight_grad" and so on, each placed like its input.

    The keyword arguments are those of the forward call. Add its ``**intermediates`` to get their gradients too.
    Without them the fused route runs again, in linear memory, and any dropout needs a fixed seed.
    """
    saved = {name: arguments.pop(name) for name in backward.INTERMEDIATES if name in arguments}
    call = inspect.signature(fused_attention).bind(x, qkv_weight, out_linear_weight, **arguments)
    call.apply_defaults()
    if call.arguments["is_test"]:
        raise ValueError("is_test: got True, wanted False: these are the gradients of training")
    if call.arguments["cache_kv"] is not None:
        raise ValueError("cache_kv: got a cache, wanted None; out.backward() does go through one")
    check_given(out_grad=out_grad)
    with no_grad(), setting(phase, "backward"):
        block = Block(call.arguments)
        x, out_grad, *tensors = as_tensors(block.x, out_grad, *saved.values())
        check_shape("out_grad", out_grad, *x.shape)
        check_dtype("out_grad", out_grad, x.dtype)
        if saved or call.arguments["return_intermediates"]:
            return backward.step_by_step(block, dict(zip(saved, tensors, strict=True)), out_grad)
        return backward.by_recomputing(block, call.arguments, out_grad)
