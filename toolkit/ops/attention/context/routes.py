"""The ways that tokens take: into a ring's layout, and from step to step."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from toolkit.ops.attention.context.layout import Ring, short_pieces
from toolkit.sharding import Spec
from toolkit.sharding.routes import Leg, Route


def with_length(spec: Spec, length: int, axis: int = 1) -> Spec:
    return Spec.from_placements((*spec.shape[:axis], length, *spec.shape[axis + 1 :]), spec.mesh, spec.placements)


@functools.lru_cache(maxsize=1024)
def into_layout(ring: Ring, spec: Spec, dim: int, axis: int = 1) -> Route:
    """From the usual split of the length, which is tensor axis `axis`."""
    size, legs = -(-ring.length // ring.devices), []
    for chunk in (each for rank in range(ring.devices) for each in ring.chunks(rank)):
        for sender in range(chunk.first // size, (chunk.end - 1) // size + 1):
            first, end = max(chunk.first, sender * size), min(chunk.end, (sender + 1) * size)
            legs.append(Leg(sender, chunk.rank, first - sender * size, chunk.row + first - chunk.first, end - first))
    return Route("all_to_all", dim, spec, with_length(spec, ring.rows * ring.devices, axis), tuple(legs), axis)


@functools.lru_cache(maxsize=1024)
def out_of_layout(ring: Ring, spec: Spec, dim: int, axis: int = 1) -> Route:
    usual = with_length(spec, ring.length, axis)
    return into_layout(ring, usual, dim, axis).backwards(spec, usual)


def hop(ring: Ring, spec: Spec, dim: int, start: int, end: int) -> Route:
    """Takes keys, values or their gradients from where they are at one step to where they are at another."""
    if ring.is_padded or ring.has_short_window:
        return _hop(ring, spec, dim, start, end)
    return _hop(ring, spec, dim, 0, (end - start) % ring.devices)  # one route then serves every step


@functools.lru_cache(maxsize=4096)
def _hop(ring: Ring, spec: Spec, dim: int, start: int, end: int) -> Route:
    return Route("ppermute", dim, spec, spec, _legs(ring, start, end), 1)


@functools.lru_cache(maxsize=4096)
def _legs(ring: Ring, start: int, end: int) -> tuple[Leg, ...]:
    count, rows, short = ring.devices, ring.rows, short_pieces(ring)
    if ring.has_short_window:
        runs = [(owner, *run) for owner in range(count) for run in _seen_rows(ring, owner, max(start, end))]
    else:
        runs = [(owner, 0, short.get(owner, rows)) for owner in range(count)]
    return tuple(Leg((at + start) % count, (at + end) % count, row, row, size) for at, row, size in runs if size)


def _seen_rows(ring: Ring, owner: int, step: int) -> Iterator[tuple[int, int]]:
    """The first row and the length of each run of a rank's keys that the window reaches at a step."""
    blocks = ring.blocks((owner + step) % ring.devices, step)
    for chunk in ring.chunks(owner):
        if readers := [queries.first for queries, keys in blocks if keys == chunk]:
            unseen = max(min(readers) + 1 - (ring.window or 0) - chunk.first, 0)
            yield chunk.row + unseen, chunk.length - unseen
