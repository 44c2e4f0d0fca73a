"""Whether a variant's results are the default's, element by element."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from toolkit.dtypes import bfloat16, float16, float32, float64

TOLERANCES = {float16: 2.0**-8, bfloat16: 2.0**-5, float32: 2.0**-12, float64: 2.0**-40}
"""Four last places of 16 bits, since attention rounds its probabilities. Wider sums may be added in any order."""


def _same_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    bits = f"u{first.itemsize}"
    return first.view(bits) == second.view(bits)


def _is_wrong(found: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    """An element may be off by `tolerance` of itself, and of the root mean square of its row or, if more, of all.

    That stands for the terms of a sum that has cancelled, whose rounding remains.
    """
    found, expected = (each.astype(np.promote_types(each.dtype, float32), copy=False) for each in (found, expected))
    magnitudes = np.abs(np.where(np.isfinite(expected), expected, 0))
    squares = np.mean(np.square(magnitudes), -1, np.float64, keepdims=True)
    magnitudes += np.sqrt(np.maximum(squares, squares.mean()))
    with np.errstate(invalid="ignore", over="ignore"):
        return ~((found == expected) | (np.abs(found - expected) <= tolerance * magnitudes))


def _describe(is_wrong: np.ndarray, index: int, found: np.ndarray, expected: np.ndarray) -> str:
    first = tuple(map(int, np.unravel_index(np.argmax(is_wrong), is_wrong.shape)))
    return (
        f"{np.count_nonzero(is_wrong):,} of the {is_wrong.size:,} elements of result {index}; "
        f"{list(first)} is {float(found[first]):.9g}, not {float(expected[first]):.9g}"
    )


def disagreement(results: Sequence[np.ndarray], wanted: Sequence[np.ndarray], dtype: np.dtype) -> str | None:
    """None if all is well. `dtype` is the inputs', whose rounding may reach wider results too. A NaN is never right."""
    for index, pair in enumerate(zip(results, wanted, strict=True)):
        found, expected = map(np.atleast_1d, pair)
        if found.dtype not in TOLERANCES:
            is_wrong = found != expected
        elif _same_bits(found, expected).all():
            is_wrong = np.isnan(found)
        else:
            is_wrong = _is_wrong(found, expected, max(TOLERANCES[found.dtype], TOLERANCES.get(dtype, 0)))
        if is_wrong.any():
            return f"wrong in {_describe(is_wrong, index, found, expected)}"
    return None


def change(results: Sequence[np.ndarray], earlier: Sequence[np.ndarray]) -> str | None:
    """None if a rerun gave the same bits."""
    for index, pair in enumerate(zip(results, earlier, strict=True)):
        found, expected = map(np.atleast_1d, pair)
        if not (is_same := _same_bits(found, expected)).all():
            return f"a rerun changed {_describe(~is_same, index, found, expected)}"
    return None
