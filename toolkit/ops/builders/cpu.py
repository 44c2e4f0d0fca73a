"""The two cpu kernels behind every formula. `cpu_formulas.py` writes a formula into them, as loops of whole vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.core.widen import in_float32
from toolkit.devices.arrays import flat
from toolkit.formula.graph import Graph, Program
from toolkit.formula.series import with_series
from toolkit.formula.sweeps import Schedule, schedule
from toolkit.jit.cache import digest
from toolkit.ops.builders.broadcasting import operand_strides
from toolkit.ops.builders.cpu_formulas import elementwise_formula, rowwise_formula
from toolkit.simd.jit import kernel
from toolkit.simd.rows import is_streamed
from toolkit.simd.vectors import fence

OPERATIONS_PER_CYCLE = 8  # of a formula, on whole vectors; `cost` is about cycles
LINE = 16  # elements in an elementwise task, so that a thread's vectors are aligned


def compiled(function: Any, *variant: Any) -> Any:
    function.__qualname__ += f"_{digest(*variant)}"  # cached kernels with one symbol would be linked to each other
    return kernel(function)


@functools.cache
def _elementwise_kernel(program: Program, compute: np.dtype, streams: bool) -> Any:
    apply_formula = elementwise_formula(program, compute, streams)

    def elementwise(start, stop, outputs, inputs, layout):
        """The rows of `layout` are the output's sizes and the strides of each input. A run stays in the last axis."""
        start, stop, inner = start * LINE, min(stop * LINE, outputs[0].size), layout[0, layout.shape[1] - 1]
        while start < stop:
            length = min(stop - start, inner - start % inner)
            apply_formula(outputs, inputs, layout, start, length)
            start += length
        if streams:
            fence()

    return compiled(elementwise, program, compute, streams)


def _prepare_elementwise(graph: Graph, nodes: Sequence[int], compute: np.dtype) -> tuple[Any, list[str], int]:
    program = with_series(graph.extract(nodes)[0], 8 * compute.itemsize)
    return (
        functools.cache(functools.partial(_elementwise_kernel, program, compute)),
        graph.inputs(nodes),
        _cost(program),
    )


def _cost(program: Program) -> int:
    return 2 + len(program.code) // OPERATIONS_PER_CYCLE


def _as_arrays(values: Sequence[Any], compute: np.dtype) -> list[np.ndarray]:
    """A number is an array that broadcasts, so it needs no kernel of its own."""
    with np.errstate(over="ignore"):
        return [each if isinstance(each, np.ndarray) else np.array([each], compute) for each in values or [0]]


@functools.lru_cache(maxsize=4096)
def _layout(*shapes: tuple[int, ...]) -> np.ndarray:
    return np.array(operand_strides(*shapes), np.int64)


@in_float32
def elementwise(ctx: Any, /, *arrays: np.ndarray | None, **attrs: Any) -> None:
    named, outputs, compute = ctx.op.arguments_of(arrays, attrs)
    kernel_for, names, cost = ctx.op.prepared(_prepare_elementwise, attrs, compute)
    inputs, out = _as_arrays([named[name] for name in names], compute), outputs[0]
    layout = _layout(out.shape, *(each.shape if each.size != 1 else () for each in inputs))
    streams = (
        out.ndim > 0 and is_streamed(out) and compute.kind == "f" and all(each.dtype == compute for each in outputs)
    )
    args = tuple(flat(*outputs)), tuple(flat(*inputs)), layout
    ctx.parallel(kernel_for(streams), -(-out.size // LINE), *args, cost=cost * out.size)


@functools.cache
def _rowwise_kernel(plan: Schedule, compute: np.dtype) -> Any:
    apply_formula, held_rows = rowwise_formula(plan, compute), plan.held

    def rowwise(start, stop, outputs, inputs, columns):
        """An input is all the rows, one row or one number. `held` passes costly values on to a row's later sweeps."""
        held = np.empty(held_rows * columns, compute)
        for row in range(start, stop):
            apply_formula(outputs, inputs, held, row, columns)

    return compiled(rowwise, plan, compute)


def _prepare_rowwise(graph: Graph, nodes: Sequence[int], compute: np.dtype) -> tuple[Any, list[str], int]:
    plan, names = schedule(graph, nodes, read_once=())  # a row that was just read is in the cache
    sweeps = tuple(each._replace(program=with_series(each.program, 8 * compute.itemsize)) for each in plan.sweeps)
    cost = sum(_cost(each.program) for each in sweeps)
    return _rowwise_kernel(plan._replace(sweeps=sweeps), compute), names, cost


@in_float32
def rowwise(ctx: Any, /, *arrays: np.ndarray | None, **attrs: Any) -> None:
    named, outputs, compute = ctx.op.arguments_of(arrays, attrs)
    function, names, cost = ctx.op.prepared(_prepare_rowwise, attrs, compute)
    inputs, out = _as_arrays([named[name] for name in names], compute), outputs[0]
    args = tuple(flat(*outputs)), tuple(flat(*inputs)), out.shape[-1]
    ctx.parallel(function, out.size // out.shape[-1], *args, cost=cost * out.size)
