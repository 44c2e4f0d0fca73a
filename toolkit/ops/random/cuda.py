from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import libdevice
from numpy import float32, uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.kernel import (
    THREADS,
    blocks_for,
    device_function,
    divmod32,
    load,
    load_vector,
    store,
    strided_layout,
    strided_offset,
    thread_index,
    unrolled,
)
from toolkit.ops.random.draws import GROUP, draw_functions, kind_and_bounds, runs_of


@device_function
def on_circle32(turns):
    """`cospi` has no slow path for huge angles, which `cos` keeps in local memory."""
    return libdevice.cospif(turns + turns), libdevice.sinpif(turns + turns)


@device_function
def on_circle64(turns):
    return libdevice.cospi(turns + turns), libdevice.sinpi(turns + turns)


@device_function
def log32(x):
    return float32(math.log(x))


@functools.cache
def _kernel(kind: str) -> Any:
    draw = draw_functions(device_function, on_circle32, on_circle64, log32)[kind]
    value_type = getattr(np, "int64" if kind == "integer" else kind.split("_")[1])

    @cuda.jit
    def draw_groups(out, key, groups, first, pitch, layout, bounds):
        """One thread per group of four global elements that a run touches. out: [runs, length]"""
        runs, length = out.shape
        run, step = divmod32(thread_index(), groups)
        if run >= runs:
            return
        start = first + strided_offset(run, layout) * pitch
        values = cuda.local.array(GROUP, value_type, alignment=16)
        values[0], values[1], values[2], values[3] = draw(load(key, 0), load(key, 1), (start >> 2) + step, bounds)
        column = step * GROUP - (start & GROUP - 1)
        element = uint32(run * length + column)
        if column >= 0 and column + GROUP <= length and element % GROUP == 0:
            store(out, element, load_vector(values, 0, GROUP))
            return
        for offset in unrolled(GROUP):
            if 0 <= column + offset < length:
                store(out, element + offset, values[offset])

    return draw_groups


def draw(
    ctx: Context, key: DeviceArray, out: DeviceArray, *, shape: Any, dtype: Any, like: Any = (), **law: Any
) -> None:
    runs, (kind, bounds) = runs_of(ctx, out), kind_and_bounds(out.dtype, **law)
    is_aligned = runs.first % GROUP == 0 and (runs.pitch % GROUP == 0 or runs.length == out.size)
    rows, groups = out.reshape(-1, runs.length), blocks_for(runs.length + (0 if is_aligned else GROUP - 1), GROUP)
    place = (runs.first, runs.pitch, strided_layout(runs.sizes, runs.strides))
    ctx.launch(_kernel(kind), blocks_for(rows.shape[0] * groups), THREADS, rows, key, groups, *place, bounds)
