"""Numba drops the branches on an argument that is None, so each combination of inputs gets a kernel of its own."""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import int64, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import (
    WARP_SIZE,
    RowLayout,
    blocks_for,
    device_function,
    dropout_mask,
    load,
    load_vector,
    mask_vector,
    row_layout,
    store,
    strided_layout,
    strided_offset,
)
from toolkit.ops.dropout.rows import global_rows
from toolkit.ops.norm.layer_norm import cuda_steps as steps
from toolkit.ops.norm.layer_norm.cuda_steps import inverse_deviation
from toolkit.philox import threshold


@device_function
def _read_key(key):
    """Whether there is a key, and its two words, which then stay in registers."""
    if key is None:
        return False, (int64(0), int64(0))
    return True, (key[0], key[1])


@device_function
def _global_row(row, dropping):
    first_row, row_axes, _, _, _ = dropping
    return first_row + strided_offset(row, row_axes)


@device_function
def _drop(pack, own_key, global_row, column, dropping):
    _, _, first_column, limit, keep_scale = dropping
    has_key, key = own_key
    if not has_key:
        return pack * keep_scale
    return mask_vector(dropout_mask(key, global_row, first_column + column, limit), pack * keep_scale)


@functools.cache
def _forward_kernel(teams: RowLayout, has_norm: bool) -> Any:
    width, slots, held, staged, compute = teams.width, teams.slots, teams.held, teams.staged, teams.compute
    loop, locate, rows_of_team = teams.loop, teams.locate, teams.rows_of_team
    stage, parameter, write_row = teams.stage, teams.parameter, teams.write_row
    centre, write_normalised = steps.centring(teams), steps.normalising(teams)

    @cuda.jit(launch_bounds=teams.launch_bounds(128 if has_norm else 112))  # limits found by assembling every layout
    def bias_dropout_residual(x, bias, residual, key, scale, shift, out, summed, mean, variance, scratch, settings):
        """One team a row: summed = residual + dropout(x + bias), and out = layer_norm(summed) or summed itself."""
        rows, columns, rows_per_block, epsilon, dropping = settings
        meeting = cuda.shared.array(WARP_SIZE, compute)
        shared_bias = cuda.shared.array(staged, compute, alignment=16)
        shared_scale = cuda.shared.array(staged, compute, alignment=16)
        shared_shift = cuda.shared.array(staged, compute, alignment=16)
        values = cuda.local.array(held, compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x, 0]
        stage(bias, shared_bias)
        stage(scale, shared_scale)
        stage(shift, shared_shift)
        cuda.syncthreads()

        own_key = _read_key(key)
        row, stop, step = rows_of_team(rows, rows_per_block)
        while row < stop:
            first, global_row = uint32(row * columns), _global_row(row, dropping)
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    biased = load_vector(x, first + column, width) + parameter(bias, shared_bias, column, 0)
                    total = _drop(biased, own_key, global_row, column, dropping)
                    if residual is not None:
                        total += load_vector(residual, first + column, width)
                    store(values, place, total)
            if summed is None:
                write_row(out, first, columns, values)
            else:
                write_row(summed, first, columns, values)
                row_mean, row_variance = centre(values, columns, meeting)
                if cuda.threadIdx.x == 0:
                    store(mean, row, row_mean)
                    store(variance, row, row_variance)
                rstd = inverse_deviation(row_variance, epsilon)
                write_normalised(out, first, columns, values, rstd, scale, shared_scale, shift, shared_shift)
            row = uint32(row + step)

    return bias_dropout_residual


@functools.cache
def _backward_kernel(teams: RowLayout, has_norm: bool) -> Any:
    width, slots, held, staged, compute = teams.width, teams.slots, teams.held, teams.staged, teams.compute
    loop, locate, rows_of_team, stage = teams.loop, teams.locate, teams.rows_of_team, teams.stage
    read_row, project, exchanged = teams.read_row, steps.projecting(teams), steps.exchange_length(teams)
    clear, add_to, write_sums = steps.column_sums(teams)

    @cuda.jit(launch_bounds=teams.launch_bounds(48 if has_norm else 112))
    def bias_dropout_residual_backward(
        out_grad, key, scale, summed, mean, variance, x_grad, summed_grad, bias_blocks, scale_blocks, shift_blocks,
        scratch, settings,
    ):  # fmt: skip
        """One team a row: back through the layer norm to summed_grad, and through the same mask to x_grad."""
        rows, columns, rows_per_block, epsilon, dropping = settings
        meeting = cuda.shared.array(WARP_SIZE, compute)
        shared_scale = cuda.shared.array(staged, compute, alignment=16)
        exchange = cuda.shared.array(exchanged, compute, alignment=16)
        own = cuda.local.array((5, held), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        normals, weighteds, scale_sums, shift_sums, bias_sums = own[0], own[1], own[2], own[3], own[4]
        clear(scale_sums, columns)
        clear(shift_sums, columns)
        clear(bias_sums, columns)
        stage(scale, shared_scale)
        cuda.syncthreads()

        own_key, rows_held = _read_key(key), (normals, weighteds, scale_sums, shift_sums)
        row, stop, step = rows_of_team(rows, rows_per_block)
        while row < stop:
            first, global_row = uint32(row * columns), _global_row(row, dropping)
            if summed is None:
                read_row(weighteds, out_grad, first, columns)
            else:
                rstd = inverse_deviation(load(variance, row), epsilon)
                along_ones, along_normal = project(
                    summed, out_grad, first, columns, load(mean, row), rstd, scale, shared_scale, rows_held, meeting
                )
            for slot in loop(slots):
                column, place, is_inside = locate(slot, columns)
                if is_inside:
                    grad = load_vector(weighteds, place, width)
                    if summed is not None:
                        grad = (grad - along_ones - load_vector(normals, place, width) * along_normal) * rstd
                        store(summed_grad, first + column, grad)
                    dropped = _drop(grad, own_key, global_row, column, dropping)
                    store(x_grad, first + column, dropped)
                    add_to(bias_sums, place, dropped)
            row = uint32(row + step)

        write_sums(bias_blocks, bias_sums, columns, exchange)
        write_sums(scale_blocks, scale_sums, columns, exchange)
        write_sums(shift_blocks, shift_sums, columns, exchange)

    return bias_dropout_residual_backward


def _lay_out(
    ctx: Context, x: Any, most_rows: int, rate: float = 0.0, keep_scale: float = 1.0, epsilon: float | None = None
) -> tuple[RowLayout, int, tuple[Any, ...]]:
    """The teams, the blocks, and either kernel's settings."""
    rows, columns, place = math.prod(x.shape[:-1]), x.shape[-1], global_rows(ctx, ctx.op.inputs[0], x.shape)
    teams = row_layout(columns, x.dtype, place.first_column)
    rows_per_block = teams.rows_per_block(rows, most_rows)
    mask = (
        place.first,
        strided_layout(place.sizes, place.strides),
        uint32(place.first_column),
        uint32(threshold(rate)),
    )
    sizes = map(uint32, (rows, columns, rows_per_block))
    settings = (*sizes, teams.compute(epsilon or 0), (*mask, teams.compute(keep_scale)))
    return teams, blocks_for(rows, rows_per_block), settings


def forward(ctx: Context, x: Any, *others: Any, **attrs: Any) -> None:
    teams, blocks, settings = _lay_out(ctx, x, steps.FORWARD_ROWS, **attrs)
    kernel = _forward_kernel(teams, attrs.get("epsilon") is not None)
    ctx.launch(kernel, blocks, teams.block, *flat(x, *others), teams.scratch(ctx, blocks), settings)


def backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    teams, blocks, settings = _lay_out(ctx, arrays[0], steps.BACKWARD_ROWS, **attrs)
    out_grad, _, key, scale, _, summed, mean, variance, x_grad, bias_grad, summed_grad, *ln_grads = flat(*arrays)
    block_sums = steps.block_sums_for(ctx, teams, blocks, bias_grad, *ln_grads)
    args = (out_grad, key, scale, summed, mean, variance, x_grad, summed_grad, *block_sums)
    kernel = _backward_kernel(teams, summed is not None)
    ctx.launch(kernel, blocks, teams.block, *args, teams.scratch(ctx, blocks, 5), settings)
    steps.finish_sums(ctx, block_sums, bias_grad, *ln_grads)
