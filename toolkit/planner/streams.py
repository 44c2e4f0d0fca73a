"""Plays a program's steps on each stage's streams: one that computes, and one for each mesh axis."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence

from toolkit.parallel.sections import chunk_of
from toolkit.parallel.shares import SUM
from toolkit.planner.hardware import Hardware
from toolkit.planner.timeline import COMPUTE, Span
from toolkit.program.program import Step, present

IDLE = "idle"


class Streams:
    """A collective holds up the kernels, unless it is in a bucket: then only those that read its result wait."""

    def __init__(self, hardware: Hardware, stages: int = 1, sums: bool = False) -> None:
        self.hardware, self.stages, self._sums = hardware, stages, sums
        self.free: dict[tuple[int, str], float] = collections.defaultdict(float)
        """When each stream of each stage has done all that it has been given."""
        self.spent: list[collections.Counter[str]] = [collections.Counter() for _ in range(stages)]
        """Each stage's seconds: "compute", "idle", and for each mesh axis those in which it waits for a collective."""
        self.spans: list[Span] = []
        self.last_arrival = 0.0
        """Of what it sent to other stages."""
        self._ready: dict[str, tuple[float, str]] = {}

    def play(self, steps: Iterable[Step], kind: str | None = None) -> Streams:
        for bucket, run in itertools.groupby(steps, lambda step: step.bucket):
            together: dict[object, list[Step]] = {}
            for step in run:
                if bucket is not None:
                    together.setdefault((chunk_of(step), step.mesh_axis, step.collective), []).append(step)
                elif step.collective:
                    self._communicate([step])
                else:
                    self._compute(step, kind or step.phase)
            for same in together.values():
                self._communicate(same)
        return self

    def _stages_of(self, step: Step) -> Sequence[int]:
        return range(self.stages) if (chunk := chunk_of(step)) < 0 else [chunk % self.stages]

    def _inputs_ready(self, steps: Sequence[Step]) -> tuple[float, str]:
        return max(
            (self._ready.get(each.name, (0.0, IDLE)) for step in steps for each in present(step.inputs)),
            default=(0.0, IDLE),
        )

    def wait(self, stage: int, until: float, cause: str) -> None:
        if until > self.free[stage, COMPUTE]:
            self.spent[stage][cause] += until - self.free[stage, COMPUTE]  # type: ignore[assignment]
            self.free[stage, COMPUTE] = until

    def _compute(self, step: Step, kind: str) -> None:
        ready, seconds = (
            self._inputs_ready([step]),
            self._sum_seconds(step) if step.op == SUM else self.hardware.seconds(step),
        )
        if not seconds:
            self._ready.update((each.name, ready) for each in present(step.outputs))
            return
        for stage in self._stages_of(step):
            self.wait(stage, *ready)
            start = self.free[stage, COMPUTE]
            self.free[stage, COMPUTE] = start + seconds
            self.spent[stage][COMPUTE] += seconds  # type: ignore[assignment]
            self.spans.append(Span(start, start + seconds, stage, COMPUTE, step.op, kind))

    def _sum_seconds(self, step: Step) -> float:
        """It reads the term, and reads and writes a sum of at least float32."""
        (term,) = present(step.inputs)
        traffic = term.bytes_per_device * (1 + 2 * max(4 // term.dtype.itemsize, 1))
        return self.hardware.kernel_seconds("other", 0, 1, 0, traffic) if self._sums else 0

    def _communicate(self, steps: Sequence[Step]) -> None:
        first, (ready, _) = steps[0], self._inputs_ready(steps)
        axis, kind, stages = first.mesh_axis or "", first.collective or "", self._stages_of(first)
        mesh = present(first.inputs)[0].spec.mesh.whole
        seconds = self.hardware.collective_seconds(mesh, axis, kind, sum(step.bytes_per_device for step in steps))
        start = max(ready, *(self.free[stage, stream] for stage in stages for stream in (COMPUTE, axis)))
        name = f"{kind} of {len(steps)} tensors" if len(steps) > 1 else kind
        for stage in stages:
            self.free[stage, axis] = start + seconds
            self.spans.append(Span(start, start + seconds, stage, axis, name, "communication"))
            if first.bucket is None:
                self.wait(stage, start + seconds, axis)
        crosses = kind in ("send", "broadcast")
        self.last_arrival = start + seconds if kind == "send" and present(first.inputs)[0].shape else self.last_arrival
        self._ready.update(
            (each.name, (start + seconds, IDLE if crosses else axis))
            for step in steps
            for each in present(step.outputs)
        )

    def finish(self) -> float:
        """Wait for every stream of every stage."""
        end = max(self.free.values(), default=0.0)
        for (stage, stream), until in sorted(self.free.items(), key=lambda pair: pair[1]):
            self.wait(stage, until, stream)
        for stage in range(self.stages):
            self.wait(stage, end, IDLE)
        return end
