"""What the attention ops accept and give, and their FLOPs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_number, check_shape
from toolkit.core.op import TensorType
from toolkit.dtypes import INDICES, boolean, compute_dtype, int64
from toolkit.sharding.spec import split_bounds

LARGEST_HEAD_SIZE = 256
MAX_DISTANCE = 2**30


def check_mask(name: str, mask: Any, scores_shape: tuple[int, ...]) -> None:
    if mask is None:
        return
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, scores_shape, strict=True)):
        wanted = f"one that broadcasts to [batch, heads, queries, keys] = {list(scores_shape)}"
        raise ValueError(f"{name}: got shape {mask.shape}, wanted {wanted}")


def _check_settings(
    *,
    causal_offset: int | None = None,
    dropout_rate: float = 0.0,
    keep_scale: float = 1.0,
    scale: float | None = None,
    window: int | None = None,
    split_keys: bool = False,
) -> None:
    if causal_offset is not None or window is not None:
        check_integer("causal_offset", causal_offset, -MAX_DISTANCE, MAX_DISTANCE)
    if window is not None:
        check_integer("window", window, 1, MAX_DISTANCE)
    if scale is not None:
        check_number("scale", scale, -sys.float_info.max, sys.float_info.max, kind="a finite number")
    check_number("dropout_rate", dropout_rate, 0, 1)
    check_number("keep_scale", keep_scale, 0)


def infer(q: Any, k: Any, v: Any, mask: Any, key: Any, **attrs: Any) -> tuple[TensorType, TensorType]:
    check_given(q=q, k=k, v=v)
    check_dtype("q", q)
    check_dtype("k", k, q.dtype)
    check_dtype("v", v, q.dtype)
    check_dtype("mask", mask, (boolean, q.dtype))
    check_dtype("key", key, int64)
    check_shape("q", q, "batch", "queries", "heads", "size")
    batch, queries, heads, size = q.shape
    check_shape("k", k, batch, "keys", "kv_heads", size)
    check_shape("v", v, *k.shape[:3], "value_size")
    for name, operand in ("q", q), ("v", v):
        if not 1 <= operand.shape[3] <= LARGEST_HEAD_SIZE:
            raise ValueError(f"{name}: got head size {operand.shape[3]}, wanted 1 to {LARGEST_HEAD_SIZE}")
    _, keys, kv_heads, value_size = v.shape
    if heads != kv_heads and (not 0 < kv_heads < heads or heads % kv_heads):
        raise ValueError(f"k: got {kv_heads} heads, wanted a number that divides the {heads} heads of q")
    check_mask("mask", mask, (batch, heads, queries, keys))
    check_shape("key", key, 2)
    _check_settings(**attrs)
    if attrs.get("split_keys") and (queries != 1 or mask or key):
        raise ValueError("split_keys: wanted one query, and no mask or dropout")
    stats = TensorType((batch, heads, queries, 2), compute_dtype(q.dtype))
    return TensorType((batch, queries, heads, value_size), q.dtype), stats


def infer_varlen(*inputs: Any, return_lse: bool = False, **attrs: Any) -> tuple[Any, ...]:
    q, k, *_, query_segments, key_segments, start = inputs
    out, stats = infer(*inputs[:5], **attrs)
    if query_segments or key_segments:
        check_given(query_segments=query_segments, key_segments=key_segments)
        if attrs.get("split_keys"):
            raise ValueError("split_keys: wanted no segments")
    for segments, tokens in (query_segments, q), (key_segments, k):
        check_dtype("segment_ids", segments, INDICES)
        check_shape("segment_ids", segments, *tokens.shape[:2])
    check_dtype("start", start, int64)
    check_shape("start", start)
    if start:
        check_integer("causal_offset", attrs.get("causal_offset"))
    return out, stats, TensorType(stats.shape[:3], stats.dtype) if return_lse else None


def _check_results(wanted: tuple[Any, ...], **results: Any) -> None:
    for (name, given), kind in zip(results.items(), wanted, strict=True):
        check_given(**{name: given})
        check_shape(name, given, *kind.shape)
        check_dtype(name, given, kind.dtype)


def infer_grad(*inputs: Any, **attrs: Any) -> tuple[TensorType, ...]:
    out, stats = infer(*inputs[:5], **attrs)
    _check_results((out, stats, out), out=inputs[5], stats=inputs[6], out_grad=inputs[7])
    return inputs[:3]


def infer_varlen_grad(*inputs: Any, **attrs: Any) -> tuple[TensorType, ...]:
    out, stats, lse = infer_varlen(*inputs[:8], return_lse=True, **attrs)
    results = {"out": inputs[8], "stats": inputs[9], "out_grad": inputs[10], "lse_grad": inputs[11] or lse}
    _check_results((out, stats, out, lse), **results)
    return inputs[:3]


def _unpacked(qkv: Any) -> list[TensorType]:
    check_given(qkv=qkv)
    check_shape("qkv", qkv, "batch", "length", 3, "heads", "size")
    return [TensorType(qkv.shape[:2] + qkv.shape[3:], qkv.dtype)] * 3


def infer_packed(qkv: Any, *others: Any, **attrs: Any) -> tuple[TensorType, TensorType]:
    if attrs.get("split_keys"):
        raise ValueError("split_keys: wanted separate q, k and v")
    return infer(*_unpacked(qkv), *others, **attrs)


def infer_packed_grad(qkv: Any, *others: Any, **attrs: Any) -> TensorType:
    infer_grad(*_unpacked(qkv), *others, **attrs)
    return qkv


def visible_pairs(queries: int, keys: int, offset: int | None, window: int | None = None) -> int:
    """The pairs of a query and a key that are left if query i sees the `window` keys up to i + offset."""

    def up_to(last: int) -> int:
        """The sum of min(count, keys) over the counts 1 to `last`."""
        rising = min(max(last, 0), keys)
        return rising * (rising + 1) // 2 + max(last - keys, 0) * keys

    if offset is None:
        return queries * keys
    hidden = 0 if window is None else visible_pairs(queries, keys, offset - window)
    return up_to(queries + offset) - up_to(offset) - hidden


def flops(key_products: int, value_products: int, packed: bool = False) -> dict[str, Any]:
    """An op's two counts, for so many matrix products over the pairs that causality and the window leave.

    Segments are data, so they count as one. A cache counts as full.
    """

    def count(
        inputs: Sequence[Any],
        local: Sequence[int],
        shards: Sequence[tuple[int, int]],
        *,
        causal_offset: int | None = None,
        window: int | None = None,
        **attrs: Any,
    ) -> int:
        """For the batch and heads of the shape `local`, and the slowest of these runs of queries."""
        q, k, v = (inputs[0],) * 3 if packed else inputs[:3]
        keys, offset = k.shape[1], causal_offset
        if offset is not None and len(inputs) in (8, 12) and inputs[7] is not None and inputs[7].shape == ():
            offset = keys - q.shape[1]
        pairs = max(visible_pairs(size, keys, None if offset is None else offset + at, window) for at, size in shards)
        return 2 * local[0] * local[-2] * pairs * (key_products * q.shape[-1] + value_products * v.shape[-1])

    def total(*inputs: Any, **attrs: Any) -> int:
        return count(inputs, inputs[0].shape, [(0, inputs[0].shape[1])], **attrs)

    def slowest(*inputs: Any, **attrs: Any) -> int:
        q = inputs[0]
        shards = split_bounds(q.shape[1], [q.mesh.shape[dim] for dim in q.splits[1]])
        return count(inputs, q.region(0)[1], shards, **attrs)

    return {"flops": total, "flops_per_device": slowest}
