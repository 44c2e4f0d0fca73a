"""An absent residual, or gradient of the sum, is an empty array, so that all of a model's norms share a kernel."""

from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import THREADS, RowLayout, load, load_vector, store
from toolkit.ops.norm import cuda_rows
from toolkit.ops.norm.cuda_rows import clear, read_row, rounded_like, stage, write_row, write_sums
from toolkit.ops.norm.layer_norm.cuda import backward_sums, centre, inverse_std, write_normalised
from toolkit.ops.norm.residual.cuda import drop, global_row_of, lay_out, read_key


@functools.cache
def _forward_kernel(layout: RowLayout) -> Any:
    HELD, STAGED, compute = layout.held, cuda_rows.staged_length(layout), layout.compute

    @cuda.jit(launch_bounds=layout.launch_bounds(112))
    def add_layer_norm(x, residual, key, scale, bias, out, summed, mean, variance, scratch, settings):
        """One warp per row, or one block if the row is wider than 1,024; a thread holds its share in registers."""
        rows, columns, epsilon, dropping = settings
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_bias = cuda.shared.array(STAGED, compute, alignment=16)
        own = cuda.local.array((2, HELD), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        values, skipped = own[0], own[1]
        clear(layout, skipped, columns)
        stage(layout, scale, smem_scale)
        stage(layout, bias, smem_bias)
        cuda.syncthreads()

        own_key = read_key(key)
        for row in layout.rows(rows):
            first, global_row = uint32(row * columns), global_row_of(row, dropping)
            read_row(layout, values, x, first, columns)
            if residual.size > 0:
                read_row(layout, skipped, residual, first, columns)
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    update = drop(load_vector(values, index, layout.width), own_key, global_row, column, dropping)
                    store(values, index, rounded_like(summed, update + load_vector(skipped, index, layout.width)))
            write_row(layout, summed, first, columns, values)
            row_mean, row_variance = centre(layout, values, columns)
            if cuda.threadIdx.x == 0:
                store(mean, row, row_mean)
                store(variance, row, row_variance)
            rstd = inverse_std(row_variance, epsilon)
            write_normalised(layout, out, first, columns, values, rstd, scale, smem_scale, bias, smem_bias)

    return add_layer_norm


@functools.cache
def _backward_kernel(layout: RowLayout) -> Any:
    HELD, STAGED, REDUCED = layout.held, cuda_rows.staged_length(layout), cuda_rows.reduce_length(layout)
    compute, finish_sums = layout.compute, cuda_rows.sums_finisher(layout)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def add_layer_norm_backward(
        summed, key, scale, mean, variance, out_grad, summed_grad, x_grad, residual_grad, arrivals, scale_blocks,
        bias_blocks, scratch, settings,
    ):  # fmt: skip
        """The same rows. residual_grad is the layer norm's gradient plus summed_grad, and x_grad is that, dropped."""
        rows, columns, epsilon, dropping = settings
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_reduce = cuda.shared.array(REDUCED, compute, alignment=16)
        own = cuda.local.array((5, HELD), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        held = x_hats, x_hat_grads, scale_sums, bias_sums = own[0], own[1], own[2], own[3]
        skipped = own[4]
        clear(layout, skipped, columns)
        clear(layout, scale_sums, columns)
        clear(layout, bias_sums, columns)
        stage(layout, scale, smem_scale)
        cuda.syncthreads()

        own_key = read_key(key)
        for row in layout.rows(rows):
            first, global_row = uint32(row * columns), global_row_of(row, dropping)
            if summed_grad.size > 0:
                read_row(layout, skipped, summed_grad, first, columns)
            rstd = inverse_std(load(variance, row), epsilon)
            grad_mean, dot_mean = backward_sums(
                layout, summed, out_grad, first, columns, load(mean, row), rstd, scale, smem_scale, held
            )
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    x_hat = load_vector(x_hats, index, layout.width)
                    across = load_vector(x_hat_grads, index, layout.width) - grad_mean - x_hat * dot_mean
                    grad = rounded_like(summed, across * rstd + load_vector(skipped, index, layout.width))
                    store(residual_grad, first + column, grad)
                    if x_grad is not None:
                        store(x_grad, first + column, drop(grad, own_key, global_row, column, dropping))

        write_sums(layout, scale_blocks, scale_sums, columns, smem_reduce)
        write_sums(layout, bias_blocks, bias_sums, columns, smem_reduce)
        finish_sums(arrivals, scale_blocks, bias_blocks, None)

    return add_layer_norm_backward


def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, **attrs: Any) -> None:
    layout, blocks, settings = lay_out(ctx, arrays[0], False, epsilon=epsilon, **attrs)
    x, residual, *others = flat(*arrays)
    args = (x, residual or ctx.empty((0,), x.dtype), *others, layout.scratch(ctx, blocks, 2), settings)
    ctx.launch(_forward_kernel(layout), blocks, layout.block, *args)


def backward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, **attrs: Any) -> None:
    layout, blocks, settings = lay_out(ctx, arrays[0], True, epsilon=epsilon, **attrs)
    summed, key, scale, _, mean, variance, out_grad, summed_grad, x_grad, residual_grad, *grads = flat(*arrays)
    inputs = summed, key, scale, mean, variance, out_grad, summed_grad or ctx.empty((0,), summed.dtype)
    outputs = x_grad, residual_grad, *cuda_rows.with_block_sums(ctx, layout, blocks, *grads)
    args = (*inputs, *outputs, layout.scratch(ctx, blocks, 5), settings)
    ctx.launch(_backward_kernel(layout), blocks, layout.block, *args)
