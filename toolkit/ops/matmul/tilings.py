"""How the portable CUDA product is cut into tiles, for a dtype, a size and a card."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from toolkit.dtypes import compute_dtype, float32
from toolkit.jit.target import Target
from toolkit.kernel import Ring, SharedStorage, SharedTile, blocks_for, has_tensor_cores

MIN_SPLIT_DEPTH = 512
FEW_ROWS, LONG_DEPTH, SHORT_SUM = 16, 4096, 256
"""A float32 sum over a vocabulary loses a digit in one chain. With few rows, cutting it short costs little memory."""
MAX_MERGED_SPLITS = 8
"""One block adds up a tile's splits in turn. More are left to a launch of their own, which has more threads."""


class Tiling(NamedTuple):
    """A block computes `rows` x `columns` of the output, `depth` products at a time, with `stages` steps in flight."""

    rows: int
    columns: int
    depth: int
    stages: int


@functools.cache
def shared_storage(
    tiling: Tiling, transposes: tuple[bool, bool], dtype: np.dtype, out_dtype: np.dtype
) -> SharedStorage:
    """A step's tiles of a and b lie the same way round as in global memory. The output's tile reuses their bytes."""
    rows, columns, depth, stages = tiling
    # For TF32: where the depth runs down one tile and along the other, a warp reads 32 bytes from each of four rows.
    skew = 32 if dtype == float32 and transposes[0] == transposes[1] else 16
    a = SharedTile(depth, rows, dtype, skew=skew).T if transposes[0] else SharedTile(rows, depth, dtype)
    b = SharedTile(columns, depth, dtype).T if transposes[1] else SharedTile(depth, columns, dtype, skew=skew)
    return SharedStorage(ring=Ring(stages, a, b)).union(out=SharedTile(rows, columns, out_dtype))


def fragment_layout(tiling: Tiling, transposes: tuple[bool, bool], on_tensor_cores: bool) -> tuple[int, ...]:
    """The rows, columns and runs of a warp's fragment.

    An operand whose depth runs down its tile comes in wide loads only if a lane's rows or columns are neighbours.
    """
    runs = (1, 2) if on_tensor_cores else (4 if transposes[0] else 1, 2 if transposes[1] else 4)
    return tiling.rows // 2, tiling.columns // 2, *runs


def count_blocks(
    tiling: Tiling, target: Target, shape: tuple[int, ...], depth: int, dtype: np.dtype
) -> tuple[int, int]:
    """The output's tiles, and the splits of the depth that it takes to give each multiprocessor two blocks."""
    batch, rows, columns = shape
    tiles = batch * blocks_for(rows, tiling.rows) * blocks_for(columns, tiling.columns)
    splits = max(1, min(2 * target.multiprocessors // tiles, depth // MIN_SPLIT_DEPTH))
    if dtype == float32 and rows <= FEW_ROWS and depth > LONG_DEPTH:
        splits = max(splits, min(depth // SHORT_SUM, SHORT_SUM))
    return tiles, splits


def _fits_twice(tiling: Tiling, target: Target, dtype: np.dtype, out_dtype: np.dtype) -> bool:
    """Whether a multiprocessor has shared memory for two blocks, so that one multiplies while the other waits."""
    widest = shared_storage(tiling, (False, True), dtype, out_dtype)
    return target.limits.blocks_by_shared(widest.nbytes) >= 2


def _large_and_small(dtype: np.dtype, target: Target, allow_tf32: bool) -> tuple[Tiling, Tiling]:
    if dtype.itemsize == 8:
        return Tiling(64, 64, 16, 2), Tiling(64, 64, 16, 2)
    # sm_75 has 64 KB, and its copies are synchronous, so a third stage would buy nothing.
    if target.compute_capability < (8, 0) or not has_tensor_cores(dtype, target.compute_capability, allow_tf32):
        return Tiling(128, 64, 32, 2), Tiling(64, 64, 32, 2)
    if dtype == float32:
        choices = Tiling(128, 128, 32, 3), Tiling(128, 128, 32, 2), Tiling(128, 64, 16, 3)
        return next(each for each in choices if _fits_twice(each, target, dtype, dtype)), Tiling(64, 64, 32, 2)
    large = Tiling(128, 128, 64, 3)
    return large if _fits_twice(large, target, dtype, dtype) else large._replace(stages=2), Tiling(64, 64, 64, 3)


def choose_tiling(
    dtype: np.dtype,
    target: Target,
    shape: tuple[int, ...],
    depth: int,
    allow_tf32: bool = False,
    out_dtype: np.dtype | None = None,
) -> Tiling:
    """Large tiles do more arithmetic for each byte loaded. Small ones keep the card busy on small outputs."""
    large, small = _large_and_small(dtype, target, allow_tf32)
    tiles, splits = count_blocks(large, target, shape, depth, dtype)
    if target.compute_capability < (8, 0) and has_tensor_cores(dtype, target.compute_capability):
        written = compute_dtype(dtype) if splits > MAX_MERGED_SPLITS else out_dtype or dtype
        if not _fits_twice(large, target, dtype, written):  # nothing but another block hides a synchronous copy
            return small
    return large if min(shape[1:]) > small.rows and tiles * splits >= target.multiprocessors else small
