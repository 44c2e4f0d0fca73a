import numpy as np

import toolkit as tk
from tests.ops.references import softmax
from tests.ops.row import EVERY_DTYPE, Row, distinct


def logsumexp(x, axis, keepdims=False):
    largest = x.value.max(axis, keepdims=True)
    return np.log(np.exp(x - largest).sum(axis, keepdims)) + (largest if keepdims else largest.squeeze(axis))


def variance(x, axis, correction=1):
    centred = x - x.mean(axis, keepdims=True)
    return (centred * centred).sum(axis) / (x.shape[axis] - correction)


def truths(lib, x):
    return lib.any(x > 7, 1), (x > -8).all(0), x.any(), lib.all(x)


ROWS = [
    Row("sum", lambda lib, x: x.sum(0), lambda x: x.sum(0), (4, 6)),
    Row("mean", lambda lib, x: x.mean((0, 2)), lambda x: x.mean((0, 2)), (3, 4, 5)),
    Row("max", lambda lib, x: x.max(1), lambda x: x.max(1), distinct(4, 6), torch=lambda lib, x: x.amax(1), exact=True),
    Row("softmax", lambda lib, x: lib.ops.softmax(x), softmax, (4, 6), torch=lambda lib, x: x.softmax(-1)),
    Row("log_softmax", lambda lib, x: lib.log_softmax(x, dim=0), lambda x: x - logsumexp(x, 0, True), (4, 6)),
    Row(
        "logsumexp",
        lambda lib, x: lib.logsumexp(x, dim=(0, 2), keepdim=True),
        lambda x: logsumexp(x, (0, 2), True),
        (3, 4, 5),
    ),
    Row("var", lambda lib, x: lib.var(x, dim=1), lambda x: variance(x, 1), (4, 6)),
    Row("std", lambda lib, x: x.std(0, correction=0), lambda x: np.sqrt(variance(x, 0, 0)), (4, 6)),
    Row("min", lambda lib, x: x.min(1), lambda x: x.min(1), distinct(4, 6), torch=lambda lib, x: x.amin(1), exact=True),
    Row("min of all", lambda lib, x: lib.min(x), np.min, (4, 6), exact=True, dtypes=EVERY_DTYPE[4:]),
    Row("any and all", truths, lambda x: truths(np, x), (4, 6), exact=True, grad=False, dtypes=(tk.float32, tk.int64)),
]
