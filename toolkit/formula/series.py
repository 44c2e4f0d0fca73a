"""The usual functions as arithmetic on whole vectors, for `cpu`: the C library's take one element at a time.

They are built on `exp_flushed`, and on `binade` and `significand`, which take x apart as 2^binade * significand with
the second between 2^-0.5 and 2^0.5. Each is within a few units in the last place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.formula.graph import LEAVES, Program
from toolkit.formula.symbols import Symbol, Trace, call, exp_flushed, where

LN2_HIGH, LN2_LOW = 0.693145751953125, 1.4286068203094172e-06  # a whole number times the first is exact
MIDDLE = 4 * math.sqrt(0.5)


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The lowest power first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _exp(x: Symbol, bits: int) -> Any:
    """A result that may be subnormal is the square of one that is not."""
    is_tiny = x < math.log(np.finfo(f"float{bits}").smallest_normal) + 1
    root = exp_flushed(where(is_tiny, x * 0.5, x))
    return root * where(is_tiny, root, 1)


def _expm1(x: Symbol, bits: int) -> Any:
    series = _polynomial(x, [1 / math.factorial(power) for power in range(2, {32: 11, 64: 18}[bits])])
    return where(abs(x) < 0.7, x + x * x * series, exp_flushed(x) - 1)


def _tanh(x: Symbol, bits: int) -> Any:
    decay = _expm1(-2 * abs(x), bits)
    return call("copysign", decay / (decay + 2), x)


def _log(x: Symbol, bits: int) -> Any:
    """log m = 2 atanh(s) = f - s (f - 2 s^2 / 3 - ...), where f = m - 1 and s = f / (2 + f)."""
    is_tiny = x < float(np.finfo(f"float{bits}").smallest_normal)
    scaled = where(is_tiny, x * 2.0**64, x)
    binade, f = call("binade", scaled) - where(is_tiny, 64, 0), call("significand", scaled) - 1
    s = f / (2 + f)
    rest = s * s * _polynomial(s * s, [2 / power for power in range(3, {32: 11, 64: 23}[bits], 2)])
    finite = binade * LN2_HIGH + (f - (s * (f - rest) - binade * LN2_LOW))
    return where(x > 0, where(x < math.inf, finite, x), where(x == 0, -math.inf, math.nan))


def _log1p(x: Symbol, bits: int) -> Any:
    """The second term puts back what 1 + x rounded away."""
    rounded = 1 + x
    return _log(rounded, bits) + where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)


@functools.cache
def _tail_coefficients(degree: int) -> list[Any]:
    """erfc(a) for a >= 0 is exp(-a^2) / (a + MIDDLE) times this polynomial.

    Its variable, (a - MIDDLE) / (a + MIDDLE), maps all a onto [-1, 1), where what is left to fit is nearly flat.
    """
    from numpy.polynomial import Chebyshev, Polynomial
    from scipy.special import erfcx

    def remainder(variable: np.ndarray) -> np.ndarray:
        distance = MIDDLE * (1 + variable) / (1 - variable)
        return erfcx(distance) * (distance + MIDDLE)

    series = Chebyshev.interpolate(remainder, degree)
    # The fit's own rounding costs some 40 last places of float64. Fitting what it missed leaves 6.
    series += Chebyshev.interpolate(lambda variable: remainder(variable) - series(variable), degree)
    return series.convert(kind=Polynomial).coef.tolist()


def _erfc(x: Symbol, bits: int) -> Any:
    inverse = 1 / (abs(x) + MIDDLE)
    series = _polynomial(1 - inverse * (2 * MIDDLE), _tail_coefficients({32: 9, 64: 23}[bits]))
    tail = exp_flushed(-(x * x)) * inverse * series
    return where(x < 0, 2 - tail, tail)


def _erf(x: Symbol, bits: int) -> Any:
    terms = range({32: 11, 64: 19}[bits])
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    return where(abs(x) < 1, x * _polynomial(x * x, series), call("copysign", 1 - _erfc(abs(x), bits), x))


_SERIES: dict[str, Callable[[Symbol, int], Any]] = {
    function.__name__[1:]: function for function in (_exp, _expm1, _tanh, _log, _log1p, _erf, _erfc)
}


def with_series(program: Program, bits: int) -> Program:
    """The program with those functions written out, for floats of that many bits."""
    trace = Trace()
    nodes: list[int] = []
    for name, *rest in program.code:
        if name in _SERIES:
            nodes.append(_SERIES[name](Symbol(trace, nodes[rest[0]]), bits).node)
        else:
            nodes.append(trace.add(name, *(rest if name in LEAVES else (nodes[each] for each in rest))))
    return Program(tuple(trace.code), tuple(nodes[each] for each in program.outputs))
