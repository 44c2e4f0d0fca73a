import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.ops.references import layer_norm
from tests.paddle_cases import ask, assert_matches_paddle, load_cases
from tests.support import (
    FLOATS,
    assert_close,
    assert_matches_reference,
    assert_sharding_changes_nothing,
    leaves,
    normal,
)
from toolkit.ops.views.op import broadcast_to


def reference(x, scale, bias, out_grad, epsilon=1e-5):
    """For [rows, columns]: out, mean and variance, then the gradients of x, scale and bias."""
    inputs = [Bounded(array, requires_grad=True) for array in (x, scale, bias)]
    results = layer_norm(*inputs, epsilon)
    results[0].backward(out_grad)
    return *results, *(each.grad for each in inputs)


def check(device, shape, dtype=tk.float32, parameter_dtype=None, axis=-1):
    columns = int(np.prod(shape[axis:]))
    x, out_grad = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1)
    scale, bias = (normal(columns, dtype=parameter_dtype or dtype, seed=seed) for seed in (2, 3))
    inputs = leaves([x, scale, bias], device)
    out, mean, variance = tk.ops.layer_norm(*inputs, begin_norm_axis=axis, return_stats=True)
    out.backward(out_grad)
    assert mean.shape == variance.shape == shape[:axis]
    assert (out.dtype, mean.dtype) == (dtype, tk.float64 if dtype == tk.float64 else tk.float32)
    wanted = reference(x.reshape(-1, columns), scale, bias, out_grad.reshape(-1, columns))
    for actual, expected in zip([out, mean, variance, *(each.grad for each in inputs)], wanted, strict=True):
        assert_close(actual, expected.reshape(actual.shape))


def plain(x, device):
    """Scale 1 and bias 0, given as tensors so that the other tests' kernels serve."""
    x = np.float32(x)
    return leaves([x, np.ones(x.shape[-1], x.dtype), np.zeros(x.shape[-1], x.dtype)], device)


# A warp or a block a row, with and without packs; 65,536 is too wide for registers.
@pytest.mark.parametrize("shape", [(3, 1), (11, 33), (3, 1025), (70, 1536), (2, 65536), (65536, 4)], ids=str)
def test_any_width(device, shape):
    check(device, shape)


@pytest.mark.parametrize(
    ("columns", "dtype", "parameter_dtype"), [(768, tk.bfloat16, tk.float32), (40, tk.float64, None)], ids=str
)
def test_other_dtypes(device, columns, dtype, parameter_dtype):
    check(device, (2, 19, columns), dtype, parameter_dtype)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
@pytest.mark.parametrize("dtype", [tk.bfloat16, pytest.param(tk.float32, marks=pytest.mark.slow)], ids=str)
def test_traffic_is_near_the_least_at_gpt2_size(device, dtype):
    x, scale = (tk.tensor(array, device=device) for array in (normal(1024, 768, dtype=dtype), normal(768)))
    with tk.emulator.profile() as forward:
        out, mean, variance = tk.ops.layer_norm(x, scale, scale, return_stats=True)
    with tk.emulator.profile() as backward:
        tk.ops.layer_norm_grad(x, scale, scale, mean, variance, out)
    for profile, passes in ((forward, 2), (backward, 3)):
        assert 1 <= profile.counts.global_bytes / (passes * x.size * dtype.itemsize) <= 1.15
        assert profile.counts.wide_share >= 0.9
        assert profile.counts.wavefront_ratio <= 1 and len(profile.launches) == 1


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
@pytest.mark.parametrize(
    "rows", [17 * 32, pytest.param(257 * 32, marks=pytest.mark.slow), pytest.param(132_000, marks=pytest.mark.slow)]
)
def test_the_blocks_sums_meet_in_a_tree_of_any_height(device, rows):
    for _ in range(2):  # the first launch must leave its counters clear
        check(device, (rows, 64), tk.float32, tk.float32)


def test_gradients_are_bitwise_repeatable(device):
    def gradients():
        inputs = leaves([normal(3000, 64), normal(64), normal(64)], device)
        tk.ops.layer_norm(*inputs).backward(normal(3000, 64, seed=1))
        return [each.grad.numpy().tobytes() for each in inputs]

    assert gradients() == gradients()


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_an_input_that_32_bits_cannot_index_is_refused(device):
    with pytest.raises(ValueError, match="at most 2,147,483,647"):
        tk.ops.layer_norm(broadcast_to(tk.tensor([1], tk.float16, device), (524289, 4096)))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1, 255, 256, 257, 1024, 1032, 2049, 4096, 8192, 8200, 65537])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_layout_in_every_dtype(device, columns, dtype):
    check(device, (67, columns), dtype)


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_begin_norm_axis(device, axis):
    check(device, (2, 3, 8), axis=axis)


@given(rows=st.integers(1, 300), columns=st.integers(3, 150), dtype=st.sampled_from(FLOATS))
def test_random_shapes_on_the_cpu(rows, columns, dtype):
    check("cpu", (rows, columns), dtype)


def test_a_large_output_is_streamed():
    check("cpu", (4100, 1024))


def test_a_narrow_float64_row(device):
    arrays = [normal(3, 6, dtype=tk.float64), normal(6, dtype=tk.float64), normal(6, dtype=tk.float64, seed=1)]
    assert_matches_reference(tk.ops.layer_norm, lambda *each: layer_norm(*each)[0], *arrays, device=device)


@pytest.mark.parametrize("given_parameter", [None, "scale", pytest.param("bias", marks=pytest.mark.slow)])
def test_scale_and_bias_are_optional(device, given_parameter):
    x, out_grad = (tk.tensor(normal(9, 8, seed=seed), tk.float16, device) for seed in (0, 1))
    parameter = normal(8, dtype=tk.float16)
    scale, bias = (parameter if name == given_parameter else None for name in ("scale", "bias"))
    out, mean, variance = tk.ops.layer_norm(x, scale, bias, epsilon=0.1, return_stats=True)
    grads = tk.ops.layer_norm_grad(x, scale, bias, mean, variance, out_grad, epsilon=0.1)
    parameters = np.ones(8) if scale is None else scale, np.zeros(8) if bias is None else bias
    wanted = reference(x.numpy(), *parameters, out_grad.numpy(), 0.1)
    assert_close(out, wanted[0])
    assert [grad is None for grad in grads] == [False, scale is None, bias is None]
    for grad, expected in zip(grads, wanted[3:], strict=True):
        if grad is not None:
            assert_close(grad, expected)


@pytest.mark.parametrize("dtype", [tk.float32, pytest.param(tk.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_fast_ln_keeps_invvar_and_gives_the_dtype_of_scale(device, dtype):
    arrays, y_grad = [normal(5, 16, dtype=dtype), normal(16), normal(16, seed=1)], normal(5, 16, seed=2)
    x, scale, bias = inputs = leaves(arrays, device)
    y, mean, invvar = tk.ops.fast_ln(x, scale, bias, 0.01)
    y.backward(y_grad)
    out, wanted_mean, variance, *grads = reference(*arrays, y_grad, 0.01)
    assert y.dtype == tk.float32
    actual = [y, mean, invvar, *(each.grad for each in inputs), *tk.ops.fast_ln_grad(x, scale, mean, invvar, y_grad)]
    for each, expected in zip(actual, [out, wanted_mean, (variance + 0.01) ** -0.5, *grads, *grads], strict=True):
        assert_close(each, expected)


def test_fast_ln_widens_to_the_dtype_of_scale():
    assert tk.ops.fast_ln(normal(2, 4, dtype=tk.float16), normal(4), normal(4))[0].dtype == tk.float32


@pytest.mark.parametrize(
    ("row", "dtype", "expected"),
    [
        ([40000, 40001, 40002, 40003], tk.float32, [-1.341635, -0.447212, 0.447212, 1.341635]),
        ([-300, 300, -300, 300] * 2, tk.float16, [-1, 1, -1, 1] * 2),
        ([1, 2, 6], tk.float32, [-0.925819, -0.462910, 1.388729]),
    ],
    ids=["large mean", "squares overflow", "odd width"],
)
def test_hard_rows(device, row, dtype, expected):
    inputs = plain([row], device) if dtype == tk.float32 else [tk.tensor([row], dtype, device)]
    assert_close(tk.ops.layer_norm(*inputs), [expected])


@pytest.mark.parametrize("row", [[1234] * 256, [1000.1] * 7, [1000.1] * 1025], ids=len)
def test_a_constant_row_gives_exact_zeros(device, row):
    assert tk.ops.layer_norm(*plain([row], device)).tolist() == [[0] * len(row)]


def test_the_gradient_of_a_constant_row(device):
    inputs = plain([[5, 5, 5, 5]], device)
    tk.ops.layer_norm(*inputs).backward([[1, 0, 0, 0]])
    assert_close(inputs[0].grad, [[237.171, -79.057, -79.057, -79.057]])


def test_a_nan_stays_in_its_row(device):
    out = tk.ops.layer_norm(*plain([[1, 2, 6], [0, np.nan, 0], [1, 2, 6]], device)).numpy()
    assert np.isnan(out).tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_no_rows_give_zero_gradients_and_no_launch(device):
    x, scale, bias = plain(np.zeros((0, 4)), device)
    with tk.emulator.profile() as profile:
        out = tk.ops.layer_norm(x, scale, bias)
        out.backward(np.zeros((0, 4)))
    assert (out.shape, scale.grad.tolist(), bias.grad.tolist()) == ((0, 4), [0] * 4, [0] * 4)
    assert not [name for name in profile.kernels if "layer_norm" in name]


def test_strided_and_broadcast_inputs(device):
    x, out_grad = normal(16, 5).T[:, ::2], np.broadcast_to(normal(8), (5, 8))
    inputs = leaves([x, normal(16)[::2], np.broadcast_to(np.float32(1), 8)], device)
    tk.ops.layer_norm(*inputs).backward(out_grad)
    assert_close(inputs[0].grad, reference(x, normal(16)[::2], np.ones(8), out_grad)[3])


def test_rows_on_two_ranks_give_partial_parameter_gradients(device):
    mesh = tk.Mesh({"dp": 2})
    x, out_grad = (
        tk.shard(np.float32(rows), mesh, [tk.Shard(0)], device)
        for rows in ([[1, 2, 6], [0, 0, 3]], [[1, 0, 0], [0, 1, 2]])
    )
    scale, bias = np.ones(3, np.float32), np.zeros(3, np.float32)
    _, mean, variance = tk.ops.layer_norm(x, scale, bias, return_stats=True)
    _, scale_grad, bias_grad = tk.ops.layer_norm_grad(x, scale, bias, mean, variance, out_grad)
    assert scale_grad.placements == bias_grad.placements == [tk.Partial()]
    assert_close(scale_grad, [-0.925819, -0.707105, 2.828420])
    assert bias_grad.tolist() == [1, 1, 2]


@pytest.mark.parametrize("function", [tk.ops.layer_norm, lambda *inputs: tk.ops.fast_ln(*inputs)[0]], ids=["", "fast"])
def test_sharding_changes_nothing(function):
    assert_sharding_changes_nothing(function, normal(4, 5, 8), normal(8), normal(8, seed=1))


@pytest.mark.parametrize(
    ("rule", "direction"),
    [("layer_norm", "forward"), ("layer_norm", "reverse"), ("layer_norm", "grad"), ("fast_ln", "forward"),
     ("fast_ln", "grad")],
)  # fmt: skip
def test_the_rules_give_paddles_answers(rule, direction):
    cases = load_cases("layer_norm", rule, direction)
    assert len(cases) == 150
    for case in cases:
        assert_matches_paddle(case, ask(case))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones((2, 4), np.int32)}, TypeError, "x: got dtype int32"),
        ({"x": np.ones((2, 0), np.float32)}, ValueError, r"x: got shape \(2, 0\)"),
        ({"scale": np.ones(3, np.float32)}, ValueError, r"scale: got shape \(3,\), wanted \[4\]"),
        ({"bias": np.ones(4, np.float64)}, TypeError, "bias: got dtype float64, wanted float32"),
        ({"epsilon": -1.0}, ValueError, "epsilon: got -1.0"),
        ({"begin_norm_axis": 2}, ValueError, "begin_norm_axis: got 2"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tk.ops.layer_norm(**{"x": np.ones((2, 4), np.float32), **arguments})


def test_bad_statistics_are_named():
    x = normal(2, 4)
    with pytest.raises(ValueError, match=r"variance: got shape \(4,\), wanted \[2\]"):
        tk.ops.layer_norm_grad(x, None, None, normal(2), normal(4), x)
