"""A rule's answer, which explains itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.display import Displayable
from toolkit.sharding.reshard import plan_reshard
from toolkit.sharding.spec import Spec


@dataclass(frozen=True, repr=False)
class RuleResult(Displayable):
    """It unpacks as ``inputs, outputs``: where the inputs must be, and where the outputs then are."""

    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec | None, ...]
    given: tuple[Spec | None, ...]
    """The inputs as they came."""
    notation: str
    reasons: tuple[str, ...]
    """For each input, why it must move; empty if it need not."""
    op: str = "rule"
    names: tuple[str, ...] = ()
    """Those of the op's inputs, then of its outputs."""

    def __iter__(self) -> Iterator[list[Any]]:
        return iter((list(self.inputs), list(self.outputs)))

    def named(self, op: str, names: Sequence[str]) -> RuleResult:
        return dataclasses.replace(self, op=op, names=tuple(names))

    def _shown_notation(self) -> str:
        """Without the terms of absent inputs and outputs."""
        sides = [side.split(",") for side in self.notation.split("->")]
        if list(map(len, sides)) != [len(self.inputs), len(self.outputs)]:
            return self.notation
        return "->".join(
            ",".join(term for term, spec in zip(terms, specs, strict=True) if spec is not None)
            for terms, specs in zip(sides, (self.inputs, self.outputs), strict=True)
        )

    def __repr__(self) -> str:
        """The notation, then a line for each tensor: where it is, and how and why it moves."""
        count = len(self.inputs)
        names = self.names or (
            *(f"input {index}" for index in range(count)),
            *(f"output {index}" for index in range(len(self.outputs))),
        )
        moves = zip(names, self.given, self.inputs, self.reasons, strict=False)
        rows = [(name, _move_in_words(old, new, reason)) for name, old, new, reason in moves if old and new]
        rows += [(f"-> {name}", str(spec)) for name, spec in zip(names[count:], self.outputs, strict=True) if spec]
        mesh = next(spec.mesh for spec in self.inputs if spec)
        width = max(len(name) for name, _ in rows)
        title = f"{self.op}: {self._shown_notation()} on {mesh}" if self.notation else f"{self.op} on {mesh}"
        return "\n".join([title, *(f"  {name:{width}}  {text}" for name, text in rows)])


def explained(
    inputs: Sequence[Spec | None], outputs: Sequence[Spec | None], given: Sequence[Spec | None], reason: str
) -> RuleResult:
    """The answer of a rule that has no notation, and one reason for every move."""
    reasons = tuple(reason if old != new else "" for old, new in zip(given, inputs, strict=True))
    return RuleResult(tuple(inputs), tuple(outputs), tuple(given), "", reasons)


def _move_in_words(old: Spec, new: Spec, reason: str) -> str:
    if old == new:
        return f"{old} stays"
    steps = ", then ".join(f"{step.kind} over {old.mesh.axis_names[step.dim]}" for step in plan_reshard(old, new))
    return f"{old} becomes {new} by {steps}: {reason}"
