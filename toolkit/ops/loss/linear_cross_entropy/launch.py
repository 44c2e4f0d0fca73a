"""For each chunk of words, the launchers call the device's kernels for matmul and for cross-entropy.

A chunk's logits are float32 for 16-bit data, and so is the sum of x's gradient over the chunks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit import interrupts
from toolkit.core.context import Context
from toolkit.devices.arrays import Array, window
from toolkit.dtypes import compute_dtype
from toolkit.ops.matmul.launch import gemm_for
from toolkit.sharding.spec import split_bounds


def chunks_per_shard(vocabulary: int, words: int, shards: tuple[int, ...]) -> int:
    """Enough for the first shard, which is the largest."""
    return -(-vocabulary // (math.prod(shards) * words))


class _Chunks:
    """One shard's operands, in the dtype that the device multiplies."""

    def __init__(self, ctx: Context, x: Array, weight: Array, labels: Array, largest: Array, **attrs: Any) -> None:
        self.ctx, self.weight, self.labels, self.count, self.attrs = ctx, weight, labels, largest.shape[0], attrs
        self.compute = compute_dtype(x.dtype)
        self.dtype = self.compute if ctx.device.family == "cpu" else x.dtype
        self.x = self.converted(x, self.dtype).reshape(1, labels.size, x.shape[-1])
        self.kernels = interrupts.import_module(f"toolkit.ops.loss.cross_entropy.{ctx.device.family}")

    def converted(self, array: Array, dtype: np.dtype) -> Array:
        if array.dtype == dtype:
            return array
        self.ctx.device.accumulate(result := self.ctx.zeros(array.shape, dtype), array)
        return result

    def product(self, a: Array, b: Array, dtype: np.dtype, transpose_a: bool, transpose_b: bool) -> Array:
        out = self.ctx.empty((1, a.shape[2 if transpose_a else 1], b.shape[1 if transpose_b else 2]), dtype)
        if out.size:
            gemm_for(self.ctx.device.family)(self.ctx, a, b, None, out, transpose_a, transpose_b)
        return out

    def __iter__(self) -> Iterator[tuple[int, int, Array, Array, tuple[int, ...]]]:
        """For each chunk that has words: its row of the terms, its first local word, weights, logits and settings."""
        (vocabulary, width), words, shards = self.ctx.global_shape("weight"), self.attrs["words"], self.attrs["shards"]
        bounds, per_shard = split_bounds(vocabulary, shards), chunks_per_shard(vocabulary, words, shards)
        for row in range(self.count):
            shard, chunk = divmod(self.ctx.offset("largest")[0] + row, per_shard)
            first, count = bounds[shard][0] + chunk * words, min(words, bounds[shard][1] - chunk * words)
            if count > 0:
                local = first - self.ctx.offset("weight")[0]
                own = self.converted(self.ctx.device.clone(window(self.weight, (local, 0), (count, width))), self.dtype)
                own = own.reshape(1, count, width)
                logits = self.product(self.x, own, self.compute, False, True)
                yield row, local, own, logits, (count, first, vocabulary, int(self.attrs["ignore_index"]))


def _row(terms: Array, row: int) -> Any:
    tokens = terms.size // terms.shape[0]
    return window(terms.reshape(-1), (row * tokens,), (tokens,))


def forward(ctx: Context, x: Array, weight: Array, labels: Array, *terms: Array, **attrs: Any) -> None:
    for each in terms:  # for a chunk with no words
        ctx.fill(each, np.finfo(each.dtype).min if each is terms[3] else 0)
    chunks = _Chunks(ctx, x, weight, labels, terms[3], **attrs)
    own_terms = [ctx.empty((labels.size,), chunks.compute) for _ in terms]
    for row, _, _, logits, settings in chunks:
        chunks.kernels.find_terms(ctx, settings, logits, labels, None, *own_terms)
        for whole, own in zip(terms, own_terms, strict=True):
            ctx.device.copy(_row(whole, row), window(own))


def backward(ctx: Context, x: Array, weight: Array, labels: Array, *arrays: Array, **attrs: Any) -> None:
    *terms, x_grad, weight_grad = arrays
    chunks = _Chunks(ctx, x, weight, labels, terms[0], **attrs)
    x_sums = None if x_grad is None else ctx.zeros(chunks.x.shape, chunks.compute)
    for row, first, own, logits, settings in chunks:
        logits_grad, own_terms = ctx.empty(logits.shape, chunks.dtype), [ctx.device.clone(_row(t, row)) for t in terms]
        chunks.kernels.find_gradient(ctx, settings, logits, labels, *own_terms, logits_grad)
        if x_sums is not None:
            ctx.device.accumulate(x_sums, chunks.product(logits_grad, own, chunks.compute, False, False))
        if weight_grad is not None:
            found = chunks.converted(chunks.product(logits_grad, chunks.x, chunks.dtype, True, False), weight.dtype)
            ctx.device.copy(window(weight_grad, (first, 0), own.shape[1:]), window(found.reshape(own.shape[1:])))
    if x_sums is not None:
        ctx.device.copy_whole(x_grad, chunks.converted(x_sums, x.dtype).reshape(x.shape))
