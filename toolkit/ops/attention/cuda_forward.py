"""Attention's forward kernel: tiles of scores and an online softmax, after FlashAttention-2 (Dao, 2023)."""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda

from toolkit.kernel import WARP_SIZE, cast_like, device_function, divmod32, ptx, rolled, store, unrolled
from toolkit.kernel.fragments import (
    Multiplier,
    clear,
    fragment_shape,
    lane_column,
    lane_row,
    quad_max,
    quad_sum,
    row_step,
    scale_row,
)
from toolkit.kernel.tiles import bytes_of, end_of, fetch, moved, shared_start, shared_tile, transposed, window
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


@device_function
def online_softmax(scores, kept, largest, total, weighted):
    """Turn scores into exp(score - largest so far), and rescale what earlier tiles added under a smaller `largest`."""
    for i in unrolled(scores.shape[0]):
        new_largest = largest[i]
        for j in unrolled(scores.shape[1]):
            new_largest = max(new_largest, scores[i, j])
        new_largest = quad_max(new_largest)
        # Until a row has seen a key its largest is -inf, and -inf minus -inf is NaN.
        shift = new_largest if new_largest > cast_like(scores, -math.inf) else cast_like(scores, 0)
        correction = exponential(largest[i] - shift)
        largest[i] = new_largest
        total[i] *= correction
        scale_row(weighted, i, correction)
        for j in unrolled(scores.shape[1]):
            scores[i, j] = exponential(scores[i, j] - shift)
            total[i] += scores[i, j]
            scores[i, j] = if_kept(scores, i, j, kept)


@device_function
def finish_rows(weighted, largest, total, stats, problem, batch, head, first_query):
    """Divide each row by its total, and save the two numbers from which backward rebuilds its probabilities."""
    zero = cast_like(weighted, 0)
    for i in unrolled(weighted.shape[0]):
        row_total = quad_sum(total[i])
        saw_no_key = row_total == zero
        inverse = problem.keep_scale / row_total
        for j in unrolled(weighted.shape[1]):
            weighted[i, j] = zero if saw_no_key else weighted[i, j] * inverse
        query = first_query + lane_row() + row_step(i)
        if lane_column() == 0 and query < problem.queries:
            row = (batch * problem.heads + head) * problem.queries + query
            store(stats, 2 * row, zero if saw_no_key else largest[i])
            store(stats, 2 * row + 1, row_total)


@functools.cache
def forward_kernel(multiplier: Multiplier, accumulator: type, tiling: Tiling) -> Any:
    SIZE, WARPS, WARP_QUERIES, KEYS_A_STEP, _ = tiling
    THREADS, QUERIES = WARPS * WARP_SIZE, WARPS * WARP_QUERIES
    SCORES, OUTPUT = fragment_shape(WARP_QUERIES, KEYS_A_STEP), fragment_shape(WARP_QUERIES, SIZE)
    LANE_ROWS = SCORES[0]
    multiply_tiles, multiply_fragment = multiplier

    @cuda.jit(lineinfo=True, launch_bounds=(THREADS, 2))
    def attention_forward(q, k, v, mask, random_key, out, stats, problem):
        """out = softmax(q @ k.T * scale + mask) @ v, with the scores never leaving registers.

        A block owns a tile of one head's queries, a warp some rows of it, and a thread a fragment of those. Keys and
        values stream through two stages of shared memory: one is multiplied while the other fills.
        """
        tiles = (problem.queries + QUERIES - 1) // QUERIES
        batch, head, tile = locate_block(tiles, problem.heads)
        kv_head = divmod32(head, problem.group)[0]
        first_query = (tiles - 1 - tile) * QUERIES  # under a causal mask late queries take longest, so they go first
        warp_row = this_warp() * WARP_QUERIES
        steps = (keys_seen(problem, first_query, QUERIES) + KEYS_A_STEP - 1) // KEYS_A_STEP
        warp_keys = keys_seen(problem, first_query + warp_row, WARP_QUERIES)

        query_tile = shared_tile(shared_start(), QUERIES, SIZE, q)
        key_tile = shared_tile(end_of(query_tile), KEYS_A_STEP, SIZE, k)
        value_tile = shared_tile(end_of(key_tile), KEYS_A_STEP, SIZE, v)
        stage_bytes = 2 * bytes_of(key_tile)
        staging = warp_staging(key_tile.address + 2 * stage_bytes, WARP_QUERIES, KEYS_A_STEP, stats)
        warp_queries = window(query_tile, warp_row, 0, WARP_QUERIES, SIZE)

        scores, weighted = cuda.local.array(SCORES, accumulator), cuda.local.array(OUTPUT, accumulator)
        largest, total = cuda.local.array(LANE_ROWS, accumulator), cuda.local.array(LANE_ROWS, accumulator)
        clear(weighted)
        for i in unrolled(LANE_ROWS):
            largest[i], total[i] = -math.inf, 0

        if steps > 0:
            fetch(query_tile, head_of(q, batch, head, first_query), THREADS)
            fetch_keys(key_tile, value_tile, k, v, problem, batch, kv_head, 0, THREADS)
        for step in rolled(steps):
            # Past this barrier the step's tiles have arrived, and every warp is done with the other stage.
            ptx.wait_for_copies(0)
            cuda.syncthreads()
            if step + 1 < steps:
                fetch_keys(key_tile, value_tile, k, v, problem, batch, kv_head, step + 1, THREADS)
            place, offset = Place(batch, head, first_query + warp_row, step * KEYS_A_STEP), step % 2 * stage_bytes
            keys, values = moved(key_tile, offset), moved(value_tile, offset)
            if may_hide(mask, problem, first_query, place.key + KEYS_A_STEP):
                zero_non_finite(values, keys, THREADS)
            if place.key < warp_keys:
                kept = draw_kept(scores, random_key, problem, place, False)
                clear(scores)
                multiply_tiles(scores, warp_queries, transposed(keys, True))
                make_scores(scores, mask, problem, place, False)
                online_softmax(scores, kept, largest, total, weighted)
                multiply_fragment(weighted, scores, values, staging)

        finish_rows(weighted, largest, total, stats, problem, batch, head, first_query + warp_row)
        write_rows(head_of(out, batch, head, first_query), query_tile, weighted, THREADS)

    return attention_forward
