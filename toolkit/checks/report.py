"""What a check returns."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from toolkit.sharding import Spec


@dataclass(frozen=True, repr=False, eq=False)
class Counterexample:
    """A small case that goes wrong."""

    problem: str
    inputs: Mapping[str, np.ndarray]
    """Global values by name, with the output gradients if the backward pass is at fault."""
    specs: Mapping[str, Spec] = field(default_factory=dict)
    """How they were placed."""
    found: np.ndarray | None = None
    expected: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [self.problem]
        for name, values in self.inputs.items():
            lines.append(f"{name}: {self.specs.get(name, list(values.shape))} = {in_brief(values)}")
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True, repr=False)
class Report:
    """`ok`, or else a `counterexample`. It is true when `ok`, so it can be asserted."""

    summary: str
    trials: int
    counterexample: Counterexample | None = None

    @property
    def ok(self) -> bool:
        return self.counterexample is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.counterexample is None:
            return f"ok: {self.summary}"
        return f"FAILED: {self.summary}\n{textwrap.indent(repr(self.counterexample), '  ')}"


def number(value: Any) -> str:
    return f"{value:.6g}"


def in_brief(values: np.ndarray) -> str:
    """An array on one line."""
    shown = values if values.dtype.kind in "biu" else values.astype(np.float64)
    text = np.array2string(shown, separator=", ", threshold=24, edgeitems=2, formatter={"float_kind": number})
    return " ".join(text.split())


def element(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name
