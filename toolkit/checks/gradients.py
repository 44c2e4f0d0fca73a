"""`check_grad`: does a hand-written backward agree with finite differences?"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from toolkit.checks.comparing import Noise, coarsest, dtypes_used, excess, magnitude, worst
from toolkit.checks.differences import Ladder, Slope
from toolkit.checks.per_shard import missing_sum
from toolkit.checks.report import Counterexample, Report, element, number
from toolkit.checks.subject import Arrays, Cuts, Subject, output_gradients, shorter_cuts
from toolkit.core.arguments import check_integer
from toolkit.core.creation import tensor
from toolkit.core.tape import no_grad
from toolkit.dtypes import FLOATS, HALVES, bfloat16, float16, float32, float64

# Relative to each slope. The uncertainty of the differences, and the backward's own rounding, come on top.
_TOLERANCES = {float64: 1e-6, float32: 2e-3, float16: 1e-2, bfloat16: 3e-2}
_GROSS = 2**-5  # four last places of bfloat16, of the largest gradient or of the output gradients, which are about 1
_MAX_BANDS, _BINADES_PER_BAND = 8, 4


def check_grad(op: Any, *examples: Any, samples: int = 100, device: str | None = None, **attrs: Any) -> Report:
    """Compare the backward of an `Op`, an op's name or a function of tensors with central differences.

    It runs in float64 where the op accepts that, and again in the examples' own dtype wherever the gradient differs
    there. Each input has up to `samples` elements checked singly; a larger one is also checked whole, in bands of
    elements whose gradients are of like size. An element at a kink or a jump is left out, and counted.
    Floating-point examples get gradients; if some are tensors that require one, only those do.
    """
    check_integer("samples", samples, least=1)
    subject = Subject(op, examples, attrs, device)
    if not subject.differentiated:
        raise ValueError(f"{subject.name}: it has no gradient to check: no input is floating-point, or it writes one")
    if (refused := missing_sum(subject)) is not None:
        return refused
    check = _in_most_precision(subject, samples)
    failed, failure = check, check.first_failure()
    if failure is None and (own := _in_own_precision(subject, check)):
        failed, failure = own, own.failure_beside(check)
    if failure is not None:
        summary = f"the backward of {subject.name} differs from finite differences. The smallest case found:"
        return Report(summary, check.compared, _shrunk(failed.subject, samples, failure))
    if check.at_kinks > check.compared or not check.compared:
        raise ValueError(f"{subject.name}: most examples lie at a kink or a jump, or are empty; wanted smooth ones")
    skipped = f"; {check.at_kinks} more lay at a kink or a jump" if check.at_kinks else ""
    summary = (
        f"the backward of {subject.name} matches finite differences for {', '.join(subject.differentiated)}.\n"
        f"  {check.compared:,} slopes in {check.precision}, to {check.tolerance:.0e} of each{skipped}"
    )
    return Report(summary, check.compared)


def _in_most_precision(subject: Subject, samples: int) -> _GradientCheck:
    for dtype in (float64, float32):
        try:
            wide = subject.converted(FLOATS, dtype)
            return _GradientCheck(wide, wide.examples, samples)
        except Exception:  # if the dtype was not the reason, the examples raise it again below
            continue
    return _GradientCheck(subject, subject.examples, samples)


def _in_own_precision(subject: Subject, done: _GradientCheck) -> _GradientCheck | None:
    """Each dtype has kernels of its own, so a backward that is right in float64 may be wrong in the examples' dtype."""
    if all(each.dtype == done.arrays[name].dtype for name, each in subject.examples.items()):
        return None
    try:
        return _GradientCheck(subject, subject.examples, done.samples)
    except Exception:  # the op does not take that dtype, or overflows in it
        return None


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


class _Verdict(enum.Enum):
    RIGHT, WRONG, AT_KINK = range(3)


class _GradientCheck:
    def __init__(self, subject: Subject, arrays: Arrays, samples: int) -> None:
        self.subject, self.arrays, self.samples = subject, arrays, samples
        with subject.running():
            self.seeds = output_gradients(subject.forward(subject.leaves(arrays)))
        if not self.seeds:
            raise ValueError(f"{subject.name}: none of its outputs has a gradient")
        with dtypes_used() as dtypes:
            self.gradients = self._backward(arrays, self.seeds)
        self.centre = self._terms(arrays)
        if not np.isfinite(self.centre).all():
            raise ValueError(f"{subject.name}: the examples give a NaN or an infinity; wanted finite outputs")
        self.precision = coarsest([*dtypes, *(each.dtype for each in (*self.seeds.values(), *self.gradients.values()))])
        self.tolerance = _TOLERANCES[self.precision]
        self.given = {**arrays, **{f"{name}.grad": seed for name, seed in self.seeds.items()}}
        self.noise = Noise(self._backward_from, self.given, self.gradients, self.precision)
        self.compared = self.at_kinks = 0

    def _backward(self, arrays: Arrays, seeds: Arrays) -> Arrays:
        inputs = self.subject.leaves(arrays)
        with self.subject.running():
            grads = {name: tensor(seed, device=self.subject.device) for name, seed in seeds.items()}
            return self.subject.backward(inputs, self.subject.forward(inputs), grads)

    def _backward_from(self, given: Arrays) -> Arrays:
        arrays = {name: given[name] for name in self.arrays}
        return self._backward(arrays, {name: given[f"{name}.grad"] for name in self.seeds})

    def _terms(self, arrays: Arrays) -> np.ndarray:
        inputs = self.subject.leaves(arrays)
        with self.subject.running(), no_grad():
            outputs = self.subject.forward(inputs)
        products = (outputs[name].numpy().astype(float64) * seed.astype(float64) for name, seed in self.seeds.items())
        return np.concatenate([np.ravel(each) for each in products])

    def failure_beside(self, wide: _GradientCheck) -> Counterexample | None:
        """Finite differences judge the elements that depart from a wider dtype's gradient, which has passed.

        A small departure may be a right backward's cancellation, as in 1 - tanh(x)^2. A gross one needs no judge.
        """
        departures = {
            name: self.noise.excess(name, each, wide.gradients[name]) for name, each in self.gradients.items()
        }
        if failure := self.first_failure(departures):
            return failure
        for name, found in self.gradients.items():
            expected = wide.gradients[name]
            if worst(departures[name]) is None:
                continue
            cancelled = _GROSS * max(magnitude(expected), 1)
            where = worst(excess(found, expected, self.precision, self.noise.of(name, with_jumps=True) + cancelled))
            if where is not None and np.isfinite(found[where]):
                ours, theirs = (f"{number(each[where].item())} in {each.dtype}" for each in (found, expected))
                problem = f"{element(f'{name}.grad', where)} is {ours}, and {theirs}, which finite differences confirm"
                return Counterexample(problem, self.given, found=found, expected=expected)
        return None

    def first_failure(self, departures: Mapping[str, np.ndarray] | None = None) -> Counterexample | None:
        """Among all elements, or among those that depart."""
        for name, gradient in self.gradients.items():
            values = self.arrays[name].astype(float64)
            # Unless some depart, they go in a random order. A NaN goes first, so that no sample misses it.
            urgency = departures[name] if departures else np.random.default_rng(0).uniform(2, 3, values.shape)
            urgency = np.where(np.isnan(gradient), np.inf, urgency) * np.where(np.isfinite(values), 1, -1)
            chosen = np.argsort(-urgency, axis=None, kind="stable")[: np.count_nonzero(urgency > 1)]
            for label, direction in self._directions(name, chosen):
                verdict, slope = self._judge_elements(name, direction)
                self.at_kinks += verdict is _Verdict.AT_KINK
                self.compared += verdict is not _Verdict.AT_KINK
                if verdict is _Verdict.WRONG:
                    size = np.abs(direction).max()
                    return self._counterexample(label, _along(gradient, direction) / size, slope / size)
        return None

    def _directions(self, name: str, chosen: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each is as long as a step could be. `chosen` are flat indices."""
        values, gradient = self.arrays[name].astype(float64), self.gradients[name].astype(float64)
        least = min(magnitude(values), 1) or 1

        def direction(flat: Any, lengths: Any) -> np.ndarray:
            made = np.zeros(values.shape)
            made.flat[flat] = lengths
            return made

        for flat in np.sort(chosen[: self.samples]):
            label = element(f"{name}.grad", np.unravel_index(flat, values.shape))
            yield label, direction(flat, max(abs(values.flat[flat]), least))
        # In 16 bits one element seldom moves a sum by more than its rounding, but many together do.
        if len(chosen) <= (1 if self.precision in HALVES else self.samples):
            return
        generator, lengths = np.random.default_rng(0), np.where(values == 0, least, np.abs(values))
        for band in _bands(chosen, np.abs(gradient.flat[chosen] * lengths.flat[chosen])):
            signs = generator.choice([-1.0, 1.0], len(band))
            yield f"{name}.grad along a random direction", direction(band, signs * lengths.flat[band])
            if gradient.flat[band].any():
                yield (
                    f"{name}.grad along its own signs",
                    direction(band, np.copysign(lengths.flat[band], gradient.flat[band])),
                )

    def _judge_elements(self, name: str, direction: np.ndarray) -> tuple[_Verdict, float]:
        """The kinks of many elements can hide each other in a sum, so a failure is confirmed on each half of them."""
        verdict, slope = self._judge(name, direction)
        moving = np.flatnonzero(direction)
        if verdict is not _Verdict.WRONG or len(moving) == 1:
            return verdict, slope
        for others in np.array_split(moving, 2):
            half = direction.copy()
            half.flat[others] = 0
            found = self._judge_elements(name, half)[0]
            if found is _Verdict.WRONG:
                return found, slope
            verdict = found if found is _Verdict.AT_KINK else verdict
        return verdict, slope

    def _judge(self, name: str, direction: np.ndarray) -> tuple[_Verdict, float]:
        """Also gives the slope by finite differences."""
        values, gradient = self.arrays[name], self.gradients[name].astype(float64)
        moving = direction != 0
        shares = np.abs(values.astype(float64)[moving] / direction[moving])
        ladder = Ladder(
            lambda moved: self._terms({**self.arrays, name: moved}),
            *(values, self.centre, gradient, direction, self.precision),
            finest=min(shares[shares > 0].min(initial=1), 1),
        )
        claimed = _along(gradient, direction)
        if math.isnan(claimed):
            return _Verdict.WRONG, ladder.slope(0).value
        finite = (gradient[moving] * direction[moving])[np.isfinite(gradient[moving])]
        allowed = self.tolerance * max(np.linalg.norm(finite), abs(finite.sum()))

        def is_close(slope: Slope) -> bool:
            is_flat = claimed == slope.value == 0 and self.precision not in HALVES
            return is_flat or abs(claimed - slope.value) + slope.noise < allowed

        if is_close(ladder.slope(0)):
            return _Verdict.RIGHT, claimed
        passed = _Verdict.AT_KINK if ladder.is_at_kink else _Verdict.RIGHT
        if any(map(is_close, ladder.likeliest_first())):
            return passed, claimed
        best = ladder.best()
        if best is None:
            return _Verdict.AT_KINK, math.nan
        slope, error = best
        allowed = max(allowed, self.tolerance * abs(slope.value)) + error
        if abs(claimed - slope.value) > allowed:
            allowed += np.linalg.norm(self.noise.of(name) * direction)
        is_right = (
            abs(claimed - slope.value) <= allowed
            or ladder.may_be_a_stair(slope, claimed)
            or self._is_lost_in_rounding(name, direction, slope, allowed)
        )
        return passed if is_right else _Verdict.WRONG, slope.value

    def _is_lost_in_rounding(self, name: str, direction: np.ndarray, slope: Slope, allowed: float) -> bool:
        """Whether the backward is right for the outputs that moved, and claims too little of the others to show."""
        if slope.moved.all() or not slope.moved.any():
            return False
        masks = np.split(slope.moved, np.cumsum([seed.size for seed in self.seeds.values()])[:-1])
        seeds = {
            key: np.where(mask.reshape(seed.shape), seed, seed.dtype.type(0))
            for (key, seed), mask in zip(self.seeds.items(), masks, strict=True)
        }
        seen = _along(self._backward(self.arrays, seeds)[name], direction)
        rest = _along(self.gradients[name], direction) - seen
        return abs(seen - slope.value) <= allowed and abs(rest) <= allowed + slope.unseen

    def _counterexample(self, label: str, claimed: float, slope: float) -> Counterexample:
        problem = f"{label} is {number(claimed)} from the backward, and {number(slope)} by finite differences"
        if self.precision != float64:
            problem += f" in {self.precision}"
        if slope and claimed and math.isfinite(claimed / slope):
            problem += f" (a ratio of {claimed / slope:.4g})"
        return Counterexample(problem, self.given, found=np.array(claimed), expected=np.array(slope))


def _along(gradient: np.ndarray, direction: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.sum(gradient.astype(float64)[direction != 0] * direction[direction != 0]))


def _bands(indices: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Groups of like size, since in a sum the large elements would hide a mistake in the small. Zeros go apart."""
    usable = np.isfinite(sizes) & (sizes > 0)
    levels = np.frexp(sizes)[1] // _BINADES_PER_BAND
    groups = np.array_split(np.unique(levels[usable])[::-1], _MAX_BANDS)
    bands = [*(indices[usable & np.isin(levels, group)] for group in groups), indices[sizes == 0]]
    return [np.sort(band) for band in bands if len(band)]
