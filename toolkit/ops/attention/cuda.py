"""Launchers for attention on a GPU: choose the tiles, and describe the call to the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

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
from toolkit.ops.attention.cuda_forward import forward_kernel, forward_storage
from toolkit.ops.attention.cuda_scores import QUAD, Problem, Tiling

# For each compiled head size: a warp's rows and the rows streamed in a step, forward and then backward, and the columns
# of dK and dV in a block. They are as large as the assembler can keep in registers. Dropout holds a fragment's bits in
# one word, so rows * step is at most 2048.
_TENSOR_CORES = {64: ((32, 32), (16, 64), 64), 128: ((16, 64), (16, 16), 128), 256: ((16, 16), (16, 16), 128)}
# sm_90 has more uniform instructions, which leaves registers for larger tiles unless a mask or dropout takes them.
_PLAIN_ON_SM_90 = _TENSOR_CORES | {64: ((32, 64), (32, 32), 64), 128: ((32, 32), (16, 32), 128)}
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


def shared_memory_budget(target: Target) -> int:
    return min(target.limits.shared_bytes_per_block, MAX_SHARED_BYTES)


def choose_tiling(dtype: np.dtype, size: int, target: Target, is_backward: bool, is_plain: bool) -> tuple[Tiling, int]:
    """The largest tiling that fits the card, and its bytes of shared memory."""
    on_tensor_cores = has_tensor_cores(dtype, target.compute_capability)
    if on_tensor_cores:
        table, min_step = _PLAIN_ON_SM_90 if is_plain and target.architecture == "sm_90" else _TENSOR_CORES, 16
    else:
        table, min_step = _FLOAT64 if dtype.itemsize == 8 else _FLOAT32, 8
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


def _describe(
    ctx: Any,
    k: Any,
    out: Any,
    is_packed: bool,
    *,
    causal_offset: int | None = None,
    dropout_rate: float = 0.0,
    keep_scale: float = 1.0,
) -> Problem:
    _, queries, heads, size = out.shape
    keys, kv_heads = k.shape[1], heads if is_packed else k.shape[2]
    first_batch, first_query, first_head, _ = ctx.offset("out")
    _, all_queries, all_heads, _ = ctx.global_shape("out")
    number = compute_dtype(out.dtype).type
    return Problem(
        queries=queries,
        keys=keys,
        heads=heads,
        group=heads // max(kv_heads, 1),
        key_slot=heads if is_packed else 0,
        value_slot=2 * heads if is_packed else 0,
        causal_offset=keys if causal_offset is None else max(-queries, min(causal_offset + first_query, keys)),
        scale=number(1 / math.sqrt(size)),
        keep_scale=number(keep_scale),
        drop_below=dropout_threshold(dropout_rate),
        first_row=(first_batch * all_heads + first_head) * all_queries + first_query,
        rows_per_batch=all_heads * all_queries,
        rows_per_head=all_queries,
    )


def _launcher(ctx: Any, out: Any, is_backward: bool, is_plain: bool) -> Callable[..., None]:
    """A function that starts a kernel with a block for each tile of `length` rows in each of `heads` heads."""
    batch, _, _, size = out.shape
    tiling, _ = choose_tiling(out.dtype, size, ctx.target, is_backward, is_plain)
    on_tensor_cores = has_tensor_cores(out.dtype, ctx.compute_capability)

    def launch(make_kernel: Any, make_storage: Any, heads: int, length: int, *args: Any) -> None:
        parts = blocks_for(size, tiling.columns) if make_kernel is key_value_kernel else 1
        grid = (batch * heads * blocks_for(length, tiling.warps * tiling.warp_rows), parts)
        smem = make_storage(tiling, out.dtype, on_tensor_cores)
        kernel = make_kernel(smem, tiling, on_tensor_cores)
        ctx.launch(kernel, grid, tiling.warps * WARP_SIZE, *args, shared_bytes=smem.nbytes)

    return launch


def _forward(ctx: Any, operands: list[Any], mask: Any, key: Any, out: Any, stats: Any, problem: Problem) -> None:
    launch = _launcher(ctx, out, is_backward=False, is_plain=mask is None and key is None)
    launch(forward_kernel, forward_storage, problem.heads, problem.queries, *operands, mask, key, out, stats, problem)


def _backward(
    ctx: Any,
    operands: list[Any],
    mask: Any,
    key: Any,
    out: Any,
    stats: Any,
    out_grad: Any,
    grads: list[Any],
    problem: Problem,
) -> None:
    if problem.heads == 0:
        for grad in grads:
            ctx.fill(grad, 0)
        return
    size = out.shape[-1]
    launch = _launcher(ctx, out, is_backward=True, is_plain=mask is None and key is None)
    terms = ctx.empty((*stats.shape[:-1], TERMS), stats.dtype)
    row_terms = terms_kernel(vector_width(size, out.dtype))
    ctx.launch(row_terms, blocks_for(out.size // size * QUAD), THREADS, out, out_grad, stats, terms)
    inputs = (*operands, mask, key, pad_rows(ctx, out_grad), terms)
    launch(query_kernel, query_storage, problem.heads, problem.queries, *inputs, grads[0], problem)
    launch(
        key_value_kernel, key_value_storage, problem.heads // problem.group, problem.keys, *inputs, *grads[1:], problem
    )


def _as_slots(packed: Any) -> Any:
    batch, length, three, heads, size = packed.shape
    return packed.reshape(batch, length, three * heads, size)


def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, key: Any, out: Any, stats: Any, **attrs: Any) -> None:
    operands = [pad_rows(ctx, operand) for operand in (q, k, v)]
    _forward(ctx, operands, mask, key, out, stats, _describe(ctx, k, out, False, **attrs))


def packed_forward(ctx: Any, qkv: Any, mask: Any, key: Any, out: Any, stats: Any, **attrs: Any) -> None:
    operands = [pad_rows(ctx, _as_slots(qkv))] * 3
    _forward(ctx, operands, mask, key, out, stats, _describe(ctx, qkv, out, True, **attrs))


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
    operands = [pad_rows(ctx, operand) for operand in (q, k, v)]
    _backward(ctx, operands, mask, key, out, stats, out_grad, list(grads), _describe(ctx, k, out, False, **attrs))


def packed_backward(
    ctx: Any, qkv: Any, mask: Any, key: Any, out: Any, stats: Any, out_grad: Any, qkv_grad: Any, **attrs: Any
) -> None:
    operands, grads = [pad_rows(ctx, _as_slots(qkv))] * 3, [_as_slots(qkv_grad)] * 3
    _backward(ctx, operands, mask, key, out, stats, out_grad, grads, _describe(ctx, qkv, out, True, **attrs))
