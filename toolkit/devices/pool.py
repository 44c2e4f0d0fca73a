"""Reuses freed buffers. Fresh memory costs page faults on a CPU and a synchronising allocation on a GPU."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

ALIGNMENT = 256
_IDLE_BYTES_ALWAYS_KEPT = 256 << 20


@functools.lru_cache(maxsize=4096)
def _size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar requests share blocks."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step), 1) * step


def as_block(memory: Any) -> Any:
    """Host bytes in an object that NumPy cannot see through, so that views of an array on it keep that array alive."""
    return (ctypes.c_char * memory.nbytes).from_buffer(memory)


class Pool:
    """Lends blocks from `allocate`. A block comes back when the object that `wrap` made of it is collected."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._loans: dict[int, tuple[weakref.ref, Any, int, Callable[[Any], Any]]] = {}
        self.bytes_in_use = 0
        self.peak_bytes = 0

    def lend(self, nbytes: int, wrap: Callable[[Any], Any]) -> Any:
        """Return ``wrap(block)`` for a block of at least `nbytes`."""
        size = _size_class(nbytes)
        # No lock: each list and dict operation is atomic, and a callback may run in the middle of this method.
        try:
            block = self._idle[size].pop()
        except IndexError:
            block = self._fresh_block(size)
        borrower = wrap(block)
        reference = weakref.ref(borrower, self._take_back)
        self._loans[id(reference)] = (reference, block, size, wrap)
        self.bytes_in_use += size
        if self.bytes_in_use > self.peak_bytes:
            self.peak_bytes = self.bytes_in_use
        return borrower

    def twin(self, borrower: Any) -> Any:
        """An object like `borrower`, on the same block, whose life does not prolong the loan; a stranger as it is."""
        for reference in weakref.getweakrefs(borrower):
            if id(reference) in self._loans:
                _, block, _, wrap = self._loans[id(reference)]
                return wrap(block)
        return borrower

    def _take_back(self, reference: weakref.ref) -> None:
        _, block, size, _ = self._loans.pop(id(reference))
        self.bytes_in_use -= size
        self._idle[size].append(block)

    def _fresh_block(self, size: int) -> Any:
        idle_bytes = sum(size * len(blocks) for size, blocks in list(self._idle.items()))
        if idle_bytes > max(_IDLE_BYTES_ALWAYS_KEPT, self.peak_bytes):
            self._idle.clear()
        try:
            return self._allocate(size)
        except MemoryError:
            self._idle.clear()
            return self._allocate(size)
