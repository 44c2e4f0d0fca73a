"""One thread a pack of the output, in every kernel here."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import int32, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    cast_like,
    device_function,
    load,
    load_vector,
    map_vector,
    splat,
    store,
    strided_layout,
    strided_offset,
    thread_index,
    vector_width,
)
from toolkit.ops.arithmetic.operations import ADD, CODES, DIVIDE, MULTIPLY, SUBTRACT, holds, operand_strides

_holds = device_function(holds)


@device_function
def _compare(relation, left, right):
    return cast_like(left, _holds(relation, left, right))


@device_function
def combine(operation, left, right, relation):
    """`relation` is `operation` as a pack."""
    if operation == ADD:
        return left + right
    if operation == SUBTRACT:
        return left - right
    if operation == MULTIPLY:
        return left * right
    if operation == DIVIDE:
        return left / right
    return map_vector(_compare, relation, left, right)


@functools.cache
def _binary_kernel(width: int) -> Any:
    @device_function
    def read(operand, index, axes, repeats):
        offset = strided_offset(index, axes)
        return splat(load(operand, offset), width) if repeats else load_vector(operand, offset, width)

    @cuda.jit
    def binary(out, operation, left, left_axes, left_repeats, right, right_axes, right_repeats):
        """An operand that is broadcast has stride 0 on those axes, and `repeats` if the last axis is one."""
        index = thread_index()
        if index * width < out.size:
            operands = read(left, index, left_axes, left_repeats), read(right, index, right_axes, right_repeats)
            store(out, index * width, combine(operation, *operands, splat(operation, width)))

    return binary


def binary(ctx: Context, left: DeviceArray, right: DeviceArray, out: DeviceArray) -> None:
    shape, *strides = operand_strides(left, right, out)
    width = vector_width(shape[-1], out.dtype)
    packs = (*shape[:-1], shape[-1] // width)
    operands: list[Any] = []
    for operand, steps in zip((left, right), strides, strict=True):
        operands += [operand.reshape(-1), strided_layout(packs, (*steps[:-1], steps[-1] * width)), steps[-1] == 0]
    operation = int32(CODES[ctx.op.name])
    ctx.launch(_binary_kernel(width), blocks_for(out.size // width), THREADS, out.reshape(-1), operation, *operands)


@functools.cache
def _scalar_kernel(width: int) -> Any:
    @cuda.jit
    def with_scalar(out, x, operation, scalar, scalar_first):
        first = uint32(thread_index() * width)
        if first < out.size:
            left, right = load_vector(x, first, width), splat(scalar, width)
            if scalar_first:
                left, right = right, left
            store(out, first, combine(operation, left, right, splat(operation, width)))

    return with_scalar


def with_scalar(
    ctx: Context, x: DeviceArray, out: DeviceArray, *, operation: str, scalar: float, scalar_first: bool = False
) -> None:
    width = vector_width(x.size, x.dtype)
    args = (out.reshape(-1), x.reshape(-1), int32(CODES[operation]), compute_dtype(x.dtype).type(scalar), scalar_first)
    ctx.launch(_scalar_kernel(width), blocks_for(x.size // width), THREADS, *args)


@functools.cache
def _cast_kernel(width: int) -> Any:
    @cuda.jit
    def cast(out, x):
        first = uint32(thread_index() * width)
        if first < out.size:
            store(out, first, load_vector(x, first, width))

    return cast


def cast(ctx: Context, x: DeviceArray, out: DeviceArray, *, dtype: np.dtype) -> None:
    width = vector_width(x.size, max(x.dtype, out.dtype, key=lambda each: each.itemsize))
    ctx.launch(_cast_kernel(width), blocks_for(x.size // width), THREADS, out.reshape(-1), x.reshape(-1))
