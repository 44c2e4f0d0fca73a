"""What `nn.Transformer` and `models.Decoder` share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.core.arguments import check_integer, check_number
from toolkit.core.tape import no_grad
from toolkit.nn.layers import Linear
from toolkit.nn.module import Module, runs_plainly
from toolkit.ops.attention.context.layout import zigzag_order


class LanguageModel(Module):
    """Its `forward` has the points "ids", "embedded" and "final", at which a strategy places the stream."""

    reshard_points = ("ids", "embedded", "final")
    blocks: Sequence[Any]
    head: Linear | None
    """None if the token table also gives the logits."""

    def _ring_order(self, length: int, kinds: Sequence[type]) -> np.ndarray | None:
        """The order in which a ring wants the tokens, if all else in the model treats them one by one.

        The loss then permutes ids and labels once, where each attention would otherwise move its inputs and output.
        """
        contexts = {getattr(getattr(block, "attention", None), "_context", None) for block in self.blocks}
        if len(contexts) != 1 or (context := contexts.pop()) is None or context[1] != "ring":
            return None
        if not all(
            type(each) in kinds and not each._hooks and "forward" not in vars(each) for _, each in self.named_modules()
        ):
            return None
        mesh = self._constraints["ids"].mesh if "ids" in self._constraints else None
        devices = mesh.shape[mesh.dim(context[0])] if mesh and context[0] in mesh.axis_names else 1
        return zigzag_order(length, devices) if devices > 1 else None


def is_bare_head(head: Linear) -> bool:
    """Whether a loss may multiply by its weight, in place of calling it."""
    return runs_plainly(head, Linear) and head.bias is None


def evaluation_of(model: Module) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes blocks in which the model evaluates, with no gradients. Afterwards each layer has the mode that it had."""
    layers = [module for _, module in model.named_modules()]

    @contextlib.contextmanager
    def in_evaluation() -> Iterator[None]:
        training = [module for module in layers if module.training]
        try:
            if training:
                model.eval()
            with no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    return in_evaluation


def prompt_of(ids: Any, count: int, temperature: float) -> np.ndarray:
    """Checks the arguments of `generate`."""
    tokens = np.asarray(ids)
    if tokens.ndim != 2 or not tokens.shape[1]:
        raise ValueError(f"ids: got shape {tokens.shape}, wanted [batch, length] with at least one token")
    check_integer("count", count, least=0)
    check_number("temperature", temperature, least=0)
    return tokens


def choose_tokens(logits: np.ndarray, temperature: float, generator: np.random.Generator) -> np.ndarray:
    """[batch, 1]. The largest of the logits plus Gumbel noise is a draw from their softmax."""
    scores = logits.astype(np.float64)
    if temperature:
        scores += temperature * generator.gumbel(size=scores.shape)
    return np.argmax(scores, axis=1, keepdims=True)
