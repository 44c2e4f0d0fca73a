"""`no_sync`: gradients add up on each device as they are, and are reduced once, when they are next needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from toolkit.core.seams import functions
from toolkit.core.tape import setting
from toolkit.core.tensor import LocalSum, Tensor
from toolkit.dtypes import compute_dtype

syncing: ContextVar[bool] = ContextVar("syncing", default=True)


def no_sync() -> contextlib._GeneratorContextManager[None]:
    """In this block `backward` reduces no parameter's gradient, so that microbatches send nothing for them.

    The sums are reduced once: by the next `backward` outside it, by the optimizer's `step`, or when `.grad` is read.
    Until then a sharded parameter's gradient is whole on each device.
    """
    return setting(syncing, False)


def has_local_sums(leaves: Iterable[Tensor]) -> bool:
    return any(type(leaf._held_grad()) is LocalSum for leaf in leaves)


def new_sum(term: Tensor) -> Tensor:
    """Zeros to which terms like this are added where they lie; in float32, if they have 16 bits."""
    return functions.full(term.spec, 0, compute_dtype(term.dtype), term._device)


def rounded(total: Tensor, dtype: np.dtype) -> Tensor:
    """A sum as it travels: in the dtype of its terms. A cast would reduce it first."""
    if total.dtype == dtype:
        return total
    result = functions.full(total.spec, 0, dtype, total._device)
    functions.accumulate(result, total)
    return result


def with_terms(held: Any, terms: Sequence[Tensor]) -> LocalSum:
    """`held`, which is what `.grad` holds, with dense terms added."""
    placed, sums = held if type(held) is LocalSum else (held, ())
    by_kind = {(total.spec, dtype): total for total, dtype in sums}
    for term in terms:
        if (term.spec, term.dtype) not in by_kind:
            by_kind[term.spec, term.dtype] = new_sum(term)
        functions.accumulate(by_kind[term.spec, term.dtype], term)
    return LocalSum(placed, tuple((total, dtype) for (_, dtype), total in by_kind.items()))


def terms_of(local: LocalSum) -> list[Tensor]:
    return [rounded(*each) for each in local.sums]
