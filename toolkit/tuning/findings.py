"""What the trials of one family come to: a ranking for each kind of call, and a table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from toolkit.core.rankings import Rankings
from toolkit.tuning.child import PEER

MIN_SPEEDUP = 1.02
"""A smaller gain may be noise, and is not worth another kernel to compile."""
HEADING = (
    "| kind of call | sample | default, ms | chosen | ms | TFLOP/s | PyTorch, ms | speed against PyTorch |\n"
    "|---|---|--:|---|--:|--:|--:|--:|"
)


class Timing(NamedTuple):
    kind: str
    sample: str
    flops: int
    seconds: dict[str, float]


@dataclass
class Findings:
    family: str
    default: str
    rivals: list[str]
    timings: list[Timing] = field(default_factory=list)
    tried: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)
    """The first of each variant. A rival that fails on one sample is trusted with none."""
    notes: list[str] = field(default_factory=list)
    is_tested: bool = True
    """False once a test has been lost, so that the rivals cannot be said to have passed it."""

    @property
    def survivors(self) -> list[str]:
        return [name for name in self.rivals if name not in self.failures] if self.is_tested else []

    def rankings(self) -> Rankings:
        """By the geometric mean over a kind's samples. A rival must have been timed on them all."""
        by_kind = defaultdict(list)
        for timing in self.timings:
            by_kind[timing.kind].append(timing.seconds)
        found = {}
        for kind, races in by_kind.items():
            speedups = {
                name: math.prod(race[self.default] / race[name] for race in races) ** (1 / len(races))
                for name in self.survivors
                if all(name in race for race in races)
            }
            faster = [name for name, speedup in speedups.items() if speedup >= MIN_SPEEDUP]
            found[kind] = sorted(faster, key=speedups.__getitem__, reverse=True)
        return found

    def _rows(self) -> Iterator[str]:
        rankings = self.rankings()
        for kind, sample, flops, seconds in self.timings:
            chosen = [*rankings[kind], self.default][0]
            rate = f"{flops / seconds[chosen] / 1e12:,.1f}" if flops else ""
            peer = f"{1e3 * seconds[PEER]:.3f} | {seconds[PEER] / seconds[chosen]:.2f}x" if PEER in seconds else " | "
            ours = f"{1e3 * seconds[self.default]:.3f} | {chosen} | {1e3 * seconds[chosen]:.3f} | {rate}"
            yield f"| {kind} | {sample} | {ours} | {peer} |"

    def __str__(self) -> str:
        """Markdown."""
        passed = [name for name in self.survivors if name in self.tried]
        untried = [name for name in self.survivors if name not in self.tried]
        remarks = [f"FAILED: {name}, {reason}" for name, reason in self.failures.items()] + self.notes
        if not self.is_tested:
            remarks.append("Without that test, no other variant is used.")
        if passed:
            remarks.append(f"Passed: {', '.join(passed)}.")
        if untried:
            remarks.append(f"Supporting no sample on this card: {', '.join(untried)}.")
        table = "\n".join([HEADING, *self._rows()]) if self.timings else ""
        return "\n\n".join(filter(None, [f"### {self.family}", table, "\n".join(f"- {each}" for each in remarks)]))
