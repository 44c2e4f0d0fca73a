"""Device functions that many CUDA kernels share: indices, reductions, random bits and error reports."""

from __future__ import annotations

from collections.abc import Sequence

from numba import cuda
from numpy import int32, int64, uint32

from toolkit import philox
from toolkit.jit.numba_compat import drop_variable_records
from toolkit.kernel.vectors import cast_like, maximum

WARP_SIZE = 32
FULL_MASK = 0xFFFFFFFF
THREADS = 256
"""The block size of kernels that have no reason to choose another."""
MAX_DIMS = 8

drop_variable_records()
device_function = cuda.jit(device=True, forceinline=True, lineinfo=True)
philox_block = device_function(philox.philox)


def blocks_for(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


@device_function
def thread_index():
    """This thread's position in a one-dimensional grid."""
    return uint32(uint32(cuda.blockIdx.x) * uint32(cuda.blockDim.x) + uint32(cuda.threadIdx.x))


@device_function
def lane_index():
    return uint32(uint32(cuda.threadIdx.x) % uint32(WARP_SIZE))


@device_function
def warp_index():
    """This warp's position in its block."""
    return uint32(uint32(cuda.threadIdx.x) // uint32(WARP_SIZE))


@device_function
def divmod32(index, size):
    """Quotient and remainder in 32 bits. Numba would widen to 64 and test for signs and zero."""
    divisor = max(uint32(size), uint32(1))
    quotient = uint32(uint32(index) // divisor)
    return quotient, uint32(uint32(index) - uint32(quotient * divisor))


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


@device_function
def warp_sum(value):
    """The sum over a full warp, in every lane."""
    for level in range(5):
        value += cuda.shfl_xor_sync(FULL_MASK, value, 16 >> level)
    return value


@device_function
def warp_max(value):
    """The largest value in a full warp, in every lane. A NaN wins."""
    for level in range(5):
        value = maximum(value, cuda.shfl_xor_sync(FULL_MASK, value, 16 >> level))
    return value


@device_function
def _share_between_warps(value, scratch, neutral):
    """Lane i gets warp i's value. Every thread of the block must call it."""
    if lane_index() == 0:
        scratch[warp_index()] = value
    cuda.syncthreads()
    value = scratch[lane_index()] if lane_index() * WARP_SIZE < cuda.blockDim.x else neutral
    cuda.syncthreads()
    return value


@device_function
def block_sum(value, scratch):
    """The sum over a block of whole warps, in every thread. `scratch` is shared memory with a slot for each warp."""
    return warp_sum(_share_between_warps(warp_sum(value), scratch, cast_like(value, 0)))


@device_function
def block_max(value, scratch):
    """The largest value in a block of whole warps, in every thread."""
    value = warp_max(value)
    return warp_max(_share_between_warps(value, scratch, value))


@device_function
def _kept_pair(word, threshold):
    return uint32(uint32(uint32(word & 0xFFFF) >= threshold) | uint32(uint32(word >> 16) >= threshold) << 1)


@device_function
def dropout_mask(key, row, column, threshold):
    """Bit i says whether dropout keeps global `column` + i of a global `row`, up to the next multiple of 8."""
    block, skipped = divmod32(column, philox.DRAWS_A_BLOCK)
    word0, word1, word2, word3 = philox_block(key[0], key[1], row, block)
    limit = uint32(threshold)
    low = _kept_pair(word0, limit) | _kept_pair(word1, limit) << 2
    return uint32(uint32(low | _kept_pair(word2, limit) << 4 | _kept_pair(word3, limit) << 6) >> skipped)


@device_function
def report_error(errors, code, first, second, third):
    """Set the error record, unless another thread has."""
    if cuda.atomic.cas(errors, 0, int64(0), int64(code)) == 0:
        errors[1], errors[2], errors[3] = first, second, third
