"""What the CPU's forward and backward attention kernels share.

A tile of scores is stored transposed, as [key, query], so each lane follows one query and softmax needs no sum across
lanes. A *panel* is as many queries as the register tile is wide.
"""

from typing import NamedTuple

import numpy as np

from toolkit.ops.attention.shapes import MAX_DISTANCE
from toolkit.simd import vectors as simd
from toolkit.simd.caches import BLOCKS
from toolkit.simd.lookahead import expect_rows
from toolkit.simd.random import keep_bits
from toolkit.simd.tiles import copy_rows, helper, keep_compact, multiply_panel, pack_panels, panel_width, round_up
from toolkit.simd.vectors import pointer

KEY_TILE = 64  # one call of keep_bits covers a tile
QUERY_BLOCK = BLOCKS.queries  # queries that share each copy of a key tile
CHUNK = 32  # tokens for which the range of segment ids is known
NO_MASK, BOOLEAN_MASK, ADDITIVE_MASK = range(3)


class Problem(NamedTuple):
    """The sizes of one shard. Strides are in elements, from one token to the next."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    value_size: int
    q_stride: int
    k_stride: int
    v_stride: int
    k_offset: int
    v_offset: int
    scale: float
    window: int
    has_segments: bool
    mask_kind: int
    mask_batch_stride: int
    mask_head_stride: int
    mask_query_stride: int
    mask_key_stride: int
    threshold: int  # 0 without dropout
    first_dropout_row: int
    first_dropout_key: int
    global_heads: int
    global_queries: int
    reach: int  # local query i sees the keys up to i + reach


class Queries(NamedTuple):
    """Consecutive queries of one head."""

    batch: int
    head: int
    first: int
    length: int


@helper
def shifted(sizes, position):
    """The problem, with the queries' start in a cache, if there is one, added to its reach."""
    start = min(max(position[0], -MAX_DISTANCE), MAX_DISTANCE) if position.size else 0
    return Problem(*sizes[:-1], sizes[-1] + start)  # type: ignore[call-arg]


@helper
def mask_pointers(masks):
    """The boolean mask, the additive one, and the tables of the queries' and the keys' segments."""
    return pointer(masks[0], 0), pointer(masks[1], 0), pointer(masks[2], 0), pointer(masks[3], 0)


@helper
def q_start(problem, queries):
    return (queries.batch * problem.queries + queries.first) * problem.q_stride + queries.head * problem.size


@helper
def out_start(problem, queries):
    return ((queries.batch * problem.queries + queries.first) * problem.heads + queries.head) * problem.value_size


@helper
def key_and_value(problem, queries, key, k, v):
    """Where a key's rows start, in the key-value head that these queries read."""
    token, kv_head = queries.batch * problem.keys + key, queries.head // (problem.heads // problem.kv_heads)
    k_row = pointer(k, token * problem.k_stride + kv_head * problem.size)
    return k_row, pointer(v, token * problem.v_stride + kv_head * problem.value_size)


@helper
def copy_key_tile(problem, queries, first_key, keys, k_tile, v_tile, k, v):
    k_rows, v_rows = key_and_value(problem, queries, first_key, k, v)
    copy_rows(k_tile, problem.size, k_rows, problem.k_stride, keys, problem.size)
    copy_rows(v_tile, problem.value_size, v_rows, problem.v_stride, keys, problem.value_size)


@helper
def stats_start(problem, queries):
    return 2 * ((queries.batch * problem.heads + queries.head) * problem.queries + queries.first)


@helper
def visible_keys(problem, queries):
    """How many keys the last of these queries sees, before any mask. May be negative."""
    return min(problem.keys, queries.first + queries.length + problem.reach)


@helper
def first_visible_key(problem, queries):
    """Of the first of these queries."""
    return max(0, queries.first + problem.reach + 1 - problem.window)


@helper
def first_key_tile(problem, queries):
    return first_visible_key(problem, queries) // KEY_TILE * KEY_TILE


@helper
def _segments_of(table, batch, length):
    return pointer(table, batch * (length + 2 * -(-length // CHUNK)))


@helper
def _id_range(segments, length, first, count):
    low, high = segments[first], segments[first]
    for chunk in range(first // CHUNK, -(-(first + count) // CHUNK)):
        low, high = min(low, segments[length + 2 * chunk]), max(high, segments[length + 2 * chunk + 1])
    return low, high


@helper
def keys_in_tile(problem, queries, first_key, masks):
    """How far into a tile these queries see: at most 0 if the whole tile is hidden."""
    keys = min(KEY_TILE, visible_keys(problem, queries) - first_key)
    if first_key + keys <= first_visible_key(problem, queries):
        return 0
    if keys > 0 and problem.has_segments:
        own = _segments_of(masks[2], queries.batch, problem.queries)
        low, high = _id_range(own, problem.queries, queries.first, queries.length)
        key_low, key_high = _id_range(
            _segments_of(masks[3], queries.batch, problem.keys), problem.keys, first_key, keys
        )
        return keys if key_low <= high and low <= key_high else 0
    return keys


@helper
def block_of(problem, head, first, most):
    """Up to `most` queries. Heads are numbered through the whole batch."""
    return Queries(head // problem.heads, head % problem.heads, first, min(most, problem.queries - first))


@helper
def panel_of(block, first, width):
    return Queries(block.batch, block.head, block.first + first, min(width, block.length - first))


@helper
def expect_queries(queue, problem, queries, array):
    expect_rows(queue, pointer(array, q_start(problem, queries)), problem.q_stride, queries.length, problem.size)


@helper
def expect_outputs(queue, problem, queries, array):
    size = problem.value_size
    expect_rows(queue, pointer(array, out_start(problem, queries)), problem.heads * size, queries.length, size)


@helper
def expect_key_tile(queue, problem, queries, first_key, k, v):
    keys = min(KEY_TILE, visible_keys(problem, queries) - first_key)
    if keys > 0:
        k_rows, v_rows = key_and_value(problem, queries, first_key, k, v)
        expect_rows(queue, k_rows, problem.k_stride, keys, problem.size)
        expect_rows(queue, v_rows, problem.v_stride, keys, problem.value_size)


@helper
def is_tile_near_end(problem, queries, first_key, tiles_after):
    """Whether so many tiles of keys follow this one. Where there are too few, the first tile will do."""
    return first_key // KEY_TILE == max(0, (visible_keys(problem, queries) - 1) // KEY_TILE - tiles_after)


@helper
def pack_scaled_queries(problem, block, q_panels, q):
    """q * scale, as [panel, size, query]."""
    keep_compact()
    source = pointer(q, q_start(problem, block))
    pack_panels(q_panels, source, 1, problem.q_stride, problem.size, block.length)
    scale = simd.full(q, problem.scale)
    for index in range(0, round_up(block.length, panel_width(q)) * problem.size, simd.lanes(q)):
        simd.store(q_panels, index, simd.load(q_panels, index) * scale)


@helper
def hide_scores(problem, panel, first_key, keys, scores, stride, masks):
    """A hidden score is replaced, not added to, so that NaN cannot leak from it."""
    keep_compact()
    boolean, additive, query_table, key_table = masks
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
    for key in range(min(keys, last_common_key + panel.length - problem.window)):
        for query in range(max(0, key - last_common_key + problem.window), panel_width(scores)):
            scores[key * stride + query] = -np.inf

    if problem.has_segments:
        own = pointer(_segments_of(query_table, panel.batch, problem.queries), panel.first)
        theirs = _segments_of(key_table, panel.batch, problem.keys)
        low, high = _id_range(pointer(own, -panel.first), problem.queries, panel.first, panel.length)
        for key in range(keys):
            key_id, row = theirs[first_key + key], pointer(scores, key * stride)
            for query in range(0 if low == key_id == high else panel.length):
                row[query] = row[query] if own[query] == key_id else -np.inf


@helper
def draw_keep_words(problem, panel, first_key, dropout_key, words, width):
    """Bit (key % 32) of words[key // 32, query] says whether dropout keeps that probability."""
    keep_compact()
    head = panel.batch * problem.global_heads + panel.head
    first_row = problem.first_dropout_row + head * problem.global_queries + panel.first
    for query in range(panel.length):
        bits = keep_bits(dropout_key, first_row + query, problem.first_dropout_key + first_key, problem.threshold)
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
