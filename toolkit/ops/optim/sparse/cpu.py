"""A 16-bit table is not widened whole: the rows touched are copied out, updated in float32, and copied back.

So a kernel takes each slot's row twice: in `places` for the parameter or that copy, and in `rows` for the state.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.core.widen import convert, follow_writes, widened
from toolkit.dtypes import HALVES, compute_dtype
from toolkit.ops.embedding.cpu import take_rows
from toolkit.ops.embedding.selected_rows.cpu import checked_rows
from toolkit.ops.embedding.selected_rows.ids import shard_section
from toolkit.ops.optim.dense.cpu import adamw_update, sgd_range
from toolkit.ops.optim.dense.formulas import adam_settings
from toolkit.simd.jit import kernel


@kernel
def adamw_rows(start, stop, errors, rows, places, learning_rate, step, parameter, grad, mean, square_mean, settings):
    for slot in range(start, stop):
        row = rows[slot]
        if row != EMPTY and errors[0] == 0:
            values = parameter[places[slot]]
            adamw_update(values, grad[slot], mean[row], square_mean[row], learning_rate[0], step[0], settings)


@kernel
def sgd_rows(start, stop, errors, rows, places, learning_rate, step, parameter, grad, velocity, momentum, decay):
    for slot in range(start, stop):
        if rows[slot] != EMPTY:
            before = (0, grad.shape[1], errors, learning_rate, step, parameter[places[slot]], grad[slot])
            if velocity is None:
                sgd_range(*before, None, momentum, decay)
            else:
                sgd_range(*before, velocity[rows[slot]], momentum, decay)


@kernel
def put_bits(start, stop, errors, table, source, rows):
    for slot in range(start, stop):
        row = rows[slot]
        if row != EMPTY and errors[0] == 0:
            for column in range(table.shape[1]):
                table[row, column] = source[slot, column]


def _launch(ctx: Context, update_rows: Any, arrays: tuple[Any, ...], *settings: Any) -> None:
    learning_rate, step, parameter, grad, *state, master, ids = arrays
    rows = checked_rows(ctx, ids, shard_section(ctx, "parameter", parameter, allows_empty=True))

    def run(places: np.ndarray, values: np.ndarray) -> None:
        args = (ctx.errors, rows, places, learning_rate, step, values, widened(ctx, grad), *state, *settings)
        ctx.parallel(update_rows, len(rows), *args, cost=6 * grad.size)

    if parameter.dtype not in HALVES:
        run(rows, parameter)
        return
    touched = ctx.empty(grad.shape, parameter.dtype)
    take_rows(ctx, touched, parameter, rows)
    if master is None:
        wide = widened(ctx, touched)
    else:
        take_rows(ctx, wide := ctx.empty(grad.shape, master.dtype), master, rows)
        follow_writes(ctx, wide, touched)
    run(np.arange(len(rows), dtype=rows.dtype), wide)
    convert(ctx, touched, wide)
    for table, changed in ((parameter, touched), (master, wide)):
        if table is not None:
            bits = f"u{table.itemsize}"
            ctx.parallel(put_bits, len(rows), ctx.errors, table.view(bits), changed.view(bits), rows, cost=grad.size)


def adamw(ctx: Context, *arrays: np.ndarray, **attrs: float) -> None:
    _launch(ctx, adamw_rows, arrays, adam_settings(arrays[2].dtype, **attrs))


def sgd(ctx: Context, *arrays: np.ndarray, momentum: float, weight_decay: float) -> None:
    _launch(ctx, sgd_rows, arrays, *map(compute_dtype(arrays[2].dtype).type, (momentum, weight_decay)))
