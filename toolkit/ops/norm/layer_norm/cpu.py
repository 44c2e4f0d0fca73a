from __future__ import annotations

import math
from typing import Any

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.norm import cpu_rows as steps
from toolkit.ops.norm.cpu_rows import cleared_sums, inverse_deviation, normalise, normalise_backward
from toolkit.simd import vectors as simd
from toolkit.simd.jit import kernel
from toolkit.simd.rows import is_streamed


@kernel
def layer_norm_rows(start, stop, out, mean, spread, x, scale, bias, epsilon, keeps_rstd, streams):
    """`spread` receives the variance, or rstd if `keeps_rstd`."""
    for row in range(start, stop):
        mean[row], variance, rstd = normalise(out, x, row * scale.size, scale, bias, epsilon, streams)
        spread[row] = rstd if keeps_rstd else variance
    simd.fence()


@kernel
def layer_norm_backward_rows(
    start, stop, x_grad, task_sums, x, scale, mean, spread, out_grad, rows_per_task, epsilon, keeps_rstd, streams
):
    """A task takes a run of rows, and sums their parameter gradients on its own."""
    for task in range(start, stop):
        scale_sums, bias_sums = cleared_sums(task_sums, 0, task), cleared_sums(task_sums, 1, task)
        for row in range(task * rows_per_task, min((task + 1) * rows_per_task, mean.size)):
            rstd = spread[row] if keeps_rstd else inverse_deviation(spread[row], epsilon)
            first = row * scale.size
            normalise_backward(x_grad, scale_sums, bias_sums, x, out_grad, first, scale, mean[row], rstd, streams)
    simd.fence()


@in_float32
def forward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, begin_norm_axis: int = -1) -> None:
    columns = math.prod(arrays[0].shape[begin_norm_axis:])
    x, scale, bias, out, mean, spread = flat(*arrays)
    scale, bias = steps.parameter(ctx, scale, 1, columns, x.dtype), steps.parameter(ctx, bias, 0, columns, x.dtype)
    settings = (x.dtype.type(epsilon), "invvar" in ctx.op.arguments, is_streamed(out.reshape(-1, columns)))
    ctx.parallel(layer_norm_rows, mean.size, out, mean, spread, x, scale, bias, *settings, cost=2 * x.size)


def _backward(ctx: Context, *arrays: Any, epsilon: float = 1e-5, begin_norm_axis: int = -1) -> None:
    columns = math.prod(arrays[0].shape[begin_norm_axis:])
    x, scale, _, mean, spread, out_grad, x_grad, *grads = flat(*arrays)
    scale = steps.parameter(ctx, scale, 1, columns, x.dtype)
    tasks, rows_per_task = steps.split_rows(mean.size)
    task_sums = ctx.empty((2, tasks, columns), x.dtype)
    streams = is_streamed(x_grad.reshape(-1, columns))
    settings = (rows_per_task, x.dtype.type(epsilon), "invvar" in ctx.op.arguments, streams)
    args = (x_grad, task_sums, x, scale, mean, spread, out_grad, *settings)
    ctx.parallel(layer_norm_backward_rows, tasks, *args, cost=3 * x.size)
    steps.finish_sums(ctx, task_sums, *grads)


backward = in_float32(_backward)


@in_float32
def fast_backward(ctx: Context, x: Any, scale: Any, *others: Any, epsilon: float = 1e-5) -> None:
    _backward(ctx, x, scale, None, *others, epsilon=epsilon)
