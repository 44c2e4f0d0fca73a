from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.dtypes import HALVES
from toolkit.ops.embedding.selected_rows.cpu import checked_rows, sum_by_id
from toolkit.ops.embedding.selected_rows.ids import shard_section
from toolkit.simd import vectors as simd
from toolkit.simd.jit import kernel
from toolkit.simd.rows import copy_row, is_streamed, zero_row


@kernel
def look_up(start, stop, out, table, rows, streams):
    for index in range(start, stop):
        if rows[index] == EMPTY:
            zero_row(out, index, streams)
        else:
            copy_row(out, index, table, rows[index], rows[min(index + 2, stop - 1)], streams)
    simd.fence()


@kernel
def look_up_bits(start, stop, out, table, rows):
    for index in range(start, stop):
        row = rows[index]
        for column in range(out.shape[1]):
            out[index, column] = 0 if row == EMPTY else table[row, column]


def take_rows(ctx: Context, out: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
    """``out[i] = table[rows[i]]``, or zeros where that is EMPTY. A 16-bit table is copied as bits, never widened."""
    if table.dtype in HALVES:
        ctx.parallel(look_up_bits, len(out), out.view(np.uint16), table.view(np.uint16), rows, cost=out.size)
    else:
        ctx.parallel(look_up, len(out), out, table, rows, is_streamed(out), cost=out.size)


def forward(ctx: Context, ids: np.ndarray, table: np.ndarray, out: np.ndarray, **attrs: Any) -> None:
    rows = checked_rows(ctx, ids, shard_section(ctx, "table", table, attrs.get("padding_idx")))
    take_rows(ctx, out.reshape(ids.size, table.shape[1]), table, rows)


def backward(ctx: Context, *arrays: np.ndarray, **attrs: Any) -> None:
    ids, _, out_grad, table_grad = arrays
    sum_by_id(ctx, table_grad, ids, out_grad, shard_section(ctx, "table_grad", table_grad, attrs.get("padding_idx")))
