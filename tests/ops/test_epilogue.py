"""A product's epilogue at the sizes that take each path. tests/ops/table has its rules, traces and other dtypes."""

import numpy as np
import pytest

import toolkit as tk
from tests.bounded import Bounded
from tests.ops.table.matmul import feed_forward, feed_forward_reference
from tests.support import assert_close, assert_matches_reference, leaves, normal, values_and_gradients
from toolkit.devices import device_problem, get_device
from toolkit.ops.matmul.op import matmul_with_sums_op

needs_emulator = pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's compiler")
slow = pytest.mark.slow


def layers(rows, width, hidden, dtype, is_gated):
    shapes = [(rows, width), (hidden, width), (hidden,), (width, hidden), (width,), *[(rows, hidden)] * is_gated]
    return [(normal(*shape, seed=seed) * shape[-1] ** -0.25).astype(dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("sizes", "dtype", "is_gated"),
    [
        ((70, 40, 136), tk.float32, False),
        ((2, 40, 33), tk.float32, True),  # no vectors, and on cpu the kernel for few rows
        ((0, 8, 8), tk.float32, False),
        pytest.param((70, 1100, 72), tk.float32, True, marks=slow),  # the splits are merged
        pytest.param((5, 5200, 8), tk.float32, False, marks=slow),  # they are too many for that
        pytest.param((1100, 16, 1100), tk.float32, True, marks=slow),  # several blocks on cpu
        pytest.param((1400, 72, 1544), tk.bfloat16, False, marks=slow),  # large tiles
    ],
    ids=str,
)
def test_a_feed_forward_layer(device, sizes, dtype, is_gated):
    arrays = layers(*sizes, dtype, is_gated)
    assert_matches_reference(lambda *inputs: feed_forward(tk, *inputs), feed_forward_reference, *arrays, device=device)


@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((2, 70, 100, 133), tk.float32),
        ((2, 70, 1100, 133), tk.bfloat16),
        ((1, 5, 0, 3), tk.float32),
        ((1, 5, 9, 0), tk.float32),
        pytest.param((1, 9, 5200, 70), tk.float32, marks=slow),
        pytest.param((9, 200, 2100, 136), tk.float16, marks=slow),
        pytest.param((33, 200, 200, 136), tk.float32, marks=slow),
    ],
    ids=str,
)
def test_the_sums_of_an_operand(device, sizes, dtype, summed):
    batch, rows, depth, columns = sizes
    arrays = normal(batch, depth, rows, dtype=dtype), normal(batch, depth, columns, dtype=dtype, seed=1)
    operands = [tk.tensor(each, device=device) for each in arrays]
    out, sums = matmul_with_sums_op(*operands, batch_axes=1, transpose_a=True, summed=summed)
    assert_close(out, Bounded(arrays[0].mT) @ arrays[1])
    assert_close(sums, Bounded(arrays[summed]).sum(1))


@needs_emulator
def test_a_layer_takes_six_launches_and_no_bank_conflicts():
    inputs = leaves(layers(1100, 64, 128, tk.bfloat16, False), "emulator")
    with tk.emulator.profile() as profile:
        values_and_gradients(lambda *inputs: feed_forward(tk, *inputs), inputs)
    assert [launch.name for launch in profile.launches] == ["matmul"] * 6
    assert sum(launch.grid[1] > 1 for launch in profile.launches) == 2
    assert max(launch.counts.wavefront_ratio for launch in profile.launches) <= 1.1


@needs_emulator
def test_a_launch_that_is_stopped_leaves_the_counters_clear(monkeypatch):
    device, x = get_device("emulator"), tk.tensor(normal(8, 1100), device="emulator")
    expected = tk.ops.matmul(x, x, transpose_b=True).numpy()
    assert not device.download(device.arrivals).any()

    def stopped(*args):
        device.upload(device.arrivals, np.ones(device.arrivals.shape, np.uint32))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tk.emulator, "run", stopped)
        tk.ops.matmul(x, x, transpose_b=True)
    np.testing.assert_array_equal(tk.ops.matmul(x, x, transpose_b=True).numpy(), expected)


@needs_emulator
@pytest.mark.parametrize("dtype", [tk.bfloat16, tk.float32, pytest.param(tk.float64, marks=slow)], ids=str)
def test_padding_moves_vectors(dtype):
    device = get_device("emulator")
    for shape in (1, 1), (9, 3), (17, 1001):
        values = normal(*shape, dtype=dtype)
        with tk.emulator.profile() as profile:
            padded = device.to_host(tk.kernel.pad_rows(device, device.from_host(values)))
        np.testing.assert_array_equal(padded, np.pad(values, [(0, 0), (0, -shape[1] % (16 // dtype.itemsize))]))
    assert profile.counts.wide_share >= 0.99
