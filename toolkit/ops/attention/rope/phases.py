"""Angles as 64-bit fractions of a turn, in plain Python that `@cuda.jit` and `@njit` compile.

position * frequency then wraps around exactly, so a late position is as precise as an early one. In float32 radians,
position 100,000 would be off by 0.004.
"""

from __future__ import annotations

import math

import numpy as np

RADIANS_PER_UNIT = math.tau / 2**64


def as_phases(radians: np.ndarray) -> np.ndarray:
    return np.array([round(each / RADIANS_PER_UNIT) % 2**64 for each in radians], np.uint64).view(np.int64)


def series_terms(compute: np.dtype) -> int:
    """Enough for an eighth of a turn."""
    return 5 if compute.itemsize == 4 else 9


def sine_and_cosine(position, frequency, real, terms):
    """The nearest quarter turn is taken off in integers, and the rest goes through Taylor's series in `real`."""
    phase = np.uint64(position) * np.uint64(frequency)
    quarters = (phase + np.uint64(1 << 61)) >> np.uint64(62)
    angle = real(np.int64(phase - (quarters << np.uint64(62)))) * real(RADIANS_PER_UNIT)
    sine = cosine = real(1)
    for step in range(terms):
        order = real(2 * (terms - step))
        sine = real(1) - sine * (angle * angle) * (real(1) / (order * (order + real(1))))
        cosine = real(1) - cosine * (angle * angle) * (real(1) / (order * (order - real(1))))
    sine, cosine = (cosine, -sine * angle) if quarters & np.uint64(1) else (sine * angle, cosine)
    return (-sine, -cosine) if quarters & np.uint64(2) else (sine, cosine)
