"""A stable sort of the pairs by *queue*, which is a group and an expert."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from toolkit.core.context import Context
from toolkit.kernel import (
    THREADS,
    blocks_for,
    device_function,
    divmod32,
    load,
    report_error,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.moe.assign.op import NO_EXPERT, queues_of
from toolkit.ops.moe.combine.cuda import locate, zero_unused
from toolkit.ops.moe.combine.slots import as_rows, slots_of
from toolkit.ops.moe.gate_dispatch.cuda import spread_kernel
from toolkit.ops.moe.gate_dispatch.queues import BAD_EXPERT, padded_row
from toolkit.ops.sorting.cuda import count_keys, sorted_place

_padded_row = device_function(padded_row)


@device_function
def place_in_line(queues, tokens, k, token, choice):
    """With a capacity, every first choice comes before any second one."""
    return choice * tokens + token if queues.is_padded else token * k + choice


@cuda.jit
def line_up(errors, line, expert_id, queues, experts, first_token):
    """One thread per pair. It writes the pair's queue, or -1."""
    pair, (tokens, k) = thread_index(), expert_id.shape
    if pair >= expert_id.size:
        return
    (token, choice), expert = divmod32(pair, k), load(expert_id, pair)
    if expert < NO_EXPERT or expert >= experts:
        report_error(errors, BAD_EXPERT, expert, first_token + token, experts)
    queue = divmod32(token, queues.group_tokens)[0] * experts + expert if 0 <= expert < experts else -1
    store(line, place_in_line(queues, tokens, k, token, choice), queue)


@cuda.jit
def assign_rows(scatter_index, kept, line, ranks, starts, tiles, queues, experts):
    """One thread per pair. Its position is its sorted place, less that of the first pair of its queue or its group."""
    pair, (tokens, k) = thread_index(), kept.shape
    if pair >= kept.size:
        return
    token, choice = divmod32(pair, k)
    entry = place_in_line(queues, tokens, k, token, choice)
    queue, row, is_kept = load(line, entry), 0, False
    if queue >= 0:
        group, expert = divmod32(queue, experts)
        first = load(starts, (queue if queues.is_padded else group * experts) * tiles)
        position = sorted_place(ranks, starts, tiles, entry, queue) - first
        is_kept, row = position < queues.capacity, (queues.first_group + group) * queues.capacity + position
        if queues.is_padded:
            row = _padded_row(queues, expert, group, position)[0]
    store(scatter_index, choice * tokens + token, row if is_kept else 0)
    store(kept, pair, is_kept)


@cuda.jit
def read_counts(counts, starts, tiles):
    """One thread per queue."""
    queue = thread_index()
    if queue < counts.size:
        store(counts, queue, load(starts, (queue + 1) * tiles) - load(starts, queue * tiles))


def assign(ctx: Context, *arrays: Any, experts: int, capacity: int | None = None, **attrs: Any) -> None:
    expert_id, scatter_index, kept, counts = arrays
    queues, blocks = queues_of(ctx, counts, expert_id.shape[1], capacity), blocks_for(expert_id.size)
    line = ctx.empty((expert_id.size,), np.int32)
    ctx.launch(line_up, blocks, THREADS, ctx.errors, line, expert_id, queues, int(experts), ctx.offset("expert_id")[0])
    counted = count_keys(ctx, line, counts.size)
    ctx.launch(assign_rows, blocks, THREADS, scatter_index, kept, line, *counted, queues, int(experts))
    ctx.launch(read_counts, blocks_for(counts.size), THREADS, counts, counted.starts, counted.tiles)


def spread(ctx: Context, x: Any, kept: Any, scatter_index: Any, y: Any, **attrs: Any) -> None:
    slots, y, width = slots_of(ctx, "y", y), as_rows(y), vector_width(x.shape[1], x.dtype)
    used = ctx.zeros(y.shape[:1], np.int32)
    rows = locate(ctx, kept, scatter_index, slots, used)
    zero_unused(ctx, y, used)
    ctx.launch(spread_kernel(width), blocks_for(x.size // width), THREADS, y, x, rows)
