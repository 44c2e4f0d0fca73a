"""Lays blocks of arrays end to end in one buffer, and takes them out again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from toolkit.devices.arrays import Array, Window, contiguous_strides, merge_axes
from toolkit.devices.base import Device

Parts = Sequence[Sequence[Window]]
"""For each member of a group, the blocks that go to it or come from it."""


def counts_of(parts: Parts) -> list[int]:
    return [sum(math.prod(block.shape) for block in blocks) for blocks in parts]


def starts_of(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)][:-1]


def _placed(parts: Parts) -> Iterator[tuple[int, Window]]:
    start = 0
    for block in itertools.chain(*parts):
        if size := math.prod(block.shape):
            yield start, block
            start += size


def _as_they_lie(parts: Parts) -> Array | None:
    """The array that these blocks fill in order, if there is one. It then needs no packing."""
    placed = list(_placed(parts))
    if not placed or (array := placed[0][1].array).size != sum(counts_of(parts)):
        return None
    for start, block in placed:
        if block.array is not array or block.offset != start or merge_axes(block.shape, block.strides)[1] != (1,):
            return None
    return array.reshape(-1)


def buffer_for(device: Device, parts: Parts, dtype: np.dtype) -> Array:
    """Where these blocks can arrive, to be `unpack`ed."""
    whole = _as_they_lie(parts)
    return device.empty((sum(counts_of(parts)),), dtype) if whole is None else whole


def pack(device: Device, parts: Parts, dtype: np.dtype, may_alias: bool) -> Array:
    if may_alias and (whole := _as_they_lie(parts)) is not None:
        return whole
    buffer = device.empty((sum(counts_of(parts)),), dtype)
    for start, block in _placed(parts):
        device.copy(Window(buffer, start, block.shape, contiguous_strides(block.shape)), block)
    return buffer


def unpack(device: Device, buffer: Array, parts: Parts) -> None:
    if _as_they_lie(parts) is None:
        for start, block in _placed(parts):
            device.copy(block, Window(buffer, start, block.shape, contiguous_strides(block.shape)))
