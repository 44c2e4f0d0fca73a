"""The `cpu` device's own exp, log, tanh and erf, over the whole range of each dtype."""

import math

import numpy as np
import pytest
from scipy import special

import toolkit as tk

FUNCTIONS = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh")}
FUNCTIONS |= {"erf": special.erf, "erfc": special.erfc}
LAST_PLACES = 4


def arguments(dtype):
    info, generator = np.finfo(dtype), np.random.default_rng(0)
    anywhere = np.exp2(generator.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 20_000))
    near = np.exp2(generator.uniform(-12, 9.6, 40_000))
    values = np.concatenate([anywhere, near, 1 + near[:999] / 1024, [0, 1, info.max, np.inf, np.nan]]).astype(dtype)
    return np.concatenate([values, -values])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_a_few_last_places(name, dtype):
    x, info = arguments(dtype), np.finfo(dtype)
    found = tk.elementwise("own", getattr(math, name) if name != "log" else np.log)(tk.tensor(x, device="cpu")).numpy()
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](x.astype(np.float64))
        rounded = exact.astype(dtype)
        is_finite = np.isfinite(rounded) & np.isfinite(x)
        np.testing.assert_array_equal(found[~is_finite], rounded[~is_finite])
        # erfc squares its argument, in both libraries, and flushes a result near the subnormals.
        places = 2 * LAST_PLACES + np.clip(x, 0, 30) ** 2 if name == "erfc" else LAST_PLACES
        floor = 2 * info.smallest_normal if name == "erfc" else 2 * info.smallest_subnormal
        is_near = np.abs(found - exact) <= places * info.eps * np.abs(exact) + floor
    assert x[is_finite & ~is_near].tolist() == []
