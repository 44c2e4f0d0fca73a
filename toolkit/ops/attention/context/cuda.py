"""The kernels that join a ring's blocks. With m a row's largest score and s its sum of exp(score - m), two results are

    out = (w1 * out1 + w2 * out2) / (w1 + w2),  where w = s * exp(m - max(m1, m2)).

A row that has seen no key has s = 0, and its m means nothing.
"""

from __future__ import annotations

import math
from typing import Any

from numba import cuda

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import THREADS, WARP_SIZE, blocks_for, divmod32, lane_index, load, rolled, store, thread_index
from toolkit.ops.attention import variants
from toolkit.ops.attention.context.launch import ring_launchers
from toolkit.ops.attention.cuda_forward import log_sum_exp


@cuda.jit
def ring_merge(out, stats, part, part_stats, first_row):
    """One warp per query and head. out: [batch, rows, heads, size]; stats: [batch, heads, rows, 2]."""
    (batches, queries, heads, size), rows = part.shape, out.shape[1]
    number, lane = thread_index() // WARP_SIZE, lane_index()
    if number >= batches * queries * heads:
        return
    token, head = divmod32(number, heads)
    batch, query = divmod32(token, queries)
    old, new = 2 * ((batch * heads + head) * rows + first_row + query), 2 * ((batch * heads + head) * queries + query)
    old_max, old_sum = load(stats, old), load(stats, old + 1)
    new_max, new_sum = load(part_stats, new), load(part_stats, new + 1)
    cuda.syncwarp()  # every lane has read the statistics that lane 0 replaces
    if new_sum == 0:
        return
    old_max = new_max if old_sum == 0 else old_max
    row_max = max(old_max, new_max)
    old_weight, new_weight = old_sum * math.exp(old_max - row_max), new_sum * math.exp(new_max - row_max)
    row_sum = old_weight + new_weight
    old_share, new_share = old_weight / row_sum, new_weight / row_sum
    target = ((batch * rows + first_row + query) * heads + head) * size
    for turn in rolled((size + WARP_SIZE - 1 - lane) // WARP_SIZE):
        column = turn * WARP_SIZE + lane
        merged = load(out, target + column) * old_share + load(part, number * size + column) * new_share
        store(out, target + column, merged)
    if lane == 0:
        store(stats, old, row_max)
        store(stats, old + 1, row_sum)


@cuda.jit
def ring_add_rows(total, term, first, skipped):
    """One thread per element. Both are [batch, elements]: total[:, first:] += term[:, skipped:]."""
    number, count = thread_index(), term.shape[1] - skipped
    if number < term.shape[0] * count:
        batch, column = divmod32(number, count)
        target = batch * total.shape[1] + first + column
        store(total, target, load(total, target) + load(term, batch * term.shape[1] + skipped + column))


@cuda.jit
def ring_round(out, merged):
    """One thread per element."""
    index = thread_index()
    if index < out.size:
        store(out, index, load(merged, index))


def _merge(ctx: Context, out: DeviceArray, stats: DeviceArray, part: DeviceArray, *others: Any) -> None:
    ctx.launch(ring_merge, blocks_for(part.size // part.shape[3] * WARP_SIZE), THREADS, out, stats, part, *others)


def _add_rows(ctx: Context, total: DeviceArray, term: DeviceArray, row: int, lead: int) -> None:
    batch, rows, heads, size = term.shape
    arrays, width = (total.reshape(batch, -1), term.reshape(batch, -1)), heads * size
    ctx.launch(ring_add_rows, blocks_for(batch * (rows - lead) * width), THREADS, *arrays, row * width, lead * width)


step, step_grad = ring_launchers(variants.varlen_forward, variants.varlen_backward, _merge, _add_rows)


def finish(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    merged, stats, out, lse = arrays[-4:]
    ctx.launch(ring_round, blocks_for(out.size), THREADS, out, merged)
    if lse is not None:
        ctx.launch(log_sum_exp, blocks_for(lse.size), THREADS, lse, stats)
