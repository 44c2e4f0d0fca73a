"""`TensorMap`: the kernel argument that tells Hopper's tensor memory accelerator (TMA) how an array is laid out."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
MAX_RANK = 5
MAX_BOX = 256
SWIZZLES = (0, 32, 64, 128)
UNIT = 16
"""Bytes. The start, the strides and a box's rows are multiples of it."""


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class TensorMap:
    """A view of a C-contiguous array, and the *box* of it that one TMA instruction copies.

    Axes are in NumPy's order, and sizes count elements. By default the view is the array; `shape`, `strides` and
    `start` choose another, whose last stride is 1. `swizzle` is the span in bytes over which a box's 16-byte chunks are
    permuted in shared memory, or 0. Outside the view, loads give zeros and stores are dropped.
    """

    array: Any
    box: tuple[int, ...]
    swizzle: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    def __init__(
        self,
        array: Any,
        box: Sequence[int],
        swizzle: int = 128,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        start: int = 0,
    ) -> None:
        shape = tuple(map(operator.index, array.shape if shape is None else shape))
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))] if strides is None else strides
        box, strides = tuple(map(operator.index, box)), tuple(map(operator.index, strides))
        vars(self).update(array=array, box=box, swizzle=swizzle, shape=shape, strides=strides, start=int(start))
        self._check()

    def _check(self) -> None:
        """The rules of `cuTensorMapEncodeTiled`, whose own error does not say which was broken."""
        shape, strides, box, itemsize = self.shape, self.strides, self.box, self.array.dtype.itemsize
        if not getattr(getattr(self.array, "flags", None), "c_contiguous", True):
            raise ValueError("array: wanted a C-contiguous one; describe a part of it by shape, strides and start")
        if itemsize > 8:
            raise ValueError(f"array: got {self.array.dtype}, wanted elements of at most 8 bytes")
        if not 1 <= len(shape) <= MAX_RANK or min(shape) < 1:
            raise ValueError(f"shape: got {shape}, wanted 1 to {MAX_RANK} axes, none of them empty, for a TensorMap")
        if len(box) != len(shape) or not all(1 <= size <= MAX_BOX for size in box):
            raise ValueError(f"box: got {box}, wanted a size from 1 to {MAX_BOX} for each axis of {shape}")
        if self.swizzle not in SWIZZLES:
            raise ValueError(f"swizzle: got {self.swizzle!r}, wanted one of {SWIZZLES}")
        if (row := box[-1] * itemsize) % UNIT or 0 < self.swizzle < row:
            raise ValueError(f"box: got rows of {row} bytes, wanted a multiple of {UNIT}, and no more than the swizzle")
        is_aligned = all(step >= 0 and step * itemsize % UNIT == 0 for step in strides[:-1])
        if len(strides) != len(shape) or strides[-1] != 1 or not is_aligned:
            raise ValueError(
                f"strides: got {strides} for shape {shape}, wanted 1 for the last axis and multiples of {UNIT} bytes "
                "for the others; `tk.kernel.pad_rows` makes a padded copy of an input, and an output needs plain stores"
            )
        if self.start < 0 or self.start * itemsize % UNIT:
            raise ValueError(f"start: got {self.start}, wanted a multiple of {UNIT} bytes")
        last = self.start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if last >= self.array.size:
            raise ValueError(f"shape: got a view that reaches element {last}, wanted one inside {self.array.shape}")

    def of(self, array: Any) -> TensorMap:
        """The same view of another array."""
        return TensorMap(array, self.box, self.swizzle, self.shape, self.strides, self.start)
