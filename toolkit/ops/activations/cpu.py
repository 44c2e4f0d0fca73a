from __future__ import annotations

import functools
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.ops.activations.cpu_gelu import vector_formula
from toolkit.ops.activations.formulas import formula, formula_name
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel


@functools.cache
def _vector_kernel(name: str, dtype: np.dtype) -> Any:
    function = inline(vector_formula(name, dtype.type))

    def activation(start, stop, x, out, exponent):
        for index in range(start, stop, simd.lanes(x)):
            simd.store_part(out, index, stop - index, function(simd.load_part(x, index, stop - index, 0)))

    def activation_backward(start, stop, x, out_grad, x_grad, exponent):
        for index in range(start, stop, simd.lanes(x)):
            slope = function(simd.load_part(x, index, stop - index, 0))
            simd.store_part(x_grad, index, stop - index, slope * simd.load_part(out_grad, index, stop - index, 0))

    return kernel(activation_backward if name.endswith("_grad") else activation)


@functools.cache
def _scalar_kernel(name: str, dtype: np.dtype) -> Any:
    function = inline(formula(name, dtype.type))

    # Unsigned indices spare the test for a negative one, so LLVM can vectorise the simple formulas.
    def activation(start, stop, x, out, exponent):
        for index in range(np.uint64(start), np.uint64(stop)):
            out[index] = function(x[index], exponent)

    def activation_backward(start, stop, x, out_grad, x_grad, exponent):
        for index in range(np.uint64(start), np.uint64(stop)):
            x_grad[index] = function(x[index], out_grad[index], exponent)

    return kernel(activation_backward if name.endswith("_grad") else activation)


@in_float32
def activate(ctx: Context, x: np.ndarray, *others: Any, approximate: str = "none", exponent: float = 1.0) -> None:
    name = formula_name(ctx.op.name, approximate)
    chosen = _vector_kernel(name, x.dtype) if "gelu" in name else _scalar_kernel(name, x.dtype)
    ctx.parallel(chosen, x.size, *flat(x, *others), x.dtype.type(exponent), cost=4 * x.size)
