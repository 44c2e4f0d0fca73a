from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.moe.combine.cpu import gather, is_dropped, locate, zero_unused
from toolkit.ops.moe.combine.slots import NO_ROW, as_rows, slots_of
from toolkit.ops.moe.gate_dispatch.queues import BAD_EXPERT, NAN_GATE, padded_row, queues_of
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel, report
from toolkit.simd.rows import copy_row, is_streamed

_padded_row = inline(padded_row)


@inline
def best_expert(scores):
    """The first of the highest scores that are not NaN. Unlike a sort, it leaves the processor little to mispredict."""
    step, highest = simd.lanes(scores), simd.full(scores, -np.inf)
    for first in range(0, scores.size, step):
        highest = simd.maximum(simd.load_part(scores, first, scores.size - first, np.nan), highest)
    best, expert = simd.max_lanes(highest), scores.size
    for first in range(0, scores.size, step):
        lane = simd.first_lane(simd.load_part(scores, first, scores.size - first, np.nan) == best)
        expert = min(expert, first + lane if lane < step else expert)
    return expert


@kernel
def choose_experts(start, stop, errors, expert_id, gates, bias, first_token):
    """Each token's k best experts. Ties go to the lower one."""
    scores, real = np.empty(gates.shape[1], gates.dtype), gates.dtype.type
    for token in range(start, stop):
        for expert in range(scores.size):
            score = gates[token, expert]
            if bias is not None:
                score += real(bias[expert])
            if score != score:
                report(errors, NAN_GATE, first_token + token, expert, 0)
                score = real(-np.inf)
            scores[expert] = score
        for choice in range(expert_id.shape[1]):
            expert_id[token, choice] = expert = best_expert(scores)
            scores[expert] = np.nan  # taken


@kernel
def assign_slots(weights, scatter_index, expert_offset, rows, used, gates, expert_id, queues, counters):
    """Walk each group's pairs in queue order. `counters` is zeros, for each queue's length and next place."""
    (tokens, k), lengths, places = expert_id.shape, counters[0], counters[1]
    for expert in expert_id.ravel():
        lengths[expert] += 1
    total = 0
    for expert in range(lengths.size):
        places[expert] = total
        total += lengths[expert]
        expert_offset[expert] = total
    passes, choices_per_pass = (k, 1) if queues.is_padded else (1, k)
    for group, first in enumerate(range(0, tokens, queues.group_tokens)):
        for expert in range(lengths.size):
            lengths[expert] = 0
        for first_choice in range(passes):
            for token in range(first, min(first + queues.group_tokens, tokens)):
                for choice in range(first_choice, first_choice + choices_per_pass):
                    expert = expert_id[token, choice]
                    named, row, weight = 0, NO_ROW, gates.dtype.type(0)
                    if lengths[expert] < queues.capacity:
                        named, row = places[expert], places[expert]
                        if queues.is_padded:
                            named, row = _padded_row(queues, expert, group, lengths[expert])
                        weight, used[row] = gates[token, expert], 1
                        if is_dropped(named, weight):
                            weight = gates.dtype.type(-0.0)
                    weights[token, choice], scatter_index[choice, token], rows[token, choice] = weight, named, row
                    lengths[expert] += 1
                    places[expert] += 1


@kernel
def spread_tokens(start, stop, y, x, rows, streams):
    for token in range(start, stop):
        for choice in range(rows.shape[1]):
            if rows[token, choice] != NO_ROW:
                copy_row(y, rows[token, choice], x, token, token + 1, streams)
    simd.fence()


@kernel
def scatter_gate_grads(errors, gates_grad, weights_grad, weights, scatter_index, expert_id, first_token):
    for token in range(weights.shape[0]):
        for choice in range(weights.shape[1]):
            expert = expert_id[token, choice]
            if not 0 <= expert < gates_grad.shape[1]:
                report(errors, BAD_EXPERT, expert, first_token + token, gates_grad.shape[1])
            elif not is_dropped(scatter_index[choice, token], weights[token, choice]):
                gates_grad[token, expert] = weights_grad[token, choice]


@in_float32
def forward(ctx: Context, *arrays: np.ndarray, k: int, capacity: int, use_pad: bool = True, groups: int = 1) -> None:
    x, gates, bias, y, weights, scatter_index, expert_offset, expert_id = arrays
    choice_args = (ctx.errors, expert_id, gates, bias, ctx.offset("x")[0])
    ctx.parallel(choose_experts, len(x), *choice_args, cost=20 * gates.size)

    queues, y = queues_of(ctx, y, capacity, use_pad, groups), as_rows(y)
    rows, used = ctx.empty(expert_id.shape, np.int32), ctx.zeros(y.shape[:1], np.int32)
    counters = ctx.zeros((2, expert_offset.size), np.int64)
    ctx.run(assign_slots, weights, scatter_index, expert_offset, rows, used, gates, expert_id, queues, counters)

    zero_unused(ctx, y, used)
    ctx.parallel(spread_tokens, len(x), y, x, rows, is_streamed(y), cost=x.size * (1 + k))


@in_float32
def backward(ctx: Context, *arrays: np.ndarray, **attrs: Any) -> None:
    weights, scatter_index, expert_id, y_grad, weights_grad, x_grad, gates_grad = arrays
    if x_grad is not None:
        gather(ctx, x_grad, y_grad, locate(ctx, weights, scatter_index, slots_of(ctx, "y_grad", y_grad)), None)
    if gates_grad is not None:
        ctx.fill(gates_grad, 0)
        args = (gates_grad, weights_grad, weights, scatter_index, expert_id, ctx.offset("expert_id")[0])
        ctx.run(scatter_gate_grads, ctx.errors, *args)
