"""The other tilings of the portable kernels: each is right at ragged sizes, fits its card, and spills nothing."""

import itertools

import numpy as np
import pytest

import toolkit as tk
from tests.ops.test_attention import check as check_attention
from tests.ops.test_matmul import check_product
from tests.support import assert_matches_reference, normal
from toolkit.devices import get_device
from toolkit.ops.matmul.tilings import shared_storage
from toolkit.ops.matmul.variants import FLOAT32_TILINGS, SM_75_TILINGS, TENSOR_CORE_TILINGS, gemm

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
@pytest.mark.parametrize(("tiling", "transposes"), list(zip(SM_75_TILINGS, FORMS[1:], strict=True)), ids=str)
def test_matmul_on_sm_75(tiling, transposes):
    test_matmul("sm_75", transposes, tiling, tk.float16)


@pytest.mark.parametrize("card", ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"])
def test_each_fits_the_cards_that_it_is_offered_on(card):
    target, everything = get_device(f"emulator:{card}").target, TILINGS + [(each, tk.float16) for each in SM_75_TILINGS]
    offered = [(tiling, dtype) for tiling, dtype in everything if gemm.variants[name_of(tiling)].runs_on(target)]
    assert len(offered) >= 2
    for (tiling, dtype), transposes in itertools.product(offered, itertools.product([False, True], repeat=2)):
        assert shared_storage(tiling, transposes, dtype, tk.float32).nbytes <= target.limits.shared_bytes_per_block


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


@pytest.mark.slow
@pytest.mark.parametrize(("card", "size", "forward"), [("sm_90a", 128, "64x32"), ("sm_80", 56, "64x64")])
def test_attention(card, size, forward):
    with tk.tuning.use(attention=forward, attention_grad="64x32"), tk.emulator.profile(sanitize=True) as profile:
        check_attention(f"emulator:{card}", (1, 140, 150, 2, 1, size), tk.float16, None, "last", 0.0)
    assert profile.kernels["attention_forward"].launches[0].grid[0] == 2 * 3
    assert_no_spills(profile)


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (256, tk.float16, {}),
        (64, tk.float32, {}),
        (64, tk.float16, {"window": 4}),
        (64, tk.float16, {"dropout_rate": 0.5}),
    ],
)
def test_what_attentions_tilings_leave_to_the_default(size, dtype, options):
    q = tk.tensor(np.zeros((1, 8, 1, size), dtype), device="emulator")
    with pytest.raises(ValueError, match="does not support this call"), tk.tuning.use(attention="64x32"):
        tk.ops.attention(q, q, q, **options)
