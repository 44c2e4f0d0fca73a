"""Counts what one device holds as steps go by."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from toolkit.program.program import Step, Value, present


class Usage(NamedTuple):
    """In bytes, beyond what was held before."""

    peak: int
    kept: int


def on_stage(value: Value, stage: int, stages: int) -> bool:
    return value.spec.mesh.chunk < 0 or value.spec.mesh.chunk % stages == stage


def bytes_of(values: Iterable[Value]) -> int:
    return sum({value.base: value.bytes_per_device for value in values}.values())


class Holdings:
    """A value counts from the first step that touches it, so one that is sent counts on the stage that reads it."""

    def __init__(self, state: Container[str]) -> None:
        self._state = state
        self._names: dict[str, set[str]] = {}
        self._values: dict[str, Value] = {}

    def follow(self, steps: Sequence[Step], dead: Sequence[Sequence[str]], counts: Container[int]) -> Usage:
        """Only the values on the chunks in `counts` are counted."""
        total = peak = 0
        for step, names in zip(steps, dead, strict=True):
            for value in present((*step.inputs, *step.outputs)):
                if value.spec.mesh.chunk in counts and value.base not in self._state:
                    total += 0 if self._names.get(value.base) else value.bytes_per_device
                    self._names.setdefault(value.base, set()).add(value.name)
                    self._values[value.name] = value
            peak = max(peak, total)
            for value in (self._values.pop(name) for name in names if name in self._values):
                self._names[value.base].remove(value.name)
                total -= 0 if self._names[value.base] else value.bytes_per_device
        return Usage(peak, total)
