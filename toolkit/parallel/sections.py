"""Cuts the program of one microbatch into what each action of a schedule runs, and what runs once for all."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from toolkit.parallel.shares import SUM, SUM_AHEAD
from toolkit.program.program import Program, Step, Value, present


class Section(NamedTuple):
    kind: str
    """"F", "B" or "W", as in an `Action`."""
    chunk: int
    """Counted through the whole pipeline."""

    @property
    def rank(self) -> tuple[int, int, bool]:
        """One order in which a microbatch can pass through the sections."""
        return (0, self.chunk, False) if self.kind == "F" else (1, -self.chunk, self.kind == "W")


def values_of(step: Step) -> list[Value]:
    return present((*step.inputs, *step.outputs))


def chunk_of(step: Step) -> int:
    """A send belongs to its sender. -1 is every stage."""
    values = present(step.inputs) if step.op in ("send", "broadcast") else values_of(step)
    return max((value.spec.mesh.chunk for value in values), default=-1)


class Sections:
    """Steps are known by their positions in the program."""

    def __init__(self, program: Program, chunks: int, splits_backward: bool) -> None:
        self.program, self.steps, self.chunks = program, program.steps, chunks
        self._needs = _dependencies(self.steps)
        self.keys = self._keys()
        """The names of the random keys."""
        given = self.keys | {each.name for each in program.inputs}
        self.varying = self._downstream(lambda step: any(each.name in given for each in present(step.inputs)))
        self.before = self._hoisted()
        """What runs once, first: the draws of random keys, and the sends of parameters that two stages use."""
        counts = {index for index, step in enumerate(self.steps) if step.op == SUM_AHEAD}
        self.ahead = sorted(self._with_ancestors(counts) - set(self.before))
        """What runs next, for every microbatch: the counts of its labels."""
        self.once = self._late()
        self.section_of = self._assigned(splits_backward)
        self.by_section: dict[Section, list[int]] = collections.defaultdict(list)
        for index, section in sorted(self.section_of.items()):
            self.by_section[section].append(index)
        self._check()

    def _keys(self) -> set[str]:
        keys: set[str] = set()
        for step in self.steps:
            if step.op.startswith("random_key") or any(each.name in keys for each in present(step.inputs)):
                keys.update(
                    each.name for each in present(step.outputs) if each.shape == (2,) and each.dtype.kind == "i"
                )
        return keys

    def _downstream(self, starts: Callable[[Step], bool]) -> set[int]:
        found: set[int] = set()
        for index, step in enumerate(self.steps):
            if starts(step) or not found.isdisjoint(self._needs[index]):
                found.add(index)
        return found

    def _with_ancestors(self, chosen: set[int]) -> set[int]:
        for index in reversed(range(len(self.steps))):
            if index in chosen:
                chosen.update(self._needs[index])
        return chosen

    def _hoisted(self) -> list[int]:
        written = {each.base for step in self.steps for each in step.mutates}
        changing = self.varying | self._downstream(lambda step: any(each.base in written for each in values_of(step)))
        sends = {index for index, step in enumerate(self.steps) if step.op == "send" and index not in changing}
        draws = {index for index, step in enumerate(self.steps) if step.op.startswith("random_key")}
        return sorted(self._with_ancestors(sends | draws))

    def _late(self) -> set[int]:
        """What follows the sums over microbatches, and the constants that only that reads."""
        sums = {index for index, step in enumerate(self.steps) if step.op == SUM}
        late = self._downstream(lambda step: step.op == SUM) - sums
        early = self._with_ancestors(set(range(len(self.steps))) - self._with_ancestors(set(late)) | sums)
        return (self._with_ancestors(set(late)) - early - {*self.before, *self.ahead}) | late

    def _assigned(self, splits_backward: bool) -> dict[int, Section]:
        own = sorted(set(range(len(self.steps))) - self.once - {*self.before, *self.ahead})
        sent_back = {index for index in own if self.steps[index].op == "send" and self.steps[index].phase == "backward"}
        urgent = self._with_ancestors(sent_back)
        found: dict[int, Section] = {}
        for index in own:
            step = self.steps[index]
            kind = "F" if step.phase == "forward" else "W" if splits_backward and index not in urgent else "B"
            if (chunk := chunk_of(step)) >= 0 or self.chunks == 1:
                found[index] = Section(kind, max(chunk, 0))
            else:
                earlier = (found[each] for each in self._needs[index] if each in found)
                found[index] = max(earlier, key=lambda section: section.rank, default=Section("F", 0))
        return found

    def _check(self) -> None:
        for index, later in self.section_of.items():
            for earlier in (self.section_of[each] for each in self._needs[index] if each in self.section_of):
                if earlier.rank > later.rank or (earlier.kind == "W" and earlier != later):
                    raise ValueError(self._out_of_order(index, later.chunk))
        if idle := [chunk for chunk in range(self.chunks) if Section("F", chunk) not in self.by_section]:
            raise ValueError(f"Pipeline: the loss calls no layer of stage {idle[0]}")
        state = {each.base for each in self.program.parameters}
        written = {each.base for index in self.section_of for each in self.steps[index].mutates} & state
        for step in (self.steps[index] for index, section in self.section_of.items() if section.kind != "F"):
            if stale := [
                each.base for each in present(step.inputs) if each.base in written and each not in step.mutates
            ]:
                raise ValueError(f"Pipeline: backward needs {stale[0]}, which the next microbatch changes in place")

    def _out_of_order(self, index: int, chunk: int) -> str:
        read = (each for step in sorted(self._with_ancestors({index})) for each in present(self.steps[step].inputs))
        late = (each for each in read if each in self.program.parameters and each.spec.mesh.chunk > chunk)
        culprit = next((f"{each.name}, which lies on stage {each.spec.mesh.chunk}" for each in late), "a later stage")
        return (
            f"Pipeline: in {self.steps[index].phase}, stage {chunk} depends on {culprit}. If that is used before "
            "the list of layers, make it before the list, or move it: plan={path: tk.parallel.Stage(axis, 0)}"
        )

    def closing(self, order: Sequence[Section]) -> tuple[dict[Section, list[int]], list[int]]:
        """Each section's steps for its last microbatch, with those that run once put in as early as the trace had them.

        `order` is that of the sections' last turns. The second result has what must wait for the end.
        """
        queues: dict[int, collections.deque[list[int]]] = collections.defaultdict(collections.deque)
        late = sorted(self.once | {index for index in self.section_of if self.steps[index].op == SUM})
        for chunk, own in itertools.groupby(sorted(late, key=self._home), self._home):
            runs = itertools.groupby(own, lambda index: self.steps[index].bucket or -1 - index)
            queues[chunk].extend(list(run) for _, run in runs)
        done = {*self.before, *self.ahead}

        def released(chunk: int) -> Iterator[int]:
            queue = queues[chunk]
            while queue and (queue[0][0] in done or (queue[0][0] in self.once and self._is_ready(queue[0], done))):
                run = queue.popleft()
                yield from (index for index in run if index not in done)
                done.update(run)

        found: dict[Section, list[int]] = {}
        for section in order:
            steps = found[section] = []
            for index in self.by_section.get(section, ()):
                steps.append(index)
                done.add(index)
                if self.steps[index].op == SUM:
                    steps += released(self._home(index))
        return found, sorted(self.once - done)

    def _home(self, index: int) -> int:
        return chunk_of(self.steps[index]) if self.chunks > 1 else 0

    def _is_ready(self, run: list[int], done: set[int]) -> bool:
        return all(each in done or each in run for index in run for each in self._needs[index])

    def last_uses(self, late_order: Sequence[int]) -> dict[int, list[str]]:
        """For each step, the names that it frees. `late_order` has the steps that run once, as they run."""
        program = self.program
        hoisted = [each for index in (*self.before, *self.ahead) for each in present(self.steps[index].outputs)]
        needed = {each.name for each in (*program.outputs, *program.parameters, *hoisted)}
        ordered = sorted(self.section_of, key=lambda index: (self.section_of[index].rank, index))
        dead: dict[int, list[str]] = {index: [] for index in (*self.before, *self.ahead)}
        for index in reversed([*ordered, *late_order]):
            # The stages' weight gradients come in no fixed order, so what they all may read stays.
            own = [each.name for each in values_of(self.steps[index]) if self.chunks == 1 or each.spec.mesh.chunk >= 0]
            dead[index] = [name for name in dict.fromkeys(own) if name not in needed]
            needed.update(own)
        return dead


def _dependencies(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the earlier ones that made or wrote what it reads, and those that read what it writes."""
    makers: dict[str, int] = {}
    writers: dict[str, int] = {}
    readers: dict[str, list[int]] = collections.defaultdict(list)
    found = []
    for index, step in enumerate(steps):
        inputs = present(step.inputs)
        needs = {makers[each.name] for each in inputs if each.name in makers}
        needs.update(writers[each.base] for each in inputs if each.base in writers)
        for each in step.mutates:
            needs.update(readers.pop(each.base, ()))
            writers[each.base] = index
        for each in inputs:
            readers[each.base].append(index)
        makers.update((each.name, index) for each in present(step.outputs))
        found.append(needs)
    return found
