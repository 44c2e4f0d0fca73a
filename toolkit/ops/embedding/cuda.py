from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    THREADS,
    blocks_for,
    cast_like,
    copy_vector,
    divmod32,
    load,
    splat,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.embedding.selected_rows.cuda import checked_row, sum_by_id
from toolkit.ops.embedding.selected_rows.ids import shard_section


@functools.cache
def _lookup_kernel(width: int) -> Any:
    @cuda.jit
    def look_up(errors, out, table, ids, section):
        """One thread per vector of `out`. It writes zeros for padding, and for a row that another device holds."""
        first = uint32(thread_index() * width)
        if first >= out.size:
            return
        columns = table.shape[1]
        index, column = divmod32(first, columns)
        row = checked_row(errors, load(ids, index), section)
        if row == EMPTY:
            store(out, first, splat(cast_like(out, 0), width))
        else:
            copy_vector(out, first, table, row * columns + column, width)

    return look_up


def forward(ctx: Context, ids: DeviceArray, table: DeviceArray, out: DeviceArray, **attrs: Any) -> None:
    width = vector_width(table.shape[1], table.dtype)
    args = (out.reshape(-1), table, ids.reshape(-1), shard_section(ctx, "table", table, attrs.get("padding_idx")))
    ctx.launch(_lookup_kernel(width), blocks_for(out.size // width), THREADS, ctx.errors, *args)


def backward(ctx: Context, *arrays: DeviceArray, **attrs: Any) -> None:
    ids, _, out_grad, table_grad = arrays
    sum_by_id(ctx, table_grad, ids, out_grad, shard_section(ctx, "table_grad", table_grad, attrs.get("padding_idx")))
