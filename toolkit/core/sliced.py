"""Parameters that are stored in slices: each use gathers a copy, and backward gathers it again rather than keep it."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

from toolkit.comm import buckets, communicator, ledger
from toolkit.core.recording import recorder, replay_log
from toolkit.core.reshard import transfer
from toolkit.core.tape import grad_enabled, phase, record
from toolkit.core.tensor import Tensor
from toolkit.sharding import Spec

GATHERED_FOR_USE = "a sharded parameter is gathered for use"
GATHERS_AHEAD = 4  # reaches the next matrix, past a bias and a norm's two vectors
_MAX_TRAIL = 100_000  # forwards with no backward never end a trail


class Origin(NamedTuple):
    """Where a gathered copy came from."""

    leaf: Tensor
    writes: int
    spec: Spec


class _Trail(threading.local):
    """The gathers of the last step, in order. While this step follows them, the next few are started early."""

    def __init__(self) -> None:
        self.order: list[tuple[weakref.ref[Tensor], str, str]] = []
        self.position = 0
        self.started: dict[int, Tensor] = {}

    def fetch(self, leaf: Tensor, op: str) -> Tensor:
        here = self.position % _MAX_TRAIL
        if here >= len(self.order) or self.order[here][0]() is not leaf:
            self.order[here:], self.started = [(weakref.ref(leaf), op, phase.get())], {}
        self.position, copy = here + 1, self.started.pop(here, None)
        if copy is None or copy._version.origin.writes != leaf._version.writes:
            copy = _start(leaf, op, phase.get())
        for position, (find, *cause) in enumerate(self.order[here + 1 : here + 1 + GATHERS_AHEAD], here + 1):
            if position not in self.started and (later := find()) is not None:
                self.started[position] = _start(later, *cause)
        return copy


_trail = _Trail()


def end_trail() -> None:
    """After backward the parameters will change, so nothing is gathered ahead of that."""
    if _trail.position:
        _trail.position, _trail.started = 0, {}


def _start(leaf: Tensor, op: str, in_phase: str) -> Tensor:
    target = leaf.spec.replicated_along(map(leaf.spec.mesh.dim, leaf._sliced))
    with buckets.together():
        copy = transfer(leaf, target, ledger.Cause(op, in_phase, GATHERED_FOR_USE, leaf._layer))
    copy._version.origin = Origin(leaf, leaf._version.writes, target)
    return copy


def fetch(leaf: Tensor, op: str) -> Tensor:
    """The gathered copy, off the tape. A program has its own way of looking ahead."""
    is_eager_step = (grad_enabled.get() or phase.get() == "backward") and not (recorder.get() or replay_log.get())
    if is_eager_step and leaf.spec.mesh.comm != "local" and communicator(leaf.spec.mesh.root).overlaps(leaf._device):
        return _trail.fetch(leaf, op)
    return _start(leaf, op, phase.get())


def gathered(leaf: Tensor, op: str) -> Tensor:
    """`leaf` as a layer uses it. Its gradient goes straight to the leaf, to be reduced there with others."""
    copy = fetch(leaf, op)
    record("gather", [leaf], [copy], lambda grad: [grad])
    if copy._node is not None:
        copy._node.only_places = copy._node.is_passed = True
    return copy
