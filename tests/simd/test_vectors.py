import platform

import numpy as np
import pytest
from numba import njit

from toolkit.simd import vectors as simd
from toolkit.simd.lookahead import QUEUE_SIZE, expect_rows
from toolkit.simd.random import bits_to_mask, keep_bits
from toolkit.simd.tiles import multiply_panel
from toolkit.simd.types import register_file

both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 only")


@njit(fastmath={"reassoc", "contract", "nsz", "arcp"})
def exp_all(x, out):
    for index in range(0, x.size, simd.lanes(x)):
        value = simd.load_part(x, index, x.size - index, 0)
        simd.store_part(out, index, x.size - index, simd.exp(value))


@both_dtypes
def test_exp_is_accurate_even_in_a_kernel_that_reassociates(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.tiny) + 0.4, np.log(info.max) - 1e-3, 200_001).astype(dtype)
    out = np.empty_like(x)
    exp_all(x, out)
    np.testing.assert_allclose(out, np.exp(x.astype(np.longdouble)), rtol=2 * info.eps)


@both_dtypes
def test_exp_of_special_values(dtype):
    just_over = np.log(np.finfo(dtype).max) + 0.01
    x = np.array([0, -np.inf, np.inf, np.nan, -1e9, 1e9, -800, just_over], dtype)
    out = np.empty_like(x)
    exp_all(x, out)
    np.testing.assert_array_equal(out, [1, 0, np.inf, np.nan, 0, np.inf, 0, np.inf])


@njit
def every_operation(x, y, out):
    a, b, step = simd.load(x, 0), simd.load(simd.pointer(y, 0), 0), simd.lanes(x)
    total = simd.full(x, 1)
    total += a
    total *= 0.5
    results = (
        (a + b) * 2 - 1 / b,
        total,
        -abs(a),
        simd.fma(a, 3, b),
        simd.maximum(a, b),
        simd.minimum(a, 0),
        simd.sqrt(abs(b)),
        simd.select(((a < b) & ~(a >= 0)) | (simd.lane_numbers(x) == 1), a, 7),
        simd.select(a != a, 1, simd.full(a, 0)),
        simd.full(x, simd.sum_lanes(b)),
        simd.full(x, simd.max_lanes(b)),
        simd.full(x, simd.first_lane(simd.lane_numbers(x) >= 1)),
        simd.full(x, simd.first_lane(b != b)),
    )
    for row in range(len(results)):
        simd.store(out, row * step, results[row])


@both_dtypes
def test_operations_match_numpy(dtype):
    lanes = simd.lane_count(dtype)
    a, b = np.random.default_rng(0).standard_normal((2, lanes)).astype(dtype)
    a[0] = np.nan
    expected = [
        (a + b) * 2 - 1 / b,
        (1 + a) * 0.5,
        -abs(a),
        a * 3 + b,
        np.fmax(a, b),
        np.fmin(a, 0),
        np.sqrt(abs(b)),
        np.where((a < b) & ~(a >= 0) | (np.arange(lanes) == 1), a, 7),
        np.isnan(a),
        np.full(lanes, b.sum()),
        np.full(lanes, b.max()),
        np.full(lanes, 1),
        np.full(lanes, lanes),
    ]
    out = np.empty((len(expected), lanes), dtype)
    every_operation(a, b, out)
    np.testing.assert_allclose(out, expected, rtol=0, atol=64 * np.finfo(dtype).eps)


@njit
def copy_parts(x, count, padded, clipped):
    simd.store(padded, 0, simd.load_part(x, 0, count, -1))
    simd.store_part(clipped, 0, count, simd.load(x, 0))


@both_dtypes
@pytest.mark.parametrize("count", [-(2**32) + 1, 0, 1, 3, 100, 2**32])
def test_partial_accesses_stop_at_the_count(dtype, count):
    x = np.arange(simd.lane_count(dtype), dtype=dtype)
    padded, clipped = np.empty_like(x), np.full_like(x, -2)
    copy_parts(x, count, padded, clipped)
    np.testing.assert_array_equal(padded, np.where(x < count, x, -1))
    np.testing.assert_array_equal(clipped, np.where(x < count, x, -2))


@njit
def stream_one(x, out, index):
    simd.prefetch(x, 10**9)
    simd.stream(out, index, simd.load(x, 0))
    simd.fence()


def test_streaming_stores_take_any_alignment():
    x = np.arange(1, 1 + simd.lane_count(np.float32), dtype=np.float32)
    for index in range(x.size):
        out = np.zeros(2 * x.size, np.float32)
        stream_one(x, out, index)
        np.testing.assert_array_equal(out, np.roll(np.pad(x, (0, x.size)), index))
    assert "!nontemporal" in stream_one.inspect_llvm(stream_one.signatures[0])


def plain_philox(counter, key):
    """Philox4x32-10 in Python integers."""
    for _ in range(10):
        high0, low0 = divmod(counter[0] * 0xD2511F53, 2**32)
        high1, low1 = divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


@njit
def keep_flags(key, row, column, threshold, out):
    bits = keep_bits(key, row, column, threshold)
    for lane in range(0, 64, simd.lanes(out)):
        simd.store(out, lane, simd.select(bits_to_mask(out, bits >> lane), simd.full(out, 1), 0))


@both_dtypes
@pytest.mark.parametrize("threshold", [0, 6554, 40000, 65536])
@pytest.mark.parametrize(("row", "first"), [(0, 0), (5, 64), (2**33 + 9, 1003)])
def test_keep_bits_follow_philox(dtype, threshold, row, first):
    assert plain_philox([0] * 4, [0] * 2)[0] == 0x6627E8D5  # Random123's known answer
    seed, call = 2**62 + 12345, 7
    expected = []
    for column in range(first, first + 64):
        counter = [column // 8, row % 2**32, row >> 32, call]
        word = plain_philox(counter, [seed % 2**32, seed >> 32])[column % 8 // 2]
        expected.append((word >> 16 * (column % 2)) & 0xFFFF >= threshold)
    out = np.empty(64, dtype)
    keep_flags(np.array([seed, call]), row, first, threshold, out)
    np.testing.assert_array_equal(out, expected)


@on_x86
@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("generic", "", (16, 16)),
        ("haswell", "", (32, 16)),
        ("icelake-server", "", (64, 32)),
        ("icelake-server", "-avx512f", (32, 16)),
    ],
)
def test_width_follows_the_target(cpu_name, features, expected):
    assert register_file("x86_64-unknown-linux-gnu", cpu_name, features) == expected


@njit
def expect_and_multiply(memory, matrix, products):
    queue, out = simd.pointer(memory, 1), simd.pointer(matrix, 0)
    expect_rows(queue, out, matrix.shape[1], len(matrix), matrix.shape[1])
    for _ in range(products):
        multiply_panel(out, 0, out, 0, out, 0, 0, out, 0, 0, 1, queue)


def test_the_lookahead_queue_drops_what_does_not_fit_and_empties():
    memory, matrix = np.zeros(QUEUE_SIZE + 2, np.int64), np.zeros((3000, 128), np.float32)
    before, *ring, taken, added, after = range(len(memory))
    expect_and_multiply(memory, matrix, 0)
    assert memory[ring].tolist() == [matrix.ctypes.data + 256 * piece for piece in range(len(ring))]
    expect_and_multiply(memory, matrix, 2 * len(ring))
    assert memory[[before, taken, added, after]].tolist() == [0, len(ring), len(ring), 0]
