"""What the CPU's forward and backward attention kernels share.

A tile of scores is stored transposed, as [key, query], so each lane follows one query and softmax needs no sum across
lanes. A *panel* is as many queries as the register tile is wide.
"""

from typing import NamedTuple

import numpy as np

from toolkit.simd import vectors as simd
from toolkit.simd.lookahead import expect_rows
from toolkit.simd.random import keep_bits
from toolkit.simd.tiles import helper, keep_compact, multiply_panel, pack_panels, panel_width, round_up
from toolkit.simd.vectors import pointer

KEY_TILE = 64  # one call of keep_bits covers a tile
QUERY_BLOCK = 256  # queries that share each copy of a key tile
NO_MASK, BOOLEAN_MASK, ADDITIVE_MASK = range(3)


class Problem(NamedTuple):
    """The sizes of one shard. Strides are in elements, from one token to the next."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    q_stride: int
    kv_stride: int
    k_offset: int
    v_offset: int
    reach: int  # local query i sees the keys up to i + reach
    mask_kind: int
    mask_batch_stride: int
    mask_head_stride: int
    mask_query_stride: int
    mask_key_stride: int
    threshold: int  # 0 without dropout
    first_dropout_row: int
    global_heads: int
    global_queries: int


class Queries(NamedTuple):
    """Consecutive queries of one head."""

    batch: int
    head: int
    first: int
    length: int


@helper
def q_start(problem, queries, stride):
    return (queries.batch * problem.queries + queries.first) * stride + queries.head * problem.size


@helper
def kv_start(problem, queries, key):
    """In the key-value head that these queries read."""
    kv_head = queries.head // (problem.heads // problem.kv_heads)
    return (queries.batch * problem.keys + key) * problem.kv_stride + kv_head * problem.size


@helper
def stats_start(problem, queries):
    return 2 * ((queries.batch * problem.heads + queries.head) * problem.queries + queries.first)


@helper
def visible_keys(problem, queries):
    """How many keys the last of these queries sees, before any mask. May be negative."""
    return min(problem.keys, queries.first + queries.length + problem.reach)


@helper
def block_of(problem, head, first, most):
    """Up to `most` queries. Heads are numbered through the whole batch."""
    return Queries(head // problem.heads, head % problem.heads, first, min(most, problem.queries - first))


@helper
def panel_of(block, first, width):
    return Queries(block.batch, block.head, block.first + first, min(width, block.length - first))


@helper
def expect_queries(queue, problem, queries, array, stride):
    expect_rows(queue, pointer(array, q_start(problem, queries, stride)), stride, queries.length, problem.size)


@helper
def expect_key_tile(queue, problem, queries, first_key, k, v):
    keys = min(KEY_TILE, visible_keys(problem, queries) - first_key)
    if keys > 0:
        for array in k, v:
            expect_rows(
                queue, pointer(array, kv_start(problem, queries, first_key)), problem.kv_stride, keys, problem.size
            )


@helper
def is_tile_near_end(problem, queries, first_key, tiles_after):
    """Whether so many tiles of keys follow this one. Where there are too few, the first tile will do."""
    return first_key // KEY_TILE == max(0, (visible_keys(problem, queries) - 1) // KEY_TILE - tiles_after)


@helper
def pack_scaled_queries(problem, block, q_panels, q):
    """q / sqrt(size), as [panel, size, query]."""
    keep_compact()
    source = pointer(q, q_start(problem, block, problem.q_stride))
    pack_panels(q_panels, source, 1, problem.q_stride, problem.size, block.length)
    scale = simd.full(q, 1 / np.sqrt(problem.size))
    for index in range(0, round_up(block.length, panel_width(q)) * problem.size, simd.lanes(q)):
        simd.store(q_panels, index, simd.load(q_panels, index) * scale)


@helper
def hide_scores(problem, panel, first_key, keys, scores, stride, masks):
    """Apply the mask and causality. A hidden score is replaced, not added to, so that NaN cannot leak from it."""
    keep_compact()
    boolean, additive = masks
    if problem.mask_kind != NO_MASK:
        corner = panel.batch * problem.mask_batch_stride + panel.head * problem.mask_head_stride
        corner += panel.first * problem.mask_query_stride + first_key * problem.mask_key_stride
        for query in range(panel.length):
            column, row = pointer(scores, query), corner + query * problem.mask_query_stride
            if problem.mask_kind == BOOLEAN_MASK:
                for key in range(keys):
                    if boolean[row + key * problem.mask_key_stride] == 0:
                        column[key * stride] = -np.inf
            else:
                for key in range(keys):
                    bias = additive[row + key * problem.mask_key_stride]
                    column[key * stride] = bias if bias == -np.inf else column[key * stride] + bias

    last_common_key = panel.first + problem.reach - first_key
    for key in range(max(0, last_common_key + 1), keys):
        for lane in range(0, panel_width(scores), simd.lanes(scores)):
            is_seen = simd.lane_numbers(scores) >= key - last_common_key - lane
            index = key * stride + lane
            simd.store(scores, index, simd.select(is_seen, simd.load(scores, index), -np.inf))


@helper
def draw_keep_words(problem, panel, first_key, dropout_key, words, width):
    """Bit (key % 32) of words[key // 32, query] says whether dropout keeps that probability."""
    keep_compact()
    head = panel.batch * problem.global_heads + panel.head
    first_row = problem.first_dropout_row + head * problem.global_queries + panel.first
    for query in range(panel.length):
        bits = keep_bits(dropout_key, first_row + query, first_key, problem.threshold)
        words[query], words[width + query] = bits, bits >> 32


@helper
def add_weighted_rows(sums, tile, weights, weight_stride, keys, size, careful, queue):
    """sums[feature, query] += tile[key, feature] * weights[key, query], summed over the keys.

    0 * NaN is NaN, so a hidden key that holds one would spoil the sums. When they come out NaN, the kernels run again
    with `careful`, which skips zero weights.
    """
    keep_compact()
    width = panel_width(sums)
    if not careful:
        multiply_panel(sums, width, sums, width, tile, 1, size, weights, weight_stride, keys, size, queue)
        return
    for key in range(keys):
        for lane in range(0, width, simd.lanes(sums)):
            weight = simd.load(weights, key * weight_stride + lane)
            for feature in range(size):
                term = simd.select(weight == 0, 0, weight * tile[key * size + feature])
                simd.store(sums, feature * width + lane, simd.load(sums, feature * width + lane) + term)


@helper
def has_nan(values, count):
    """`count` is a whole number of vectors."""
    keep_compact()
    found = simd.full(values, 0)
    for index in range(0, count, simd.lanes(values)):
        value = simd.load(values, index)
        found = simd.maximum(simd.select(value != value, simd.full(values, 1), 0), found)
    return simd.max_lanes(found) > 0
