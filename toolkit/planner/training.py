"""`price_training`: one optimizer step. One microbatch is traced, and its passes are laid out by the schedule."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolkit.comm.ledger import Entry, Ledger, entry_for
from toolkit.core.arguments import check_integer
from toolkit.core.tape import grad_enabled, setting
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype
from toolkit.nn.module import Module
from toolkit.nn.optimizers import AdamW
from toolkit.parallel.pipeline import Pipeline
from toolkit.parallel.pipeline_run import Unrolled
from toolkit.parallel.schedules import Action, Schedule, Turn
from toolkit.parallel.sections import Section, chunk_of
from toolkit.parallel.shares import SUM
from toolkit.planner.hardware import Chip, Hardware, as_hardware
from toolkit.planner.memory import Holdings, Usage, bytes_of, on_stage
from toolkit.planner.pricing import Price, notes_on, overlapped
from toolkit.planner.streams import IDLE, Streams
from toolkit.planner.timeline import COMPUTE, Part, Timeline
from toolkit.planner.twins import Workload, shaped, twin_of, workload_of
from toolkit.program.program import Program, Step, present
from toolkit.program.static import trace_once
from toolkit.program.wrapper import unwrapped

KINDS = {"F": "forward", "B": "backward", "W": "weights"}
MAX_TURNS_IN_DETAIL = 256


def price_training(
    model: Module,
    batch: int,
    length: int | None = None,
    microbatches: int = 1,
    hardware: Chip = "a100",
    *,
    schedule: str | Schedule = "1f1b",
    chunks: int | None = None,
    reduce_each: bool = False,
    inputs: Sequence[Any] | None = None,
    loss: Callable[..., Tensor] | None = None,
) -> Price:
    """The `Price` of one AdamW step of a model, parallelized or not, on `batch` sequences in all.

    The step is a `tk.parallel.Pipeline` with these arguments, traced on a copy of the model that holds no data.
    For a model that takes neither ids nor a first `Linear`'s vectors, `inputs` has examples of a step's arguments.
    """
    if not isinstance(unwrapped(model), Module):
        raise TypeError(f"model: got {type(model).__name__}, wanted a tk.nn.Module; for a function, use tk.price")
    chip, twin = as_hardware(hardware), twin_of(unwrapped(model))
    workload = workload_of(twin, length, inputs, loss)
    step = Pipeline(twin, microbatches, schedule, loss=workload.loss, chunks=chunks, reduce_each=reduce_each)
    return price_pipeline(step, workload, check_integer("batch", batch, least=1), chip)


def price_pipeline(step: Pipeline, workload: Workload, batch: int, hardware: Hardware) -> Price:
    """Its model is on `meta`."""
    if batch % step.microbatches:
        raise ValueError(f"batch: got {batch}, wanted a multiple of microbatches = {step.microbatches}")
    examples = workload.batch(batch // step.microbatches)
    with setting(grad_enabled, True):
        trace = trace_once(step._function, *examples)
    unrolled = Unrolled(overlapped(trace.forward), step.schedule)
    return _TrainingStep(unrolled, step.model, hardware).price()


def _update_of(model: Module) -> Program:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = AdamW(model.parameters())

    def update(grads: list[Tensor]) -> None:
        for parameter, grad in zip(trained, grads, strict=True):
            parameter.grad = grad
        optimizer.step()

    return trace_once(update, [shaped(each.spec, each.dtype) for each in trained]).forward


class _Pass(NamedTuple):
    """What one list of steps costs a stage, from the moment that it starts."""

    streams: Streams
    seconds: float
    usage: Usage
    entries: list[Entry]
    flops: int
    flops_per_device: int
    communication: dict[str, float]


class _TrainingStep:
    def __init__(self, unrolled: Unrolled, model: Module, hardware: Hardware) -> None:
        self.unrolled, self.update, self.hardware, self.schedule = (
            unrolled,
            _update_of(model),
            hardware,
            unrolled.schedule,
        )
        others = dict.fromkeys(slot.tensor for slot in model._slots() if not slot.tensor.requires_grad)
        self.untrained = [
            (each.spec.mesh.chunk, math.prod(each.spec.region(0)[1]) * each.dtype.itemsize) for each in others
        ]
        self.stages, self.steps, sections = len(self.schedule.stages), unrolled.program.steps, unrolled.sections
        self.has_sums = self.schedule.microbatches > 1
        self.hoisted = [each for index in sections.before for each in present(self.steps[index].outputs)]
        in_order = sorted(unrolled.closing, key=lambda section: section.rank)
        self.usual: dict[Section, _Pass] = {}
        self.closing: dict[Section, _Pass] = {}
        for passes, lists in (self.usual, sections.by_section), (self.closing, unrolled.closing):
            holdings = Holdings({value.base for value in (*unrolled.program.parameters, *self.hoisted)})
            for section in in_order if self.has_sums or passes is self.closing else ():
                passes[section] = self._pass(
                    lists[section], section.chunk, KINDS[section.kind], holdings, passes is self.closing
                )

    def _pass(self, indices: list[int], chunk: int, kind: str, holdings: Holdings, is_closing: bool) -> _Pass:
        steps = [self.steps[index] for index in indices]
        # Before the last microbatch, a sum's result is not made; at the last, it takes the place of the sum.
        dead = [
            [
                *self.unrolled.dead[index],
                *(each.name for each in present(step.outputs) if step.op == SUM and not is_closing),
            ]
            for index, step in zip(indices, steps, strict=True)
        ]
        usage = holdings.follow(steps, dead, (chunk, -1) if self.unrolled.sections.chunks == 1 else (chunk,))
        if is_closing and self.has_sums:
            usage = Usage(
                self.usual[self.unrolled.sections.section_of[indices[0]]].usage.peak if indices else 0,
                usage.kept - self._sum_bytes(steps),
            )
        return self._timed(steps, chunk % self.stages, kind, usage)

    def _timed(self, steps: Sequence[Step], stage: int, kind: str, usage: Usage) -> _Pass:
        streams = Streams(self.hardware, 1, self.has_sums).play(steps, kind)
        streams.spans = [span._replace(stage=stage) for span in streams.spans]
        communication: collections.Counter[str] = collections.Counter()
        for span in (span for span in streams.spans if span.stream != COMPUTE):
            communication[span.stream] += span.end - span.start  # type: ignore[assignment]
        entries = [entry_for(*step.transfer) for step in steps if step.collective]
        flops = sum(step.flops for step in steps), sum(step.flops_per_device for step in steps)
        return _Pass(streams, streams.free[0, COMPUTE], usage, entries, *flops, dict(communication))

    @staticmethod
    def _sum_bytes(steps: Sequence[Step]) -> int:
        terms = (each for step in steps if step.op == SUM for each in present(step.inputs))
        return sum(each.bytes_per_device // each.dtype.itemsize * compute_dtype(each.dtype).itemsize for each in terms)

    def _pass_of(self, stage: int, action: Action) -> _Pass:
        section = self.unrolled.section(Turn(0, 0, stage, action))
        return (self.closing if self.unrolled.last_turns[section].action == action else self.usual)[section]

    def _own(self, steps: Sequence[Step], stage: int) -> list[Step]:
        return [step for step in steps if chunk_of(step) < 0 or chunk_of(step) % self.stages == stage]

    def price(self) -> Price:
        pass_of = functools.cache(self._pass_of)
        turns = self.schedule.timed(
            lambda *turn: pass_of(*turn).seconds, lambda *turn: pass_of(*turn).streams.last_arrival
        )
        before, after = (
            [self.steps[index] for index in indices] for indices in (self.unrolled.sections.before, self.unrolled.after)
        )
        by_stage: list[list[Turn]] = [[] for _ in range(self.stages)]
        for turn in turns:
            by_stage[turn.stage].append(turn)
        stages = [
            self._stage(stage, [(turn, pass_of(stage, turn.action)) for turn in own], before, after)
            for stage, own in enumerate(by_stage)
        ]
        seconds = max(each.parts[-1].end for each in stages)
        busiest, fullest = (
            max(stages, key=lambda each: each.spent[COMPUTE]),
            max(stages, key=lambda each: sum(each.memory)),
        )
        busiest.spent[IDLE] += seconds - sum(busiest.spent.values())
        log, once = Ledger(), [*before, *after, *self.update.steps]
        log.entries += [entry_for(*step.transfer) for step in before if step.collective]
        ahead = [self.steps[index] for index in self.unrolled.sections.ahead]
        log.entries += [entry_for(*step.transfer) for step in ahead if step.collective] * self.schedule.microbatches
        for turn in self.schedule.order:
            log.entries += pass_of(turn.stage, turn.action).entries
        log.entries += [entry_for(*step.transfer) for step in once[len(before) :] if step.collective]
        return Price(
            self.hardware,
            log,
            sum(pass_of(turn.stage, turn.action).flops for turn in turns) + sum(step.flops for step in once),
            busiest.flops,
            *fullest.memory,
            busiest.spent.pop(COMPUTE),
            busiest.communication,
            Timeline(seconds, self.stages, [part for each in stages for part in each.parts]),
            dict(busiest.spent),
            notes_on(self.steps),
        )

    def _stage(self, stage: int, turns: list[tuple[Turn, _Pass]], before: list[Step], after: list[Step]) -> _Stage:
        spent: dict[str, float] = collections.defaultdict(float)
        busy_until: dict[str, float] = collections.defaultdict(float)
        parts, last = [], self.schedule.microbatches - 1
        held = peak = self.has_sums * self._sum_bytes(self._own(self.steps, stage))
        hoisted = bytes_of(each for each in self.hoisted if on_stage(each, stage, self.stages))
        for turn, own in turns:
            is_shown = turn.action.microbatch in (0, last) or len(self.schedule.order) <= MAX_TURNS_IN_DETAIL
            parts.append(
                Part(
                    turn.start, turn.end, stage, repr(turn.action), KINDS[turn.action.kind], own.streams.spans, is_shown
                )
            )
            peak, held = max(peak, held + own.usage.peak), held + own.usage.kept
            for cause, waited in own.streams.spent[0].items():
                spent[cause] += waited
            for axis, seconds in own.communication.items():  # what is still in flight queues behind the earlier passes'
                busy_until[axis] = max(turn.start + own.streams.free[0, axis], busy_until[axis] + seconds)
        end = turns[-1][0].end
        for axis, until in sorted(busy_until.items(), key=lambda pair: pair[1]):
            spent[axis] += max(until - end, 0)
            end = max(end, until)
        update = self._timed(self._own([*after, *self.update.steps], stage), stage, "optimizer", Usage(0, 0))
        parts.append(Part(end, end + update.streams.finish(), stage, "update", "optimizer", update.streams.spans))
        for cause, seconds in update.streams.spent[0].items():
            spent[cause] += seconds
        state = bytes_of(each for each in self.update.parameters if on_stage(each, stage, self.stages))
        state += sum(size for chunk, size in self.untrained if chunk < 0 or chunk % self.stages == stage)
        passes = [*(own for _, own in turns), update]
        return _Stage(
            parts,
            spent,
            (state, peak + hoisted),
            sum(each.flops_per_device for each in passes),
            sum(sum(each.communication.values()) for each in passes),
        )


class _Stage(NamedTuple):
    parts: list[Part]
    spent: dict[str, float]
    memory: tuple[int, int]
    flops: int
    communication: float
