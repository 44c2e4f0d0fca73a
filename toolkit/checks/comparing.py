"""Compares results element by element, to within rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from toolkit.checks.report import element, number
from toolkit.checks.subject import Arrays
from toolkit.core.apply import watcher
from toolkit.core.planning import Plan
from toolkit.core.tape import setting
from toolkit.dtypes import FLOATS, HALVES, bfloat16, float16, float32, float64
from toolkit.sharding import Replicate

# Relative to each element: two last places of 16 bits, and in the others room for a long sum in another order.
TOLERANCES = {bfloat16: 2**-6, float16: 2**-9, float32: 1e-4, float64: 1e-10}
# Relative to the largest result. A nudge that moves an element further has broken a tie, which is not rounding.
_MAX_NOISE = {bfloat16: 1e-1, float16: 2e-2, float32: 1e-4, float64: 1e-10}
_MAX_DRAWS = 32


class RuleBroken(Exception):
    """What a rule claims has turned out false, before any result could be compared."""


def coarsest(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The least precise floating-point type among some."""
    given = set(dtypes)
    return next((dtype for dtype in TOLERANCES if dtype in given), float64)


@contextlib.contextmanager
def dtypes_used() -> Iterator[set[np.dtype]]:
    """Collects the dtypes of every op that runs, since a function may pass through 16 bits on its way."""
    found: set[np.dtype] = set()

    def note(plan: Plan, *others: Any) -> None:
        found.update(kind.dtype for kind in (*plan.input_types, *plan.output_types) if kind)

    with setting(watcher, note):
        yield found


def epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def underflow(dtype: np.dtype) -> float:
    """What a tiny value may lose: a few steps of float16's subnormals, or all, since kernels flush the others' to 0."""
    info = ml_dtypes.finfo(dtype)
    return 4 * float(info.smallest_subnormal) if dtype == float16 else float(info.smallest_normal)


def magnitude(values: np.ndarray) -> float:
    wide = values.astype(float64)
    return float(np.abs(wide[np.isfinite(wide)]).max(initial=0))


def excess(found: np.ndarray, expected: np.ndarray, precision: np.dtype, noise: Any = 0.0) -> np.ndarray:
    """Each element's error over what is allowed it, so above 1 is wrong. Integers are exact; a NaN equals nothing."""
    if expected.dtype not in FLOATS:
        return np.where(found == expected, 0, np.inf)
    with np.errstate(all="ignore"):
        ours, theirs = found.astype(float64), expected.astype(float64)
        ratio = np.abs(ours - theirs) / (TOLERANCES[precision] * np.abs(theirs) + underflow(precision) + noise)
        return np.where(ours == theirs, 0, np.where(np.isnan(ratio), np.inf, ratio))


def worst(excesses: np.ndarray) -> tuple[int, ...] | None:
    """The element that is furthest off, if any is wrong."""
    return tuple(map(int, np.unravel_index(np.argmax(excesses), excesses.shape))) if np.any(excesses > 1) else None


class Noise:
    """How far rounding may move each element of each result, found by running again on inputs nudged in the last place.

    For an element whose terms cancel, nothing else gives a scale. The runs are made only as they are needed.
    """

    def __init__(self, run: Callable[[Arrays], Arrays], given: Arrays, results: Arrays, precision: np.dtype) -> None:
        self.run, self.given, self.results, self.precision = run, given, results, precision
        self._moved = {name: np.zeros(each.shape) for name, each in results.items() if each.dtype in FLOATS}
        self._generator, self._draws = np.random.default_rng(0), 0
        # The steps in between round too, and 16 bits have little room for that.
        self._last_places, self._margin = (1, 3) if precision in HALVES else (4, 8)
        largest = max(_largest(results), min(_largest(given), 1))  # every result may have cancelled
        self._limit = _MAX_NOISE[precision] * largest

    def excess(self, name: str, found: np.ndarray, expected: np.ndarray, factor: float = 1.0) -> np.ndarray:
        """As `excess`, with `factor` times the noise of the result of that name."""
        if name not in self._moved:
            return excess(found, expected, self.precision)
        while True:
            excesses = excess(found, expected, self.precision, factor * self._so_far(name))
            if self._draws == _MAX_DRAWS or not np.any(excesses > 1):
                return excesses
            self._draw()

    def of(self, name: str, with_jumps: bool = False) -> np.ndarray:
        while self._draws < _MAX_DRAWS:
            self._draw()
        return self._so_far(name, with_jumps)

    def _so_far(self, name: str, with_jumps: bool = False) -> np.ndarray:
        return np.minimum(self._margin * self._moved[name], np.inf if with_jumps else self._limit)

    def _draw(self) -> None:
        self._draws += 1
        # A nudge may leave the op's domain.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            found = self.run(self.nudged())
            for name, moved in self._moved.items():
                np.fmax(moved, np.abs(found[name].astype(float64) - self.results[name].astype(float64)), out=moved)

    def nudged(self, times: int = 1) -> Arrays:
        """The inputs, each element moved at random."""
        found, step = dict(self.given), 1.25 * times * self._last_places * epsilon(self.precision)
        for name, array in self.given.items():
            if array.dtype in FLOATS:
                # Sizes vary too, or a lone element would have only two other values.
                factors = 1 + self._generator.uniform(-step, step, array.shape)
                with np.errstate(over="ignore"):
                    moved = np.asarray(array.astype(float64) * factors).astype(array.dtype)
                found[name] = np.where(np.isfinite(moved), moved, array)
        return found


def _largest(arrays: Mapping[str, np.ndarray]) -> float:
    return max((magnitude(each) for each in arrays.values() if each.dtype in FLOATS), default=0.0)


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
            if first.tobytes() == other.tobytes():
                continue
            if (where := worst(excess(other, first, coarsest([first.dtype])))) is not None:
                axes = zip(spec.mesh.axis_names, spec.placements, strict=True)
                over = ", ".join(axis for axis, placement in axes if placement == Replicate())
                raise RuleBroken(
                    f"the rule of {plan.op.name} says that {name} is replicated over {over}, but its local "
                    f"{element(name, where)} is {number(first[where].item())} on rank {spec.owner(rank)} "
                    f"and {number(other[where].item())} on rank {rank}"
                )
