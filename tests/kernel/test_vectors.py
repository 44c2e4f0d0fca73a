"""Loads, stores and elementwise arithmetic, against NumPy."""

import math

import numpy as np
import pytest
import scipy.special
from numba import cuda, float32, types, uint32

import toolkit as tk
from tests.support import FLOATS, normal
from toolkit import kernel as K
from toolkit.emulator import launch
from toolkit.philox import philox


@K.device_function
def hypot(a, b):
    return math.sqrt(a * a + b * b)


@cuda.jit
def formulas(x, y, out):
    a, b = K.load_vector(x, 0, 4), K.load_vector(y, 0, 4)
    results = (
        -a + 1, 2 - a * b, a / b, abs(a) ** 1.5, a**2, math.exp(a), math.expm1(a), math.log(b), math.log1p(b),
        math.log2(b), math.sqrt(b), math.tanh(a), math.erf(a), K.rsqrt(b), K.fast_exp(a),
        K.mul_rn(a, b), K.maximum(a, 0), K.minimum(0.5, a), K.where((a > 0) & ~(b >= 3) | (a == b), a, -1),
        (a <= 0) * b, K.map_vector(hypot, a, b), K.mask_vector(0b0110, a), K.splat(K.vector_sum(a), 4),
        K.splat(K.vector_max(a), 4), K.make_vector(a[3], a[2], 7, K.vector_sum(a < 0)),
    )  # fmt: skip
    for index in K.unrolled(len(results)):
        K.store(out, index * a.width, results[index])


@pytest.mark.parametrize("dtype", [tk.bfloat16, tk.float64], ids=str)
def test_formulas(dtype):
    x, y = np.array([-1.5, 0.25, 2, 3], dtype), np.array([0.5, 1.25, 4, 3], dtype)
    a, b = x.astype(float), y.astype(float)
    expected = [
        *(1 - a, 2 - a * b, a / b, abs(a) ** 1.5, a**2, np.exp(a), np.expm1(a), np.log(b), np.log1p(b), np.log2(b)),
        *(np.sqrt(b), np.tanh(a), scipy.special.erf(a), b**-0.5, np.exp(a), a * b),
        *(np.maximum(a, 0), np.minimum(a, 0.5), [-1, 0.25, -1, 3], [0.5, 0, 0, 0], np.hypot(a, b), [0, 0.25, 2, 0]),
        *([3.75] * 4, [3] * 4, [3, 2, 7, 1]),
    ]
    out = np.zeros((len(expected), 4), np.float64 if dtype == tk.float64 else np.float32)
    profile = launch(formulas, 1, 1, x, y, out)
    np.testing.assert_allclose(out, expected, rtol=4 * np.finfo(out.dtype).eps, equal_nan=False)
    assert (".f64" in profile.launches[0].ptx) == (dtype == tk.float64)


def test_sines_and_cosines():
    """Apart from the other formulas: NVIDIA reduces a huge angle in float64."""

    @cuda.jit
    def kernel(x, out):
        K.store(out, 0, math.sin(K.load_vector(x, 0, 4)))
        K.store(out, 4, math.cos(K.load_vector(x, 0, 4)))

    x, out = np.array([-1.5, 0.25, 3, 1e9], np.float32), np.zeros((2, 4), np.float32)
    launch(kernel, 1, 1, x, out)
    expected = np.sin(x.astype(float)), np.cos(x.astype(float))
    np.testing.assert_allclose(out, expected, rtol=4 * np.finfo(out.dtype).eps, equal_nan=False)


def test_a_nan_wins_and_integers_become_floats():
    @cuda.jit
    def kernel(x, whole, out):
        v = K.load_vector(x, 0, 4)
        K.store(out, 0, K.maximum(1, v))
        K.store(out, 4, K.minimum(v, 1))
        K.store(out, 8, K.load_vector(whole, 0, 4) * 0.5)
        K.store(out, 12, math.isnan(v) + 2 * math.isinf(v) + 4 * math.isfinite(v) + 8 * (v != v))
        K.store(out, 16, K.splat(K.vector_max(v), 4))

    out, nan = np.zeros((5, 4), np.float32), np.nan
    launch(kernel, 1, 1, np.array([0, nan, np.inf, 2], np.float32), np.arange(4, dtype=np.int32), out)
    np.testing.assert_array_equal(out, [[1, nan, np.inf, 2], [0, nan, 1, 1], [0, 0.5, 1, 1.5], [4, 9, 2, 4], [nan] * 4])


@pytest.mark.parametrize("card", [(7, 5), (8, 0)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_stores_round_to_nearest_even_and_loads_are_exact(dtype, card):
    wide = normal(512, dtype=tk.float64 if dtype == tk.float64 else tk.float32)
    wide[:8] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, np.nan, -np.inf, -0.0, 1e-7
    narrow, copy, back = np.zeros(512, dtype), np.zeros(512, dtype), np.zeros_like(wide)
    profile = launch(round_trip(K.vector_width(512, dtype)), 1, 512, wide, narrow, copy, back, compute_capability=card)
    for found in narrow, copy, back:
        np.testing.assert_array_equal(found.astype(float), wide.astype(dtype).astype(float))
    assert profile.counts.wide_share == 1


def round_trip(width):
    @cuda.jit
    def kernel(wide, narrow, copy, back):
        first = K.thread_index() * width
        if first < wide.size:
            K.store(narrow, first, K.load_vector(wide, first, width))
            K.copy_vector(copy, first, narrow, first, width)
            K.store(back, first, K.load_vector(narrow, first, width))

    return kernel


def test_a_master_copy_counts_only_where_it_rounds_to_the_array():
    @cuda.jit
    def kernel(array, master, out):
        K.store(out, 0, K.load_master(array, master, 0, 2))

    out = np.zeros(2, np.float32)
    launch(kernel, 1, 1, np.array([1, 5], tk.bfloat16), np.float32([1.001, 2.001]), out)
    assert out.tolist() == [np.float32(1.001), 5]


def test_indices():
    @cuda.jit
    def kernel(out, axes):
        index = K.thread_index()
        smem = cuda.shared.array(K.VECTOR_BYTES, uint32)  # an attribute of the module is a constant
        out[index, 0], out[index, 1] = K.divmod32(index, 7)
        out[index, 2], out[index, 3] = K.lane_index(), K.warp_index()
        out[index, 4], out[index, 5] = K.strided_offset(index, axes), smem.size

    out, index = np.zeros((128, 6), np.int64), np.arange(128)
    launch(kernel, 2, 64, out, K.strided_layout((2, 2, 2, 4, 4), (1, 2, 4, 32, 8)))
    offsets = np.arange(128).reshape(4, 4, 2, 2, 2).transpose(4, 3, 2, 0, 1).ravel()
    np.testing.assert_array_equal(out.T, [index // 7, index % 7, index % 32, index % 64 // 32, offsets, [16] * 128])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_reductions_over_threads(dtype):
    @cuda.jit
    def kernel(x, out):
        thread = cuda.threadIdx.x
        value, scratch = x[thread], cuda.shared.array(K.WARP_SIZE, dtype)
        out[0, thread], out[1, thread] = K.quad_sum(value), K.quad_max(value)
        out[2, thread], out[3, thread] = K.warp_sum(value), K.warp_max(value)
        out[4, thread], out[5, thread] = K.block_sum(value), K.block_max(value, scratch)
        out[6, thread] = cuda.shfl_sync(K.FULL_MASK, value, 0)

    x, out = np.random.default_rng(0).integers(-99, -1, 96).astype(dtype), np.zeros((7, 96), dtype)
    launch(kernel, 1, 96, x, out)
    groups = [how(x.reshape(-1, size), 1).repeat(size) for size in (4, 32, 96) for how in (np.sum, np.max)]
    np.testing.assert_array_equal(out, [*groups, x[::32].repeat(32)])


def test_random_bits_are_those_of_dropout():
    @cuda.jit
    def kernel(key, threshold, kept, words):
        row, column = cuda.blockIdx.x, cuda.threadIdx.x
        kept[row, column] = K.dropout_mask(key, row, column, threshold) & 1
        if row == 2 and column == 5:
            words[0], words[1], words[2], words[3] = K.philox(key, row, column)

    tk.seed(11)
    key, kept, words = tk.random_key("cpu").numpy(), np.zeros((3, 20), bool), np.zeros(4, np.uint32)
    launch(kernel, 3, 20, key, K.dropout_threshold(0.4), kept, words)
    tk.seed(11)
    np.testing.assert_array_equal(kept, tk.ops.dropout(tk.ones(3, 20, device="cpu"), 0.4).numpy() != 0)
    with np.errstate(over="ignore"):
        assert words.tolist() == list(philox(11, 0, 2, 5))


def test_inline_ptx_with_several_results():
    split = K.inline_ptx("mov.b64 {$0, $1}, $2;", types.UniTuple(uint32, 2)(types.uint64))
    fused = K.inline_ptx("fma.rn.f32 $0, $1, $2, $3;", float32(float32, float32, float32))

    @cuda.jit
    def kernel(out, word):
        out[0], out[1] = split(word)
        out[2] = fused(2, out[0], 0.5)

    out = np.zeros(3, np.float32)
    launch(kernel, 1, 1, out, 5 << 32 | 3)
    assert out.tolist() == [3, 5, 6.5]


def test_another_overload_can_recognise_a_vector():
    from numba.cuda.extending import overload

    def width_of(value): ...

    @overload(width_of)
    def _width_of(value):
        width = value.width if isinstance(value, K.Vector) else 1
        return lambda value: width

    @cuda.jit
    def kernel(out):
        out[0], out[1] = width_of(K.splat(1, 8)), width_of(1)

    out = np.zeros(2, np.int64)
    launch(kernel, 1, 1, out)
    assert out.tolist() == [8, 1]
