import functools

import numpy as np

import toolkit as tk
from tests.ops.row import EVERY_DTYPE, EVERY_FLOAT, Row, distinct

NUMBERS = tuple(each for each in EVERY_DTYPE if each.kind != "b")  # PyTorch has no argmax of booleans
pick = functools.partial(Row, exact=True, dtypes=NUMBERS)


def ordered(x, dim, descending=False, k=None):
    indices = np.argsort(-x.astype(float) if descending else x, dim, kind="stable")
    indices = indices.take(range(x.shape[dim] if k is None else k), dim)
    return np.take_along_axis(x, indices, dim), indices


ROWS = [
    pick("sort", lambda lib, x: x.sort(), lambda x: ordered(x, -1), distinct(4, 6), dtypes=EVERY_FLOAT),
    pick(
        "sort down",
        lambda lib, x: lib.sort(x, 1, descending=True),
        lambda x: ordered(x, 1, True),
        distinct(2, 5, 3),
        dtypes=EVERY_FLOAT,
    ),
    pick(
        "argsort",
        lambda lib, x: x.argsort(dim=0, descending=True, stable=True),
        lambda x: ordered(x, 0, True)[1],
        (19, 3),
        dtypes=EVERY_DTYPE,
    ),
    pick("topk", lambda lib, x: x.topk(2), lambda x: ordered(x, -1, True, 2), distinct(3, 48), dtypes=EVERY_FLOAT),
    pick(
        "topk smallest",
        lambda lib, x: lib.topk(x, 3, dim=0, largest=False),
        lambda x: ordered(x, 0, False, 3),
        distinct(6, 4),
        dtypes=EVERY_FLOAT,
    ),
    pick("argmax", lambda lib, x: x.argmax(-1), lambda x: x.argmax(-1), (4, 36)),
    pick("argmax flat", lambda lib, x: lib.argmax(x, keepdim=True), lambda x: x.argmax(keepdims=True), (4, 6)),
    pick("argmin", lambda lib, x: x.argmin(axis=1, keepdims=True), lambda x: x.argmin(1, keepdims=True), (3, 9, 2)),
    pick(
        "cumsum",
        lambda lib, x: x.cumsum(-1),
        lambda x: x.cumsum(-1, np.int64 if x.dtype.kind in "bu" else None),
        (3, 37),
        dtypes=EVERY_DTYPE,
    ),
    Row("cumsum down", lambda lib, x: lib.cumsum(x, 0), lambda x: np.tri(5, dtype=x.dtype) @ x, (5, 6)),
    pick(
        "cumsum as",
        lambda lib, x: lib.cumsum(x > 0, dim=1, dtype=lib.int32),
        lambda x: (x > 0).cumsum(1, np.int32),
        (4, 6),
        dtypes=(tk.float32,),
    ),
]
