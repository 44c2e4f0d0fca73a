"""Block sizes follow the processor's caches, and the kernels are right for any."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.simd.caches import KIB, Blocks, Caches, blocks_for_caches, read_caches

TINY, HUGE = Caches(KIB, 4 * KIB), Caches(1 << 22, 1 << 30)
SMALLEST, LARGEST = Blocks(128, 48, 512, 128), Blocks(256, 96, 2048, 256)


def describe(folder, *caches):
    for index, values in enumerate(caches):
        (folder / f"index{index}").mkdir()
        for name, value in zip(("level", "type", "size", "shared_cpu_map"), values, strict=False):
            (folder / f"index{index}" / name).write_text(f"{value}\n")
    return folder


def test_a_core_with_two_threads(tmp_path):
    pair = "00000001,00000001"
    levels = (1, "Data", "48K", pair), (1, "Instruction", "32K", pair), (2, "Unified", "2048K", pair)
    assert read_caches(describe(tmp_path, *levels, (3, "Unified", "107520K", "ff"))) == Caches(48 * KIB, 1024 * KIB)


@pytest.mark.parametrize("second", [(2, "Unified"), (2, "Unified", "", "1"), (2, "Unified", "0K", "1")], ids=str)
def test_a_level_that_the_system_does_not_describe_gets_the_default(tmp_path, second):
    assert read_caches(tmp_path / "absent") == Caches(32 * KIB, 1024 * KIB)
    assert read_caches(describe(tmp_path, (1, "Data", "64K", "1"), second)) == Caches(64 * KIB, 1024 * KIB)


@pytest.mark.parametrize(
    ("caches", "blocks"),
    [
        (TINY, SMALLEST),
        (Caches(32 * KIB, 256 * KIB), Blocks(256, 48, 512, 128)),
        (Caches(), Blocks(256, 96, 1024, 256)),
        (Caches(48 * KIB, 2048 * KIB), Blocks(256, 96, 2048, 256)),
        (HUGE, LARGEST),
    ],
    ids=str,
)
def test_blocks(caches, blocks):
    assert blocks_for_caches(caches) == blocks


@given(st.integers(0, 1 << 18), st.integers(0, 1 << 24))
def test_any_blocks_are_whole_tiles_and_panels(first, second):
    blocks = blocks_for_caches(Caches(first, second))
    assert (blocks.depth % 16, blocks.strip_rows % 6, blocks.columns % 64, blocks.queries // 2 % 64) == (0, 0, 0, 0)
    assert all(least <= size <= most for least, size, most in zip(SMALLEST, blocks, LARGEST, strict=True))


SCRIPT = """
import sys
import numpy as np
from toolkit.simd import caches
assert "toolkit.simd.tiles" not in sys.modules
caches.BLOCKS = caches.blocks_for_caches(caches.Caches(*map(int, sys.argv[1:])))
import toolkit as tk
from tests.ops import test_attention, test_grouped_matmul, test_matmul
for transposes in test_matmul.TRANSPOSES:
    test_matmul.check_product("cpu", (1, 203, 600, 2100), transposes=transposes)
test_grouped_matmul.check("cpu", [0, 600, 2, 50], 530, 520)
test_attention.check("cpu", (1, 300, 330, 2, 1, 40), causal="last", rate=0.1)
# A pass of the depth is summed apart. The first loses its ones beside 2^24, so the result tells how deep it was.
a = np.ones((8, 1024), np.float32)
a[:, 0] = 2**24
print(1024 + 2**24 - int((tk.tensor(a, device="cpu") @ np.ones((1024, 8), np.float32)).numpy()[0, 0]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("caches", "depth"), [(TINY, 128), (HUGE, 256)], ids=["tiny", "huge"])
def test_kernels_for_other_caches_are_right_and_do_not_come_from_this_ones_cache(caches, depth):
    command = [sys.executable, "-c", SCRIPT, *map(str, caches)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) == depth
