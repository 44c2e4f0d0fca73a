"""Float64 arrays that know their analytic gradients, and how far a right kernel's rounding may move each element.

A reference is a plain NumPy formula. Run on `Bounded` inputs, each step adds the rounding that a kernel makes there
and passes on that of its operands, to first order. Roundings are independent, so they add as squares. Kernels compute
in float32 unless their data is float64; where one keeps a result in 16 bits, the formula says so with `rounded`.
"""

import functools
import itertools
import operator

import ml_dtypes
import numpy as np
from scipy import special

import toolkit as tk

COARSEST_FIRST = [tk.bfloat16, tk.float16, tk.float32, tk.float64]
HALVES = COARSEST_FIRST[:2]
_clock = itertools.count()


def exact(value):
    return np.asarray(value.value if isinstance(value, Bounded) else value).astype(np.float64)


def compute_eps(dtype):
    return float(np.finfo(np.float64 if dtype == tk.float64 else np.float32).eps)


def rounding(value, dtype):
    """The most that rounding to `dtype` moves a value: half a unit in the last place."""
    info = ml_dtypes.finfo(dtype)
    return (float(info.eps) * np.abs(value) + float(info.smallest_subnormal)) / 2


class Bounded(np.lib.mixins.NDArrayOperatorsMixin):
    """`variance` is the square of each element's rounding error, and `dtype` is that of the kernel's data.

    A `stepwise` value is rounded to `dtype` after every step, as when each is an op of its own.
    """

    def __init__(self, value, variance=0.0, dtype=None, stepwise=False, requires_grad=False):
        self.dtype = np.asarray(value).dtype if dtype is None else dtype
        self.value = np.asarray(value, np.float64)
        self.variance = np.broadcast_to(variance, self.value.shape)
        self.stepwise, self.requires_grad = stepwise, requires_grad
        self.grad, self._edges, self._time = None, [], next(_clock)

    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    T = property(lambda self: self.rearranged(np.transpose))
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __array_ufunc__(self, ufunc, method, *inputs):
        with np.errstate(all="ignore"):
            return _UFUNCS[ufunc](*map(bounded, inputs))

    def __array_function__(self, function, types, args, kwargs):
        return _FUNCTIONS[function](*args, **kwargs)

    def __iter__(self):
        return (self[index] for index in range(self.shape[0]))

    def __getitem__(self, key):
        return self.rearranged(lambda x: x[key])

    def reshape(self, *shape):
        value, variance = self.value.reshape(*shape), self.variance.reshape(*shape)
        return _step(value, variance, (self, lambda grad: grad.reshape(self.shape)))

    def transpose(self, *axes):
        return self.rearranged(lambda x: x.transpose(*axes))

    def swapaxes(self, first, second):
        value, variance = (each.swapaxes(first, second) for each in (self.value, self.variance))
        return _step(value, variance, (self, lambda grad: grad.swapaxes(first, second)))

    def repeat(self, count, axis):
        return self.rearranged(lambda x: x.repeat(count, axis))

    def rearranged(self, pick):
        """For any NumPy function that only picks elements. The gradients of an element's copies add up."""

        def backward(grad):
            size = self.value.size
            sources = np.ravel(pick(np.arange(size).reshape(self.shape)))
            return _summed(grad, lambda terms: np.bincount(sources, terms.ravel(), size).reshape(self.shape))

        return _step(pick(self.value), pick(self.variance), (self, backward))

    def sum(self, axis=None, keepdims=False):
        kept = np.sum(self.value, axis, keepdims=True).shape
        total = _summed(self, lambda terms: terms.sum(axis, keepdims=keepdims))
        return total._from((self, lambda grad: grad.reshape(kept).rearranged(lambda x: np.broadcast_to(x, self.shape))))

    def mean(self, axis=None, keepdims=False):
        total = self.sum(axis, keepdims)
        return total / (self.value.size // max(total.value.size, 1))

    def max(self, axis=None, keepdims=False):
        is_largest = self.value == self.value.max(axis, keepdims=True)
        return (self * (is_largest / is_largest.sum(axis, keepdims=True))).sum(axis, keepdims)

    def rounded(self, dtype=None):
        """Kept in the data's dtype, and so is its gradient."""
        dtype = self.dtype if dtype is None else dtype
        if dtype not in HALVES:
            return self
        variance = self.variance + rounding(self.value, dtype) ** 2
        return _step(self.value, variance, (self, lambda grad: grad.rounded(dtype)))

    def detach(self):
        return Bounded(self.value, self.variance, self.dtype, self.stepwise)

    def with_backward(self, *edges):
        """This value with a backward written by hand: pairs of an input and a function that gives its gradient."""
        return self.detach()._from(*edges)

    def backward(self, grad):
        """Fill `grad` of everything that this came from."""
        self.grad = Bounded(grad, dtype=self.dtype, stepwise=self.stepwise)
        waiting = {self._time: self}
        while waiting:
            node = waiting.pop(max(waiting))
            for source, backward in node._edges:
                share = backward(node.grad)
                source.grad = share if source.grad is None else source.grad + share
                waiting[source._time] = source

    def _from(self, *edges):
        self._edges = [edge for edge in edges if edge[0].requires_grad]
        self.requires_grad = bool(self._edges)
        return self


def bounded(value):
    """A plain array keeps its dtype. Anything else is a constant, which leaves the precision to its partner."""
    if isinstance(value, Bounded):
        return value
    return Bounded(value, dtype=None if getattr(value, "dtype", None) in COARSEST_FIRST[:3] else tk.float64)


def _step(value, variance, *edges, rounds=None):
    """A result, with its operands' `variance`. `rounds` is the magnitude of which the step loses one last place."""
    operands = [operand for operand, _ in edges]
    dtype = min((each.dtype for each in operands), key=COARSEST_FIRST.index)
    stepwise = any(each.stepwise for each in operands)
    if rounds is not None:
        variance = variance + (compute_eps(dtype) * rounds) ** 2
        if stepwise and dtype in HALVES:
            variance = variance + rounding(value, dtype) ** 2
    if not np.isfinite(variance).all():  # a mask's -inf is exact
        variance = np.where(np.isfinite(variance), variance, 0)
    return Bounded(value, variance, dtype, stepwise)._from(*edges)


def _sum_magnitude(total, magnitudes, count):
    """A sum errs by a rounding of its terms' magnitudes; if they share a sign, its running total drifts further."""
    return np.hypot(magnitudes, total * np.sqrt(count / 32))


def _summed(terms, add_up):
    total, count = add_up(terms.value), add_up(np.ones(terms.shape))
    rounds = _sum_magnitude(total, add_up(np.abs(terms.value)), count) * (count > 1)
    return _step(total, add_up(terms.variance), (terms.detach(), None), rounds=rounds)


def _unbroadcast(grad, shape):
    extra = grad.ndim - len(shape)
    axes = tuple(axis for axis in range(grad.ndim) if axis < extra or shape[axis - extra] != grad.shape[axis])
    return grad.sum(axes).reshape(shape) if axes else grad


def _edge(operand, backward):
    return operand, lambda grad: _unbroadcast(backward(grad), operand.shape)


def _add(a, b):
    value = a.value + b.value
    return _step(value, a.variance + b.variance, _edge(a, lambda grad: grad), _edge(b, lambda grad: grad), rounds=value)


def _multiply(a, b):
    value, variance = a.value * b.value, a.variance * b.value**2 + b.variance * a.value**2
    edges = _edge(a, lambda grad: grad * b.detach()), _edge(b, lambda grad: grad * a.detach())
    return _step(value, variance, *edges, rounds=value)


def _divide(a, b):
    value = a.value / b.value
    edges = _edge(a, lambda grad: grad / b.detach()), _edge(b, lambda grad: -grad * out.detach() / b.detach())
    out = _step(value, (a.variance + b.variance * value**2) / b.value**2, *edges, rounds=value)
    return out


def _function(function, derivative, x):
    """`derivative` serves plain and bounded arrays alike."""
    value = function(x.value)
    variance = x.variance * derivative(x.value) ** 2
    return _step(value, variance, (x, lambda grad: grad * derivative(x.detach())), rounds=value)


def _power(x, exponent):
    n = float(exponent.value)
    return _function(lambda x: x**n, lambda x: n * x ** (n - 1) if n else 0 * x, x)


def _where(condition, a, b):
    a, b = bounded(a), bounded(b)
    edges = _edge(a, lambda grad: _where(condition, grad, 0)), _edge(b, lambda grad: _where(condition, 0, grad))
    return _step(np.where(condition, a.value, b.value), np.where(condition, a.variance, b.variance), *edges)


def _product(multiply, a, b, *edges):
    """For any `multiply` that sums products of an element of each operand."""
    value = multiply(a.value, b.value)
    variance = sum(
        multiply(*pair) for pair in [(a.variance, b.value**2), (a.value**2, b.variance)] if all(map(np.any, pair))
    )
    count = multiply(np.ones(a.shape), np.ones(b.shape))
    return _step(value, variance, *edges, rounds=_sum_magnitude(value, multiply(abs(a.value), abs(b.value)), count))


def _matmul(a, b):
    if a.ndim == 1 or b.ndim == 1:
        out = (a[None] if a.ndim == 1 else a) @ (b[:, None] if b.ndim == 1 else b)
        return out.reshape(np.matmul(a.value, b.value).shape)
    edges = _edge(a, lambda grad: grad @ b.detach().mT), _edge(b, lambda grad: a.detach().mT @ grad)
    return _product(np.matmul, a, b, *edges)


def _einsum(text, a, b):
    a, b = bounded(a), bounded(b)
    left, right, out = text.replace("->", ",").split(",")
    return _product(
        functools.partial(np.einsum, text),
        a,
        b,
        (a, lambda grad: _einsum(f"{out},{right}->{left}", grad, b.detach())),
        (b, lambda grad: _einsum(f"{left},{out}->{right}", a.detach(), grad)),
    )


def _concatenate(parts, axis=0):
    parts = list(map(bounded, parts))
    ends = np.cumsum([0, *(part.shape[axis] for part in parts)])
    takes = [functools.partial(np.take, indices=np.arange(*span), axis=axis) for span in itertools.pairwise(ends)]
    return _step(
        np.concatenate([part.value for part in parts], axis),
        np.concatenate([part.variance for part in parts], axis),
        *((part, operator.methodcaller("rearranged", take)) for part, take in zip(parts, takes, strict=True)),
    )


_DERIVATIVES = {
    np.exp: np.exp,
    np.sin: np.cos,
    np.cos: lambda x: -np.sin(x),
    np.log1p: lambda x: 1 / (1 + x),
    np.log: lambda x: 1 / x,
    np.sqrt: lambda x: 0.5 / np.sqrt(x),
    np.tanh: lambda x: 4 * special.expit(2 * x) * special.expit(-2 * x),
    special.expit: lambda x: special.expit(x) * (1 - special.expit(x)),
    special.ndtr: lambda x: np.exp(x * x / -2) / np.sqrt(2 * np.pi),
}
_UFUNCS = {
    np.add: _add,
    np.negative: lambda x: _step(-x.value, x.variance, (x, operator.neg)),
    np.subtract: lambda a, b: a + -b,
    np.multiply: _multiply,
    np.divide: _divide,
    np.power: _power,
    np.matmul: _matmul,
    np.maximum: lambda a, b: _where(a.value > b.value, a, b),
    **{each: functools.partial(_function, each, derivative) for each, derivative in _DERIVATIVES.items()},
}
_FUNCTIONS = {
    np.where: _where,
    np.einsum: _einsum,
    np.concatenate: _concatenate,
    np.stack: lambda parts: _concatenate([part[None] for part in parts]),
    np.take_along_axis: lambda x, indices, axis: x.rearranged(lambda x: np.take_along_axis(x, indices, axis)),
}
