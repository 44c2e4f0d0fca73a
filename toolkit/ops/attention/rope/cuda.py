from __future__ import annotations

import functools
from typing import Any

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.dtypes import compute_dtype
from toolkit.kernel import (
    THREADS,
    blocks_for,
    device_function,
    divmod32,
    load,
    load_vector,
    rolled,
    store,
    thread_index,
    unrolled,
    vector_width,
)
from toolkit.ops.attention.rope import phases

sine_and_cosine = device_function(phases.sine_and_cosine)
MAX_TOKENS_PER_THREAD, MIN_THREADS = 8, 2048


@functools.cache
def _kernel(width: int, interleaved: bool, dtype: Any) -> Any:
    compute, TERMS, ELEMENTS = dtype.type, phases.series_terms(dtype), 2 * width
    STEP, GAP = (2, 1) if interleaved else (1, width)  # in a thread's elements: between pairs, and within one

    @cuda.jit(launch_bounds=(THREADS, 2))
    def rope(out, x, positions, frequencies, first_position, tokens_per_thread, sine_gain, gain):
        """A thread owns `width` pairs, which are two vectors, in every head of a few tokens.

        So it finds each sine and cosine once for all the heads. x: [batch, length, heads, size]
        """
        batch, length, heads, size = x.shape
        run, part = divmod32(thread_index(), size // ELEMENTS)
        pair = part * width
        own = load_vector(frequencies, pair, width)
        values = cuda.local.array(ELEMENTS, compute, alignment=16)
        sines, cosines = cuda.local.array(width, compute), cuda.local.array(width, compute)
        for turn in rolled(min(tokens_per_thread, batch * length - run * tokens_per_thread)):
            token = uint32(run * tokens_per_thread + turn)
            position = first_position + divmod32(token, length)[1]
            if positions is not None:
                position = load(positions, divmod32(token, positions.size)[1])
            for i in unrolled(width):
                sine, cosine = sine_and_cosine(position, own[i], compute, TERMS)
                sines[i], cosines[i] = sine * sine_gain, cosine * gain
            for head in rolled(heads):
                first = uint32((token * heads + head) * size + pair * STEP)
                second = uint32(first + (width if interleaved else size // 2))
                store(values, 0, load_vector(x, first, width))
                store(values, width, load_vector(x, second, width))
                for i in unrolled(width):
                    a, b = values[i * STEP], values[i * STEP + GAP]
                    values[i * STEP], values[i * STEP + GAP] = (
                        a * cosines[i] - b * sines[i],
                        a * sines[i] + b * cosines[i],
                    )
                store(out, first, load_vector(values, 0, width))
                store(out, second, load_vector(values, width, width))

    return rope


def rotate(ctx: Context, x: Any, positions: Any, frequencies: Any, out: Any, **attrs: Any) -> None:
    interleaved, gain, inverse = attrs.get("interleaved", False), attrs.get("gain", 1.0), attrs.get("inverse")
    tokens, pairs, compute = x.shape[0] * x.shape[1], x.shape[3] // 2, compute_dtype(x.dtype)
    width = vector_width(pairs, x.dtype)
    tokens_per_thread = min(max(tokens * pairs // width // MIN_THREADS, 1), MAX_TOKENS_PER_THREAD)
    blocks = blocks_for(blocks_for(tokens, tokens_per_thread) * pairs // width)
    settings = ctx.offset("x")[1], tokens_per_thread, compute.type(-gain if inverse else gain), compute.type(gain)
    ctx.launch(_kernel(width, interleaved, compute), blocks, THREADS, out, x, positions, frequencies, *settings)
