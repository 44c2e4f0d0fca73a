"""The rows are shared among threads as in layer norm, but no kernel holds one: its sums come from the other shards."""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import (
    THREADS,
    RowLayout,
    cast_like,
    device_function,
    load,
    load_vector,
    maximum,
    row_layout,
    store,
    vector_sum,
)
from toolkit.ops.norm import cuda_rows
from toolkit.ops.norm.cuda_rows import add_to, clear, parameter, stage, write_sums
from toolkit.ops.norm.layer_norm.cuda import inverse_std


@device_function
def moments_of(moments, origin, row):
    """The first and the second. With no origin, rows are not centred, and the first counts as 0."""
    if origin is None:
        return cast_like(moments, 0), load(moments, row)
    return load(moments, 2 * row), load(moments, 2 * row + 1)


@device_function
def origin_of(origin, row, like):
    if origin is None:
        return cast_like(like, 0)
    return load(origin, row)


@functools.cache
def _moments_kernel(layout: RowLayout) -> Any:
    STAGED, compute = cuda_rows.staged_length(layout), layout.compute

    @cuda.jit(launch_bounds=(THREADS, 2))
    def row_moments(moments, x, origin, out_grad, scale, rows, columns, all_columns, order):
        """This shard's part of mean(g) and mean(g * d), where g is out_grad * scale, or else d."""
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        stage(layout, scale, smem_scale)
        cuda.syncthreads()
        for row in layout.rows(rows):
            first, shift, acc, dot = uint32(row * columns), origin_of(origin, row, x), compute(0), compute(0)
            for slot in layout.loop(layout.slots):
                column, _, is_inside = layout.locate(slot, columns)
                if is_inside:
                    d = g = load_vector(x, first + column, layout.width) - shift
                    if out_grad is not None:
                        grad = load_vector(out_grad, first + column, layout.width)
                        g = grad * parameter(layout, scale, smem_scale, column, 1)
                    acc += vector_sum(g)
                    dot += vector_sum(g * d)
            acc, dot = layout.sum(acc) / all_columns, layout.sum(dot) / all_columns
            if cuda.threadIdx.x == 0:
                if origin is None:
                    store(moments, row, acc if order == 1 else dot)
                else:
                    store(moments, 2 * row, acc)
                    store(moments, 2 * row + 1, dot)

    return row_moments


@functools.cache
def _forward_kernel(layout: RowLayout) -> Any:
    STAGED, compute = cuda_rows.staged_length(layout), layout.compute

    @cuda.jit(launch_bounds=(THREADS, 2))
    def split_norm(out, x, scale, bias, origin, moments, rows, columns, epsilon):
        """out = (d - mean(d)) * rstd * scale + bias"""
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_bias = cuda.shared.array(STAGED, compute, alignment=16)
        stage(layout, scale, smem_scale)
        stage(layout, bias, smem_bias)
        cuda.syncthreads()
        for row in layout.rows(rows):
            first, shift = uint32(row * columns), origin_of(origin, row, x)
            mean, square = moments_of(moments, origin, row)
            rstd = inverse_std(maximum(square - mean * mean, 0), epsilon)
            for slot in layout.loop(layout.slots):
                column, _, is_inside = layout.locate(slot, columns)
                if is_inside:
                    x_hat = (load_vector(x, first + column, layout.width) - shift - mean) * rstd
                    scaled = x_hat * parameter(layout, scale, smem_scale, column, 1)
                    store(out, first + column, scaled + parameter(layout, bias, smem_bias, column, 0))

    return split_norm


@functools.cache
def _backward_kernel(layout: RowLayout) -> Any:
    HELD, STAGED, REDUCED = layout.held, cuda_rows.staged_length(layout), cuda_rows.reduce_length(layout)
    compute, finish_sums = layout.compute, cuda_rows.sums_finisher(layout)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def split_norm_backward(
        x_grad,
        arrivals,
        scale_blocks,
        bias_blocks,
        x,
        scale,
        origin,
        moments,
        out_grad,
        grad_moments,
        scratch,
        settings,
    ):
        """x_grad = (g - mean(g) - x_hat * mean(g * x_hat)) * rstd. A thread also sums for its own columns."""
        rows, columns, epsilon = settings
        smem_scale = cuda.shared.array(STAGED, compute, alignment=16)
        smem_reduce = cuda.shared.array(REDUCED, compute, alignment=16)
        sums = cuda.local.array((2, HELD), compute, alignment=16) if scratch is None else scratch[cuda.blockIdx.x]
        clear(layout, sums[0], columns)
        clear(layout, sums[1], columns)
        stage(layout, scale, smem_scale)
        cuda.syncthreads()
        for row in layout.rows(rows):
            first, shift = uint32(row * columns), origin_of(origin, row, x)
            (mean, square), (grad_mean, dot) = moments_of(moments, origin, row), moments_of(grad_moments, origin, row)
            rstd = inverse_std(maximum(square - mean * mean, 0), epsilon)
            along_x_hat = (dot - mean * grad_mean) * rstd
            for slot in layout.loop(layout.slots):
                column, index, is_inside = layout.locate(slot, columns)
                if is_inside:
                    x_hat = (load_vector(x, first + column, layout.width) - shift - mean) * rstd
                    grad = load_vector(out_grad, first + column, layout.width)
                    add_to(sums[0], index, grad * x_hat)
                    add_to(sums[1], index, grad)
                    g = grad * parameter(layout, scale, smem_scale, column, 1)
                    store(x_grad, first + column, (g - grad_mean - x_hat * along_x_hat) * rstd)
        write_sums(layout, scale_blocks, sums[0], columns, smem_reduce)
        write_sums(layout, bias_blocks, sums[1], columns, smem_reduce)
        finish_sums(arrivals, scale_blocks, bias_blocks, None)

    return split_norm_backward


def _shape(x: Any) -> tuple[RowLayout, int, uint32]:
    return row_layout(x.shape[-1], x.dtype), math.prod(x.shape[:-1]), uint32(x.shape[-1])


def moments(ctx: Context, *arrays: Any, order: int) -> None:
    layout, rows, columns = _shape(arrays[0])
    x, origin, out_grad, scale, out = flat(*arrays)
    settings = rows, columns, layout.compute(ctx.global_shape("x")[-1]), int(order)
    args = (out, x, origin, out_grad, None if out_grad is None else scale, *settings)
    ctx.launch(_moments_kernel(layout), layout.blocks(rows, cuda_rows.BACKWARD_ROWS), layout.block, *args)


def forward(ctx: Context, *arrays: Any, epsilon: float) -> None:
    layout, rows, columns = _shape(arrays[0])
    *inputs, out = flat(*arrays)
    blocks = layout.blocks(rows, cuda_rows.FORWARD_ROWS)
    ctx.launch(_forward_kernel(layout), blocks, layout.block, out, *inputs, rows, columns, layout.compute(epsilon))


def backward(ctx: Context, *arrays: Any, epsilon: float) -> None:
    layout, rows, columns = _shape(arrays[0])
    x, scale, _, *others, x_grad, scale_grad, bias_grad = flat(*arrays)
    blocks = cuda_rows.backward_blocks(layout, rows)
    block_sums = cuda_rows.with_block_sums(ctx, layout, blocks, scale_grad, bias_grad)
    settings = rows, columns, layout.compute(epsilon)
    args = (x_grad, *block_sums, x, scale, *others, layout.scratch(ctx, blocks, 2), settings)
    ctx.launch(_backward_kernel(layout), blocks, layout.block, *args)
