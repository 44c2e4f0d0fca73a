"""Attention's forward kernel: tiles of scores and an online softmax, after FlashAttention-2 (Dao, 2023)."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda

from toolkit.kernel import (
    WARP_SIZE,
    Ring,
    SharedStorage,
    SharedTile,
    cast_like,
    device_function,
    divmod32,
    fast_exp,
    fragment,
    load,
    load_async,
    mma,
    mma_simt,
    quad_max,
    quad_sum,
    rolled,
    store,
    thread_index,
    unrolled,
)
from toolkit.ops.attention.cuda_scores import (
    PATCH,
    TF32_GROWTH,
    Corner,
    Tiling,
    draw_kept,
    head_of,
    if_kept,
    key_range,
    load_keys,
    locate_block,
    make_scores,
    may_hide,
    prefetch_keys,
    shifted,
    staging_tile,
    step_range,
    this_warp,
    write_rows,
    zero_non_finite,
)


@device_function
def online_softmax(scores, kept, row_max, row_sum, acc):
    """Turn scores into exp(score - maximum so far), and rescale what earlier tiles added under a smaller `row_max`."""
    for i in unrolled(scores.shape[0]):
        new_max = row_max[i]
        for j in unrolled(scores.shape[1]):
            new_max = max(new_max, scores[i, j])
        new_max = quad_max(new_max)
        # Until a row has seen a key its maximum is -inf, and -inf minus -inf is NaN.
        shift = new_max if new_max > cast_like(scores, -math.inf) else cast_like(scores, 0)
        correction = fast_exp(row_max[i] - shift)
        row_max[i] = new_max
        row_sum[i] *= correction
        for j in unrolled(acc.shape[1]):
            acc[i, j] *= correction
        for j in unrolled(scores.shape[1]):
            scores[i, j] = fast_exp(scores[i, j] - shift)
            row_sum[i] += scores[i, j]
            scores[i, j] = if_kept(scores, i, j, kept)


@device_function
def finish_rows(acc, row_max, row_sum, stats, problem, batch, head, first_query):
    """Divide each row by its sum, and save the two numbers from which backward rebuilds its probabilities."""
    zero = cast_like(acc, 0)
    for i in unrolled(acc.shape[0]):
        denominator = quad_sum(row_sum[i])
        saw_no_key = denominator == zero
        inverse = problem.keep_scale / denominator
        for j in unrolled(acc.shape[1]):
            acc[i, j] = zero if saw_no_key else acc[i, j] * inverse
        query = first_query + acc.lane_row + acc.row_offset(i)
        if acc.lane_column == 0 and query < problem.queries:
            row = (batch * problem.heads + head) * problem.queries + query
            store(stats, 2 * row, zero if saw_no_key else row_max[i])
            store(stats, 2 * row + 1, denominator)


@functools.cache
def forward_storage(tiling: Tiling, dtype: np.dtype, on_tensor_cores: bool) -> SharedStorage:
    streamed = SharedTile(tiling.step, tiling.size, dtype)
    return SharedStorage(
        queries=SharedTile(tiling.warps * tiling.warp_rows, tiling.size, dtype),
        ring=Ring(2, streamed, streamed),
        staging=staging_tile(tiling, dtype, on_tensor_cores),
    )


@functools.cache
def forward_kernel(smem: SharedStorage, tiling: Tiling, on_tensor_cores: bool) -> Any:
    SIZE, WARPS, WARP_QUERIES, KEYS_PER_STEP, _ = tiling
    BLOCK, QUERIES, LANE_ROWS = WARPS * WARP_SIZE, WARPS * WARP_QUERIES, WARP_QUERIES // PATCH
    multiply_add, GROWTH = (mma, TF32_GROWTH) if on_tensor_cores else (mma_simt, 1)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK, 2))
    def attention_forward(q, k, v, mask, random_key, limits, out, stats, given):
        """out = softmax(q @ k.T * scale + mask) @ v, with the scores never leaving registers.

        A block owns a tile of one head's queries, a warp some rows of it, and a thread a fragment of those. Keys and
        values stream through two stages of shared memory: one is multiplied while the other fills.
        """
        problem = shifted(given, limits)
        tiles = (problem.queries + QUERIES - 1) // QUERIES
        batch, head, tile = locate_block(tiles, problem.heads)
        kv_head = divmod32(head, problem.group)[0]
        first_query = (tiles - 1 - tile) * QUERIES  # under a causal mask late queries take longest, so they go first
        warp_row = this_warp() * WARP_QUERIES
        first_step, end_step = step_range(*key_range(problem, limits, batch, first_query, QUERIES), KEYS_PER_STEP)
        warp_first, warp_end = key_range(problem, limits, batch, first_query + warp_row, WARP_QUERIES)

        warp_queries = smem.queries.subtile(warp_row, 0, WARP_QUERIES, SIZE)
        acc = fragment(WARP_QUERIES, SIZE, q)
        row_max, row_sum = cuda.local.array(LANE_ROWS, acc.dtype), cuda.local.array(LANE_ROWS, acc.dtype)
        for i in unrolled(LANE_ROWS):
            row_max[i], row_sum[i] = -math.inf, 0

        if first_step < end_step:
            load_async(smem.queries, head_of(q, batch, head, first_query), BLOCK)
            load_keys(smem.ring, k, v, problem, batch, kv_head, first_step, BLOCK)
        for turn in rolled(end_step - first_step):
            step = first_step + turn
            smem.ring.wait()
            copies = prefetch_keys(smem.ring, k, v, problem, batch, kv_head, step + 1, end_step, BLOCK)
            corner = Corner(batch, head, first_query + warp_row, step * KEYS_PER_STEP)
            keys, values = smem.ring[step]
            if may_hide(mask, problem, limits, first_query, QUERIES, corner.key, KEYS_PER_STEP):
                zero_non_finite(values, keys, BLOCK, GROWTH)
            if warp_first - KEYS_PER_STEP < corner.key < warp_end:
                scores = fragment(WARP_QUERIES, KEYS_PER_STEP, q)
                kept = draw_kept(scores, random_key, problem, corner, False)
                multiply_add(scores, warp_queries, keys.T)
                make_scores(scores, mask, problem, limits, corner, False)
                online_softmax(scores, kept, row_max, row_sum, acc)
                multiply_add(acc, scores, values, smem.staging)
            copies.finish()

        finish_rows(acc, row_max, row_sum, stats, problem, batch, head, first_query + warp_row)
        write_rows(head_of(out, batch, head, first_query), smem.queries, acc, BLOCK)

    return attention_forward


@cuda.jit
def log_sum_exp(lse, stats):
    """One thread per query."""
    row = thread_index()
    if row < lse.size:
        store(lse, row, load(stats, 2 * row) + math.log(load(stats, 2 * row + 1)))
