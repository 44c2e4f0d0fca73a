"""PTX from nvcc and Triton, whose fragment layouts and idioms owe nothing to ours."""

import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from toolkit.emulator import launch

FIXTURES = Path(__file__).parents[2] / "data" / "ptx"


def fixture(name):
    return (FIXTURES / f"{name}.ptx").read_text()


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", bfloat16), ("tf32", np.float32)])
def test_triton_matmul(name, dtype):
    ptx, random = fixture(f"triton_matmul_{name}"), np.random.default_rng(0)
    assert "mma.sync" in ptx and "ldmatrix" in ptx and "cp.async" in ptx
    # Values that bfloat16 holds are exact in all three formats.
    a, b = (random.normal(size=shape).astype(bfloat16).astype(dtype) for shape in [(128, 160), (160, 192)])
    c = np.zeros((128, 192), np.float32)
    shared_bytes = int(re.search(r"shared memory: (\d+)", ptx)[1])
    profile = launch(ptx, (2, 3), 128, c, a, b, 192, 160, None, None, shared_bytes=shared_bytes)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=2e-5, rtol=0)
    assert profile.counts.flops == 2 * 128 * 192 * 160


def test_nvcc_cooperative_groups():
    x = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float32)
    y = np.zeros_like(x)
    launch(fixture("nvcc_row_softmax"), 3, 80, y, x, 200, shared_bytes=20)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-6)


def test_nvcc_packed_halves():
    x = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float16)
    squares, doubles = np.zeros_like(x), np.zeros(x.shape, bfloat16)
    launch(fixture("nvcc_half_pairs"), 1, 64, squares, doubles, x)
    pairs = x[::-1].astype(np.float64)
    np.testing.assert_array_equal(squares, (pairs * pairs + pairs[:, ::-1]).astype(np.float16))
    np.testing.assert_array_equal(doubles.astype(np.float64), 2 * pairs.astype(bfloat16).astype(np.float64))


def test_nvcc_calls_and_printf(capsys):
    x, out = np.random.default_rng(0).integers(-99, 99, 48, np.int32), np.zeros(40)
    launch(fixture("nvcc_calls"), 1, 40, out, x)
    windows = [x[thread:][: thread % 8 + 1] * np.resize([2, 3, 5, 7], thread % 8 + 1) for thread in range(40)]
    expected = [(np.min, np.max, np.mean)[thread % 3](window) for thread, window in enumerate(windows)]
    np.testing.assert_allclose(out, expected, atol=1e-12)
    assert capsys.readouterr().out == "thread 009: 0.5\n"


def test_nvcc_fence_between_blocks():
    x = np.random.default_rng(0).integers(-(2**30), 2**30, 5 * 96, np.int32)
    total, sums = np.zeros(1, np.int64), np.zeros(5, np.int64)
    launch(fixture("nvcc_last_block_sum"), 5, 96, total, sums, x)
    assert total[0] == x.sum(dtype=np.int64)
