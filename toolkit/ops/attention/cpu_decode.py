"""Attention for one query on the CPU. Tasks share the keys, as in `cuda_decode.py`, and read them where they lie."""

import numpy as np

from toolkit.ops.attention.cpu_tiles import Queries, first_visible_key, shifted, visible_keys
from toolkit.simd import vectors as simd
from toolkit.simd.jit import helper, kernel

KEYS_PER_SPLIT = 256


@helper
def _split_keys(problem, split):
    """The first key and the number of keys. Splits are counted from the first key that the query sees."""
    query = Queries(0, 0, 0, 1)
    first = first_visible_key(problem, query) + split * KEYS_PER_SPLIT
    return first, min(KEYS_PER_SPLIT, visible_keys(problem, query) - first)


@kernel
def attend_splits(start, stop, sizes, position, q, k, v, partials):
    """A task owns one split of one key head, for all its query heads. partials: [batch, heads, splits, size + 2]"""
    problem, splits, step = shifted(sizes, position), partials.shape[2], simd.lanes(q)
    size, value_size, group = problem.size, problem.value_size, problem.heads // problem.kv_heads
    scores, scale = np.empty(KEYS_PER_SPLIT, q.dtype), q.dtype.type(problem.scale)
    for task in range(start, stop):
        split, shared_head = divmod(task, len(partials) * problem.kv_heads)  # late splits are often empty
        batch, kv_head = divmod(shared_head, problem.kv_heads)
        first, count = _split_keys(problem, split)
        keys = simd.pointer(k, (batch * problem.keys + first) * problem.k_stride + kv_head * size)
        values = simd.pointer(v, (batch * problem.keys + first) * problem.v_stride + kv_head * value_size)
        for head in range(shared_head * group, (shared_head + 1) * group if count > 0 else 0):
            row_max = q.dtype.type(-np.inf)
            for key in range(count):
                dots = simd.full(q, 0)
                for feature in range(0, size, step):
                    own = simd.load_part(q, head * size + feature, size - feature, 0)
                    dots += own * simd.load_part(keys, key * problem.k_stride + feature, size - feature, 0)
                scores[key] = simd.sum_lanes(dots) * scale
                row_max = scores[key] if scores[key] > row_max else row_max
            shift, totals = row_max if row_max > -np.inf else q.dtype.type(0), simd.full(q, 0)
            for key in range(0, count, step):
                weights = simd.exp(simd.load_part(scores, key, count - key, -np.inf) - shift)
                simd.store(scores, key, weights)
                totals += weights
            result = simd.pointer(partials, (head * splits + split) * (value_size + 2))
            for feature in range(0, value_size, step):
                acc, left = simd.full(q, 0), value_size - feature
                for key in range(count):
                    acc += scores[key] * simd.load_part(values, key * problem.v_stride + feature, left, 0)
                simd.store_part(result, feature, left, acc)
            result[value_size], result[value_size + 1] = row_max, simd.sum_lanes(totals)


@kernel
def merge_splits(sizes, position, partials, out, stats):
    """partials: [rows, splits, size + 2]; out: [rows, size]; stats: [rows, 2]"""
    size, real = out.shape[1], out.dtype.type
    problem, used = shifted(sizes, position), 0
    while _split_keys(problem, used)[1] > 0:
        used += 1
    for row in range(len(out)):
        row_max, row_sum = real(-np.inf), real(0)
        for split in range(used):
            row_max = max(row_max, partials[row, split, size])
        shift = row_max if row_max > -np.inf else real(0)
        for column in range(size):
            out[row, column] = 0
        for split in range(used):
            weight = np.exp(partials[row, split, size] - shift)
            row_sum += weight * partials[row, split, size + 1]
            for column in range(size):
                out[row, column] += weight * partials[row, split, column]
        for column in range(size):
            out[row, column] = out[row, column] / row_sum if row_sum != 0 else 0
        stats[row, 0], stats[row, 1] = shift, row_sum
