"""The element types that tensors can have."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

float16, bfloat16, float32, float64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
int32, int64, uint8, boolean = map(np.dtype, (np.int32, np.int64, np.uint8, np.bool_))

FLOATS = (float16, bfloat16, float32, float64)
HALVES = (float16, bfloat16)
INDICES = (int32, int64)
DTYPES = (*FLOATS, *INDICES, uint8, boolean)


def as_dtype(dtype: Any) -> np.dtype:
    """One of `DTYPES`, from its name or from anything that NumPy takes for a dtype."""
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found not in DTYPES:
        raise TypeError(f"dtype: got {dtype!r}, wanted one of {', '.join(map(str, DTYPES))}")
    return found


def compute_dtype(dtype: np.dtype) -> np.dtype:
    """What kernels calculate and keep statistics in: float32 for 16-bit data, else the data's own type."""
    return float32 if dtype in HALVES else dtype
