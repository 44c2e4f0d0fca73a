import operator

import numpy as np
from scipy import special

import toolkit as tk
from tests.ops.row import EVERY_DTYPE, EVERY_FLOAT, Row, distinct, positive
from toolkit.ops.elementwise.arithmetic import add_three


def operation(name, formula, *inputs, **options):
    """One that tensors and arrays spell alike."""
    return Row(name, lambda lib, *values: formula(*values), formula, *inputs, **options)


def activation(name, reference, x):
    def in_torch(lib, x):
        return (getattr(lib, name, None) or getattr(lib.nn.functional, name))(x)

    return Row(name, lambda lib, x: getattr(lib.ops, name)(x), reference, x, torch=in_torch)


def widened(lib, x):
    return x.to(lib.float64)


def softplus(x, beta=1, threshold=20):
    return np.where(beta * x.value > threshold, x, np.log1p(np.exp(beta * x)) / beta)


def named(name, reference, *inputs, **options):
    """A function and a method of that name, which only pick or compare."""

    def both(lib, x, *others):
        return getattr(lib, name)(x, *others), getattr(x, name)(*others)

    return Row(name, both, lambda *arrays: [reference(*arrays)] * 2, *inputs, exact=True, **options)


MASK = np.random.default_rng(0).random((4, 6)) < 0.5
SIGNED = (*EVERY_FLOAT, tk.int32, tk.int64)
WHOLE = (tk.int64, tk.int32)
LOGIC = {"grad": False, "dtypes": (np.dtype(bool), tk.float32, tk.int64)}
NONZERO = np.array([3, -2, 1, -1, 5, 4])

ROWS = [
    Row("three terms", lambda lib, *terms: add_three(*terms), lambda a, b, c: a + b + c, *[(4, 6)] * 3, torch=False),
    operation("add", operator.add, (4, 6), (6,)),
    operation("subtract", operator.sub, (4, 1), (4, 6)),
    operation("multiply", operator.mul, (4, 6), (4, 1), stepwise=True),
    operation("divide", operator.truediv, (4, 6), positive(6), stepwise=True),
    operation("times a number", lambda x: x * 3, (4, 6)),
    operation("a number over", lambda x: 2 / x, positive(4, 6), stepwise=True),
    operation("power", lambda x: x**3, (4, 6)),
    operation("less", operator.lt, (4, 6), (6,), exact=True),
    operation("less or equal", operator.le, (4, 6), (6,), exact=True),
    Row("equal", lambda lib, x, y: (x.eq(y), x.ne(y)), lambda x, y: (x == y, x != y), (4, 6), (6,), exact=True),
    Row("cast", widened, lambda x: x, (4, 6), exact=True, casts=True, dtypes=(tk.float32, tk.bfloat16)),
    activation("exp", np.exp, (4, 6)),
    activation("log", np.log, positive(4, 6)),
    activation("sqrt", np.sqrt, positive(4, 6)),
    activation("tanh", np.tanh, (4, 6)),
    activation("relu", lambda x: np.maximum(x, 0), (4, 6)),
    activation("gelu", lambda x: x * special.ndtr(x * 1), (4, 6)),
    activation("sigmoid", special.expit, (4, 6)),
    activation("silu", lambda x: x * special.expit(x), (4, 6)),
    activation("softplus", softplus, (4, 6)),
    activation("rsqrt", lambda x: 1 / np.sqrt(x), positive(4, 6)),
    activation("sin", np.sin, (4, 6)),
    activation("cos", np.cos, (4, 6)),
    Row(
        "softplus with a threshold",
        lambda lib, x: lib.softplus(x, 2, 1),
        lambda x: softplus(x, 2, 1),
        (4, 6),
        torch=lambda lib, x: lib.nn.functional.softplus(x, 2, 1),
    ),
    operation("square", lambda x: x**2, (4, 6)),
    Row(
        "power of tensors",
        lambda lib, x, y: x**y,
        lambda x, y: np.exp(y * np.log(x)),
        positive(4, 6),
        (6,),
        stepwise=True,
    ),
    operation("power of integers", lambda x: x**5, (4, 6), exact=True, dtypes=WHOLE),
    operation("floor division", lambda x, y: (x // y, x % y, x // -3), (4, 6), NONZERO, exact=True, dtypes=WHOLE[:1]),
    operation("remainder", lambda x, y: (x % 1.5, x % y), distinct(4, 6) + 0.25, NONZERO * 1.0, exact=True),
    operation("bits", lambda x, y: (x & y, x | 5, x ^ y, ~x), (4, 6), (6,), exact=True, dtypes=EVERY_DTYPE[4:6]),
    operation("masks", lambda x, y: (x & y, x | y, x ^ True, ~x), MASK, MASK[0], exact=True, dtypes=(tk.float32,)),
    operation("times a mask", operator.mul, (4, 6), MASK[0], exact=True),
    named("abs", np.abs, (4, 6), dtypes=SIGNED),
    named("maximum", np.maximum, (4, 6), (6,), dtypes=EVERY_DTYPE),
    named("minimum", np.minimum, (4, 1), (4, 6), dtypes=EVERY_DTYPE),
    named("clamp", np.clip, distinct(4, 6), np.arange(6) - 6.5, np.arange(4)[:, None] * 4 - 3.25),
    Row(
        "clamp to numbers",
        lambda lib, x: (x.clamp(-2, 3), x.clamp(max=2)),
        lambda x: (x.clip(-2, 3), x.clip(max=2)),
        np.array([-9.0, -3, 0, 1, 4, 7]),
        exact=True,
    ),
    Row(
        "clamp integers",
        lambda lib, x: lib.clamp(x, min=-2, max=3),
        lambda x: x.clip(-2, 3),
        (4, 6),
        exact=True,
        dtypes=WHOLE,
    ),
    named("logical_and", np.logical_and, (4, 6), (6,), **LOGIC),
    named("logical_or", np.logical_or, (4, 6), (6,), **LOGIC),
    named("logical_xor", np.logical_xor, (4, 6), (6,), **LOGIC),
    named("logical_not", np.logical_not, (4, 6), **LOGIC),
    Row(
        "where",
        lambda lib, mask, x, y: lib.where(mask, x, y),
        np.where,
        MASK,
        (4, 1),
        (6,),
        exact=True,
        dtypes=EVERY_DTYPE,
    ),
    Row(
        "where a number",
        lambda lib, x, mask: x.where(mask, 2),
        lambda x, mask: np.where(mask, x, 2),
        (4, 6),
        MASK,
        exact=True,
        dtypes=SIGNED,
    ),
    Row(
        "where two numbers",
        lambda lib, mask: lib.where(mask, 1, -2),
        lambda mask: np.where(mask, 1, -2),
        MASK,
        exact=True,
        dtypes=WHOLE[:1],
    ),
    Row(
        "masked_fill",
        lambda lib, x, mask: x.masked_fill(mask, -np.inf),
        lambda x, mask: np.where(mask, -np.inf, x),
        (4, 6),
        MASK[0],
        exact=True,
    ),
    named("tril", np.tril, (2, 4, 6), dtypes=EVERY_DTYPE),
    Row(
        "triu",
        lambda lib, x: (x.triu(1), lib.tril(x, -2)),
        lambda x: (np.triu(x, 1), np.tril(x, -2)),
        (6, 4),
        exact=True,
    ),
]
