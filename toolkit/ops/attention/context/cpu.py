"""The kernels that join a ring's blocks on the CPU; `cuda.py` has the formula."""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import convert, in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.attention import cpu
from toolkit.ops.attention.context.launch import ring_launchers
from toolkit.simd.jit import kernel


@kernel
def ring_merge(start, stop, out, stats, part, part_stats, first_row):
    """A task is one token of `part`."""
    _, queries, heads, size = part.shape
    for token in range(start, stop):
        batch, query = divmod(token, queries)
        for head in range(heads):
            old, new = stats[batch, head, first_row + query], part_stats[batch, head, query]
            if new[1] == 0:
                continue
            old_max = new[0] if old[1] == 0 else old[0]
            row_max = max(old_max, new[0])
            old_weight, new_weight = old[1] * np.exp(old_max - row_max), new[1] * np.exp(new[0] - row_max)
            old[0], old[1] = row_max, old_weight + new_weight
            old_share, new_share = old_weight / old[1], new_weight / old[1]
            target, source = out[batch, first_row + query, head], part[batch, query, head]
            for column in range(size):
                target[column] = target[column] * old_share + source[column] * new_share


@kernel
def ring_add_rows(start, stop, total, term, first_row, lead):
    """Both are [batch, rows, width], and a task is one row."""
    for number in range(start, stop):
        batch, row = divmod(number, term.shape[1] - lead)
        target, source = total[batch, first_row + row], term[batch, lead + row]
        for column in range(source.size):
            target[column] += source[column]


def _merge(ctx: Context, out: np.ndarray, stats: np.ndarray, part: np.ndarray, *others: Any) -> None:
    ctx.parallel(ring_merge, len(part) * part.shape[1], out, stats, part, *others, cost=3 * part.size)


def _add_rows(ctx: Context, total: np.ndarray, term: np.ndarray, row: int, lead: int) -> None:
    arrays = (each.reshape(*each.shape[:2], -1) for each in (total, term))
    ctx.parallel(ring_add_rows, len(term) * (term.shape[1] - lead), *arrays, row, lead, cost=term.size)


step, step_grad = map(in_float32, ring_launchers(cpu.varlen_forward, cpu.varlen_backward, _merge, _add_rows))


def finish(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    merged, stats, out, lse = arrays[-4:]
    convert(ctx, out, merged)
    if lse is not None:
        ctx.run(cpu.log_sum_exp, *flat(lse, stats))
