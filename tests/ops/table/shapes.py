import functools

import numpy as np

from tests.ops.row import Row

move = functools.partial(Row, exact=True)


def pad(lib, *args, **options):
    return (lib.nn.functional if lib.__name__ == "torch" else lib).pad(*args, **options)


def like(lib, x):
    return x * lib.full_like(x, 0.5) + lib.ones_like(x) * 2 + lib.zeros_like(x)


ROWS = [
    move("clone", lambda lib, x: x.clone(), np.copy, (4, 6)),
    move("copy_", lambda lib, x: x.detach().clone().copy_(1), np.ones_like, (4, 6), grad=False),
    move("reshape", lambda lib, x: x.reshape(3, 2, 4), lambda x: x.reshape(3, 2, 4), (6, 4)),
    move(
        "transpose",
        lambda lib, x: x.transpose(2, 0, 1),
        lambda x: x.transpose(2, 0, 1),
        (3, 4, 5),
        torch=lambda lib, x: x.permute(2, 0, 1),
    ),
    move("slice", lambda lib, x: x[:, 1:5:2], lambda x: x[:, 1:5:2], (4, 6)),
    move(
        "concatenate",
        lambda lib, *parts: lib.ops.concatenate(parts, axis=1),
        lambda *parts: np.concatenate(parts, 1),
        (4, 2),
        (4, 3),
        torch=lambda lib, *parts: lib.cat(parts, 1),
    ),
    move("squeeze", lambda lib, x: x.squeeze(), np.squeeze, (1, 4, 1, 3)),
    move("squeeze some", lambda lib, x: lib.squeeze(x, (-2, 1)), lambda x: x[:, :, 0], (1, 4, 1, 3)),
    move("unsqueeze", lambda lib, x: lib.unsqueeze(x, -1).unsqueeze(1), lambda x: x[:, None, :, None], (4, 3)),
    move("flatten", lambda lib, x: x.flatten(1, -2), lambda x: x.reshape(2, 12, 5), (2, 3, 4, 5)),
    move("flatten a scalar", lambda lib, x: lib.flatten(x), np.ravel, ()),
    move("expand", lambda lib, x: x.expand(2, -1, 5), lambda x: np.broadcast_to(x, (2, 4, 5)), (4, 1)),
    move("stack", lambda lib, x, y: lib.stack([x, y, x], dim=-2), lambda x, y: np.stack([x, y, x], -2), (4, 3), (4, 3)),
    move("split evenly", lambda lib, x: lib.split(x, 2, dim=1), lambda x: np.split(x, [2, 4], 1), (4, 5)),
    move("split", lambda lib, x: x.split([1, 0, 3]), lambda x: np.split(x, [1, 1]), (4, 5)),
    move("roll", lambda lib, x: x.roll((1, -7), (0, -1)), lambda x: np.roll(x, (1, -7), (0, -1)), (4, 5)),
    move("roll flat", lambda lib, x: lib.roll(x, 3), lambda x: np.roll(x, 3), (4, 5)),
    move(
        "pad",
        lambda lib, x: pad(lib, x, (1, 2, 0, 1), value=-3.0),
        lambda x: np.pad(x, [(0, 0), (0, 1), (1, 2)], constant_values=-3),
        (2, 4, 5),
    ),
    move(
        "pad and cut",
        lambda lib, x: pad(lib, x, (-1, 2, 1, -2)),
        lambda x: np.pad(x[:-2, 1:], [(1, 0), (0, 2)]),
        (4, 5),
    ),
    move("like", like, lambda x: x * 0.5 + 2, (4, 5)),
]
