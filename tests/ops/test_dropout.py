import numpy as np
import pytest

import toolkit as tk
from tests.ops.references import dropout_mask
from tests.support import FLOATS, assert_matches_reference, assert_sharding_changes_nothing, normal
from toolkit.philox import philox


def test_philox_gives_the_published_answer():
    """The known-answer vector of Random123 whose counter and key are the digits of pi."""
    seed, row = np.array([0x299F31D0A4093822], np.uint64), np.array([0x13198A2E85A308D3], np.uint64)
    words = philox(seed, np.array([0x03707344]), row, np.array([0x243F6A88]))
    assert np.concatenate(words).tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 2, 67), tk.float32), *(((5, 136), dtype) for dtype in FLOATS)], ids=str
)
def test_every_device_draws_the_same_mask(device, shape, dtype):
    tk.seed(7)
    mask = dropout_mask(shape, 0.25, seed=7)
    arrays = [normal(*shape, dtype=dtype)]
    assert_matches_reference(lambda x: tk.ops.dropout(x, 0.25), lambda x: x * mask / 0.75, *arrays, device=device)


def test_calls_differ_and_reseeding_repeats_them(device):
    x = tk.tensor(np.ones((100, 400), np.float32), device=device)
    tk.seed(3)
    first, second = (tk.ops.dropout(x, 0.3).numpy() for _ in range(2))
    tk.seed(3)
    np.testing.assert_array_equal(tk.ops.dropout(x, 0.3).numpy(), first)
    assert np.mean(first == 0) == pytest.approx(0.3, abs=0.01)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.09, abs=0.01)


def test_rate_one_gives_zeros_even_for_infinity(device):
    assert tk.ops.dropout(tk.tensor([1, np.inf, 3], device=device), 1).tolist() == [0, 0, 0]


def test_sharding_changes_nothing(device):
    assert_sharding_changes_nothing(lambda x: tk.ops.dropout(x, 0.5), normal(3, 5, 24), device=device, samples=20)


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan")])
def test_a_rate_outside_zero_to_one_is_refused(rate):
    with pytest.raises(ValueError, match="rate: got"):
        tk.ops.dropout([1.0], rate)
