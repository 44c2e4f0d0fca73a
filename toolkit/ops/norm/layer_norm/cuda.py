from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import THREADS, WARP_SIZE, RowLayout, blocks_for, load, load_vector, row_layout, store
from toolkit.ops.norm.layer_norm import cuda_steps as steps
from toolkit.ops.norm.layer_norm.cuda_steps import inverse_deviation


@functools.cache
def _forward_kernel(teams: RowLayout) -> Any:
    held, staged, compute = teams.held, teams.staged, teams.compute
    rows_of_team, read_row = teams.rows_of_team, teams.read_row
    stage, centre, write_normalised = teams.stage, steps.centring(teams), steps.normalising(teams)

    @cuda.jit(launch_bounds=(THREADS, 2))  # left to choose, the assembler spills to fit more blocks
    def layer_norm(out, mean, spread, x, scale, bias, scratch, settings):
        """One team a row, which it reads once: out = (x - mean) * rstd * scale + bias.

        `spread` receives the variance, or rstd if `keeps_rstd`.
        """
        columns, rows_per_block, epsilon, keeps_rstd = settings
        meeting = cuda.shared.array(WARP_SIZE, compute)
        shared_scale = cuda.shared.array(staged, compute, alignment=16)
        shared_bias = cuda.shared.array(staged, compute, alignment=16)
        values = cuda.local.array(held, compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x, 0]
        stage(scale, shared_scale)
        stage(bias, shared_bias)
        cuda.syncthreads()

        row, stop, step = rows_of_team(mean.size, rows_per_block)
        while row < stop:
            first = uint32(row * columns)
            read_row(values, x, first, columns)
            row_mean, variance = centre(values, columns, meeting)
            rstd = inverse_deviation(variance, epsilon)
            if cuda.threadIdx.x == 0:
                store(mean, row, row_mean)
                store(spread, row, rstd if keeps_rstd else variance)
            write_normalised(out, first, columns, values, rstd, scale, shared_scale, bias, shared_bias)
            row = uint32(row + step)

    return layer_norm


@functools.cache
def _backward_kernel(teams: RowLayout) -> Any:
    width, slots, held, staged, compute = teams.width, teams.slots, teams.held, teams.staged, teams.compute
    loop, locate, rows_of_team, stage = teams.loop, teams.locate, teams.rows_of_team, teams.stage
    project, exchanged = steps.projecting(teams), steps.exchange_length(teams)
    clear, _, write_sums = steps.column_sums(teams)

    @cuda.jit(launch_bounds=THREADS)
    def layer_norm_backward(x_grad, scale_blocks, bias_blocks, x, scale, mean, spread, out_grad, scratch, settings):
        """One team a row: x_grad = rstd * (weighted - mean(weighted) - normal * mean(weighted * normal)).

        A thread meets the same columns in every row, so it also sums the parameter gradients for them.
        """
        columns, rows_per_block, epsilon, keeps_rstd = settings
        meeting = cuda.shared.array(WARP_SIZE, compute)
        shared_scale = cuda.shared.array(staged, compute, alignment=16)
        exchange = cuda.shared.array(exchanged, compute, alignment=16)
        own = cuda.local.array((4, held), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        normals, weighteds, scale_sums, bias_sums = own[0], own[1], own[2], own[3]
        clear(scale_sums, columns)
        clear(bias_sums, columns)
        stage(scale, shared_scale)
        cuda.syncthreads()

        row, stop, step = rows_of_team(mean.size, rows_per_block)
        while row < stop:
            first = uint32(row * columns)
            rstd = load(spread, row) if keeps_rstd else inverse_deviation(load(spread, row), epsilon)
            rows_held = (normals, weighteds, scale_sums, bias_sums)
            along_ones, along_normal = project(
                x, out_grad, first, columns, load(mean, row), rstd, scale, shared_scale, rows_held, meeting
            )
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    normal, weighted = load_vector(normals, place, width), load_vector(weighteds, place, width)
                    store(x_grad, first + column, (weighted - along_ones - normal * along_normal) * rstd)
            row = uint32(row + step)

        write_sums(scale_blocks, scale_sums, columns, exchange)
        write_sums(bias_blocks, bias_sums, columns, exchange)

    return layer_norm_backward


def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, begin_norm_axis: int = -1) -> None:
    columns = math.prod(arrays[0].shape[begin_norm_axis:])
    x, scale, bias, out, mean, spread = flat(*arrays)
    teams = row_layout(columns, x.dtype)
    rows_per_block = teams.rows_per_block(mean.size, steps.FORWARD_ROWS)
    blocks = blocks_for(mean.size, rows_per_block)
    settings = (uint32(columns), uint32(rows_per_block), teams.compute(epsilon), "invvar" in ctx.op.arguments)
    args = (out, mean, spread, x, scale, bias, teams.scratch(ctx, blocks), settings)
    ctx.launch(_forward_kernel(teams), blocks, teams.block, *args)


def backward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, begin_norm_axis: int = -1) -> None:
    columns = math.prod(arrays[0].shape[begin_norm_axis:])
    x, scale, _, mean, spread, out_grad, x_grad, *grads = flat(*arrays)
    teams = row_layout(columns, x.dtype)
    rows_per_block = teams.rows_per_block(mean.size, steps.BACKWARD_ROWS)
    blocks = blocks_for(mean.size, rows_per_block)
    block_sums = steps.block_sums_for(ctx, teams, blocks, *grads)
    settings = (uint32(columns), uint32(rows_per_block), teams.compute(epsilon), "invvar" in ctx.op.arguments)
    args = (x_grad, *block_sums, x, scale, mean, spread, out_grad, teams.scratch(ctx, blocks, 4), settings)
    ctx.launch(_backward_kernel(teams), blocks, teams.block, *args)
    steps.finish_sums(ctx, block_sums, *grads)


def fast_backward(ctx: Context, x: Any, scale: Any, *others: Any, epsilon: float = 1e-5) -> None:
    backward(ctx, x, scale, None, *others, epsilon=epsilon)
