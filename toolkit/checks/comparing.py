"""Compares results to within rounding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from toolkit.checks.report import element, number
from toolkit.core.planning import Plan
from toolkit.devices.dtypes import FLOATS, bfloat16, float16, float32, float64
from toolkit.sharding import Replicate

# Relative to a result's largest magnitude. Partial shares are several times that, and round accordingly.
TOLERANCES = {bfloat16: 1e-1, float16: 2e-2, float32: 1e-4, float64: 1e-10}


class ReplicasDiffer(Exception):
    pass


def coarsest(arrays: Iterable[Any]) -> np.dtype:
    """The least precise floating-point type among some arrays."""
    dtypes = {array.dtype for array in arrays}
    return next((dtype for dtype in TOLERANCES if dtype in dtypes), float64)


def magnitude(values: np.ndarray) -> float:
    wide = values.astype(float64)
    return float(np.abs(wide[np.isfinite(wide)]).max(initial=0))


def worst_difference(found: np.ndarray, expected: np.ndarray, allowed: float) -> tuple[int, ...] | None:
    """Where two arrays differ most, if by more than `allowed`. Integers must be equal, and a NaN equals nothing."""
    if expected.dtype in FLOATS:
        with np.errstate(invalid="ignore"):
            errors = np.where(found == expected, 0, np.abs(found.astype(float64) - expected.astype(float64)))
    else:
        errors, allowed = np.asarray(found != expected), 0
    return None if np.all(errors <= allowed) else tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))


def compare_replicas(plan: Plan, inputs: Any, attrs: Any, made: Sequence[Sequence[Any]]) -> None:
    """A tensor keeps only the first of its replicas, so the others are compared with it before they are dropped."""
    for index, (name, spec) in enumerate(zip(plan.op.outputs, plan.placed.outputs, strict=True)):
        if spec is None:
            continue
        for run, outputs in zip(plan.runs, made, strict=True):
            rank, kept = run.context.rank, made[plan.output_runs[index][run.piece_index]]
            if kept is outputs:
                continue
            first, other = (plan.device.download(each[index]) for each in (kept, outputs))
            where = worst_difference(other, first, TOLERANCES[coarsest([first])] * magnitude(first))
            if where is not None and first.tobytes() != other.tobytes():
                axes = zip(spec.mesh.axis_names, spec.placements, strict=True)
                over = ", ".join(axis for axis, placement in axes if placement == Replicate())
                raise ReplicasDiffer(
                    f"the rule of {plan.op.name} says that {name} is replicated over {over}, but its local "
                    f"{element(name, where)} is {number(first[where].item())} on rank {spec.owner(rank)} "
                    f"and {number(other[where].item())} on rank {rank}"
                )
