"""Kernels of the kind found in Numba's documentation and in tutorials."""

import cmath
import enum
import math
from collections import namedtuple

import numpy as np
import pytest
from numba import cuda, float32, int32
from numba.cuda.random import xoroshiro128p_dtype, xoroshiro128p_next
from scipy import special

from toolkit.emulator import launch

FULL = 0xFFFFFFFF


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_tiled_matmul_on_strided_arrays(random):
    @cuda.jit
    def matmul(a, b, c):
        a_tile, b_tile = cuda.shared.array((8, 8), float32), cuda.shared.array((8, 8), float32)
        column, row = cuda.grid(2)
        x, y, total = cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
        for first in range(0, a.shape[1], 8):
            a_tile[y, x] = a[row, first + x] if row < a.shape[0] and first + x < a.shape[1] else 0
            b_tile[y, x] = b[first + y, column] if column < b.shape[1] and first + y < b.shape[0] else 0
            cuda.syncthreads()
            for k in range(8):
                total += a_tile[y, k] * b_tile[k, x]
            cuda.syncthreads()
        if row < c.shape[0] and column < c.shape[1]:
            c[row, column] = total

    a = random.normal(size=(13, 42)).astype(np.float32)[::-1, ::2]
    b, c = random.normal(size=(19, 21)).astype(np.float32).T, np.zeros((13, 19), np.float32)
    launch(matmul, (3, 2), (8, 8), a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-5)


def test_reduction_with_dynamic_shared_memory_and_a_partial_warp(random):
    @cuda.jit
    def total(x, out):
        partial, thread = cuda.shared.array(0, int32), cuda.threadIdx.x
        partial[thread] = 0
        for index in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            partial[thread] += x[index]
        step = 1
        while step < partial.size:
            cuda.syncthreads()
            if thread % (2 * step) == 0 and thread + step < partial.size:
                partial[thread] += partial[thread + step]
            step *= 2
        if thread == 0:
            cuda.atomic.add(out, 0, partial[0])

    x, out = random.integers(-9, 9, 1000), np.zeros(1, np.int64)
    launch(total, 3, 75, x, out, shared_bytes=4 * 75)
    assert out[0] == x.sum()


def test_histogram_and_float_maximum(random):
    @cuda.jit
    def histogram(x, counts, largest):
        bins = cuda.shared.array(16, int32)
        if cuda.threadIdx.x < 16:
            bins[cuda.threadIdx.x] = 0
        cuda.syncthreads()
        cuda.atomic.add(bins, int(x[cuda.grid(1)] * 16), 1)
        cuda.atomic.max(largest, 0, x[cuda.grid(1)])
        cuda.syncthreads()
        if cuda.threadIdx.x < 16:
            cuda.atomic.add(counts, cuda.threadIdx.x, bins[cuda.threadIdx.x])

    x = random.random(128 * 2000, np.float32)
    for sanitize in (True, False):  # without the sanitizer, blocks run on several cores
        counts, largest = np.zeros(16, np.int32), np.zeros(1, np.float32)
        launch(histogram, 2000, 128, x, counts, largest, sanitize=sanitize)
        np.testing.assert_array_equal(counts, np.bincount((x * 16).astype(int)))
        assert largest[0] == x.max()


def test_divergent_loops_reconverge():
    @cuda.jit(device=True)
    def collatz_steps(n):
        steps = 0
        while True:
            if n == 1:
                return steps
            steps += 1
            if n % 2 == 0:
                n //= 2
                continue
            n = 3 * n + 1

    @cuda.jit
    def longest(steps, masks):
        lane = cuda.laneid
        best = collatz_steps(lane + 1)
        masks[lane] = cuda.activemask()
        for distance in (16, 8, 4, 2, 1):
            best = max(best, cuda.shfl_xor_sync(FULL, best, distance))
        steps[lane] = best

    steps, masks = np.zeros(32, np.int64), np.zeros(32, np.uint32)
    launch(longest, 1, 32, steps, masks)
    assert set(steps) == {111}  # 27 takes longest
    assert set(masks) == {FULL}


def test_spin_lock_is_fair_within_a_warp_and_between_warps():
    @cuda.jit
    def count(lock, total):
        while cuda.atomic.cas(lock, 0, 0, 1) != 0:
            pass
        cuda.threadfence()
        total[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int64)
    launch(count, 3, 70, lock, total)
    assert total[0] == 210


def test_lanes_may_meet_at_different_syncwarps():
    @cuda.jit
    def swap_halves(out):
        cells, lane = cuda.shared.array(32, int32), cuda.laneid
        if lane < 16:
            cells[lane] = lane
            cuda.syncwarp(FULL)
            out[lane] = cells[lane + 16]
        else:
            cuda.atomic.exch(cells, lane, 2 * lane)
            cuda.syncwarp(FULL)
            cuda.atomic.add(out, lane, cells[lane - 16])

    out = np.zeros(32, np.int32)
    launch(swap_halves, 1, 32, out)
    assert out.tolist() == [*range(32, 64, 2), *range(16)]


def test_local_and_constant_arrays(random):
    weights = np.arange(1.0, 8.0)

    @cuda.jit
    def weighted_order(x, out):
        row, table, ordered = cuda.grid(1), cuda.const.array_like(weights), cuda.local.array(7, np.float64)
        for count, value in enumerate(x[row]):
            while count > 0 and ordered[count - 1] > value:
                ordered[count] = ordered[count - 1]
                count -= 1
            ordered[count] = value
        for index in range(7):
            out[row] += ordered[index] * table[(index + row) % 7]

    x, out = random.normal(size=(80, 7)), np.zeros(80)
    launch(weighted_order, 2, 40, x, out)
    np.testing.assert_allclose(out, [np.sort(x[row]) @ np.roll(weights, -row) for row in range(80)], atol=1e-13)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_math_library(random, dtype, tolerance):
    @cuda.jit
    def functions(xs, out):
        x, size, row = xs[cuda.grid(1)], abs(xs[cuda.grid(1)]), out[cuda.grid(1)]
        row[0], row[1], row[2], row[3] = math.sin(x), math.tan(x), math.exp(x), math.log(size)
        row[4], row[5], row[6], row[7] = math.erf(x), math.tanh(x), math.atan2(x, size * size), math.asinh(x)
        row[8], row[9], row[10], row[11] = math.pow(size, xs[0]), math.fmod(x, xs[0]), math.floor(x), math.log1p(size)

    x = np.array([0.7, 1e9, -3e15, *random.normal(size=61) * 5], dtype)  # the large ones take sine's slow path
    out = np.zeros((64, 12), dtype)
    launch(functions, 1, 64, x, out)
    x = x.astype(np.float64)
    with np.errstate(over="ignore"):
        expected = [np.sin(x), np.tan(x), np.exp(x), np.log(abs(x)), special.erf(x), np.tanh(x), np.arctan2(x, x * x)]
    expected += [np.arcsinh(x), abs(x) ** x[0], np.fmod(x, x[0]), np.floor(x), np.log1p(abs(x))]
    np.testing.assert_allclose(out.T, expected, rtol=tolerance, equal_nan=False)


def test_float16_arithmetic_and_complex_numbers(random):
    @cuda.jit(fastmath=True)
    def mixed(halves, scale, numbers, turn):
        index = cuda.grid(1)
        halves[index] = halves[index] * scale
        numbers[index] = cmath.exp(numbers[index]) * turn

    halves, numbers = random.normal(size=40).astype(np.float16), random.normal(size=40) + 1j
    expected = halves * np.float16(0.3), np.exp(numbers) * 2j
    launch(mixed, 1, 40, halves, np.float16(0.3), numbers, 2j)
    np.testing.assert_array_equal(halves, expected[0])
    np.testing.assert_allclose(numbers, expected[1], rtol=1e-14)


def test_random_states_are_records():
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = xoroshiro128p_next(states, cuda.grid(1))

    states, out = np.zeros(40, xoroshiro128p_dtype), np.zeros(40, np.uint64)
    states["s0"], states["s1"] = np.arange(40), 2**63
    launch(draw, 1, 40, states, out)
    assert out.tolist() == [2**63 + index for index in range(40)]
    assert (states["s1"] != 2**63).all()


def test_every_kind_of_argument(capsys):
    class Mode(enum.IntEnum):
        DOUBLE = 2

    Point = namedtuple("Point", "x y")

    @cuda.jit
    def collect(out, flag, small, missing, pair, point, mode, empty, cell):
        out[0], out[1], out[2], out[3] = flag, small, pair[0] + pair[1][1], point.y
        out[4], out[5], out[6] = mode == Mode.DOUBLE, empty.shape[1], cell[()]
        if missing is not None:
            out[0] = missing[0]
        print("small is", small, point.x)

    out, constant = np.zeros(7), np.broadcast_to(np.float32(4), 2)
    arguments = True, np.int8(-3), None, (1, constant), Point(0.5, np.uint16(9)), Mode.DOUBLE, np.zeros((0, 6))
    launch(collect, 1, 1, out, *arguments, np.array(8))
    assert out.tolist() == [1, -3, 5, 9, 1, 6, 8]
    assert capsys.readouterr().out == "small is -3 0.500000\n"


def test_three_dimensional_launch():
    @cuda.jit
    def coordinates(out):
        x, y, z = cuda.grid(3)
        out[z, y, x] = (z * cuda.gridsize(3)[1] + y) * cuda.gridDim.x * cuda.blockDim.x + x

    out = np.zeros((8, 9, 10), np.int16)
    launch(coordinates, (2, 3, 2), (5, 3, 4), out, compute_capability=(7, 5))
    np.testing.assert_array_equal(out.ravel(), np.arange(720))
