"""Which tokens each rank of a ring holds, and which of them meet at each step. Pure Python.

At step s, rank r has the keys and values of rank (r - s) % devices.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from toolkit.core.arguments import check_integer
from toolkit.ops.attention.shapes import visible_pairs
from toolkit.sharding.spec import piece_bounds

SHORT_WINDOW = 4
"""A window of at most length / this is short: with no zigzag, the slowest rank does up to 8/7 of the mean work."""


class Chunk(NamedTuple):
    """Consecutive tokens: the position of the first in the sequence, and its row in the piece of `rank`."""

    first: int
    length: int
    rank: int
    row: int

    @property
    def end(self) -> int:
        return self.first + self.length


class Ring(NamedTuple):
    """The layout of one call. Every piece has `rows` rows: its chunks, and then padding that is never read or sent."""

    length: int
    devices: int
    is_causal: bool
    window: int | None
    is_zigzag: bool

    @property
    def rows(self) -> int:
        halves = 1 + self.is_zigzag
        return halves * -(-self.length // (halves * self.devices))

    @property
    def is_padded(self) -> bool:
        return self.rows * self.devices != self.length

    @property
    def has_short_window(self) -> bool:
        """If so, each rank gets just the keys that it sees, straight from their owners."""
        return self.window is not None and self.window * SHORT_WINDOW <= self.length

    def chunks(self, rank: int) -> list[Chunk]:
        """In the zigzag, rank r has chunks r and 2n - 1 - r of 2n.

        If one must be short it is the first, whose keys every rank sees, so that all of them save about the same work.
        """
        if not self.is_zigzag:
            found = [Chunk(*piece_bounds(self.length, self.devices, rank), rank, 0)]
        else:
            count, size, found = 2 * self.devices, self.rows // 2, []
            for index in rank, count - 1 - rank:
                first, end = (max(self.length - (count - edge) * size, 0) for edge in (index, index + 1))
                found.append(Chunk(first, end - first, rank, found[0].length if found else 0))
        return [chunk for chunk in found if chunk.length]

    def blocks(self, rank: int, step: int) -> list[tuple[Chunk, Chunk]]:
        """The pairs of a rank's queries and its visiting keys in which some query sees some key."""
        visiting = self.chunks((rank - step) % self.devices)
        return [(queries, keys) for queries in self.chunks(rank) for keys in visiting if self.pairs(queries, keys)]

    def pairs(self, queries: Chunk, keys: Chunk) -> int:
        offset = queries.first - keys.first if self.is_causal else None
        return visible_pairs(queries.length, keys.length, offset, self.window)


@functools.lru_cache(maxsize=256)
def short_pieces(ring: Ring) -> dict[int, int]:
    """The ranks that have padding, and how many tokens each holds."""
    held = (sum(chunk.length for chunk in ring.chunks(rank)) for rank in range(ring.devices))
    return {rank: count for rank, count in enumerate(held) if count < ring.rows}


@functools.lru_cache(maxsize=4096)
def work(ring: Ring, step: int) -> tuple[int, int]:
    """The pairs of a query and a key in one head at a step: on all the ranks, and on the slowest."""
    ranks = dict.fromkeys((rank + hops) % ring.devices for rank in short_pieces(ring) for hops in (0, step))
    # With no window, the ranks that meet no padding work alike, so one of them stands for the rest.
    others = (rank for rank in range(ring.devices) if rank not in ranks)
    counted = [*ranks, *(itertools.islice(others, 1) if ring.window is None else others)]
    counts = [sum(ring.pairs(*block) for block in ring.blocks(rank, step)) for rank in counted]
    return sum(counts) + counts[-1] * (ring.devices - len(counts)), max(counts)


def steps(ring: Ring) -> list[int]:
    """Those that are taken, in order."""
    if not ring.has_short_window:
        return list(range(ring.devices))
    reach = -(-2 * ring.devices * (ring.window or 0) // ring.length)  # in chunks, and so in ranks
    return [step for step in range(ring.devices) if min(step, ring.devices - step) <= reach and work(ring, step)[0]]


def zigzag_order(length: int, devices: int) -> np.ndarray | None:
    """The order of tokens in which a contiguous split over `devices` is the zigzag layout: ``ids[:, order]``.

    None unless the length is a multiple of ``2 * devices``.
    """
    length, devices = check_integer("length", length, 0), check_integer("devices", devices, 1)
    if length % (2 * devices):
        return None
    chunks = np.arange(length).reshape(2 * devices, length // (2 * devices))
    return np.stack([chunks[:devices], chunks[::-1][:devices]], axis=1).reshape(-1)
