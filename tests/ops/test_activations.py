import numpy as np
import pytest
from scipy.special import expit, ndtr

import toolkit as tk
from tests.support import (
    FLOATS,
    assert_close,
    assert_matches_reference,
    assert_sharding_changes_nothing,
    exact,
    leaves,
    normal,
)


def tanh_gelu(x):
    return tk.ops.gelu(x, approximate="tanh")


def tanh_gelu_reference(x):
    """0.5 x (1 + tanh(z)), in the form that does not cancel."""
    return x * expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def power(exponent):
    return lambda x: x**exponent, lambda x: np.power(x, exponent)


def gelu_reference(x):
    # The kernels scale x before they take the error function, and in the tail that rounding counts x^2 times.
    return x * ndtr(x * 1)


GELUS = {"gelu": (tk.ops.gelu, gelu_reference), "tanh_gelu": (tanh_gelu, tanh_gelu_reference)}
ANYWHERE = GELUS | {
    "relu": (tk.ops.relu, lambda x: np.maximum(x, 0)),
    "exp": (tk.ops.exp, np.exp),
    "tanh": (tk.ops.tanh, np.tanh),
    **{f"power {exponent}": power(exponent) for exponent in (0, 1, 2, 3)},
}
POSITIVE = {"log": (tk.ops.log, np.log), "sqrt": (tk.ops.sqrt, np.sqrt), "power -1.5": power(-1.5)}
FUNCTIONS = ANYWHERE | POSITIVE


def check(device, name, shape, dtype):
    x = 2 * exact(normal(*shape))
    x = np.asarray(np.abs(x) + 0.5 if name in POSITIVE else x).astype(dtype)
    assert_matches_reference(*FUNCTIONS[name], x, device=device)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(device, name):
    check(device, name, (9, 124), tk.float32)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("gelu", (7, 8), tk.float64), ("gelu", (7, 3), tk.float16), ("tanh_gelu", (7, 8), tk.bfloat16)],
    ids=str,
)
def test_other_dtypes_and_odd_sizes(device, name, shape, dtype):
    check(device, name, shape, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (33, 8)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_in_every_dtype(device, name, dtype, shape):
    check(device, name, shape, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(tk.float32, 1e-5), (tk.float64, 1e-13)], ids=str)
def test_gelu_keeps_its_relative_precision_in_the_negative_tail(device, dtype, tolerance):
    x = np.linspace(-8, 8, 4000).astype(dtype)
    actual = tk.ops.gelu(tk.tensor(x, device=device)).numpy()
    np.testing.assert_allclose(actual, exact(x) * ndtr(exact(x)), rtol=tolerance, equal_nan=False)


def test_tanh_gelu_keeps_its_relative_precision_in_the_negative_tail(device):
    x = exact(np.linspace(-7, 0, 400, dtype=np.float32))
    expected = tanh_gelu_reference(x)
    np.testing.assert_allclose(
        tanh_gelu(tk.tensor(x, tk.float32, device)).numpy(), expected, rtol=2e-5, equal_nan=False
    )


def test_the_gradient_of_tanh_keeps_its_relative_precision_in_both_tails(device):
    (x,) = leaves([np.float32([-np.inf, -1e30, -40, -9, 0, 5, 20, np.inf])], device)
    tk.ops.tanh(x).backward(np.ones(8))
    assert_close(x.grad, [0, 0, *np.cosh([-40, -9, 0, 5, 20]) ** -2, 0])


@pytest.mark.parametrize("name", [*GELUS, "relu"])
def test_huge_inputs_make_no_nan_and_a_nan_is_kept(device, name):
    (x,) = leaves([np.float32([-np.inf, -1e30, -100, 0, 100, 1e30, np.inf, np.nan])], device)
    out = FUNCTIONS[name][0](x)
    out.backward(np.ones(8))
    np.testing.assert_array_equal(out.numpy(), np.float32([0, 0, 0, 0, 100, 1e30, np.inf, np.nan]))
    assert_close(x.grad[:7], [0, 0, 0, 0 if name == "relu" else 0.5, 1, 1, 1])


def test_values_outside_the_domain_follow_numpy(device):
    x = tk.tensor([-1.0, 0, 1, np.inf], device=device)
    np.testing.assert_array_equal(tk.ops.log(x).numpy(), [np.nan, -np.inf, 0, np.inf])
    np.testing.assert_array_equal(tk.ops.sqrt(x).numpy(), [np.nan, 0, 1, np.inf])
    np.testing.assert_array_equal((x**-0.5).numpy(), [np.nan, np.inf, 1, 0])


def test_a_partial_sum_is_reduced_first():
    x = tk.from_local([np.float32([3, -1]), np.float32([-5, 2])], tk.Mesh({"tp": 2}), [tk.Partial()])
    assert tk.ops.relu(x).tolist() == [0, 1]


def test_sharding_changes_nothing():
    assert_sharding_changes_nothing(tk.ops.gelu, normal(4, 5))


def test_integers_count_as_float32():
    out = tk.ops.sqrt([4, 9])
    assert (out.dtype, out.tolist()) == (tk.float32, [2, 3])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="approximate: got True, wanted 'none' or 'tanh'"):
        tk.ops.gelu([1.0], approximate=True)
    with pytest.raises(TypeError, match="exponent: got a tensor of integers"):
        tk.tensor([1]) ** tk.tensor([2])
    with pytest.raises(ValueError, match="exponent: got -1 for a tensor of integers"):
        tk.tensor([1]) ** -1
