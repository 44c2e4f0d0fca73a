"""What is particular to the CUDA kernels of matmul and attention: their paths, their resources and their counts."""

import re
from pathlib import Path

import numpy as np
import pytest

import toolkit as tk
from tests.ops import attention_reference
from tests.ops.machine_code import machine_code
from tests.ops.test_attention import check as check_attention
from tests.ops.test_attention import make_mask, operands
from tests.ops.test_grouped_matmul import check as check_grouped
from tests.ops.test_matmul import TRANSPOSES, check_product
from tests.support import FLOATS, assert_close, leaves, values_and_gradients
from toolkit import emulator
from toolkit.devices import device_problem
from toolkit.jit.limits import occupancy
from toolkit.jit.target import emulated_target
from toolkit.ops.attention.cuda import choose_tiling, shared_memory_budget

pytestmark = [
    pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's compiler"),
    # Tiles are chosen for a card, so `assert_lean` forbids spills on that card and not on the others.
    pytest.mark.may_spill,
]

SM_75, SM_80, SM_90 = CARDS = ["emulator:sm_75", "emulator:sm_80", "emulator:sm_90"]
ATTENTION = ["attention_forward", "attention_query_grad", "attention_key_value_grad"]
LARGE_TILES = (33, 200, 200, 136)  # enough blocks to choose large tiles, with an edge on every side


def launches(names, function, *args, **kwargs):
    """The launch of each named kernel that a call makes."""
    with emulator.profile() as profile:
        function(*args, **kwargs)
    return [profile.kernels[name].launches[0] for name in names]


def assert_lean(launch, dtype, card, allow_tf32=False):
    wanted = {
        tk.float16: {"m16n8k8.f16" if card == SM_75 else "m16n8k16.f16"},
        tk.bfloat16: set() if card == SM_75 else {"m16n8k16.bf16"},
        tk.float32: {"m16n8k8.tf32"} if allow_tf32 else set(),
        tk.float64: set(),
    }[dtype]
    assert set(map(".".join, re.findall(r"mma\.sync\.aligned\.(\w+)\.row\.col\.f32\.(\w+)", launch.ptx))) == wanted
    assert dtype.itemsize > 2 or ("ldmatrix" in launch.ptx) == bool(wanted)
    assert ("cp.async" in launch.ptx) == (card != SM_75)
    assert (".f64" in launch.ptx) == (dtype == tk.float64)
    assert ".local" not in launch.ptx
    assert (launch.assembly.spills, launch.assembly.stack) == (0, 0)
    assert launch.counts.wavefront_ratio <= 1.1


@pytest.mark.parametrize(
    ("card", "dtype", "transposes"),
    [
        (SM_90, tk.float16, (False, False)),
        (SM_90, tk.float16, (True, True)),
        (SM_80, tk.bfloat16, (False, True)),
        (SM_80, tk.float32, (True, False)),
        (SM_75, tk.bfloat16, (False, False)),
        (SM_75, tk.float16, (False, True)),
    ],
    ids=str,
)
def test_matmul_on_large_tiles(card, dtype, transposes):
    (launch,) = launches(["matmul"], check_product, card, LARGE_TILES, dtype, transposes)
    assert launch.grid[0] < 33 * 4 * 3  # the count of 64x64 tiles
    assert_lean(launch, dtype, card)


@pytest.mark.parametrize("dtype", [tk.float16, tk.float32], ids=str)
def test_a_long_depth_is_split_without_float_atomics(dtype):
    (merged,) = launches(["matmul"], check_product, SM_80, (2, 3, 2100, 70), dtype)
    product, total = launches(["matmul", "add_splits"], check_product, SM_80, (1, 3, 5200, 70), dtype)
    assert merged.grid[1] == 4 and product.grid[1] >= 9
    assert re.findall(r"\s(?:atom|red)\.(?:global\.)?(\w+\.\w+) ", merged.ptx + product.ptx + total.ptx) == ["inc.u32"]


def assert_attention_is_lean(card, dtype, size, kind=None, rate=0.0):
    mask = make_mask(kind, (1, 1, 140, 150), dtype)
    for launch in launches(ATTENTION, check_attention, card, (1, 140, 150, 2, 1, size), dtype, mask, "last", rate):
        assert_lean(launch, dtype, card)


@pytest.mark.parametrize(
    "case",
    [
        (SM_90, tk.float16, 64),
        (SM_90, tk.float16, 128),
        (SM_80, tk.float16, 64, "boolean", 0.2),
        (SM_75, tk.float16, 24),
    ],
    ids=str,
)
def test_attention(case):
    assert_attention_is_lean(*case)


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("kind", [None, "boolean", "additive"])
@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_attention_everywhere(card, dtype, size, kind, rate):
    assert_attention_is_lean(card, dtype, size, kind, rate)


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_matmul_everywhere(card, dtype, transposes):
    for sizes in LARGE_TILES, (1, 40, 1100, 72):
        assert_lean(*launches(["matmul"], check_product, card, sizes, dtype, transposes), dtype, card)


def test_the_t4s_instruction_is_emulated_as_cute_lays_it_out():
    ptx = (Path(__file__).parents[2] / "data" / "ptx" / "cute_sm75_matmul.ptx").read_text()
    assert "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32" in ptx and "ldmatrix" in ptx
    a, b = (np.random.default_rng(rows).integers(-9, 10, (rows, 32)).astype(np.float16) for rows in (32, 16))
    c = np.full((32, 16), np.nan, np.float32)
    emulator.launch(ptx, 1, 32, c, a, b, compute_capability=(7, 5))
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)


def test_on_the_t4_two_blocks_fit_and_each_loads_ahead_of_its_products():
    (product,) = launches(["matmul"], check_product, SM_75, LARGE_TILES, tk.float16, (False, True))
    attention = launches(ATTENTION, check_attention, SM_75, (1, 140, 150, 2, 1, 64), tk.float16, None, "last")
    for launch in product, *attention:
        assert occupancy(128, launch.assembly.registers, launch.shared_bytes, (7, 5)) >= 2 * 4 / 32
        before, found, _ = machine_code(launch).partition("HMMA.1688.F32 ")
        assert found and re.findall(r"\b(?:LDG|STS)\S*\.128", before)[-1].startswith("LDG")


@pytest.mark.slow
def test_the_t4_splits_a_long_depth_in_tiles_of_which_two_fit():
    (launch,) = launches(["matmul"], check_product, SM_75, (1, 384, 4700, 384), tk.float16)
    assert launch.grid[1] > 1 and launch.shared_bytes <= 32 * 1024


@pytest.mark.slow
def test_grouped_products_and_decoding_use_the_t4s_tensor_cores():
    with emulator.profile() as profile:
        check_grouped(SM_75, [70, 0, 3, 129], 33, 65, tk.float16)
        q, k, v = operands(1, 1, 300, 4, 2, 64, tk.float16)
        out = tk.ops.attention(*(tk.tensor(x, device=SM_75) for x in (q, k, v)))
    assert_close(out, attention_reference.attention(q, k, v, device=SM_75))
    for name in "grouped_matmul", "grouped_matmul_weights_grad", "attention_decode":
        assert_lean(profile.kernels[name].launches[0], tk.float16, SM_75)


def test_causal_tiles_are_skipped():
    def work(causal):
        inputs = leaves(operands(1, 1024, 1024, 1, 1, 64, tk.float16), SM_90)
        call = values_and_gradients, lambda *qkv: tk.ops.attention(*qkv, causal=causal), inputs
        return np.array([launch.counts.flops for launch in launches(ATTENTION, *call)])

    assert (work(causal=True) < 0.6 * work(causal=False)).all()


def test_hidden_keys_and_values_may_hold_anything_on_tensor_cores():
    def results(padding):
        q, k, v = operands(1, 70, 150, 2, 1, 64, tk.float16)
        k[:, 90:] = v[:, 90:] = padding
        tk.seed(0)
        inputs, mask = leaves([q, k, v], SM_80), np.arange(150) < 90
        out, grads = values_and_gradients(lambda *qkv: tk.ops.attention(*qkv, mask, dropout_rate=0.2), inputs)
        return [out, *grads]

    for garbage, clean in zip(results(np.resize([np.nan, np.inf, -np.inf], 64)), results(0), strict=True):
        assert_close(garbage, clean, tolerance=0)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("allow_tf32", [False, True])
def test_every_head_size_has_a_tiling_or_a_clear_error(capability, dtype, is_backward, allow_tf32):
    for size in range(1, 257):
        if capability == (7, 5) and dtype == tk.float64 and size > 128:
            with pytest.raises(ValueError, match=f"q: got float64 with head size {size}, wanted at most 128"):
                choose_tiling(dtype, size, emulated_target(capability), is_backward, is_plain=True)
        else:
            tiling, needed = choose_tiling(dtype, size, emulated_target(capability), is_backward, True, allow_tf32)
            assert size <= tiling.size and needed <= shared_memory_budget(emulated_target(capability))
