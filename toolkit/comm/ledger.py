"""The ledger: every collective, with its bytes and its reason."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from toolkit.display import Displayable
from toolkit.sharding import Spec
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.reshard import Step
from toolkit.sharding.routes import Route


class Cause(NamedTuple):
    """Who asked for a reshard, in which pass, and why."""

    op: str
    phase: str
    reason: str
    layer: str | None = None

    def here(self) -> Cause:
        """With the layer that runs now, unless it has one: a trace or a replay keeps that of the first run."""
        return self if self.layer is not None else Cause(self.op, self.phase, self.reason, running_layer.get())


running_layer: ContextVar[str] = ContextVar("running_layer", default="")
public_names: dict[str, str] = {}
"""For each op that users do not call by its own name, what they do call: see `ops/names.py`."""


@dataclass(frozen=True)
class Entry:
    """One collective."""

    op: str
    phase: str
    """"forward" or "backward"."""
    collective: str
    """"all_gather", "all_reduce", "reduce_scatter", "all_to_all", "ppermute", "send" or "broadcast"."""
    mesh_axis: str
    total_bytes: int
    """Bytes that leave one device for another, over the whole mesh."""
    reason: str
    source: Spec
    target: Spec
    uneven_bytes: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False)
    """Where the sizes are data: from each rank to each member of its group along the axis, itself included."""
    route: Route | None = field(default=None, repr=False)
    """Of moves from one device to another: who sends what to whom."""
    layer: str = field(default="", compare=False)
    """The innermost layer, or a parameter's owner: its path in a model that has a plan, and otherwise its class."""

    @property
    def bytes_per_device(self) -> int:
        """What a device sends; with uneven shards or stages, the mean, rounded up."""
        return -(-self.total_bytes // self.source.mesh.whole.size)


class Ledger(Displayable):
    """The collectives of a ``with tk.ledger()`` block, in order, as `entries`."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    @property
    def bytes_per_device(self) -> int:
        return sum(entry.bytes_per_device for entry in self.entries)

    def _groups(self) -> dict[tuple[str, ...], list[Entry]]:
        """Entries that differ only in size and layer, by pass, op, collective, mesh axis and reason."""
        groups: dict[tuple[str, ...], list[Entry]] = {}
        for entry in self.entries:
            op = public_names.get(entry.op, entry.op)
            groups.setdefault((entry.phase, op, entry.collective, entry.mesh_axis, entry.reason), []).append(entry)
        return groups

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [("pass", "layer", "op", "collective", "axis", "calls", "bytes/device", "reason")]
        for (phase, op, collective, axis, reason), entries in self._groups().items():
            size = sum(entry.bytes_per_device for entry in entries)
            rows.append((phase, layers_of(entries), op, collective, axis, str(len(entries)), f"{size:,}", reason))
        rows.append(("total", "", "", "", "", str(len(self.entries)), f"{self.bytes_per_device:,}", ""))
        has_layers = any(entry.layer for entry in self.entries)
        return [row if has_layers else row[:1] + row[2:] for row in rows]

    def __repr__(self) -> str:
        rows = self._rows()
        return table(rows, ">><".rjust(len(rows[0]), "<"))


def layers_of(entries: Sequence[Entry]) -> str:
    """Paths that differ only in numbers are one, as ``blocks.0-11.mlp``. Of more than two, the costliest is named."""
    kinds: dict[str, list[Entry]] = {}
    for entry in (entry for entry in entries if entry.layer):
        kinds.setdefault(re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", entry.layer), []).append(entry)
    sizes = {}
    for some in kinds.values():
        parts = zip(*(each.layer.split(".") for each in some), strict=True)
        sizes[".".join(_as_one(set(part)) for part in parts)] = sum(each.total_bytes for each in some)
    return ", ".join(sizes) if len(sizes) <= 2 else f"{max(sizes, key=sizes.__getitem__)} and {len(sizes) - 1} more"


def _as_one(names: set[str]) -> str:
    """One name, or several numbers: ``0-5``, ``{1,4}``, or ``{1,3,...,31}``."""
    ordered = sorted(names, key=lambda name: (len(name), name))
    if len(ordered) == 1:
        return ordered[0]
    if ordered[0].isdecimal() and ordered == [str(int(ordered[0]) + step) for step in range(len(ordered))]:
        return f"{ordered[0]}-{ordered[-1]}"
    return "{" + ",".join(ordered if len(ordered) <= 6 else [*ordered[:2], "...", ordered[-1]]) + "}"


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Text in columns. `sides` has a "<" or a ">" for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


_open_ledgers: ContextVar[tuple[Ledger, ...]] = ContextVar("open_ledgers", default=())


@contextlib.contextmanager
def ledger() -> Iterator[Ledger]:
    """Record the collectives that run inside the block. Ledgers nest."""
    log = Ledger()
    token = _open_ledgers.set((*_open_ledgers.get(), log))
    try:
        yield log
    finally:
        _open_ledgers.reset(token)


def entry_for(step: Step | Route | Exchange, total_bytes: int, cause: Cause) -> Entry:
    axis = step.source.mesh.axis_names[step.dim]
    route = step if isinstance(step, Route) else None
    op, phase, reason, layer = cause
    return Entry(op, phase, step.kind, axis, total_bytes, reason, step.source, step.target, None, route, layer or "")


def record(step: Step | Route | Exchange, total_bytes: int, cause: Cause) -> None:
    if step.communicates:
        for log in _open_ledgers.get():
            log.entries.append(entry_for(step, total_bytes, cause))


def record_uneven(step: Exchange, sent: np.ndarray, cause: Cause) -> None:
    """`sent` is as `Entry.uneven_bytes`."""
    for log in _open_ledgers.get():
        kept = np.trace(sent.reshape(*step.source.mesh.shape, -1), axis1=step.dim, axis2=-1).sum()
        entry = entry_for(step, int(sent.sum() - kept), cause)
        log.entries.append(replace(entry, uneven_bytes=tuple(map(tuple, sent.tolist()))))
