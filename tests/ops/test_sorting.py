import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.support import assert_close, normal
from toolkit.core.context import Context
from toolkit.devices import get_device
from toolkit.dtypes import DTYPES, FLOATS

QUICK_DTYPES = [each if each == tk.float32 else pytest.param(each, marks=pytest.mark.slow) for each in DTYPES]


def stable_order(x, dim=-1, descending=False):
    """NumPy too puts NaN last. A falling stable sort is a rising one of the reversed rows, read backwards."""
    x = x.astype(float) if x.dtype in FLOATS else x
    if not descending:
        return np.argsort(x, dim, kind="stable")
    return x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, kind="stable"), dim)


def assert_sorts(x, device, k, dim=-1, descending=False):
    whole = tk.tensor(x, device=device)
    found = whole.sort(dim, descending) if k is None else whole.topk(k, dim, largest=descending)
    wanted = stable_order(x, dim, descending).take(np.arange(x.shape[dim] if k is None else k), dim)
    np.testing.assert_array_equal(found.indices.numpy(), wanted, strict=True)
    assert found.values.numpy().tobytes() == np.take_along_axis(x, wanted, dim).tobytes()


def assert_finds_extremes(x, device, dim=-1):
    for name in ("argmax", "argmin"):
        wanted = getattr(np, name)(x.astype(float) if x.dtype in FLOATS else x, dim)
        np.testing.assert_array_equal(getattr(tk, name)(tk.tensor(x, device=device), dim).numpy(), wanted, strict=True)


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype not in FLOATS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([least, least + 1, 0, 1, most // 2, most // 2 + 1, most - 1, most], dtype)
    bits = np.array([1, 2], f"u{dtype.itemsize}")
    other_nans = (np.array(np.inf, dtype).view(bits.dtype) + bits).view(dtype)
    values = np.concatenate([np.array([0, 1, 1.5, np.inf, np.nan], dtype), bits.view(dtype), other_nans])
    return np.concatenate([values, -values])


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy, about signalling NaNs
@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
def test_the_ends_of_a_dtype_and_ties(device, dtype):
    values = extremes(dtype)
    for shape in [(40, 3), (2, 1100)]:
        x = values[np.random.default_rng(0).integers(len(values), size=shape)]
        assert_finds_extremes(x, device)
        for descending in (False, True):
            for k in (None, 1, 2):
                assert_sorts(x, device, k, descending=descending)
    for value in values:  # a row of nothing else ties with a kernel's padding
        assert_sorts(np.full((1, 5), value), device, None)
        assert_finds_extremes(np.full((1, 5), value), device)


@pytest.mark.parametrize("length", [1, 2, 31, 33, 96, 97, 512, 513, 2049, 5000])
def test_lengths_around_the_tiles(device, length):
    x = np.round(normal(3, length) * 50)
    x[1], x[2] = np.sort(x[1]), np.sort(x[2])[::-1]  # every element displaces a candidate, or none does
    for k in {None, 0, 1, min(7, length), length // 2, length - 1}:
        assert_sorts(x, device, k, descending=True)
    assert_finds_extremes(x, device)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(1, 40), st.booleans(), st.data())
def test_any_axis_and_count(shape, stretch, descending, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] *= stretch
    x = np.round(normal(*shape) * 9)
    assert_sorts(x, "cpu", data.draw(st.none() | st.integers(0, shape[dim])), dim, descending)
    assert_finds_extremes(x, "cpu", dim)


@pytest.mark.slow
@pytest.mark.too_large_to_sanitize
@pytest.mark.parametrize("shape", [(2, 128_256), (1_000_003,)], ids=str)
def test_a_vocabulary_and_a_million(device, shape):
    x = normal(*shape)
    for k in (None, 50):
        assert_sorts(x, device, k, descending=True)
    assert_finds_extremes(x, device)
    counts = (x * 100).astype(np.int64) << 30
    np.testing.assert_array_equal(tk.tensor(counts, device=device).cumsum(-1).numpy(), counts.cumsum(-1))


@pytest.mark.parametrize(
    "shape", [(3, 1, 1), (70, 5, 1), (2, 1024, 1), (2, 2100, 1), (2, 33, 3), (1, 1100, 2)], ids=str
)
def test_running_sums_across_segments(device, shape):
    values = np.round(normal(*shape) * 9)
    x = tk.tensor(values, device=device, requires_grad=True)
    out = x.cumsum(1)
    out.backward(values)
    np.testing.assert_array_equal(out.numpy(), values.cumsum(1))
    np.testing.assert_array_equal(x.grad.numpy(), values[:, ::-1].cumsum(1)[:, ::-1])


def test_a_running_sum_of_16_bits_is_rounded_once(device):
    found = tk.ones(3000, dtype=tk.bfloat16, device=device).cumsum(0)
    assert_close(found, np.arange(1.0, 3001).astype(tk.bfloat16), tolerance=0)


def test_an_infinity_spoils_nothing_before_it(device):
    x = np.ones((2, 1500), np.float32)
    x[0, [1030, 1400]] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(tk.tensor(x, device=device).cumsum(1).numpy(), x.cumsum(1))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)], ids=str)
def test_empty_axes(device, shape):
    x = tk.zeros(shape, device=device, requires_grad=True)
    for dim in range(x.ndim):
        for out in (x.sort(dim).values, x.topk(shape[dim], dim).values, x.cumsum(dim)):
            out.sum().backward()
            assert out.numpy().shape == x.grad.numpy().shape == shape
        assert not shape[dim] or x.argmax(dim).numpy().shape == (0,)


def test_a_tensor_with_no_axes():
    x = tk.tensor(2.5)
    assert [each.tolist() for each in (*x.sort(), *x.topk(1), x.argsort(), x.cumsum(0))] == [2.5, 0, 2.5, 0, 0, 2.5]
    assert x.argmax().tolist() == x.argmin(-1, keepdim=True).tolist() == 0


def test_batch_axes_stay_split():
    x = tk.shard(normal(4, 6, 5), tk.Mesh({"a": 2, "b": 2}), [tk.Shard(0), tk.Shard(2)], requires_grad=True)
    with tk.ledger() as log:
        for out in (x.sort(1).values, x.topk(2, 1).values, x.cumsum(1)):
            out.backward(out.detach())
            assert out.placements == x.placements
        assert x.argmax(1).placements == [tk.Shard(0), tk.Shard(1)]
    assert not log.entries


@pytest.mark.parametrize("placement", [tk.Shard(1), tk.Partial()], ids=str)
def test_the_search_and_the_values_share_one_collective(placement):
    x = tk.shard(normal(4, 6), tk.Mesh({"a": 2}), [placement])
    with tk.ledger() as log:
        assert x.sort().values.placements == [tk.Replicate()]
    assert len(log.entries) == 1


def test_numpy_still_reads_a_tensor_as_an_array():
    values = normal(3, 4)
    for function in (np.argmax, np.argmin, np.argsort, np.sort, np.cumsum):
        found = function(tk.tensor(values), axis=0)
        assert isinstance(found, np.ndarray) and np.array_equal(found, function(values, axis=0))


@pytest.mark.parametrize("k", [1, 3])
def test_only_candidates_leave_a_split_vocabulary(device, k):
    values = np.round(normal(4, 4000))  # with ties across the devices
    mesh = tk.Mesh({"dp": 2, "tp": 4})
    x = tk.shard(values, mesh, [tk.Shard(0), tk.Shard(1)], device)
    with tk.ledger() as log:
        indices = x.argmax(1, keepdim=True) if k == 1 else x.topk(k).indices
    np.testing.assert_array_equal(indices.numpy(), stable_order(values, 1, descending=True)[:, :k])
    assert indices.placements == [tk.Shard(0), tk.Replicate()]
    assert log.bytes_per_device <= 2 * 4 * k * (4 + 8)  # rows x devices x k candidates, each a value and a position


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda x: x.topk(5), ValueError, "k: got 5, wanted a whole number from 0 to 4"),
        (lambda x: x.topk(1.5), TypeError, "k: got 1.5"),
        (lambda x: x.sort(2), ValueError, "dim: got 2"),
        (lambda x: x.sort(0, "down"), TypeError, "descending: got 'down'"),
        (lambda x: x.argmax((0, 1)), TypeError, r"dim: got \(0, 1\)"),
        (lambda x: x.argmax(0, axis=1), TypeError, "both dim and axis"),
        (lambda x: x[:0].argmin(), ValueError, "at least one element"),
        (lambda x: x.cumsum(), TypeError, "got neither"),
        (lambda x: tk.argsort(tk.zeros(2**31, device="meta")), ValueError, "at most 2,147,483,647"),
    ],
)
def test_bad_arguments(formula, error, message):
    with pytest.raises(error, match=message):
        formula(tk.tensor(normal(3, 4)))


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
@pytest.mark.parametrize("size", [256, 257, 8193, 10240, 10241])
def test_a_scan_of_one_launch_or_of_more(device, size):
    from toolkit.ops.sorting.cuda import exclusive_scan

    device, values = get_device(device), np.random.default_rng(size).integers(9, size=size, dtype=np.int32)
    exclusive_scan(Context(tk.rule("sum").op, device, [None, None], 0), scanned := device.from_host(values))
    np.testing.assert_array_equal(device.to_host(scanned), values.cumsum() - values)
