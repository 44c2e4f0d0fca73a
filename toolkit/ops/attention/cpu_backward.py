"""Flash attention's backward pass on the CPU. Each tile's probabilities P are rebuilt from the saved row statistics:

dV = P^T dO,   dS = P * (dO V^T - delta) * scale,   dQ = dS K,   dK = dS^T Q,   delta = rowsum(dO * O) - d lse.
"""

import numpy as np

from toolkit.ops.attention.cpu_tiles import (
    KEY_TILE,
    add_weighted_rows,
    block_of,
    copy_key_tile,
    draw_keep_words,
    expect_key_tile,
    expect_outputs,
    expect_queries,
    first_key_tile,
    has_nan,
    hide_scores,
    is_tile_near_end,
    keys_in_tile,
    mask_pointers,
    out_start,
    pack_scaled_queries,
    panel_of,
    q_start,
    shifted,
    stats_start,
    visible_keys,
)
from toolkit.simd import vectors as simd
from toolkit.simd.caches import BLOCKS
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

QUERY_BLOCK = BLOCKS.queries // 2  # less than the forward pass's, as five arrays of this many rows must stay in cache
TILE_STRIDE = QUERY_BLOCK + 16  # not a power of two, which would put every row in the same cache sets
KEY_STEP = 2 * TILE_ROWS  # how closely dK and dV follow the causal diagonal


@kernel
def attend_backward(
    start, stop, sizes, position, q, k, v, mask_arrays, dropout_key, keep_scale, out, stats, out_grad, lse_grad,
    q_grad, k_grad, v_grad,
):  # fmt: skip
    """A task owns one key-value head and every query that reads it, so no two tasks add to the same gradient."""
    problem, width = shifted(sizes, position), panel_width(q)
    padded_size = round_up(max(problem.size, problem.value_size), width)
    elements = (2 * problem.keys + 5 * QUERY_BLOCK + 2 * KEY_TILE) * padded_size
    elements += 2 * KEY_TILE * TILE_STRIDE + 3 * QUERY_BLOCK + width
    scratch = np.empty(elements + CACHE_LINE, q.dtype), np.empty(2 * width, np.int32), np.zeros(QUEUE_SIZE, np.int64)
    inputs = pointer(q, 0), pointer(k, problem.k_offset), pointer(v, problem.v_offset)
    saved = pointer(out, 0), pointer(stats, 0), pointer(out_grad, 0), pointer(lse_grad, 0), lse_grad.size > 0
    grads = pointer(q_grad, 0), pointer(k_grad, problem.k_offset), pointer(v_grad, problem.v_offset)
    masks = mask_pointers(mask_arrays)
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
    out, _, out_grad, _, _ = saved
    q_grad, k_grad, v_grad = grads
    size, value_size, width = problem.size, problem.value_size, panel_width(q)
    padded_size, out_stride = round_up(max(size, value_size), width), problem.heads * value_size

    k_sums = aligned_start(workspace)  # dK and dV: [panel, key, feature]
    v_sums = pointer(k_sums, problem.keys * padded_size)
    zeros = pointer(v_sums, problem.keys * padded_size)
    q_rows = pointer(zeros, width)  # Q and dO: [panel, query, feature]
    out_grad_rows = pointer(q_rows, QUERY_BLOCK * padded_size)
    q_panels = pointer(out_grad_rows, QUERY_BLOCK * padded_size)  # Q, dO and dQ: [panel, feature, query]
    out_grad_panels = pointer(q_panels, QUERY_BLOCK * size)
    q_sums = pointer(out_grad_panels, QUERY_BLOCK * value_size)
    k_tile = pointer(q_sums, QUERY_BLOCK * size)  # [key, feature]
    v_tile = pointer(k_tile, KEY_TILE * size)
    weights = pointer(v_tile, KEY_TILE * value_size)  # P and dS: [key, query]
    score_grads = pointer(weights, KEY_TILE * TILE_STRIDE)
    row_terms = pointer(score_grads, KEY_TILE * TILE_STRIDE)  # [3, query]
    clear_rows(k_sums, 0, 1, 2 * problem.keys * padded_size + width)

    is_clean = True
    blocks = problem.heads // problem.kv_heads * -(-problem.queries // QUERY_BLOCK)
    for number in range(task * blocks, (task + 1) * blocks):
        block, next_block = _nth_block(problem, number), _nth_block(problem, min(number + 1, stop * blocks - 1))
        length, block_out_grad = block.length, pointer(out_grad, out_start(problem, block))
        pack_scaled_queries(problem, block, q_panels, q)
        pack_panels(q_rows, pointer(q, q_start(problem, block)), problem.q_stride, 1, length, size)
        pack_panels(out_grad_panels, block_out_grad, 1, out_stride, value_size, length)
        pack_panels(out_grad_rows, block_out_grad, out_stride, 1, length, value_size)
        _gather_row_terms(problem, block, row_terms, saved)
        clear_rows(q_sums, 0, 1, round_up(length, width) * size)

        for first_key in range(first_key_tile(problem, block), visible_keys(problem, block), KEY_TILE):
            tile_keys = keys_in_tile(problem, block, first_key, masks)
            if tile_keys <= 0:
                continue
            copy_key_tile(problem, block, first_key, tile_keys, k_tile, v_tile, k, v)
            expect_key_tile(queue, problem, block, first_key + KEY_TILE, k, v)
            if number == (task + 1) * blocks - 1:
                expect_key_tile(queue, problem, block, first_key, k_grad, v_grad)
            if is_tile_near_end(problem, block, first_key, 1):
                expect_queries(queue, problem, block, q_grad)
                expect_queries(queue, problem, next_block, q)
                expect_outputs(queue, problem, next_block, out_grad)
                expect_outputs(queue, problem, next_block, out)
            for first in range(0, length, width):
                panel = panel_of(block, first, width)
                keys = keys_in_tile(problem, panel, first_key, masks)
                p, ds = pointer(weights, first), pointer(score_grads, first)
                if keys <= 0:
                    if problem.has_segments:  # the sums for dK and dV leave out only what position hides
                        clear_rows(p, TILE_STRIDE, tile_keys, width)
                        clear_rows(ds, TILE_STRIDE, tile_keys, width)
                    continue
                q_panel, grad_panel = pointer(q_panels, first * size), pointer(out_grad_panels, first * value_size)
                multiply_panel(p, TILE_STRIDE, zeros, 0, k_tile, size, 1, q_panel, width, size, keys, queue)
                hide_scores(problem, panel, first_key, keys, p, TILE_STRIDE, masks)
                multiply_panel(
                    ds, TILE_STRIDE, zeros, 0, v_tile, value_size, 1, grad_panel, width, value_size, keys, queue
                )
                if problem.threshold:
                    draw_keep_words(problem, panel, first_key, dropout_key, words, width)
                _softmax_backward(problem, p, ds, keys, pointer(row_terms, first), words, keep_scale)
                add_weighted_rows(pointer(q_sums, first * size), k_tile, ds, TILE_STRIDE, keys, size, careful, queue)
                clear_rows(pointer(p, keys * TILE_STRIDE), TILE_STRIDE, tile_keys - keys, width)
                clear_rows(pointer(ds, keys * TILE_STRIDE), TILE_STRIDE, tile_keys - keys, width)
            _add_key_gradient(problem, block, first_key, tile_keys, v_sums, weights, out_grad_rows, value_size, queue)
            _add_key_gradient(problem, block, first_key, tile_keys, k_sums, score_grads, q_rows, size, queue)

        for first in range(0, length, width):
            panel = panel_of(block, first, width)
            target = pointer(q_grad, q_start(problem, panel))
            copy_transposed(target, problem.q_stride, pointer(q_sums, first * size), width, size, panel.length)
        is_clean &= not has_nan(q_sums, round_up(length, width) * size)

    # Not `key_and_value`, which needs a query head: a shard may have none, and must still clear these gradients.
    batch, kv_head = divmod(task, problem.kv_heads)
    results = (k_grad, k_sums, problem.k_stride, size), (v_grad, v_sums, problem.v_stride, value_size)
    for grad, sums, stride, columns in results:
        for feature in range(0, columns, width):
            target = pointer(grad, batch * problem.keys * stride + kv_head * columns + feature)
            source = pointer(sums, feature * problem.keys)
            copy_rows(target, stride, source, width, problem.keys, min(width, columns - feature))
    return is_clean


@helper
def _nth_block(problem, number):
    """Blocks are numbered through all heads and batches."""
    head, block = divmod(number, -(-problem.queries // QUERY_BLOCK))
    return block_of(problem, head, block * QUERY_BLOCK, QUERY_BLOCK)


@helper
def _gather_row_terms(problem, block, row_terms, saved):
    """For each query: its largest score, 1 / its sum of weights, and delta."""
    keep_compact()
    clear_rows(row_terms, 0, 1, 3 * QUERY_BLOCK)
    out, stats, out_grad, lse_grad, has_lse_grad = saved
    first_row, size = stats_start(problem, block) // 2, problem.value_size
    block_stats = pointer(stats, 2 * first_row)
    for query in range(block.length):
        products = simd.full(out, 0)
        for feature in range(0, size, simd.lanes(out)):
            index, left = out_start(problem, block) + query * problem.heads * size + feature, size - feature
            products += simd.load_part(out, index, left, 0) * simd.load_part(out_grad, index, left, 0)
        total = block_stats[2 * query + 1]
        row_terms[query] = block_stats[2 * query]
        row_terms[QUERY_BLOCK + query] = 1 / total if total != 0 else 0
        row_terms[2 * QUERY_BLOCK + query] = simd.sum_lanes(products)
        if has_lse_grad and total != 0:
            row_terms[2 * QUERY_BLOCK + query] -= lse_grad[first_row + query]


@helper
def _softmax_backward(problem, scores, grads, keys, row_terms, words, keep_scale):
    """In place: scores become probabilities after dropout, and the gradients of those become dS."""
    keep_compact()
    width, scale = panel_width(scores), simd.full(scores, problem.scale)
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
def _add_key_gradient(problem, block, first_key, tile_keys, sums, tile, rows, size, queue):
    """sums[key, feature] += tile[key, query] * rows[query, feature], summed over the queries that see the key."""
    keep_compact()
    width = panel_width(sums)
    for feature in range(0, size, width):
        for key in range(0, tile_keys, KEY_STEP):
            query = max(0, first_key + key - problem.reach - block.first)
            target = pointer(sums, feature * problem.keys + (first_key + key) * width)
            factors, panel = (
                pointer(tile, key * TILE_STRIDE + query),
                pointer(rows, feature * block.length + query * width),
            )
            height = min(KEY_STEP, tile_keys - key)
            end = min(block.length, first_key + key + height - 1 - problem.reach + problem.window - block.first)
            depth = max(end - query, 0)
            multiply_panel(target, width, target, width, factors, TILE_STRIDE, 1, panel, width, depth, height, queue)
