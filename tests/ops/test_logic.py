"""What the op table leaves out of logic and masking: special values, and bad arguments."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import toolkit as tk


def test_where_passes_no_nan_from_the_other_side(device):
    x = tk.tensor([np.nan, 2.0], device=device, requires_grad=True)
    out = tk.where([False, True], x, 0)
    out.backward([np.inf, 1])
    assert (out.tolist(), x.grad.tolist()) == ([0, 2], [0, 1])


def test_a_nan_wins_and_the_bounds_of_clamp_pass_the_gradient():
    x = tk.tensor([np.nan, -1, 1, 2], device="cpu", requires_grad=True)
    for found in (tk.maximum(x, -9), tk.minimum(9, x), x.clamp(-9, 9)):
        assert_array_equal(found.numpy(), x.numpy())
    x.clamp(-1, 1).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]


def test_the_integer_divisions_that_a_processor_traps_on(device):
    top, divisor = np.array([-(2**63), 7, -7]), np.array([-1, 0, 2])
    x = tk.tensor(top, device=device)[:, None]
    with np.errstate(all="ignore"):
        assert_array_equal((x // divisor).numpy(), top[:, None] // divisor)
        assert_array_equal((x % divisor).numpy(), top[:, None] % divisor)


def test_a_causal_mask_on_a_mesh_moves_nothing():
    scores = tk.ones(4, 6, 6, device="cpu", mesh=tk.Mesh({"a": 2, "b": 2}), placements=[tk.Shard(0), tk.Shard(1)])
    with tk.ledger() as ledger:
        masked = scores.tril()
    assert (ledger.bytes_per_device, masked.placements) == (0, scores.placements)


def test_a_star_import_leaves_pythons_own_functions():
    scope = {}
    exec("from toolkit import *", scope)
    assert not {"abs", "all", "any", "max", "min", "sum"} & set(scope)
    assert tk.abs([-1.0]).tolist() == [1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tk.where(x, x, x), TypeError, "condition: got dtype int32, wanted bool"),
        (lambda x: x.masked_fill([[True]], 0), ValueError, r"mask: got shape \(1, 1\), wanted one that broadcasts to"),
        (lambda x: x.masked_fill([True], -np.inf), ValueError, "inf"),
        (lambda x: x.masked_fill([True], x), ValueError, r"value: got shape \(2,\)"),
        (lambda x: x.tril(), ValueError, "wanted at least two axes"),
        (lambda x: x.clamp(), TypeError, "got None for both"),
        (lambda x: x % 0, ZeroDivisionError, "the divisor 0"),
        (lambda x: x + 2**40, OverflowError, "fits the tensor's int32"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(tk.tensor([1, 2], tk.int32, "cpu"))


def test_the_product_of_masks_is_a_mask_and_stack_promotes(device):
    a, b = tk.tensor([True, False], device=device), np.array([True, True])
    assert (~(a * b)).tolist() == (~(b * a)).tolist() == [False, True]
    assert tk.stack([a, a * 2.5]).tolist() == [[1, 0], [2.5, 0]]


@pytest.mark.parametrize(
    "formula", [lambda x: x.clamp(0), lambda x: x.clamp(max=2**40), lambda x: x.clamp(-1, 2**60), lambda x: x**1]
)
def test_python_integers_leave_integers_exact(formula):
    found = formula(tk.tensor(np.array([2**33 + 1]), device="cpu"))
    assert (found.dtype, found.item()) == (tk.int64, 2**33 + 1)
