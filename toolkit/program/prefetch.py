"""Moves the gathers of sharded parameters earlier in a program, to run beside the kernels before their use."""

from __future__ import annotations

from collections.abc import Sequence

from toolkit.comm import communicator
from toolkit.core.sliced import GATHERED_FOR_USE, GATHERS_AHEAD
from toolkit.devices import get_device
from toolkit.program.program import Step, present


def prefetched_if_useful(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Only where the back end overlaps: elsewhere it would cost memory, and change the ledger's order, for nothing."""
    source = next((step.inputs[0] for step in steps if step.reason == GATHERED_FOR_USE), None)
    overlaps = source is not None and communicator(source.spec.mesh.root).overlaps(get_device(source.device))
    return prefetched(steps) if overlaps else tuple(steps)


def prefetched(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Each gather starts where the one a few before it stood, but after the last write to its parameter."""
    gathers: dict[int, list[int]] = {}  # their positions, for each stage
    written: dict[str, int] = {}
    places: list[float] = []
    for index, step in enumerate(steps):
        place: float = index
        if step.reason == GATHERED_FOR_USE and step.collective:
            source = present(step.inputs)[0]
            earlier = gathers.setdefault(source.spec.mesh.chunk, [])
            earlier.append(index)
            place = min(index, max(earlier[-GATHERS_AHEAD - 1 :][0], written.get(source.base, -1)) + 0.5)
        places.append(place)
        written.update((value.base, index) for value in present((*step.mutates, *step.outputs)))
    return tuple(step for _, step in sorted(zip(places, steps, strict=True), key=lambda pair: pair[0]))
