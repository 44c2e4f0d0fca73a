"""Launchers for attention on a GPU: choose the tiles, and describe the call to the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.dtypes import compute_dtype
from toolkit.jit.target import Target
from toolkit.kernel import THREADS, WARP_SIZE, blocks_for, dropout_threshold, has_tensor_cores, pad_rows, vector_width
from toolkit.ops.attention.cuda_backward import (
    TERMS,
    key_value_kernel,
    key_value_storage,
    query_kernel,
    query_storage,
    terms_kernel,
)
from toolkit.ops.attention.cuda_decode import MIN_KEYS_PER_SPLIT, decode_kernel, merge_splits
from toolkit.ops.attention.cuda_forward import forward_kernel, forward_storage, log_sum_exp
from toolkit.ops.attention.cuda_limits import Limits, make_limits
from toolkit.ops.attention.cuda_scores import QUAD, Problem, Tiling

# For each compiled head size: a warp's rows and the rows streamed in a step, forward and then backward, and the columns
# of dK and dV in a block. They are as large as the assembler can keep in registers. Dropout holds a fragment's bits in
# one word, so rows * step is at most 2048.
_TENSOR_CORES = {64: ((32, 32), (16, 64), 64), 128: ((16, 64), (16, 16), 128), 256: ((16, 16), (16, 16), 128)}
# sm_90 has more uniform instructions, which leaves registers for larger tiles unless a mask or dropout takes them.
_PLAIN_ON_SM_90 = _TENSOR_CORES | {64: ((32, 64), (32, 32), 64), 128: ((32, 32), (16, 32), 128)}
# sm_75 has 64 KB. These leave room for two blocks where four warps can, so that one multiplies while the other copies.
_ON_SM_75 = {64: ((32, 16), (16, 16), 64), 128: ((16, 32), (16, 16), 64), 256: ((16, 16), (16, 16), 64)}
_PLAIN_ON_SM_75 = _ON_SM_75 | {128: ((16, 32), (16, 16), 128)}
_TF32 = {
    32: ((32, 32), (16, 32), 32),
    64: ((32, 32), (16, 32), 64),
    128: ((16, 16), (16, 16), 128),
    256: ((16, 16), (16, 16), 128),
}
_FLOAT32 = {
    32: ((16, 32), (16, 32), 32),
    64: ((16, 32), (16, 16), 64),
    128: ((16, 32), (16, 16), 64),
    256: ((8, 16), (8, 16), 128),
}
_FLOAT64 = {
    32: ((16, 16), (8, 16), 32),
    64: ((16, 16), (8, 16), 64),
    128: ((8, 16), (8, 16), 64),
    256: ((8, 8), (8, 8), 64),
}
MAX_SHARED_BYTES = 113 * 1024
"""For a block: on sm_90, little enough for two blocks per multiprocessor."""
DECODE_BLOCKS = 4
"""Of one warp, for each multiprocessor."""


def shared_memory_budget(target: Target) -> int:
    return min(target.limits.shared_bytes_per_block, MAX_SHARED_BYTES)


def _table(dtype: np.dtype, target: Target, on_tensor_cores: bool, is_plain: bool) -> dict[int, Any]:
    if not on_tensor_cores:
        return _FLOAT64 if dtype.itemsize == 8 else _FLOAT32
    if dtype.itemsize == 4:
        return _TF32
    if target.compute_capability < (8, 0):
        return _PLAIN_ON_SM_75 if is_plain else _ON_SM_75
    return _PLAIN_ON_SM_90 if is_plain and target.compute_capability == (9, 0) else _TENSOR_CORES


def choose_tiling(
    dtype: np.dtype, size: int, target: Target, is_backward: bool, is_plain: bool, allow_tf32: bool = False
) -> tuple[Tiling, int]:
    """The largest tiling that fits the card, and its bytes of shared memory."""
    on_tensor_cores = has_tensor_cores(dtype, target.compute_capability, allow_tf32)
    table, min_step = _table(dtype, target, on_tensor_cores, is_plain), 16 if on_tensor_cores else 8
    compiled_size = max(1 << (size - 1).bit_length(), min(table))
    forward_rows, backward_rows, columns = table[compiled_size]
    warp_rows, max_step = backward_rows if is_backward else forward_rows
    storages = (query_storage, key_value_storage) if is_backward else (forward_storage,)
    for warps in (4, 2, 1):
        for step in (max_step, max(max_step // 2, min_step), min_step):
            tiling = Tiling(compiled_size, warps, warp_rows, step, columns)
            needed = max(storage(tiling, dtype, on_tensor_cores).nbytes for storage in storages)
            if needed <= shared_memory_budget(target):
                return tiling, needed
    raise ValueError(
        f"q: got {dtype} with head size {size}, wanted at most {compiled_size // 2}: wider heads need more shared "
        f"memory than {target.architecture} has"
    )


class Call(NamedTuple):
    """What every kernel of one call gets."""

    operands: list[Any]
    mask: Any
    key: Any
    limits: Limits | None
    problem: Problem
    size: int  # of the wider heads


def describe(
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
) -> Call:
    """`inputs` are those of `varlen_attention`. Packed q, k and v are one array, three times."""
    q, k, v, mask, key, query_segments, key_segments, start = inputs
    is_packed, (_, queries, heads, _) = q.ndim == 5, out.shape
    keys, kv_heads = k.shape[1], k.shape[-2]
    first_batch, first_query, first_head, _ = ctx.offset("out")
    _, all_queries, all_heads, _ = ctx.global_shape("out")
    number, limits = compute_dtype(out.dtype).type, make_limits(ctx, window, query_segments, key_segments, start)
    offset = keys if causal_offset is None else causal_offset + first_query
    problem = Problem(
        queries=queries,
        keys=keys,
        heads=heads,
        group=heads // max(kv_heads, 1),
        key_slot=heads if is_packed else 0,
        value_slot=2 * heads if is_packed else 0,
        scale=number(1 / math.sqrt(q.shape[-1]) if scale is None else scale),
        keep_scale=number(keep_scale),
        drop_below=dropout_threshold(dropout_rate),
        first_row=(first_batch * all_heads + first_head) * all_queries + first_query,
        rows_per_batch=all_heads * all_queries,
        rows_per_head=all_queries,
        first_key=first_key,
        causal_offset=offset if limits else max(-queries, min(offset, keys)),
    )
    operands = [pad_rows(ctx, as_slots(q))] * 3 if is_packed else [pad_rows(ctx, each) for each in (q, k, v)]
    return Call(operands, mask, key, limits, problem, max(q.shape[-1], v.shape[-1]))


def as_slots(packed: Any) -> Any:
    batch, length, three, heads, size = packed.shape
    return packed.reshape(batch, length, three * heads, size)


def _launcher(ctx: Any, call: Call, out: Any, is_backward: bool, given: Tiling | None) -> Callable[..., None]:
    """A function that starts a kernel with a block for each tile of `length` rows in each of `heads` heads."""
    is_plain = call.mask is None and call.key is None and call.limits is None
    tiling = given or choose_tiling(out.dtype, call.size, ctx.target, is_backward, is_plain, ctx.allow_tf32)[0]
    on_tensor_cores = has_tensor_cores(out.dtype, ctx.compute_capability, ctx.allow_tf32)

    def launch(make_kernel: Any, make_storage: Any, heads: int, length: int, *args: Any) -> None:
        parts = blocks_for(call.size, tiling.columns) if make_kernel is key_value_kernel else 1
        grid = (out.shape[0] * heads * blocks_for(length, tiling.warps * tiling.warp_rows), parts)
        smem = make_storage(tiling, out.dtype, on_tensor_cores)
        kernel = make_kernel(smem, tiling, on_tensor_cores)
        args = (*call.operands, call.mask, call.key, call.limits, *args, call.problem)
        ctx.launch(kernel, grid, tiling.warps * WARP_SIZE, *args, shared_bytes=smem.nbytes)

    return launch


def _decode(ctx: Any, call: Call, out: Any, stats: Any) -> None:
    (batch, _, heads, value_size), problem = out.shape, call.problem
    tiling, _ = choose_tiling(
        out.dtype, call.size, ctx.target, is_backward=False, is_plain=False, allow_tf32=ctx.allow_tf32
    )
    tiling = tiling._replace(warps=1, warp_rows=min(tiling.warp_rows, 16))
    on_tensor_cores = has_tensor_cores(out.dtype, ctx.compute_capability, ctx.allow_tf32)
    smem = forward_storage(tiling, out.dtype, on_tensor_cores)
    blocks = batch * heads // problem.group * blocks_for(problem.group, tiling.warp_rows)
    longest = min(problem.keys, call.limits.window) if call.limits else problem.keys
    splits = max(1, min(DECODE_BLOCKS * ctx.target.multiprocessors // blocks, longest // MIN_KEYS_PER_SPLIT))
    partials = ctx.empty((batch, heads, splits, value_size + 2), stats.dtype)
    kernel, args = decode_kernel(smem, tiling, on_tensor_cores), (*call.operands, call.limits, partials, problem)
    ctx.launch(kernel, (blocks, splits), WARP_SIZE, *args, shared_bytes=smem.nbytes)
    ctx.launch(merge_splits, blocks_for(out.size), THREADS, out, stats, partials)


def varlen_forward(ctx: Any, *arrays: Any, tiling: Tiling | None = None, **attrs: Any) -> None:
    *inputs, out, stats, lse = arrays
    call = describe(ctx, inputs, out, **attrs)
    if attrs.get("split_keys"):
        _decode(ctx, call, out, stats)
    else:
        launch = _launcher(ctx, call, out, is_backward=False, given=tiling)
        launch(forward_kernel, forward_storage, call.problem.heads, call.problem.queries, out, stats)
    if lse is not None:
        ctx.launch(log_sum_exp, blocks_for(lse.size), THREADS, lse, stats)


def row_terms(ctx: Any, out: Any, stats: Any, out_grad: Any, lse_grad: Any) -> Any:
    terms, size = ctx.empty((*stats.shape[:-1], TERMS), stats.dtype), out.shape[-1]
    kernel = terms_kernel(vector_width(size, out.dtype))
    ctx.launch(kernel, blocks_for(out.size // size * QUAD), THREADS, out, out_grad, stats, lse_grad, terms)
    return terms


def varlen_backward(ctx: Any, *arrays: Any, tiling: Tiling | None = None, **attrs: Any) -> None:
    *inputs, out, stats, out_grad, lse_grad, q_grad, k_grad, v_grad = arrays
    if out.shape[2] == 0:
        for grad in q_grad, k_grad, v_grad:
            ctx.fill(grad, 0)
        return
    call = describe(ctx, inputs, out, **attrs)
    launch, problem = _launcher(ctx, call, out, is_backward=True, given=tiling), call.problem
    rows = pad_rows(ctx, out_grad), row_terms(ctx, out, stats, out_grad, lse_grad)
    launch(query_kernel, query_storage, problem.heads, problem.queries, *rows, q_grad)
    launch(key_value_kernel, key_value_storage, problem.heads // problem.group, problem.keys, *rows, k_grad, v_grad)
