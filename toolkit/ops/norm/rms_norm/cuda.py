"""RMSNorm on a GPU. In NumPy, for x of shape [rows, columns], with each mean taken along a row::

rstd = 1 / sqrt(mean(x * x) + epsilon)
out = x * rstd * scale

x_hat_grad = out_grad * scale
x_grad = (x_hat_grad - x * rstd**2 * mean(x_hat_grad * x)) * rstd
scale_grad = (out_grad * x * rstd).sum(axis=0)
"""

from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import THREADS, RowLayout, device_function, load_vector, row_layout, store, vector_sum
from toolkit.ops.norm import cuda_rows
from toolkit.ops.norm.cuda_rows import add_to, clear, parameter, read_row, rounded_like, stage, write_row, write_sums
from toolkit.ops.norm.layer_norm.cuda import inverse_std


@device_function
def plus(values, array, index):
    """With a vector of `array` added, if there is one."""
    if array is None:
        return values
    return values + load_vector(array, index, values.width)


@functools.cache
def _forward_kernel(layout: RowLayout, rounds_sum: bool) -> Any:
    HELD, STAGED, compute = layout.held, cuda_rows.staged_length(layout), layout.compute

    @cuda.jit(launch_bounds=(THREADS, 2))
    def rms_norm(out, summed, x, residual, scale, scratch, rows, columns, epsilon):
        """One warp per row, or one block if the row is wider than 1,024; a thread holds its share in registers."""
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        values = cuda.local.array(HELD, compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x, 0]
        stage(layout, scale, smem_scale)
        cuda.syncthreads()

        for row in layout.rows(rows):
            first, squares = uint32(row * columns), compute(0)
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    own = plus(load_vector(x, first + column, layout.width), residual, first + column)
                    if rounds_sum:
                        own = rounded_like(x, own)
                    store(values, index, own)
                    squares += vector_sum(own * own)
            if summed is not None:
                write_row(layout, summed, first, columns, values)
            rstd = inverse_std(layout.sum(squares) / compute(columns), epsilon)
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    x_hat = load_vector(values, index, layout.width) * rstd
                    store(out, first + column, x_hat * parameter(layout, scale, smem_scale, column, 1))

    return rms_norm


@functools.cache
def _backward_kernel(layout: RowLayout) -> Any:
    HELD, STAGED, REDUCED = layout.held, cuda_rows.staged_length(layout), cuda_rows.reduce_length(layout)
    compute, finish_sums = layout.compute, cuda_rows.sums_finisher(layout)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def rms_norm_backward(
        x_grad, arrivals, scale_blocks, x, scale, out_grad, summed_grad, scratch, rows, columns, epsilon
    ):
        """The same rows. A thread meets the same columns in each, so it also sums scale's gradient for them."""
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_reduce = cuda.shared.array(REDUCED, compute, alignment=16)
        held = cuda.local.array((3, HELD), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        values, grads, scale_sums = held[0], held[1], held[2]
        clear(layout, scale_sums, columns)
        stage(layout, scale, smem_scale)
        cuda.syncthreads()

        for row in layout.rows(rows):
            first, squares, dot = uint32(row * columns), compute(0), compute(0)
            read_row(layout, values, x, first, columns)
            read_row(layout, grads, out_grad, first, columns)
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    own, grad = load_vector(values, index, layout.width), load_vector(grads, index, layout.width)
                    squares += vector_sum(own * own)
                    dot += vector_sum(own * grad * parameter(layout, scale, smem_scale, column, 1))
            rstd = inverse_std(layout.sum(squares) / compute(columns), epsilon)
            along_x_hat = layout.sum(dot) / compute(columns) * rstd
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    x_hat = load_vector(values, index, layout.width) * rstd
                    grad = load_vector(grads, index, layout.width)
                    add_to(scale_sums, index, grad * x_hat)
                    across = grad * parameter(layout, scale, smem_scale, column, 1) - x_hat * along_x_hat
                    store(x_grad, first + column, plus(across * rstd, summed_grad, first + column))

        write_sums(layout, scale_blocks, scale_sums, columns, smem_reduce)
        finish_sums(arrivals, scale_blocks, None, None)

    return rms_norm_backward


def _settings(x: Any, epsilon: float) -> tuple[RowLayout, int, uint32, Any]:
    layout = row_layout(x.shape[-1], x.dtype)
    return layout, x.size // x.shape[-1], uint32(x.shape[-1]), layout.compute(epsilon)


def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-6, in_stream: bool = False) -> None:
    layout, rows, *settings = _settings(arrays[0], epsilon)
    x, scale, residual, out, summed = flat(*arrays)
    blocks = layout.blocks(rows, cuda_rows.FORWARD_ROWS)
    args = (out, summed, x, residual, scale, layout.scratch(ctx, blocks), rows, *settings)
    ctx.launch(_forward_kernel(layout, in_stream), blocks, layout.block, *args)


def backward(ctx: Context, *arrays: Any, epsilon: float = 1e-6) -> None:
    layout, rows, *settings = _settings(arrays[0], epsilon)
    *inputs, x_grad, scale_grad = flat(*arrays)
    blocks = cuda_rows.backward_blocks(layout, rows)
    block_sums = cuda_rows.with_block_sums(ctx, layout, blocks, scale_grad)
    args = (x_grad, *block_sums, *inputs, layout.scratch(ctx, blocks, 3), rows, *settings)
    ctx.launch(_backward_kernel(layout), blocks, layout.block, *args)
