"""What the attention kernels share: where a head lies, and how products become scores and probabilities.

A warp's scores are a fragment (see `tk.kernel.fragment`). Its rows are queries, except in the kernel for the
gradients of keys and values, which works on the transpose and says so with `by_key`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import overload
from numpy import int32, int64, uint32, uint64

from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    FULL_MASK,
    SharedTile,
    cast_like,
    device_function,
    divmod32,
    dropout_mask,
    global_tile,
    lane_index,
    load,
    load_async,
    load_vector,
    mul_rn,
    prefetch,
    rolled,
    store,
    store_fragment,
    store_tile,
    unrolled,
    vector_sum,
    warp_index,
)
from toolkit.ops.attention.cuda_limits import added_offset, within_spans

PATCH, QUAD = 8, 4
"""A fragment is made of 8x8 patches, and four lanes share each row of one."""
SCANNED = 4
"""The elements that a thread checks at a time for infinities and NaNs."""
TF32_GROWTH = 1 + 2**-11
"""The most that rounding to TF32 can enlarge a number. It takes the largest floats to infinity."""


class Problem(NamedTuple):
    """The scalars of one call. Operands are [batch, length, slots, size]; a packed one has three slots a head."""

    queries: int
    keys: int
    heads: int
    group: int  # query heads for each key-value head
    key_slot: int  # of the first key head
    value_slot: int
    scale: float
    keep_scale: float
    drop_below: int
    # Dropout addresses a probability by its row in the unsharded [batch, heads, queries, keys] tensor.
    first_row: int
    rows_per_batch: int
    rows_per_head: int
    first_key: int  # a multiple of 8
    causal_offset: int  # query i sees keys up to i + causal_offset


class Corner(NamedTuple):
    """The corner of a warp's scores."""

    batch: int
    head: int
    query: int
    key: int


class Tiling(NamedTuple):
    """A block keeps `warps * warp_rows` rows of a head in shared memory while the other side streams past."""

    size: int  # the head size as compiled; the true one may be less
    warps: int
    warp_rows: int
    step: int  # rows of the other side at a time
    columns: int  # of dK and dV in one block; wider heads are shared along the grid's y axis


@device_function
def locate_block(tiles, heads):
    """This block's batch, head and tile. All three come from the grid's x axis, the only one with room."""
    rest, tile = divmod32(cuda.blockIdx.x, tiles)
    batch, head = divmod32(rest, heads)
    return int64(batch), int64(head), int64(tile)


@device_function
def this_warp():
    """The warp's index. Coming from a shuffle, the assembler knows that branches on it never split the warp."""
    return int64(uint32(cuda.shfl_sync(FULL_MASK, int32(warp_index()), 0)))


@device_function
def head_of(array, batch, slot, first):
    """One head's matrix, from token `first` on."""
    _, length, slots, size = array.shape
    return global_tile(array, ((batch * length + first) * slots + slot) * size, length - first, size, slots * size)


@device_function
def load_keys(ring, k, v, problem, batch, kv_head, step, threads):
    """Start copying one step's keys and values into the stage whose turn it is."""
    keys, values = ring[step]
    load_async(keys, head_of(k, batch, problem.key_slot + kv_head, step * keys.rows), threads)
    load_async(values, head_of(v, batch, problem.value_slot + kv_head, step * keys.rows), threads)
    ring.commit()


@device_function
def prefetch_keys(ring, k, v, problem, batch, kv_head, step, end_step, threads):
    """The same for a later step, if there is one. The caller finishes the copies after this step's products."""
    first = step * ring[step][0].rows
    sources = (
        head_of(k, batch, problem.key_slot + kv_head, first),
        head_of(v, batch, problem.value_slot + kv_head, first),
    )
    copies = prefetch(ring[step], sources, threads, step < end_step)
    ring.commit()
    return copies


def staging_tile(tiling: Tiling, dtype: np.dtype, on_tensor_cores: bool) -> SharedTile | None:
    """Where each warp's scores pass through shared memory, to be multiplied without tensor cores."""
    return None if on_tensor_cores else SharedTile(tiling.warps * tiling.warp_rows, tiling.step, compute_dtype(dtype))


@device_function
def write_rows(target, spent_tile, acc, threads):
    """Write each warp's rows to global memory in whole lines, by way of a tile that only that warp has been reading."""
    cuda.syncwarp()
    store_fragment(spent_tile.subtile(warp_index() * acc.rows, 0, acc.rows, acc.columns), acc)
    cuda.syncthreads()
    store_tile(target, spent_tile.subtile(0, 0, spent_tile.rows, acc.columns), threads)


@device_function
def keys_seen(problem, first_query, count):
    """How many keys the last of `count` queries sees. Tiles beyond them are skipped."""
    end = min(first_query + count, problem.queries)
    return int32(max(min(end + problem.causal_offset, problem.keys), 0)) if first_query < end else int32(0)


@device_function
def shifted(problem, limits):
    """The problem, with the queries' start in a cache added to its causal offset."""
    return Problem(*problem[:-1], problem.causal_offset + added_offset(limits))  # type: ignore[call-arg]


@device_function
def key_range(problem, limits, batch, first_query, count):
    """The first key that any of `count` queries sees, and the end of those keys."""
    end = keys_seen(problem, first_query, count)
    if limits is None:
        return int32(0), end
    first = min(max(first_query + problem.causal_offset + 1 - limits.window, 0), end)
    return within_spans(limits.key_spans, batch, first_query, count, first, end)


@device_function
def query_range(problem, limits, batch, first_key, count):
    """The same for the queries that see any of `count` keys."""
    first = min(max(first_key - problem.causal_offset, 0), problem.queries)
    if limits is None:
        return first, problem.queries
    end = max(min(first_key + count - 1 - problem.causal_offset + limits.window, problem.queries), 0)
    first, end = within_spans(limits.query_spans, batch, first_key, count, first, end)
    return int64(first), int64(max(first, end))


@device_function
def step_range(first_key, end_key, keys_per_step):
    """The first step and the end of the steps that hold these keys."""
    first = first_key // keys_per_step
    return first, (end_key + keys_per_step - 1) // keys_per_step if first_key < end_key else first


@device_function
def is_limited(problem, limits, end_query, first_key):
    """Whether the window or a segment may hide a key from `first_key` on from a query before `end_query`."""
    if limits is None:
        return False
    return limits.query_ids.size > 0 or first_key < end_query + problem.causal_offset - limits.window


@device_function
def may_hide(mask, problem, limits, first_query, queries, first_key, keys):
    """Whether any of these keys can be hidden from any of these queries."""
    is_ahead = min(first_key + keys, problem.keys) > first_query + problem.causal_offset + 1
    return mask is not None or is_ahead or is_limited(problem, limits, first_query + queries, first_key)


@device_function
def zero_non_finite(tile, keys, threads, growth=1):
    """The block replaces infinities and NaNs in a tile that is about to be weighted, since 0 * NaN is not 0.

    A tile of values passes each one on to its `keys` as a NaN, which then reaches just the queries that see it.
    A number that overflows when multiplied by `growth` counts as infinite.
    """
    zero, factor = cast_like(tile, 0), cast_like(tile, growth)
    for turn in rolled((tile.rows * tile.columns // SCANNED + threads - 1) // threads):
        row, part = divmod32(turn * threads + cuda.threadIdx.x, tile.columns // SCANNED)
        run = tile.subtile(row, part * SCANNED, 1, SCANNED).row(0)
        if row < tile.rows and vector_sum(load_vector(run, 0, SCANNED) * factor * zero) != zero:
            for column in rolled(SCANNED):
                if load(run, column) * factor * zero != zero:
                    store(run, column, zero)
                    if keys is not None:
                        store(keys.subtile(row, part * SCANNED, 1, SCANNED).row(0), column, math.nan)
    cuda.syncthreads()


def with_mask(score, mask, index):
    """False or -inf in the mask replaces the score, even a NaN. Any other number is added to it."""


@overload(with_mask)
def _with_mask(score, mask, index):
    if mask.dtype == types.boolean:
        return lambda score, mask, index: score if load(mask, index) else cast_like(score, -math.inf)

    def added(score, mask, index):
        bias = load(mask, index)
        return bias if bias == cast_like(score, -math.inf) else score + bias

    return added


@device_function
def _query_and_key(row, column, by_key):
    return (int64(column), int64(row)) if by_key else (int64(row), int64(column))


@device_function
def _apply_mask(scores, mask, batch, head, query, key, by_key):
    """Each index is clamped to its axis, which both broadcasts axes of length 1 and keeps edge tiles in bounds."""
    batches, heads, queries, keys = mask.shape
    matrix = min(batch, batches - 1) * heads + min(head, heads - 1)
    for i in unrolled(scores.shape[0]):
        for j in unrolled(scores.shape[1]):
            later_queries, later_keys = _query_and_key(scores.row_offset(i), scores.column_offset(j), by_key)
            row = matrix * queries + min(int32(query + later_queries), int32(queries - 1))
            index = row * keys + min(int32(key + later_keys), int32(keys - 1))
            scores[i, j] = with_mask(scores[i, j], mask, index)


@device_function
def _segment_of(ids, batch, token):
    return load(ids, batch * ids.shape[1] + min(int32(token), int32(ids.shape[1] - 1)))


@device_function
def _apply_limits(scores, problem, limits, batch, query, key, by_key):
    hidden = cast_like(scores, -math.inf)
    edge = int32(max(query + problem.causal_offset - key - limits.window, -(2**30)))
    for i in unrolled(scores.shape[0]):
        for j in unrolled(scores.shape[1]):
            later_queries, later_keys = _query_and_key(scores.row_offset(i), scores.column_offset(j), by_key)
            scores[i, j] = scores[i, j] if later_keys - later_queries > edge else hidden
    if limits.query_ids.size > 0:
        row_ids, column_ids = (limits.key_ids, limits.query_ids) if by_key else (limits.query_ids, limits.key_ids)
        row, column = _query_and_key(query, key, by_key)
        for j in unrolled(scores.shape[1]):
            column_id = _segment_of(column_ids, batch, column + scores.column_offset(j))
            for i in unrolled(scores.shape[0]):
                is_same = _segment_of(row_ids, batch, row + scores.row_offset(i)) == column_id
                scores[i, j] = scores[i, j] if is_same else hidden


@device_function
def make_scores(products, mask, problem, limits, corner, by_key):
    """In place: scale the products, apply the mask, and give -inf to what is hidden or lies past an edge."""
    for i in unrolled(products.shape[0]):
        for j in unrolled(products.shape[1]):
            # Fused with the later subtraction, the largest score would not cancel exactly.
            products[i, j] = mul_rn(products[i, j], problem.scale)

    query, key = _query_and_key(products.lane_row, products.lane_column, by_key)
    query, key = corner.query + query, corner.key + key
    if mask is not None:
        _apply_mask(products, mask, corner.batch, corner.head, query, key, by_key)

    queries, keys = _query_and_key(products.rows, products.columns, by_key)
    if limits is not None:  # noqa: SIM102  (Numba prunes only a plain test for None)
        if is_limited(problem, limits, corner.query + queries, corner.key):
            _apply_limits(products, problem, limits, corner.batch, query, key, by_key)
    all_keys_seen = corner.key + keys <= min(corner.query + problem.causal_offset + 1, problem.keys)
    if not (all_keys_seen and (not by_key or corner.query + queries <= problem.queries)):
        diagonal = int32(query + problem.causal_offset - key)
        # Rows past the edge are never written, so only the columns need checking.
        columns_left = int32(problem.queries - query if by_key else problem.keys - key)
        for i in unrolled(products.shape[0]):
            for j in unrolled(products.shape[1]):
                later_queries, later_keys = _query_and_key(products.row_offset(i), products.column_offset(j), by_key)
                seen = (later_keys - later_queries <= diagonal) & (products.column_offset(j) < columns_left)
                products[i, j] = products[i, j] if seen else cast_like(products, -math.inf)


@device_function
def draw_kept(scores, random_key, problem, corner, by_key):
    """Bit `i * columns + j` says whether dropout keeps `scores[i, j]`.

    One Philox block covers eight keys of one query, which is a line of an 8x8 patch. So that no block is computed
    twice, the warp draws four patches at a time, a line a lane, and the lanes then collect their own two bits of each.
    """
    if random_key is None:
        return ~uint64(0)
    across = scores.shape[1] // 2
    head_row = problem.first_row + corner.batch * problem.rows_per_batch + corner.head * problem.rows_per_head
    kept = uint64(0)
    for turn in rolled((scores.shape[0] * across + QUAD - 1) // QUAD):
        patch_row, patch_column = divmod32(turn * QUAD + lane_index() % QUAD, across)
        query, key = _query_and_key(patch_row * PATCH, patch_column * PATCH, by_key)
        row = head_row + corner.query + query + scores.lane_row
        line = int32(dropout_mask(random_key, row, problem.first_key + corner.key + key, problem.drop_below))
        pairs = 0
        for patch in unrolled(QUAD):
            if by_key:
                first = cuda.shfl_sync(FULL_MASK, line, int32(scores.lane_column * QUAD + patch))
                second = cuda.shfl_sync(FULL_MASK, line, int32((scores.lane_column + 1) * QUAD + patch))
                pair = (first >> scores.lane_row & 1) | (second >> scores.lane_row & 1) << 1
            else:
                pair = cuda.shfl_sync(FULL_MASK, line, int32(scores.lane_row * QUAD + patch)) >> scores.lane_column & 3
            pairs |= int64(pair) << 2 * patch
        kept |= uint64(pairs) << uint64(2 * QUAD * turn)
    return kept


@device_function
def if_kept(values, i, j, kept):
    """`values[i, j]`, or zero where dropout drops it."""
    return values[i, j] if kept & uint64(1) << uint64(i * values.shape[1] + j) else cast_like(values, 0)
