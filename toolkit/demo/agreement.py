"""Compares one training step between two ways of running it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

import toolkit as tk
from toolkit.demo.training import Model, forward_and_backward

TOLERANCE = 1e-4
SAFE_MARGIN = 1e-5
Batch = tuple[np.ndarray, np.ndarray]


class Difference(NamedTuple):
    """Each is the worst element's difference, relative to its magnitude or, if more, to its tensor's mean one."""

    loss: float
    gradient: float
    worst_parameter: str
    gradients: int

    @property
    def ok(self) -> bool:
        return self.loss <= TOLERANCE and self.gradient <= TOLERANCE  # false for a NaN

    def __str__(self) -> str:
        found = (
            f"loss {self.loss:.1e}, worst of {self.gradients} gradients {self.gradient:.1e} ({self.worst_parameter})"
        )
        return f"{'ok' if self.ok else 'MISMATCH'}: {found}"


def loss_and_gradients(model: Model, batch: Batch, in_parts: bool = False) -> dict[str, np.ndarray]:
    """Experts balance each microbatch by itself, so a pipeline is compared with the same microbatches on one device."""
    if in_parts or isinstance(model, Model):  # by the very call that the demo trains with
        loss, _ = forward_and_backward(model, in_parts)(*batch)
    else:
        (loss := model.loss(*batch)).backward()
    found = {"loss": loss.numpy(), **{name: value.grad.numpy() for name, value in model.named_parameters()}}
    model.zero_grad()
    # A key's bias adds the same to all of a query's scores, so its gradient is only rounding, with no scale.
    for name in [name for name in found if name.endswith(".k.bias")]:
        beside = name.replace(".k.", ".q.")
        found[beside] = np.concatenate([found[beside], found.pop(name)])
    return found


def compare(found: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> Difference:
    # The mean stands for the terms of a sum that has cancelled, whose rounding remains.
    errors = {
        name: float(np.max(np.abs(found[name] - expected) / np.maximum(np.abs(expected), np.abs(expected).mean() or 1)))
        for name, expected in reference.items()
    }
    loss = errors.pop("loss")
    worst = list(errors)[np.argmax(list(errors.values()))]  # argmax picks a NaN first
    return Difference(loss, errors[worst], worst, len(errors))


def batch_with_margin(model: Model, batches: Iterable[Batch], tries: int = 30) -> Batch:
    """The first batch in which no gate nearly ties, or else the best: rounding could send a tied token elsewhere."""
    candidates = []
    for batch in itertools.islice(batches, tries):
        routings: list[tk.nn.Routing] = []
        with tk.no_grad():
            model(batch[0], routings=routings)
        if not routings:
            return batch
        best_gates = np.sort(np.concatenate([routing.gates.numpy() for routing in routings]))[:, -model.config.k - 1 :]
        candidates.append((np.diff(best_gates).min(), batch))
        if candidates[-1][0] >= SAFE_MARGIN:
            break
    return max(candidates, key=lambda candidate: candidate[0])[1]
