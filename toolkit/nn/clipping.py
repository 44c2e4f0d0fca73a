"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

from toolkit.core.arguments import check_number
from toolkit.core.backward import settle
from toolkit.core.creation import tensor
from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype
from toolkit.ops.elementwise.functions import sqrt
from toolkit.ops.optim.clip.op import clip_op, sum_of_squares_op


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients so that their joint 2-norm is at most `max_norm`, and return the norm that they had.

    Nothing is read back from the device. The repeated rows of a sparse gradient are summed first.
    """
    limit = float(check_number("max_norm", max_norm, least=0))
    given = [parameters] if isinstance(parameters, Tensor) else list({id(each): each for each in parameters}.values())
    for each in given:
        if not isinstance(each, Tensor):
            raise TypeError(f"parameters: got {type(each).__name__}, wanted tensors such as model.parameters()")
    settle(given)
    with no_grad():
        grads = [_scalable_gradient(each) for each in given if not each._is_frozen and each.grad is not None]
        if not grads:
            return tensor(0.0, device=given[0].device if given else None)
        # Sums that are placed alike are added first, so the collectives do not grow with the number of parameters.
        alike: dict[Any, list[Tensor]] = {}
        for squares in map(sum_of_squares_op, grads):
            alike.setdefault(squares.spec, []).append(squares)
        norm = sqrt(reduce(add, (reduce(add, terms) for terms in alike.values())))
        for grad in grads:
            clip_op(grad, norm.astype(compute_dtype(grad.dtype)), max_norm=limit)
    return norm


def _scalable_gradient(parameter: Tensor) -> Tensor:
    """The tensor to scale in place. A `SelectedRows` may share its memory, so the parameter gets a copy of its own."""
    if not isinstance(parameter.grad, SelectedRows):
        return parameter.grad
    merged = parameter.grad.merge()
    parameter.grad = merged._with(_value=merged._value.clone())
    return parameter.grad._value
