"""The update of one element, in plain Python that both `@cuda.jit` and `@njit` compile."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from toolkit.dtypes import compute_dtype


class AdamSettings(NamedTuple):
    """Scalars in the compute type. 1 - beta and log(beta) are worked out in float64, since beta is close to 1."""

    gain1: Any
    gain2: Any
    log_beta1: Any
    log_beta2: Any
    epsilon: Any
    weight_decay: Any


@functools.lru_cache(maxsize=256)
def adam_settings(dtype: np.dtype, *, beta1: float, beta2: float, epsilon: float, weight_decay: float) -> AdamSettings:
    logs = (math.log(beta) if beta else -math.inf for beta in (beta1, beta2))
    return AdamSettings(*map(compute_dtype(dtype).type, (1 - beta1, 1 - beta2, *logs, epsilon, weight_decay)))


def adam_corrections(steps, settings):
    """1 - beta ** steps for each moment, which undoes their start at zero."""
    return -math.expm1(steps * settings.log_beta1), -math.expm1(steps * settings.log_beta2)
