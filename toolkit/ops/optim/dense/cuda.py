"""The launchers take any number of sets of their op's inputs, and update many in each launch."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    cast_like,
    copy_vector,
    device_function,
    load_master,
    load_vector,
    map_vector,
    rolled,
    store,
    unrolled,
    vector_width,
)
from toolkit.ops.optim.cuda_tables import column, find_tensor, part_of
from toolkit.ops.optim.dense.formulas import adam_corrections, adam_settings

TENSORS_PER_LAUNCH = 70
"""Each takes 56 bytes of the kernel's 4,096 of parameters."""
COUNTS_PER_LAUNCH = 256
CHUNK = 4096
"""The elements that a block updates."""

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
def _adamw_step(width: int) -> Any:
    update = adamw_update(width)

    @device_function
    def adamw_step(parameter, state, first, gradient, rate, step, settings):
        update(parameter, state[0], state[1], state[2], first, gradient, rate, step[0], settings)

    return adamw_step


@functools.cache
def _sgd_step(width: int) -> Any:
    update = sgd_update(width)

    @device_function
    def sgd_step(parameter, state, first, gradient, rate, step, settings):
        update(parameter, state[0], state[1], first, gradient, rate, settings[0], settings[1])

    return sgd_step


@functools.cache
def _update_kernel(name: str, dtype: np.dtype) -> Any:
    WIDTH, STORED_WIDTH = vector_width(0, compute_dtype(dtype)), vector_width(0, dtype)
    IS_STAGED = STORED_WIDTH > WIDTH
    STAGED = CHUNK if IS_STAGED else 1
    vector_step, element_step = map(_adamw_step if name == "adamw" else _sgd_step, (WIDTH, 1))

    @device_function
    def copy_chunk(target, source, count):
        for turn in unrolled(CHUNK // (THREADS * STORED_WIDTH)):
            first = uint32((turn * THREADS + cuda.threadIdx.x) * STORED_WIDTH)
            if first < count:
                copy_vector(target, first, source, first, STORED_WIDTH)

    def update(errors, learning_rate, first_blocks, sizes, steps, parameters, grads, states, settings):
        """A block owns a chunk of one tensor, and a thread takes 16 bytes of its state at a time.

        That is half a vector of 16-bit data, which therefore passes through shared memory. So every access moves 16
        bytes, and a warp's fill whole sectors.
        """
        if errors[0] != 0:
            return
        tensor, chunk = find_tensor(first_blocks, cuda.blockIdx.x)
        start, rate, step = chunk * CHUNK, learning_rate[0], part_of(steps, tensor, 0, 1)
        count = min(sizes[tensor] - start, CHUNK)
        parameter, grad = part_of(parameters, tensor, start, count), part_of(grads, tensor, start, count)
        state = (
            part_of(states[0], tensor, start, count),
            part_of(states[1], tensor, start, count),
            part_of(states[2], tensor, start, count),
        )
        in_vectors, values, gradients = count - count % STORED_WIDTH, parameter, grad
        if IS_STAGED:
            values = cuda.shared.array(STAGED, parameter.dtype, alignment=16)
            gradients = cuda.shared.array(STAGED, parameter.dtype, alignment=16)
            copy_chunk(values, parameter, in_vectors)
            copy_chunk(gradients, grad, in_vectors)
            cuda.syncthreads()
        for turn in rolled(CHUNK // (THREADS * WIDTH)):
            first = uint32((turn * THREADS + cuda.threadIdx.x) * WIDTH)
            if first < in_vectors:
                vector_step(values, state, first, load_vector(gradients, first, WIDTH), rate, step, settings)
        if IS_STAGED:
            cuda.syncthreads()
            copy_chunk(parameter, values, in_vectors)
        last = uint32(in_vectors + cuda.threadIdx.x)
        if last < count:
            element_step(parameter, state, last, load_vector(grad, last, 1), rate, step, settings)

    update.__name__ = update.__qualname__ = name
    return cuda.jit(launch_bounds=(THREADS, 2))(update)


def _launch(ctx: Context, name: str, arrays: tuple[Any, ...], inputs: int, settings_for: Any) -> None:
    """A set of `inputs` arrays is the learning rate, the step count, the parameter, its gradient and its state."""
    alike: dict[Any, list[Any]] = {}
    for first in range(0, len(arrays), inputs):
        rate, *own = arrays[first : first + inputs]
        if own[1].size:
            alike.setdefault((rate, *(array and array.dtype for array in own)), []).append(own)
    for (rate, _, dtype, *_), sets in alike.items():
        for first in range(0, len(sets), TENSORS_PER_LAUNCH):
            part = sets[first : first + TENSORS_PER_LAUNCH]
            sizes = [own[1].size for own in part] + [0] * (TENSORS_PER_LAUNCH - len(part))
            *first_blocks, blocks = itertools.accumulate((blocks_for(size, CHUNK) for size in sizes), initial=0)
            steps, parameters, grads, *state = (column(each, TENSORS_PER_LAUNCH) for each in zip(*part, strict=True))
            places = (tuple(map(uint32, each)) for each in (first_blocks, sizes))
            args = (*places, steps, parameters, grads, (*state, None)[:3], settings_for(dtype))
            ctx.launch(_update_kernel(name, dtype), blocks, THREADS, ctx.errors, rate, *args)


def adamw(ctx: Context, *arrays: DeviceArray, **attrs: float) -> None:
    _launch(ctx, "adamw", arrays, 7, functools.partial(adam_settings, **attrs))


def sgd(ctx: Context, *arrays: DeviceArray, momentum: float, weight_decay: float) -> None:
    _launch(ctx, "sgd", arrays, 6, lambda dtype: tuple(map(compute_dtype(dtype).type, (momentum, weight_decay))))


@cuda.jit
def _count_step(errors, step):
    if errors[0] == 0:
        step[0] += 1


@cuda.jit
def _count_steps(errors, steps):
    """A block, of one thread, for each count."""
    if errors[0] == 0:
        steps[uint32(cuda.blockIdx.x)][0] += 1


def count_step(ctx: Context, *steps: DeviceArray) -> None:
    if len(steps) == 1:
        return ctx.launch(_count_step, 1, 1, ctx.errors, *steps)
    for first in range(0, len(steps), COUNTS_PER_LAUNCH):
        part = steps[first : first + COUNTS_PER_LAUNCH]
        ctx.launch(_count_steps, len(part), 1, ctx.errors, column(part, COUNTS_PER_LAUNCH))
