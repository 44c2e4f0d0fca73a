"""Attention for one query, after Flash-Decoding (Dao et al., 2023).

One query a head cannot fill a GPU, so blocks share the keys. Each leaves its unnormalised sum with its softmax
statistics, and a second kernel merges those.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda

from toolkit.kernel import (
    WARP_SIZE,
    SharedStorage,
    cast_like,
    divmod32,
    fast_exp,
    fragment,
    global_tile,
    load,
    load_async,
    maximum,
    mma,
    mma_simt,
    mul_rn,
    quad_sum,
    rolled,
    store,
    thread_index,
    unrolled,
)
from toolkit.ops.attention.cuda_forward import online_softmax
from toolkit.ops.attention.cuda_scores import PATCH, Tiling, key_range, locate_block, shifted

MIN_KEYS_PER_SPLIT = 128
ALL_KEPT = 2**64 - 1


@functools.cache
def decode_kernel(smem: SharedStorage, tiling: Tiling, on_tensor_cores: bool) -> Any:
    SIZE, _, HEADS, KEYS_PER_STEP, _ = tiling
    LANE_ROWS = HEADS // PATCH
    multiply_add = mma if on_tensor_cores else mma_simt

    @cuda.jit(lineinfo=True, launch_bounds=(WARP_SIZE, 2))
    def attention_decode(q, k, v, limits, partials, given):
        """A block is one warp. Its rows are query heads that share a key head, and it owns an even share of the keys.

        partials: [batch, heads, splits, value size + 2], with the maximum and the sum after the weighted values.
        """
        problem, (_, _, splits, columns) = shifted(given, limits), partials.shape
        kv_heads, tiles = k.shape[2], (problem.group + HEADS - 1) // HEADS
        batch, kv_head, tile = locate_block(tiles, kv_heads)
        first_row = batch * problem.heads + kv_head * problem.group + tile * HEADS
        rows = problem.group - tile * HEADS
        first, end = key_range(problem, limits, batch, 0, 1)
        share = (max(end - first, 0) + splits - 1) // splits
        first += cuda.blockIdx.y * share
        count = min(share, end - first)
        token, steps = (batch * problem.keys + first) * kv_heads + kv_head, (count + KEYS_PER_STEP - 1) // KEYS_PER_STEP
        own_keys = global_tile(k, token * k.shape[3], count, k.shape[3], kv_heads * k.shape[3])
        own_values = global_tile(v, token * v.shape[3], count, v.shape[3], kv_heads * v.shape[3])

        acc = fragment(HEADS, SIZE, q)
        row_max, row_sum = cuda.local.array(LANE_ROWS, acc.dtype), cuda.local.array(LANE_ROWS, acc.dtype)
        for i in unrolled(LANE_ROWS):
            row_max[i], row_sum[i] = -math.inf, 0
        if steps > 0:
            load_async(smem.queries, global_tile(q, first_row * q.shape[3], rows, q.shape[3], q.shape[3]), WARP_SIZE)
        for ahead in rolled(steps + 1):  # the copies run a step ahead of the products
            smem.ring.wait()
            if ahead < steps:
                keys, values = smem.ring[ahead]
                load_async(keys, own_keys.at(ahead * KEYS_PER_STEP, 0), WARP_SIZE)
                load_async(values, own_values.at(ahead * KEYS_PER_STEP, 0), WARP_SIZE)
            smem.ring.commit()
            if ahead > 0:
                keys, values = smem.ring[ahead - 1]
                scores = fragment(HEADS, KEYS_PER_STEP, q)
                multiply_add(scores, smem.queries, keys.T)
                left = count - (ahead - 1) * KEYS_PER_STEP - scores.lane_column
                for i in unrolled(scores.shape[0]):
                    for j in unrolled(scores.shape[1]):
                        score = mul_rn(scores[i, j], problem.scale)
                        scores[i, j] = score if scores.column_offset(j) < left else cast_like(scores, -math.inf)
                online_softmax(scores, ALL_KEPT, row_max, row_sum, acc)
                multiply_add(acc, scores, values, smem.staging)

        for i in unrolled(LANE_ROWS):
            row, total = acc.lane_row + acc.row_offset(i), quad_sum(row_sum[i])
            index = ((first_row + row) * splits + cuda.blockIdx.y) * columns
            for j in unrolled(acc.shape[1]):
                if row < rows and acc.lane_column + acc.column_offset(j) < columns - 2:
                    store(partials, index + acc.lane_column + acc.column_offset(j), acc[i, j])
            if row < rows and acc.lane_column == 0:
                store(partials, index + columns - 2, row_max[i])
                store(partials, index + columns - 1, total)

    return attention_decode


@cuda.jit(lineinfo=True)
def merge_splits(out, stats, partials):
    """One thread per element of `out`. A split counts for exp(its maximum - the maximum of all)."""
    _, _, splits, columns = partials.shape
    if thread_index() >= out.size:
        return
    row, column = divmod32(thread_index(), columns - 2)
    zero, row_max = cast_like(stats, 0), cast_like(stats, -math.inf)
    for split in rolled(splits):
        row_max = maximum(row_max, load(partials, (row * splits + split + 1) * columns - 2))
    shift, row_sum, acc = zero if row_max == cast_like(stats, -math.inf) else row_max, zero, zero
    for split in rolled(splits):
        index = (row * splits + split) * columns
        weight = fast_exp(load(partials, index + columns - 2) - shift)
        row_sum += weight * load(partials, index + columns - 1)
        acc += weight * load(partials, index + column)
    store(out, thread_index(), zero if row_sum == zero else acc / row_sum)
    if column == 0:
        store(stats, 2 * row, shift)
        store(stats, 2 * row + 1, row_sum)
