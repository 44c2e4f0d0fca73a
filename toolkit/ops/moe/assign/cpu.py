from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.moe.assign.op import NO_EXPERT, queues_of
from toolkit.ops.moe.combine.cpu import locate, zero_unused
from toolkit.ops.moe.combine.slots import as_rows, slots_of
from toolkit.ops.moe.gate_dispatch.cpu import spread_tokens
from toolkit.ops.moe.gate_dispatch.queues import BAD_EXPERT, padded_row
from toolkit.simd.jit import inline, kernel, report
from toolkit.simd.rows import is_streamed

_padded_row = inline(padded_row)


@kernel
def assign_rows(errors, scatter_index, kept, counts, expert_id, queues, first_token):
    """A counting sort of each group's pairs. All three results are zero to begin with."""
    (tokens, k), experts = expert_id.shape, counts.shape[1]
    places = np.empty(experts, np.int64)
    passes, choices_per_pass = (k, 1) if queues.is_padded else (1, k)
    for group, first in enumerate(range(0, tokens, queues.group_tokens)):
        members = range(first, min(first + queues.group_tokens, tokens))
        for token in members:
            for expert in expert_id[token]:
                if 0 <= expert < experts:
                    counts[group, expert] += 1
                elif expert != NO_EXPERT:
                    report(errors, BAD_EXPERT, expert, first_token + token, experts)
        total = (queues.first_group + group) * queues.capacity
        for expert in range(experts):
            places[expert] = 0 if queues.is_padded else total
            total += counts[group, expert]
        for first_choice in range(passes):
            for token in members:
                for choice in range(first_choice, first_choice + choices_per_pass):
                    expert = expert_id[token, choice]
                    if 0 <= expert < experts and not (queues.is_padded and places[expert] == queues.capacity):
                        row = places[expert]
                        row = _padded_row(queues, expert, group, row)[0] if queues.is_padded else row
                        scatter_index[choice, token], kept[token, choice] = row, 1
                        places[expert] += 1


def assign(ctx: Context, expert_id: Any, *results: Any, capacity: int | None = None, **attrs: Any) -> None:
    for result in results:
        ctx.fill(result, 0)
    queues = queues_of(ctx, results[2], expert_id.shape[1], capacity)
    ctx.run(assign_rows, ctx.errors, *results, expert_id, queues, ctx.offset("expert_id")[0])


@in_float32
def spread(ctx: Context, x: Any, kept: Any, scatter_index: Any, y: Any, **attrs: Any) -> None:
    slots, y = slots_of(ctx, "y", y), as_rows(y)
    used = ctx.zeros(y.shape[:1], np.int32)
    rows = locate(ctx, kept, scatter_index, slots, used)
    zero_unused(ctx, y, used)
    ctx.parallel(spread_tokens, len(x), y, x, rows, is_streamed(y), cost=x.size * (1 + rows.shape[1]))
