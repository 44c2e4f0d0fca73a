import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.ops.table.indexing import indices, places
from tests.support import assert_close, normal

SHAPE = (4, 3, 5, 3)
POSITIONS = st.integers(-3, 2)
ARRAYS = st.sampled_from([(2,), (3, 1), (1,), (), (2, 1, 1)]).map(lambda shape: indices(3, *shape, least=-3))
SLICES = st.sampled_from([slice(None), slice(1, None), slice(None, None, 2), slice(0)])
ENTRIES = st.one_of(POSITIONS, SLICES, ARRAYS, ARRAYS.map(lambda each: each.tolist()), st.none())


@st.composite
def keys(draw):
    entries = draw(st.lists(ENTRIES, min_size=1, max_size=len(SHAPE)))
    if draw(st.booleans()):
        entries.insert(draw(st.integers(0, len(entries))), ...)
    return tuple(entries)


def with_integers_first(x, key):
    """NumPy's indexing in PyTorch's order, in which neither an integer nor an empty ``...`` parts two arrays."""
    gap = next((at for at, entry in enumerate(key) if entry is ...), len(key))
    skipped = x.ndim - sum(entry is not None and entry is not ... for entry in key)
    key = [*key[:gap], *[slice(None)] * skipped, *key[gap + 1 :]]
    is_integer = [not isinstance(entry, slice | None) and np.ndim(entry) == 0 for entry in key]
    first = [
        int(entry) if flag else slice(None) for entry, flag in zip(key, is_integer, strict=True) if entry is not None
    ]
    return x[tuple(first)][tuple(entry for entry, flag in zip(key, is_integer, strict=True) if not flag)]


def assert_picks(function, reference, shape, device):
    """`reference` picks from the elements' numbers, which says where each value and each gradient belongs."""
    values = normal(*shape)
    chosen = np.asarray(reference(np.arange(values.size).reshape(shape)))
    x, out_grad = tk.tensor(values, device=device, requires_grad=True), np.round(normal(*chosen.shape) * 9)
    out = function(x)
    out.backward(out_grad)
    np.testing.assert_array_equal(out.numpy(), values.ravel()[chosen], strict=True)
    np.testing.assert_array_equal(x.grad.numpy().ravel(), np.bincount(chosen.ravel(), out_grad.ravel(), values.size))


@given(keys())
def test_any_subscript(key):
    assert_picks(lambda x: x[key], lambda x: with_integers_first(x, key), SHAPE, "cpu")


@pytest.mark.parametrize(
    ("shape", "dim", "count"),
    [((3, 16), 0, 700), ((900, 1), 0, 300), ((900, 3), 0, 5), ((3, 40, 5), 1, 70), ((2, 3, 600), 1, 4), ((4, 5), 1, 0)],
    ids=str,
)
def test_few_and_many_repeats(device, shape, dim, count):
    index = indices(shape[dim], count)
    assert_picks(lambda x: x.index_select(dim, index), lambda x: x.take(index, dim), shape, device)
    index = indices(shape[dim], *shape[:dim], count, *shape[dim + 1 :])
    assert_picks(lambda x: x.gather(dim, index), lambda x: x[places(index, dim)], shape, device)


def test_threads_share_one_long_row():
    index = indices(1000, 3, 100_000)
    assert_picks(lambda x: x.gather(1, index), lambda x: x[places(index, 1)], (3, 1000), "cpu")
    assert_picks(lambda x: x[:, index[0]], lambda x: x[:, index[0]], (3, 1000), "cpu")


def test_the_last_of_many_writes_wins(device):
    index, src = indices(7, 3000), np.arange(3000, dtype=np.float32)
    found = tk.zeros(7, device=device).scatter(0, index, src)
    assert found.tolist() == [src[index == place].max() for place in range(7)]


def test_an_overwritten_source_gets_zero_even_of_an_infinite_gradient(device):
    x, src = (tk.ones(2, device=device, requires_grad=True) for _ in range(2))
    x.scatter(0, [1, 1], src).backward(np.array([3, np.inf], np.float32))
    assert (x.grad.tolist(), src.grad.tolist()) == ([3, 0], [0, np.inf])


@pytest.mark.parametrize("mesh", [None, tk.Mesh({"a": 3})], ids=str)
def test_16_bits_are_added_in_float32_and_rounded_once(device, mesh):
    """773 + 1.5 rounds to 776. Had the 773 been rounded to 772 first, the sum would stay there."""
    where = {"device": device, "mesh": mesh, "placements": mesh and [tk.Shard(0)]}
    index, ones = tk.zeros(773, dtype=tk.int64, **where), tk.ones(773, dtype=tk.bfloat16, **where)
    x = tk.full(2, 1.5, dtype=tk.bfloat16, device=device, requires_grad=True)
    assert_close(x.scatter_add(0, index, ones), np.array([776, 1.5]), tolerance=0)
    if mesh is None:
        x[index].backward(ones)
        assert_close(x.grad, np.array([772.0, 0]), tolerance=0)


OUT_OF_RANGE = {
    "gather": (lambda x: x.gather(1, [[0], [4], [1]]), "got 4, .* axis 1 of length 4"),
    "gather from the end": (lambda x: x.gather(1, [[0], [-1], [1]]), "got -1, .* axis 1 of length 4"),
    "beyond 32 bits": (lambda x: x.gather(1, [[2**32], [0], [1]]), "got 4294967296,"),
    "scatter": (lambda x: x.scatter(0, [[0] * 4, [0, 3, 0, 0]], 1.0), "got 3, .* axis 0 of length 3"),
    "scatter_add": (lambda x: x.scatter_add(1, np.diag([0, 9, 0, 0])[:3], x), "got 9, .* axis 1"),
    "index_select": (lambda x: x.index_select(0, [-1]), "got -1, .* axis 0"),
    "subscript": (lambda x: x[[0, 1], [-4, -5]], "got -5, .* axis 1 of length 4"),
    "after an integer": (lambda x: x[None, 0, [4]], "got 4, .* axis 1 of length 4"),
    "one_hot": (lambda x: tk.one_hot(x.argmax(1) * 0 + 5, 5), "got 5, .* length 5"),
    "an empty axis": (lambda x: x[:0][[0]], "axis 0, which has length 0"),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range(device, name):
    formula, message = OUT_OF_RANGE[name]
    whole = tk.tensor(normal(3, 4), device=device)
    for x in (whole, tk.shard(whole, tk.Mesh({"a": 2, "b": 2}), [tk.Shard(0), tk.Shard(1)])):
        with pytest.raises(IndexError, match=message):
            formula(x).numpy()
        assert x[[1]].tolist() == whole.tolist()[1:2]


def test_a_replayed_graph_reports_an_index_out_of_range(device):
    pick = tk.to_static(lambda x, index: x[index], cuda_graph=True)
    x = tk.tensor(normal(3, 4), device=device)
    for _ in range(3):
        pick(x, tk.tensor([2], device=device))
    with pytest.raises(IndexError, match="got 3,"):
        pick(x, tk.tensor([3], device=device)).numpy()


def test_empty_indices_and_axes(device):
    x, none = tk.ones(3, 4, device=device), np.zeros((3, 0), int)
    assert (x[[]].numpy().shape, x[:, []].numpy().shape, x[:0, [1]].numpy().shape) == ((0, 4), (3, 0), (0, 1))
    assert x.scatter(1, none, 5).tolist() == x.scatter_add(1, none, x).tolist() == x.tolist()
    assert tk.one_hot(tk.tensor(none, device=device), 2).numpy().shape == (3, 0, 2)


def test_tensors_with_no_axes():
    x, zero = tk.tensor(2.5), tk.tensor(0)
    found = x.gather(0, zero), x.index_select(0, zero), x.scatter(0, zero, value=1), x.scatter_add(0, zero, x)
    assert [each.tolist() for each in (*found, tk.one_hot(zero, 2))] == [2.5, 2.5, 1, 5, [1, 0]]


def test_batch_axes_and_a_vocabulary_stay_split():
    mesh = tk.Mesh({"dp": 2, "tp": 3})
    logits = tk.shard(normal(4, 5, 8), mesh, [tk.Shard(0), tk.Shard(2)], requires_grad=True)
    labels = tk.shard(indices(8, 4, 5, 1), mesh, [tk.Shard(0), tk.Replicate()])
    with tk.ledger() as log:
        for picked in (logits.gather(2, labels), logits[:, :, [7, 0]]):
            assert picked.placements == [tk.Shard(0), tk.Partial()]
            picked.backward(tk.ones_like(picked))
        for written in (logits.scatter(2, labels, 0), logits.scatter_add(2, labels, tk.ones(4, 5, 1))):
            assert written.placements == logits.placements
        assert tk.one_hot(labels, 8).placements == labels.placements
    assert not log.entries


def test_a_small_table_travels_in_place_of_a_large_result():
    table = tk.shard(normal(4, 2), tk.Mesh({"a": 2}), [tk.Shard(0)])
    assert table[indices(4, 100)].placements == [tk.Replicate()]


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda x: x[x > 0], TypeError, "mask .* tk.where or masked_fill"),
        (lambda x: x[[True, False, True]], TypeError, "mask"),
        (lambda x: x[True], TypeError, "mask"),
        (lambda x: x[np.ones(3, np.uint8)], TypeError, "mask of dtype uint8"),
        (lambda x: x[[0.0]], TypeError, "got dtype float32, wanted int32 or int64"),
        (lambda x: x[1.0], TypeError, "got float"),
        (lambda x: x["a"], TypeError, "got str"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\), wanted ones that broadcast"),
        (lambda x: x[[0], [0], [0]], IndexError, "at most 2 entries"),
        (lambda x: x.gather(1, [0]), ValueError, r"got shape \(1,\), wanted the axes of x"),
        (lambda x: x.gather(1, [[0]] * 4), ValueError, "no longer on any but axis 1"),
        (lambda x: x.gather(1, x), TypeError, "index: got dtype float32"),
        (lambda x: x.scatter(1, [[0] * 5], x), ValueError, "wanted the axes of src"),
        (lambda x: x.scatter(1, [[0]]), TypeError, "got neither"),
        (lambda x: x.astype("uint8").scatter(1, [[0]], 256), ValueError, "cannot hold"),
        (lambda x: x.scatter_add(1, [[0]], x.astype(tk.float64)), TypeError, "src: got dtype float64"),
        (lambda x: x.index_select(0, [[0]]), ValueError, r"index: got shape \(1, 1\)"),
        (lambda x: tk.one_hot([1]), ValueError, "num_classes: got -1"),
    ],
)
def test_bad_arguments(formula, error, message):
    with pytest.raises(error, match=message):
        formula(tk.tensor(normal(3, 4)))
