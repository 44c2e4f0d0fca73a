import numpy as np
import pytest
from numpy.testing import assert_array_equal

import toolkit as tk
from tests.support import assert_close, every_placement, exact, leaves, normal
from toolkit.devices import get_device
from toolkit.nn import SGD, AdamW, clip_grad_norm_
from toolkit.ops import embedding

TABLE = np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
MESH = tk.Mesh({"a": 2, "b": 3})
OPTIMIZERS = {
    "sgd": lambda parameters: SGD(parameters, lr=0.1),
    "momentum": lambda parameters: SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": lambda parameters: AdamW(parameters, lr=0.1, weight_decay=0.1),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def train(make, table, batches, sparse=True, **attrs):
    optimizer = make([table])
    for step, ids in enumerate(batches):
        optimizer.zero_grad()
        out = embedding(ids, table, sparse=sparse, **attrs)
        out.backward(normal(*out.shape, dtype=out.dtype, seed=step))
        optimizer.step()
    return table.numpy()


@pytest.mark.parametrize(
    ("name", "dtype", "width"),
    [
        *((name, tk.float32, 2) for name in OPTIMIZERS),
        ("adamw", tk.bfloat16, 8),
        *(
            pytest.param(name, dtype, 8, marks=pytest.mark.slow)
            for name in OPTIMIZERS
            for dtype in (tk.float16, tk.float32, tk.float64)
        ),
    ],
    ids=str,
)
def test_rows_that_are_present_get_the_dense_update_and_the_others_none(device, name, dtype, width):
    start, batches = normal(6, width, dtype=dtype), [[4, 1, 4, 2], [2, 2, 1, 4], [1, 4, 2]]
    sparse, dense = (train(OPTIMIZERS[name], *leaves([start], device), batches, each) for each in (True, False))
    assert_close(sparse[[1, 2, 4]], dense[[1, 2, 4]])
    assert np.abs(exact(sparse) - exact(start)).max(axis=1)[[1, 2, 4]].min() > 0.01
    assert_array_equal(exact(sparse[[0, 3, 5]]), exact(start[[0, 3, 5]]))


@every_optimizer
def test_an_absent_row_gets_no_momentum(device, make):
    once, twice = (train(make, *leaves([TABLE], device), batches) for batches in ([[0]], [[0], [1]]))
    assert_array_equal(twice[0], once[0])


@every_optimizer
def test_padding_ids_leave_the_table_unchanged(device, make):
    assert_array_equal(train(make, *leaves([TABLE], device), [[3, 3]], padding_idx=-1), TABLE)


def test_repeated_rows_are_summed_before_an_adaptive_update(device):
    (table,) = leaves([TABLE], device)
    table.grad = tk.SelectedRows([1, 1], tk.tensor([[3.0, 1.0], [-1.0, -2.0]], device=device), 4)
    tk.nn.Adam([table], lr=0.5).step()
    assert_close(table, [[1, 2], [2.5, 4.5], [5, 6], [7, 8]])


@every_optimizer
def test_sharding_does_not_change_a_step(device, make):
    batches = [[4, 1, 4], [0, 4]]
    expected = train(make, *leaves([normal(5, 3)], device), batches)
    for placements in every_placement(2, MESH):
        if tk.Partial() not in placements:
            table = tk.shard(normal(5, 3), MESH, placements, device, requires_grad=True)
            split_batches = [tk.shard(ids, MESH, [tk.Shard(0), tk.Replicate()], device) for ids in batches]
            assert_close(train(make, table, split_batches), expected)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_nothing_is_written_while_an_error_waits(device, name, monkeypatch):
    """As on a GPU, where a bad id is raised only at the next synchronisation."""
    (table,) = leaves([TABLE], device)
    optimizer = OPTIMIZERS[name]([table])
    monkeypatch.setattr(get_device(device), "check_now", lambda: None)
    embedding([1, 4], table, sparse=True).sum().backward()
    optimizer.step()
    with pytest.raises(IndexError, match="ids: got 4"):
        table.numpy()
    assert_array_equal(table.numpy(), TABLE)


def test_repeated_rows_are_summed_before_the_norm(device):
    (table,) = leaves([TABLE], device)
    unmerged = table.grad = tk.ops.lookup_table_sparse_grad(table, [[1], [1]], np.ones((2, 2), np.float32))
    assert_close(clip_grad_norm_(table, 1), 2.82843)
    assert table.grad.rows.tolist() == [1]
    assert_close(table.grad.value, [[0.70711, 0.70711]])
    assert unmerged.value.tolist() == [[1, 1], [1, 1]]


def with_gradients(tensors):
    """The first gets a sparse gradient, and the others dense ones; each equals its tensor."""
    table, *others = tensors
    embedding(np.arange(len(table)), table, sparse=True).backward(table.detach())
    for each in others:
        each.grad = each.detach().clone()
    return tensors


def assert_clips(tensors, arrays, max_norm):
    norm = np.sqrt(sum(np.sum(exact(array) ** 2) for array in arrays))
    assert_close(clip_grad_norm_(iter(tensors * 2), max_norm), norm)
    for each, array in zip(tensors, arrays, strict=True):
        assert each.grad.placements == each.placements
        assert_close(each.grad, exact(array) * min(max_norm / norm, 1))


@pytest.mark.parametrize("max_norm", [0, 2.5, 1e9, np.inf])
def test_clipping_scales_all_gradients_alike(device, max_norm):
    arrays = [normal(5, 3), normal(70, 300), normal(0, 2), normal(), (300 * normal(16)).astype(np.float16)]
    assert_clips(with_gradients(leaves(arrays, device)), arrays, max_norm)


def test_clipping_counts_a_replica_once(device):
    arrays, options = [normal(5, 3), normal(7, 2), normal(1, 3)], every_placement(2, MESH)
    for first in range(len(options)):
        placements = [options[(first + 5 * index) % len(options)] for index in range(3)]
        tensors = [tk.shard(array, MESH, each, device, True) for array, each in zip(arrays, placements, strict=True)]
        assert_clips(with_gradients(tensors), arrays, 1)


def test_clipping_reads_no_values_and_reduces_once_for_any_number_of_parameters():
    tensors = with_gradients(
        [tk.shard(normal(6, 6), MESH, [tk.Replicate(), tk.Shard(1)], "meta", True) for _ in range(9)]
    )
    with tk.ledger() as log:
        assert clip_grad_norm_(tensors, 1).shape == ()
    assert [(entry.collective, entry.mesh_axis) for entry in log.entries] == [("all_reduce", "b")]


def test_clipping_without_gradients_or_with_bad_arguments():
    assert clip_grad_norm_(leaves([TABLE], "cpu"), 1).item() == 0
    with pytest.raises(ValueError, match="max_norm: got -1"):
        clip_grad_norm_([], -1)
    with pytest.raises(TypeError, match="parameters: got ndarray"):
        clip_grad_norm_([TABLE], 1)
