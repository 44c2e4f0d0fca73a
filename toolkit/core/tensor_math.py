"""The methods of `Tensor` that compute on its elements. The functions of the same names in `tk` say more."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from toolkit.core.seams import functions

if TYPE_CHECKING:
    from toolkit.core.tensor import Tensor


def axes_and_keepdims(name: str, axis: Any, keepdims: bool, others: dict[str, Any]) -> tuple[Any, bool]:
    """PyTorch's `dim` and `keepdim` are understood too."""
    axis, keepdims = others.pop("dim", axis), others.pop("keepdim", keepdims)
    for keyword, value in others.items():
        if keyword not in ("dtype", "out") or value is not None:  # np.sum(tensor) passes those two
            raise TypeError(f"{name}: got the keyword {keyword!r}, wanted axis or keepdims")
    return axis, keepdims


def _spread_arguments(name: str, axis: Any, correction: float, others: dict[str, Any]) -> tuple[Any, bool, float]:
    """`unbiased` is PyTorch's older name for the correction, and `ddof` is NumPy's."""
    correction = others.pop("ddof", int(others.pop("unbiased")) if "unbiased" in others else correction)
    return *axes_and_keepdims(name, axis, others.pop("keepdims", False), others), correction


class MathMethods:
    __slots__ = ()

    def sum(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """The sum over some axes, or by default all. `dim` and `keepdim` work too."""
        return functions.sum(self, *axes_and_keepdims("sum", axis, keepdims, others))

    def mean(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """The mean over some axes, or by default all. `dim` and `keepdim` work too."""
        return functions.mean(self, *axes_and_keepdims("mean", axis, keepdims, others))

    def max(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """The largest value over some axes, or by default all, without its index. `dim` and `keepdim` work too."""
        return functions.max(self, *axes_and_keepdims("max", axis, keepdims, others))

    def min(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """The smallest value over some axes, or by default all, without its index. `dim` and `keepdim` work too."""
        return functions.min(self, *axes_and_keepdims("min", axis, keepdims, others))

    def any(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """Whether some element is non-zero, over some axes or by default all."""
        return functions.any(self, *axes_and_keepdims("any", axis, keepdims, others))

    def all(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """Whether every element is non-zero, over some axes or by default all."""
        return functions.all(self, *axes_and_keepdims("all", axis, keepdims, others))

    def logsumexp(self: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        """log(sum(exp(x))) over some axes, or by default all, with no overflow."""
        return functions.logsumexp(self, *axes_and_keepdims("logsumexp", axis, keepdims, others))

    def var(self: Any, axis: Any = None, *, correction: float = 1, **others: Any) -> Tensor:
        """The squared deviations over ``count - correction``. `dim`, `keepdim` and `unbiased` work too."""
        return functions.var(self, *_spread_arguments("var", axis, correction, others))

    def std(self: Any, axis: Any = None, *, correction: float = 1, **others: Any) -> Tensor:
        """The square root of `var`."""
        return functions.std(self, *_spread_arguments("std", axis, correction, others))

    def softmax(self, dim: int = -1) -> Tensor:
        return functions.softmax(self, dim)

    def log_softmax(self, dim: int = -1) -> Tensor:
        return functions.log_softmax(self, dim)

    def abs(self) -> Tensor:
        return functions.abs(self)

    def relu(self) -> Tensor:
        return functions.relu(self)

    def sigmoid(self) -> Tensor:
        return functions.sigmoid(self)

    def tanh(self) -> Tensor:
        return functions.tanh(self)

    def exp(self) -> Tensor:
        return functions.exp(self)

    def log(self) -> Tensor:
        return functions.log(self)

    def sqrt(self) -> Tensor:
        return functions.sqrt(self)

    def rsqrt(self) -> Tensor:
        return functions.rsqrt(self)

    def sin(self) -> Tensor:
        return functions.sin(self)

    def cos(self) -> Tensor:
        return functions.cos(self)

    def logical_not(self) -> Tensor:
        return functions.logical_not(self)

    def maximum(self, other: Any) -> Tensor:
        return functions.maximum(self, other)

    def minimum(self, other: Any) -> Tensor:
        return functions.minimum(self, other)

    def logical_and(self, other: Any) -> Tensor:
        return functions.logical_and(self, other)

    def logical_or(self, other: Any) -> Tensor:
        return functions.logical_or(self, other)

    def logical_xor(self, other: Any) -> Tensor:
        return functions.logical_xor(self, other)

    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        return functions.clamp(self, min, max)

    def pow(self, exponent: Any) -> Tensor:
        return functions.power(self, exponent)

    def where(self, condition: Any, other: Any) -> Tensor:
        """This tensor where the condition holds, and `other` elsewhere."""
        return functions.where(condition, self, other)

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        return functions.masked_fill(self, mask, value)

    def tril(self, diagonal: int = 0) -> Tensor:
        return functions.tril(self, diagonal)

    def triu(self, diagonal: int = 0) -> Tensor:
        return functions.triu(self, diagonal)

    def __rpow__(self, base: Any) -> Tensor:
        return functions.power(base, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return functions.floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return functions.floor_divide(other, self)

    def __mod__(self, other: Any) -> Tensor:
        return functions.remainder(self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return functions.remainder(other, self)

    def __and__(self, other: Any) -> Tensor:
        return functions.bitwise("and", self, other)

    def __or__(self, other: Any) -> Tensor:
        return functions.bitwise("or", self, other)

    def __xor__(self, other: Any) -> Tensor:
        return functions.bitwise("xor", self, other)

    def __invert__(self: Any) -> Tensor:
        return functions.invert(self)

    __abs__, __pow__, __rand__, __ror__, __rxor__ = abs, pow, __and__, __or__, __xor__
