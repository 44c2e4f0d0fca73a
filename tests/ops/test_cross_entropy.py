import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.ops.references import cross_entropy as reference
from tests.support import assert_close, assert_matches_reference, assert_sharding_changes_nothing, leaves, normal


def labels_for(logits, ignore_index=-100):
    """The first and the last class are among them, and every fourth is ignored."""
    *leading, classes = logits.shape
    labels = np.random.default_rng(classes).integers(classes, size=int(np.prod(leading)))
    labels[0], labels[-1], labels[3::4] = 0, classes - 1, ignore_index
    return labels.reshape(leading)


def check(device, shape, dtype=tk.float32, **attrs):
    logits = (3 * normal(*shape)).astype(dtype)
    functions = (functools.partial(each, **attrs) for each in (tk.ops.cross_entropy, reference))
    assert_matches_reference(*functions, logits, labels_for(logits, attrs.get("ignore_index", -100)), device=device)


@pytest.mark.parametrize("shape", [(5,), (9, 1), (9, 2), (2, 5, 7), (6, 256), (5, 50257)], ids=str)
def test_any_vocabulary(device, shape):
    check(device, shape)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_an_odd_vocabulary_is_read_once_each_way_in_wide_accesses(device):
    (logits,) = leaves([normal(8, 50257)], device)
    with tk.emulator.profile() as profile:
        tk.ops.cross_entropy(logits, np.arange(8)).backward()
    assert 1 <= profile.counts.global_bytes / (3 * 4 * logits.size) <= 1.01
    assert profile.counts.wide_share >= 0.99


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions_and_an_ignored_class(device, reduction):
    check(device, (2, 5, 7), reduction=reduction, ignore_index=2)


@given(rows=st.integers(1, 20), classes=st.integers(1, 1200))
def test_random_shapes_on_the_cpu(rows, classes):
    check("cpu", (rows, classes))


@pytest.mark.parametrize(
    "dtype", [tk.bfloat16, *(pytest.param(each, marks=pytest.mark.slow) for each in (tk.float16, tk.float64))], ids=str
)
def test_other_dtypes(device, dtype):
    array, labels = normal(9, 43, dtype=dtype), np.arange(9, dtype=np.int32)
    loss = tk.ops.cross_entropy(*leaves([array, labels], device))
    assert loss.dtype == (tk.float64 if dtype == tk.float64 else tk.float32)
    assert_matches_reference(tk.ops.cross_entropy, reference, array, labels, device=device)


def test_extreme_logits_and_a_nan_in_an_ignored_row(device):
    (logits,) = leaves([np.float32([[1e30, 1e30, -1e30], [-np.inf, -np.inf, 0], [np.nan, 0, np.inf]])], device)
    losses = tk.ops.cross_entropy(logits, [1, 2, -100], reduction="none")
    losses.backward(np.ones(3))
    assert_close(losses, [np.log(2), 0, 0])
    assert_close(logits.grad, [[0.5, -0.5, 0], [0, 0, 0], [0, 0, 0]])


def test_a_nan_in_a_counted_row_reaches_the_loss(device):
    assert np.isnan(tk.ops.cross_entropy(tk.tensor([[0, np.nan, 0]], device=device), [0]).item())


@pytest.mark.parametrize("rows", [0, 2])
def test_the_mean_of_no_counted_rows_is_zero(device, rows):
    (logits,) = leaves([normal(rows, 3)], device)
    loss = tk.ops.cross_entropy(logits, np.full(rows, -100))
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (0, [[0, 0, 0]] * rows)


@pytest.mark.parametrize("label", [-1, 5, 2**32 + 1])
@pytest.mark.parametrize("placement", [tk.Replicate(), tk.Shard(1)], ids=str)
def test_a_label_out_of_range_is_reported(device, label, placement):
    logits = tk.shard(normal(2, 5), tk.Mesh({"tp": 2}), [placement], device)
    with pytest.raises(IndexError, match=f"labels: got {label}, wanted a class from 0 to 4"):
        tk.ops.cross_entropy(logits, [0, label]).item()
    assert_close(tk.ops.cross_entropy(logits, [0, 4]), reference(Bounded(logits.numpy()), np.array([0, 4])))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_sharding_changes_nothing(device, reduction):
    """Four rows or classes over three ranks leave a shard empty."""
    logits, function = normal(4, 3, 4), functools.partial(tk.ops.cross_entropy, reduction=reduction)
    assert_sharding_changes_nothing(function, logits, labels_for(logits), device=device, samples=25)


def test_a_split_vocabulary_is_not_gathered():
    def bytes_moved(classes):
        logits = tk.shard(normal(8, classes), tk.Mesh({"tp": 4}), [tk.Shard(1)], requires_grad=True)
        with tk.ledger() as log:
            tk.ops.cross_entropy(logits, np.arange(8)).backward()
        return [entry.bytes_per_device for entry in log.entries]

    # All-reduces of a float a row for largest, total and picked, and of one for the count.
    assert bytes_moved(10) == bytes_moved(1001) == [48, 48, 48, 6]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": [0.0, 1.0]}, TypeError, "labels: got dtype float32"),
        ({"labels": [0]}, ValueError, r"labels: got shape \(1,\), wanted \[2\]"),
        ({"logits": normal(2, 0)}, ValueError, r"logits: got shape \(2, 0\)"),
        ({"reduction": "max"}, ValueError, "reduction: got 'max'"),
        ({"ignore_index": None}, TypeError, "ignore_index: got None"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tk.ops.cross_entropy(**{"logits": normal(2, 3), "labels": [0, 1], **arguments})
