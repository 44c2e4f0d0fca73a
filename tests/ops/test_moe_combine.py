import numpy as np
import pytest

import toolkit as tk
from tests.ops import moe_reference as reference
from tests.support import assert_close, assert_matches_reference, leaves, normal
from toolkit.ops import moe_combine

WEIGHTS, INDEX = np.float32([[0.6, 0.4], [0.7, 0], [0.8, 0]]), np.int32([[0, 1, 2], [3, 0, 0]])


@pytest.mark.parametrize(("k", "width"), [(1, 8), (2, 132), (3, 7), (4, 1), (33, 12)])
def test_values_and_gradients(device, k, width):
    index = np.random.default_rng(0).permutation(3 * 70)[: 6 * k].reshape(k, 6).astype(np.int32)
    assert_matches_reference(moe_combine, reference.combine, normal(3, 70, width), normal(6, k), index, device=device)


def test_a_nan_reaches_only_the_token_that_owns_its_row(device):
    y, weights = leaves([np.float32([np.nan, 2, 3, 1, *[np.nan] * 4]).reshape(4, 2, 1), WEIGHTS], device)
    out = moe_combine(y, weights, INDEX)
    out.backward(np.ones((3, 1), np.float32))
    assert np.isnan(out.numpy()[0, 0])
    assert_close(out[1:], [[1.4], [2.4]])
    assert_close(y.grad.reshape(-1), [0.6, 0.7, 0.8, 0.4, 0, 0, 0, 0])
    assert weights.grad.tolist()[1:] == [[2, 0], [3, 0]]


def test_a_zero_weight_skips_the_read(device):
    y = tk.tensor([[1.0], [np.nan]], device=device)
    assert moe_combine(y, np.float32([[2, 0]]), np.int32([[0], [1]])).tolist() == [[2]]


@pytest.mark.parametrize("row", [8, -1])
def test_a_row_outside_the_buffer_is_an_error(device, row):
    with pytest.raises(IndexError, match=f"scatter_index: got row {row} for token 1, wanted one of the 8 rows"):
        moe_combine(tk.tensor(normal(4, 2, 1), device=device), WEIGHTS, np.where(INDEX == 1, row, INDEX))


def test_backward_refuses_a_row_that_two_choices_share(device):
    out = moe_combine(*leaves([normal(4, 2, 1), WEIGHTS, np.minimum(INDEX, 2)], device))
    with pytest.raises(ValueError, match="scatter_index: got row 2 more than once"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scatter_index": INDEX.T}, ValueError, r"scatter_index: got shape \(3, 2\), wanted \[2, 3\]"),
        ({"scatter_index": WEIGHTS.T}, TypeError, "scatter_index: got dtype float32"),
        ({"y": normal(8)}, ValueError, r"y: got shape \(8,\)"),
        ({"groups": 3}, ValueError, "groups: got 3, wanted a divisor of the 2 slots of y"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        moe_combine(**{"y": normal(4, 2, 1), "combine_weights": WEIGHTS, "scatter_index": INDEX} | changes)
