"""GELU on whole vectors. The C library's erf and tanh take one element at a time, and would dominate an MLP."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from toolkit.ops.activations.formulas import CUBIC, FLAT_BEYOND, LINEAR, NORMAL_PEAK, ROOT_HALF
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline

MIDDLE = 4.0
DEGREES = {np.float32: 9, np.float64: 23}


def _tail_coefficients(degree: int) -> tuple[float, ...]:
    """The normal tail beyond a >= 0 is exp(-a^2 / 2) / (a + MIDDLE) times this polynomial, highest power first.

    Its variable, (a - MIDDLE) / (a + MIDDLE), maps all a onto [-1, 1), where what is left to fit is nearly flat.
    """

    def remainder(variable: np.ndarray) -> np.ndarray:
        distance = MIDDLE * (1 + variable) / (1 - variable)
        return 0.5 * erfcx(distance * ROOT_HALF) * (distance + MIDDLE)

    series = Chebyshev.interpolate(remainder, degree)
    # The fit's own rounding costs some 40 last places of float64. Fitting what it missed leaves 6.
    series += Chebyshev.interpolate(lambda variable: remainder(variable) - series(variable), degree)
    return tuple(series.convert(kind=Polynomial).coef[::-1].tolist())


@inline
def _clamped(x):
    return simd.minimum(FLAT_BEYOND, simd.maximum(-FLAT_BEYOND, x))


@inline
def _normal(x, coefficients):
    """The normal distribution function and its density."""
    bell, inverse = simd.exp(x * x * -0.5), 1 / (abs(x) + MIDDLE)
    variable, series = 1 - inverse * (2 * MIDDLE), simd.full(x, coefficients[0])
    for index in range(1, len(coefficients)):
        series = simd.fma(series, variable, coefficients[index])
    tail = bell * inverse * series
    return simd.select(x < 0, tail, 1 - tail), bell * NORMAL_PEAK


@inline
def _gate(x):
    return 1 / (1 + simd.exp(x * (x * x * -CUBIC - LINEAR)))


def vector_formula(name: str, real: Any) -> Callable[..., Any]:
    """``name(x)``, or for a gradient its slope at x, on vectors of `real`."""
    coefficients = _tail_coefficients(DEGREES[real])

    def gelu(x):
        return simd.maximum(-FLAT_BEYOND, x) * _normal(x, coefficients)[0]

    def gelu_grad(x):
        below, density = _normal(x, coefficients)
        return below + _clamped(x) * density

    def tanh_gelu(x):
        return simd.maximum(-FLAT_BEYOND, x) * _gate(x)

    def tanh_gelu_grad(x):
        gate, near = _gate(x), _clamped(x)
        return gate * (1 + (1 - gate) * near * (near * near * (3 * CUBIC) + LINEAR))

    return {function.__name__: function for function in (gelu, gelu_grad, tanh_gelu, tanh_gelu_grad)}[name]
