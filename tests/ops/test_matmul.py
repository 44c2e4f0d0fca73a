import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.support import (
    FLOATS,
    assert_close,
    assert_matches_reference,
    assert_sharding_changes_nothing,
    normal,
)
from toolkit.ops.matmul import cpu
from toolkit.ops.matmul.op import contract, matmul_op

TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]


def check_product(device, sizes, dtype=tk.float32, transposes=(False, False), has_bias=True):
    batch, rows, depth, columns = sizes
    a, b = normal(batch, rows, depth, dtype=dtype), normal(batch, depth, columns, dtype=dtype, seed=1)
    bias = normal(batch, columns, dtype=dtype) if has_bias else None
    stored = [tk.tensor(x.mT if flip else x, device=device) for x, flip in zip((a, b), transposes, strict=True)]
    out = tk.ops.matmul(*stored, bias, *transposes)
    assert out.dtype == dtype
    assert_close(out, Bounded(a) @ b + (bias[:, None] if has_bias else 0))


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(2, 64, 64, 64), (3, 101, 300, 67), (1, 1, 70, 203), (2, 3, 21, 13), (1, 77, 9, 1), (1, 5, 1500, 7)],
    ids=str,
)
def test_awkward_sizes_in_every_layout(device, sizes, transposes):
    check_product(device, sizes, transposes=transposes)


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_and_gradients(device, dtype, transposes):
    def reference(a, b, bias):
        # Each matrix of a batch gets its own copy of the bias, whose gradient is a tensor of the data's dtype.
        return (a.mT if transposes[0] else a) @ (b.mT if transposes[1] else b) + bias[None, None].repeat(2, 0).rounded()

    shapes = (2, 40, 70) if transposes[0] else (2, 70, 40), (2, 33, 40) if transposes[1] else (2, 40, 33), (33,)
    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    assert_matches_reference(lambda *inputs: tk.ops.matmul(*inputs, *transposes), reference, *arrays, device=device)


@pytest.mark.parametrize(
    ("a", "b"), [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 4, 5), (5, 3)), ((2, 1, 4, 5), (3, 5, 6))]
)
def test_numpy_broadcasting(device, a, b):
    assert_matches_reference(lambda a, b: a @ b, np.matmul, normal(*a), normal(*b, seed=1), device=device)


@pytest.mark.parametrize("sizes", [(2, 7, 0, 5), (2, 1, 0, 5), (0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 4, 0)], ids=str)
def test_empty_axes(device, sizes):
    check_product(device, sizes)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 16, 50257), (1, 1100, 20, 1100), pytest.param((65537, 2, 2, 2), marks=pytest.mark.slow)], ids=str
)
def test_long_axes(device, sizes):
    check_product(device, sizes, has_bias=False)


@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16], ids=str)
def test_halves_are_summed_in_float32(device, dtype):
    """A 16-bit sum of ones stalls at 2048 or 256."""
    ones = tk.tensor(np.ones((8, 4096)), dtype, device)
    assert_close(tk.ops.matmul(ones, ones, transpose_b=True), np.full((8, 8), 4096), tolerance=0)


def test_nan_stays_in_its_row_and_column(device):
    a, b = normal(13, 19), normal(19, 21)
    a[12, 18] = b[0, 20] = np.nan
    np.testing.assert_array_equal(np.isnan((tk.tensor(a, device=device) @ b).numpy()), np.isnan(a @ b))


lengths = st.integers(1, 20) | st.integers(1, 600)


@given(
    st.tuples(st.integers(1, 3), lengths, lengths, lengths),
    st.sampled_from(FLOATS),
    st.sampled_from(TRANSPOSES),
    st.booleans(),
)
def test_any_product_on_cpu(sizes, dtype, transposes, has_bias):
    check_product("cpu", sizes, dtype, transposes, has_bias)


@pytest.mark.parametrize("rows", [1, 500])
def test_the_thread_count_changes_no_bit_on_cpu(monkeypatch, rows):
    a, b = tk.tensor(normal(rows, 300), device="cpu"), normal(300, 701)
    results = []
    for threads in 1, 7:
        monkeypatch.setattr(cpu, "THREADS", threads)
        monkeypatch.setattr(matmul_op, "plans", {})
        results.append(a @ b)
    assert_close(*results, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_large_tiles(device, dtype, transposes):
    check_product(device, (2, 1030, 200, 1100), dtype, transposes)


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
def test_sharding_changes_nothing(device, transposes):
    arrays = normal(2, 5, 5), normal(2, 5, 5, seed=1), normal(5)
    samples = 40 if device == "cpu" else 8
    assert_sharding_changes_nothing(lambda *x: tk.ops.matmul(*x, *transposes), *arrays, device=device, samples=samples)


def test_a_bias_after_an_inner_split_is_added_once(device):
    mesh = tk.Mesh({"tp": 3})
    a, b = (tk.shard(np.ones((2, 2), np.float32), mesh, [tk.Shard(axis)], device) for axis in (1, 0))
    out = tk.ops.matmul(a, b, [10.0, 20.0])
    assert out.placements == [tk.Partial()]
    assert out.tolist() == [[12, 22]] * 2


def test_contract_keeps_a_head_split(device):
    x, weight = normal(2, 5, 8), normal(8, 3, 4, 2)
    assert_matches_reference(contract, lambda *xs: np.einsum("bld,dpns->blpns", *xs), x, weight, device=device)
    with tk.ledger() as log:
        out = contract(x, tk.shard(weight, tk.Mesh({"tp": 2}), [tk.Shard(2)], device))
    assert (out.placements, log.entries) == ([tk.Shard(3)], [])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((normal(2, 3), normal(4, 5)), ValueError, r"b: got shape \(4, 5\), wanted \(3, 5\)"),
        ((normal(2, 2, 3), normal(3, 3, 5)), ValueError, "b: got shape .* wanted batch axes that broadcast"),
        ((normal(2, 3), normal(3, 5), normal(4)), ValueError, "bias: got shape"),
        ((normal(), normal(3)), ValueError, "a: got a scalar"),
        ((normal(2, 3), normal(3, 5, dtype=tk.float64)), TypeError, "b: got dtype float64, wanted float32"),
        ((np.ones((2, 2), np.int32),) * 2, TypeError, "a: got dtype int32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tk.ops.matmul(*arguments)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_a_long_float32_sum_of_few_rows_is_cut_into_short_ones(device):
    """As in the logits' gradient: one large term, and then many that are each under half of its last place."""
    a = np.full((2, 8192), 2.0**-25, np.float32)
    a[:, 0] = 1
    out = tk.tensor(a, device=device) @ tk.ones(8192, 4, device=device)
    assert (np.abs(out.numpy() - (1 + 8191 * 2.0**-25)) <= 256 * 2.0**-25).all()
