"""`check_grad`: does a hand-written backward agree with finite differences?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from toolkit.checks.comparing import coarsest, magnitude
from toolkit.checks.report import Counterexample, Report, element, number
from toolkit.checks.subject import Arrays, Cuts, Subject, output_gradients, shorter_cuts
from toolkit.core.arguments import check_integer
from toolkit.core.creation import tensor
from toolkit.core.tape import no_grad
from toolkit.devices.dtypes import FLOATS, bfloat16, float16, float32, float64

# For each precision, the step and the difference that is let pass, relative to the value and to the largest gradient.
_STEPS = {float64: 1e-6, float32: 4e-3, float16: 6e-2, bfloat16: 1.2e-1}
_TOLERANCES = {float64: 1e-6, float32: 2e-3, float16: 5e-2, bfloat16: 1.5e-1}
_ROUNDINGS_OF_NOISE = 4
_DIRECTIONS = 3


def check_grad(op: Any, *examples: Any, samples: int = 100, device: str | None = None, **attrs: Any) -> Report:
    """Compare the backward of an `Op`, an op's name or a function of tensors with central differences.

    It runs in float64 where the op accepts that. Each input has up to `samples` elements checked singly; a larger one
    is also checked whole, along random directions. An element at a kink or a jump is left out, and counted.
    Floating-point examples get gradients; if some are tensors that require one, only those do.
    """
    check_integer("samples", samples, least=1)
    subject = Subject(op, examples, attrs, device)
    if not subject.differentiated:
        raise ValueError(f"{subject.name}: it has no gradient to check: no input is floating-point, or it writes one")
    check = _in_most_precision(subject, samples)
    failure = check.first_failure()
    if failure is not None:
        summary = f"the backward of {subject.name} differs from finite differences. The smallest case found:"
        return Report(summary, check.compared, _shrunk(subject, samples, failure))
    if check.at_kinks > check.compared or not check.compared:
        raise ValueError(f"{subject.name}: most examples lie at a kink or a jump, or are empty; wanted smooth ones")
    skipped = f"; {check.at_kinks} more lay at a kink or a jump" if check.at_kinks else ""
    summary = (
        f"the backward of {subject.name} matches finite differences for {', '.join(subject.differentiated)}.\n"
        f"  {check.compared:,} slopes in {check.precision}, to {check.tolerance:.0e} of the largest gradient{skipped}"
    )
    return Report(summary, check.compared)


def _in_most_precision(subject: Subject, samples: int) -> _GradientCheck:
    own = subject.examples
    for dtype in (float64, float32):
        subject.examples = {name: each.astype(dtype) if each.dtype in FLOATS else each for name, each in own.items()}
        try:
            return _GradientCheck(subject, subject.examples, samples)
        except Exception:  # if the dtype was not the reason, the examples raise it again below
            continue
    subject.examples = own
    return _GradientCheck(subject, own, samples)


def _shrunk(subject: Subject, samples: int, failure: Counterexample) -> Counterexample:
    def attempt(cuts: Cuts) -> Counterexample | None:
        arrays = subject.cut(cuts)
        try:
            return _GradientCheck(subject, arrays, samples).first_failure() if arrays else None
        except Exception:  # the op does not accept the examples cut like that
            return None

    cuts: Cuts = ()
    while smaller := next(((each, found) for each in shorter_cuts(subject, cuts) if (found := attempt(each))), None):
        cuts, failure = smaller
    return failure


class _Slope(NamedTuple):
    """Of the sum of the outputs times their gradients."""

    value: float
    noise: float
    kink: float
    """How much the slopes on the two sides differ."""


class _GradientCheck:
    def __init__(self, subject: Subject, arrays: Arrays, samples: int) -> None:
        self.subject, self.arrays, self.samples = subject, arrays, samples
        inputs = subject.leaves(arrays)
        with subject.running():
            outputs = subject.forward(inputs)
            self.seeds = output_gradients(outputs)
            if not self.seeds:
                raise ValueError(f"{subject.name}: none of its outputs has a gradient")
            grads = {name: tensor(seed, device=subject.device) for name, seed in self.seeds.items()}
            self.gradients = subject.backward(inputs, outputs, grads)
        self.centre = self._terms(arrays)
        if not np.isfinite(self.centre).all():
            raise ValueError(f"{subject.name}: the examples give a NaN or an infinity; wanted finite outputs")
        self.precision = coarsest([*self.seeds.values(), *self.gradients.values()])
        self.tolerance = _TOLERANCES[self.precision]
        self.compared = self.at_kinks = 0

    def _terms(self, arrays: Arrays) -> np.ndarray:
        inputs = self.subject.leaves(arrays)
        with self.subject.running(), no_grad():
            outputs = self.subject.forward(inputs)
        products = (outputs[name].numpy().astype(float64) * seed.astype(float64) for name, seed in self.seeds.items())
        return np.concatenate([np.ravel(each) for each in products])

    def first_failure(self) -> Counterexample | None:
        for name, gradient in self.gradients.items():
            found = gradient.astype(float64)
            for label, direction in self._directions(name, found):
                claimed = float(np.sum(found[direction != 0] * direction[direction != 0]))
                slope = self._slope(name, direction, _STEPS[self.precision])
                allowed = self.tolerance * max(magnitude(found), abs(slope.value)) + slope.noise
                # At a kink, the central slope is off by up to half the difference between the two sides.
                if not abs(claimed - slope.value) <= allowed and self._is_at_kink(name, direction, slope, claimed):
                    self.at_kinks += 1
                    continue
                self.compared += 1
                if not abs(claimed - slope.value) <= allowed:
                    return self._counterexample(label, claimed, slope.value)
        return None

    def _directions(self, name: str, gradient: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        generator, values = np.random.default_rng(0), self.arrays[name].astype(float64)
        finite = np.isfinite(values)
        order = generator.permutation(np.flatnonzero(finite))
        if len(order) <= self.samples:
            order.sort()
        for flat in order[: self.samples]:
            direction = np.zeros(values.shape)
            direction.flat[flat] = 1
            yield element(f"{name}.grad", np.unravel_index(flat, values.shape)), direction
        for _ in range(_DIRECTIONS * (len(order) > self.samples)):
            yield f"{name}.grad along a random direction", generator.choice([-1.0, 1.0], values.shape) * finite

    def _slope(self, name: str, direction: np.ndarray, relative_step: float) -> _Slope:
        array = self.arrays[name]
        values = array.astype(float64)
        size = max(np.abs(values[direction != 0]).mean(), min(magnitude(values), 1)) or 1
        step = 2.0 ** round(math.log2(relative_step * size))  # a power of two, so that adding it seldom rounds
        ahead, behind = (
            self._terms({**self.arrays, name: np.asarray(values + sign * step * direction).astype(array.dtype)})
            for sign in (1, -1)
        )
        rounding = float(ml_dtypes.finfo(self.precision).eps) * np.linalg.norm(self.centre[ahead != behind])
        value, kink = np.sum(ahead - behind) / (2 * step), abs(np.sum(ahead + behind - 2 * self.centre)) / step
        return _Slope(float(value), float(_ROUNDINGS_OF_NOISE * rounding / step), float(kink))

    def _is_at_kink(self, name: str, direction: np.ndarray, slope: _Slope, claimed: float) -> bool:
        """Whether finite differences are themselves too unsure here to convict the backward."""
        if math.isnan(claimed):
            return False
        finer = self._slope(name, direction, _STEPS[self.precision] / 4)
        # Curvature also parts the two sides, but less so at a finer step, and it leaves the central slope alone.
        doubt = 2 * abs(finer.value - slope.value) + (slope.kink if finer.kink > slope.kink / 2 else 0)
        return not abs(claimed - slope.value) > doubt

    def _counterexample(self, label: str, claimed: float, slope: float) -> Counterexample:
        problem = f"{label} is {number(claimed)} from the backward, and {number(slope)} by finite differences"
        if slope and claimed and math.isfinite(claimed / slope):
            problem += f" (a ratio of {claimed / slope:.4g})"
        seeds = {f"{name}.grad": seed for name, seed in self.seeds.items()}
        return Counterexample(problem, {**self.arrays, **seeds}, found=np.array(claimed), expected=np.array(slope))
