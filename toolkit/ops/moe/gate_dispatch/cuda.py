"""Dispatch is a stable sort of the pairs by expert: top-k, count and scan, give out the slots, copy the rows."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numpy import int32, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    blocks_for,
    cast_like,
    device_function,
    divmod32,
    lane_index,
    load,
    load_vector,
    report_error,
    rolled,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.moe.combine.cuda import gather, is_dropped, locate, zero_unused
from toolkit.ops.moe.combine.slots import NO_ROW, as_rows, slots_of
from toolkit.ops.moe.gate_dispatch.queues import BAD_EXPERT, NAN_GATE, padded_row, queues_of
from toolkit.ops.sorting.cuda import TILE, WARPS, count_keys, grid_warp_index, sorted_place

NO_EXPERT = 2**31 - 1
_padded_row = device_function(padded_row)


@device_function
def beats(score, expert, other_score, other_expert):
    return score > other_score or (score == other_score and expert < other_expert)


@device_function
def queue_entry(queues, group_tiles, token, choice, k):
    """A pair's group, and its place in the line of all pairs, where every group starts a new tile."""
    group, member = divmod32(token, queues.group_tokens)
    place = choice * queues.group_tokens + member if queues.is_padded else member * k + choice
    return group, uint32(group * group_tiles * TILE + place)


@cuda.jit
def choose_experts(errors, expert_id, line, gates, bias, queues, group_tiles, first_token):
    """One warp per token, with the experts spread over its lanes. Each round finds the best after the last round's."""
    token, lane = grid_warp_index(), lane_index()
    (tokens, experts), k = gates.shape, expert_id.shape[1]
    if token >= tokens:
        return
    last_score, last_expert = cast_like(gates, math.inf), int32(-1)
    for choice in rolled(k):
        best_score, best = cast_like(gates, -math.inf), int32(NO_EXPERT)
        for expert in range(lane, experts, WARP_SIZE):
            score = load(gates, token * experts + expert)
            if bias is not None:
                score += cast_like(score, load(bias, expert))
            if score != score:
                report_error(errors, NAN_GATE, first_token + token, expert, 0)
                score = cast_like(score, -math.inf)
            if beats(last_score, last_expert, score, expert) and beats(score, expert, best_score, best):
                best_score, best = score, int32(expert)
        for level in range(5):
            rival_score = cuda.shfl_xor_sync(FULL_MASK, best_score, 16 >> level)
            rival = cuda.shfl_xor_sync(FULL_MASK, best, 16 >> level)
            if beats(rival_score, rival, best_score, best):
                best_score, best = rival_score, rival
        if lane == 0:
            store(expert_id, token * k + choice, best)
            store(line, queue_entry(queues, group_tiles, token, choice, k)[1], best)
        last_score, last_expert = best_score, best


@cuda.jit
def assign_slots(weights, scatter_index, rows, used, gates, expert_id, ranks, starts, tiles, queues, group_tiles):
    """One thread per pair. Its position in its queue is its sorted place, less that of the queue's first pair."""
    pair = thread_index()
    if pair >= expert_id.size:
        return
    (tokens, experts), k = gates.shape, expert_id.shape[1]
    token, choice = divmod32(pair, k)
    expert = load(expert_id, pair)
    group, entry = queue_entry(queues, group_tiles, token, choice, k)
    place = sorted_place(ranks, starts, tiles, entry, expert)
    position = place - load(starts, expert * tiles + group * group_tiles)
    named, row, weight = 0, NO_ROW, cast_like(gates, 0)
    if position < queues.capacity:
        named, row = place, place
        if queues.is_padded:
            named, row = _padded_row(queues, expert, group, position)
        weight = load(gates, token * experts + expert)
        if is_dropped(named, weight):
            weight = cast_like(gates, -0.0)
        store(used, row, 1)
    store(weights, pair, weight)
    store(scatter_index, choice * tokens + token, named)
    store(rows, pair, row)


@cuda.jit
def read_offsets(expert_offset, starts, tiles):
    """One thread per expert. Its pairs end where the next expert's start."""
    expert = thread_index()
    if expert < expert_offset.size:
        store(expert_offset, expert, load(starts, (expert + 1) * tiles))


@functools.cache
def spread_kernel(width: int) -> Any:
    @cuda.jit
    def spread_tokens(y, x, rows):
        """One thread per vector of x, which it reads once and writes to each of its token's rows."""
        first = uint32(thread_index() * width)
        if first >= x.size:
            return
        columns, k = x.shape[1], rows.shape[1]
        token, column = divmod32(first, columns)
        values = load_vector(x, first, width)
        for choice in rolled(k):
            row = load(rows, token * k + choice)
            if row != NO_ROW:
                store(y, row * columns + column, values)

    return spread_tokens


@cuda.jit
def scatter_gate_grads(errors, gates_grad, weights_grad, weights, scatter_index, expert_id, first_token):
    """One thread per pair. The gates that nobody chose are zero already."""
    pair = thread_index()
    if pair >= weights.size:
        return
    tokens, experts = gates_grad.shape
    token, choice = divmod32(pair, weights.shape[1])
    expert = load(expert_id, pair)
    if expert < 0 or expert >= experts:
        report_error(errors, BAD_EXPERT, expert, first_token + token, experts)
    elif not is_dropped(load(scatter_index, choice * tokens + token), load(weights, pair)):
        store(gates_grad, token * experts + expert, load(weights_grad, pair))


def forward(ctx: Context, *arrays: DeviceArray, k: int, capacity: int, use_pad: bool = True, groups: int = 1) -> None:
    x, gates, bias, y, weights, scatter_index, expert_offset, expert_id = arrays
    (tokens, experts), queues = gates.shape, queues_of(ctx, y, capacity, use_pad, groups)
    group_tiles = blocks_for(queues.group_tokens * int(k), TILE)
    line = ctx.empty((blocks_for(tokens, queues.group_tokens) * group_tiles * TILE,), np.int32)
    ctx.fill(line, -1)
    choice_args = (expert_id, line, gates, bias, queues, group_tiles, ctx.offset("x")[0])
    ctx.launch(choose_experts, blocks_for(tokens, WARPS), THREADS, ctx.errors, *choice_args)

    counted, y = count_keys(ctx, line, experts), as_rows(y)
    rows, used = ctx.empty(expert_id.shape, np.int32), ctx.zeros(y.shape[:1], np.int32)
    slot_args = (weights, scatter_index, rows, used, gates, expert_id, *counted, queues, group_tiles)
    ctx.launch(assign_slots, blocks_for(rows.size), THREADS, *slot_args)
    ctx.launch(read_offsets, blocks_for(experts), THREADS, expert_offset, counted.starts, counted.tiles)

    width = vector_width(x.shape[1], x.dtype)
    zero_unused(ctx, y, used)
    ctx.launch(spread_kernel(width), blocks_for(x.size // width), THREADS, y, x, rows)


def backward(ctx: Context, *arrays: DeviceArray, **attrs: Any) -> None:
    weights, scatter_index, expert_id, y_grad, weights_grad, x_grad, gates_grad = arrays
    if x_grad is not None:
        gather(ctx, x_grad, y_grad, locate(ctx, weights, scatter_index, slots_of(ctx, "y_grad", y_grad)), None)
    if gates_grad is not None:
        ctx.fill(gates_grad, 0)
        args = (gates_grad, weights_grad, weights, scatter_index, expert_id, ctx.offset("expert_id")[0])
        ctx.launch(scatter_gate_grads, blocks_for(weights.size), THREADS, ctx.errors, *args)
