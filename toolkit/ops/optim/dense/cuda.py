from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    cast_like,
    device_function,
    load_master,
    load_vector,
    map_vector,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.optim.dense.formulas import adam_corrections, adam_settings

_corrections = device_function(adam_corrections)


@functools.cache
def _weight_access(width: int) -> tuple[Any, Any]:
    @device_function
    def load_weights(parameter, master, first):
        if master is None:
            return load_vector(parameter, first, width)
        return load_master(parameter, master, first, width)

    @device_function
    def store_weights(parameter, master, first, values):
        store(parameter, first, values)
        if master is not None:
            store(master, first, values)

    return load_weights, store_weights


@functools.cache
def adamw_update(width: int) -> Any:
    load_weights, store_weights = _weight_access(width)

    @device_function
    def update(parameter, mean, square_mean, master, first, gradient, rate, steps, settings):
        """Update the vector at `first`: p -= rate * (weight_decay * p + m_hat / (sqrt(v_hat) + epsilon))."""
        correction1, correction2 = _corrections(cast_like(rate, steps), settings)
        average, squares = load_vector(mean, first, width), load_vector(square_mean, first, width)
        average += settings.gain1 * (gradient - average)
        squares += settings.gain2 * (gradient * gradient - squares)
        spread = map_vector(math.sqrt, squares) * (cast_like(rate, 1) / math.sqrt(correction2)) + settings.epsilon
        values = load_weights(parameter, master, first)
        values = values - rate * settings.weight_decay * values - rate / correction1 * average / spread
        store_weights(parameter, master, first, values)
        store(mean, first, average)
        store(square_mean, first, squares)

    return update


@functools.cache
def _adamw_kernel(width: int) -> Any:
    update = adamw_update(width)

    @cuda.jit
    def adamw(errors, learning_rate, step, parameter, grad, mean, square_mean, master, settings):
        """One thread per vector."""
        first = uint32(thread_index() * width)
        if first < parameter.size and errors[0] == 0:
            gradient = load_vector(grad, first, width)
            update(parameter, mean, square_mean, master, first, gradient, learning_rate[0], step[0], settings)

    return adamw


@functools.cache
def sgd_update(width: int) -> Any:
    load_weights, store_weights = _weight_access(width)

    @device_function
    def update(parameter, velocity, master, first, gradient, rate, momentum, weight_decay):
        """Update the vector at `first`: v = momentum * v + g + weight_decay * p, and p -= rate * v."""
        values = load_weights(parameter, master, first)
        direction = gradient + weight_decay * values
        if velocity is not None:
            direction += momentum * load_vector(velocity, first, width)
            store(velocity, first, direction)
        store_weights(parameter, master, first, values - rate * direction)

    return update


@functools.cache
def _sgd_kernel(width: int) -> Any:
    update = sgd_update(width)

    @cuda.jit
    def sgd(errors, learning_rate, step, parameter, grad, velocity, master, momentum, weight_decay):
        """One thread per vector."""
        first = uint32(thread_index() * width)
        if first < parameter.size and errors[0] == 0:
            update(
                parameter,
                velocity,
                master,
                first,
                load_vector(grad, first, width),
                learning_rate[0],
                momentum,
                weight_decay,
            )

    return sgd


def _launch(ctx: Context, make_kernel: Any, arrays: tuple[Any, ...], *settings: Any) -> None:
    parameter = arrays[2]
    width = vector_width(parameter.size, parameter.dtype)
    flat = [array and array.reshape(-1) for array in arrays]
    ctx.launch(make_kernel(width), blocks_for(parameter.size // width), THREADS, ctx.errors, *flat, *settings)


def adamw(ctx: Context, *arrays: DeviceArray, **attrs: float) -> None:
    _launch(ctx, _adamw_kernel, arrays, adam_settings(arrays[2].dtype, **attrs))


def sgd(ctx: Context, *arrays: DeviceArray, momentum: float, weight_decay: float) -> None:
    _launch(ctx, _sgd_kernel, arrays, *map(compute_dtype(arrays[2].dtype).type, (momentum, weight_decay)))


@cuda.jit
def _count_step(errors, step):
    if errors[0] == 0:
        step[0] += 1


def count_step(ctx: Context, step: DeviceArray) -> None:
    ctx.launch(_count_step, 1, 1, ctx.errors, step)
