"""Each mistake gets a message that names it."""

import re

import numpy as np
import pytest
from numba import cuda, float32, int8

import toolkit as tk
from toolkit import kernel as K
from toolkit.emulator import KernelError, launch

X = np.zeros((16, 64), np.float32)
SCOPE = {
    "K": K,
    "layout": K.row_layout(64, tk.float32),
    "wide": K.row_layout(40000, tk.float32),
    "other": K.row_layout(256, tk.float32),
    "smem": K.SharedStorage(
        half=K.SharedTile(16, 32, tk.float16),
        full=K.SharedTile(16, 16, tk.float32),
        wide=K.SharedTile(16, 16, tk.float64),
    ),
    "negate": K.inline_ptx("neg.f32 $0, $1;", float32(float32)),
}
MISTAKES = {
    "K.load_vector(x, 0, n)": "load_vector: width: got a run-time int64, wanted a constant integer",
    "K.load_vector(x, 0, 3)": "width: got 3, wanted a power of two",
    "K.load_vector(x, 0)": "load_vector(array, index, width): missing a required argument: 'width'",
    "K.load(x, n / 2)": "index: got float64, wanted an integer",
    "K.load(x[:, 0], 0)": "array: got array(float32, 1d, A), wanted a C-contiguous array",
    "K.load(x.T, 0)": "wanted a C-contiguous array",
    "K.load(z, 0)": "got array(complex64, 1d, C), wanted floats, integers or booleans",
    "K.store(x, 0, x)": "value: got array(float32, 2d, C), wanted a number or a vector",
    "K.copy_vector(x, 0, h, 0, 4)": "source: got float16, wanted the target's float32",
    "K.load_master(x, x, 0, 4)": "wanted a 16-bit array and a float32 master",
    "K.load_vector(x, 0, 4) + K.load_vector(x, 0, 2)": "wanted vectors of one width",
    "K.load_vector(x, 0, 4)[4]": "index: got 4, wanted 0 to 3",
    "K.splat(n, 4) / 2": "wanted floats",
    "K.block_sum(K.splat(1.0, 4))": "wanted a scalar",
    "negate(1, 2)": "got 2 arguments, wanted the signature's 1",
    "K.vector_sum(layout.load(x))": "wanted a Vector",
    "K.store(x, 0, layout.load(x))": "write a row with its layout's `store`",
    "layout.store(x, 0, other.load(x))": "wanted a row of this layout",
    "wide.load(x)": "wanted rows of at most 32,768",
    "K.global_tile(z)": "wanted floats",
    "K.global_tile(x[0])": "wanted two axes",
    "K.load_async(smem.half, K.global_tile(x), 32)": "wanted one dtype, and both or neither transposed",
    "K.load_async(smem.full, K.global_tile(x).T, 32)": "wanted one dtype, and both or neither transposed",
    "K.load_async(smem.full, K.global_tile(x), 48)": "threads: got 48",
    "smem.full.subtile(8, 0, 16, 16)": "wanted a part of SharedTile(16 x 16 float32)",
    "K.fragment(12, 16, x)": "got 12 x 16, wanted multiples of 8 x 8",
    "K.fragment(16, 16, x)[2, 0]": "which has shape (2, 4)",
    "K.mma(K.fragment(16, 16, x), smem.half, smem.half)": "wanted shapes [m, n] += [m, k] @ [k, n]",
    "K.mma(K.fragment(16, 16, smem.wide), smem.wide, smem.wide)": "wanted float16, bfloat16 or float32; mma_simt takes",
    "K.prefetch(smem.full, K.global_tile(x), 32, True)": "wanted a tuple of shared tiles and as many global tiles",
    "K.prefetch((smem.full,), (K.global_tile(x),), 32, 1.5)": "wanted at least one tile and a boolean",
    "K.mma(K.fragment(16, 32, x), smem.full, smem.half)": "wanted tiles of one dtype",
    "K.mma_simt(K.fragment(16, 16, x), K.fragment(16, 16, x), smem.full)": "staging: got none",
    "K.store_fragment(smem.full, K.fragment(16, 32, x))": "has room for Fragment(16 x 32 float32)",
}


def run(statement, x=X, block=32, **options):
    scope = dict(SCOPE)
    exec(compile(f"def kernel(x, h, z, n):\n    {statement}", "mistake.py", "exec"), scope)
    arguments = x, np.zeros(8, np.float16), np.zeros(8, np.complex64), 4
    launch(cuda.jit(scope["kernel"]), 1, block, *arguments, shared_bytes=SCOPE["smem"].nbytes, **options)


@pytest.mark.parametrize("statement", MISTAKES)
def test_a_mistake_in_a_kernel(statement):
    with pytest.raises(TypeError, match=rf"mistake.py, line 2, in kernel: .*{re.escape(MISTAKES[statement])}"):
        run(statement)


def test_a_misaligned_array():
    with pytest.raises(KernelError, match=r"(?s)misaligned.*`x`"):
        run("K.store(x, 0, K.splat(1, 4))", X.ravel()[1:], block=1)


@pytest.mark.parametrize("columns", [62, 132])
def test_rows_of_another_width_than_the_layouts(columns):
    with pytest.raises(KernelError, match="another width than the one given to row_layout"):
        run("layout.store(x, 0, layout.zeros(x))", np.zeros((2, columns), np.float32))


@pytest.mark.parametrize(
    ("statement", "block"),
    [
        *(("for row in layout.rows(16): x[row, 0] = 1", block) for block in (K.THREADS, 32, (32, 4), (16, 16))),
        ("layout.store(x, 0, layout.load(x, 1))", 16),
    ],
)
def test_another_block_than_the_layouts(statement, block):
    with pytest.raises(KernelError, match=r"another block than layout\.block"):
        run(statement, X.copy(), block)
    run(statement, X.copy(), SCOPE["layout"].block if "rows" in statement else 32)


def test_tensor_cores_on_a_card_without_them():
    with pytest.raises(RuntimeError, match="target sm_80"):
        product = "acc = K.fragment(16, 16, x); K.mma(acc, smem.full, smem.full); x[0, 0] = acc[0, 0]"
        run(product, compute_capability=(7, 5), sanitize=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: K.row_layout(-1, tk.float32), "columns: got -1"),
        (lambda: K.row_layout(8, complex), "dtype: got"),
        (lambda: K.SharedTile(16, 12, tk.float16), "columns: got 12 of float16, wanted a multiple of 16 bytes"),
        (lambda: K.SharedTile(0, 16, tk.float16), "wanted positive integers"),
        (lambda: K.SharedTile(16, 16, tk.float32, skew=8), "skew: got 8, wanted 16 or 32"),
        (lambda: K.Ring(1, K.SharedTile(8, 8, tk.float16)), "stages: got 1"),
        (lambda: K.Ring(2, (8, 8)), "wanted one or more of SharedTile"),
        (lambda: K.SharedStorage(a=3), "a: got 3"),
        (lambda: K.SharedStorage(nbytes=None), "nbytes: wanted another name"),
        (lambda: K.SharedStorage(a=None).union(a=None), "a: wanted a name that the storage does not have"),
        (lambda: K.inline_ptx("neg.f32 $0, $2;", float32(float32)), "text: got $2"),
        (lambda: K.inline_ptx("", int8(int8)), "signature: got int8"),
        (lambda: K.inline_ptx("", "f"), "signature: got 'f'"),
    ],
)
def test_a_mistake_on_the_host(make, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make()
