"""Attention's backward kernels. With P the probabilities and dO the output's gradient::

    dV = P.T @ dO      dS = P * (dO @ V.T - delta)      dQ = scale * dS @ K      dK = scale * dS.T @ Q

where delta is each row's sum of dO * O, less the gradient of its log-sum-exp. dQ sums over keys while dK and dV sum
over queries. One kernel for both would need atomics; two kernels that each rebuild P do seven products in place of
five, and give the same bits on every run.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda

from toolkit.dtypes import compute_dtype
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
    global_tile,
    load,
    load_async,
    load_vector,
    mma,
    mma_simt,
    prefetch,
    quad_sum,
    rolled,
    store,
    thread_index,
    unrolled,
    vector_sum,
)
from toolkit.ops.attention.cuda_scores import (
    QUAD,
    TF32_GROWTH,
    Corner,
    Tiling,
    draw_kept,
    head_of,
    if_kept,
    key_range,
    keys_seen,
    load_keys,
    locate_block,
    make_scores,
    may_hide,
    prefetch_keys,
    query_range,
    shifted,
    staging_tile,
    step_range,
    this_warp,
    write_rows,
    zero_non_finite,
)

TERMS = 4
"""For each query: its maximum score, 1 / sum, delta, and one unused number that makes 16 bytes of them."""


@functools.cache
def terms_kernel(width: int) -> Any:
    @cuda.jit(lineinfo=True)
    def attention_row_terms(out, out_grad, stats, lse_grad, terms):
        """Four lanes per row of `out`: gather what the other two kernels need to know about each query."""
        batches, queries, heads, size = out.shape
        row, lane = divmod32(thread_index(), QUAD)
        is_inside = row < batches * queries * heads
        delta = cast_like(stats, 0)
        for turn in rolled((size // width + QUAD - 1 - lane) // QUAD if is_inside else 0):
            first = row * size + (turn * QUAD + lane) * width
            delta += vector_sum(load_vector(out, first, width) * load_vector(out_grad, first, width))
        delta = quad_sum(delta)
        if is_inside:
            token, head = divmod32(row, heads)
            batch, query = divmod32(token, queries)
            index = (batch * heads + head) * queries + query
            row_max, row_sum, zero = load(stats, 2 * index), load(stats, 2 * index + 1), cast_like(stats, 0)
            inverse = zero if row_sum == zero else cast_like(stats, 1) / row_sum
            if lse_grad is not None:
                delta -= zero if row_sum == zero else load(lse_grad, index)
            store(terms, index * TERMS + lane, row_max if lane == 0 else inverse if lane == 1 else delta)

    return attention_row_terms


@device_function
def terms_of(terms, problem, batch, head, first_query):
    start = ((batch * problem.heads + head) * problem.queries + first_query) * TERMS
    return global_tile(terms, start, problem.queries - first_query, TERMS, TERMS)


@device_function
def zero_hidden(grads, scores):
    """Keep a NaN in a hidden value out of dS."""
    for i in unrolled(scores.shape[0]):
        for j in unrolled(scores.shape[1]):
            grads[i, j] = cast_like(grads, 0) if scores[i, j] == cast_like(scores, -math.inf) else grads[i, j]


@device_function
def softmax_backward(scores, grads, kept, terms_tile, problem, by_key):
    """In place: scores become the probabilities that dropout kept, and dO @ V.T becomes dS."""
    for i in unrolled(scores.shape[0]):
        for j in unrolled(scores.shape[1]):
            query = scores.lane_column + scores.column_offset(j) if by_key else scores.lane_row + scores.row_offset(i)
            terms = load_vector(terms_tile.row(query), 0, TERMS)
            row_max, inverse, delta = terms[0], terms[1], terms[2]
            scores[i, j] = fast_exp(scores[i, j] - row_max) * inverse
            grads[i, j] = scores[i, j] * (if_kept(grads, i, j, kept) * problem.keep_scale - delta)
            scores[i, j] = if_kept(scores, i, j, kept)


@functools.cache
def query_storage(tiling: Tiling, dtype: np.dtype, on_tensor_cores: bool) -> SharedStorage:
    resident, streamed = (
        SharedTile(rows, tiling.size, dtype) for rows in (tiling.warps * tiling.warp_rows, tiling.step)
    )
    return SharedStorage(
        queries=resident,
        out_grads=resident,
        terms=SharedTile(resident.rows, TERMS, compute_dtype(dtype)),
        ring=Ring(2, streamed, streamed),
        staging=staging_tile(tiling, dtype, on_tensor_cores),
    )


@functools.cache
def query_kernel(smem: SharedStorage, tiling: Tiling, on_tensor_cores: bool) -> Any:
    SIZE, WARPS, WARP_QUERIES, KEYS_PER_STEP, _ = tiling
    BLOCK, QUERIES = WARPS * WARP_SIZE, WARPS * WARP_QUERIES
    multiply_add, GROWTH = (mma, TF32_GROWTH) if on_tensor_cores else (mma_simt, 1)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK, 2))
    def attention_query_grad(q, k, v, mask, random_key, limits, out_grad, terms, q_grad, given):
        """dQ. As in the forward kernel, a block owns a tile of queries, a warp some rows, and the keys stream past."""
        problem = shifted(given, limits)
        tiles = (problem.queries + QUERIES - 1) // QUERIES
        batch, head, tile = locate_block(tiles, problem.heads)
        kv_head = divmod32(head, problem.group)[0]
        first_query, warp_row = (tiles - 1 - tile) * QUERIES, this_warp() * WARP_QUERIES
        first_step, end_step = step_range(*key_range(problem, limits, batch, first_query, QUERIES), KEYS_PER_STEP)
        warp_first, warp_end = key_range(problem, limits, batch, first_query + warp_row, WARP_QUERIES)

        warp_queries = smem.queries.subtile(warp_row, 0, WARP_QUERIES, SIZE)
        warp_grads = smem.out_grads.subtile(warp_row, 0, WARP_QUERIES, SIZE)
        warp_terms = smem.terms.subtile(warp_row, 0, WARP_QUERIES, TERMS)
        query_grads = fragment(WARP_QUERIES, SIZE, q)

        if first_step < end_step:
            load_async(smem.queries, head_of(q, batch, head, first_query), BLOCK)
            load_async(smem.out_grads, head_of(out_grad, batch, head, first_query), BLOCK)
            load_async(smem.terms, terms_of(terms, problem, batch, head, first_query), BLOCK)
            load_keys(smem.ring, k, v, problem, batch, kv_head, first_step, BLOCK)
        for turn in rolled(end_step - first_step):
            step = first_step + turn
            smem.ring.wait()
            copies = prefetch_keys(smem.ring, k, v, problem, batch, kv_head, step + 1, end_step, BLOCK)
            corner = Corner(batch, head, first_query + warp_row, step * KEYS_PER_STEP)
            keys, values = smem.ring[step]
            scores = fragment(WARP_QUERIES, KEYS_PER_STEP, q)
            is_seen = warp_first - KEYS_PER_STEP < corner.key < warp_end
            if is_seen:
                multiply_add(scores, warp_queries, keys.T)
            if may_hide(mask, problem, limits, first_query, QUERIES, corner.key, KEYS_PER_STEP):
                cuda.syncthreads()
                zero_non_finite(keys, None, BLOCK, GROWTH)
            if is_seen:
                kept = draw_kept(scores, random_key, problem, corner, False)
                make_scores(scores, mask, problem, limits, corner, False)
                grads = fragment(WARP_QUERIES, KEYS_PER_STEP, q)
                multiply_add(grads, warp_grads, values.T)
                if may_hide(mask, problem, limits, corner.query, WARP_QUERIES, corner.key, KEYS_PER_STEP):
                    zero_hidden(grads, scores)
                softmax_backward(scores, grads, kept, warp_terms, problem, False)
                multiply_add(query_grads, grads, keys, smem.staging)
            copies.finish()

        query_grads *= problem.scale
        write_rows(head_of(q_grad, batch, head, first_query), smem.queries, query_grads, BLOCK)

    return attention_query_grad


@device_function
def prefetch_queries(ring, step, steps, q, out_grad, terms, problem, corner, threads):
    """Start copying the queries at `corner`, with their gradients and terms, into a step's stage, if there is one."""
    sources = (
        head_of(q, corner.batch, corner.head, corner.query),
        head_of(out_grad, corner.batch, corner.head, corner.query),
        terms_of(terms, problem, corner.batch, corner.head, corner.query),
    )
    copies = prefetch(ring[step], sources, threads, step < steps)
    ring.commit()
    return copies


@device_function
def next_corner(corner, first_query, end_query, count):
    """The next `count` queries of this head, or the first of the next head."""
    if corner.query + count < end_query:
        return Corner(corner.batch, corner.head, corner.query + count, corner.key)
    return Corner(corner.batch, corner.head + 1, first_query, corner.key)


@functools.cache
def key_value_storage(tiling: Tiling, dtype: np.dtype, on_tensor_cores: bool) -> SharedStorage:
    resident, streamed = (
        SharedTile(rows, tiling.size, dtype) for rows in (tiling.warps * tiling.warp_rows, tiling.step)
    )
    return SharedStorage(
        keys=resident,
        values=resident,
        ring=Ring(2, streamed, streamed, SharedTile(streamed.rows, TERMS, compute_dtype(dtype))),
        staging=staging_tile(tiling, dtype, on_tensor_cores),
    )


@functools.cache
def key_value_kernel(smem: SharedStorage, tiling: Tiling, on_tensor_cores: bool) -> Any:
    SIZE, WARPS, WARP_KEYS, QUERIES_PER_STEP, COLUMNS = tiling
    BLOCK, KEYS = WARPS * WARP_SIZE, WARPS * WARP_KEYS
    multiply_add = mma if on_tensor_cores else mma_simt

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK, 2))
    def attention_key_value_grad(q, k, v, mask, random_key, limits, out_grad, terms, k_grad, v_grad, given):
        """dK and dV. A block owns a tile of keys and a warp some of them; the queries of every head that uses them
        stream past. Scores are computed as K @ Q.T, so that P.T and dS.T arise in registers ready to be multiplied.
        """
        problem = shifted(given, limits)
        batch, kv_head, tile = locate_block(
            (problem.keys + KEYS - 1) // KEYS, divmod32(problem.heads, problem.group)[0]
        )
        first_key, warp_row = tile * KEYS, this_warp() * WARP_KEYS
        column = cuda.blockIdx.y * COLUMNS if COLUMNS < SIZE else 0
        first_query, end_query = query_range(problem, limits, batch, first_key, KEYS)
        warp_first, warp_end = query_range(problem, limits, batch, first_key + warp_row, WARP_KEYS)
        steps = (end_query - first_query + QUERIES_PER_STEP - 1) // QUERIES_PER_STEP * problem.group

        warp_keys = smem.keys.subtile(warp_row, 0, WARP_KEYS, SIZE)
        warp_values = smem.values.subtile(warp_row, 0, WARP_KEYS, SIZE)
        key_grads, value_grads = fragment(WARP_KEYS, COLUMNS, q), fragment(WARP_KEYS, COLUMNS, q)

        ahead = Corner(batch, kv_head * problem.group, first_query, first_key + warp_row)
        if steps > 0:
            load_async(smem.keys, head_of(k, batch, problem.key_slot + kv_head, first_key), BLOCK)
            load_async(smem.values, head_of(v, batch, problem.value_slot + kv_head, first_key), BLOCK)
            prefetch_queries(smem.ring, 0, steps, q, out_grad, terms, problem, ahead, BLOCK).finish()
        for step in rolled(steps):
            smem.ring.wait()
            corner = ahead
            ahead = next_corner(corner, first_query, end_query, QUERIES_PER_STEP)
            copies = prefetch_queries(smem.ring, step + 1, steps, q, out_grad, terms, problem, ahead, BLOCK)
            is_in_range = limits is None or warp_first - QUERIES_PER_STEP < corner.query < warp_end
            if is_in_range and corner.key < keys_seen(problem, corner.query, QUERIES_PER_STEP):
                queries, out_grads, terms_tile = smem.ring[step]
                scores = fragment(WARP_KEYS, QUERIES_PER_STEP, q)
                kept = draw_kept(scores, random_key, problem, corner, True)
                multiply_add(scores, warp_keys, queries.T)
                make_scores(scores, mask, problem, limits, corner, True)
                grads = fragment(WARP_KEYS, QUERIES_PER_STEP, q)
                multiply_add(grads, warp_values, out_grads.T)
                if may_hide(mask, problem, limits, corner.query, QUERIES_PER_STEP, corner.key, WARP_KEYS):
                    zero_hidden(grads, scores)
                softmax_backward(scores, grads, kept, terms_tile, problem, True)
                multiply_add(value_grads, scores, out_grads.subtile(0, column, QUERIES_PER_STEP, COLUMNS), smem.staging)
                multiply_add(key_grads, grads, queries.subtile(0, column, QUERIES_PER_STEP, COLUMNS), smem.staging)
            copies.finish()

        key_grads *= problem.scale
        value_grads *= problem.keep_scale
        key_target = head_of(k_grad, batch, problem.key_slot + kv_head, first_key)
        value_target = head_of(v_grad, batch, problem.value_slot + kv_head, first_key)
        write_rows(key_target.at(0, column), smem.keys, key_grads, BLOCK)
        write_rows(value_target.at(0, column), smem.values, value_grads, BLOCK)

    return attention_key_value_grad
