"""Central differences at a ladder of steps, with an estimate of their own error.

A small step drowns in the outputs' rounding and a large one feels the curvature, and where they balance differs from
element to element. Comparing the rungs shows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from toolkit.checks.comparing import epsilon, magnitude, underflow
from toolkit.dtypes import HALVES, bfloat16, float16, float32, float64

# The first step to try, as a share of the direction, and the ratio of one rung to the next. Whole ratios would let
# the roundings of neighbouring rungs agree.
_LADDERS = {float64: (1e-6, 6.3), float32: (4e-3, 2.7), float16: (5e-2, 1.9), bfloat16: (1.2e-1, 1.9)}
_LARGEST_STEP = 0.9
_RUNGS_DOWN, _MAX_RUNGS_DOWN = 4, 40  # four end at about the last place of bfloat16


class Slope(NamedTuple):
    """Of the sum of the terms, which are the outputs times their gradients."""

    step: float
    value: float
    noise: float
    """What the rounding of the terms that moved may add."""
    unseen: float
    """What may have been rounded away in the others."""
    kink: float
    """How much the slopes on the two sides differ."""
    moved: np.ndarray


class Ladder:
    """The slopes along `direction`. `terms` maps an input to the terms, and `centre` are those of `values`.

    The rungs go down until they are fine for a value that is `finest` times the direction's size.
    """

    def __init__(
        self,
        terms: Callable[[np.ndarray], np.ndarray],
        values: np.ndarray,
        centre: np.ndarray,
        gradient: np.ndarray,
        direction: np.ndarray,
        precision: np.dtype,
        finest: float = 1.0,
    ) -> None:
        self.terms, self.values, self.centre, self.gradient = terms, values, centre, gradient
        self.direction, self.precision = direction, precision
        self.first_step, self.ratio = _LADDERS[precision]
        down = min(_RUNGS_DOWN + math.ceil(-math.log(finest, self.ratio)), _MAX_RUNGS_DOWN)
        self.rungs = range(-down, math.floor(math.log(_LARGEST_STEP / self.first_step, self.ratio)) + 1)
        self._slopes: dict[int, Slope] = {}

    def likeliest_first(self) -> Iterator[Slope]:
        return map(self.slope, sorted(self.rungs, key=abs))

    def slope(self, rung: int) -> Slope:
        if rung not in self._slopes:
            with np.errstate(all="ignore"):
                self._slopes[rung] = self._measure(self.first_step * self.ratio**rung)
        return self._slopes[rung]

    def kink(self, rung: int) -> float:
        """Curvature also parts the two sides, but by little, and less so at a finer step."""
        finer, coarser = (self.slope(max(rung, self.rungs[1]) + each).kink for each in (-1, 0))
        slope = self.slope(rung)
        return slope.kink if finer > coarser / self.ratio**0.6 or slope.kink > abs(slope.value) else 0.0

    @property
    def is_at_kink(self) -> bool:
        finer, first = self.slope(-1), self.slope(0)
        noise = max(first.noise, self._hidden_noise(first))
        return first.kink > 8 * noise and finer.kink > first.kink / self.ratio**0.6

    def may_be_a_stair(self, slope: Slope, claimed: float) -> bool:
        """A function that cancels inside, like 1 + erf(x) far below 0, is a staircase, and a short step sees one tread.

        The signs are that rounding its largest values would explain the difference, and that other steps overshoot.
        """
        values = [each.value for each in map(self.slope, self.rungs) if math.isfinite(each.value)]
        return min(values) <= claimed <= max(values) and abs(claimed - slope.value) <= self._hidden_noise(slope)

    def _is_wide(self, gap: float, slope: Slope) -> bool:
        return gap > 4 * max(slope.noise, epsilon(self.precision) * magnitude(self.centre) / slope.step)

    def _hidden_noise(self, slope: Slope) -> float:
        return 2 * epsilon(self.precision) * max(magnitude(self.centre), magnitude(self.values)) / slope.step

    def best(self) -> tuple[Slope, float] | None:
        """The surest slope and its error, or None if too few steps stay in the function's domain."""
        rungs = [rung for rung in self.rungs if math.isfinite(self.slope(rung).value)]
        if len(rungs) < 2:
            return None
        slopes = list(map(self.slope, rungs))
        gaps = np.abs(np.diff([slope.value for slope in slopes]))
        errors: list[float] = []
        for index, (rung, slope) in enumerate(zip(rungs, slopes, strict=True)):
            # Roundings inside the function show as gaps between finer rungs, and shrink with a longer step.
            # A gap that is too wide for rounding comes from the function's shape, and does not.
            finer = zip(gaps[:index], slopes, slopes[1:], strict=False)
            below = max((gap * (1 if self._is_wide(gap, a) else b.step / slope.step) for gap, a, b in finer), default=0)
            above = gaps[index] / (self.ratio if index else 1) if index < len(gaps) else 0
            noise = slope.noise if slope.moved.any() else slope.unseen
            own = noise + 2 * max(below, above) + self.kink(rung) / 2
            # A long step may stride over a feature, so it must agree with every finer one.
            errors.append(max([own, *(abs(slope.value - a.value) - b for a, b in zip(slopes, errors, strict=False))]))
        index = int(np.argmin(errors))
        return slopes[index], errors[index]

    def _measure(self, step: float) -> Slope:
        wide, chosen = self.values.astype(float64), self.direction != 0
        ends = [np.asarray(wide + sign * step * self.direction).astype(self.values.dtype) for sign in (1, -1)]
        try:
            ahead, behind = map(self.terms, ends)
        except Exception:  # the step left the op's domain
            ahead = behind = np.full(self.centre.shape, np.nan)
        # The ends were rounded to the input's dtype, and so lie a little off the line.
        taken = np.where(chosen, ends[0].astype(float64) - ends[1].astype(float64), 0) / 2
        step = float(np.mean(taken[chosen] / self.direction[chosen])) or step
        astray = taken - step * self.direction
        change = np.sum(ahead - behind) / 2 - np.sum((self.gradient * astray)[chosen & np.isfinite(self.gradient)])
        moved = (ahead != self.centre) | (behind != self.centre)
        last_places = epsilon(self.precision) * np.maximum(np.abs(ahead), np.abs(behind)) + underflow(self.precision)
        noise = (1 if self.precision in HALVES else 4) * np.linalg.norm(last_places[moved])
        unseen = min(last_places[~moved].sum(), np.count_nonzero(chosen) * last_places[~moved].max(initial=0))
        kink = np.abs(ahead + behind - 2 * self.centre).sum()
        return Slope(step, change / step, float(noise / step), unseen / step, kink / step, moved)
