"""Launchers of the CPU attention kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.attention.cpu_backward import attend_backward
from toolkit.ops.attention.cpu_decode import KEYS_PER_SPLIT, attend_splits, merge_splits
from toolkit.ops.attention.cpu_forward import attend
from toolkit.ops.attention.cpu_tiles import ADDITIVE_MASK, BOOLEAN_MASK, CHUNK, NO_MASK, QUERY_BLOCK, Problem
from toolkit.ops.attention.launch import narrower_launchers
from toolkit.ops.attention.op import WIDE_SEGMENT
from toolkit.ops.attention.shapes import MAX_DISTANCE
from toolkit.philox import threshold
from toolkit.simd.jit import kernel, report

ABSENT = {dtype: np.empty(0, dtype) for dtype in map(np.dtype, (np.uint8, np.int32, np.int64, np.float32, np.float64))}
"""An absent array is an empty one, so that one compiled kernel serves every mix."""
NO_IDS, NO_INTEGERS = ABSENT[np.dtype(np.int32)], ABSENT[np.dtype(np.int64)]


@kernel
def segment_ranges(errors, table, ids):
    """A row of `table` has a sequence's ids, and then the smallest and the largest id of each chunk."""
    batches, length = ids.shape
    for batch in range(batches):
        for token in range(length):
            table[batch, token] = own = np.int32(ids[batch, token])
            if own != ids[batch, token]:
                report(errors, WIDE_SEGMENT, ids[batch, token], 0, 0)
            low = length + token // CHUNK * 2
            table[batch, low] = min(table[batch, low], own) if token % CHUNK else own
            table[batch, low + 1] = max(table[batch, low + 1], own) if token % CHUNK else own


@kernel
def log_sum_exp(lse, stats):
    for row in range(lse.size):
        lse[row] = stats[2 * row] + np.log(stats[2 * row + 1])


def _segment_table(ctx: Any, ids: Any) -> np.ndarray:
    if ids is None:
        return NO_IDS
    table = ctx.empty((len(ids), ids.shape[1] + 2 * -(-ids.shape[1] // CHUNK)), np.int32)
    ctx.run(segment_ranges, ctx.errors, table, ids)
    return table.reshape(-1)


def _forward(ctx: Any, *arrays: Any, **attrs: Any) -> None:
    *given, out, stats, lse = arrays
    problem, inputs = _describe(ctx, given, out, **attrs)
    seen = min(problem.keys, problem.window)
    if attrs.get("split_keys"):
        rows, splits = len(out) * problem.heads, -(-seen // KEYS_PER_SPLIT)
        partials = ctx.empty((len(out), problem.heads, splits, problem.value_size + 2), out.dtype)
        tasks, sizes = len(out) * problem.kv_heads * splits, (tuple(problem), inputs[0])
        ctx.parallel(attend_splits, tasks, *sizes, *inputs[1:4], partials, cost=4 * out.size * seen)
        by_row = partials.reshape(rows, *partials.shape[2:]), out.reshape(rows, -1), stats.reshape(rows, 2)
        ctx.run(merge_splits, *sizes, *by_row)
    else:
        tasks = len(out) * problem.heads * -(-problem.queries // QUERY_BLOCK)
        ctx.parallel(attend, tasks, tuple(problem), *inputs, out, stats, cost=4 * out.size * seen)
    if lse is not None:
        ctx.run(log_sum_exp, *flat(lse, stats))


def _backward(ctx: Any, *arrays: Any, **attrs: Any) -> None:
    *given, out, stats, out_grad, lse_grad, q_grad, k_grad, v_grad = arrays
    problem, inputs = _describe(ctx, given, out, **attrs)
    grads = flat(ABSENT[out.dtype] if lse_grad is None else lse_grad, q_grad, k_grad, v_grad)
    tasks, cost = len(out) * problem.kv_heads, 10 * out.size * min(problem.keys, problem.window)
    ctx.parallel(attend_backward, tasks, tuple(problem), *inputs, out, stats, out_grad, *grads, cost=cost)


varlen_forward, varlen_backward = in_float32(_forward), in_float32(_backward)
forward, backward, packed_forward, packed_backward = map(
    in_float32, narrower_launchers(_forward, _backward, lambda packed: packed)
)


def _describe(
    ctx: Any,
    inputs: Sequence[Any],
    out: Any,
    *,
    causal_offset: int | None = None,
    dropout_rate: float = 0.0,
    keep_scale: float = 1.0,
    scale: float | None = None,
    window: int | None = None,
    first_key: int = 0,
    **others: Any,
) -> tuple[Problem, tuple[Any, ...]]:
    """The sizes, and the inputs of `varlen_attention` in the one form that the kernels are compiled for."""
    q, k, v, mask, key, query_segments, key_segments, start = inputs
    (_, queries, heads, value_size), size = out.shape, q.shape[-1]
    keys, kv_heads = k.shape[1], k.shape[-2]
    first_batch, first_query, first_head, _ = ctx.offset("out")
    _, global_queries, global_heads, _ = ctx.global_shape("out")
    is_packed = q.ndim == 5
    parts = 3 if is_packed else 1

    masks = {BOOLEAN_MASK: ABSENT[np.dtype(np.uint8)], ADDITIVE_MASK: ABSENT[q.dtype]}
    mask_kind, mask_strides = NO_MASK, [0] * 4
    if mask is not None:
        mask_kind = BOOLEAN_MASK if mask.dtype == bool else ADDITIVE_MASK
        masks[mask_kind] = mask.reshape(-1).view(masks[mask_kind].dtype)
        mask_strides = [0 if mask.shape[axis] == 1 else math.prod(mask.shape[axis + 1 :]) for axis in range(4)]

    problem = Problem(
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        size=size,
        value_size=value_size,
        q_stride=parts * heads * size,
        k_stride=parts * kv_heads * size,
        v_stride=parts * kv_heads * value_size,
        k_offset=heads * size if is_packed else 0,
        v_offset=2 * heads * size if is_packed else 0,
        scale=1 / math.sqrt(size) if scale is None else float(scale),
        window=window or 4 * MAX_DISTANCE,
        has_segments=query_segments is not None,
        mask_kind=mask_kind,
        mask_batch_stride=mask_strides[0],
        mask_head_stride=mask_strides[1],
        mask_query_stride=mask_strides[2],
        mask_key_stride=mask_strides[3],
        threshold=0 if key is None else threshold(dropout_rate),
        first_dropout_row=(first_batch * global_heads + first_head) * global_queries + first_query,
        first_dropout_key=first_key,
        global_heads=global_heads,
        global_queries=global_queries,
        reach=keys if causal_offset is None else first_query + causal_offset,
    )
    position, key = (NO_INTEGERS if each is None else each.reshape(-1) for each in (start, key))
    segments = _segment_table(ctx, query_segments), _segment_table(ctx, key_segments)
    return problem, (position, *flat(q, k, v), (*masks.values(), *segments), key, float(keep_scale))
