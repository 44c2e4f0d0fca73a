import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.ops import references
from tests.support import FLOATS, assert_matches_reference, leaves, normal, values_and_gradients


def check(device, counts, depth=40, columns=70, dtype=tk.float32, spare=0):
    shapes = (sum(counts) + spare, depth), (len(counts), depth, columns), (len(counts), columns)
    x, weights, bias = (normal(*shape, dtype=dtype) for shape in shapes)
    arrays = x, weights, np.array(counts), bias
    assert_matches_reference(tk.ops.grouped_matmul, references.grouped_matmul, *arrays, device=device)


@pytest.mark.parametrize("counts", [[0, 130, 0, 0, 1, 64, 63, 2, 0], [5], [0, 0], [1] * 40], ids=str)
@pytest.mark.parametrize("spare", [0, 70])
def test_empty_and_ragged_groups(device, counts, spare):
    check(device, counts, spare=spare)


def test_tensor_cores(device):
    with tk.emulator.profile() as profile:
        check(device, [70, 0, 3, 129], 33, 65, tk.bfloat16)
    products = [launch for launch in profile.launches if launch.name.startswith("grouped_matmul")]
    assert len(products) == 4 * (device == "emulator") and all("mma.sync" in launch.ptx for launch in products)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [(33, 65), (300, 1100)], ids=str)
def test_every_dtype_and_tiling(device, dtype, sizes):
    check(device, [130, 0, 257, 3] * 4, *sizes, dtype)


@given(
    st.lists(st.integers(0, 4) | st.integers(0, 120), min_size=1, max_size=20), st.integers(0, 300), st.integers(1, 140)
)
def test_any_problem_on_cpu(counts, depth, columns):
    check("cpu", counts, depth, columns, spare=depth % 3)


def test_a_nan_stays_in_its_group(device):
    x, weights = normal(9, 40), normal(3, 40, 70)
    x[4], weights[2], x[8] = np.nan, np.nan, np.nan
    out, (_, weights_grad, _) = values_and_gradients(
        tk.ops.grouped_matmul, leaves([x, weights, np.array([4, 4, 0])], device)
    )
    assert np.isnan(out.numpy()).any(1).tolist() == [index == 4 for index in range(9)]
    assert np.isnan(weights_grad.numpy()).any((1, 2)).tolist() == [False, True, False]


def test_split_groups_stay_split():
    mesh = tk.Mesh({"ep": 2})
    weights = tk.shard(normal(4, 6, 5), mesh, [tk.Shard(0)], "cpu", requires_grad=True)
    with tk.ledger() as log:
        out = tk.ops.grouped_matmul(normal(7, 6), weights, [1, 2, 0, 4])
        out.backward(normal(7, 5))
    assert out.placements == [tk.Partial()] and not log.entries


@pytest.mark.parametrize(
    ("counts", "error", "message"),
    [
        ([3, -1, 2], ValueError, "counts: got -1 for group 1"),
        ([3, 3, 2], ValueError, "counts: they add up to 8 or more, wanted at most the 7 rows"),
        ([2**62] * 3, ValueError, "wanted at most the 7 rows"),
        ([3, 4], ValueError, r"counts: got shape \(2,\), wanted \[3\]"),
        ([1.0, 2.0, 4.0], TypeError, "counts: got dtype float32"),
    ],
)
def test_bad_counts_are_named(device, counts, error, message):
    with pytest.raises(error, match=message):
        tk.ops.grouped_matmul(tk.tensor(normal(7, 40), device=device), normal(3, 40, 70), counts).numpy()
