from __future__ import annotations

from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.widen import in_float32
from toolkit.ops.attention.rope import phases
from toolkit.simd import vectors as simd
from toolkit.simd.jit import inline, kernel

sine_and_cosine = inline(phases.sine_and_cosine)
SINGLE_TERMS, DOUBLE_TERMS = (phases.series_terms(np.dtype(each)) for each in (np.float32, np.float64))


@kernel
def rotate_tokens(start, stop, out, x, positions, frequencies, first_position, interleaved, sine_gain, gain):
    """x: [batch, length, heads, size]. A token's sines and cosines serve all its heads."""
    _, length, heads, size = x.shape
    pairs, terms = size // 2, SINGLE_TERMS if x.itemsize == 4 else DOUBLE_TERMS
    sines, cosines = np.empty(pairs, x.dtype), np.empty(pairs, x.dtype)
    for token in range(start, stop):
        position = first_position + token % length
        if positions is not None:
            position = positions[token % positions.size]
        for i in range(pairs):
            sine, cosine = sine_and_cosine(position, frequencies[i], x.dtype.type, terms)
            sines[i], cosines[i] = sine * sine_gain, cosine * gain
        for head in range(token * heads, (token + 1) * heads):
            source, target = simd.pointer(x, head * size), simd.pointer(out, head * size)
            if interleaved:
                for i in range(pairs):
                    a, b = source[2 * i], source[2 * i + 1]
                    target[2 * i], target[2 * i + 1] = a * cosines[i] - b * sines[i], a * sines[i] + b * cosines[i]
                continue
            for i in range(0, pairs, simd.lanes(x)):
                count = pairs - i
                low, high = simd.load_part(source, i, count, 0), simd.load_part(source, pairs + i, count, 0)
                sin, cos = simd.load_part(sines, i, count, 0), simd.load_part(cosines, i, count, 0)
                simd.store_part(target, i, count, low * cos - high * sin)
                simd.store_part(target, pairs + i, count, low * sin + high * cos)


@in_float32
def rotate(ctx: Context, x: Any, positions: Any, frequencies: Any, out: Any, **attrs: Any) -> None:
    gain, real = attrs.get("gain", 1.0), x.dtype.type
    inputs = x, None if positions is None else positions.reshape(-1), frequencies, ctx.offset("x")[1]
    settings = attrs.get("interleaved", False), real(-gain if attrs.get("inverse") else gain), real(gain)
    ctx.parallel(rotate_tokens, x.shape[0] * x.shape[1], out, *inputs, *settings, cost=3 * x.size)
