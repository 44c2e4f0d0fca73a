"""Sums and maxima over threads. Each is a fixed tree, so it repeats bit for bit, and every thread gets the result."""

from __future__ import annotations

from typing import Any

from numba import cuda
from numba.cuda import types

from toolkit.kernel.extending import Definition, builtin, known, resolve
from toolkit.kernel.indices import FULL_MASK, WARP_SIZE, device_function, lane_index, warp_index
from toolkit.kernel.vectors import cast_like, maximum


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
def quad_sum(value):
    """The sum over the four lanes that share a row of a fragment."""
    value += cuda.shfl_xor_sync(FULL_MASK, value, 1)
    return value + cuda.shfl_xor_sync(FULL_MASK, value, 2)


@device_function
def quad_max(value):
    """The largest value in those four lanes. As in CUDA's `fmax`, a NaN loses."""
    value = max(value, cuda.shfl_xor_sync(FULL_MASK, value, 1))
    return max(value, cuda.shfl_xor_sync(FULL_MASK, value, 2))


@builtin
def _type_of(value):
    return known(types.NumberClass(value))


@device_function
def _share_between_warps(value, scratch, neutral):
    """Lane i gets warp i's value. Every thread of the block must call it."""
    smem = cuda.shared.array(WARP_SIZE, _type_of(value)) if scratch is None else scratch
    if lane_index() == 0:
        smem[warp_index()] = value
    cuda.syncthreads()
    gathered = cast_like(value, smem[lane_index()]) if lane_index() * WARP_SIZE < cuda.blockDim.x else neutral
    cuda.syncthreads()
    return gathered


def reduction(over_warp: Any, value: Any, scratch: Any, is_block: bool) -> Definition:
    """`warp_sum` or `warp_max`; for a block, once more over the warps' results."""
    if not isinstance(value, types.Float | types.Integer):
        raise TypeError(f"value: got {value}, wanted a scalar; a Vector has vector_sum, and a row has .sum()")
    dtype = resolve(over_warp, types.unliteral(value))[1].return_type

    def emit(code, own, smem):
        partial = code.call(over_warp, [own], [types.unliteral(value)])
        if not is_block:
            return partial
        neutral = partial.type(0) if over_warp is warp_sum else partial
        gathered = code.call(_share_between_warps, [partial, smem, neutral], [dtype, scratch, dtype])
        return code.call(over_warp, [gathered], [dtype])

    return dtype, emit


@builtin
def block_sum(value, scratch=None):
    """The sum over a one-dimensional block of whole warps. Every thread must call it.

    It has shared memory of its own, unless given `scratch`: a shared array with an element for each warp.
    """
    return reduction(warp_sum, value, scratch, is_block=True)


@builtin
def block_max(value, scratch=None):
    """The largest value in a block, as for `block_sum`. A NaN wins."""
    return reduction(warp_max, value, scratch, is_block=True)
