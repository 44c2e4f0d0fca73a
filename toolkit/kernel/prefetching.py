"""Copies that overlap with arithmetic on every card.

sm_75 has no cp.async, and a warp that stores what it has just loaded waits for global memory. So there the loads start
before a step's products, into registers, and the stores follow the products.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import models, register_model

from toolkit.kernel import ptx
from toolkit.kernel.extending import I32, Code, Int, KernelType, builtin
from toolkit.kernel.indices import blocks_for
from toolkit.kernel.memory import VECTOR_BYTES
from toolkit.kernel.tiles import CHUNKS_PER_LINE, SharedTileType, check_copy, load_async

MAX_HELD_CHUNKS = 4
"""Of one tile, for each thread. A larger share would take too many registers, and is copied at once."""
WORDS = VECTOR_BYTES // 4


class _Share:
    """The chunks of a tile, as it lies in memory, that one thread copies. They are those of `load_async`."""

    def __init__(self, tile: SharedTileType, threads: int) -> None:
        self.tile, self.width = tile, VECTOR_BYTES // tile.itemsize
        self.across = math.gcd(tile.columns // self.width, CHUNKS_PER_LINE)
        self.down = threads // self.across
        chunks = blocks_for(tile.rows, self.down) * tile.columns // (self.across * self.width)
        self.held = chunks if chunks <= MAX_HELD_CHUNKS else 0

    def chunks(self, code: Code, wanted: Int) -> Iterator[tuple[Int, Int, Int]]:
        """The row and the column of each, and whether it is copied."""
        thread = code.special("tid.x").i32
        first, column = thread // self.across, thread % self.across * self.width
        if 2 * self.across == CHUNKS_PER_LINE:
            first = first & ~7 | (first & 1) << 2 | first >> 1 & 3
        for row in range(0, self.tile.rows, self.down):
            is_copied = wanted if row + self.down <= self.tile.rows else wanted & (first + row < self.tile.rows)
            for later in range(0, self.tile.columns, self.across * self.width):
                yield first + row, column + later, is_copied


class Prefetch(KernelType):
    """Its value is 32-bit words: whether anything is copied, and for each tile its address and the chunks held."""

    def __init__(self, tiles: tuple[SharedTileType, ...], threads: int) -> None:
        self.shares = [_Share(tile, threads) for tile in tiles]
        self.words = 1 + sum(1 + WORDS * share.held for share in self.shares)
        super().__init__(f"Prefetch({', '.join(f'{tile}, pitch {tile.pitch}' for tile in tiles)}, {threads} threads)")

    def call_finish(self):
        """Call it after the products that the copies overlap with, and before waiting for the copies."""

        def emit(code, value):
            builder, words = code.builder, iter(cgutils.unpack_tuple(code.builder, value))

            def store_chunks() -> None:
                wanted = Int(builder, next(words)) > 0
                for share in self.shares:
                    corner = Int(builder, next(words))
                    for row, column, is_copied in share.chunks(code, wanted) if share.held else ():
                        address, chunk = corner + share.tile.offset(row, column), [next(words) for _ in range(WORDS)]
                        with code.when(is_copied):
                            ptx.store_chunk(builder, address.value, chunk)

            ptx.by_architecture(builder, lambda: None, store_chunks)

        return types.none, emit


@register_model(Prefetch)
class _PrefetchModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Prefetch) -> None:
        super().__init__(manager, kind, ir.ArrayType(I32, kind.words))


@builtin
def prefetch(targets, sources, threads, wanted):
    """If `wanted`, `load_async` for each of a tuple of shared tiles. The block then calls the result's `finish()`."""
    if not all(isinstance(each, types.BaseTuple) for each in (targets, sources)) or len(targets) != len(sources):
        raise TypeError(f"got {targets} and {sources}, wanted a tuple of shared tiles and as many global tiles")
    if not len(targets) or not isinstance(wanted, types.Boolean):
        raise TypeError(f"got {len(targets)} tiles and {wanted}, wanted at least one tile and a boolean")
    stored, counts = zip(*(check_copy(*pair, threads) for pair in zip(targets, sources, strict=True)), strict=True)
    result = Prefetch(stored, counts[0])

    def emit(code, corners, matrices, count, condition):
        builder, is_wanted = code.builder, Int(code.builder, code.cast(condition, wanted, types.boolean))
        pairs = list(zip(*(cgutils.unpack_tuple(builder, each) for each in (corners, matrices)), strict=True))

        def copy(index: int) -> None:
            code.call(load_async, (*pairs[index], count), (targets[index], sources[index], threads))

        def in_background() -> Any:
            with code.when(is_wanted):
                for index in range(len(pairs)):
                    copy(index)
            return ir.ArrayType(I32, result.words)(ir.Undefined)

        def into_registers() -> Any:
            words = [builder.zext(is_wanted.value, I32)]
            for share, source, (corner, matrix) in zip(result.shares, sources, pairs, strict=True):
                start, rows, columns, pitch = source.fields(code, matrix)
                words.append(code.int(corner).i32.value)
                for row, column, is_copied in share.chunks(code, is_wanted) if share.held else ():
                    address = start + row.i64 * pitch + (column * share.tile.itemsize).i64
                    is_read = is_copied & (row < rows.i32) & (column < columns.i32)
                    words += ptx.load_chunk(builder, address.value, is_read.value)
            with code.when(is_wanted):
                for index in (index for index, share in enumerate(result.shares) if not share.held):
                    copy(index)
            return cgutils.pack_array(builder, words)

        return ptx.by_architecture(builder, in_background, into_registers)

    return result, emit
