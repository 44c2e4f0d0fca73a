"""Runs the sections of a traced microbatch in a schedule's order.

Every rank walks the same order, and computes only its own stage's part; so sends and receives cannot cross.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

from toolkit.core.apply import execute
from toolkit.core.local_sums import new_sum, rounded
from toolkit.core.tape import no_grad, phase, setting
from toolkit.core.tensor import Tensor
from toolkit.ops.memory.op import accumulate
from toolkit.parallel.schedules import Schedule, Turn
from toolkit.parallel.sections import Section, Sections
from toolkit.parallel.shares import SUM, SUM_AHEAD
from toolkit.parallel.shifting import is_random, shifted
from toolkit.program.executor import run_schedule, schedule_of
from toolkit.program.program import Program, Step, present


class Unrolled:
    """The steps of each turn of a schedule."""

    def __init__(self, program: Program, schedule: Schedule) -> None:
        self.program, self.schedule = program, schedule
        self.sections = sections = Sections(program, len(schedule.stages) * schedule.chunks, schedule.splits_backward)
        self.last_turns = {self.section(turn): turn for turn in schedule.order}
        self.closing, self.after = sections.closing(
            sorted(self.last_turns, key=lambda each: self.last_turns[each][1:3])
        )
        late = [index for steps in self.closing.values() for index in steps if index in sections.once]
        self.dead = sections.last_uses([*late, *self.after])
        self._random = {id(step) for step in program.steps if is_random(step, sections.keys)}
        self._plans: dict[tuple[int, int], Any] = {}
        self._schedules: dict[int, Any] = {}

    def section(self, turn: Turn) -> Section:
        return Section(turn.action.kind, turn.action.chunk * len(self.schedule.stages) + turn.stage)

    def steps_of(self, turn: Turn) -> list[int]:
        section = self.section(turn)
        return self.closing[section] if turn is self.last_turns[section] else self.sections.by_section[section]

    def run(self, parameters: Sequence[Tensor], batches: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        """The program's outputs for each microbatch. Those that were summed over them are the same in all."""
        program = self.program
        sums: dict[int, Tensor] = {}
        shared: dict[Any, Any] = {value.name: each for value, each in zip(program.parameters, parameters, strict=True)}
        late = [
            program.steps[index]
            for index in range(len(program.steps))
            if index in self.sections.once or program.steps[index].op in (SUM, SUM_AHEAD)
        ]
        late_names = {value.name for step in late for value in present(step.outputs)}
        output_names = {value.name for value in program.outputs}
        values: list[dict[Any, Any]] = [
            {value.name: each for value, each in zip(program.inputs, batch, strict=True)} for batch in batches
        ]
        turns_left = collections.Counter(turn.action.microbatch for turn in self.schedule.order)
        with no_grad():
            self._run(self.sections.before, shared, _in_its_phase)
            for microbatch, own_values in enumerate(values):
                perform = functools.partial(self._perform, sums, microbatch, own_values is values[-1])
                self._run(self.sections.ahead, _Values(own_values, shared, late_names), perform)
            for turn in self.schedule.order:
                microbatch, is_last = turn.action.microbatch, turn is self.last_turns[self.section(turn)]
                own = _Values(values[microbatch], shared, late_names)
                self._run(self.steps_of(turn), own, functools.partial(self._perform, sums, microbatch, is_last))
                turns_left[microbatch] -= 1
                if not turns_left[microbatch]:
                    values[microbatch] = {
                        name: each for name, each in values[microbatch].items() if name in output_names
                    }
            self._run(self.after, shared, _in_its_phase)
        return [[_Values(own, shared, late_names)[value.name] for value in program.outputs] for own in values]

    def _run(self, indices: list[int], values: Any, perform: Any) -> None:
        if id(indices) not in self._schedules:
            steps = [self.program.steps[index] for index in indices]
            self._schedules[id(indices)] = schedule_of(steps, [self.dead[index] for index in indices])
        run_schedule(self._schedules[id(indices)], values, perform)

    def _perform(self, sums: dict[int, Tensor], microbatch: int, is_last: bool, step: Step, inputs: list[Any]) -> Any:
        count = self.schedule.microbatches
        if count == 1 or (step.op not in (SUM, SUM_AHEAD) and id(step) not in self._random):
            return _in_its_phase(step, inputs)
        with setting(phase, step.phase):
            if step.op in (SUM, SUM_AHEAD):
                if id(step) not in sums:
                    sums[id(step)] = new_sum(inputs[0])
                accumulate(sums[id(step)], inputs[0])
                return [rounded(sums.pop(id(step)), inputs[0].dtype) if is_last else None]
            if (key := (id(step), microbatch)) not in self._plans:
                self._plans[key] = shifted(step, self.sections.keys, microbatch, count)
            return execute(self._plans[key], inputs, dict(step.attrs))


def _in_its_phase(step: Step, inputs: list[Any]) -> Any:
    token = phase.set(step.phase)  # for an enclosing trace
    try:
        return step.run(*inputs)
    finally:
        phase.reset(token)


class _Values(collections.ChainMap[Any, Any]):
    """One microbatch's values, before those that all share."""

    def __init__(self, own: dict[Any, Any], shared: dict[Any, Any], shared_names: set[str]) -> None:
        super().__init__(own, shared)
        self._shared_names = shared_names

    def __setitem__(self, name: Any, value: Any) -> None:
        self.maps[name in self._shared_names][name] = value
