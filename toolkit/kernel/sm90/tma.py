"""Copies by the tensor memory accelerator. One thread starts the copy of a whole tile, and goes on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numba.cuda import cgutils, types

from toolkit.jit.tensor_map_type import TensorMapType
from toolkit.kernel import ptx
from toolkit.kernel.extending import Code, builtin, check_integers, constant
from toolkit.kernel.sm90.pipeline import BarrierType
from toolkit.kernel.sm90.tiles import LINE_BYTES, PANEL, SwizzledTileType
from toolkit.kernel.sm90.warpgroups import instruction
from toolkit.kernel.tiles import SharedTileType


def _check_copy(tile: Any, view: Any, index: Any) -> None:
    if not isinstance(tile, SwizzledTileType | SharedTileType) or not isinstance(view, TensorMapType):
        raise TypeError(f"got {tile} and {view}, wanted a shared tile and a TensorMap")
    if not isinstance(index, types.BaseTuple) or len(index) != len(view.box):
        raise TypeError(f"index: got {index}, wanted a tuple with an integer for each axis of {view}")
    check_integers(**{f"index[{axis}]": kind for axis, kind in enumerate(index)})
    if tile.dtype != view.dtype:
        raise TypeError(f"got {tile} and {view}, wanted one dtype")
    if isinstance(tile, SwizzledTileType):
        if (math.prod(view.box[:-1]), view.box[-1], view.swizzle) != (tile.stored[0], PANEL, LINE_BYTES):
            raise TypeError(
                f"got {view} for {tile}, wanted a box of {tile.stored[0]} x {PANEL}, and swizzle {LINE_BYTES}"
            )
    elif tile.is_transposed or (tile.rows > 1 and tile.pitch != tile.columns * tile.itemsize):
        raise TypeError(f"got {tile}, whose rows are padded; wanted a SwizzledTile, one row, or rows of 16 bytes")
    elif (math.prod(view.box), view.swizzle) != (tile.rows * tile.columns, 0):
        raise TypeError(f"got {view} for {tile}, wanted a box of as many elements, and swizzle 0")


def _boxes(code: Code, tile: Any, address: Any, index: Any, corner: Any) -> Iterator[tuple[str, list[Any]]]:
    """For each panel: the coordinates as operands from $2 on, then its shared address and their values."""
    *outer, column = (
        code.int(*each).i32 for each in zip(cgutils.unpack_tuple(code.builder, corner), index, strict=True)
    )
    names = ", ".join(f"${2 + axis}" for axis in range(len(index)))
    for panel in range(tile.stored[1] // PANEL if isinstance(tile, SwizzledTileType) else 1):
        start = code.int(address).i32 + (panel and panel * tile.panel_bytes)
        yield f"{{{names}}}", [each.value for each in (start, column + panel * PANEL, *outer[::-1])]


@builtin
def tma_load(target, source, index, barrier):
    """Start filling a tile from the `TensorMap`, whose element `index` goes to its corner. Past the edges come zeros.

    A transposed tile is filled as it is stored. `barrier` is from the pipeline's `acquire`.
    """
    _check_copy(target, source, index)
    if not isinstance(barrier, BarrierType):
        raise TypeError(f"barrier: got {barrier}, wanted the result of a Pipeline's `acquire`")
    name = f"cp.async.bulk.tensor.{len(index)}d.shared::cluster.global.mbarrier::complete_tx::bytes"

    def emit(code, address, view, corner, full):
        for coordinates, operands in _boxes(code, target, address, index, corner):
            text = f"{name} [$1], [$0, {coordinates}], [${len(operands) + 1}];"
            ptx.emit(code.builder, text, [], [view, *operands, code.int(full).i32.value], pure=False)

    return types.none, emit


@builtin
def tma_store(target, index, source):
    """Start writing a tile to the `TensorMap` at `index`, as far as its edges. See `fence_proxy_async`."""
    _check_copy(source, target, index)
    name = f"cp.async.bulk.tensor.{len(index)}d.global.shared::cta.bulk_group"

    def emit(code, view, corner, address):
        for coordinates, operands in _boxes(code, source, address, index, corner):
            ptx.emit(code.builder, f"{name} [$0, {coordinates}], [$1];", [], [view, *operands], pure=False)
        ptx.emit(code.builder, "cp.async.bulk.commit_group;", [], [], pure=False)

    return types.none, emit


@builtin
def tma_store_wait(pending=0):
    """Wait until all but this thread's newest `pending` stores have read their tiles: before reuse, and before exit."""
    if (count := constant("pending", pending)) < 0:
        raise TypeError(f"pending: got {count}, wanted at least 0")
    return instruction(f"cp.async.bulk.wait_group.read {count};")


@builtin
def fence_proxy_async():
    """TMA and `wgmma` see a thread's own writes to shared memory only after this, and then a barrier."""
    return instruction("fence.proxy.async.shared::cta;")
