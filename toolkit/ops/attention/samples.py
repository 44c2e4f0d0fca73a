"""The calls of attention that the tuner tests and times."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from toolkit.core.variants import Sample
from toolkit.dtypes import bfloat16, float16
from toolkit.ops.attention.op import attention, packed_attention

DTYPES = float16, bfloat16
SIZES = 64, 128
TIMED = (32, 512, 12), (4, 2048, 16)  # batch, length and heads: one of each class of length
# Batch, queries, keys, heads, key-value heads, and the arguments.
RAGGED: tuple[tuple[int, int, int, int, int, dict[str, Any]], ...] = (
    (2, 333, 333, 2, 2, {"causal": True}),
    (2, 200, 461, 6, 2, {}),
    (1, 461, 200, 4, 1, {"causal": "last"}),  # the first queries see no key
    (1, 7, 5, 1, 1, {"causal": True}),
    (2, 300, 700, 4, 2, {"causal": "last", "window": 150}),
    (1, 270, 270, 2, 1, {"causal": True, "scale": 0.3, "return_lse": True}),
    (1, 270, 270, 2, 2, {"dropout_rate": 0.25}),
    (3, 1100, 1100, 12, 4, {"causal": True}),  # several blocks for each multiprocessor
)


def _with_segments(q: Any, k: Any, v: Any, segment_ids: Any) -> Any:
    return attention(q, k, v, causal=True, segment_ids=segment_ids)


def _for_values_alone(function: Callable[..., Any], q: Any, k: Any, *others: Any) -> Any:
    """The gradient of v checks a forward variant's `stats`. Those of q and k would magnify its output's last place."""
    return function(q.detach(), k.detach(), *others)


def _tests(dtype: np.dtype, size: int, backward: bool) -> Iterator[Sample]:
    def test(name: str, function: Callable[..., Any], inputs: list[Any]) -> Sample:
        function = function if backward else functools.partial(_for_values_alone, function)
        return Sample(name, function, inputs, dtype, is_timed=False, backward=True)

    prefix = f"{dtype} size {size}"
    for batch, queries, keys, heads, kv_heads, options in RAGGED:
        inputs = [(batch, queries, heads, size), *[(batch, keys, kv_heads, size)] * 2]
        name = f"{prefix}, {batch} x {queries} x {keys}, {heads}/{kv_heads} heads, {options}"
        yield test(name, functools.partial(attention, **options), inputs)
    qkv, places = [(1, 270, 2, size)] * 3, np.arange(270)
    packed = functools.partial(packed_attention, causal=True)
    yield Sample(f"{prefix}, packed", packed, [(2, 270, 3, 2, size)], dtype, is_timed=False, backward=backward)
    yield test(f"{prefix}, narrower heads", attention, [(1, 270, 2, size - 24)] * 2 + [(1, 270, 2, size - 8)])
    yield test(f"{prefix}, a mask", attention, [*qkv, places[:, None] % 7 != places % 5])
    yield test(f"{prefix}, segments", _with_segments, [*qkv, places[None] // 100])


def _peer(causal: bool, torch: Any, *qkv: Any) -> Any:
    heads_first = (each.transpose(1, 2) for each in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


def _samples(backward: bool) -> Iterator[Sample]:
    for dtype, size in itertools.product(DTYPES, SIZES):
        yield from _tests(dtype, size, backward)
    for dtype, size, causal, (batch, length, heads) in itertools.product(DTYPES, SIZES, (False, True), TIMED):
        yield Sample(
            f"{batch} x {length}, {heads} heads",
            functools.partial(attention, causal=causal),
            [(batch, length, heads, size)] * 3,
            dtype,
            backward=backward,
            flops=(10 if backward else 4) * batch * heads * length**2 * size // (1 + causal),
            peer=functools.partial(_peer, causal),
        )


forward_samples = functools.partial(_samples, False)
backward_samples = functools.partial(_samples, True)
