"""How the benchmarks compare results before they time anything: element by element."""

from __future__ import annotations

from typing import Any

import numpy as np


def worst_error(found: np.ndarray, expected: np.ndarray, floor: Any = None) -> float:
    """The largest error of an element, relative to its own magnitude or, if more, to `floor`. NaN if either has one.

    The floor stands for the terms of a sum that has cancelled, whose rounding remains. By default it is the mean
    magnitude, which suits float32.
    """
    if found.shape != expected.shape:
        return np.nan
    magnitudes = np.abs(expected)
    scale = np.maximum(magnitudes, magnitudes.mean() if floor is None else floor)
    return float(np.max(np.abs(found - expected) / np.maximum(scale, np.finfo(np.float32).tiny)))


def nudged(array: np.ndarray) -> np.ndarray:
    """A 16-bit array with half of its elements, at random, moved by one last place."""
    flips = np.random.default_rng(array.shape).integers(2, size=array.shape, dtype=np.uint16)
    return (array.view(np.uint16) ^ flips).view(array.dtype)


def rounding_noise(result: np.ndarray, from_nudged: np.ndarray) -> np.ndarray:
    """For each row, how far a nudge of the inputs moves its elements, or if more, those of the whole result."""
    rows = np.atleast_1d(np.abs(from_nudged - result)).mean(-1, keepdims=True)
    return np.maximum(rows, rows.mean())
