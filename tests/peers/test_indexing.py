"""Where PyTorch, and not NumPy, is the authority: the order of subscripts, and of NaNs and ties."""

import numpy as np
import pytest
from hypothesis import given, settings

import toolkit as tk
from tests.ops.test_indexing import SHAPE, keys
from tests.support import normal

pytestmark = pytest.mark.slow


@settings(max_examples=400)
@given(key=keys())
def test_any_subscript(torch, key):
    values = normal(*SHAPE)
    ours, theirs = (
        lib.tensor(values)[tuple(lib.tensor(each) if isinstance(each, np.ndarray) else each for each in key)]
        for lib in (tk, torch)
    )
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_nans_zeros_and_ties(torch):
    values = np.random.default_rng(0).choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1]), (200, 5))

    def results(x):
        orders = [x.argsort(descending=down, stable=True) for down in (False, True)]
        return *orders, x.argmax(1), x.argmin(1), x.topk(2).values, x.topk(2, largest=False).values

    for ours, theirs in zip(results(tk.tensor(values)), results(torch.tensor(values)), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_inside_pytorch(torch, compiled):
    def routed(x, index):
        values, chosen = x.topk(2)
        return x.scatter(1, chosen, values.cumsum(1))[index].scatter_add(1, chosen, values), x.argmax(1)

    def results(function):
        x = torch.tensor(
            np.random.default_rng(0).permutation(20).reshape(4, 5), dtype=torch.float32, requires_grad=True
        )
        out, best = function(x, torch.tensor([3, -1, 0, 0]))
        return out.tolist(), best.tolist(), torch.autograd.grad((out * out).sum(), x)[0].tolist()

    def wrap(function):
        wrapped = tk.to_torch(function)
        return torch.compile(wrapped, backend="aot_eager", fullgraph=True) if compiled else wrapped

    assert results(wrap(routed)) == results(routed)
    noise, drawn = wrap(lambda x: tk.randn_like(x)), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        drawn.append([noise(torch.zeros(4)).tolist() for _ in range(2)])
    assert drawn[0] == drawn[2] != drawn[1] and drawn[0][0] != drawn[0][1]
