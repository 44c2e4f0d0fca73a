import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.devices.fake_gpu import fake_gpu
from tests.hopper.conftest import HOPPER
from tests.ops import test_epilogue, test_grouped_matmul, test_linear_cross_entropy
from tests.ops.test_matmul import TRANSPOSES, check_product
from tests.support import assert_close, leaves, normal, values_and_gradients
from toolkit.ops.matmul.sm90.plain import choose_tiles

slow = pytest.mark.slow
WIDE, NARROW = "sm90 128x256", "sm90 128x128"
RAGGED = 2, 300, 328, 264  # batch, rows, depth, columns


def names(profile):
    return [launch.name for launch in profile.launches if "matmul" in launch.name or "splits" in launch.name]


@pytest.mark.parametrize(
    ("variant", "dtype", "transposes"),
    [
        (WIDE, tk.bfloat16, (False, False)),
        (NARROW, tk.float16, (True, True)),
        *[pytest.param(WIDE, tk.float16, each, marks=slow) for each in TRANSPOSES],
        *[pytest.param(NARROW, tk.bfloat16, each, marks=slow) for each in TRANSPOSES[:3]],
    ],
    ids=str,
)
def test_each_form_at_a_ragged_size(hopper, profile, variant, dtype, transposes):
    with tk.tuning.use(matmul=variant):
        check_product(hopper, RAGGED, dtype, transposes)
    (launch,) = profile.kernels["matmul_sm90"].launches
    assert launch.grid == (5, 1, 1) and launch.counts.wavefront_ratio <= 1.1 and launch.counts.wide_share >= 0.9


@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(1, 300), st.integers(1, 700), st.integers(1, 70), st.booleans())
def test_any_size(batch, rows, depth, eighths, has_bias):
    with tk.tuning.use(matmul=WIDE):
        check_product(HOPPER, (batch, rows, depth, 8 * eighths), tk.bfloat16, has_bias=has_bias)


@slow
@pytest.mark.parametrize("columns", [1, 70, 259])
def test_rows_that_are_no_multiple_of_16_bytes(hopper, profile, columns):
    check_product(hopper, (2, 131, 77, columns), tk.bfloat16)
    assert names(profile) == ["matmul_sm90"]


def test_a_long_depth_is_split_in_one_launch_and_repeats_bit_for_bit(profile):
    assert choose_tiles((1, 130, 264), 4104, 132, (256,))[1] > 1
    with tk.tuning.use(matmul=WIDE):
        check_product(HOPPER, (1, 130, 4104, 264), tk.bfloat16)
        a, b = leaves([normal(130, 4104, dtype=tk.bfloat16), normal(4104, 264, dtype=tk.bfloat16)], HOPPER)
        assert_close(a @ b, (a @ b).numpy(), tolerance=0)
    assert names(profile) == ["matmul_sm90"] * 3 and profile.launches[0].grid[0] > 4


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "expected"),
    [(8192, 8192, 8192, (256, 1)), (16384, 128, 768, (128, 1)), (128, 128, 64, (128, 1))],
)
def test_tiles_are_wide_and_whole_unless_that_wastes_the_card(rows, columns, depth, expected):
    assert choose_tiles((1, rows, columns), depth, 132, (256, 128)) == expected


@pytest.mark.parametrize("sizes", [(768, 768), (768, 2304), (768, 3072)], ids=str)
def test_a_weight_gradient_of_gpt2_keeps_most_of_the_card_busy(sizes):
    width, splits = choose_tiles((1, *sizes), 8192, 132, (256, 128))
    jobs = sizes[0] // 128 * sizes[1] // width * splits
    assert jobs / (-(-jobs // 132) * 132) >= 0.8


@pytest.mark.parametrize(("dtype", "sizes"), [(tk.float32, (1, 9, 9, 9)), (tk.float16, (2, 7, 0, 8))], ids=str)
def test_what_it_cannot_do_goes_to_the_portable_kernel(dtype, sizes):
    with tk.tuning.use() as ran:
        check_product(HOPPER, sizes, dtype)
    assert ran == {("matmul", "portable"): 1}


@slow
@pytest.mark.parametrize("variant", [WIDE, NARROW])
def test_a_feed_forward_layer_is_six_products_with_their_epilogues(hopper, profile, variant):
    with tk.tuning.use(matmul=variant):
        test_epilogue.test_a_feed_forward_layer(hopper, (300, 264, 328), tk.bfloat16, is_gated=False)
    assert [launch.name for launch in profile.launches] == ["matmul_sm90"] * 6


def test_a_gated_layer_with_odd_rows(hopper):
    test_epilogue.test_a_feed_forward_layer(hopper, (70, 40, 33), tk.float16, is_gated=True)


@slow
@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize("sizes", [(2, 264, 100, 328), (1, 200, 4104, 264), (1, 72, 100, 264)], ids=str)
def test_the_sums_of_an_operand(sizes, summed):
    with tk.tuning.use(matmul=WIDE):
        test_epilogue.test_the_sums_of_an_operand(HOPPER, sizes, tk.bfloat16, summed)


@slow
def test_a_product_may_be_wider_than_its_operands(hopper, profile):
    test_linear_cross_entropy.check(hopper, tk.bfloat16)
    assert set(names(profile)) == {"matmul_sm90"}


def test_a_grouped_product_and_its_gradients(hopper, profile):
    test_grouped_matmul.check(hopper, [0, 130, 0, 0, 1, 64, 63, 2, 0], 136, 136, tk.bfloat16, spare=70)
    assert names(profile) == ["matmul_sm90"] * 4


@slow
@pytest.mark.parametrize(
    ("counts", "depth", "columns"),
    [([5], 33, 65), ([0, 0], 8, 8), ([1] * 40, 40, 72), ([200, 0, 257], 72, 264)],
    ids=str,
)
def test_other_groups(hopper, counts, depth, columns):
    test_grouped_matmul.check(hopper, counts, depth, columns, tk.float16, spare=3)


def test_a_nan_stays_in_its_group(hopper):
    x, weights, grad = (normal(*shape, dtype=tk.bfloat16) for shape in [(9, 136), (3, 136, 136), (9, 136)])
    x[4] = weights[2] = x[8] = grad[4] = grad[8] = np.nan
    inputs = leaves([x, weights, np.array([4, 4, 0])], hopper)
    out = tk.ops.grouped_matmul(*inputs)
    out.backward(grad)
    assert np.isnan(out.numpy().astype(float)).any(1).tolist() == [index == 4 for index in range(9)]
    assert np.isnan(inputs[1].grad.numpy().astype(float)).any((1, 2)).tolist() == [False, True, False]


@slow
def test_experts_and_tokens_on_a_mesh(hopper):
    mesh, counts = tk.Mesh({"ep": 2}), np.array([30, 0, 140, 9])
    x, weights = normal(179, 72, dtype=tk.float16), normal(4, 72, 136, dtype=tk.float16)
    whole = values_and_gradients(tk.ops.grouped_matmul, leaves([x, weights, counts], hopper))
    split = tk.shard(weights, mesh, [tk.Shard(0)], hopper, requires_grad=True)
    out, grads = values_and_gradients(tk.ops.grouped_matmul, [*leaves([x], hopper), split, *leaves([counts], hopper)])
    for found, expected in zip([out, *grads[:2]], [whole[0], *whole[1][:2]], strict=True):
        assert_close(found, expected.numpy(), tolerance=0)


def test_on_cuda_the_driver_encodes_the_maps_and_a_graph_holds_them():
    a, b = normal(200, 136, dtype=tk.bfloat16), normal(136, 264, dtype=tk.bfloat16)
    with fake_gpu(architecture="sm_90") as gpu, tk.tuning.use(matmul=WIDE), tk.no_grad():
        product = tk.to_static(lambda a, b: a @ b, cuda_graph=True)
        for factor in 1, 2, 4:
            operands = (tk.tensor(each, device="cuda") for each in ((a * factor).astype(a.dtype), b))
            assert_close(product(*operands), Bounded(a) @ b * factor)
        hopper_launches = [each for each in gpu.launches if "wgmma" in each.module.ptx]
        assert gpu.graph_launches and [len(each) for each in hopper_launches[-1].parameters[:2]] == [128, 128]
