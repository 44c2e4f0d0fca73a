"""The seeded inputs that every library gets. The gradient of the output comes last."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

TOKENS, WIDTH, VOCABULARY = 8192, 768, 50257
BATCH, HEADS, LENGTH, HEAD_SIZE = 4, 12, 512, 64
EXPERTS, CAPACITY = 16, 1280
DROPOUT = 0.1
COPY_BYTES = 256 << 20
GPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MANY_EXPERTS, CHOSEN, EXPERT_HIDDEN, ROUTED_TOKENS = 64, 8, 256, 1024
PROMPT, NEW_TOKENS = np.array([[49, 39010, 28120, 2537, 1420, 618, 10212, 28, 975]]), 128


def normal(*shapes: int | tuple[int, ...]) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def layer_norm() -> list[np.ndarray]:
    return normal((TOKENS, WIDTH), WIDTH, WIDTH, (TOKENS, WIDTH))


def rms_norm() -> list[np.ndarray]:
    return normal((TOKENS, WIDTH), WIDTH, (TOKENS, WIDTH))


def swiglu() -> list[np.ndarray]:
    return normal(*[(TOKENS, WIDTH)] * 3)


def dropless() -> list[np.ndarray]:
    """x; the router; the experts' gate, up and down matrices, as [experts, in, out]."""
    stream, up = (1, ROUTED_TOKENS, WIDTH), (MANY_EXPERTS, WIDTH, EXPERT_HIDDEN)
    x, *weights, out_grad = normal(stream, (WIDTH, MANY_EXPERTS), up, up, (MANY_EXPERTS, EXPERT_HIDDEN, WIDTH), stream)
    return [x, *(each * np.float32(0.03) for each in weights), out_grad]


def attention() -> list[np.ndarray]:
    """[batch, heads, length, size]. Each library gets them in the layout that it prefers, untimed."""
    return normal(*[(BATCH, HEADS, LENGTH, HEAD_SIZE)] * 4)


def block() -> list[np.ndarray]:
    """x; the norm's scale and bias; weight and bias of the qkv and of the output projection."""
    stream = (BATCH, LENGTH, WIDTH)
    arrays = normal(stream, WIDTH, WIDTH, (WIDTH, 3 * WIDTH), 3 * WIDTH, (WIDTH, WIDTH), WIDTH, stream)
    return [array * np.float32(0.02) if 3 <= index <= 6 else array for index, array in enumerate(arrays)]


class Mixture(NamedTuple):
    """The experts' answers are an input of their own, so that no compiler can cancel dispatch against combine."""

    x: np.ndarray
    answers: np.ndarray
    gates: np.ndarray
    slots_grad: np.ndarray
    out_grad: np.ndarray
    # The routing, for peers that are given it. No token overflows.
    weights: np.ndarray
    slot_of_choice: np.ndarray
    choice_of_slot: np.ndarray
    is_filled: np.ndarray


def mixture() -> Mixture:
    rows = EXPERTS * CAPACITY
    x, answers, logits, *grads = normal(
        (TOKENS, WIDTH), (rows, WIDTH), (TOKENS, EXPERTS), (rows, WIDTH), (TOKENS, WIDTH)
    )
    gates = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    chosen = np.argsort(-gates, 1)[:, :2]
    queue = chosen.T.ravel()  # all first choices, then all second ones
    places = np.cumsum(queue[:, None] == np.arange(EXPERTS), 0)[np.arange(queue.size), queue] - 1
    assert places.max() < CAPACITY
    slots = (queue * CAPACITY + places).reshape(2, TOKENS).T.copy()
    choices, is_filled = np.zeros(rows, np.int64), np.zeros((rows, 1), np.float32)
    choices[slots.ravel()], is_filled[slots.ravel()] = np.arange(slots.size), 1
    return Mixture(x, answers, gates, *grads, np.take_along_axis(gates, chosen, 1), slots, choices, is_filled)


def word_ids() -> np.ndarray:
    """They follow Zipf's law."""
    generator, frequencies = np.random.default_rng(0), 1 / np.arange(1, VOCABULARY + 1)
    return generator.permutation(VOCABULARY)[generator.choice(VOCABULARY, TOKENS, p=frequencies / frequencies.sum())]


def embedding() -> list[np.ndarray]:
    table, out_grad = normal((VOCABULARY, WIDTH), (TOKENS, WIDTH))
    return [table, word_ids(), out_grad]


def sequences(vocabulary: int = VOCABULARY) -> list[np.ndarray]:
    tokens = np.random.default_rng(0).integers(vocabulary, size=(4, 257))
    return [tokens[:, :-1].copy(), tokens[:, 1:].copy()]


def matmul() -> list[np.ndarray]:
    return normal((BATCH * LENGTH, WIDTH), (WIDTH, 3 * WIDTH))
