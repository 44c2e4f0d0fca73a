"""`tk.rowwise` and `tk.reduction` as a user meets them."""

import math

import numpy as np
import pytest

import toolkit as tk
from tests.support import FLOATS, assert_close, assert_matches_reference, assert_sharding_changes_nothing, normal


def rms_forward(x, scale, epsilon=1e-6):
    return x / math.sqrt((x * x).mean() + epsilon) * scale


def rms_backward(grad, x, scale, epsilon):
    rstd = 1 / math.sqrt((x * x).mean() + epsilon)
    normalized, weighted = x * rstd, grad * scale
    return rstd * (weighted - normalized * (weighted * normalized).mean()), grad * normalized


rms_norm = tk.rowwise("own_rms_norm", rms_forward, rms_backward)
distance = tk.reduction(
    "distance",
    lambda x, y: math.sqrt(((x - y) ** 2).sum()),
    lambda grad, x, y, *, out: (grad * (x - y) / out, grad * (y - x) / out),
)


def rms_reference(x, scale):
    normalized = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    rows = scale + np.zeros(x.shape)
    return normalized * rows.rounded(x.dtype).with_backward((rows, lambda grad: grad.rounded(x.dtype)))


def distance_reference(axis):
    return lambda x, y: np.sqrt(((x - y) * (x - y)).sum(axis))


# With and without vectors; 8,200 takes a whole block, and is too wide for its registers.
@pytest.mark.parametrize("shape", [(2, 5, 3), (9, 132), (2, 8200)], ids=str)
def test_a_norm_at_any_width(device, shape):
    assert_matches_reference(rms_norm, rms_reference, normal(*shape), normal(shape[-1]), device=device)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1, 768, 4096])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_norm_in_every_dtype(device, columns, dtype):
    arrays = normal(11, columns, dtype=dtype), normal(columns, dtype=dtype)
    assert_matches_reference(rms_norm, rms_reference, *arrays, device=device)


@pytest.mark.parametrize("scale", [(), (5, 1), (5, 3), (2, 1, 3)], ids=str)
def test_any_other_input_broadcasts(scale):
    assert_matches_reference(rms_norm, rms_reference, normal(2, 5, 3), normal(*scale), device="cpu")


def test_a_row_is_read_once_however_many_sweeps_use_it():
    standardize = tk.rowwise("own", lambda x: (x - x.mean()) / math.sqrt(((x - x.mean()) ** 2).mean()) - x.min())
    x = normal(8, 256)
    with tk.emulator.profile() as profile:
        out = standardize(tk.tensor(x, device="emulator"))
    assert (len(profile.launches), profile.counts.global_bytes) == (1, 2 * x.nbytes)
    x = x.astype(float)
    assert_close(out, (x - x.mean(1)[:, None]) / x.std(1)[:, None] - x.min(1)[:, None], terms=8)


def test_a_maximum_keeps_a_nan_in_any_column(device):
    x = np.where(np.eye(20, 19), np.nan, normal(20, 19)).astype(np.float32)
    found = tk.rowwise("own", lambda x: x.max())(tk.tensor(x, device=device))
    np.testing.assert_array_equal(found.numpy(), np.broadcast_to(x.max(1, keepdims=True), x.shape))


def test_a_row_is_not_reduced_under_a_condition_on_its_elements():
    def positive_part(x):
        return x if x > 0 else -x

    with pytest.raises(ValueError, match=r"sum\(\) after an `if` on its elements"):
        tk.rowwise("own", lambda x: (x if x > 0 else -x).sum())
    op = tk.rowwise("own", lambda x: positive_part(x).sum() if x.max() > 0 else max(x, -2).sum())
    assert op(tk.tensor([[1.0, -3.0], [-1.0, -3.0]], device="cpu")).tolist() == [[4, 4], [-3, -3]]


@pytest.mark.parametrize("axis", [None, 0, (0, 2)], ids=str)
def test_a_reduction_over_any_axes(device, axis):
    arrays = normal(3, 5, 8), normal(5, 1)
    assert_matches_reference(lambda x, y: distance(x, y, axis), distance_reference(axis), *arrays, device=device)


def test_both_pass_the_checks_and_shard():
    arrays, mesh = (normal(4, 6), normal(6)), tk.Mesh({"a": 2, "b": 3})
    for op, options in [(rms_norm, {"epsilon": 0.1}), (distance, {"axis": 1, "keepdims": True})]:
        assert tk.check_grad(op, *arrays, **options).ok
        assert tk.check_rule(op, *arrays, mesh=mesh, samples=20, **options).ok
    assert_sharding_changes_nothing(distance, *arrays, samples=10)


def test_only_statistics_cross_a_split_axis():
    x = tk.shard(normal(4, 1000), tk.Mesh({"a": 2}), [tk.Shard(1)], "cpu", requires_grad=True)
    with tk.ledger() as ledger:
        x.logsumexp(1).sum().backward()
    assert {(entry.op, entry.collective) for entry in ledger.entries} == {("logsumexp", "all_reduce")}
    assert ledger.bytes_per_device == 4 * 4 * 4


def test_a_16_bit_reduction_is_rounded_once(device):
    x = (normal(3, 2000) + 100).astype(tk.bfloat16)
    assert_close(tk.tensor(x, device=device).var(1), x.astype(float).var(1, ddof=1), tolerance=2.0**-8)


def test_a_gradient_need_not_read_the_inputs():
    def twice_the_mean(backward):
        x = tk.tensor([[1.0, 2.0]], device="cpu", requires_grad=True)
        tk.reduction("own", lambda x: 2 * x.mean(), backward)(x, dim=1).backward()
        return x.grad.tolist()

    assert [twice_the_mean(each) for each in (lambda grad: 2 * grad / grad.size, lambda grad: 3)] == [
        [[1, 1]],
        [[3, 3]],
    ]


def test_extremes_and_empty_axes():
    x = tk.tensor([[-np.inf, -np.inf], [np.inf, 0], [1000, 1000], [np.nan, 0]], device="cpu")
    np.testing.assert_allclose(x.logsumexp(1).numpy(), [-np.inf, np.inf, 1000 + np.log(2), np.nan], rtol=1e-7)
    assert tk.tensor([5, -(2**63)], device="cpu").min().item() == -(2**63)
    empty = tk.zeros(0, device="cpu")
    assert [each.item() for each in (empty.logsumexp(), empty.any(), empty.all())] == [-np.inf, False, True]
    assert np.isnan([empty.var().item(), tk.ones(1, device="cpu").var().item()]).all()
    with pytest.raises(ValueError, match="min: got shape"):
        empty.min()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="wanted one for a row"):
        tk.reduction("own", lambda x: x - x.sum())
    with pytest.raises(ValueError, match="got a tensor with no axes"):
        rms_norm(1.0, 1.0)
    with pytest.raises(ValueError, match=r"scale: got shape \(3,\), wanted one that broadcasts with \(2, 4\)"):
        rms_norm(normal(2, 4), normal(3))
