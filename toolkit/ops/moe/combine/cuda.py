"""The kernels go in token order, so a token's own row crosses the memory bus once however large k is."""

from __future__ import annotations

import functools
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
    splat,
    store,
    thread_index,
    vector_sum,
    vector_width,
    warp_sum,
)
from toolkit.ops.moe.combine import slots as addressing
from toolkit.ops.moe.combine.slots import BAD_ROW, NO_ROW, REPEATED_ROW, Slots, as_rows, slots_of
from toolkit.ops.sorting.cuda import WARPS, grid_warp_index

is_dropped, local_row = device_function(addressing.is_dropped), device_function(addressing.local_row)


@cuda.jit
def locate_rows(errors, rows, used, weights, scatter_index, slots, first_token):
    """One thread per pair. It finds the pair's row in this shard, and marks it in `used` if its weight is not zero."""
    pair = thread_index()
    if pair >= weights.size:
        return
    tokens, k = weights.shape
    token, choice = divmod32(pair, k)
    named, weight = load(scatter_index, choice * tokens + token), load(weights, pair)
    row = NO_ROW if is_dropped(named, weight) else local_row(named, slots)
    if row == NO_ROW and (named != 0 or weight != 0):
        report_error(errors, BAD_ROW, named, first_token + token, slots.experts * slots.total)
    if used is not None:  # noqa: SIM102  (Numba prunes only a plain test for None)
        if row != NO_ROW and weight != 0 and cuda.atomic.exch(used, row, 1) != 0:
            report_error(errors, REPEATED_ROW, named, 0, 0)
            row = NO_ROW
    store(rows, pair, row)


def locate(
    ctx: Context, weights: DeviceArray, scatter_index: DeviceArray, slots: Slots, used: DeviceArray | None = None
) -> DeviceArray:
    """[tokens, k]: each pair's local row, or NO_ROW."""
    rows = ctx.empty(weights.shape, np.int32)
    args = (rows, used, weights, scatter_index, slots, ctx.offset("combine_weights")[0])
    ctx.launch(locate_rows, blocks_for(rows.size), THREADS, ctx.errors, *args)
    return rows


@functools.cache
def _zero_kernel(width: int) -> Any:
    @cuda.jit
    def zero_unused_rows(buffer, used):
        """One warp per row."""
        row, columns = grid_warp_index(), buffer.shape[1]
        if row < used.size and load(used, row) == 0:
            for column in range(lane_index() * width, columns, WARP_SIZE * width):
                store(buffer, row * columns + column, splat(cast_like(buffer, 0), width))

    return zero_unused_rows


def zero_unused(ctx: Context, buffer: DeviceArray, used: DeviceArray) -> None:
    kernel = _zero_kernel(vector_width(buffer.shape[1], buffer.dtype))
    ctx.launch(kernel, blocks_for(used.size, WARPS), THREADS, buffer, used)


@functools.cache
def _gather_kernel(width: int) -> Any:
    @cuda.jit
    def gather_rows(out, buffer, rows, weights):
        """One thread per vector of `out`: the sum of its token's rows, weighted unless `weights` is None."""
        first = uint32(thread_index() * width)
        if first >= out.size:
            return
        columns, k = out.shape[1], rows.shape[1]
        token, column = divmod32(first, columns)
        total = splat(cast_like(out, 0), width)
        for choice in rolled(k):
            row, weight = load(rows, token * k + choice), cast_like(out, 1)
            if weights is not None:
                weight = cast_like(out, load(weights, token * k + choice))
            if row != NO_ROW and weight != 0:
                total += weight * load_vector(buffer, row * columns + column, width)
        store(out, first, total)

    return gather_rows


def gather(ctx: Context, out: DeviceArray, buffer: DeviceArray, rows: DeviceArray, weights: DeviceArray | None) -> None:
    width = vector_width(out.shape[1], out.dtype)
    ctx.launch(_gather_kernel(width), blocks_for(out.size // width), THREADS, out, as_rows(buffer), rows, weights)


@functools.cache
def _backward_kernel(width: int) -> Any:
    @cuda.jit
    def combine_backward(y_grad, weights_grad, y, weights, rows, out_grad):
        """One warp per token: y_grad[row] = weight * out_grad[token], and weight_grad = dot(out_grad[token], y[row]).

        Lane j looks after choice j: it shares that row and weight with the warp, and keeps that dot product.
        """
        token, lane = grid_warp_index(), lane_index()
        (tokens, k), columns = rows.shape, y.shape[1]
        if token >= tokens:
            return
        for first_choice in range(0, k, WARP_SIZE):
            pair, choices = token * k + first_choice + lane, min(k - first_choice, WARP_SIZE)
            own_row, own_weight, own_dot = int32(NO_ROW), cast_like(y, 0), cast_like(y, 0)
            if lane < choices:
                own_row, own_weight = load(rows, pair), cast_like(y, load(weights, pair))
            for first_column in range(0, columns, WARP_SIZE * width):
                column = first_column + lane * width
                grads = splat(cast_like(y, 0), width)
                if column < columns:
                    grads = load_vector(out_grad, token * columns + column, width)
                for choice in rolled(choices):
                    row = cuda.shfl_sync(FULL_MASK, own_row, choice)
                    weight, dot = cuda.shfl_sync(FULL_MASK, own_weight, choice), cast_like(y, 0)
                    if row != NO_ROW and column < columns:
                        dot = vector_sum(grads * load_vector(y, row * columns + column, width))
                        if weight != 0:
                            store(y_grad, row * columns + column, weight * grads)
                    dot = warp_sum(dot)
                    if lane == choice:
                        own_dot += dot
            if lane < choices:
                store(weights_grad, pair, own_dot)

    return combine_backward


def forward(
    ctx: Context, y: DeviceArray, weights: DeviceArray, scatter_index: DeviceArray, out: DeviceArray, **attrs: Any
) -> None:
    gather(ctx, out, y, locate(ctx, weights, scatter_index, slots_of(ctx, "y", y)), weights)


def backward(ctx: Context, *arrays: DeviceArray, **attrs: Any) -> None:
    y, weights, scatter_index, out_grad, y_grad, weights_grad = arrays
    slots, y, y_grad = slots_of(ctx, "y", y), as_rows(y), as_rows(y_grad)
    used = ctx.zeros(y.shape[:1], np.int32)
    rows = locate(ctx, weights, scatter_index, slots, used)
    zero_unused(ctx, y_grad, used)
    kernel = _backward_kernel(vector_width(y.shape[1], y.dtype))
    ctx.launch(kernel, blocks_for(rows.shape[0], WARPS), THREADS, y_grad, weights_grad, y, weights, rows, out_grad)
