"""Keeps the buffers of a collective within what its back end can count."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping

from toolkit.comm.process_group import ProcessGroup
from toolkit.sharding import Spec
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.reshard import Step
from toolkit.sharding.routes import Route


def within_limit(kind: type[ProcessGroup], steps: Mapping[int, Step | Route | Exchange]) -> list[list[int]]:
    """The keys, in as few runs as the back end can count. Every rank finds the same, or refuses the same step."""
    runs: list[list[int]] = [[]]
    total, (limit, why) = 0, kind.max_count()
    for index, step in steps.items():
        count = _largest_buffer(step)
        if count > limit:
            raise ValueError(
                f"comm: the {step.kind} of {step.source} needs a buffer of {count:,} elements, wanted at most "
                f"{limit:,}; split the tensor ({why})"
            )
        if total + count > limit:
            runs.append([])
            total = 0
        runs[-1].append(index)
        total += count
    return runs


def _largest_piece(spec: Spec) -> int:
    return math.prod(spec.region(0)[1])


@functools.lru_cache(maxsize=4096)
def _largest_buffer(step: Step | Route | Exchange) -> int:
    """The most elements that any rank packs or receives."""
    source, target, members = _largest_piece(step.source), _largest_piece(step.target), step.mesh.shape[step.dim]
    if isinstance(step, Route):
        sent: Counter[int] = Counter()
        for leg in step.legs:
            whole = leg.length is None or not source
            size = source if whole else source // step.source.region(0)[1][step.axis] * (leg.length or 0)
            sent[leg.sender] += size * (leg.sender != leg.receiver)
        return max(target, *sent.values())
    terms = {"reduce_scatter": target * members, "all_reduce": -(-source // members) * members}
    return max(source, target, terms.get(step.kind, 0))
