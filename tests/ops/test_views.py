import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import toolkit as tk
from tests.support import assert_matches_reference, assert_sharding_changes_nothing, normal

FORMULAS = {
    "reshape": lambda x: x.reshape(6, -1),
    "split an axis": lambda x: x.reshape(3, 2, 4, 8),
    "transpose": lambda x: x.transpose((2, 0, 1)),
    "reverse axes": lambda x: x.T,
    "slice": lambda x: x[1:5, :, 4:],
    "step": lambda x: x[::-2, None, 1, ..., ::3],
    "nothing": lambda x: x[3:3],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_views(device, name):
    assert_matches_reference(FORMULAS[name], FORMULAS[name], normal(6, 4, 8), device=device)


@pytest.mark.parametrize("name", FORMULAS)
def test_sharding_changes_nothing(name):
    assert_sharding_changes_nothing(FORMULAS[name], normal(6, 4, 8), samples=20)


@pytest.mark.parametrize("dtype", [tk.bfloat16, tk.int64, bool], ids=str)
def test_copies_keep_every_bit(device, dtype):
    values = normal(2, 3, 2, 3, 2, 3, dtype=dtype)
    np.testing.assert_array_equal(tk.tensor(values, device=device).T.numpy(), values.T)


@given(basic_indices((4, 1, 5), allow_newaxis=True))
def test_any_basic_index_matches_numpy(key):
    assert_matches_reference(lambda x: x[key], lambda x: x[key], normal(4, 1, 5), device="cpu")


def test_concatenate(device):
    arrays = normal(2, 3, 4), normal(2, 0, 4), normal(2, 5, 4)
    join = lambda *parts: tk.ops.concatenate(parts, 1)  # noqa: E731
    assert_matches_reference(join, lambda *parts: np.concatenate(parts, 1), *arrays, device=device)
    assert_sharding_changes_nothing(join, *arrays, device=device, samples=5)


@pytest.mark.parametrize(("shape", "kept"), [((24,), True), ((2, 12), True), ((3, 8), False)])
def test_a_reshape_keeps_a_split_only_where_the_boundaries_coincide(shape, kept):
    x = tk.shard(normal(4, 6), tk.Mesh({"a": 2}), [tk.Shard(0)])
    with tk.ledger() as log:
        y = x.reshape(shape)
    assert (y.placements == [tk.Shard(0)], not log.entries) == (kept, kept)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda x: x.reshape(5, -1), ValueError, "the 12 elements"),
        (lambda x: x.transpose((0, 0)), ValueError, "each of the 2 axes once"),
        (lambda x: x[3], IndexError, "got 3 for axis 0"),
        (lambda x: tk.ops.concatenate([x, x.T]), ValueError, r"got shape \(4, 3\), wanted \[any, 4\]"),
    ],
)
def test_bad_arguments(formula, error, message):
    with pytest.raises(error, match=message):
        formula(tk.tensor(normal(3, 4)))
