"""Chooses placements to try, and lays values out so that a skipped reduction shows."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.core.creation import from_pieces
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.sharding import Mesh, Partial, Replicate, Shard, Spec
from toolkit.sharding.placements import Placement

Placements = tuple[Placement, ...]


def every_placement(ndim: int, mesh: Mesh) -> list[Placements]:
    """The simplest first. Partial sums and partial maxima cannot be mixed."""
    choices: list[Placement] = [Replicate(), *map(Shard, range(ndim)), Partial("sum"), Partial("max")]
    found = itertools.product(choices, repeat=mesh.ndim)
    return sorted((each for each in found if not {Partial("sum"), Partial("max")} <= set(each)), key=_complexity)


def _complexity(placements: Placements) -> int:
    return sum(each != Replicate() for each in placements)


def combinations(
    inputs: Sequence[list[Placements]], others: Sequence[Sequence[Any]], most: int
) -> Iterator[tuple[Any, ...]]:
    """Up to `most` choices of one placement for each input and one of each of `others`; all, if there are no more."""
    generator = random.Random(0)
    if math.prod(map(len, [*inputs, *others])) <= most:
        yield from itertools.product(*inputs, *others)
        return
    if math.prod(map(len, inputs)) <= most:
        chosen = itertools.cycle(itertools.product(*inputs))
    else:
        # Random placements mostly conflict, and then the first input decides. Simple ones let the others speak.
        simple = [
            tuple(placements if other == index else each[0] for other, each in enumerate(inputs))
            for index, options in enumerate(inputs)
            for placements in options
            if _complexity(placements) == 1
        ]
        sampled = generator.sample(simple, min(len(simple), most // 2))
        chosen = itertools.chain(sampled, iter(lambda: _random_choice(inputs, generator), None))  # type: ignore[assignment]
    for placements in itertools.islice(chosen, most):
        yield (*placements, *map(generator.choice, others))


def _random_choice(inputs: Sequence[list[Placements]], generator: random.Random) -> tuple[Placements, ...]:
    """Half the time all inputs are placed alike where they can be, since only then do partial values pass through."""
    drawn = tuple(map(generator.choice, inputs))
    if generator.random() < 0.5:
        return drawn
    shared = generator.choice(drawn)
    return tuple(shared if shared in options else own for own, options in zip(drawn, inputs, strict=True))


def lay_out(values: np.ndarray, spec: Spec, device: str) -> Tensor:
    """Like `tk.shard`, but no rank of a partial axis holds the whole answer."""
    target = get_device(device)
    holders = {
        dim: np.random.default_rng(dim).integers(spec.mesh.shape[dim], size=values.shape) for dim in spec.partial
    }

    def piece(rank: int) -> Any:
        share, place = values, spec.mesh.coordinates(rank)
        for dim, holder in holders.items():
            if spec.mesh.shape[dim] > 1:
                share = _share(share, (holder - place[dim]) % spec.mesh.shape[dim], spec.reduce)
        return target.from_host(np.asarray(share[spec.slices(rank)]))

    return from_pieces(spec, values.dtype, target, piece)


def _share(values: np.ndarray, turn: np.ndarray, reduce: str) -> np.ndarray:
    """A sum's shares are 2v, -v and zeros, which add up to v exactly in any order: rounding must not break a tie."""
    if values.dtype.kind in "bu":
        return np.where(turn == 0, values, np.zeros_like(values))
    with np.errstate(all="ignore"):
        if reduce == "max":
            lower = np.where(np.isfinite(values), values - np.abs(values) - 1, values)
            return np.where(turn == 0, values, np.minimum(lower, values)).astype(values.dtype)
        can_double = np.isfinite(values + values)
        factor = np.select([turn == 0, turn == 1], [1 + can_double, 0 - can_double], 0).astype(values.dtype)
        return np.where(factor == 0, factor, values * factor)
