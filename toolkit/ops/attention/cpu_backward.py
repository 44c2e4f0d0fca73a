"""Flash attention's backward pass on the CPU. Each tile's probabilities P are rebuilt from the saved row statistics:

dV = P^T dO,   dS = P * (dO V^T - delta) / sqrt(size),   dQ = dS K,   dK = dS^T Q,   delta = rowsum(dO * O).
"""

import numpy as np

from toolkit.ops.attention.cpu_tiles import (
    KEY_TILE,
    Problem,
    add_weighted_rows,
    block_of,
    draw_keep_words,
    expect_key_tile,
    expect_queries,
    has_nan,
    hide_scores,
    is_tile_near_end,
    kv_start,
    pack_scaled_queries,
    panel_of,
    q_start,
    stats_start,
    visible_keys,
)
from toolkit.simd import vectors as simd
from toolkit.simd.jit import kernel
from toolkit.simd.lookahead import QUEUE_SIZE
from toolkit.simd.random import bit_of_each
from toolkit.simd.tiles import (
    CACHE_LINE,
    TILE_ROWS,
    aligned_start,
    clear_rows,
    copy_rows,
    copy_transposed,
    helper,
    keep_compact,
    multiply_panel,
    pack_panels,
    panel_width,
    round_up,
)
from toolkit.simd.vectors import pointer

QUERY_BLOCK = 128  # smaller than the forward pass's, because five arrays of this many rows must stay in cache
TILE_STRIDE = QUERY_BLOCK + 16  # not a power of two, which would put every row in the same cache sets
KEY_STEP = 2 * TILE_ROWS  # how closely dK and dV follow the causal diagonal


@kernel
def attend_backward(
    start, stop, sizes, q, k, v, boolean_mask, additive_mask, dropout_key, keep_scale, out, stats, out_grad,
    q_grad, k_grad, v_grad,
):  # fmt: skip
    """A task owns one key-value head and every query that reads it, so no two tasks add to the same gradient."""
    problem, width = Problem(*sizes), panel_width(q)
    padded_size = round_up(problem.size, width)
    elements = (2 * problem.keys + 5 * QUERY_BLOCK + 2 * KEY_TILE) * padded_size
    elements += 2 * KEY_TILE * TILE_STRIDE + 3 * QUERY_BLOCK + width
    scratch = np.empty(elements + CACHE_LINE, q.dtype), np.empty(2 * width, np.int32), np.zeros(QUEUE_SIZE, np.int64)
    inputs = pointer(q, 0), pointer(k, problem.k_offset), pointer(v, problem.v_offset)
    saved = pointer(out, 0), pointer(stats, 0), pointer(out_grad, 0)
    grads = pointer(q_grad, 0), pointer(k_grad, problem.k_offset), pointer(v_grad, problem.v_offset)
    masks = pointer(boolean_mask, 0), pointer(additive_mask, 0)
    for task in range(start, stop):
        for careful in False, True:
            if _kv_head_backward(
                problem, task, stop, inputs, saved, grads, masks, dropout_key, keep_scale, scratch, careful
            ):
                break


@helper
def _kv_head_backward(problem, task, stop, inputs, saved, grads, masks, dropout_key, keep_scale, scratch, careful):
    """Returns whether dQ is free of NaN."""
    keep_compact()
    workspace, words, queue = scratch[0], pointer(scratch[1], 0), pointer(scratch[2], 0)
    q, k, v = inputs
    out, stats, out_grad = saved
    q_grad, k_grad, v_grad = grads
    size, width = problem.size, panel_width(q)
    padded_size, out_stride = round_up(size, width), problem.heads * size

    k_sums = aligned_start(workspace)  # dK and dV: [panel, key, feature]
    v_sums = pointer(k_sums, problem.keys * padded_size)
    zeros = pointer(v_sums, problem.keys * padded_size)
    q_rows = pointer(zeros, width)  # Q and dO: [panel, query, feature]
    out_grad_rows = pointer(q_rows, QUERY_BLOCK * padded_size)
    q_panels = pointer(out_grad_rows, QUERY_BLOCK * padded_size)  # Q, dO and dQ: [panel, feature, query]
    out_grad_panels = pointer(q_panels, QUERY_BLOCK * size)
    q_sums = pointer(out_grad_panels, QUERY_BLOCK * size)
    k_tile = pointer(q_sums, QUERY_BLOCK * size)  # [key, feature]
    v_tile = pointer(k_tile, KEY_TILE * size)
    weights = pointer(v_tile, KEY_TILE * size)  # P and dS: [key, query]
    score_grads = pointer(weights, KEY_TILE * TILE_STRIDE)
    row_terms = pointer(score_grads, KEY_TILE * TILE_STRIDE)  # [3, query]
    clear_rows(k_sums, 0, 1, 2 * problem.keys * padded_size + width)

    is_clean = True
    blocks = problem.heads // problem.kv_heads * -(-problem.queries // QUERY_BLOCK)
    for number in range(task * blocks, (task + 1) * blocks):
        block, next_block = _nth_block(problem, number), _nth_block(problem, min(number + 1, stop * blocks - 1))
        length, out_corner = block.length, q_start(problem, block, out_stride)
        block_out_grad = pointer(out_grad, out_corner)
        pack_scaled_queries(problem, block, q_panels, q)
        pack_panels(q_rows, pointer(q, q_start(problem, block, problem.q_stride)), problem.q_stride, 1, length, size)
        pack_panels(out_grad_panels, block_out_grad, 1, out_stride, size, length)
        pack_panels(out_grad_rows, block_out_grad, out_stride, 1, length, size)
        _gather_row_terms(problem, block, row_terms, pointer(out, out_corner), block_out_grad, stats)
        clear_rows(q_sums, 0, 1, round_up(length, width) * size)

        end_key = visible_keys(problem, block)
        for first_key in range(0, end_key, KEY_TILE):
            corner, tile_keys = kv_start(problem, block, first_key), min(KEY_TILE, end_key - first_key)
            copy_rows(k_tile, size, pointer(k, corner), problem.kv_stride, tile_keys, size)
            copy_rows(v_tile, size, pointer(v, corner), problem.kv_stride, tile_keys, size)
            expect_key_tile(queue, problem, block, first_key + KEY_TILE, k, v)
            if number == (task + 1) * blocks - 1:
                expect_key_tile(queue, problem, block, first_key, k_grad, v_grad)
            if is_tile_near_end(problem, block, first_key, 1):
                expect_queries(queue, problem, block, q_grad, problem.q_stride)
                expect_queries(queue, problem, next_block, q, problem.q_stride)
                expect_queries(queue, problem, next_block, out_grad, out_stride)
                expect_queries(queue, problem, next_block, out, out_stride)
            for first in range(0, length, width):
                panel = panel_of(block, first, width)
                keys = min(KEY_TILE, visible_keys(problem, panel) - first_key)
                if keys <= 0:
                    continue
                p, ds = pointer(weights, first), pointer(score_grads, first)
                q_panel, out_grad_panel = pointer(q_panels, first * size), pointer(out_grad_panels, first * size)
                multiply_panel(p, TILE_STRIDE, zeros, 0, k_tile, size, 1, q_panel, width, size, keys, queue)
                hide_scores(problem, panel, first_key, keys, p, TILE_STRIDE, masks)
                multiply_panel(ds, TILE_STRIDE, zeros, 0, v_tile, size, 1, out_grad_panel, width, size, keys, queue)
                if problem.threshold:
                    draw_keep_words(problem, panel, first_key, dropout_key, words, width)
                _softmax_backward(problem, p, ds, keys, pointer(row_terms, first), words, keep_scale)
                add_weighted_rows(pointer(q_sums, first * size), k_tile, ds, TILE_STRIDE, keys, size, careful, queue)
                clear_rows(pointer(p, keys * TILE_STRIDE), TILE_STRIDE, tile_keys - keys, width)
                clear_rows(pointer(ds, keys * TILE_STRIDE), TILE_STRIDE, tile_keys - keys, width)
            _add_key_gradient(problem, block, first_key, tile_keys, v_sums, weights, out_grad_rows, queue)
            _add_key_gradient(problem, block, first_key, tile_keys, k_sums, score_grads, q_rows, queue)

        for first in range(0, length, width):
            panel = panel_of(block, first, width)
            target = pointer(q_grad, q_start(problem, panel, problem.q_stride))
            copy_transposed(target, problem.q_stride, pointer(q_sums, first * size), width, size, panel.length)
        is_clean &= not has_nan(q_sums, round_up(length, width) * size)

    # Not `kv_start`, which needs a query head: a shard may have none, and must still clear these gradients.
    batch, kv_head = divmod(task, problem.kv_heads)
    for feature in range(0, size, width):
        corner, filled = batch * problem.keys * problem.kv_stride + kv_head * size + feature, min(width, size - feature)
        for grad, sums in (k_grad, k_sums), (v_grad, v_sums):
            source = pointer(sums, feature * problem.keys)
            copy_rows(pointer(grad, corner), problem.kv_stride, source, width, problem.keys, filled)
    return is_clean


@helper
def _nth_block(problem, number):
    """Blocks are numbered through all heads and batches."""
    head, block = divmod(number, -(-problem.queries // QUERY_BLOCK))
    return block_of(problem, head, block * QUERY_BLOCK, QUERY_BLOCK)


@helper
def _gather_row_terms(problem, block, row_terms, out, out_grad, stats):
    """For each query: its largest score, 1 / its sum of weights, and delta."""
    keep_compact()
    clear_rows(row_terms, 0, 1, 3 * QUERY_BLOCK)
    block_stats = pointer(stats, stats_start(problem, block))
    for query in range(block.length):
        products = simd.full(out, 0)
        for feature in range(0, problem.size, simd.lanes(out)):
            index, left = query * problem.heads * problem.size + feature, problem.size - feature
            products += simd.load_part(out, index, left, 0) * simd.load_part(out_grad, index, left, 0)
        total = block_stats[2 * query + 1]
        row_terms[query] = block_stats[2 * query]
        row_terms[QUERY_BLOCK + query] = 1 / total if total != 0 else 0
        row_terms[2 * QUERY_BLOCK + query] = simd.sum_lanes(products)


@helper
def _softmax_backward(problem, scores, grads, keys, row_terms, words, keep_scale):
    """In place: scores become probabilities after dropout, and the gradients of those become dS."""
    keep_compact()
    width, scale = panel_width(scores), simd.full(scores, 1 / np.sqrt(problem.size))
    for lane in range(0, width, simd.lanes(scores)):
        largest, inverse_total = simd.load(row_terms, lane), simd.load(row_terms, QUERY_BLOCK + lane)
        delta = simd.load(row_terms, 2 * QUERY_BLOCK + lane)
        # Two short loops, because the processor overlaps more of the slow exponentials that way.
        for key in range(keys):
            index = key * TILE_STRIDE + lane
            simd.store(scores, index, simd.exp(simd.load(scores, index) - largest) * inverse_total)
        for key in range(keys):
            index = key * TILE_STRIDE + lane
            probability = simd.load(scores, index)
            kept = probability * keep_scale
            if problem.threshold:
                kept = simd.select(bit_of_each(scores, words, (key >> 5) * width + lane, key & 31), kept, 0)
            through_value = simd.select(kept == 0, 0, kept * simd.load(grads, index))  # a hidden value may be NaN
            simd.store(scores, index, kept)
            simd.store(grads, index, (through_value - probability * delta) * scale)


@helper
def _add_key_gradient(problem, block, first_key, tile_keys, sums, tile, rows, queue):
    """sums[key, feature] += tile[key, query] * rows[query, feature], summed over the queries that see the key."""
    keep_compact()
    width = panel_width(sums)
    for feature in range(0, problem.size, width):
        for key in range(0, tile_keys, KEY_STEP):
            query = max(0, first_key + key - problem.reach - block.first)
            target = pointer(sums, feature * problem.keys + (first_key + key) * width)
            factors, panel = (
                pointer(tile, key * TILE_STRIDE + query),
                pointer(rows, feature * block.length + query * width),
            )
            depth, height = block.length - query, min(KEY_STEP, tile_keys - key)
            multiply_panel(target, width, target, width, factors, TILE_STRIDE, 1, panel, width, depth, height, queue)
