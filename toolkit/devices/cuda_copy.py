"""The fill, strided-copy and accumulate kernels behind views and collectives, with their launchers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.devices.arrays import DeviceArray, Window, merge_axes
from toolkit.kernel import (
    THREADS,
    blocks_for,
    copy_vector,
    load_vector,
    maximum,
    splat,
    store,
    strided_layout,
    strided_offset,
    thread_index,
    vector_width,
)

Launch = Callable[..., None]
_BITS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}


@functools.cache
def _fill_kernel(width: int) -> Any:
    @cuda.jit
    def fill_packs(array, bits):
        """One thread per vector."""
        first = thread_index() * width
        if first < array.size:
            store(array, first, splat(bits, width))

    return fill_packs


def fill(launch: Launch, array: DeviceArray, value: float) -> None:
    pattern = np.full(8 // array.dtype.itemsize, value, array.dtype)
    # Any element repeats evenly in 8 bytes, so all dtypes share the kernel that stores two such words.
    word = 8 if array.nbytes % 16 == 0 else array.dtype.itemsize
    words = array.reshape(-1).view(_BITS[word])
    width = vector_width(words.size, words.dtype)
    launch(_fill_kernel(width), blocks_for(words.size // width), THREADS, words, pattern.view(_BITS[word])[0])


@functools.cache
def _copy_kernel(width: int) -> Any:
    @cuda.jit
    def copy_strided(target, source, count, target_start, target_walk, source_start, source_walk):
        """One thread per vector. Its index is taken apart into a position on each axis, on both sides."""
        index = thread_index()
        if index < count:
            target_offset = uint32(target_start + strided_offset(index, target_walk))
            source_offset = uint32(source_start + strided_offset(index, source_walk))
            copy_vector(target, target_offset, source, source_offset, width)

    return copy_strided


def copy(launch: Launch, target: Window, source: Window) -> None:
    shape, *strides = merge_axes(target.shape, target.strides, source.strides)
    dtype = target.array.dtype
    width = 1
    if all(steps[-1] == 1 for steps in strides):
        aligned = math.gcd(shape[-1], target.offset, source.offset, *strides[0][:-1], *strides[1][:-1])
        width = vector_width(aligned, dtype)
    shape = (*shape[:-1], shape[-1] // width)
    target_walk, source_walk = (strided_layout(shape, (*steps[:-1], steps[-1] * width)) for steps in strides)
    count = math.prod(shape)
    arrays = [part.array.reshape(-1).view(_BITS[dtype.itemsize]) for part in (target, source)]
    places = (uint32(target.offset), target_walk, uint32(source.offset), source_walk)
    launch(_copy_kernel(width), blocks_for(count), THREADS, *arrays, uint32(count), *places)


@functools.cache
def _accumulate_kernel(width: int) -> Any:
    @cuda.jit
    def accumulate_vectors(target, source, adds):
        """One thread per vector."""
        first = thread_index() * width
        if first < target.size:
            old, new = load_vector(target, first, width), load_vector(source, first, width)
            if adds:
                store(target, first, old + new)
            else:
                store(target, first, maximum(old, new))

    return accumulate_vectors


def accumulate(launch: Launch, target: DeviceArray, source: DeviceArray, reduce: str) -> None:
    width = min(vector_width(target.size, each.dtype) for each in (target, source))
    arrays = (target.reshape(-1), source.reshape(-1))
    launch(_accumulate_kernel(width), blocks_for(target.size // width), THREADS, *arrays, reduce == "sum")
