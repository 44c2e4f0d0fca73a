import functools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import toolkit as tk
from tests.bounded import Bounded
from tests.paddle_cases import ask, assert_matches_paddle, load_cases, specs_of
from tests.support import assert_close, assert_sharding_changes_nothing, exact, leaves, normal
from toolkit.ops import embedding, lookup_table, lookup_table_grad, lookup_table_sparse_grad

TABLE = np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
both_gradients = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


def gradient(ids, table, device, out_grad=None, **attrs):
    (table,) = leaves([table], device)
    out = embedding(ids, table, **attrs)
    out.backward(np.ones(out.shape, table.dtype) if out_grad is None else out_grad)
    assert isinstance(table.grad, tk.SelectedRows if attrs.get("sparse") else tk.Tensor)
    assert (table.grad.shape, table.grad.dtype) == (table.shape, table.dtype)
    return out, table.grad


def assert_looks_up(ids, table, device, padding_idx=None, sparse=False):
    out_grad, is_kept = normal(*ids.shape, table.shape[1], dtype=table.dtype), np.not_equal(ids, padding_idx)[..., None]
    out, grad = gradient(ids, table, device, out_grad, padding_idx=padding_idx, sparse=sparse)
    assert_array_equal(exact(out), exact(table)[ids] * is_kept, strict=True)
    assert_close(grad, expected_gradient(ids, table, out_grad * is_kept))


def expected_gradient(ids, table, out_grad):
    table = Bounded(table, requires_grad=True)
    table[ids].backward(out_grad)
    return table.grad


def skewed_ids(height, *shape):
    return np.asarray(np.random.default_rng(0).random(shape) ** 4 * height).astype(np.int64)


@both_gradients
def test_the_padding_row_gives_zeros_and_gets_no_gradient(device, sparse):
    out, grad = gradient([1, 3, 1, 0], TABLE, device, padding_idx=-1, sparse=sparse)
    assert out.tolist() == [[3, 4], [0, 0], [3, 4], [1, 2]]
    assert grad.numpy().tolist() == [[1, 1], [2, 2], [0, 0], [0, 0]]


@given(st.data())
def test_any_sizes_match_the_reference(device, data):
    height = data.draw(st.sampled_from([1, 2, 7, 255, 256, 257, 2048, 70000]))
    shape = data.draw(st.lists(st.integers(0, 30), max_size=2))
    ids = skewed_ids(height, *shape)
    ids = height - 1 - ids if data.draw(st.booleans()) else ids
    table = normal(height, data.draw(st.sampled_from([0, 1, 3, 12])))
    padding_idx = data.draw(st.sampled_from([None, 0, height - 1]))
    assert_looks_up(np.asarray(ids), table, device, padding_idx, data.draw(st.booleans()))


@both_gradients
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (tk.float16, 2),
        (tk.bfloat16, 24),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(tk.float16, 24), (tk.float64, 3), (tk.float64, 8)]),
    ],
    ids=str,
)
def test_other_dtypes(device, dtype, width, sparse):
    assert_looks_up(skewed_ids(50, 3, 200).astype(np.int32), normal(50, width, dtype=dtype), device, 2, sparse)


@both_gradients
def test_outputs_too_large_for_the_caches(sparse):
    """The cpu kernels then use streaming stores and several threads."""
    assert_looks_up(skewed_ids(3000, 2100), normal(3000, 1024), "cpu", 1, sparse)


@both_gradients
def test_a_float16_gradient_is_summed_in_float32(device, sparse):
    _, grad = gradient(np.zeros(4096, np.int32), TABLE.astype(np.float16), device, sparse=sparse)
    assert grad.numpy().tolist() == [[4096, 4096], [0, 0], [0, 0], [0, 0]]


def test_gradients_have_the_same_bits_on_every_run_dense_or_sparse(device):
    ids, out_grad = np.random.default_rng(0).integers(0, 4, 100000), normal(100000, 2)
    runs = [gradient(ids, TABLE, device, out_grad, sparse=sparse)[1].numpy() for sparse in (False, True) * 2]
    assert len({run.tobytes() for run in runs}) == 1
    assert_close(runs[0], expected_gradient(ids, TABLE, out_grad))


@both_gradients
def test_no_ids_give_an_empty_output_and_a_zero_gradient(device, sparse):
    out, grad = gradient([], TABLE, device, sparse=sparse)
    assert out.shape == (0, 2)
    assert_array_equal(grad.numpy(), np.zeros((4, 2)))


@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1])
@pytest.mark.parametrize("is_split", [False, True])
def test_an_id_outside_the_table_is_an_error(device, bad, is_split):
    table = tk.shard(TABLE, tk.Mesh({"tp": 2}), [tk.Shard(0)], device) if is_split else tk.tensor(TABLE, device=device)
    ids, message = [[0], [bad]], f"ids: got {bad}, wanted a row of a table that has 4 rows"
    with pytest.raises(IndexError, match=message):
        embedding(ids, table)
    for function in (lookup_table_grad, lookup_table_sparse_grad):
        with pytest.raises(IndexError, match=message):
            function(table, ids, TABLE[:2])
    assert embedding([2], table).tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: embedding([0], TABLE, 4), ValueError, "padding_idx: got 4, wanted a whole number from -4 to 3"),
        (lambda: embedding([0], TABLE, -5), ValueError, "padding_idx: got -5"),
        (lambda: embedding([0.5], TABLE), TypeError, "ids: got dtype float32, wanted int32 or int64"),
        (lambda: embedding([0], TABLE[0]), ValueError, r"table: got shape \(2,\), wanted \[rows, width\]"),
        (lambda: embedding([0], None), TypeError, "table: got None"),
        (lambda: lookup_table(TABLE, [0, 1]), ValueError, r"ids: got shape \(2,\), wanted a last axis of length 1"),
        (lambda: lookup_table(TABLE, [[0]], padding_idx=-2), ValueError, "padding_idx: got -2"),
        (lambda: lookup_table(TABLE, [[0]], sparse=True), TypeError, "sparse: got an unknown attribute"),
        (lambda: lookup_table_grad(TABLE, [[0]], TABLE), ValueError, r"out_grad: got shape \(4, 2\), wanted \[1, 2\]"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_paddles_forms_drop_the_last_axis_and_ignore_the_server_attributes(device):
    (table,), ids = leaves([TABLE], device), [[[3], [1]], [[0], [3]]]
    servers = {"remote_prefetch": True, "epmap": ["a", "b"], "height_sections": [2, 2], "trainer_id": 1}
    out = lookup_table(table, ids, is_sparse=True, **servers)
    assert out.tolist() == [[[7, 8], [3, 4]], [[1, 2], [7, 8]]]
    out.backward(out.detach())
    assert table.grad.numpy().tolist() == [[1, 2], [3, 4], [0, 0], [14, 16]]
    assert lookup_table_grad(table, ids, out, padding_idx=1, **servers).tolist() == [[1, 2], [0, 0], [0, 0], [14, 16]]

    unmerged = lookup_table_sparse_grad(table, ids, out, padding_idx=0, **servers)
    assert (unmerged.rows.tolist(), unmerged.height, unmerged.capacity) == ([3, 1, 3], 4, 4)
    with tk.no_grad():
        out.copy_(0)
    assert unmerged.value.tolist() == [[7, 8], [3, 4], [7, 8]]


@pytest.mark.parametrize("dtype", [tk.float32, tk.float16], ids=str)
def test_a_sparse_step_on_ten_million_rows_allocates_nothing_of_that_size(dtype):
    table = tk.tensor(np.zeros((10_000_000, 1), dtype), device="cpu", requires_grad=True)
    warm_up = tk.tensor(np.zeros((1, 1), dtype), device="cpu", requires_grad=True)
    for each in (warm_up, table):
        optimizer = tk.nn.SGD([each], lr=1)  # in 16 bits it holds master weights
        tracemalloc.start()
        embedding([len(each) - 1, 0, len(each) - 1], each, sparse=True).sum().backward()
        optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1_000_000
    assert embedding([0, 1, 9_999_999], table).tolist() == [[-1], [0], [-2]]


@both_gradients
@pytest.mark.parametrize("shape", [(3, 4), ()])
def test_sharding_changes_nothing(device, sparse, shape):
    ids = np.asarray(4 - skewed_ids(5, *shape))
    function = functools.partial(embedding, padding_idx=1, sparse=sparse)
    assert_sharding_changes_nothing(function, ids, normal(5, 7), device=device, samples=40 if device == "cpu" else 8)


@both_gradients
def test_a_table_split_by_vocabulary_never_moves(device, sparse):
    mesh, ids = tk.Mesh({"dp": 2, "tp": 3}), skewed_ids(1000, 8)
    table = tk.shard(normal(1000, 4), mesh, [tk.Replicate(), tk.Shard(0)], device, requires_grad=True)
    by_example = [tk.Shard(0), tk.Replicate()]
    with tk.ledger() as log:
        out = embedding(tk.shard(ids, mesh, by_example, device), table, sparse=sparse)
        out.backward(tk.shard(normal(8, 4), mesh, by_example, device))
    assert (out.placements, table.grad.placements) == ([tk.Shard(0), tk.Partial()], table.placements)
    moved = [(entry.collective, entry.mesh_axis) for entry in log.entries]
    if sparse:
        assert moved == [("all_gather", "dp")] * 2
        assert [entry.bytes_per_device for entry in log.entries] == [4 * 8, 4 * 4 * 4]  # half of the ids and rows
    else:
        assert moved == [("all_reduce", "dp")]
    assert_close(table.grad, expected_gradient(ids, normal(1000, 4), normal(8, 4)))


@pytest.mark.parametrize("direction", ["forward", "reverse", "grad"])
def test_the_rules_are_paddles_but_for_the_gradient_of_a_split_vocabulary(direction):
    matched = departed = 0
    for case in load_cases("embedding", direction=direction):
        answer, table = ask(case), specs_of(case)[1]
        if direction == "grad" and table.splits[0]:
            assert answer.inputs[1] == table
            assert answer.outputs[0].splits[0] == table.splits[0]
            departed += 1
        else:
            assert_matches_paddle(case, answer)
            matched += not case.get("error")
    assert matched > 30
    assert (departed > 30) == (direction == "grad")
