from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import convert, follow_writes


def accumulate(ctx: Context, rounded: np.ndarray, total: np.ndarray, addend: np.ndarray) -> None:
    follow_writes(ctx, total, rounded)
    ctx.device.accumulate(total, addend)
    convert(ctx, rounded, total)
