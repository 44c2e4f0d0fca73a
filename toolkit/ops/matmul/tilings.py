"""How the portable CUDA product is cut into tiles, for a dtype, a size and a card."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from toolkit.jit.target import Target
from toolkit.kernel import Ring, SharedStorage, SharedTile, blocks_for, has_tensor_cores

MIN_SPLIT_DEPTH = 512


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
    a = SharedTile(depth, rows, dtype).T if transposes[0] else SharedTile(rows, depth, dtype)
    b = SharedTile(columns, depth, dtype).T if transposes[1] else SharedTile(depth, columns, dtype)
    return SharedStorage(ring=Ring(stages, a, b)).union(out=SharedTile(rows, columns, out_dtype))


def fragment_layout(tiling: Tiling, transposes: tuple[bool, bool], on_tensor_cores: bool) -> tuple[int, ...]:
    """The rows, columns and runs of a warp's fragment.

    An operand whose depth runs down its tile comes in wide loads only if a lane's rows or columns are neighbours.
    """
    runs = (1, 2) if on_tensor_cores else (4 if transposes[0] else 1, 2 if transposes[1] else 4)
    return tiling.rows // 2, tiling.columns // 2, *runs


def count_blocks(tiling: Tiling, target: Target, shape: tuple[int, ...], depth: int) -> tuple[int, int]:
    """The output's tiles, and the splits of the depth that it takes to give each multiprocessor two blocks."""
    batch, rows, columns = shape
    tiles = batch * blocks_for(rows, tiling.rows) * blocks_for(columns, tiling.columns)
    return tiles, max(1, min(2 * target.multiprocessors // tiles, depth // MIN_SPLIT_DEPTH))


def choose_tiling(dtype: np.dtype, target: Target, shape: tuple[int, ...], depth: int) -> Tiling:
    """Large tiles do more arithmetic for each byte loaded. Small ones keep the card busy on small outputs."""
    if has_tensor_cores(dtype, target.compute_capability):
        large, small = Tiling(128, 128, 64, 3), Tiling(64, 64, 64, 3)
        widest = shared_storage(large, (False, True), dtype, dtype)
        if target.limits.blocks_by_shared(widest.nbytes) < 2:
            large = large._replace(stages=2)
    elif dtype.itemsize == 8:
        return Tiling(64, 64, 16, 2)
    else:
        large, small = Tiling(128, 64, 32, 2), Tiling(64, 64, 32, 2)
    tiles, splits = count_blocks(large, target, shape, depth)
    return large if min(shape[1:]) > small.rows and tiles * splits >= target.multiprocessors else small
