"""One block per row. With an odd vocabulary a row starts anywhere, so it is cut at the 128-bit boundaries of the whole
array: a *body* of aligned vectors, and at most a vector's worth of single elements at each *edge*.

Rows lie `stride` elements apart. What follows a row's `columns` is padding, whose gradient is zero.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numpy import int64, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    VECTOR_BYTES,
    WARP_SIZE,
    block_max,
    block_sum,
    device_function,
    load,
    load_vector,
    map_vector,
    maximum,
    report_error,
    splat,
    store,
    vector_max,
    vector_sum,
)
from toolkit.ops.loss.cross_entropy.op import BAD_LABEL, class_settings

NARROW_ROW = 2048  # up to here, one warp is enough for a row


@device_function
def _cut(first, columns, width):
    """For this thread: its first vector of the body, the body's end, and its element of an edge, if it has one."""
    end = uint32(first + columns)
    body = min(uint32(uint32(first + width - 1) & uint32(-width)), end)
    body_end = max(uint32(end & uint32(-width)), body)
    edge = uint32(first + cuda.threadIdx.x)
    if edge >= body:
        edge = uint32(edge + uint32(body_end - body))
    return uint32(body + cuda.threadIdx.x * width), body_end, edge, edge < end


@functools.cache
def _forward_kernel(width: int, compute: Any) -> Any:
    lowest = np.finfo(compute).min

    @cuda.jit(launch_bounds=(THREADS, 2))  # left to choose, the assembler spills float64 to fit more blocks
    def cross_entropy(
        logits,
        labels,
        shift,
        total,
        picked,
        counted,
        largest,
        errors,
        stride,
        columns,
        first_class,
        classes,
        ignore_index,
    ):
        """Each thread keeps a running maximum and a sum of exponentials below it, so the row is read once."""
        row = uint32(cuda.blockIdx.x)
        first, label = uint32(row * stride), int64(load(labels, row))
        is_counted = label != ignore_index and 0 <= label < classes
        top = lowest if shift is None else load(shift, row)
        # An ignored row's total is 1, all of it from the shard with class 0.
        row_total = compute(1) if first_class == 0 else compute(0)
        if is_counted:
            index, body_end, edge, has_edge = _cut(first, columns, width)
            own_total = compute(0)
            if has_edge:
                score = load(logits, edge)
                top = maximum(top, score)
                own_total = math.exp(score - top)
            while index < body_end:
                scores = load_vector(logits, index, width)
                new_top = maximum(top, vector_max(scores))
                own_total = own_total * math.exp(top - new_top) + vector_sum(map_vector(math.exp, scores - new_top))
                top, index = new_top, uint32(index + cuda.blockDim.x * width)
            own_top, top = top, block_max(top)
            row_total = block_sum(own_total * math.exp(own_top - top))

        if cuda.threadIdx.x == 0:
            if not is_counted and label != ignore_index:
                report_error(errors, BAD_LABEL, label, classes - 1, ignore_index)
            is_here = is_counted and first_class <= label < first_class + columns
            store(total, row, row_total)
            store(picked, row, load(logits, first + label - first_class) - top if is_here else compute(0))
            store(counted, row, compute(1) if is_here else compute(0))
            if largest is not None:
                store(largest, row, top)

    return cross_entropy


@functools.cache
def _backward_kernel(width: int, compute: Any) -> Any:
    @cuda.jit(launch_bounds=(THREADS, 2))
    def cross_entropy_backward(
        logits,
        labels,
        largest,
        total_grad,
        picked_grad,
        logits_grad,
        stride,
        columns,
        first_class,
        classes,
        ignore_index,
    ):
        """logits_grad = exp(logits - largest) * total_grad, plus picked_grad at the label."""
        row = uint32(cuda.blockIdx.x)
        first, label = uint32(row * stride), int64(load(labels, row))
        is_counted = label != ignore_index and 0 <= label < classes
        top, factor = load(largest, row), load(total_grad, row)
        index, body_end, edge, has_edge = _cut(first, columns, width)
        if has_edge:
            store(logits_grad, edge, math.exp(load(logits, edge) - top) * factor if is_counted else compute(0))
        while index < body_end:
            grads = splat(compute(0), width)
            if is_counted:
                grads = map_vector(math.exp, load_vector(logits, index, width) - top) * factor
            store(logits_grad, index, grads)
            index = uint32(index + cuda.blockDim.x * width)

        if columns + cuda.threadIdx.x < stride:
            store(logits_grad, first + columns + cuda.threadIdx.x, compute(0))

        # The label's element is written again, which keeps a test for it out of the loop.
        cuda.syncthreads()
        if cuda.threadIdx.x == 0 and is_counted and first_class <= label < first_class + columns:
            chosen = first + label - first_class
            store(logits_grad, chosen, math.exp(load(logits, chosen) - top) * factor + load(picked_grad, row))

    return cross_entropy_backward


def _launch(ctx: Context, kernel_for: Any, settings: tuple[int, ...], logits: Any, labels: Any, *others: Any) -> None:
    kernel = kernel_for(VECTOR_BYTES // logits.dtype.itemsize, compute_dtype(logits.dtype).type)
    threads = WARP_SIZE if settings[0] <= NARROW_ROW else THREADS
    ctx.launch(kernel, labels.size, threads, *flat(logits, labels, *others), logits.shape[-1], *settings)


def find_terms(ctx: Context, settings: tuple[int, ...], *arrays: Any) -> None:
    _launch(ctx, _forward_kernel, settings, *arrays, ctx.errors)


def find_gradient(ctx: Context, settings: tuple[int, ...], *arrays: Any) -> None:
    _launch(ctx, _backward_kernel, settings, *arrays)


def forward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    find_terms(ctx, class_settings(ctx, arrays[0], **attrs), *arrays)


def backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    find_gradient(ctx, class_settings(ctx, arrays[0], **attrs), *arrays)
