"""The products that the tuner tests and times."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit.core.variants import Sample
from toolkit.dtypes import bfloat16, float16, float32
from toolkit.ops.loss.linear_cross_entropy.op import linear_cross_entropy
from toolkit.ops.matmul.feed_forward import activate, project
from toolkit.ops.matmul.op import matmul

DTYPES = float16, bfloat16, float32
FORMS = {"NN": (False, False), "NT": (False, True), "TN": (True, False)}
# Batch, rows, columns and depth.
RAGGED = (
    (3, 200, 136, 328),  # an edge on every side
    (1, 131, 259, 77),  # rows that are no multiple of 16 bytes
    (1, 8, 72, 24),  # less than a tile, and less than a step
    (2, 136, 200, 4104),  # a depth to split
    (1, 2200, 4104, 136),  # several tiles for each multiprocessor
)
FEED_FORWARD_ROWS = 200, 1100  # the weights' gradients split the second
TIMED = (
    (1, 16, 4096, 4096),  # one of each size class
    (1, 1024, 768, 768),
    (1, 8192, 3072, 768),
    (1, 768, 3072, 8192),
    (1, 4096, 4096, 4096),
)


def _peer(transposes: tuple[bool, bool], torch: Any, a: Any, b: Any) -> Any:
    return (a[0].T if transposes[0] else a[0]) @ (b[0].T if transposes[1] else b[0])


def _sample(dtype: np.dtype, form: str, sizes: tuple[int, ...], is_timed: bool) -> Sample:
    (batch, rows, columns, depth), (flip_a, flip_b) = sizes, FORMS[form]
    inputs: list[tuple[int, ...]] = [
        (batch, depth, rows) if flip_a else (batch, rows, depth),
        (batch, columns, depth) if flip_b else (batch, depth, columns),
    ]
    if batch > 1:
        inputs.append((batch, columns))  # a bias
    product, name = functools.partial(matmul, transpose_a=flip_a, transpose_b=flip_b), f"{rows} x {columns} x {depth}"
    if not is_timed:
        return Sample(f"{dtype} {form} {batch} x {name}", product, inputs, dtype, is_timed=False)
    peer = functools.partial(_peer, FORMS[form])
    return Sample(name, product, inputs, dtype, flops=2 * rows * columns * depth, peer=peer)


def _loss(x: Any, weight: Any, labels: Any) -> Any:
    return linear_cross_entropy(x * 0.125, weight, labels) * len(labels)


def _feed_forward(x: Any, up: Any, down: Any, bias: Any, gate: Any = None) -> Any:
    return project(activate(x * 0.125, up, bias, gate), down, None)


def _special_outputs(dtype: np.dtype) -> Iterator[Sample]:
    """Products that are wider than their operands, and each epilogue: an activation, its derivative, and sums."""
    test = functools.partial(Sample, dtype=dtype, is_timed=False, backward=True)
    yield test(f"{dtype} linear_cross_entropy", _loss, [(200, 136), (328, 136), np.arange(200)])
    for rows in FEED_FORWARD_ROWS:
        inputs = [(rows, 136), (328, 136), (136, 328), (328,)]
        yield test(f"{dtype} GELU layers, {rows} rows", _feed_forward, inputs)
        yield test(f"{dtype} SwiGLU layers, {rows} rows", _feed_forward, [*inputs, (rows, 328)])


def samples() -> Iterator[Sample]:
    for dtype in DTYPES:
        yield from (_sample(dtype, form, sizes, False) for form in FORMS for sizes in RAGGED)
        if dtype.itemsize == 2:
            yield from _special_outputs(dtype)
    for dtype in DTYPES:
        yield from (_sample(dtype, form, sizes, True) for form in FORMS for sizes in TIMED)
