"""softmax(q k^T / sqrt(size) + mask) v, for separate q, k and v or for the three packed in one tensor.

The forward pass saves `stats`: each row's largest score and its sum of exp(score - largest). They stay apart because
one log-sum-exp would round the sum away beside a mask of -1e9.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_number, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.random import draw_key
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, boolean, compute_dtype, int64
from toolkit.ops.attention import rules
from toolkit.ops.dropout.op import upscale

LARGEST_HEAD_SIZE = 256


def attention(
    q: Any, k: Any, v: Any, mask: Any = None, causal: bool | str = False, dropout_rate: float = 0.0
) -> Tensor:
    """softmax(q k^T / sqrt(size) + mask) v for each head, in memory that is linear in the length.

    q is [batch, queries, heads, size], and so is the result; size is 1 to 256. k and v are [batch, keys, kv_heads,
    size], where each of the kv_heads serves heads / kv_heads consecutive query heads.
    `mask` broadcasts to [batch, heads, queries, keys] and gets no gradient: a boolean one keeps the keys marked True,
    and a floating-point one is added to the scores in q's dtype.
    With ``causal=True`` query i sees keys 0 to i; with ``causal="last"`` the last query sees up to the last key.
    A query that sees no key gives zeros.
    """
    check_given(q=q, k=k, v=v)
    q, k, v, mask = as_tensors(q, k, v, mask)
    check_shape("q", q, "batch", "queries", "heads", "size")
    check_shape("k", k, "batch", "keys", "kv_heads", "size")
    key, attrs = _settings(q.device, causal_offset(causal, q.shape[1], k.shape[1]), dropout_rate)
    return attention_op(q, k, v, broadcastable_mask(mask, q.dtype), key, **attrs)[0]


def packed_attention(qkv: Any, mask: Any = None, causal: bool | str = False, dropout_rate: float = 0.0) -> Tensor:
    """`attention` on qkv [batch, length, 3, heads, size], as one projection gives it, with no copies."""
    check_given(qkv=qkv)
    qkv, mask = as_tensors(qkv, mask)
    key, attrs = _settings(qkv.device, causal_offset(causal, 0, 0), dropout_rate)
    return packed_attention_op(qkv, broadcastable_mask(mask, qkv.dtype), key, **attrs)[0]


def causal_offset(causal: bool | str, queries: int, keys: int) -> int | None:
    """Query i sees the keys up to i plus this; None if it sees them all."""
    if isinstance(causal, bool | np.bool_):
        return 0 if causal else None
    if isinstance(causal, str) and causal == "last":
        return keys - queries
    raise ValueError(f"causal: got {causal!r}, wanted False, True or 'last'")


def broadcastable_mask(mask: Tensor | None, dtype: np.dtype, name: str = "mask") -> Tensor | None:
    """The mask with four axes, and in `dtype` unless it is boolean."""
    if mask is None:
        return None
    check_dtype(name, mask, (boolean, *FLOATS))
    if mask.dtype not in (boolean, dtype) and dtype in FLOATS:
        mask = mask.astype(dtype)
    return mask if mask.ndim >= 4 else mask.reshape((1,) * (4 - mask.ndim) + mask.shape)


def check_mask(name: str, mask: Any, scores_shape: tuple[int, ...]) -> None:
    if mask is None:
        return
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, scores_shape, strict=True)):
        wanted = f"one that broadcasts to [batch, heads, queries, keys] = {list(scores_shape)}"
        raise ValueError(f"{name}: got shape {mask.shape}, wanted {wanted}")


def _settings(device: str, offset: int | None, rate: float) -> tuple[Tensor | None, dict[str, Any]]:
    rate = float(check_number("dropout_rate", rate, 0, 1))
    attrs = {"causal_offset": offset, "dropout_rate": rate, "keep_scale": upscale(rate)}
    return draw_key(device) if rate else None, attrs


def _infer(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    key: Any,
    *,
    causal_offset: int | None = None,
    dropout_rate: float = 0.0,
    keep_scale: float = 1.0,
) -> tuple[TensorType, TensorType]:
    check_given(q=q, k=k, v=v)
    check_dtype("q", q)
    check_dtype("k", k, q.dtype)
    check_dtype("v", v, q.dtype)
    check_dtype("mask", mask, (boolean, q.dtype))
    check_dtype("key", key, int64)
    check_shape("q", q, "batch", "queries", "heads", "size")
    batch, queries, heads, size = q.shape
    if not 1 <= size <= LARGEST_HEAD_SIZE:
        raise ValueError(f"q: got head size {size}, wanted 1 to {LARGEST_HEAD_SIZE}")
    check_shape("k", k, batch, "keys", "kv_heads", size)
    check_shape("v", v, *k.shape)
    _, keys, kv_heads, _ = k.shape
    if heads != kv_heads and (not 0 < kv_heads < heads or heads % kv_heads):
        raise ValueError(f"k: got {kv_heads} heads, wanted a number that divides the {heads} heads of q")
    check_mask("mask", mask, (batch, heads, queries, keys))
    check_shape("key", key, 2)
    if causal_offset is not None:
        check_integer("causal_offset", causal_offset, -(2**30), 2**30)
    check_number("dropout_rate", dropout_rate, 0, 1)
    check_number("keep_scale", keep_scale, 0)
    return q, TensorType((batch, heads, queries, 2), compute_dtype(q.dtype))


def _infer_grad(q: Any, k: Any, v: Any, mask: Any, key: Any, *results: Any, **attrs: Any) -> tuple[TensorType, ...]:
    out, stats = _infer(q, k, v, mask, key, **attrs)
    for name, given, wanted in zip(("out", "stats", "out_grad"), results, (out, stats, out), strict=True):
        check_given(**{name: given})
        check_shape(name, given, *wanted.shape)
        check_dtype(name, given, wanted.dtype)
    return q, k, v


def _unpacked(qkv: Any) -> list[TensorType]:
    check_given(qkv=qkv)
    check_shape("qkv", qkv, "batch", "length", 3, "heads", "size")
    return [TensorType(qkv.shape[:2] + qkv.shape[3:], qkv.dtype)] * 3


def _infer_packed(qkv: Any, *others: Any, **attrs: Any) -> tuple[TensorType, TensorType]:
    return _infer(*_unpacked(qkv), *others, **attrs)


def _infer_packed_grad(qkv: Any, *others: Any, **attrs: Any) -> TensorType:
    _infer_grad(*_unpacked(qkv), *others, **attrs)
    return qkv


def _flops(products: int, packed: bool = False) -> Callable[..., int]:
    """For `products` matrix products over the pairs of a query and a key that causality leaves."""

    def count(*inputs: Any, causal_offset: int | None = None, **attrs: Any) -> int:
        q, k = (_unpacked(inputs[0]) if packed else inputs)[:2]
        batch, queries, heads, size = q.shape
        pairs = queries * k.shape[1]
        if causal_offset is not None:
            pairs = int(np.clip(np.arange(queries) + causal_offset + 1, 0, k.shape[1]).sum())
        return 2 * products * batch * heads * pairs * size

    return count


def _backward(grad_op: Op) -> Callable[..., tuple[Any, ...]]:
    def backward(call: Any, out_grad: Tensor) -> tuple[Any, ...]:
        if call.wants("mask"):
            raise NotImplementedError("mask: it requires a gradient, which attention does not give; detach it")
        grads = grad_op(*(getattr(call, name) for name in grad_op.inputs[:-1]), out_grad, **call.attrs)
        return *(grads if isinstance(grads, tuple) else [grads]), None, None

    return backward


attention_grad = Op(
    "attention_grad",
    inputs=("q", "k", "v", "mask", "key", "out", "stats", "out_grad"),
    outputs=("q_grad", "k_grad", "v_grad"),
    infer=_infer_grad,
    rule=rules.attention_grad_rule,
    flops=_flops(5),
    integer_inputs=("key",),
    **launchers(__name__, "backward"),
)
attention_op = Op(
    "attention",
    inputs=("q", "k", "v", "mask", "key"),
    outputs=("out", "stats"),
    infer=_infer,
    rule=rules.attention_rule,
    saves=attention_grad.inputs[:-1],
    backward=_backward(attention_grad),
    constant_outputs=("stats",),
    grad=attention_grad,
    flops=_flops(2),
    integer_inputs=("key",),
    **launchers(__name__, "forward"),
)
packed_attention_grad = Op(
    "packed_attention_grad",
    inputs=("qkv", "mask", "key", "out", "stats", "out_grad"),
    outputs=("qkv_grad",),
    infer=_infer_packed_grad,
    rule=rules.packed_attention_grad_rule,
    flops=_flops(5, packed=True),
    integer_inputs=("key",),
    **launchers(__name__, "packed_backward"),
)
packed_attention_op = Op(
    "packed_attention",
    inputs=("qkv", "mask", "key"),
    outputs=("out", "stats"),
    infer=_infer_packed,
    rule=rules.packed_attention_rule,
    saves=packed_attention_grad.inputs[:-1],
    backward=_backward(packed_attention_grad),
    constant_outputs=("stats",),
    grad=packed_attention_grad,
    flops=_flops(2, packed=True),
    integer_inputs=("key",),
    **launchers(__name__, "packed_forward"),
)
