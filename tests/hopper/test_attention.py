import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.hopper.conftest import HOPPER
from tests.ops.test_long_attention import check, operands
from tests.support import assert_all_close, assert_close, leaves, normal, results_and_noise, values_and_gradients

slow = pytest.mark.slow
KERNELS = ["attention_forward_sm90", "attention_query_grad_sm90", "attention_key_value_grad_sm90"]
FAMILIES = "attention", "attention_grad"


def launches(profile):
    return [launch for launch in profile.launches if launch.name.endswith("_sm90")]


@pytest.mark.parametrize(
    ("dtype", "size", "window", "kind"),
    [
        (tk.bfloat16, 64, 150, None),
        pytest.param(tk.bfloat16, 64, None, None, marks=slow),
        pytest.param(tk.float16, 64, None, "shuffled", marks=slow),
        pytest.param(tk.float16, 128, None, None, marks=slow),
        pytest.param(tk.bfloat16, 128, 150, "rising", marks=slow),
    ],
    ids=str,
)
def test_values_and_gradients_with_grouped_heads_at_a_ragged_length(hopper, profile, dtype, size, window, kind):
    check(hopper, (2, 300, 330, 4, 2, size, size), dtype, window, kind)
    assert [launch.name for launch in launches(profile)] == KERNELS
    assert all(launch.grid == (5, 1, 1) and launch.counts.wavefront_ratio <= 1.1 for launch in launches(profile))


@settings(max_examples=10)
@given(
    lengths=st.tuples(*[st.integers(2, 20) | st.integers(120, 400)] * 2),
    heads=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    eighths=st.tuples(*[st.integers(1, 8)] * 2),
    window=st.integers(1, 500),
    kind=st.sampled_from([None, "rising", "scattered"]),
    causal=st.sampled_from([True, "last"]),
)
def test_any_problem(lengths, heads, eighths, window, kind, causal):
    with tk.tuning.use(attention="sm90", attention_grad="sm90"):
        sizes = 1, *lengths, heads[0] * heads[1], heads[1], 8 * eighths[0], 8 * eighths[1]
        check(HOPPER, sizes, tk.bfloat16, window, kind, causal)


@slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 200, 700, 3, 1, 128, 128), {"causal": False}),
        ((3, 400, 70, 1, 1, 72, 40), {"causal": "last"}),  # most queries see nothing
        ((1, 130, 400, 2, 2, 40, 128), {"causal": True}),  # most keys are never seen
        ((1, 260, 260, 2, 1, 128, 128), {"result": 1}),  # the gradient of the log-sum-exp
    ],
    ids=str,
)
def test_unequal_lengths_and_sizes(hopper, profile, sizes, options):
    check(hopper, sizes, tk.float16, **options)
    assert len(launches(profile)) == 3


def test_a_nan_stays_in_its_window_and_its_segment(hopper):
    q, k, v = operands(1, 300, 300, 1, 1, 64, 64, tk.bfloat16)
    k[0, 20, 0, 3], v[0, 120, 0, 63], v[0, 250, 0, 9] = np.nan, np.inf, np.nan
    ids, spoiled = (np.arange(300)[None] > 254).astype(int), np.r_[20:30, 120:130, 250:255]
    out, (q_grad, *_) = values_and_gradients(
        lambda *qkv: tk.ops.attention(*qkv, window=10, segment_ids=ids), leaves([q, k, v], hopper)
    )
    for found in out, q_grad:
        assert np.array_equal(np.nonzero(np.isnan(found.numpy().astype(float)).any((0, 2, 3)))[0], spoiled)


def test_huge_scores_cancel_exactly(hopper):
    q, k, v = (np.zeros((1, 2, 1, 64), tk.bfloat16) for _ in range(3))
    q[..., 0], k[0, :, 0, 0], v[0, :, 0, 0] = 3e7, [3e7, 1e7], [1, 2]
    out = tk.ops.attention(*(inputs := leaves([q, k, v], hopper)), window=5)
    out.backward(np.ones(out.shape, tk.bfloat16))
    assert out.numpy()[0, :, 0, 0].tolist() == [1, 1] and inputs[2].grad.numpy()[0, :, 0, 0].tolist() == [2, 0]


def test_hidden_tiles_are_skipped_and_the_bits_repeat(profile):
    def run(window):
        inputs = leaves(operands(1, 1024, 1024, 1, 1, 64, 64, tk.bfloat16), HOPPER)
        out, grads = values_and_gradients(lambda *qkv: tk.ops.attention(*qkv, window=window), inputs)
        return [out, *grads], np.array([launch.counts.flops for launch in launches(profile)[-3:]])

    (first, narrow), (second, _), (_, causal) = run(100), run(100), run(1024)
    products = np.array([2, 3, 4]) * 2 * 1024 * 1024 * 64
    assert (narrow < 0.45 * causal).all() and (causal < 0.62 * products).all() and (causal > 0.5 * products).all()
    for found, expected in zip(first, second, strict=True):
        assert_close(found, expected.numpy(), tolerance=0)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_either_pass_goes_with_the_portable_other(hopper, profile, family):
    with tk.tuning.use(**{family: "portable"}):
        check(hopper, (1, 200, 200, 2, 1, 64, 64), tk.bfloat16)
    assert len(launches(profile)) == (2 if family == "attention" else 1)


@slow
def test_the_fused_block_reads_packed_heads_in_place(hopper, profile):
    shapes = (2, 150, 128), (3, 2, 64, 128), (128, 128)
    arrays = [(normal(*shape) * (0.1 if index else 1)).astype(tk.bfloat16) for index, shape in enumerate(shapes)]

    def block(*inputs):
        return tk.ops.fused_attention(*inputs, causal=True, dropout_rate=0.0, attn_dropout_rate=0.0)

    expected, noise = results_and_noise(block, *arrays)
    out, grads = values_and_gradients(block, leaves(arrays, hopper))
    assert_all_close([out, *grads], expected, noise)
    assert set(KERNELS) <= set(profile.kernels)


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (tk.float32, 64, {}),
        (tk.float16, 60, {}),
        (tk.float16, 136, {}),
        (tk.float16, 64, {"dropout_rate": 0.1}),
        (tk.float16, 64, {"mask": np.ones(9, bool)}),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused_when_forced(dtype, size, options):
    inputs = leaves(operands(1, 9, 9, 1, 1, size, size, dtype), HOPPER)
    with tk.tuning.use(attention="sm90"), pytest.raises(ValueError, match="'sm90' was asked for, but does not support"):
        tk.ops.attention(*inputs, **options)
