import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_close, every_placement, leaves, normal
from toolkit.ops import embedding

DENSE = [[0, 0], [3, 4], [0, 0], [6, 8], [0, 0]]


@pytest.fixture
def rows(device):
    return tk.SelectedRows(
        [3, 1, -1, 3], tk.tensor(np.float32([[1, 2], [3, 4], [np.nan, 9], [5, 6]]), device=device), 5
    )


def test_repeats_add_up_and_an_empty_slot_counts_for_nothing(rows):
    assert (rows.rows.tolist(), rows.value.tolist()) == ([3, 1, 3], [[1, 2], [3, 4], [5, 6]])
    assert (rows.shape, rows.capacity, rows.count.item()) == ((5, 2), 4, 3)
    assert rows.to_dense().tolist() == DENSE
    merged = rows.merge()
    assert (merged.rows.tolist(), merged.value.tolist()) == ([1, 3], [[3, 4], [6, 8]])
    assert (merged.capacity, merged.count.item(), merged.numpy().tolist()) == (4, 2, DENSE)


def test_split_numbers_each_section_from_zero(rows):
    parts = rows.split([2, 0, 3])
    assert [(part.height, part.rows.tolist()) for part in parts] == [(2, [1]), (0, []), (3, [1, 1])]
    assert np.concatenate(parts).tolist() == DENSE
    with pytest.raises(ValueError, match=r"height_sections: got \[2, 2\], wanted heights that add up to 5"):
        rows.split([2, 2])


def test_sums_stay_sparse_only_between_sparse_terms(rows):
    ones, total = tk.tensor(np.ones((5, 2), np.float32), device=rows.device), rows + 2 * rows
    assert (total.rows.tolist(), total.capacity) == ([1, 3], 5)
    assert_close(total, 3 * np.array(DENSE))
    for dense in (rows + ones, ones + rows, ones.numpy() + rows):
        assert isinstance(dense, tk.Tensor)
        assert_close(dense, np.array(DENSE) + 1)


def test_a_row_outside_the_height_is_an_error(device):
    bad = tk.SelectedRows([5], tk.tensor([[1.0]], device=device), 5)
    for use in (bad.merge, bad.to_dense, lambda: bad.split([5])):
        with pytest.raises(IndexError, match="got 5, wanted a row of a table that has 5 rows"):
            use()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 1], normal(3, 2), 4), ValueError, r"value: got shape \(3, 2\), wanted \[2, width\]"),
        (([0.0], normal(1, 2), 4), TypeError, "rows: got dtype float32"),
        (([0], normal(1, 2), 2**31), ValueError, "height: got 2147483648"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tk.SelectedRows(*arguments)


def test_any_placement_holds_the_same_matrix(rows):
    mesh = tk.Mesh({"a": 2, "b": 3})
    for placements in every_placement(2, mesh):
        placed = rows.placed_like(tk.shard(normal(5, 2), mesh, placements, rows.device))
        for each in (placed, placed.merge(), placed + 0 * rows):
            assert (each.placements, each.to_dense().placements) == (placements, placements)
            assert each.numpy().tolist() == DENSE
        assert placed.placed_like(rows.to_dense()).mesh is None


def test_gradients_accumulate_in_any_order_of_sparse_and_dense(device):
    (table,) = leaves([normal(3, 1)], device)

    def look(*ids, sparse=True):
        return embedding(list(ids), table, sparse=sparse).sum()

    (look(0) + look(0, 2)).backward()
    look(2).backward()
    assert (table.grad.rows.tolist(), table.grad.value.tolist()) == ([0, 2], [[2], [2]])
    look(1, sparse=False).backward()
    look(1).backward()
    (look(0) + look(0, sparse=False) + look(2)).backward()
    assert table.grad.tolist() == [[4], [2], [3]]


def test_a_gradient_stays_sparse_through_a_reshard_but_not_through_arithmetic(device):
    mesh = tk.Mesh({"dp": 2})
    ids = tk.shard([2, 0, 2], mesh, [tk.Shard(0)], device)
    whole, split = leaves([normal(3, 1)], device)[0], tk.shard(normal(3, 1), mesh, [tk.Shard(0)], device, True)
    for leaf, table in ((whole, whole), (split, split.reshard([tk.Replicate()]))):
        embedding(ids, table, sparse=True).sum().backward()
        assert (leaf.grad.rows.tolist(), leaf.grad.mesh, leaf.grad.placements) == ([0, 2], leaf.mesh, leaf.placements)
        embedding(ids, leaf * 10, sparse=True).sum().backward()
        assert leaf.grad.tolist() == [[11], [0], [22]]
