from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.core.selected_rows import EMPTY
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import THREADS, blocks_for, device_function, divmod32, load, load_vector, thread_index, vector_width
from toolkit.ops.embedding.selected_rows.cuda import checked_rows
from toolkit.ops.embedding.selected_rows.ids import shard_section
from toolkit.ops.optim.dense.cuda import adamw_update, sgd_update
from toolkit.ops.optim.dense.formulas import adam_settings


@device_function
def place_in_table(errors, grad, rows, first):
    """Where the vector at `first` of `grad` belongs in the parameter, or EMPTY if nothing is to be written."""
    if first >= grad.size or errors[0] != 0:
        return EMPTY
    slot, column = divmod32(first, grad.shape[1])
    row = load(rows, slot)
    return EMPTY if row == EMPTY else row * grad.shape[1] + column


@functools.cache
def _adamw_kernel(width: int) -> Any:
    update = adamw_update(width)

    @cuda.jit
    def sparse_adamw(errors, rows, learning_rate, step, parameter, grad, mean, square_mean, master, settings):
        """One thread per vector of `grad`."""
        first = uint32(thread_index() * width)
        place = place_in_table(errors, grad, rows, first)
        if place != EMPTY:
            gradient = load_vector(grad, first, width)
            update(parameter, mean, square_mean, master, place, gradient, learning_rate[0], step[0], settings)

    return sparse_adamw


@functools.cache
def _sgd_kernel(width: int) -> Any:
    update = sgd_update(width)

    @cuda.jit
    def sparse_sgd(errors, rows, learning_rate, step, parameter, grad, velocity, master, momentum, weight_decay):
        """One thread per vector of `grad`."""
        first = uint32(thread_index() * width)
        place = place_in_table(errors, grad, rows, first)
        if place != EMPTY:
            update(
                parameter,
                velocity,
                master,
                place,
                load_vector(grad, first, width),
                learning_rate[0],
                momentum,
                weight_decay,
            )

    return sparse_sgd


def _launch(ctx: Context, make_kernel: Any, arrays: tuple[Any, ...], *settings: Any) -> None:
    parameter, grad = arrays[2:4]
    rows = checked_rows(ctx, arrays[-1], shard_section(ctx, "parameter", parameter, allows_empty=True))
    width = vector_width(grad.shape[1], grad.dtype)
    ctx.launch(make_kernel(width), blocks_for(grad.size // width), THREADS, ctx.errors, rows, *arrays[:-1], *settings)


def adamw(ctx: Context, *arrays: DeviceArray, **attrs: float) -> None:
    _launch(ctx, _adamw_kernel, arrays, adam_settings(arrays[2].dtype, **attrs))


def sgd(ctx: Context, *arrays: DeviceArray, momentum: float, weight_decay: float) -> None:
    _launch(ctx, _sgd_kernel, arrays, *map(compute_dtype(arrays[2].dtype).type, (momentum, weight_decay)))
