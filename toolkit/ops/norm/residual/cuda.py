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
    RowLayout,
    device_function,
    dropout_mask,
    dropout_threshold,
    load,
    load_vector,
    mask_vector,
    row_layout,
    store,
    strided_layout,
    strided_offset,
)
from toolkit.ops.dropout.rows import global_rows
from toolkit.ops.norm import cuda_rows
from toolkit.ops.norm.cuda_rows import add_to, clear, parameter, read_row, stage, write_row, write_sums
from toolkit.ops.norm.layer_norm.cuda import backward_sums, centre, inverse_std, write_normalised


@device_function
def read_key(key):
    """Whether there is a key, and its two words, which then stay in registers."""
    if key is None:
        return False, (int64(0), int64(0))
    return True, (key[0], key[1])


@device_function
def global_row_of(row, dropping):
    first_row, row_axes, _, _, _ = dropping
    return first_row + strided_offset(row, row_axes)


@device_function
def drop(vector, own_key, global_row, column, dropping):
    _, _, first_column, threshold, keep_scale = dropping
    has_key, key = own_key
    if not has_key:
        return vector * keep_scale
    return mask_vector(dropout_mask(key, global_row, first_column + column, threshold), vector * keep_scale)


@functools.cache
def _forward_kernel(layout: RowLayout, has_norm: bool) -> Any:
    HELD, STAGED, compute = layout.held, cuda_rows.staged_length(layout), layout.compute

    @cuda.jit(launch_bounds=layout.launch_bounds(128 if has_norm else 112))  # limits found by assembling every layout
    def bias_dropout_residual(x, bias, residual, key, scale, shift, out, summed, mean, variance, scratch, settings):
        """One warp or block per row: summed = residual + dropout(x + bias); out = layer_norm(summed), or summed."""
        rows, columns, epsilon, dropping = settings
        smem_bias = cuda.shared.array(STAGED, compute, alignment=16)
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_shift = cuda.shared.array(STAGED, compute, alignment=16)
        values = cuda.local.array(HELD, compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x, 0]
        stage(layout, bias, smem_bias)
        stage(layout, scale, smem_scale)
        stage(layout, shift, smem_shift)
        cuda.syncthreads()

        own_key = read_key(key)
        for row in layout.rows(rows):
            first, global_row = uint32(row * columns), global_row_of(row, dropping)
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    biased = load_vector(x, first + column, layout.width) + parameter(
                        layout, bias, smem_bias, column, 0
                    )
                    acc = drop(biased, own_key, global_row, column, dropping)
                    if residual is not None:
                        acc += load_vector(residual, first + column, layout.width)
                    store(values, index, acc)
            if summed is None:
                write_row(layout, out, first, columns, values)
            else:
                write_row(layout, summed, first, columns, values)
                row_mean, row_variance = centre(layout, values, columns)
                if cuda.threadIdx.x == 0:
                    store(mean, row, row_mean)
                    store(variance, row, row_variance)
                rstd = inverse_std(row_variance, epsilon)
                write_normalised(layout, out, first, columns, values, rstd, scale, smem_scale, shift, smem_shift)

    return bias_dropout_residual


@functools.cache
def _backward_kernel(layout: RowLayout, has_norm: bool) -> Any:
    HELD, STAGED, REDUCED = layout.held, cuda_rows.staged_length(layout), cuda_rows.reduce_length(layout)
    compute, finish_sums = layout.compute, cuda_rows.sums_finisher(layout)

    @cuda.jit(launch_bounds=layout.launch_bounds(48 if has_norm else 112))
    def bias_dropout_residual_backward(
        out_grad, key, scale, summed, mean, variance, x_grad, summed_grad, arrivals, bias_blocks, scale_blocks,
        shift_blocks, scratch, settings,
    ):  # fmt: skip
        """One warp or block per row: back through the layer norm to summed_grad, then the same mask to x_grad."""
        rows, columns, epsilon, dropping = settings
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_reduce = cuda.shared.array(REDUCED, compute, alignment=16)
        own = cuda.local.array((5, HELD), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        x_hats, x_hat_grads, scale_sums, shift_sums, bias_sums = own[0], own[1], own[2], own[3], own[4]
        clear(layout, scale_sums, columns)
        clear(layout, shift_sums, columns)
        clear(layout, bias_sums, columns)
        stage(layout, scale, smem_scale)
        cuda.syncthreads()

        own_key, held = read_key(key), (x_hats, x_hat_grads, scale_sums, shift_sums)
        for row in layout.rows(rows):
            first, global_row = uint32(row * columns), global_row_of(row, dropping)
            if summed is None:
                read_row(layout, x_hat_grads, out_grad, first, columns)
            else:
                rstd = inverse_std(load(variance, row), epsilon)
                grad_mean, dot_mean = backward_sums(
                    layout, summed, out_grad, first, columns, load(mean, row), rstd, scale, smem_scale, held
                )
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    grad = load_vector(x_hat_grads, index, layout.width)
                    if summed is not None:
                        grad = (grad - grad_mean - load_vector(x_hats, index, layout.width) * dot_mean) * rstd
                        store(summed_grad, first + column, grad)
                    dropped = drop(grad, own_key, global_row, column, dropping)
                    store(x_grad, first + column, dropped)
                    add_to(bias_sums, index, dropped)

        write_sums(layout, bias_blocks, bias_sums, columns, smem_reduce)
        write_sums(layout, scale_blocks, scale_sums, columns, smem_reduce)
        write_sums(layout, shift_blocks, shift_sums, columns, smem_reduce)
        finish_sums(arrivals, bias_blocks, scale_blocks, shift_blocks)

    return bias_dropout_residual_backward


def lay_out(
    ctx: Context, x: Any, is_backward: bool, rate: float = 0.0, keep_scale: float = 1.0, epsilon: float | None = None
) -> tuple[RowLayout, int, tuple[Any, ...]]:
    """The layout, the blocks, and either kernel's settings."""
    rows, columns, shard = math.prod(x.shape[:-1]), x.shape[-1], global_rows(ctx, ctx.op.inputs[0], x.shape)
    layout = row_layout(columns, x.dtype, shard.first_column)
    mask = (
        shard.first,
        strided_layout(shard.sizes, shard.strides),
        uint32(shard.first_column),
        uint32(dropout_threshold(rate)),
    )
    settings = (uint32(rows), uint32(columns), layout.compute(epsilon or 0), (*mask, layout.compute(keep_scale)))
    return (
        layout,
        cuda_rows.backward_blocks(layout, rows) if is_backward else layout.blocks(rows, cuda_rows.FORWARD_ROWS),
        settings,
    )


def forward(ctx: Context, x: Any, *others: Any, **attrs: Any) -> None:
    layout, blocks, settings = lay_out(ctx, x, False, **attrs)
    kernel = _forward_kernel(layout, attrs.get("epsilon") is not None)
    ctx.launch(kernel, blocks, layout.block, *flat(x, *others), layout.scratch(ctx, blocks), settings)


def backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    layout, blocks, settings = lay_out(ctx, arrays[0], True, **attrs)
    out_grad, _, key, scale, _, summed, mean, variance, x_grad, bias_grad, summed_grad, *ln_grads = flat(*arrays)
    block_sums = cuda_rows.with_block_sums(ctx, layout, blocks, bias_grad, *ln_grads)
    args = (out_grad, key, scale, summed, mean, variance, x_grad, summed_grad, *block_sums)
    kernel = _backward_kernel(layout, summed is not None)
    ctx.launch(kernel, blocks, layout.block, *args, layout.scratch(ctx, blocks, 5), settings)
