import functools

import numpy as np

import toolkit as tk
from tests.ops.row import EVERY_DTYPE, EVERY_FLOAT, Row

move = functools.partial(Row, exact=True, dtypes=EVERY_DTYPE)


def indices(length, *shape, least=0, dtype=np.int64):
    return np.random.default_rng([length, *shape]).integers(least, length, shape).astype(dtype)


def places(index, dim):
    """The NumPy subscript that `gather` and `scatter` mean."""
    where = list(np.indices(index.shape, sparse=True))
    where[dim] = index
    return tuple(where)


def scattered(x, dim, index, src, adds=False):
    out = x.copy()
    for entry in np.ndindex(index.shape):
        place = (*entry[:dim], index[entry], *entry[dim + 1 :])
        term = src[entry] if np.ndim(src) else src
        out[place] = np.add(out[place], term) if adds else term
    return out


def subscript(name, function, *inputs):
    return move(name, lambda lib, *each: function(*each), function, *inputs)


NO_REPEATS = np.argsort(indices(99, 4, 6), 1)[:, :3]

ROWS = [
    move("gather", lambda lib, x, i: x.gather(1, i), lambda x, i: x[places(i, 1)], (3, 6, 2), indices(6, 3, 4, 2)),
    move("gather one", lambda lib, x, i: lib.gather(x, -1, i), lambda x, i: x[places(i, 1)], (4, 6), indices(6, 4, 1)),
    move("gather many", lambda lib, x, i: x.gather(0, i), lambda x, i: x[places(i, 0)], (3, 5), indices(3, 7, 4)),
    move(
        "scatter",
        lambda lib, x, i, src: x.scatter(1, i, src),
        lambda x, i, src: scattered(x, 1, i, src),
        *((4, 6), NO_REPEATS, (4, 3)),
    ),
    move(
        "scatter with repeats",
        lambda lib, x, i, src: lib.scatter(x, 0, i, src),
        lambda x, i, src: scattered(x, 0, i, src),
        *((4, 5), indices(4, 6, 3), (7, 4)),
        torch=False,  # which gives a gradient to the entries that were overwritten too
    ),
    move(
        "scatter a number",
        lambda lib, x, i: x.scatter(-1, i, 1),
        lambda x, i: scattered(x, 1, i, 1),
        *((4, 6), indices(6, 4, 3)),
    ),
    Row(
        "scatter_add",
        lambda lib, x, i, src: x.scatter_add(1, i, src),
        lambda x, i, src: scattered(x, 1, i, src, adds=True),
        *((3, 4, 2), indices(4, 3, 6, 2), (3, 6, 2)),
        exact=True,
        dtypes=EVERY_DTYPE,
    ),
    move("index_select", lambda lib, x, i: x.index_select(1, i), lambda x, i: x[:, i], (3, 6, 4), indices(6, 5)),
    move(
        "one_hot",
        lambda lib, i: lib.one_hot(i, 5),
        lambda i: np.eye(5, dtype=np.int64)[i],
        indices(5, 3, 4),
        torch=lambda lib, i: lib.nn.functional.one_hot(i, 5),
        dtypes=(tk.int64,),
    ),
    subscript("rows", lambda x, i: x[i], (7, 16), indices(7, 2, 3, least=-7)),
    subscript("pairs", lambda x, i, j: x[i, j], (4, 6), indices(4, 3, 1), indices(6, 4, least=-6, dtype=np.int32)),
    subscript("indices apart", lambda x, i: x[None, i, 1:, [2, 0, -1]], (4, 3, 3), indices(4, 2, 1)),
    subscript("an index last", lambda x, i: x[..., 1, i], (2, 3, 2, 5), indices(5, 4)),
    *(
        Row(name, lambda lib, x, name=name: getattr(lib, name)(x), None, (4, 5, 6), dtypes=EVERY_FLOAT, grad=False)
        for name in ("rand_like", "randn_like")
    ),
]
