from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray, flat
from toolkit.kernel import (
    WARP_SIZE,
    RowLayout,
    blocks_for,
    load_vector,
    map_vector,
    maximum,
    row_layout,
    store,
    vector_max,
    vector_sum,
)

MAX_ROWS_PER_BLOCK = 8


@functools.cache
def _forward_kernel(teams: RowLayout) -> Any:
    width, slots, held, compute = teams.width, teams.slots, teams.held, teams.compute
    loop, locate, rows_of_team, team_sum, team_max = teams.loop, teams.locate, teams.rows_of_team, teams.sum, teams.max
    lowest = np.finfo(compute).min

    @cuda.jit(launch_bounds=teams.launch_bounds())
    def softmax(x, out, scratch, rows, columns, rows_per_block):
        """One team a row, which it reads once: out = exp(x - largest) / sum(exp(x - largest))."""
        meeting = cuda.shared.array(WARP_SIZE, compute)
        values = cuda.local.array(held, compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x, 0]
        row, stop, step = rows_of_team(rows, rows_per_block)
        while row < stop:
            # The start is finite, so that a row of -inf subtracts no -inf from itself.
            first, largest, total = uint32(row * columns), lowest, compute(0)
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    scores = load_vector(x, first + column, width)
                    store(values, place, scores)
                    largest = maximum(largest, vector_max(scores))
            largest = team_max(largest, meeting)
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    weights = map_vector(math.exp, load_vector(values, place, width) - largest)
                    store(values, place, weights)
                    total += vector_sum(weights)
            # The largest score alone adds 1, so only a row of -inf sums to less.
            share = compute(1) / maximum(team_sum(total, meeting), 1)
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    store(out, first + column, load_vector(values, place, width) * share)
            row = uint32(row + step)

    return softmax


@functools.cache
def _backward_kernel(teams: RowLayout) -> Any:
    width, slots, held, compute = teams.width, teams.slots, teams.held, teams.compute
    loop, locate, rows_of_team, team_sum = teams.loop, teams.locate, teams.rows_of_team, teams.sum

    @cuda.jit(launch_bounds=teams.launch_bounds())
    def softmax_backward(out, out_grad, x_grad, scratch, rows, columns, rows_per_block):
        """One team a row: x_grad = out * (out_grad - sum(out * out_grad))."""
        meeting = cuda.shared.array(WARP_SIZE, compute)
        own = cuda.local.array((2, held), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        weights, grads = own[0], own[1]
        row, stop, step = rows_of_team(rows, rows_per_block)
        while row < stop:
            first, expected = uint32(row * columns), compute(0)
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    weight, grad = load_vector(out, first + column, width), load_vector(out_grad, first + column, width)
                    store(weights, place, weight)
                    store(grads, place, grad)
                    expected += vector_sum(weight * grad)
            expected = team_sum(expected, meeting)
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    weight, grad = load_vector(weights, place, width), load_vector(grads, place, width)
                    store(x_grad, first + column, weight * (grad - expected))
            row = uint32(row + step)

    return softmax_backward


def _launch(ctx: Context, kernel_for: Any, *arrays: DeviceArray) -> None:
    """A team holds a row of each input."""
    *inputs, result = arrays
    rows, columns = math.prod(result.shape[:-1]), result.shape[-1]
    teams = row_layout(columns, result.dtype)
    rows_per_block = teams.rows_per_block(rows, MAX_ROWS_PER_BLOCK)
    blocks = blocks_for(rows, rows_per_block)
    args = (
        *flat(*arrays),
        teams.scratch(ctx, blocks, len(inputs)),
        uint32(rows),
        uint32(columns),
        uint32(rows_per_block),
    )
    ctx.launch(kernel_for(teams), blocks, teams.block, *args)


def forward(ctx: Context, x: DeviceArray, out: DeviceArray) -> None:
    _launch(ctx, _forward_kernel, x, out)


def backward(ctx: Context, out: DeviceArray, out_grad: DeviceArray, x_grad: DeviceArray) -> None:
    _launch(ctx, _backward_kernel, out, out_grad, x_grad)
