"""Launchers of the CPU attention kernels."""

import math
from typing import Any

import numpy as np

from toolkit.core.widen import in_float32
from toolkit.ops.attention.cpu_backward import attend_backward
from toolkit.ops.attention.cpu_forward import attend
from toolkit.ops.attention.cpu_tiles import ADDITIVE_MASK, BOOLEAN_MASK, NO_MASK, QUERY_BLOCK, Problem
from toolkit.philox import threshold


@in_float32
def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, key: Any, out: Any, stats: Any, **attrs: Any) -> None:
    problem, inputs = _describe(ctx, q, k, v, mask, key, out, **attrs)
    tasks = out.shape[0] * problem.heads * -(-problem.queries // QUERY_BLOCK)
    ctx.parallel(attend, tasks, tuple(problem), *inputs, out, stats, cost=4 * out.size * problem.keys)


@in_float32
def backward(
    ctx: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    key: Any,
    out: Any,
    stats: Any,
    out_grad: Any,
    *grads: Any,
    **attrs: Any,
) -> None:
    problem, inputs = _describe(ctx, q, k, v, mask, key, out, **attrs)
    arguments = *inputs, out, stats, out_grad, *(grad.reshape(-1) for grad in grads)
    tasks = out.shape[0] * problem.kv_heads
    ctx.parallel(attend_backward, tasks, tuple(problem), *arguments, cost=10 * out.size * problem.keys)


@in_float32
def packed_forward(ctx: Any, qkv: Any, *rest: Any, **attrs: Any) -> None:
    forward(ctx, qkv, qkv, qkv, *rest, **attrs)


@in_float32
def packed_backward(
    ctx: Any, qkv: Any, mask: Any, key: Any, out: Any, stats: Any, out_grad: Any, qkv_grad: Any, **attrs: Any
) -> None:
    backward(ctx, qkv, qkv, qkv, mask, key, out, stats, out_grad, qkv_grad, qkv_grad, qkv_grad, **attrs)


def _describe(
    ctx: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    key: Any,
    out: Any,
    *,
    causal_offset: int | None = None,
    dropout_rate: float = 0.0,
    keep_scale: float = 1.0,
) -> tuple[Problem, tuple[Any, ...]]:
    """The sizes, and the inputs in the one form that the kernels are compiled for: an absent array is an empty one."""
    _, queries, heads, size = out.shape
    keys, kv_heads = k.shape[1], k.shape[-2]
    first_batch, first_query, first_head, _ = ctx.offset("out")
    _, global_queries, global_heads, _ = ctx.global_shape("out")
    is_packed = q.ndim == 5
    parts = 3 if is_packed else 1

    masks = {BOOLEAN_MASK: np.empty(0, np.uint8), ADDITIVE_MASK: np.empty(0, q.dtype)}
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
        q_stride=parts * heads * size,
        kv_stride=parts * kv_heads * size,
        k_offset=heads * size if is_packed else 0,
        v_offset=2 * heads * size if is_packed else 0,
        reach=keys if causal_offset is None else first_query + causal_offset,
        mask_kind=mask_kind,
        mask_batch_stride=mask_strides[0],
        mask_head_stride=mask_strides[1],
        mask_query_stride=mask_strides[2],
        mask_key_stride=mask_strides[3],
        threshold=0 if key is None else threshold(dropout_rate),
        first_dropout_row=(first_batch * global_heads + first_head) * global_queries + first_query,
        global_heads=global_heads,
        global_queries=global_queries,
    )
    key = np.empty(0, np.int64) if key is None else key
    return problem, (q.reshape(-1), k.reshape(-1), v.reshape(-1), *masks.values(), key, float(keep_scale))
