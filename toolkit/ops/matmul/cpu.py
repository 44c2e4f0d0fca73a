"""Matmul on the CPU: blocks of both operands are copied into cache-friendly order, then multiplied in registers.

Every output element sums its terms in one fixed order, so the tasks and the threads never change a result.
"""

import functools
from typing import Any

import numpy as np

from toolkit.devices.arrays import flat
from toolkit.devices.threads import THREADS
from toolkit.formula.graph import Program
from toolkit.formula.series import with_series
from toolkit.ops.builders.cpu import compiled
from toolkit.ops.builders.cpu_formulas import elementwise_formula
from toolkit.ops.matmul.epilogue import Epilogue
from toolkit.ops.reduce.cpu import reduce
from toolkit.simd import vectors as simd
from toolkit.simd.caches import BLOCKS
from toolkit.simd.jit import kernel
from toolkit.simd.tiles import (
    CACHE_LINE,
    TILE_ROWS,
    aligned_start,
    clear_rows,
    copy_rows,
    copy_transposed,
    helper,
    keep_compact,
    multiply_panel,
    pack_panels,
    panel_width,
    round_up,
)
from toolkit.simd.vectors import pointer

DEPTH, STRIP_ROWS = BLOCKS.depth, BLOCKS.strip_rows
STRIP_STRIDE = DEPTH + 16  # not a power of two, which would put every row in the same cache sets
LARGEST_BLOCK = BLOCKS.columns  # rows and columns of the output that one task owns
SMALLEST_BLOCK = 128
WIDEST_PANEL = 64
FEW_ROWS = 3  # up to here, reading b once as it lies beats copying it


def gemm(
    ctx: Any,
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    transpose_a: bool,
    transpose_b: bool,
    epilogue: Epilogue | None = None,
) -> None:
    """out[i] = a[i] @ b[i] + bias[i], where either operand may be stored transposed."""
    (batch, rows, columns), epilogue = out.shape, epilogue or Epilogue()
    has_few_rows = rows == 1 or (rows <= FEW_ROWS and not transpose_a)
    if epilogue.sums is not None and epilogue.sums.size and (has_few_rows or out.size == 0):
        reduce(ctx, (a, b)[epilogue.summed], epilogue.sums, axes=(1,))
    if out.size == 0:
        return
    depth = b.shape[2 if transpose_b else 1]
    if bias is None:
        bias = np.empty((0, 0), out.dtype)
    block_rows, block_columns = _block_shape(batch, rows, columns)
    args: tuple[Any, ...]
    if has_few_rows:
        block_rows = rows
        multiply, args = _few_rows, (a.reshape(batch, rows, depth), b, bias, out, transpose_b, block_columns)
    else:
        sums = [np.empty((0, 0), out.dtype)] * 2
        if epilogue.sums is not None:
            sums[epilogue.summed] = epilogue.sums
        multiply, args = _blocks, (a, b, bias, out, transpose_a, transpose_b, block_rows, block_columns, *sums)
    tasks, cost = batch * -(-rows // block_rows) * -(-columns // block_columns), 2 * out.size * max(depth, 1)
    if epilogue.formula is None:
        ctx.parallel(multiply, tasks, *args, cost=cost)
    else:
        outputs, inputs = (tuple(flat(out, *others)) for others in (epilogue.outputs, epilogue.inputs))
        layout = np.array([[out.size], *[[1]] * len(inputs)], np.int64)
        after = outputs, inputs, layout, rows, columns, block_rows, block_columns
        ctx.parallel(_in_turn, tasks, multiply, args, _formula_kernel(epilogue.formula, out.dtype), after, cost=cost)


def _in_turn(start: int, stop: int, multiply: Any, args: tuple[Any, ...], apply: Any, after: tuple[Any, ...]) -> None:
    """A block meets the formula while it is in the cache. As two kernels, so that the product compiles only once."""
    for task in range(start, stop):
        multiply(task, task + 1, *args)
        apply(task, *after)


@functools.cache
def _formula_kernel(formula: Program, dtype: np.dtype) -> Any:
    apply_formula = elementwise_formula(with_series(formula, 8 * dtype.itemsize), dtype, False)

    def matmul_formula(task, outputs, inputs, layout, rows, columns, block_rows, block_columns):
        down, across = -(-rows // block_rows), -(-columns // block_columns)
        matrix, first_row = task // (down * across), task % down * block_rows
        first_column = task // down % across * block_columns
        for row in range(first_row, min(first_row + block_rows, rows)):
            first = (matrix * rows + row) * columns + first_column
            apply_formula(outputs, inputs, layout, first, min(block_columns, columns - first_column))

    return compiled(matmul_formula, formula, dtype)


def _block_shape(batch: int, rows: int, columns: int) -> tuple[int, int]:
    """Large blocks copy least. Cut them further only until the threads get even shares."""
    down, across = -(-rows // LARGEST_BLOCK), -(-columns // LARGEST_BLOCK)
    while (tasks := batch * down * across) % THREADS and tasks < 8 * THREADS:
        if max(rows // down, columns // across) < SMALLEST_BLOCK:
            break
        if rows // down >= columns // across:
            down += 1
        else:
            across += 1
    return round_up(-(-rows // down), TILE_ROWS), round_up(-(-columns // across), WIDEST_PANEL)


@helper
def workspace_size(depth, block_columns):
    return (min(DEPTH, depth) + 1) * block_columns + STRIP_ROWS * (STRIP_STRIDE + WIDEST_PANEL) + CACHE_LINE


@kernel
def _blocks(start, stop, a, b, bias, out, transpose_a, transpose_b, block_rows, block_columns, a_sums, b_sums):
    """A task owns one block of one output matrix."""
    workspace = np.empty(workspace_size(b.shape[2 if transpose_b else 1], block_columns), out.dtype)
    _, rows, columns = out.shape
    down, across = -(-rows // block_rows), -(-columns // block_columns)
    for task in range(start, stop):
        matrix, first_row = task // (down * across), task % down * block_rows
        first_column = task // down % across * block_columns
        block = matrix, first_row, min(first_row + block_rows, rows), first_column
        count = min(block_columns, columns - first_column)
        multiply_block(workspace, a, b, bias, out, transpose_a, transpose_b, block, count, a_sums, b_sums)


@helper
def _sum_strip(sums, strip, height, steps, is_first):
    keep_compact()
    for row in range(height):
        total = simd.full(strip, 0)
        for step in range(0, steps, simd.lanes(strip)):
            total += simd.load_part(strip, row * STRIP_STRIDE + step, steps - step, 0)
        sums[row] = simd.sum_lanes(total) if is_first else sums[row] + simd.sum_lanes(total)


@helper
def _sum_panels(sums, panels, count, steps, is_first):
    keep_compact()
    width = panel_width(panels)
    for column in range(0, count, simd.lanes(panels)):
        total = simd.full(panels, 0)
        for step in range(steps):
            total += simd.load(panels, (column - column % width) * steps + step * width + column % width)
        earlier = simd.load_part(sums, column, 0 if is_first else count - column, 0)
        simd.store_part(sums, column, count - column, earlier + total)


@helper
def multiply_block(
    workspace, a, b, bias, out, transpose_a, transpose_b, block, block_columns, a_sums=None, b_sums=None
):
    """Of the blocks that copy the same part of an operand, the first also sums it over the depth, if that is wanted."""
    keep_compact()
    matrix, first_row, end_row, first_column = block
    _, rows, columns = out.shape
    depth, width = b.shape[2 if transpose_b else 1], panel_width(out)
    strip = aligned_start(workspace)
    edge = pointer(strip, STRIP_ROWS * STRIP_STRIDE)
    bias_row = pointer(edge, STRIP_ROWS * WIDEST_PANEL)
    panels = pointer(bias_row, round_up(block_columns, width))
    clear_rows(bias_row, 0, 1, round_up(block_columns, width))
    if bias.size:
        copy_rows(bias_row, 0, pointer(bias, matrix * columns + first_column), 0, 1, block_columns)

    a_matrix, b_matrix = pointer(a, matrix * rows * depth), pointer(b, matrix * depth * columns)
    step_stride, column_stride = (1, depth) if transpose_b else (columns, 1)
    for first_step in range(0, max(depth, 1), DEPTH):  # with no depth, one pass writes the bias
        steps = min(DEPTH, depth - first_step)
        b_corner = pointer(b_matrix, first_step * step_stride + first_column * column_stride)
        pack_panels(panels, b_corner, step_stride, column_stride, steps, block_columns)
        if b_sums is not None and b_sums.size and first_row == 0:
            _sum_panels(pointer(b_sums, matrix * columns + first_column), panels, block_columns, steps, first_step == 0)
        for row in range(first_row, end_row, STRIP_ROWS):
            height = min(STRIP_ROWS, end_row - row)
            if transpose_a:
                copy_transposed(strip, STRIP_STRIDE, pointer(a_matrix, first_step * rows + row), rows, steps, height)
            else:
                copy_rows(strip, STRIP_STRIDE, pointer(a_matrix, row * depth + first_step), depth, height, steps)
            if a_sums is not None and a_sums.size and first_column == 0:
                _sum_strip(pointer(a_sums, matrix * rows + row), strip, height, steps, first_step == 0)
            for column in range(0, block_columns, width):
                corner = pointer(out, (matrix * rows + row) * columns + first_column + column)
                # The product writes whole panels, so a narrower last one goes through `edge`.
                filled = min(width, block_columns - column)
                sums, stride = (corner, columns) if filled == width else (edge, width)
                if filled < width and first_step:
                    copy_rows(edge, width, corner, columns, height, filled)
                addend, addend_stride = (sums, stride) if first_step else (pointer(bias_row, column), 0)
                panel = pointer(panels, column * steps)
                multiply_panel(
                    sums, stride, addend, addend_stride, strip, STRIP_STRIDE, 1, panel, width, steps, height, None
                )
                if filled < width:
                    copy_rows(corner, columns, edge, width, height, filled)


@kernel
def _few_rows(start, stop, a, b, bias, out, transpose_b, block_columns):
    """Decoding: memory sets the pace, so a task streams through its columns of b, several rows at a time."""
    columns = out.shape[2]
    across = -(-columns // block_columns)
    for task in range(start, stop):
        matrix, first_column = task // across, task % across * block_columns
        multiply_few_rows(
            a, b, bias, out, transpose_b, matrix, first_column, min(block_columns, columns - first_column)
        )


@helper
def multiply_few_rows(a, b, bias, out, transpose_b, matrix, first_column, count):
    (_, rows, columns), depth = out.shape, a.shape[2]
    sums = pointer(out, matrix * rows * columns + first_column)
    if bias.size:
        copy_rows(sums, columns, pointer(bias, matrix * columns + first_column), 0, rows, count)
    else:
        clear_rows(sums, columns, rows, count)
    a_matrix, b_matrix = pointer(a, matrix * rows * depth), pointer(b, matrix * depth * columns)
    if transpose_b:
        _add_dot_products(sums, columns, a_matrix, pointer(b_matrix, first_column * depth), rows, depth, count)
    else:
        _add_scaled_rows(sums, columns, a_matrix, pointer(b_matrix, first_column), rows, depth, count)


@helper
def _add_dot_products(sums, stride, a, b, rows, depth, count):
    """sums[row, column] += a[row, :] . b[column, :]"""
    for first in range(0, count, 4):
        # Past the last column, repeat it and drop the result.
        b0, b1 = pointer(b, first * depth), pointer(b, min(first + 1, count - 1) * depth)
        b2, b3 = pointer(b, min(first + 2, count - 1) * depth), pointer(b, min(first + 3, count - 1) * depth)
        for row in range(rows):
            dot0 = dot1 = dot2 = dot3 = simd.full(a, 0)
            for step in range(0, depth, simd.lanes(a)):
                left = depth - step
                for line in range(4):  # of the four columns after the next, which follow in memory
                    simd.prefetch_far(b, (first + 8) * depth + 4 * step + line * simd.lanes(a))
                factor = simd.load_part(a, row * depth + step, left, 0)
                dot0 += factor * simd.load_part(b0, step, left, 0)
                dot1 += factor * simd.load_part(b1, step, left, 0)
                dot2 += factor * simd.load_part(b2, step, left, 0)
                dot3 += factor * simd.load_part(b3, step, left, 0)
            dots = simd.sum_lanes(dot0), simd.sum_lanes(dot1), simd.sum_lanes(dot2), simd.sum_lanes(dot3)
            for column in range(min(4, count - first)):
                sums[row * stride + first + column] += dots[column]


@helper
def _add_scaled_rows(sums, stride, a, b, rows, depth, count):
    """sums[row, :] += a[row, step] * b[step, :] for every step"""
    lanes = simd.lanes(a)
    whole_steps, whole_columns = depth - depth % 8, count - count % lanes
    for first in range(0, whole_steps, 8):
        for row in range(rows):
            factors = pointer(a, row * depth + first)
            for column in range(0, whole_columns, lanes):
                total = simd.load(sums, row * stride + column)
                for step in range(8):
                    simd.prefetch_far(b, (first + step + 8) * stride + column)
                    total = simd.fma(factors[step], simd.load(b, (first + step) * stride + column), total)
                simd.store(sums, row * stride + column, total)
    for column in range(0, count, lanes):
        left = count - column
        for row in range(rows):
            total = simd.load_part(sums, row * stride + column, left, 0)
            for step in range(whole_steps if column < whole_columns else 0, depth):
                total = simd.fma(a[row * depth + step], simd.load_part(b, step * stride + column, left, 0), total)
            simd.store_part(sums, row * stride + column, left, total)
