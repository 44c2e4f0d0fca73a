"""Row layouts, tiles and fragments, at the sizes that our own ops do not choose."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda

import toolkit as tk
from tests.support import FLOATS
from toolkit import kernel as K
from toolkit.emulator import launch


def integers(*shape, dtype, low=-4, high=5):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


@given(st.integers(0, 40000), st.sampled_from(FLOATS))
def test_a_layout_covers_its_row_with_aligned_vectors(columns, dtype):
    layout = K.row_layout(columns, dtype)
    assert isinstance(layout, K.RowLayout) and layout == K.row_layout(columns, dtype.name)
    assert columns <= layout.capacity and columns % layout.width == 0 and np.prod(layout.block) == K.THREADS
    assert (layout.width * dtype.itemsize == 16) == (columns * dtype.itemsize % 16 == 0)


@functools.cache
def row_statistics(layout):
    @cuda.jit
    def kernel(x, out):
        for row in layout.rows(out.shape[0]):
            values = layout.load(x, row) - 1  # so that what lies past the end is neither 0 nor small
            own = layout.compute(0)
            for slot in layout.loop(layout.slots):
                column, _, is_inside = layout.locate(slot, x.shape[-1])
                if is_inside:
                    own += K.vector_sum(K.load_vector(x, row * x.shape[-1] + column, layout.width))
            found = values.sum(), values.max(), values.mean(), layout.sum(own), layout.max(layout.compute(row))
            if cuda.threadIdx.x == 0:
                out[row, 0], out[row, 1], out[row, 2], out[row, 3], out[row, 4] = found

    return kernel


@given(st.sampled_from([1, 31, 255, 260, 384, 257, 2047]), st.integers(1, 11), st.integers(1, 4))
def test_row_reductions_skip_the_padding_with_any_grid(columns, rows, blocks):
    x, out = integers(2, rows, columns, dtype=np.float32, low=-9, high=-1), np.zeros((2 * rows, 5), np.float32)
    layout = K.row_layout(columns, x.dtype)
    launch(row_statistics(layout), blocks, layout.block, x, out)
    x = x.reshape(-1, columns)
    sums = (x - 1).sum(1)
    np.testing.assert_array_equal(out.T, [sums, x.max(1) - 1, sums / np.float32(columns), x.sum(1), range(2 * rows)])


@pytest.mark.parametrize(("rows", "columns", "threads"), [(24, 96, 64), (5, 8, 128), (64, 24, 32)])
def test_a_tile_of_any_size_is_filled_with_zeros_past_the_edges(rows, columns, threads):
    smem = K.SharedStorage(
        unused=None, before=K.SharedTile(3, 8, tk.bfloat16), tile=K.SharedTile(rows, columns, tk.bfloat16)
    )

    @cuda.jit
    def kernel(x, out, row, column):
        K.load_async(smem.tile, K.global_tile(x).at(row, column), threads)
        K.cp_async_commit()
        K.cp_async_wait(0)
        cuda.syncthreads()
        K.store_tile(K.global_tile(out).T, smem.tile.T, threads)

    x = integers(70, 104, dtype=tk.bfloat16, low=1)
    for row, column, more in (0, 0, 8), (67, 96, 8), (80, 0, 8), (3, 8, -1):
        out = np.full((rows + more, columns + more), -1, tk.bfloat16)
        expected = out.astype(float)
        inside = expected[:rows, :columns]
        inside[...] = np.pad(x.astype(float), (0, 200))[row:, column:][: len(inside), : inside.shape[1]]
        launch(kernel, 1, threads, x, out, row, column, shared_bytes=smem.nbytes)
        np.testing.assert_array_equal(out.astype(float), expected)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)], ids=str)
def test_prefetched_tiles_arrive_only_if_wanted(capability):
    """On sm_75 the first two wait in registers, with a ragged and a swizzled share; the last is too large for that."""
    first, second, third = (K.SharedTile(*shape, tk.float16) for shape in [(5, 24), (32, 32), (40, 64)])
    smem = K.SharedStorage(first=first, second=second.T, third=third)

    @cuda.jit
    def kernel(x, outs, row, column, wanted):
        tiles, whole = (smem.first, smem.second, smem.third), K.global_tile(x)
        K.prefetch(tiles, (whole, whole.T, whole), 64, True).finish()
        K.cp_async_commit()
        K.cp_async_wait(0)
        cuda.syncthreads()
        part = whole.at(row, column)
        K.prefetch(tiles, (part, part.T, part), 64, wanted != 0).finish()
        K.cp_async_commit()
        K.cp_async_wait(0)
        cuda.syncthreads()
        K.store_tile(K.global_tile(outs[0]), smem.first, 64)
        K.store_tile(K.global_tile(outs[1]).T, smem.second, 64)
        K.store_tile(K.global_tile(outs[2]), smem.third, 64)

    x = integers(70, 104, dtype=tk.float16, low=1, high=999)
    for row, column, wanted in (3, 8, 1), (67, 96, 1), (80, 0, 1), (3, 8, 0):
        outs = tuple(np.full((tile.rows, tile.columns), -1, np.float16) for tile in (first, second, third))
        launch(kernel, 1, 64, x, outs, row, column, wanted, shared_bytes=smem.nbytes, compute_capability=capability)
        for out in outs:
            expected = np.pad(x, (0, 200))[row * wanted :, column * wanted :]
            np.testing.assert_array_equal(out, expected[: out.shape[0], : out.shape[1]])


@pytest.mark.parametrize(
    ("mma", "dtype"), [(K.mma, tk.bfloat16), (K.mma, tk.float32), (K.mma_simt, tk.float64)], ids=["mma", "tf32", "simt"]
)
def test_a_fragment_is_where_it_says_and_can_be_multiplied_again(mma, dtype):
    tile = K.SharedTile(48, 16, dtype)
    smem = K.SharedStorage(a=tile.T, b=tile, c=tile.T, staging=K.SharedTile(16, 16, tk.float64))

    @cuda.jit
    def kernel(a, b, out):
        """out = (a.T @ b / 2) @ a.T"""
        K.load_async(smem.a, K.global_tile(a).T, 32)
        K.load_async(smem.b, K.global_tile(b, 16, 48, 16, 32), 32)
        K.cp_async_commit()
        K.cp_async_wait(0)
        cuda.syncthreads()
        first, second = K.fragment(16, 16, a), K.fragment(rows=16, columns=smem.a.columns, like=smem.a)
        mma(first, smem.a, smem.b)
        first *= 0.5
        mma(second, first, smem.a, smem.staging)
        for i in K.unrolled(second.shape[0]):
            for j in K.unrolled(second.shape[1]):
                out[second.lane_row + second.row_offset(i), second.lane_column + second.column_offset(j)] = second[i, j]

    a, b, out = (
        integers(48, 16, dtype=dtype, low=-2, high=3),
        integers(48, 32, dtype=dtype, low=-1, high=2),
        np.zeros((16, 48)),
    )
    launch(kernel, 1, 32, a, b, out, shared_bytes=smem.nbytes)
    a, b = a.astype(float), b.astype(float)
    np.testing.assert_array_equal(out, (a.T @ b[:, 16:] / 2) @ a.T)
