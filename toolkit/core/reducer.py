"""Places the leaves' gradients as they become ready, in buckets whose reductions run beside the rest of backward."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from toolkit.comm import buckets, ledger
from toolkit.core.gradient_sums import sum_of
from toolkit.core.reshard import PLACED_LIKE_ITS_TENSOR, place_gradient, take_step, typed_steps
from toolkit.core.tensor import Tensor
from toolkit.dtypes import HALVES, float32
from toolkit.sharding.mesh import ONE_DEVICE
from toolkit.sharding.reshard import Step

MAX_BUCKET_BYTES = 25 << 20  # as in PyTorch's DistributedDataParallel
MIN_BUCKETS = 16  # so that a small model's reductions overlap too

Placing = Generator[tuple[Step, ledger.Cause, Tensor, np.dtype], Tensor, Any]
"""Yields each collective that it needs, is sent the result, and returns the gradient."""


def placing(leaf: Tensor, terms: Sequence[Any]) -> Placing:
    """The sum of `terms`, placed like `leaf`."""
    placed = []
    for term in (yield from reducing(leaf, terms)):
        placed.append(place_gradient(term, leaf) if isinstance(term, Tensor) else term.placed_like(leaf))
    return functools.reduce(operator.add, placed)


def reducing(leaf: Tensor, terms: Sequence[Any]) -> Placing:
    """The first half of `placing`: one sum for each stage that has terms, reduced there."""
    by_stage: dict[int, list[Any]] = {}
    for term in terms:
        by_stage.setdefault(term.mesh.chunk if term.mesh else -1, []).append(term)
    reduced, cause = [], ledger.Cause("grad", "backward", PLACED_LIKE_ITS_TENSOR, leaf._layer)
    for term in map(sum_of, by_stage.values()):
        if isinstance(term, Tensor) and term.spec.mesh is not ONE_DEVICE and not leaf.spec.varying:
            target = leaf.spec.on(term.spec.mesh)
            wanted = float32 if leaf.dtype in HALVES and target.partial else leaf.dtype
            for step, dtype in typed_steps(term.spec, target, term.dtype, wanted):
                term = (yield step, cause, term, dtype) if step.communicates else take_step(step, cause, term, dtype)
        reduced.append(term)
    return reduced


def local_bytes(leaf: Tensor) -> int:
    """Of its gradient on one device, before that is reduced."""
    spec = leaf.spec.replicated_along(map(leaf.spec.mesh.dim, leaf._sliced))
    return math.prod(spec.region(0)[1]) * leaf.dtype.itemsize


class Reducer:
    """Each full bucket starts its first collectives, and takes the buckets before it one collective further."""

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        self._limit = min(MAX_BUCKET_BYTES, sum(map(local_bytes, leaves)) // MIN_BUCKETS)
        self._filling: list[tuple[Hashable, Placing, Any]] = []
        self._started: list[tuple[Hashable, Placing, Any]] = []
        self._bytes = 0
        self._done: dict[Hashable, Any] = {}

    def add(self, leaf: Tensor, work: Placing, key: Hashable = None) -> None:
        self._filling.append((leaf if key is None else key, work, None))
        self._bytes += local_bytes(leaf)
        if self._bytes >= self._limit:
            self._advance()

    def _advance(self) -> None:
        asking, self._filling, self._bytes = [*self._started, *self._filling], [], 0
        requests = []
        while asking:
            key, work, received = asking.pop(0)
            try:
                requests.append((key, work, work.send(received)))
            except StopIteration as end:
                self._done[key] = end.value
        with buckets.together():
            self._started = [(key, work, take_step(*request)) for key, work, request in requests]

    def finish(self) -> dict[Any, Any]:
        """The gradients, by leaf or key."""
        while self._filling or self._started:
            self._advance()
        return self._done
