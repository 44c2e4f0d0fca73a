"""`price`: what a function would cost, read from its trace. Nothing is computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from toolkit.comm.ledger import Ledger, entry_for
from toolkit.parallel.sections import chunk_of, values_of
from toolkit.planner.hardware import Chip, Hardware, as_hardware
from toolkit.planner.memory import Holdings, bytes_of, on_stage
from toolkit.planner.streams import IDLE, Streams
from toolkit.planner.timeline import COMPUTE, Part, Timeline
from toolkit.program.prefetch import prefetched
from toolkit.program.program import Program, Step
from toolkit.program.static import trace_once


@dataclass(frozen=True, repr=False)
class Price:
    """Bytes and operations are counted. Times are estimates for `hardware`, from a `timeline` of its streams.

    In a pipeline, operations and times are the busiest stage's, and memory is the fullest one's.
    """

    hardware: Hardware
    ledger: Ledger
    flops: int
    """For the global shapes."""
    flops_per_device: int
    state_bytes: int
    """What one device holds between calls: parameters and optimizer state."""
    working_bytes: int
    """The most that it holds besides: activations, gradients and gathered copies, but not the kernels' scratch."""
    estimated_compute_seconds: float
    estimated_communication_seconds: float
    """Of all collectives, whether or not they run beside kernels."""
    timeline: Timeline | None = field(default=None, compare=False)
    waiting_seconds: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For each mesh axis, the time in which no kernel runs because of its collectives; under "idle", the bubble."""
    notes: tuple[str, ...] = ()
    """Settings of the model that cost it dearly."""

    @property
    def bytes_per_device(self) -> int:
        """What one device sends."""
        return self.ledger.bytes_per_device

    @property
    def memory_per_device(self) -> int:
        return self.state_bytes + self.working_bytes

    @property
    def fits(self) -> bool:
        return self.memory_per_device <= self.hardware.memory

    @property
    def estimated_seconds(self) -> float:
        if self.timeline is not None:
            return self.timeline.seconds
        return self.estimated_compute_seconds + self.estimated_communication_seconds

    def __repr__(self) -> str:
        verdict = f"{'fits' if self.fits else 'does NOT fit'} in {in_units(self.hardware.memory, 'B')}"
        times = self.estimated_seconds, self.estimated_compute_seconds, self.estimated_communication_seconds
        total, compute, communication = (in_units(each, "s") for each in times)
        waits = [
            f"{in_units(seconds, 's')} {'for other stages' if cause == IDLE else f'for {cause}'}"
            for cause, seconds in self.waiting_seconds.items()
            if seconds > 1e-4 * times[0]
        ]
        is_plain = abs(times[0] - times[1] - times[2]) <= 1e-3 * times[0]
        return (
            "For each device:\n"
            f"  sends     {in_units(self.bytes_per_device, 'B')} in {len(self.ledger.entries):,} collectives\n"
            f"  computes  {in_units(self.flops_per_device, 'FLOP')} of {in_units(self.flops, 'FLOP')}\n"
            f"  holds     {in_units(self.memory_per_device, 'B')}, which {verdict}: "
            f"{in_units(self.state_bytes, 'B')} of state and {in_units(self.working_bytes, 'B')} more at the peak\n"
            f"Estimated time on {self.hardware.name}: {total} ({compute} computing, {communication} communicating)"
        ) + "".join(
            f"\n  {line}"
            for line in [*([] if is_plain else [f"It waits {', '.join(waits) or 'for nothing'}."]), *self.notes]
        )


def price(function: Callable[..., Any], *args: Any, hardware: Chip = "a100", **kwargs: Any) -> Price:
    """The cost of ``function(*args, **kwargs)``, such as a training step. On `meta`, the model takes no memory.

    The function is traced as by `to_static` and is not run, so it may not read a tensor's value.
    """
    chip = as_hardware(hardware)
    program = trace_once(function, *args, **kwargs).forward
    log, stages = Ledger(), _count_stages(program)
    log.entries += [entry_for(*step.transfer) for step in program.collectives]
    program = overlapped(program)
    streams = Streams(chip, stages).play(program.steps)
    seconds, busiest = streams.finish(), max(range(stages), key=lambda stage: streams.spent[stage][COMPUTE])
    own = [[span for span in streams.spans if span.stage == stage] for stage in range(stages)]
    return Price(
        chip,
        log,
        program.flops,
        sum(
            step.flops_per_device for step in program.steps if chunk_of(step) < 0 or chunk_of(step) % stages == busiest
        ),
        *max((_memory(program, stage, stages) for stage in range(stages)), key=sum),
        streams.spent[busiest].pop(COMPUTE, 0),
        sum(span.end - span.start for span in own[busiest] if span.stream != COMPUTE),
        Timeline(seconds, stages, [Part(0, seconds, stage, "", "", own[stage]) for stage in range(stages)]),
        dict(streams.spent[busiest]),
        notes_on(program.steps),
    )


def overlapped(program: Program) -> Program:
    """As it would run on NCCL."""
    return dataclasses.replace(program, steps=prefetched(program.steps))


def _count_stages(program: Program) -> int:
    staged = (value.spec.mesh for step in program.steps for value in values_of(step) if value.spec.mesh.stage_axis)
    return next((mesh.whole.shape[mesh.dim(mesh.stage_axis or "")] for mesh in staged), 1)


def _memory(program: Program, stage: int, stages: int) -> tuple[int, int]:
    if stages == 1:
        return program.parameter_bytes, program.peak_bytes
    chunks = {
        value.spec.mesh.chunk for step in program.steps for value in values_of(step) if on_stage(value, stage, stages)
    }
    dead = program.last_uses(value.name for value in (*program.inputs, *program.outputs, *program.saved))
    usage = Holdings({value.base for value in program.parameters}).follow(program.steps, dead, chunks)
    return bytes_of(value for value in program.parameters if on_stage(value, stage, stages)), usage.peak


def notes_on(steps: Iterable[Step]) -> tuple[str, ...]:
    """What the rules have said of gathers that a setting forces."""
    causes = {
        "group": "A mixture's `groups` is no multiple of the batch's shards, so devices gather each other's tokens",
        "key-value heads": "The key-value heads do not divide among the devices, so attention gathers its inputs",
    }
    found: dict[str, str] = {}
    for step in steps:
        for word in (word for word in causes if step.collective and step.op == "all_gather" and word in step.reason):
            found.setdefault(word, f"{causes[word]} ({step.reason}).")
    return tuple(found.values())


def in_units(value: float, unit: str) -> str:
    """Three digits and a metric prefix: ``1.25 GB``."""
    value = float(f"{value:.3g}")
    prefixes = ["n", "u", "m", ""] if unit == "s" else ["", *"kMGTPEZ"]
    scales = [(1000.0 ** (index - prefixes.index("")), prefix) for index, prefix in enumerate(prefixes)]
    scale, prefix = max((each for each in scales if each[0] <= value), default=(1, ""))
    return f"{value / scale:g} {prefix}{unit}"
