"""The manual's Hopper matmul, what the sanitizer says when a line is missing from it, and mistakes in types."""

import re
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import toolkit as tk
from tests.bounded import Bounded
from tests.support import assert_close, normal
from toolkit import kernel as K
from toolkit.emulator import KernelError, launch

sm90 = K.sm90
slow = pytest.mark.slow
TEXT = (Path(__file__).parents[2] / "docs" / "hopper.md").read_text("utf-8")
(EXAMPLE,) = re.findall(r"^```python\n(.*?)^```", TEXT, re.MULTILINE | re.DOTALL)


def run_example(old="", new=""):
    assert old in EXAMPLE
    namespace = {"__name__": "manual"}
    exec(compile(EXAMPLE.replace(old, new), "manual.py", "exec"), namespace)
    return namespace


def test_the_manuals_matmul():
    manual = run_example()
    assert_close(manual["c"], Bounded(manual["a"]) @ manual["b"])
    (record,) = manual["profile"].launches
    assert record.counts.wavefront_ratio == 1 and record.counts.wide_share == 1 and record.assembly.spills == 0


def test_every_name_is_in_the_manual():
    assert [name for name in sm90.__all__ if f"`{name}" not in TEXT] == []


@pytest.mark.parametrize(
    ("missing", "blamed", "cause"),
    [
        ("sm90.wgmma_wait(0, acc)", "sm90.tma_load(", "wgmma"),
        ("smem.ring.release(step)", "smem.ring.", "deadlock"),
        pytest.param("smem.ring.wait(step)", "sm90.wgmma(", "never written", marks=slow),
        pytest.param("sm90.fence_proxy_async()", "sm90.tma_store(", "fence.proxy.async", marks=slow),
        pytest.param("sm90.named_barrier(1, sm90.WARPGROUP_SIZE)", "sm90.", "shared", marks=slow),
        pytest.param("sm90.tma_store_wait()", "sm90.tma_store(", "wait", marks=slow),
        pytest.param("sm90.tma_load(b_tile, b, (step * DEPTH, column), barrier)", "smem.ring.", "bytes", marks=slow),
    ],
)
def test_a_missing_line_is_caught(missing, blamed, cause):
    with pytest.raises(KernelError, match=re.escape(cause)) as caught:
        run_example(missing, "pass")
    lines = [EXAMPLE.splitlines()[int(number) - 1] for number in re.findall(r"manual\.py\D+(\d+)", str(caught.value))]
    assert any(blamed in line for line in lines), caught.value


@slow
def test_the_assemblers_remarks_are_kept():
    @cuda.jit(launch_bounds=128)  # with no count of blocks, the assembler cannot know the registers to share
    def kernel(x):
        sm90.setmaxnreg_dec(24)
        x[0] = 1

    (record,) = launch(kernel, 1, 128, np.zeros(1), compute_capability=(9, 0, "a")).launches
    (remark,) = record.assembly.remarks
    assert "C75" in remark and "setmaxnreg" in remark


def test_another_card_is_refused_by_name():
    with pytest.raises((KernelError, RuntimeError), match="sm_90"):
        run_example('(9, 0, "a")', "(8, 0)")


HALF = sm90.SwizzledTile(64, 128, tk.float16)
SMEM = K.SharedStorage(
    padded=K.SharedTile(16, 64, tk.float16), tile=HALF, other=HALF.T, ring=sm90.Pipeline(2, HALF, consumers=4)
)
MISTAKES = {
    "sm90.tma_load(smem.tile, view, (0,), smem.ring.acquire(0))": "wanted a tuple with an integer for each axis",
    "sm90.tma_load(smem.tile, view, (0, n / 2), smem.ring.acquire(0))": "index[1]: got float64",
    "sm90.tma_load(smem.tile, view, (0, 0), n)": "wanted the result of a Pipeline's `acquire`",
    "sm90.tma_load(smem.tile, x, (0, 0), smem.ring.acquire(0))": "wanted a shared tile and a TensorMap",
    "sm90.tma_store(view, (0, 0), smem.tile.subtile(0, 0, 32, 64))": "wanted a box of 32 x 64, and swizzle 128",
    "sm90.tma_store(view, (0, 0), smem.padded)": "whose rows are padded",
    "smem.tile.subtile(4, 0, 8, 64)": "in whole pieces of 8 x 64",
    "smem.other.subtile(0, 0, 32, 64)": "in whole pieces of 64 x 8",
    "smem.tile.subtile(0, 0, 8, 128).elements": "whose panels do not touch",
    "sm90.wgmma(K.fragment(64, 64, x), smem.tile, smem.other)": "acc: got Fragment(64 x 64 float32), wanted",
    "sm90.wgmma(K.fragment(16, 128, x), smem.tile, smem.tile)": "wanted shapes [m, n] += [m, k] @ [k, n]",
    "sm90.wgmma(K.fragment(16, 128, x), smem.other, smem.tile)": "the warpgroup's 64 rows of a",
    "sm90.wgmma(K.fragment(16, 128, x), smem.padded, smem.tile)": "wanted a SwizzledTile or a fragment",
    "sm90.wgmma(K.fragment(16, 64, x), smem.tile, smem.other, n > 0)": "accumulate: got a run-time bool",
    "sm90.wgmma_wait(n)": "pending: got a run-time int64",
    "sm90.stmatrix(smem.tile, K.fragment(16, 128, x))": "wanted whole squares of 16 x 16",
    "sm90.stmatrix(smem.padded, K.fragment(16, 64, x), 16)": "from column 16",
    "sm90.named_barrier(0, 128)": "number: got 0, wanted 1 to 15",
    "sm90.named_barrier(1, 100)": "threads: got 100",
    "sm90.setmaxnreg_inc(100)": "registers: got 100",
    "K.mma(K.fragment(64, 64, x), smem.tile, smem.other)": "wanted a fragment, a shared tile",
}


@pytest.mark.parametrize("statement", MISTAKES)
def test_a_mistake_in_a_kernel(statement):
    scope, x = {"K": K, "sm90": sm90, "smem": SMEM}, np.zeros((64, 128), np.float16)
    exec(compile(f"def kernel(x, view, n):\n    {statement}", "mistake.py", "exec"), scope)
    with pytest.raises(TypeError, match=rf"mistake.py, line 2, in kernel: .*{re.escape(MISTAKES[statement])}"):
        launch(cuda.jit(scope["kernel"]), 1, 128, x, sm90.TensorMap(x, HALF.box), 4, compute_capability=(9, 0, "a"))


X = normal(16, 64, dtype=tk.float16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sm90.SwizzledTile(64, 32, tk.float16), "wanted multiples of 8 and 64"),
        (lambda: sm90.SwizzledTile(64, 64, tk.float32), "dtype: got float32"),
        (lambda: sm90.Pipeline(0, HALF, consumers=4), "stages: got 0"),
        (lambda: sm90.Pipeline(2, HALF, consumers=128), "consumers: got 128, wanted an integer from 1 to 32"),
        (lambda: sm90.Pipeline(2, consumers=4), "wanted one or more of SwizzledTile"),
        (lambda: K.Ring(2, HALF), "wanted one or more of SharedTile"),
        (lambda: sm90.TensorMap(X.T, (8, 8)), "wanted a C-contiguous one"),
        (lambda: sm90.TensorMap(X[:0], (8, 8)), "none of them empty"),
        (lambda: sm90.TensorMap(X, (300, 64)), "box: got (300, 64)"),
        (lambda: sm90.TensorMap(X, (8, 128)), "box: got rows of 256 bytes"),
        (lambda: sm90.TensorMap(X, (8, 4)), "box: got rows of 8 bytes"),
        (lambda: sm90.TensorMap(X, (8, 8), swizzle=16), "swizzle: got 16"),
        (lambda: sm90.TensorMap(X[:, :60].copy(), (8, 8)), "`tk.kernel.pad_rows` makes a padded copy"),
        (lambda: sm90.TensorMap(X, (8, 8), start=4), "start: got 4"),
        (lambda: sm90.TensorMap(X, (8, 8), start=8), "reaches element 1031"),
    ],
)
def test_a_mistake_on_the_host(make, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make()
