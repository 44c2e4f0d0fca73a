"""Weights each microbatch's loss, so that the mean over the microbatches is the loss of the whole batch."""

from __future__ import annotations

from typing import Any

from toolkit.core.recording import recorder
from toolkit.core.reshard import move
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype

SUM = "sum_microbatches"
"""The step that adds up a value over the microbatches. Those that depend on it run once, after the last."""
SUM_AHEAD = "sum_microbatches_ahead"
"""The same for a count. Those that it depends on run for every microbatch before the schedule starts."""
NO_LABEL = -100


def summed(term: Tensor, name: str = SUM) -> Tensor:
    tracing = recorder.get()
    assert tracing is not None
    return tracing.call(name, lambda each: each, [term], Tensor(term.spec, term.dtype, term._device, []))


class Shares:
    """As `in_microbatch`, it weights each cross-entropy by the labels that this one counts."""

    def __init__(self, microbatches: int) -> None:
        self.microbatches, self.has_weighted = microbatches, False

    def __call__(self, loss: Tensor, reduction: str, labels: Tensor, ignore_index: int) -> Tensor:
        self.has_weighted = True
        return loss * self.microbatches if reduction == "sum" else self.by_count(loss, labels.ne(ignore_index).sum())

    def by_count(self, mean: Tensor, count: Tensor) -> Tensor:
        """`mean` is over `count` terms."""
        with no_grad():
            count = move(count.detach(), count.spec.reduced(), "Pipeline", "labels are counted").astype(
                wide := compute_dtype(mean.dtype)
            )
            total = summed(count, SUM_AHEAD)
            share = count * self.microbatches / (total + total.eq(0).astype(wide))
        return mean * share.astype(mean.dtype)

    def by_labels(self, loss: Tensor, labels: Any) -> Tensor:
        """For a loss that the user wrote out, which is taken to leave out the labels that ours would."""
        is_counted = not self.has_weighted and isinstance(labels, Tensor) and labels.dtype.kind == "i" and labels.size
        return self.by_count(loss, labels.ne(NO_LABEL).sum()) if is_counted else loss
