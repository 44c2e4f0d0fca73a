"""A model's twin on `meta`, and a batch for it: what the planner may change and trace without touching the model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.arguments import check_integer
from toolkit.core.creation import host_values
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import int32
from toolkit.nn.language_model import LanguageModel
from toolkit.nn.layers import Embedding, Linear
from toolkit.nn.module import Module
from toolkit.sharding import Spec
from toolkit.sharding.spec import replicated


def shaped(spec: Spec, dtype: np.dtype) -> Tensor:
    return Tensor(spec, dtype, get_device("meta"), [])


def twin_of(model: Module, keeps_plan: bool = True) -> Module:
    """It is in training mode."""
    twins: dict[int, Any] = {}
    for slot in model._tensors():
        old = slot.tensor
        new = twins[id(old)] = shaped(old.spec if keeps_plan else replicated(old.shape), old.dtype)
        new._requires_grad, new._is_parameter = old._requires_grad and old._node is None, old._is_parameter
        new._sliced, new._layer = old._sliced if keeps_plan else (), old._layer
    twin = copy.deepcopy(model, twins)
    for _, layer in () if keeps_plan else twin.named_modules():
        layer._constraints, layer._stage, layer._context, layer._stages = {}, None, None, ()
        layer._note_plan()
    return twin.train()


class Workload(NamedTuple):
    """A step's arguments, without their first axis, and its loss as `Pipeline` takes it."""

    kinds: Sequence[tuple[tuple[int, ...], np.dtype]]
    loss: Callable[..., Tensor] | None

    def batch(self, rows: int) -> list[Tensor]:
        return [shaped(replicated((rows, *shape)), dtype) for shape, dtype in self.kinds]


def workload_of(
    model: Module, length: int | None, inputs: Sequence[Any] | None, loss: Callable[..., Tensor] | None
) -> Workload:
    """Without example `inputs`, the first layer tells: ids for an `Embedding`, and vectors for a `Linear`."""
    if inputs is not None:
        if not isinstance(inputs, list | tuple) or not inputs:
            raise TypeError(
                f"inputs: got {type(inputs).__name__}, wanted a list of a step's arguments, with any batch size"
            )
        examples = [each if isinstance(each, Tensor) else host_values(each, name="inputs") for each in inputs]
        return Workload([(each.shape[1:], each.dtype) for each in examples], loss)
    if length is None and not isinstance(model, LanguageModel):
        raise TypeError("length: wanted the tokens in a sequence; or give example `inputs`")
    tokens = (model.config.context if length is None else check_integer("length", length, least=1),)  # type: ignore[attr-defined]
    first = next((each for _, each in model.named_modules() if isinstance(each, Embedding | Linear)), None)
    if isinstance(model, LanguageModel) or isinstance(first, Embedding):
        return Workload([(tokens, int32)] * 2, loss)
    if first is None or loss is not None:
        raise TypeError(
            f"inputs: what {type(model).__name__} takes cannot be told; give examples, such as inputs=(x, y)"
        )
    return Workload([((*tokens, first.weight.shape[1]), first.weight.dtype), ((), int32)], _mean_of)


def _mean_of(output: Tensor, labels: Tensor) -> Tensor:
    return output.mean()
