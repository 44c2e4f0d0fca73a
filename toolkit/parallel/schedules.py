"""Pipeline schedules, as data: for each stage, the order of its forward and backward passes."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from toolkit.core.arguments import check_integer


class Action(NamedTuple):
    """One pass of one microbatch on one stage."""

    kind: str
    """"F" is forward and "B" backward. If a schedule has "W", that makes the weights' gradients, and "B" the rest."""
    microbatch: int
    chunk: int = 0
    """Which of the stage's runs of layers, if it has several."""

    def __repr__(self) -> str:
        return f"{self.kind}{self.microbatch}" + f".{self.chunk}" * bool(self.chunk)


class Turn(NamedTuple):
    """An action in time."""

    start: float
    end: float
    stage: int
    action: Action


Timing = Callable[[int, Action], float]


class Schedule:
    """For each stage, its actions in order: each an `Action`, or as text such as "F0 F1 B0 B1".

    "F3.1" is microbatch 3 in the stage's second chunk. Each stage needs an F and a B for every microbatch and chunk,
    and a W for all of them or for none. A schedule that would deadlock is refused.
    """

    def __init__(self, stages: Iterable[str | Iterable[Any]], name: str = "custom") -> None:
        if isinstance(stages, str) or not isinstance(stages, Iterable):
            raise TypeError(f"stages: got {stages!r}, wanted a list with the actions of each stage")
        self.name, self.stages = (
            name,
            tuple(tuple(map(_action, each.split() if isinstance(each, str) else each)) for each in stages),
        )
        every = [action for stage in self.stages for action in stage]
        if not every:
            raise ValueError("stages: got no actions")
        self.microbatches = 1 + max(action.microbatch for action in every)
        self.chunks = 1 + max(action.chunk for action in every)
        self.splits_backward = any(action.kind == "W" for action in every)
        self._check_complete()
        self.order = self.timed()
        """Every `Turn`, by its end, if a forward takes 1 and a backward 2 for each stage."""

    def _check_complete(self) -> None:
        kinds = "FBW" if self.splits_backward else "FB"
        for index, stage in enumerate(self.stages):
            counts = collections.Counter(stage)
            if twice := [action for action, count in counts.items() if count > 1]:
                raise ValueError(f"stages: stage {index} has {twice[0]} twice")
            if len(counts) < len(kinds) * self.microbatches * self.chunks:
                wanted = itertools.product(kinds, range(self.microbatches), range(self.chunks))
                raise ValueError(
                    f"stages: stage {index} lacks {next(Action(*each) for each in wanted if each not in counts)}"
                )

    def needs(self, stage: int, action: Action) -> tuple[int, Action] | None:
        """The stage and the action whose result this one waits for."""
        (kind, microbatch, chunk), count = action, len(self.stages)
        place = chunk * count + stage + {"F": -1, "B": 1, "W": 0}[kind]
        if kind == "W" or place == count * self.chunks:
            return stage, Action("B" if kind == "W" else "F", microbatch, chunk)
        return None if place < 0 else (place % count, Action(kind, microbatch, place // count))

    def timed(self, duration: Timing | None = None, arrival: Timing | None = None) -> list[Turn]:
        """Each action starts as soon as its stage is free and its input is ready.

        ``duration(stage, action)`` times it, and `arrival` says when, after its start, its result is at the next stage.
        """
        whole_backward = 1 if self.splits_backward else 2
        duration = duration or (lambda stage, action: whole_backward if action.kind == "B" else 1)
        ends: dict[tuple[int, Action], float] = {}
        turns, done, free = [], [0] * len(self.stages), [0.0] * len(self.stages)
        waiting: dict[tuple[int, Action], int] = {}
        ready = list(range(len(self.stages)))
        while ready:
            stage = ready.pop()
            for action in map(self.stages[stage].__getitem__, range(done[stage], len(self.stages[stage]))):
                if (needed := self.needs(stage, action)) is not None and needed not in ends:
                    if needed[0] != stage:
                        waiting[needed] = stage
                    break
                start = max(free[stage], ends[needed] if needed and needed[0] != stage else 0.0)
                free[stage] = start + duration(stage, action)
                ends[stage, action] = start + arrival(stage, action) if arrival else free[stage]
                turns.append(Turn(start, free[stage], stage, action))
                done[stage] += 1
                if (stage, action) in waiting:
                    ready.append(waiting.pop((stage, action)))
        stuck = [(stage, own[done[stage]]) for stage, own in enumerate(self.stages) if done[stage] < len(own)]
        if stuck:
            waits = ((stage, action, *(self.needs(stage, action) or ())) for stage, action in stuck[:4])
            listing = "; ".join("stage {}'s {} waits for stage {}'s {}".format(*each) for each in waits)
            raise ValueError(f"stages: the schedule would deadlock: {listing}")
        return sorted(turns, key=lambda turn: turn.end)

    @property
    def bubble(self) -> float:
        """The time that a stage is idle, over the time that it works, if all stages are alike."""
        return self.order[-1].end / (3 * self.microbatches * self.chunks) - 1

    @property
    def in_flight(self) -> list[int]:
        """For each stage, the most chunks of microbatches whose activations it holds at once."""
        change = {"F": 1, "B": 0, "W": -1} if self.splits_backward else {"F": 1, "B": -1}
        return [max(itertools.accumulate(change[action.kind] for action in stage)) for stage in self.stages]

    def __repr__(self) -> str:
        lines = (f"  stage {index}: {' '.join(map(repr, stage))}" for index, stage in enumerate(self.stages))
        return "\n".join([f"{self.name}: bubble {self.bubble:.1%}, in flight {self.in_flight}", *lines])


def _action(given: Any) -> Action:
    if isinstance(given, str) and (parts := re.fullmatch(r"([FBW])(\d+)(?:\.(\d+))?,?", given)):
        return Action(parts[1], int(parts[2]), int(parts[3] or 0))
    if not isinstance(given, tuple | list) or len(given) not in (2, 3) or given[0] not in ("F", "B", "W"):
        raise ValueError(f"stages: got the action {given!r}, wanted one such as 'F0', 'B2.1' or ('W', 2, 1)")
    return Action(given[0], *(check_integer("microbatch and chunk", each, least=0) for each in given[1:]))


def _alternating(forwards: Sequence[Action], backwards: Sequence[Action], warm_up: int) -> list[Action]:
    steady = itertools.chain(*zip(forwards[warm_up:], backwards, strict=False))
    return [*forwards[:warm_up], *steady, *backwards[max(len(forwards) - warm_up, 0) :]]


def _passes(kind: str, microbatches: int) -> list[Action]:
    return [Action(kind, index) for index in range(microbatches)]


def _gpipe(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    return _passes("F", microbatches) + _passes("B", microbatches)


def _one_f_one_b(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    return _alternating(_passes("F", microbatches), _passes("B", microbatches), stages - 1 - stage)


def _interleaved(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """Megatron's: microbatches go in rounds of at least `stages`, and a round visits each chunk in turn."""
    count = max(microbatches // stages, 1)
    rounds = [
        range(-(-index * microbatches // count), -(-(index + 1) * microbatches // count)) for index in range(count)
    ]
    forwards = [Action("F", index, chunk) for each in rounds for chunk in range(chunks) for index in each]
    backwards = [Action("B", index, chunks - 1 - chunk) for _, index, chunk in forwards]
    return _alternating(forwards, backwards, (chunks - 1) * len(rounds[0]) + 2 * (stages - 1 - stage))


def _zero_bubble(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """ZB-H1 of Qi et al.: 1F1B, in which stage s puts off each weight gradient by s microbatches, to fill the end."""
    found = []
    for action in _one_f_one_b(stage, stages, microbatches, chunks):
        is_due = action.kind == "B" and action.microbatch >= stage
        found += [action, Action("W", action.microbatch - stage)] if is_due else [action]
    return found + _passes("W", microbatches)[max(microbatches - stage, 0) :]


NAMED = {"gpipe": _gpipe, "1f1b": _one_f_one_b, "interleaved": _interleaved, "zero_bubble": _zero_bubble}


def schedule(name: str, stages: int, microbatches: int, chunks: int | None = None) -> Schedule:
    """ "gpipe", "1f1b", "zero_bubble", or "interleaved", which by default has 2 chunks on each stage."""
    known = name.lower().replace("-", "_") if isinstance(name, str) else None
    if known not in NAMED:
        raise ValueError(f"schedule: got {name!r}, wanted a tk.parallel.Schedule or one of {', '.join(NAMED)}")
    chunks = (2 if known == "interleaved" else 1) if chunks is None else check_integer("chunks", chunks, least=1)
    if chunks > 1 and known != "interleaved":
        raise ValueError(f"chunks: got {chunks}, but {name!r} has one on each stage; 'interleaved' has more")
    return _named(
        known, check_integer("stages", stages, least=1), check_integer("microbatches", microbatches, least=1), chunks
    )


@functools.lru_cache(maxsize=32)
def _named(name: str, stages: int, microbatches: int, chunks: int) -> Schedule:
    return Schedule([NAMED[name](stage, stages, microbatches, chunks) for stage in range(stages)], name)
