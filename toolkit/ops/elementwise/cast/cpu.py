from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import convert


def cast(ctx: Context, x: np.ndarray, out: np.ndarray, *, dtype: np.dtype) -> None:
    convert(ctx, out, x)
