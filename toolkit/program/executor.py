"""`Executor`: runs a program's steps in a scope, and frees each value after its last use."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from toolkit.program.program import Program, present
from toolkit.program.scope import Scope


class Executor:
    """With `saves`, it leaves in the scope what a later backward reads. The outputs always stay."""

    def __init__(self, program: Program, saves: bool) -> None:
        saved = (*program.saved, *program.restored, *program.parameters) if saves else ()
        self.kept = list(dict.fromkeys(value.name for value in (*program.outputs, *saved)))
        self.schedule = [
            (
                step,
                [value and value.name for value in step.inputs],
                [value and value.name for value in step.outputs],
                dead,
            )
            for step, dead in zip(program.steps, program.last_uses(self.kept), strict=True)
        ]
        self.written = {value.base for step in program.steps for value in present(step.mutates)}
        """The names of the memory that it writes in place."""
        self.graphs: weakref.WeakKeyDictionary[Scope, dict[int, Any]] = weakref.WeakKeyDictionary()
        """For each scope and dispatch key: None once warmed up, then the captured graph."""

    def run(self, values: dict[Any, Any], perform: Any = None) -> None:
        """``perform(step, inputs)``, if given, is called in place of each step's own `run`."""
        for step, inputs, outputs, dead in self.schedule:
            tensors = [name and values[name] for name in inputs]
            values.update(zip(outputs, perform(step, tensors) if perform else step.run(*tensors), strict=True))
            for name in dead:
                values[name] = None
        values.pop(None, None)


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
