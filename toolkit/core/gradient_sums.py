"""Adds up gradients. However many 16-bit terms there are, they are added in float32 and rounded once."""

from __future__ import annotations

import functools
import operator
from typing import Any

from toolkit.core.seams import functions
from toolkit.core.tensor import RunningSum, Tensor
from toolkit.dtypes import HALVES, float32


def added(held: Any, grad: Any) -> Any:
    """``held + grad``, in place where `held` is dense. Either may be sparse, and `held` may be a `RunningSum`."""
    rounded, total = held if type(held) is RunningSum else (held, None)
    if isinstance(rounded, Tensor) and rounded.dtype in HALVES:
        wide = functions.full(rounded.spec, 0, float32, rounded._device) if total is None else total
        functions.accumulate_in_float32(rounded, wide, grad if isinstance(grad, Tensor) else grad.to_dense())
        return RunningSum(rounded, wide)
    if isinstance(rounded, Tensor) and isinstance(grad, Tensor):
        functions.accumulate(rounded, grad)
        return held
    if isinstance(grad, Tensor) or grad.dtype not in HALVES:
        return rounded + grad
    wide = (_as_dtype(rounded, float32) if total is None else total) + _as_dtype(grad, float32)
    return RunningSum(_as_dtype(wide, grad.dtype), wide)


def _as_dtype(rows: Any, dtype: Any) -> Any:
    return rows._with(_value=rows._value.astype(dtype))


class GradientSum(dict[Any, Any]):
    """Gradients on their way to one value. Those placed alike are added first, so partial sums are reduced once."""

    def add(self, grad: Any) -> None:
        key = (grad.spec, grad.dtype) if isinstance(grad, Tensor) else None
        earlier = self.get(key)
        if earlier is None:
            self[key] = grad
        elif grad.dtype not in HALVES:
            self[key] = earlier + grad
        elif type(earlier) is RunningSum:
            self[key] = added(earlier, grad)
        elif type(earlier) is not list:
            self[key] = [earlier, grad]  # if no more come, one addition rounds once
        elif len(earlier) == 2 and key is not None:
            earlier.append(grad)  # and so for three, as from q, k and v
        else:
            first, *others = earlier
            self[key] = functools.reduce(added, (*others, grad), first if key is None else first.clone())

    def terms(self) -> list[Any]:
        return list(map(_finished, self.values()))


def sum_of(terms: list[Any]) -> Any:
    if len({each.dtype for each in terms}) > 1:  # some are unrounded; a cast of the others would reduce them
        terms = [functions.sum_gradient(each, (), False) if isinstance(each, Tensor) else each for each in terms]
    return functools.reduce(operator.add, terms) if terms else None


def gathered(earlier: Any, grad: Any) -> GradientSum:
    """`grad` with what came before it: a lone gradient, as most stay, or a `GradientSum`."""
    terms = earlier
    if type(earlier) is not GradientSum:
        terms = GradientSum()
        terms.add(earlier)
    terms.add(grad)
    return terms


def total_of(arrived: Any) -> Any:
    return sum_of(arrived.terms()) if type(arrived) is GradientSum else arrived


def terms_in(arrived: Any) -> list[Any]:
    return arrived.terms() if type(arrived) is GradientSum else [arrived]


def _finished(terms: Any) -> Any:
    if type(terms) is list:
        return terms[0] + terms[1] if len(terms) == 2 else functions.add_three(*terms)
    return terms.rounded if type(terms) is RunningSum else terms
