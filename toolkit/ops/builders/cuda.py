"""The two CUDA kernels behind every formula. `cuda_formulas.py` writes a formula into them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import cuda
from numpy import uint32

from toolkit.devices.arrays import DeviceArray, flat
from toolkit.formula.graph import Graph, Program
from toolkit.formula.sweeps import Schedule, schedule
from toolkit.kernel import (
    THREADS,
    WARP_SIZE,
    RowLayout,
    blocks_for,
    maximum,
    row_layout,
    strided_layout,
    thread_index,
    unrolled,
    vector_max,
    vector_sum,
    vector_width,
)
from toolkit.ops.builders.broadcasting import operand_strides
from toolkit.ops.builders.cuda_formulas import elementwise_formula, rowwise_formula

MAX_ROWS_PER_BLOCK = 8


def _named(function: Any, name: str) -> Any:
    """Profiles and the sanitizer name a kernel by its function."""
    function.__name__ = function.__qualname__ = name if name.isidentifier() and name.isascii() else function.__name__
    return function


@functools.cache
def _elementwise_kernel(name: str, program: Program, compute: np.dtype, width: int) -> Any:
    apply_formula = elementwise_formula(program, compute, width)

    def elementwise(outputs, inputs):
        """One thread per vector of the output.

        An input is a number, an array like the output, or (array, strided layout, whether its last axis is broadcast).
        """
        index = thread_index()
        if index * width < outputs[0].size:
            apply_formula(outputs, inputs, index)

    return cuda.jit(_named(elementwise, name))


def _program(graph: Graph, nodes: Sequence[int]) -> tuple[Program, list[str]]:
    return graph.extract(nodes)[0], graph.inputs(nodes)


def _number(value: Any, compute: np.dtype) -> Any:
    with np.errstate(over="ignore"):
        return compute.type(value)


def elementwise(ctx: Any, /, *arrays: DeviceArray | None, **attrs: Any) -> None:
    named, outputs, compute = ctx.op.arguments_of(arrays, attrs)
    program, names = ctx.op.prepared(_program, attrs)
    operands, out = {name: named[name] for name in names if isinstance(named[name], DeviceArray)}, outputs[0]
    shape, *strides = operand_strides(out.shape, *(each.shape for each in operands.values()))
    widest = max((each.dtype for each in (*operands.values(), *outputs)), key=lambda dtype: dtype.itemsize)
    width = vector_width(shape[-1], widest)
    inputs: dict[str, Any] = {name: array.reshape(-1) for name, array in operands.items()}
    if any(array.size != out.size for array in operands.values()):
        vectors = (*shape[:-1], shape[-1] // width)
        for name, steps in zip(operands, strides, strict=True):
            inputs[name] = inputs[name], strided_layout(vectors, (*steps[:-1], steps[-1] * width)), steps[-1] == 0
    values = [inputs[name] if name in inputs else _number(named[name], compute) for name in names] or [0]
    kernel = _elementwise_kernel(ctx.op.name, program, compute, width)
    ctx.launch(kernel, blocks_for(out.size // width), THREADS, tuple(flat(*outputs)), tuple(values))


@functools.cache
def _rowwise_kernel(name: str, plan: Schedule, layout: RowLayout) -> Any:
    compute = layout.compute
    apply_sweep = rowwise_formula(plan, np.dtype(compute), layout.width)
    sweeps, held_rows, lowest = len(plan.sweeps), max(plan.held, 1), compute(-math.inf)
    maxima = sum(1 << index for index, sweep in enumerate(plan.sweeps) if sweep.reduction == "max")

    def rowwise(outputs, inputs, scratch, rows, columns):
        """One warp per row, or one block if the row is too wide for a warp's registers.

        Each sweep but the last reduces a term along the row. What a later sweep needs stays in `held`, so that global
        memory is read once. An input is a number, or (array, the distance between its rows).
        """
        smem_reduce = cuda.shared.array(WARP_SIZE, compute)
        statistics = cuda.local.array(sweeps, compute)
        in_registers = cuda.local.array((held_rows, layout.held), compute, alignment=16)
        held = in_registers if scratch is None else scratch[cuda.blockIdx.x]
        for row in layout.rows(rows):
            for sweep in unrolled(sweeps):
                takes_max = maxima >> sweep & 1
                acc = lowest if takes_max else compute(0)
                for slot in layout.loop(layout.slots):
                    column, place, is_inside = layout.locate(slot, columns)
                    if is_inside:
                        term = apply_sweep(sweep, outputs, inputs, held, statistics, row, columns, column, place)
                        acc = maximum(acc, vector_max(term)) if takes_max else acc + vector_sum(term)
                if sweep < sweeps - 1:
                    statistics[sweep] = layout.max(acc, smem_reduce) if takes_max else layout.sum(acc, smem_reduce)

    return cuda.jit(launch_bounds=layout.launch_bounds(256 // held_rows))(_named(rowwise, name))


def rowwise(ctx: Any, /, *arrays: DeviceArray | None, **attrs: Any) -> None:
    named, outputs, compute = ctx.op.arguments_of(arrays, attrs)
    tensors = tuple(name for name, value in named.items() if isinstance(value, DeviceArray))
    plan, names = ctx.op.prepared(schedule, attrs, tensors)
    columns = outputs[0].shape[-1]
    rows, layout = outputs[0].size // columns, row_layout(columns, named[tensors[0]].dtype)
    inputs = [
        (named[name].reshape(-1), uint32(columns * (named[name].size > columns)))
        if name in tensors
        else _number(named[name], compute)
        for name in names
    ]
    blocks = layout.blocks(rows, MAX_ROWS_PER_BLOCK)
    scratch = layout.scratch(ctx, blocks, max(plan.held, 1))
    args = tuple(flat(*outputs)), tuple(inputs or [0]), scratch, uint32(rows), uint32(columns)
    ctx.launch(_rowwise_kernel(ctx.op.name, plan, layout), blocks, layout.block, *args)
