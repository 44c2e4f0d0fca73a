"""The steps of a layer norm on a row that a team holds. The layer norm and residual kernels are made of them.

Throughout, rstd = 1 / sqrt(variance + epsilon), normal = (x - mean) * rstd, and weighted = out_grad * scale.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import RowLayout, cast_like, device_function, load, load_vector, splat, store, unrolled, vector_sum
from toolkit.ops.reduce.cuda import reduce

# Enough rows a block that its parameters, and its sums for their gradients, are a small part of its traffic.
FORWARD_ROWS, BACKWARD_ROWS = 16, 32


@device_function
def inverse_deviation(variance, epsilon):
    return cast_like(variance, 1) / math.sqrt(variance + epsilon)


@functools.cache
def centring(teams: RowLayout) -> Any:
    width, slots, loop, locate = teams.width, teams.slots, teams.loop, teams.locate
    team_sum, from_first_thread = teams.sum, teams.from_first_thread

    @device_function
    def centre(values, columns, meeting):
        """Subtract its mean from a held row, and return the mean and the variance."""
        # Measured from the row's first element, a large mean costs no precision, and a constant row is exactly zero.
        origin = from_first_thread(load(values, locate(0, columns)[1]), meeting)
        share = cast_like(origin, 1) / cast_like(origin, uint32(columns))
        total = plain_total = squares = cast_like(origin, 0)
        for slot in loop(slots):
            _, place, is_inside = locate(slot, columns)
            if is_inside:
                total += vector_sum(load_vector(values, place, width) - origin)
                plain_total += vector_sum(load_vector(values, place, width))
        offset = team_sum(total, meeting) * share
        for slot in loop(slots):
            _, place, is_inside = locate(slot, columns)
            if is_inside:
                centred = load_vector(values, place, width) - origin - offset
                store(values, place, centred)
                squares += vector_sum(centred * centred)
        mean, variance = origin + offset, team_sum(squares, meeting) * share
        plain_mean = team_sum(plain_total, meeting) * share
        # The offset is rounded as coarsely as an element, so a mean near zero is better taken from the plain sum.
        return plain_mean if mean * mean < variance else mean, variance

    return centre


@functools.cache
def normalising(teams: RowLayout) -> Any:
    width, slots, loop, locate, parameter = teams.width, teams.slots, teams.loop, teams.locate, teams.parameter

    @device_function
    def write_normalised(out, first, columns, centred, rstd, scale, shared_scale, bias, shared_bias):
        """Write the row at `first`: centred * rstd * scale + bias."""
        for slot in loop(slots):
            column, place, is_inside = locate(slot, columns)
            if is_inside:
                scaled = load_vector(centred, place, width) * rstd * parameter(scale, shared_scale, column, 1)
                store(out, first + column, scaled + parameter(bias, shared_bias, column, 0))

    return write_normalised


@functools.cache
def projecting(teams: RowLayout) -> Any:
    width, slots, loop, locate, team_sum = teams.width, teams.slots, teams.loop, teams.locate, teams.sum
    parameter, add_to = teams.parameter, column_sums(teams)[1]

    @device_function
    def project(x, out_grad, first, columns, mean, rstd, scale, shared_scale, held, meeting):
        """Read the row at `first`, and return mean(weighted) and mean(weighted * normal).

        `held` is four held rows. The first two receive normal and weighted, and the others sum the gradients of
        scale and bias.
        """
        normals, weighteds, scale_sums, bias_sums = held
        along_ones = along_normal = cast_like(mean, 0)
        for slot in loop(slots):
            column, place, is_inside = locate(slot, columns)
            if is_inside:
                normal = (load_vector(x, first + column, width) - mean) * rstd
                grad = load_vector(out_grad, first + column, width)
                weighted = grad * parameter(scale, shared_scale, column, 1)
                store(normals, place, normal)
                store(weighteds, place, weighted)
                add_to(scale_sums, place, grad * normal)
                add_to(bias_sums, place, grad)
                along_ones += vector_sum(weighted)
                along_normal += vector_sum(weighted * normal)
        share = cast_like(mean, 1) / cast_like(mean, uint32(columns))
        return team_sum(along_ones, meeting) * share, team_sum(along_normal, meeting) * share

    return project


@functools.cache
def column_sums(teams: RowLayout) -> tuple[Any, Any, Any]:
    """Sums over rows without atomics: by each thread in a held row, then by the block, and last by `finish_sums`."""
    width, slots, loop, locate = teams.width, teams.slots, teams.loop, teams.locate
    size, count, capacity, write_row = teams.size, teams.count, teams.capacity, teams.write_row

    @device_function
    def clear(sums, columns):
        for slot in loop(slots):
            store(sums, locate(slot, columns)[1], splat(cast_like(sums, 0), width))

    @device_function
    def add_to(sums, place, pack):
        store(sums, place, load_vector(sums, place, width) + pack)

    @device_function
    def write_sums(block_sums, sums, columns, exchange):
        """Write this block's row of `block_sums`, if they are wanted. RowLayout meet in the shared array `exchange`."""
        if block_sums is None:
            return
        first = uint32(cuda.blockIdx.x * columns)
        if count == 1:
            write_row(block_sums, first, columns, sums)
        else:
            write_row(exchange, uint32(cuda.threadIdx.y * capacity), columns, sums)
            cuda.syncthreads()
            column = uint32((cuda.threadIdx.y * size + cuda.threadIdx.x) * width)
            if column < columns:
                total = load_vector(exchange, column, width)
                for team in unrolled(count - 1):
                    total += load_vector(exchange, (team + 1) * capacity + column, width)
                store(block_sums, first + column, total)
            cuda.syncthreads()

    return clear, add_to, write_sums


def exchange_length(teams: RowLayout) -> int:
    return teams.count * teams.capacity if teams.count > 1 else teams.width


def block_sums_for(ctx: Context, teams: RowLayout, blocks: int, *grads: DeviceArray | None) -> list[Any]:
    """A row for each block to fill, for each parameter gradient that is wanted."""
    return [None if grad is None else ctx.empty((blocks, grad.size), teams.compute) for grad in grads]


def finish_sums(ctx: Context, block_sums: list[Any], *grads: DeviceArray | None) -> None:
    for sums, grad in zip(block_sums, grads, strict=True):
        if grad is not None:
            reduce(ctx, sums, grad, axes=(0,))
