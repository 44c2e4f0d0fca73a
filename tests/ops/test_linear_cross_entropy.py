import numpy as np
import pytest

import toolkit as tk
from tests.ops import references
from tests.support import FLOATS, assert_matches_reference, assert_sharding_changes_nothing, leaves, normal
from toolkit.devices import get_device


def operands(tokens, vocabulary, dtype=tk.float32, width=8):
    labels = np.random.default_rng(0).integers(vocabulary, size=tokens)
    labels[:3] = -100, 0, vocabulary - 1
    return normal(tokens, width, dtype=dtype), normal(vocabulary, width, dtype=dtype), labels


def check(device, dtype=tk.float32, reduction="sum"):
    assert_matches_reference(
        lambda *inputs: tk.ops.linear_cross_entropy(*inputs, reduction=reduction),
        lambda x, weight, labels: references.cross_entropy(
            references.rounded_gradient(x @ weight.T), labels, reduction
        ),
        *operands(20, 777, dtype),
        device=device,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_chunks(device, reduction):
    check(device, reduction=reduction)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_dtype(device, dtype):
    check(device, dtype)


@pytest.mark.parametrize("vocabulary", [4, 1601])
def test_sharding_changes_nothing(vocabulary):
    assert_sharding_changes_nothing(tk.ops.linear_cross_entropy, *operands(6, vocabulary), samples=25)


def test_a_split_vocabulary_sends_a_few_numbers_for_each_token():
    x, weight, labels = operands(10, 5000)
    weight = tk.shard(weight, tk.Mesh({"tp": 2}), [tk.Shard(0)], "cpu", requires_grad=True)
    with tk.ledger() as log:
        tk.ops.linear_cross_entropy(x, weight, labels).backward()
    assert log.bytes_per_device <= 4 * 10 * 4


def test_a_bad_label_is_named(device):
    x, weight, labels = operands(20, 777)
    with pytest.raises(IndexError, match="labels: got 777, wanted a class from 0 to 776"):
        tk.ops.linear_cross_entropy(tk.tensor(x, device=device), weight, labels + (labels == 776)).item()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_the_peak_is_under_a_fifth_of_the_logits(devices):
    check("cpu")  # compiling is not what is measured
    x, weight, labels = leaves(operands(8192, 128256, width=32), "cpu")
    weight = tk.shard(weight, tk.Mesh({"tp": devices}), [tk.Shard(0)], requires_grad=True)
    pool = get_device("cpu").pool
    before = pool.peak_bytes = pool.bytes_in_use
    tk.ops.linear_cross_entropy(x, weight, labels).backward()
    assert pool.peak_bytes - before <= 8192 * 128256 * 4 / 5
