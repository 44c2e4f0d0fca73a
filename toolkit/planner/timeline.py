"""`Timeline`: when each kind of rank computes and communicates."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

COMPUTE = "compute"


class Span(NamedTuple):
    """Times are in seconds."""

    start: float
    end: float
    stage: int
    stream: str
    """"compute", or the mesh axis of a collective."""
    name: str
    kind: str
    """"forward", "backward", "weights", "optimizer" or "communication"."""


class Part(NamedTuple):
    """Some steps of one stage, such as a microbatch's forward pass. Their `spans` count from `start`."""

    start: float
    end: float
    stage: int
    name: str
    kind: str
    spans: Sequence[Span]
    shows_kernels: bool = True


@dataclass(frozen=True, repr=False)
class Timeline:
    """The ranks of a pipeline stage are all taken to be as slow as the slowest of them."""

    seconds: float
    stages: int
    parts: Sequence[Part]

    def spans(self) -> Iterator[Span]:
        """Every kernel and collective."""
        for part in self.parts:
            yield from (each._replace(start=part.start + each.start, end=part.start + each.end) for each in part.spans)

    def chrome_trace(self) -> dict[str, object]:
        """In the Trace Event Format: a process for each stage, and a thread for each of its streams.

        Of many microbatches, only the first and the last show their kernels and collectives.
        """
        threads: dict[tuple[int, str], int] = {}
        events: list[dict[str, object]] = []

        def add(start: float, end: float, stage: int, stream: str, name: str, kind: str) -> None:
            place = {"pid": stage, "tid": threads.setdefault((stage, stream), len(threads) + 1)}
            first, last = round(start * 1e9), round(end * 1e9)  # Perfetto refuses slices that overlap by a rounding
            events.append(
                {"ph": "X", "name": name, "cat": kind, "ts": first / 1e3, "dur": (last - first) / 1e3, **place}
            )

        for part in self.parts:
            if part.name:
                add(part.start, part.end, part.stage, "passes", part.name, part.kind)
            for span in part.spans if part.shows_kernels else ():
                add(part.start + span.start, part.start + span.end, *span[2:])
        for stage in range(self.stages):
            events.append({"ph": "M", "name": "process_name", "pid": stage, "args": {"name": f"stage {stage}"}})
        for (stage, stream), thread in threads.items():
            events.append({"ph": "M", "name": "thread_name", "pid": stage, "tid": thread, "args": {"name": stream}})
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write `chrome_trace` as JSON, which Perfetto opens."""
        Path(path).write_text(json.dumps(self.chrome_trace()), "utf-8")

    def __repr__(self) -> str:
        return f"<Timeline of {self.stages} stage{'s' * (self.stages > 1)}, {self.seconds:.3g} s>"
