"""The kernel that adds the ranks' terms of a 16-bit sum."""

from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.devices.arrays import DeviceArray
from toolkit.devices.cuda_copy import Launch
from toolkit.kernel import THREADS, blocks_for, load_vector, store, thread_index, vector_width


@functools.cache
def _sum_kernel(width: int) -> Any:
    @cuda.jit
    def sum_terms(total, terms, count):
        """One thread per vector, which it adds in float32 and rounds once. terms: [count, total.size], flat"""
        first = thread_index() * width
        if first < total.size:
            acc = load_vector(terms, first, width)
            for term in range(1, count):
                acc = acc + load_vector(terms, uint32(term * total.size + first), width)
            store(total, first, acc)

    return sum_terms


def sum_terms(launch: Launch, total: DeviceArray, terms: DeviceArray, count: int) -> None:
    width = min(vector_width(total.size, each.dtype) for each in (total, terms))
    launch(_sum_kernel(width), blocks_for(total.size // width), THREADS, total, terms, uint32(count))
