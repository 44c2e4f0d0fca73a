"""The reductions as functions: ``tk.var(x, ...)`` is ``x.var(...)``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from toolkit.core.arguments import check_given
from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor


def _as_function(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(method)
    def function(x: Any, *args: Any, **options: Any) -> Tensor:
        check_given(x=x)
        return method(*as_tensors(x), *args, **options)

    return function


sum, mean, max, min = map(_as_function, (Tensor.sum, Tensor.mean, Tensor.max, Tensor.min))
any, all = map(_as_function, (Tensor.any, Tensor.all))
var, std, logsumexp = map(_as_function, (Tensor.var, Tensor.std, Tensor.logsumexp))
