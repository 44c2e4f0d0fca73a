"""The other tilings of the portable kernels: each is right at ragged sizes, fits its card, and spills nothing."""

import numpy as np
import pytest

import toolkit as tk
from tests.ops.test_matmul import check_product
from tests.support import assert_matches_reference, normal
from toolkit.ops.matmul.variants import FLOAT32_TILINGS, TENSOR_CORE_TILINGS

FORMS = [(False, False), (False, True), (True, False)]
TILINGS = [(each, tk.float16) for each in TENSOR_CORE_TILINGS] + [(each, tk.float32) for each in FLOAT32_TILINGS]


def name_of(tiling):
    return "{}x{}x{}/{}".format(*tiling)


def assert_no_spills(profile):
    assert profile.launches
    assert {each.name: each.assembly.spills + each.assembly.stack for each in profile.launches} == dict.fromkeys(
        profile.kernels, 0
    )


def test_a_forced_tiling_decides_the_grid():
    with tk.tuning.use(matmul="128x64x64/3") as ran, tk.emulator.profile(sanitize=True) as profile:
        check_product("emulator", (1, 200, 72, 136), tk.float16)
    assert ran == {("matmul", "128x64x64/3"): 1}
    assert profile.kernels["matmul"].launches[0].grid == (2 * 3, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "transposes"), list(zip(["sm_80", "sm_89", "sm_90a"], FORMS, strict=True)), ids=str)
@pytest.mark.parametrize(("tiling", "dtype"), TILINGS, ids=str)
def test_matmul(card, transposes, tiling, dtype):
    with tk.tuning.use(matmul=name_of(tiling)), tk.emulator.profile(sanitize=True) as profile:
        check_product(f"emulator:{card}", (2, 200, 328, 136), dtype, transposes)
    assert_no_spills(profile)


@pytest.mark.slow
@pytest.mark.parametrize(("tiling", "dtype"), TILINGS[:2], ids=str)
def test_grouped_matmul(tiling, dtype):
    counts = np.array([130, 0, 70])
    forced = dict.fromkeys(["grouped_matmul", "grouped_matmul_weights_grad"], name_of(tiling))
    with tk.tuning.use(**forced) as ran, tk.emulator.profile(sanitize=True) as profile:
        assert_matches_reference(
            lambda x, weights: tk.ops.grouped_matmul(x, weights, counts),
            lambda x, weights: sum((x * (np.repeat([0, 1, 2], counts) == g)[:, None]) @ weights[g] for g in range(3)),
            normal(200, 72, dtype=dtype),
            normal(3, 72, 136, dtype=dtype),
            device="emulator",
        )
    assert sorted(ran.values()) == [1, 2]
    assert_no_spills(profile)
