"""`Executor`: runs a program's steps in a scope, and frees each value after its last use."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

from toolkit.comm.buckets import Starter, start_now, together
from toolkit.program.program import Program, Step, present
from toolkit.program.scope import Scope

Schedule = list[tuple[bool, list[tuple[Step, list[Any], list[Any], Sequence[str]]]]]
"""Runs of steps, and whether each is a bucket. A step has the names that it reads, writes and frees."""


def schedule_of(steps: Sequence[Step], dead: Sequence[Sequence[str]]) -> Schedule:
    named = (
        (step, [value and value.name for value in step.inputs], [value and value.name for value in step.outputs], names)
        for step, names in zip(steps, dead, strict=True)
    )
    return [(bucket is not None, list(run)) for bucket, run in itertools.groupby(named, lambda each: each[0].bucket)]


def run_schedule(
    schedule: Schedule, values: MutableMapping[Any, Any], perform: Any = None, start: Starter = start_now
) -> None:
    """``perform(step, inputs)``, if given, is called in place of each step's own `run`."""
    for is_bucket, run in schedule:
        with together(start) if is_bucket else contextlib.nullcontext():
            for step, inputs, outputs, dead in run:
                tensors = [name and values[name] for name in inputs]
                values.update(zip(outputs, perform(step, tensors) if perform else step.run(*tensors), strict=True))
                for name in dead:
                    values[name] = None
    values.pop(None, None)


class Executor:
    """With `saves`, it leaves in the scope what a later backward reads. The outputs always stay."""

    def __init__(self, program: Program, saves: bool) -> None:
        saved = (*program.saved, *program.restored, *program.parameters) if saves else ()
        self.kept = list(dict.fromkeys(value.name for value in (*program.outputs, *saved)))
        self.schedule = schedule_of(program.steps, program.last_uses(self.kept))
        self.written = {value.base for step in program.steps for value in present(step.mutates)}
        """The names of the memory that it writes in place."""
        self.graphs: weakref.WeakKeyDictionary[Scope, dict[int, Any]] = weakref.WeakKeyDictionary()
        """For each scope and dispatch key: None once warmed up, then the captured graph."""

    def run(self, values: dict[Any, Any]) -> None:
        run_schedule(self.schedule, values)


class ExecutorCache:
    """One executor for each program and place. It goes, with its graphs, when the program does."""

    def __init__(self) -> None:
        self._executors: weakref.WeakKeyDictionary[Program, dict[Hashable, Executor]] = weakref.WeakKeyDictionary()

    def get(self, program: Program, place_hash_key: Hashable, saves: bool = False) -> Executor:
        executors = self._executors.setdefault(program, {})
        if (place_hash_key, saves) not in executors:
            executors[place_hash_key, saves] = Executor(program, saves)
        return executors[place_hash_key, saves]

    def clear(self) -> None:
        self._executors.clear()

    def __len__(self) -> int:
        return sum(map(len, self._executors.values()))


executor_cache = ExecutorCache()
