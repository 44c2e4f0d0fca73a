from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import flat
from toolkit.kernel import THREADS, blocks_for, copy_vector, device_function, thread_index, vector_width


@functools.cache
def _copier(width: int) -> Any:
    @device_function
    def copy_third(arrays, packs):
        if arrays is None:
            return
        whole, parts = arrays
        part, first = parts[uint32(cuda.blockIdx.y)], uint32(thread_index() * width)
        if first < part.size and packs:
            copy_vector(whole, cuda.blockIdx.y * part.size + first, part, first, width)
        elif first < part.size:
            copy_vector(part, first, whole, cuda.blockIdx.y * part.size + first, width)

    return copy_third


@functools.cache
def _kernel(width: int) -> Any:
    copy_weight, copy_bias = _copier(width), _copier(1)

    @cuda.jit
    def pack_qkv(weights, biases, packs):
        """The grid's y axis picks q, k or v. A thread copies a vector of its weight and an element of its bias."""
        copy_weight(weights, packs)
        copy_bias(biases, packs)

    return pack_qkv


def _launch(ctx: Context, wholes: Sequence[Any], parts: Sequence[Any], packs: bool) -> None:
    weight, bias = parts[0], parts[3]
    width = 1 if weight is None else vector_width(weight.size, weight.dtype)
    threads = max(0 if weight is None else weight.size // width, 0 if bias is None else bias.size)
    pairs = (whole and (whole, tuple(flat(*parts[3 * at : 3 * at + 3]))) for at, whole in enumerate(flat(*wholes)))
    ctx.launch(_kernel(width), (blocks_for(threads), 3), THREADS, *pairs, packs)


def pack(ctx: Context, *arrays: Any) -> None:
    _launch(ctx, arrays[6:], arrays[:6], True)


def unpack(ctx: Context, *arrays: Any) -> None:
    _launch(ctx, arrays[:2], arrays[2:], False)
