"""Plain loops over contiguous runs, which LLVM turns into vector instructions."""

from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import convert, in_float32
from toolkit.ops.arithmetic.operations import ADD, CODES, DIVIDE, MULTIPLY, SUBTRACT, holds, operand_strides
from toolkit.simd.jit import inline, kernel

# A repeated operand is written out to a buffer of this many elements, which stays in the nearest cache.
RUN = 1024
_holds = inline(holds)


@inline
def combine(operation, out, left, right):
    if operation == ADD:
        for index in range(out.size):
            out[index] = left[index] + right[index]
    elif operation == SUBTRACT:
        for index in range(out.size):
            out[index] = left[index] - right[index]
    elif operation == MULTIPLY:
        for index in range(out.size):
            out[index] = left[index] * right[index]
    elif operation == DIVIDE:
        for index in range(out.size):
            out[index] = left[index] / right[index]
    else:
        for index in range(out.size):
            out[index] = _holds(operation, left[index], right[index])


@inline
def _run_of(operand, first, length, sizes, strides, buffer):
    offset, rest = 0, first
    for axis in range(sizes.size - 1, -1, -1):
        offset += rest % sizes[axis] * strides[axis]
        rest //= sizes[axis]
    if strides[-1]:
        return operand[offset : offset + length]
    buffer[:length] = operand[offset]
    return buffer[:length]


@kernel
def binary_runs(start, stop, out, operation, left, right, layout):
    """The rows of `layout` are the output's sizes and the strides of each operand."""
    sizes, buffers = layout[0], np.empty((2, RUN), out.dtype)
    first = start
    while first < stop:
        length = min(RUN, stop - first, sizes[-1] - first % sizes[-1])
        left_run = _run_of(left, first, length, sizes, layout[1], buffers[0])
        right_run = _run_of(right, first, length, sizes, layout[2], buffers[1])
        combine(operation, out[first : first + length], left_run, right_run)
        first += length


@in_float32
def binary(ctx: Context, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    layout = np.array(operand_strides(left, right, out), np.int64)
    args = (out.reshape(-1), CODES[ctx.op.name], left.reshape(-1), right.reshape(-1), layout)
    ctx.parallel(binary_runs, out.size, *args, cost=2 * out.size)


@in_float32
def with_scalar(
    ctx: Context, x: np.ndarray, out: np.ndarray, *, operation: str, scalar: float, scalar_first: bool = False
) -> None:
    operands = [(x.reshape(-1), [1]), (np.array([scalar], x.dtype), [0])]
    (left, left_step), (right, right_step) = operands[::-1] if scalar_first else operands
    layout = np.array([[out.size], left_step, right_step], np.int64)
    ctx.parallel(binary_runs, out.size, out.reshape(-1), CODES[operation], left, right, layout, cost=2 * out.size)


def cast(ctx: Context, x: np.ndarray, out: np.ndarray, *, dtype: np.dtype) -> None:
    convert(ctx, out, x)
