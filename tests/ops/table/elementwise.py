import operator

import numpy as np
from scipy import special

import toolkit as tk
from tests.ops.row import Row, positive


def operation(name, formula, *inputs, **options):
    """One that tensors and arrays spell alike."""
    return Row(name, lambda lib, *values: formula(*values), formula, *inputs, **options)


def activation(name, reference, x):
    def in_torch(lib, x):
        return (getattr(lib, name, None) or getattr(lib.nn.functional, name))(x)

    return Row(name, lambda lib, x: getattr(lib.ops, name)(x), reference, x, torch=in_torch)


def widened(lib, x):
    return x.to(lib.float64)


ROWS = [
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
]
