"""Flash attention on the CPU: softmax is built up one tile of keys at a time, so no row of scores is ever whole."""

import numpy as np

from toolkit.ops.attention.cpu_tiles import (
    KEY_TILE,
    QUERY_BLOCK,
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
    shifted,
    stats_start,
    visible_keys,
)
from toolkit.simd import vectors as simd
from toolkit.simd.jit import kernel
from toolkit.simd.lookahead import QUEUE_SIZE
from toolkit.simd.random import bit_of_each
from toolkit.simd.tiles import (
    CACHE_LINE,
    aligned_start,
    clear_rows,
    copy_transposed,
    helper,
    keep_compact,
    multiply_panel,
    panel_width,
    round_up,
)
from toolkit.simd.vectors import pointer


@kernel
def attend(start, stop, sizes, position, q, k, v, mask_arrays, dropout_key, keep_scale, out, stats):
    """A task owns one block of queries of one head."""
    problem, width = shifted(sizes, position), panel_width(q)
    elements = (QUERY_BLOCK + KEY_TILE) * (problem.size + problem.value_size)
    elements += 2 * QUERY_BLOCK + (KEY_TILE + 1) * width
    scratch = np.empty(elements + CACHE_LINE, q.dtype), np.empty(2 * width, np.int32), np.zeros(QUEUE_SIZE, np.int64)
    inputs = pointer(q, 0), pointer(k, problem.k_offset), pointer(v, problem.v_offset)
    masks = mask_pointers(mask_arrays)
    for task in range(start, stop):
        blocks = _task_block(problem, task), _task_block(problem, min(task + 1, stop - 1))
        for careful in False, True:
            if _attend_block(problem, blocks, inputs, masks, dropout_key, keep_scale, out, stats, scratch, careful):
                break


@helper
def _task_block(problem, task):
    """Early and late blocks alternate, which evens out the threads' shares of a causal triangle."""
    blocks = -(-problem.queries // QUERY_BLOCK)
    head, turn = divmod(task, blocks)
    return block_of(problem, head, (blocks - 1 - turn // 2 if turn % 2 else turn // 2) * QUERY_BLOCK, QUERY_BLOCK)


@helper
def _attend_block(problem, blocks, inputs, masks, dropout_key, keep_scale, out, stats, scratch, careful):
    """Returns whether the output is free of NaN."""
    keep_compact()
    (q, k, v), (block, next_block) = inputs, blocks
    workspace, words, queue = scratch[0], pointer(scratch[1], 0), pointer(scratch[2], 0)
    size, value_size, width = problem.size, problem.value_size, panel_width(q)
    padded = round_up(block.length, width)
    q_panels = aligned_start(workspace)  # [panel, feature, query]
    k_tile = pointer(q_panels, padded * size)  # [key, feature]
    v_tile = pointer(k_tile, KEY_TILE * size)
    scores = pointer(v_tile, KEY_TILE * value_size)  # [key, query] of one panel
    largest = pointer(scores, KEY_TILE * width)  # [query]
    total = pointer(largest, padded)
    sums = pointer(total, padded)  # [panel, feature, query]
    zeros = pointer(sums, padded * value_size)

    pack_scaled_queries(problem, block, q_panels, q)
    clear_rows(total, 0, 1, padded + padded * value_size + width)
    for query in range(padded):
        largest[query] = -np.inf

    end_key = visible_keys(problem, block)
    for first_key in range(first_key_tile(problem, block), end_key, KEY_TILE):
        tile_keys = keys_in_tile(problem, block, first_key, masks)
        if tile_keys <= 0:
            continue
        copy_key_tile(problem, block, first_key, tile_keys, k_tile, v_tile, k, v)
        if first_key + KEY_TILE < end_key:
            expect_key_tile(queue, problem, block, first_key + KEY_TILE, k, v)
        else:
            expect_key_tile(queue, problem, next_block, first_key_tile(problem, next_block), k, v)
        if is_tile_near_end(problem, block, first_key, 3):
            expect_outputs(queue, problem, block, pointer(out, 0))
            expect_queries(queue, problem, next_block, q)
        for first in range(0, block.length, width):
            panel = panel_of(block, first, width)
            keys = keys_in_tile(problem, panel, first_key, masks)
            if keys <= 0:
                continue
            q_panel, panel_sums = pointer(q_panels, first * size), pointer(sums, first * value_size)
            multiply_panel(scores, width, zeros, 0, k_tile, size, 1, q_panel, width, size, keys, queue)
            hide_scores(problem, panel, first_key, keys, scores, width, masks)
            _update_softmax(scores, keys, pointer(largest, first), pointer(total, first), panel_sums, value_size)
            if problem.threshold:
                draw_keep_words(problem, panel, first_key, dropout_key, words, width)
                _drop(scores, keys, words)
            add_weighted_rows(panel_sums, v_tile, scores, width, keys, value_size, careful, queue)

    for first in range(0, block.length, width):
        panel, panel_sums = panel_of(block, first, width), pointer(sums, first * value_size)
        _normalize(panel_sums, pointer(total, first), keep_scale, value_size)
        target = pointer(out, out_start(problem, panel))
        copy_transposed(target, problem.heads * value_size, panel_sums, width, value_size, panel.length)
    block_stats = pointer(stats, stats_start(problem, block))
    for query in range(block.length):
        block_stats[2 * query] = largest[query] if total[query] != 0 else 0
        block_stats[2 * query + 1] = total[query]
    return not has_nan(sums, padded * value_size)


@helper
def _update_softmax(scores, keys, largest, total, sums, size):
    """Turn scores into exp(score - largest so far), and rescale what earlier tiles added under a smaller largest."""
    keep_compact()
    width = panel_width(scores)
    for lane in range(0, width, simd.lanes(scores)):
        old_largest = new_largest = simd.load(largest, lane)
        for key in range(keys):
            new_largest = simd.maximum(simd.load(scores, key * width + lane), new_largest)
        simd.store(largest, lane, new_largest)
        shift = simd.select(new_largest == -np.inf, 0, new_largest)  # -inf - -inf would be NaN

        tile_total = simd.full(scores, 0)
        for key in range(keys):
            weight = simd.exp(simd.load(scores, key * width + lane) - shift)
            simd.store(scores, key * width + lane, weight)
            tile_total += weight

        correction = simd.exp(old_largest - shift)
        simd.store(total, lane, simd.load(total, lane) * correction + tile_total)
        for feature in range(size):
            simd.store(sums, feature * width + lane, simd.load(sums, feature * width + lane) * correction)


@helper
def _drop(weights, keys, words):
    keep_compact()
    width = panel_width(weights)
    for key in range(keys):
        for lane in range(0, width, simd.lanes(weights)):
            is_kept = bit_of_each(weights, words, (key >> 5) * width + lane, key & 31)
            simd.store(weights, key * width + lane, simd.select(is_kept, simd.load(weights, key * width + lane), 0))


@helper
def _normalize(sums, total, keep_scale, size):
    keep_compact()
    width = panel_width(sums)
    for lane in range(0, width, simd.lanes(sums)):
        divisor = simd.load(total, lane)
        factor = simd.select(divisor == 0, 0, keep_scale / divisor)
        for feature in range(size):
            simd.store(sums, feature * width + lane, simd.load(sums, feature * width + lane) * factor)
