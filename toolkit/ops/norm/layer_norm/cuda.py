"""Layer norm on a GPU. In NumPy, for x of shape [rows, columns], with each mean taken along a row::

    rstd = 1 / sqrt(var(x) + epsilon)
    x_hat = (x - mean(x)) * rstd
    out = x_hat * scale + bias

    x_hat_grad = out_grad * scale
    x_grad = (x_hat_grad - mean(x_hat_grad) - x_hat * mean(x_hat_grad * x_hat)) * rstd
    scale_grad, bias_grad = (out_grad * x_hat).sum(axis=0), out_grad.sum(axis=0)

The residual kernels share the device functions.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import (
    FULL_MASK,
    THREADS,
    WARP_SIZE,
    RowLayout,
    cast_like,
    device_function,
    load,
    load_vector,
    row_layout,
    store,
    vector_sum,
    where,
)
from toolkit.ops.norm import cuda_rows
from toolkit.ops.norm.cuda_rows import add_to, clear, parameter, read_row, stage, write_sums


@device_function
def inverse_std(var, epsilon):
    return cast_like(var, 1) / math.sqrt(var + epsilon)


@device_function
def centre(layout, values, columns):
    """Subtract its mean from a held row, and return the mean and the variance."""
    # Measured from the row's first element, a large mean costs no precision, and a constant row is exactly zero.
    own = load(values, layout.locate(0, columns)[1])
    acc = plain_acc = squares = cast_like(own, 0)
    if layout.threads_per_row == WARP_SIZE:
        origin = cuda.shfl_sync(FULL_MASK, own, 0)
    else:
        origin = layout.sum(where(cuda.threadIdx.x == 0, own, 0))
    inverse_columns = cast_like(own, 1) / cast_like(own, uint32(columns))
    for slot in layout.loop(layout.slots):
        _, index, is_inside = layout.locate(slot, columns)
        if is_inside:
            acc += vector_sum(load_vector(values, index, layout.width) - origin)
            plain_acc += vector_sum(load_vector(values, index, layout.width))
    offset = layout.sum(acc) * inverse_columns
    for slot in layout.loop(layout.slots):
        _, index, is_inside = layout.locate(slot, columns)
        if is_inside:
            centred = load_vector(values, index, layout.width) - origin - offset
            store(values, index, centred)
            squares += vector_sum(centred * centred)
    mean, var = origin + offset, layout.sum(squares) * inverse_columns
    plain_mean = layout.sum(plain_acc) * inverse_columns
    # The offset is rounded as coarsely as an element, so a mean near zero is better taken from the plain sum.
    return plain_mean if mean * mean < var else mean, var


@device_function
def write_normalised(layout, out, first, columns, centred, rstd, scale, smem_scale, bias, smem_bias):
    """Write the row at `first`: centred * rstd * scale + bias."""
    for slot in layout.loop(layout.slots):
        column, index, is_inside = layout.locate(slot, columns)
        if is_inside:
            scaled = load_vector(centred, index, layout.width) * rstd * parameter(layout, scale, smem_scale, column, 1)
            store(out, first + column, scaled + parameter(layout, bias, smem_bias, column, 0))


@functools.cache
def _forward_kernel(layout: RowLayout) -> Any:
    HELD, STAGED, compute = layout.held, cuda_rows.staged_length(layout), layout.compute

    @cuda.jit(launch_bounds=(THREADS, 2))  # left to choose, the assembler spills to fit more blocks
    def layer_norm(out, mean, var_or_rstd, x, scale, bias, scratch, settings):
        """One warp per row, or one block if the row is wider than 1,024; a thread holds its share in registers.

        x is [rows, columns], and is read once: out = (x - mean) * rstd * scale + bias.
        """
        columns, epsilon, keeps_rstd = settings
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_bias = cuda.shared.array(STAGED, compute, alignment=16)
        values = cuda.local.array(HELD, compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x, 0]
        stage(layout, scale, smem_scale)
        stage(layout, bias, smem_bias)
        cuda.syncthreads()

        for row in layout.rows(mean.size):
            first = uint32(row * columns)
            read_row(layout, values, x, first, columns)
            row_mean, var = centre(layout, values, columns)
            rstd = inverse_std(var, epsilon)
            if cuda.threadIdx.x == 0:
                store(mean, row, row_mean)
                store(var_or_rstd, row, rstd if keeps_rstd else var)
            write_normalised(layout, out, first, columns, values, rstd, scale, smem_scale, bias, smem_bias)

    return layer_norm


@device_function
def backward_sums(layout, x, out_grad, first, columns, mean, rstd, scale, smem_scale, held):
    """Read the row at `first`, and return mean(x_hat_grad) and mean(x_hat_grad * x_hat).

    `held` is four held rows. The first two receive x_hat and x_hat_grad, and the others sum the gradients of scale
    and bias.
    """
    x_hats, x_hat_grads, scale_sums, bias_sums = held
    grad_sum = dot = cast_like(mean, 0)
    for slot in layout.loop(layout.slots):
        column, index, is_inside = layout.locate(slot, columns)
        if is_inside:
            x_hat = (load_vector(x, first + column, layout.width) - mean) * rstd
            grad = load_vector(out_grad, first + column, layout.width)
            x_hat_grad = grad * parameter(layout, scale, smem_scale, column, 1)
            store(x_hats, index, x_hat)
            store(x_hat_grads, index, x_hat_grad)
            add_to(scale_sums, index, grad * x_hat)
            add_to(bias_sums, index, grad)
            grad_sum += vector_sum(x_hat_grad)
            dot += vector_sum(x_hat_grad * x_hat)
    inverse_columns = cast_like(mean, 1) / cast_like(mean, uint32(columns))
    return layout.sum(grad_sum) * inverse_columns, layout.sum(dot) * inverse_columns


@functools.cache
def _backward_kernel(layout: RowLayout) -> Any:
    HELD, STAGED, REDUCED = layout.held, cuda_rows.staged_length(layout), cuda_rows.reduce_length(layout)
    compute, finish_sums = layout.compute, cuda_rows.sums_finisher(layout)

    @cuda.jit(launch_bounds=layout.launch_bounds(96))
    def layer_norm_backward(
        x_grad, arrivals, scale_blocks, bias_blocks, x, scale, mean, var_or_rstd, out_grad, scratch, settings
    ):
        """Rows are shared out as in the forward kernel, and x and out_grad are read once.

        x_grad = (x_hat_grad - mean(x_hat_grad) - x_hat * mean(x_hat_grad * x_hat)) * rstd

        A thread meets the same columns in every row, so it also sums the parameter gradients for them.
        """
        columns, epsilon, keeps_rstd = settings
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_reduce = cuda.shared.array(REDUCED, compute, alignment=16)
        own = cuda.local.array((4, HELD), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        held = x_hats, x_hat_grads, scale_sums, bias_sums = own[0], own[1], own[2], own[3]
        clear(layout, scale_sums, columns)
        clear(layout, bias_sums, columns)
        stage(layout, scale, smem_scale)
        cuda.syncthreads()

        for row in layout.rows(mean.size):
            first = uint32(row * columns)
            rstd = load(var_or_rstd, row) if keeps_rstd else inverse_std(load(var_or_rstd, row), epsilon)
            grad_mean, dot_mean = backward_sums(
                layout, x, out_grad, first, columns, load(mean, row), rstd, scale, smem_scale, held
            )
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    x_hat = load_vector(x_hats, index, layout.width)
                    x_hat_grad = load_vector(x_hat_grads, index, layout.width)
                    store(x_grad, first + column, (x_hat_grad - grad_mean - x_hat * dot_mean) * rstd)

        write_sums(layout, scale_blocks, scale_sums, columns, smem_reduce)
        write_sums(layout, bias_blocks, bias_sums, columns, smem_reduce)
        finish_sums(arrivals, scale_blocks, bias_blocks, None)

    return layer_norm_backward


def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, begin_norm_axis: int = -1) -> None:
    columns = math.prod(arrays[0].shape[begin_norm_axis:])
    x, scale, bias, out, mean, var_or_rstd = flat(*arrays)
    layout = row_layout(columns, x.dtype)
    blocks = layout.blocks(mean.size, cuda_rows.FORWARD_ROWS)
    settings = (uint32(columns), layout.compute(epsilon), "invvar" in ctx.op.arguments)
    args = (out, mean, var_or_rstd, x, scale, bias, layout.scratch(ctx, blocks), settings)
    ctx.launch(_forward_kernel(layout), blocks, layout.block, *args)


def backward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, begin_norm_axis: int = -1) -> None:
    columns = math.prod(arrays[0].shape[begin_norm_axis:])
    x, scale, _, mean, var_or_rstd, out_grad, x_grad, *grads = flat(*arrays)
    layout = row_layout(columns, x.dtype)
    blocks = cuda_rows.backward_blocks(layout, mean.size)
    block_sums = cuda_rows.with_block_sums(ctx, layout, blocks, *grads)
    settings = (uint32(columns), layout.compute(epsilon), "invvar" in ctx.op.arguments)
    args = (x_grad, *block_sums, x, scale, mean, var_or_rstd, out_grad, layout.scratch(ctx, blocks, 4), settings)
    ctx.launch(_backward_kernel(layout), blocks, layout.block, *args)


def fast_backward(ctx: Context, x: Any, scale: Any, *others: Any, epsilon: float = 1e-5) -> None:
    backward(ctx, x, scale, None, *others, epsilon=epsilon)
