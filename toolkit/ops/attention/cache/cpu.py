from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.ops.attention.cache.op import CACHE_IS_FULL
from toolkit.simd.jit import kernel, report


@kernel
def cache_write(errors, cache, new, start, first_held, capacity):
    """Both are [batch, tokens, 16-bit words]."""
    first, length = start[0], new.shape[1]
    if not 0 <= first <= capacity - length:
        report(errors, CACHE_IS_FULL, length, first, capacity)
        return
    for batch in range(len(new)):
        for token in range(max(first_held - first, 0), min(first_held + cache.shape[1] - first, length)):
            target, source = cache[batch, first + token - first_held], new[batch, token]
            for word in range(source.size):
                target[word] = source[word]


def write(ctx: Context, cache: np.ndarray, new: np.ndarray, start: np.ndarray) -> None:
    words = (each.reshape(*each.shape[:2], each.shape[2] * each.shape[3]).view(np.uint16) for each in (cache, new))
    ctx.run(cache_write, ctx.errors, *words, start.reshape(1), ctx.offset("cache")[1], ctx.global_shape("cache")[1])
