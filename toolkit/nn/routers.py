"""Routers: from each token's logits over the experts to its experts and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from toolkit import ops
from toolkit.core.arguments import check_dtype, check_integer, check_number, check_shape
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES
from toolkit.ops.elementwise.arithmetic import clamp
from toolkit.ops.elementwise.logic import masked_fill, where
from toolkit.ops.memory.constants import arange, zeros_like
from toolkit.ops.moe.assign.op import NO_EXPERT

_SCORES = {"softmax": ops.softmax, "sigmoid": ops.sigmoid}


class Choice(NamedTuple):
    """What a router returns. A plain pair of the first two will do."""

    expert_id: Tensor
    """Integers [tokens, choices], where -1 is no expert."""
    weights: Tensor
    """[tokens, choices]: the factor on each chosen expert's output."""
    gates: Tensor | None = None
    """[tokens, experts], for the balancing loss; by default the softmax of the logits."""
    loss: Tensor | None = None
    """A scalar that is added to the balancing loss."""
    capacity: int | None = None
    """The most choices that an expert gets from one of `groups` runs of tokens, if the router itself ensures that."""
    groups: int = 1


Router = Callable[[Tensor, Tensor, int, Tensor | None], Any]
"""``router(x, logits, k, bias)``, for x [tokens, width], logits [tokens, experts], and `corr_bias` or None."""


def checked_choice(found: Any, logits: Tensor) -> Choice:
    if not isinstance(found, tuple) or len(found) < 2 or not all(isinstance(each, Tensor) for each in found[:2]):
        raise TypeError(f"router: it returned {type(found).__name__}, wanted tensors (expert_id, weights) or a Choice")
    choice = Choice(*found)
    check_dtype("router: expert_id", choice.expert_id, INDICES)
    check_shape("router: expert_id", choice.expert_id, len(logits), "choices")
    check_dtype("router: weights", choice.weights)
    check_shape("router: weights", choice.weights, *choice.expert_id.shape)
    check_shape("router: gates", choice.gates, *logits.shape)
    check_shape("router: loss", choice.loss)
    return choice


def _check_scoring(score: str, z_loss: float) -> None:
    if score not in _SCORES:
        raise ValueError(f"score: got {score!r}, wanted {' or '.join(map(repr, _SCORES))}")
    check_number("z_loss", z_loss, least=0)


def _gates_and_loss(score: str, z_loss: float, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor | None]:
    gates = scores if score == "softmax" else scores / clamp(scores.sum(1, keepdims=True), min=1e-20)
    return gates, z_loss * (logits.logsumexp(1) ** 2).mean() if z_loss else None


@dataclass(frozen=True)
class TopK:
    """Each token takes the k experts with the best scores plus bias; ties go to the lower one.

    Mixtral's is ``TopK(normalize=True)``, and DeepSeek-V3's is ``TopK("sigmoid", True, 2.5, 8, 4)``.
    """

    score: str = "softmax"
    """Or "sigmoid"."""
    normalize: bool = False
    """Whether a token's weights are divided by their sum."""
    scale: float = 1.0
    expert_groups: int = 1
    """The experts form so many runs, each rated by its two best scores."""
    top_groups: int = 1
    """A token's experts come from its best so many runs."""
    z_loss: float = 0.0
    """The weight, beside the balancing loss, of mean(logsumexp(logits)^2)."""
    min_sum: float = 1e-20
    """The least that `normalize` divides by."""

    def __post_init__(self) -> None:
        _check_scoring(self.score, self.z_loss)
        check_integer("top_groups", self.top_groups, 1, check_integer("expert_groups", self.expert_groups, least=1))
        check_number("scale", self.scale)
        check_number("min_sum", self.min_sum, least=0)

    def __call__(self, x: Tensor, logits: Tensor, k: int, bias: Tensor | None = None) -> Choice:
        scores = _SCORES[self.score](logits)
        with no_grad():
            ranked = scores if bias is None else scores + bias
            expert_id = (self._in_top_groups(ranked, k) if self.top_groups < self.expert_groups else ranked).topk(k)[1]
        weights = scores.gather(1, expert_id)
        if self.normalize:
            weights = weights / clamp(weights.sum(1, keepdims=True), min=self.min_sum)
        weights = weights if self.scale == 1 else weights * self.scale
        return Choice(expert_id, weights, *_gates_and_loss(self.score, self.z_loss, logits, scores))

    def _in_top_groups(self, ranked: Tensor, k: int) -> Tensor:
        (tokens, experts), groups = ranked.shape, self.expert_groups
        if experts % groups or experts // groups * self.top_groups < k:
            raise ValueError(
                f"expert_groups: got {groups} with top_groups={self.top_groups}, wanted a divisor of the {experts} "
                f"experts that leaves at least k = {k} to choose from"
            )
        runs = ranked.reshape(tokens, groups, experts // groups)
        ratings = runs.topk(min(2, experts // groups))[0].sum(2)
        is_top = zeros_like(ratings).scatter(1, ratings.topk(self.top_groups)[1], value=1)
        return masked_fill(runs, is_top.unsqueeze(2) == 0, -math.inf).reshape(tokens, experts)


@dataclass(frozen=True)
class ExpertChoice:
    """Each expert takes its best k / experts of the tokens, so the load is even and a token may get any number.

    The choice is made within `groups` equal runs of tokens. It looks at later tokens, so it is not causal.
    """

    score: str = "softmax"
    groups: int = 1
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        _check_scoring(self.score, self.z_loss)
        check_integer("groups", self.groups, least=1)

    def __call__(self, x: Tensor, logits: Tensor, k: int, bias: Tensor | None = None) -> Choice:
        """A bias would move all of an expert's scores alike, so it changes nothing."""
        (tokens, experts), scores = logits.shape, _SCORES[self.score](logits)
        if tokens % self.groups:
            raise ValueError(f"groups: got {self.groups}, wanted a divisor of the {tokens} tokens")
        capacity = ops.moe_capacity(1, k, tokens, experts, self.groups)
        with no_grad():
            runs = scores.reshape(self.groups, tokens // self.groups, experts)
            is_taken = zeros_like(runs).scatter(1, runs.topk(min(capacity, runs.shape[1]), dim=1)[1], value=1)
            expert_id = where(is_taken.reshape(tokens, experts) == 1, arange(experts, device=x.device), NO_EXPERT)
        gates, loss = _gates_and_loss(self.score, self.z_loss, logits, scores)
        return Choice(expert_id, scores, gates, loss, capacity, self.groups)
