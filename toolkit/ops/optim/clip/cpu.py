from __future__ import annotations

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.optim.clip.op import EPSILON
from toolkit.ops.reduce.cpu import reduce
from toolkit.simd import vectors as simd
from toolkit.simd.jit import kernel

CHUNK = 2048


@kernel
def sum_squares(start, stop, sums, x):
    for chunk in range(start, stop):
        total = simd.full(x, 0)
        for first in range(chunk * CHUNK, min((chunk + 1) * CHUNK, x.size), simd.lanes(x)):
            values = simd.load_part(x, first, x.size - first, 0)
            total += values * values
        sums[chunk] = simd.sum_lanes(total)


@kernel
def clip_to_norm(start, stop, grad, norm, max_norm, epsilon):
    """A NaN norm spreads to the gradient."""
    factor = max_norm / (norm[0] + epsilon)
    if not factor >= 1:
        for index in range(np.uint64(start), np.uint64(stop)):
            grad[index] *= factor


@in_float32
def sum_of_squares(ctx: Context, x: np.ndarray, out: np.ndarray) -> None:
    sums = ctx.empty((-(-x.size // CHUNK),), out.dtype)
    ctx.parallel(sum_squares, sums.size, sums, x.reshape(-1), cost=x.size)
    reduce(ctx, sums, out, axes=(0,))


@in_float32
def clip(ctx: Context, grad: np.ndarray, norm: np.ndarray, *, max_norm: float) -> None:
    args = (grad.reshape(-1), norm.reshape(1), *map(norm.dtype.type, (max_norm, EPSILON)))
    ctx.parallel(clip_to_norm, grad.size, *args, cost=grad.size)
