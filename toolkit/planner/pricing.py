"""`price`: what a function would cost, read from its trace. Nothing is computed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolkit.comm.ledger import Ledger, entry_for
from toolkit.planner.hardware import Hardware, as_hardware
from toolkit.program.static import trace_once


@dataclass(frozen=True, repr=False)
class Price:
    """Bytes and operations are counted. Times are estimates for `hardware`, with no overlap of the two kinds."""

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
        return self.estimated_compute_seconds + self.estimated_communication_seconds

    def __repr__(self) -> str:
        verdict = f"{'fits' if self.fits else 'does NOT fit'} in {in_units(self.hardware.memory, 'B')}"
        times = self.estimated_seconds, self.estimated_compute_seconds, self.estimated_communication_seconds
        total, compute, communication = (in_units(each, "s") for each in times)
        return (
            "For each device:\n"
            f"  sends     {in_units(self.bytes_per_device, 'B')} in {len(self.ledger.entries):,} collectives\n"
            f"  computes  {in_units(self.flops_per_device, 'FLOP')} of {in_units(self.flops, 'FLOP')}\n"
            f"  holds     {in_units(self.memory_per_device, 'B')}, which {verdict}: "
            f"{in_units(self.state_bytes, 'B')} of state and {in_units(self.working_bytes, 'B')} more at the peak\n"
            f"Estimated time on {self.hardware.name}: {total} ({compute} computing, {communication} communicating)"
        )


def price(function: Callable[..., Any], *args: Any, hardware: Hardware | str = "a100", **kwargs: Any) -> Price:
    """The cost of ``function(*args, **kwargs)``, such as a training step. On `meta`, the model takes no memory.

    The function is traced as by `to_static` and is not run, so it may not read a tensor's value.
    """
    chip = as_hardware(hardware)
    program = trace_once(function, *args, **kwargs).forward
    log = Ledger()
    log.entries += [entry_for(*step.transfer) for step in program.collectives]
    return Price(
        chip,
        log,
        program.flops,
        sum(step.flops_per_device for step in program.steps),
        program.parameter_bytes,
        program.peak_bytes,
        sum(chip.seconds(step) for step in program.steps if not step.collective),
        sum(map(chip.seconds, program.collectives)),
    )


def in_units(value: float, unit: str) -> str:
    """Three digits and a metric prefix: ``1.25 GB``."""
    value = float(f"{value:.3g}")
    prefixes = ["n", "u", "m", ""] if unit == "s" else ["", *"kMGTPEZ"]
    scales = [(1000.0 ** (index - prefixes.index("")), prefix) for index, prefix in enumerate(prefixes)]
    scale, prefix = max((each for each in scales if each[0] <= value), default=(1, ""))
    return f"{value / scale:g} {prefix}{unit}"
