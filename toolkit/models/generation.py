"""The decoding loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit.core.creation import tensor
from toolkit.core.tensor import Tensor
from toolkit.nn.language_model import choose_tokens, evaluation_of
from toolkit.program.static import to_static

MIN_STEPS_TO_TRACE = 8
"""Tracing and capturing cost as much as a few steps."""


def stream_tokens(model: Any, tokens: np.ndarray, count: int, temperature: float, seed: int) -> Iterator[np.ndarray]:
    """`model` is a `Decoder`. It is in evaluation mode only while a step runs, so the caller may stop at any token."""
    context, generator, in_evaluation = model.config.context, np.random.default_rng(seed), evaluation_of(model)
    cache = model.new_cache(len(tokens), min(tokens.shape[1] + count, context))

    def last_logits(ids: Tensor) -> Tensor:
        return model.logits(model.hidden_states(ids, cache)[:, -1])

    one_token = to_static(last_logits, cuda_graph=True) if count >= MIN_STEPS_TO_TRACE else last_logits
    fresh, length = tokens[:, -context:], 0
    for _ in range(count):
        if length == context:
            cache.reset()
            fresh, length = tokens[:, -max(context // 2, 1) :], 0
        with in_evaluation():
            logits = (one_token if length else last_logits)(tensor(fresh, device=cache.length.device)).numpy()
        fresh, length = choose_tokens(logits, temperature, generator), length + fresh.shape[1]
        tokens = np.concatenate([tokens, fresh], axis=1)
        yield fresh
