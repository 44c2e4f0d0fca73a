"""Attention's backward kernels. With P the probabilities and dO the output's gradient::

    dV = P.T @ dO      dS = P * (dO @ V.T - delta)      dQ = scale * dS @ K      dK = scale * dS.T @ Q

where delta is each row's sum of dO * O. dQ sums over keys while dK and dV sum over queries. One kernel for both would
need atomics; two kernels that each rebuild P do seven products in place of five, and give the same bits on every run.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda

from toolkit.kernel import (
    WARP_SIZE,
    cast_like,
    device_function,
    divmod32,
    load,
    load_vector,
    ptx,
    rolled,
    store,
    thread_index,
    unrolled,
    vector_sum,
)
from toolkit.kernel.fragments import (
    QUAD,
    Multiplier,
    clear,
    column_step,
    fragment_shape,
    lane_column,
    lane_row,
    quad_sum,
    row_step,
    scale,
)
from toolkit.kernel.tiles import (
    address_of,
    bytes_of,
    end_of,
    fetch,
    global_tile,
    moved,
    rest_of,
    shared_elements,
    shared_start,
    shared_tile,
    transposed,
    window,
)
from toolkit.ops.attention.cuda_scores import (
    Place,
    Tiling,
    draw_kept,
    exponential,
    fetch_keys,
    head_of,
    if_kept,
    keys_seen,
    locate_block,
    make_scores,
    may_hide,
    this_warp,
    warp_staging,
    write_rows,
    zero_non_finite,
)

TERMS = 4
"""For each query: its largest score, 1 / total, delta, and one unused number that makes a whole chunk of them."""


@functools.cache
def terms_kernel(width: int) -> Any:
    @cuda.jit(lineinfo=True)
    def attention_row_terms(out, out_grad, stats, terms):
        """Four lanes a row of `out`: gather what the other two kernels need to know about each query."""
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
            place = (batch * heads + head) * queries + query
            largest, total, zero = load(stats, 2 * place), load(stats, 2 * place + 1), cast_like(stats, 0)
            inverse = zero if total == zero else cast_like(stats, 1) / total
            store(terms, place * TERMS + lane, largest if lane == 0 else inverse if lane == 1 else delta)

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
            corner = address_of(terms_tile, lane_column() if by_key else lane_row(), 0)
            address = corner + (column_step(j) if by_key else row_step(i)) * terms_tile.row_bytes
            terms = load_vector(shared_elements(terms_tile.dtype, address), 0, TERMS)
            largest, inverse, delta = terms[0], terms[1], terms[2]
            scores[i, j] = exponential(scores[i, j] - largest) * inverse
            grads[i, j] = scores[i, j] * (if_kept(grads, i, j, kept) * problem.keep_scale - delta)
            scores[i, j] = if_kept(scores, i, j, kept)


@functools.cache
def query_kernel(multiplier: Multiplier, accumulator: type, tiling: Tiling) -> Any:
    SIZE, WARPS, WARP_QUERIES, KEYS_A_STEP, _ = tiling
    THREADS, QUERIES = WARPS * WARP_SIZE, WARPS * WARP_QUERIES
    SCORES, OUTPUT = fragment_shape(WARP_QUERIES, KEYS_A_STEP), fragment_shape(WARP_QUERIES, SIZE)
    multiply_tiles, multiply_fragment = multiplier

    @cuda.jit(lineinfo=True, launch_bounds=(THREADS, 2))
    def attention_query_grad(q, k, v, mask, random_key, out_grad, terms, q_grad, problem):
        """dQ. As in the forward kernel, a block owns a tile of queries, a warp some rows, and the keys stream past."""
        tiles = (problem.queries + QUERIES - 1) // QUERIES
        batch, head, tile = locate_block(tiles, problem.heads)
        kv_head = divmod32(head, problem.group)[0]
        first_query, warp_row = (tiles - 1 - tile) * QUERIES, this_warp() * WARP_QUERIES
        steps = (keys_seen(problem, first_query, QUERIES) + KEYS_A_STEP - 1) // KEYS_A_STEP
        warp_keys = keys_seen(problem, first_query + warp_row, WARP_QUERIES)

        query_tile = shared_tile(shared_start(), QUERIES, SIZE, q)
        grad_tile = shared_tile(end_of(query_tile), QUERIES, SIZE, q)
        terms_tile = shared_tile(end_of(grad_tile), QUERIES, TERMS, terms)
        key_tile = shared_tile(end_of(terms_tile), KEYS_A_STEP, SIZE, k)
        value_tile = shared_tile(end_of(key_tile), KEYS_A_STEP, SIZE, v)
        stage_bytes = 2 * bytes_of(key_tile)
        staging = warp_staging(key_tile.address + 2 * stage_bytes, WARP_QUERIES, KEYS_A_STEP, terms)
        warp_queries = window(query_tile, warp_row, 0, WARP_QUERIES, SIZE)
        warp_grads = window(grad_tile, warp_row, 0, WARP_QUERIES, SIZE)

        scores, grads = cuda.local.array(SCORES, accumulator), cuda.local.array(SCORES, accumulator)
        query_grads = cuda.local.array(OUTPUT, accumulator)
        clear(query_grads)

        if steps > 0:
            fetch(query_tile, head_of(q, batch, head, first_query), THREADS)
            fetch(grad_tile, head_of(out_grad, batch, head, first_query), THREADS)
            fetch(terms_tile, terms_of(terms, problem, batch, head, first_query), THREADS)
            fetch_keys(key_tile, value_tile, k, v, problem, batch, kv_head, 0, THREADS)
        for step in rolled(steps):
            ptx.wait_for_copies(0)
            cuda.syncthreads()
            if step + 1 < steps:
                fetch_keys(key_tile, value_tile, k, v, problem, batch, kv_head, step + 1, THREADS)
            place, offset = Place(batch, head, first_query + warp_row, step * KEYS_A_STEP), step % 2 * stage_bytes
            keys = moved(key_tile, offset)
            clear(scores)
            if place.key < warp_keys:
                multiply_tiles(scores, warp_queries, transposed(keys, True))
            if may_hide(mask, problem, first_query, place.key + KEYS_A_STEP):
                cuda.syncthreads()
                zero_non_finite(keys, None, THREADS)
            if place.key < warp_keys:
                kept = draw_kept(scores, random_key, problem, place, False)
                make_scores(scores, mask, problem, place, False)
                clear(grads)
                multiply_tiles(grads, warp_grads, transposed(moved(value_tile, offset), True))
                if may_hide(mask, problem, place.query, place.key + KEYS_A_STEP):
                    zero_hidden(grads, scores)
                softmax_backward(scores, grads, kept, rest_of(terms_tile, warp_row, 0), problem, False)
                multiply_fragment(query_grads, grads, keys, staging)

        scale(query_grads, problem.scale)
        write_rows(head_of(q_grad, batch, head, first_query), query_tile, query_grads, THREADS)

    return attention_query_grad


@device_function
def fetch_queries(tiles, q, out_grad, terms, problem, place, offset, threads):
    """Start copying the queries at `place`, with their gradients and terms, into the stage at `offset`."""
    query_tile, grad_tile, terms_tile = tiles
    fetch(moved(query_tile, offset), head_of(q, place.batch, place.head, place.query), threads)
    fetch(moved(grad_tile, offset), head_of(out_grad, place.batch, place.head, place.query), threads)
    fetch(moved(terms_tile, offset), terms_of(terms, problem, place.batch, place.head, place.query), threads)
    ptx.commit_copies()


@device_function
def next_place(place, problem, first_query, count):
    """The next `count` queries of this head, or the first of the next head."""
    if place.query + count < problem.queries:
        return Place(place.batch, place.head, place.query + count, place.key)
    return Place(place.batch, place.head + 1, first_query, place.key)


@functools.cache
def key_value_kernel(multiplier: Multiplier, accumulator: type, tiling: Tiling) -> Any:
    SIZE, WARPS, WARP_KEYS, QUERIES_A_STEP, COLUMNS = tiling
    THREADS, KEYS = WARPS * WARP_SIZE, WARPS * WARP_KEYS
    SCORES, OUTPUT = fragment_shape(WARP_KEYS, QUERIES_A_STEP), fragment_shape(WARP_KEYS, COLUMNS)
    multiply_tiles, multiply_fragment = multiplier

    @cuda.jit(lineinfo=True, launch_bounds=(THREADS, 2))
    def attention_key_value_grad(q, k, v, mask, random_key, out_grad, terms, k_grad, v_grad, problem):
        """dK and dV. A block owns a tile of keys and a warp some of them; the queries of every head that uses them
        stream past. Scores are computed as K @ Q.T, so that P.T and dS.T arise in registers ready to be multiplied.
        """
        batch, kv_head, tile = locate_block(
            (problem.keys + KEYS - 1) // KEYS, divmod32(problem.heads, problem.group)[0]
        )
        first_key, warp_row = tile * KEYS, this_warp() * WARP_KEYS
        column = cuda.blockIdx.y * COLUMNS if COLUMNS < SIZE else 0
        # Queries before `first_query` see none of these keys.
        first_query = min(max(first_key - problem.causal_offset, 0), problem.queries)
        steps = (problem.queries - first_query + QUERIES_A_STEP - 1) // QUERIES_A_STEP * problem.group

        key_tile = shared_tile(shared_start(), KEYS, SIZE, k)
        value_tile = shared_tile(end_of(key_tile), KEYS, SIZE, v)
        query_tile = shared_tile(end_of(value_tile), QUERIES_A_STEP, SIZE, q)
        grad_tile = shared_tile(end_of(query_tile), QUERIES_A_STEP, SIZE, q)
        terms_tile = shared_tile(end_of(grad_tile), QUERIES_A_STEP, TERMS, terms)
        stage_bytes = 2 * bytes_of(query_tile) + bytes_of(terms_tile)
        staging = warp_staging(query_tile.address + 2 * stage_bytes, WARP_KEYS, QUERIES_A_STEP, terms)
        warp_keys = window(key_tile, warp_row, 0, WARP_KEYS, SIZE)
        warp_values = window(value_tile, warp_row, 0, WARP_KEYS, SIZE)

        scores, grads = cuda.local.array(SCORES, accumulator), cuda.local.array(SCORES, accumulator)
        key_grads, value_grads = cuda.local.array(OUTPUT, accumulator), cuda.local.array(OUTPUT, accumulator)
        clear(key_grads)
        clear(value_grads)

        streamed = (query_tile, grad_tile, terms_tile)
        ahead = Place(batch, kv_head * problem.group, first_query, first_key + warp_row)
        if steps > 0:
            fetch(key_tile, head_of(k, batch, problem.key_slot + kv_head, first_key), THREADS)
            fetch(value_tile, head_of(v, batch, problem.value_slot + kv_head, first_key), THREADS)
            fetch_queries(streamed, q, out_grad, terms, problem, ahead, 0, THREADS)
        for step in rolled(steps):
            ptx.wait_for_copies(0)
            cuda.syncthreads()
            place, offset = ahead, step % 2 * stage_bytes
            ahead = next_place(place, problem, first_query, QUERIES_A_STEP)
            if step + 1 < steps:
                fetch_queries(streamed, q, out_grad, terms, problem, ahead, stage_bytes - offset, THREADS)
            if place.key < keys_seen(problem, place.query, QUERIES_A_STEP):
                queries, out_grads = moved(query_tile, offset), moved(grad_tile, offset)
                kept = draw_kept(scores, random_key, problem, place, True)
                clear(scores)
                multiply_tiles(scores, warp_keys, transposed(queries, True))
                make_scores(scores, mask, problem, place, True)
                clear(grads)
                multiply_tiles(grads, warp_values, transposed(out_grads, True))
                if may_hide(mask, problem, place.query, place.key + WARP_KEYS):
                    zero_hidden(grads, scores)
                softmax_backward(scores, grads, kept, moved(terms_tile, offset), problem, True)
                multiply_fragment(value_grads, scores, window(out_grads, 0, column, QUERIES_A_STEP, COLUMNS), staging)
                multiply_fragment(key_grads, grads, window(queries, 0, column, QUERIES_A_STEP, COLUMNS), staging)

        scale(key_grads, problem.scale)
        scale(value_grads, problem.keep_scale)
        key_target = head_of(k_grad, batch, problem.key_slot + kv_head, first_key)
        value_target = head_of(v_grad, batch, problem.value_slot + kv_head, first_key)
        write_rows(rest_of(key_target, 0, column), key_tile, key_grads, THREADS)
        write_rows(rest_of(value_target, 0, column), value_tile, value_grads, THREADS)

    return attention_key_value_grad
