from __future__ import annotations

import math
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import convert, follow_writes, widened
from toolkit.devices.arrays import flat
from toolkit.dtypes import compute_dtype
from toolkit.ops.optim.dense.formulas import adam_corrections, adam_settings
from toolkit.simd.jit import inline, kernel

_corrections = inline(adam_corrections)


@inline
def adamw_update(parameter, grad, mean, square_mean, rate, steps, settings):
    """Update equally long 1-D arrays: p -= rate * (weight_decay * p + m_hat / (sqrt(v_hat) + epsilon))."""
    real = mean.dtype.type
    correction1, correction2 = _corrections(real(steps), settings)
    step_size, decay, unbias = rate / correction1, rate * settings.weight_decay, real(1) / math.sqrt(correction2)
    for index in range(parameter.size):
        gradient, value = grad[index], parameter[index]
        average = mean[index] + settings.gain1 * (gradient - mean[index])
        squares = square_mean[index] + settings.gain2 * (gradient * gradient - square_mean[index])
        parameter[index] = (
            value - decay * value - step_size * average / (math.sqrt(squares) * unbias + settings.epsilon)
        )
        mean[index], square_mean[index] = average, squares


@kernel
def adamw_range(start, stop, errors, learning_rate, step, parameter, grad, mean, square_mean, settings):
    if errors[0] == 0:
        part = slice(start, stop)
        adamw_update(parameter[part], grad[part], mean[part], square_mean[part], learning_rate[0], step[0], settings)


@kernel
def sgd_range(start, stop, errors, learning_rate, step, parameter, grad, velocity, momentum, weight_decay):
    if errors[0] == 0:
        rate = learning_rate[0]
        for index in range(np.uint64(start), np.uint64(stop)):
            direction = grad[index] + weight_decay * parameter[index]
            if velocity is not None:
                direction += momentum * velocity[index]
                velocity[index] = direction
            parameter[index] -= rate * direction


def _launch(ctx: Context, update_range: Any, arrays: tuple[Any, ...], *settings: Any) -> None:
    learning_rate, step, parameter, grad, *state, master = arrays
    if master is None:
        values = widened(ctx, parameter)
    else:
        follow_writes(ctx, values := master, parameter)
    operands = flat(learning_rate, step, values, widened(ctx, grad), *state)
    ctx.parallel(update_range, values.size, ctx.errors, *operands, *settings, cost=6 * values.size)
    if values is not parameter:
        convert(ctx, parameter, values)


def adamw(ctx: Context, *arrays: np.ndarray, **attrs: float) -> None:
    _launch(ctx, adamw_range, arrays, adam_settings(arrays[2].dtype, **attrs))


def sgd(ctx: Context, *arrays: np.ndarray, momentum: float, weight_decay: float) -> None:
    _launch(ctx, sgd_range, arrays, *map(compute_dtype(arrays[2].dtype).type, (momentum, weight_decay)))


@kernel
def _count_step(errors, step):
    step[0] += errors[0] == 0


def count_step(ctx: Context, step: np.ndarray) -> None:
    ctx.run(_count_step, ctx.errors, step)
