"""The least work in each workload. Done at the rate of a ceiling, it gives the workload's floor."""

from __future__ import annotations

from typing import NamedTuple

from cpu_workloads import inputs
from cpu_workloads.inputs import BATCH, CAPACITY, COPY_BYTES, EXPERTS, LENGTH, TOKENS, VOCABULARY, WIDTH, word_ids

ROW_BYTES = 4 * WIDTH
DISTINCT_IDS = len(set(word_ids()))


class Work(NamedTuple):
    ceiling: str
    share: float
    """The workload's FLOPs or bytes, as a multiple of the ceiling's."""


def _rows_moved(rows: float) -> Work:
    return Work("copy", rows * ROW_BYTES / (2 * COPY_BYTES))


def _multiplied(attention_pairs: float, weights_times_tokens: float = 0) -> Work:
    """Attention has seven products, since it rebuilds the scores. A linear layer has three."""
    return Work("matmul", (7 * attention_pairs * WIDTH + 3 * weights_times_tokens) / (BATCH * LENGTH * 3 * WIDTH**2))


LAYER_NORM = _rows_moved(5 * TOKENS)
MIXTURE = _rows_moved(10 * TOKENS + 2 * EXPERTS * CAPACITY)
DENSE_EMBEDDING = _rows_moved(2 * TOKENS + DISTINCT_IDS + VOCABULARY)
SPARSE_EMBEDDING = _rows_moved(2 * TOKENS + 2 * DISTINCT_IDS)
ATTENTION = _multiplied(BATCH * LENGTH**2 / 2)
BLOCK = _multiplied(BATCH * LENGTH**2 / 2, 4 * WIDTH**2 * BATCH * LENGTH)
GPT2 = _multiplied(6 * 4 * 256**2 / 2, (6 * 12 * WIDTH + VOCABULARY) * WIDTH * 4 * 256)
SWIGLU = _rows_moved(8 * TOKENS)
DROPLESS = _multiplied(0, 3 * WIDTH * inputs.EXPERT_HIDDEN * inputs.CHOSEN * inputs.ROUTED_TOKENS)
SMOLLM2_WEIGHTS = 134.5e6
SMOLLM2 = _multiplied(30 * 4 * 256**2 / 2 * 576 / WIDTH, SMOLLM2_WEIGHTS * 4 * 256)
DECODING = _rows_moved(inputs.NEW_TOKENS * SMOLLM2_WEIGHTS / WIDTH)
