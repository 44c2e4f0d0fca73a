import numpy as np
import pytest

import toolkit as tk
from tests.support import FLOATS, assert_close, assert_matches_reference, assert_sharding_changes_nothing, normal

METHODS = ["sum", "mean", "max"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 8), None), ((300, 8), 0), ((3, 5000), 1), ((4, 3, 5), (0, 2)), ((2, 700, 3), 1), ((1, 4), 0), ((), None)],
)
def test_reductions(device, method, shape, axis):
    def formula(x):
        return getattr(x, method)(axis, keepdims=shape == (4, 3, 5))

    assert_matches_reference(formula, formula, normal(*shape) + 1, device=device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_long_sum_is_not_kept_in_16_bits(device, dtype):
    assert tk.tensor(np.ones((4096, 8)), dtype, device).sum(0).tolist() == [4096] * 8


def test_an_empty_sum_is_zero_and_an_empty_max_is_an_error(device):
    x = tk.tensor(normal(0, 3), device=device)
    assert x.sum(0).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="at least one element"):
        x.max()


def test_max_keeps_a_nan_and_splits_the_gradient_of_a_tie(device):
    assert np.isnan(tk.tensor([1, np.nan, 3], device=device).max().item())
    x = tk.tensor([3.0, 1.0, 3.0], device=device, requires_grad=True)
    x.max().backward()
    assert x.grad.tolist() == [0.5, 0, 0.5]


def test_integers_are_summed_exactly(device):
    x = tk.tensor([2**40, 1, -5], device=device)
    assert (x.sum().item(), x.max().item()) == (2**40 - 4, 2**40)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("axis", [None, 0, (0, 2)])
def test_sharding_changes_nothing(method, axis):
    assert_sharding_changes_nothing(lambda x: getattr(x, method)(axis), normal(5, 2, 4), samples=20)


@pytest.mark.parametrize(("shape", "mean"), [((3, 4), 5.5), ((1, 4), 1.5)])
def test_the_mean_of_uneven_and_empty_shards(device, shape, mean):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert_close(tk.shard(values, tk.Mesh({"a": 2}), [tk.Shard(0)], device).mean(), mean)


def test_max_reduces_a_partial_sum_first(device):
    assert tk.from_local([[3.0, -1.0], [-5.0, 2.0]], tk.Mesh({"a": 2}), [tk.Partial()], device=device).max().item() == 1
