from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray, flat
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    device_function,
    load_vector,
    map_vector,
    splat,
    store,
    thread_index,
    vector_width,
)
from toolkit.ops.activations.formulas import formula, formula_name


@functools.cache
def _kernel(name: str, compute: np.dtype, width: int) -> Any:
    function = device_function(formula(name, compute.type))

    def activation(x, out, exponent):
        """One thread a pack."""
        first = uint32(thread_index() * width)
        if first < x.size:
            store(out, first, map_vector(function, load_vector(x, first, width), splat(exponent, width)))

    def activation_backward(x, out_grad, x_grad, exponent):
        """One thread a pack."""
        first = uint32(thread_index() * width)
        if first < x.size:
            values, grads = load_vector(x, first, width), load_vector(out_grad, first, width)
            store(x_grad, first, map_vector(function, values, grads, splat(exponent, width)))

    return cuda.jit(activation_backward if name.endswith("_grad") else activation)


def activate(ctx: Context, x: DeviceArray, *others: Any, approximate: str = "none", exponent: float = 1.0) -> None:
    compute, width = compute_dtype(x.dtype), vector_width(x.size, x.dtype)
    kernel = _kernel(formula_name(ctx.op.name, approximate), compute, width)
    ctx.launch(kernel, blocks_for(x.size // width), THREADS, *flat(x, *others), compute.type(exponent))
