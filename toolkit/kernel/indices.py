"""Where a thread is, and index arithmetic in 32 bits. Numba would widen to 64, and test for signs and zero."""

from __future__ import annotations

from collections.abc import Sequence

from numba import cuda
from numba.cuda import types
from numpy import int32, uint32

from toolkit.jit.numba_compat import drop_variable_records
from toolkit.kernel.extending import I32, builtin, check_integers

WARP_SIZE = 32
FULL_MASK = 0xFFFFFFFF
THREADS = 256
"""The block size of kernels that have no reason to choose another."""
MAX_DIMS = 8

drop_variable_records()
device_function = cuda.jit(device=True, forceinline=True, lineinfo=True)
device_function.__doc__ = "A decorator: `cuda.jit(device=True)`, always inlined, with line numbers."


def blocks_for(count: int, per_block: int = THREADS) -> int:
    """`count / per_block`, rounded up."""
    return -(-count // per_block)


@builtin
def thread_index():
    """This thread's position in a one-dimensional grid."""

    def emit(code):
        return (code.special("ctaid.x") * code.special("ntid.x") + code.special("tid.x")).i32

    return types.uint32, emit


@builtin
def lane_index():
    """This thread's position in its warp. Like `warp_index`, it goes by threadIdx.x alone."""
    return types.uint32, lambda code: code.special("tid.x").i32 % WARP_SIZE


@builtin
def warp_index():
    """This warp's position in its block."""
    return types.uint32, lambda code: code.special("tid.x").i32 // WARP_SIZE


@builtin
def divmod32(index, size):
    """Quotient and remainder, as uint32. A size of 0 counts as 1."""
    check_integers(index=index, size=size)
    result = types.UniTuple(types.uint32, 2)

    def emit(code, dividend, divisor):
        builder = code.builder
        dividend, divisor = code.cast(dividend, index, types.uint32), code.cast(divisor, size, types.uint32)
        divisor = builder.select(builder.icmp_unsigned(">", divisor, I32(1)), divisor, I32(1))
        quotient = builder.udiv(dividend, divisor)
        return code.context.make_tuple(
            builder, result, [quotient, builder.sub(dividend, builder.mul(quotient, divisor))]
        )

    return result, emit


def strided_layout(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[uint32, ...], tuple[int32, ...]]:
    """Sizes and strides for `strided_offset`: innermost first, and padded so that one kernel serves any rank."""
    if len(shape) > MAX_DIMS:
        raise ValueError(f"shape: got {tuple(shape)}, wanted at most {MAX_DIMS} axes that cannot be merged")
    padding = MAX_DIMS - len(shape)
    return tuple(map(uint32, [*shape[::-1], *[1] * padding])), tuple(map(int32, [*strides[::-1], *[0] * padding]))


@device_function
def _step(index, offset, size, stride):
    if size == 1:
        return index, offset
    rest, position = divmod32(index, size)
    return rest, int32(offset + position * stride)


@device_function
def strided_offset(index, axes):
    """Where the element with a flat `index` lies, given the `strided_layout` of its axes."""
    sizes, strides = axes
    # Written out because a loop would index the tuples at run time, which puts them in local memory.
    rest, offset = _step(uint32(index), int32(0), sizes[0], strides[0])
    rest, offset = _step(rest, offset, sizes[1], strides[1])
    rest, offset = _step(rest, offset, sizes[2], strides[2])
    if rest != 0:
        rest, offset = _step(rest, offset, sizes[3], strides[3])
        rest, offset = _step(rest, offset, sizes[4], strides[4])
        rest, offset = _step(rest, offset, sizes[5], strides[5])
        rest, offset = _step(rest, offset, sizes[6], strides[6])
        offset = int32(offset + rest * strides[7])
    return offset
