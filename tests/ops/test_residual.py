import functools
import itertools

import numpy as np
import pytest

import toolkit as tk
from tests.bounded import Bounded
from tests.ops.references import layer_norm
from tests.support import (
    FLOATS,
    assert_close,
    assert_matches_reference,
    assert_sharding_changes_nothing,
    leaves,
    normal,
)
from toolkit.ops.dropout.op import dropout_op
from toolkit.ops.norm.add_norm.op import add_layer_norm_grad_op, add_layer_norm_op
from toolkit.ops.norm.residual.op import bias_dropout_residual_grad_op, bias_dropout_residual_op

KEY = np.array([7, 3])
EVERYTHING = ("bias", "residual", "key", "ln_scale", "ln_bias")
PRE_NORM = ("bias", "residual", "key")


def arrays_for(shape, present, dtype=tk.float32):
    shapes = {"x": shape, "bias": shape[-1:], "residual": shape, "ln_scale": shape[-1:], "ln_bias": shape[-1:]}
    chosen = [name for name in shapes if name in ("x", *present)]
    return {name: normal(*shapes[name], dtype=dtype, seed=seed) for seed, name in enumerate(chosen)}


def fused(*values, names, has_key, epsilon):
    named = dict(zip(names, values, strict=True), key=KEY if has_key else None)
    inputs = map(named.get, bias_dropout_residual_op.inputs)
    return bias_dropout_residual_op(*inputs, rate=0.25, keep_scale=1.5, epsilon=epsilon)[0]


def reference(*values, names, has_key, epsilon):
    named = dict(zip(names, values, strict=True))
    kept = dropout_op(np.ones(values[0].shape, np.float32), KEY, rate=0.25, keep_scale=1.0).numpy() if has_key else 1
    summed = (named["x"] + named.get("bias", 0)) * kept * 1.5 + named.get("residual", 0)
    if epsilon is None:
        return summed
    # The backward reads the sum as it was stored.
    return layer_norm(summed, named.get("ln_scale", 1), named.get("ln_bias", 0), epsilon, saved=summed.rounded())[0]


def check(device, shape, present, epsilon, dtype=tk.float32):
    arrays = arrays_for(shape, present, dtype)
    settings = {"names": list(arrays), "has_key": "key" in present, "epsilon": epsilon}
    functions = (functools.partial(each, **settings) for each in (fused, reference))
    assert_matches_reference(*functions, *arrays.values(), device=device)


@pytest.mark.parametrize(
    ("shape", "present", "epsilon", "dtype"),
    [
        ((2, 35, 72), EVERYTHING, 0.01, tk.float32),
        ((2, 35, 72), PRE_NORM, None, tk.float32),
        ((3, 2051), ("key",), 0.01, tk.float32),
        ((9, 24), ("residual",), None, tk.float16),
    ],
    ids=str,
)
def test_it_equals_the_separate_steps(device, shape, present, epsilon, dtype):
    check(device, shape, present, epsilon, dtype)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
@pytest.mark.parametrize("epsilon", [0.01, pytest.param(None, marks=pytest.mark.slow)])
def test_traffic_is_near_the_least_at_gpt2_size(device, epsilon):
    """16-bit data with float32 parameters is the hardest case."""
    x, bias = (tk.tensor(array, device=device) for array in (normal(1024, 768, dtype=tk.float16), normal(768)))
    norm, attrs = [None if epsilon is None else bias] * 2, {"rate": 0.1, "epsilon": epsilon}
    with tk.emulator.profile() as forward:
        out, *saved = bias_dropout_residual_op(x, bias, x, KEY, *norm, **attrs)
    with tk.emulator.profile() as backward:
        bias_dropout_residual_grad_op(out, bias, KEY, *norm, *saved, **attrs)
    assert len(forward.launches) == 1
    for profile, passes in zip((forward, backward), (3, 2) if epsilon is None else (4, 4), strict=True):
        assert 1 <= profile.counts.global_bytes / (passes * x.size * x.dtype.itemsize) <= 1.15
        assert profile.counts.wide_share >= 0.9


@pytest.mark.parametrize("epsilon", [None, 0.01])
def test_every_combination_of_inputs_on_the_cpu(epsilon):
    names = PRE_NORM if epsilon is None else EVERYTHING
    for chosen in itertools.product([False, True], repeat=len(names)):
        check("cpu", (3, 70), list(itertools.compress(names, chosen)), epsilon)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [33, 1024, 1600, 8200])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("present", "epsilon"), [(PRE_NORM, None), (EVERYTHING, 0.01)], ids=["pre", "post"])
def test_every_layout_in_every_dtype(device, columns, dtype, present, epsilon):
    check(device, (67, columns), present, epsilon, dtype)


def test_the_sum_and_its_statistics_are_outputs(device):
    x, bias, residual, scale, shift = arrays_for((5, 72), EVERYTHING).values()
    x, attrs = tk.tensor(x, device=device), {"rate": 0.25, "keep_scale": 1.5}
    _, summed, mean, variance = bias_dropout_residual_op(x, bias, residual, KEY, scale, shift, epsilon=0.1, **attrs)
    settings = {"names": ["x", "bias", "residual"], "has_key": True, "epsilon": None}
    expected = reference(Bounded(x.numpy()), bias, residual, **settings)
    for actual, wanted in zip([summed, mean, variance], [expected, *layer_norm(expected)[1:]], strict=True):
        assert_close(actual, wanted)


def test_rate_one_leaves_the_residual_even_beside_infinity(device):
    x, (bias, residual) = tk.tensor(np.full((2, 4), np.inf, np.float32), device=device), (normal(4), normal(2, 4))
    out = bias_dropout_residual_op(x, bias, residual, KEY, None, None, rate=1.0, keep_scale=0.0)[0]
    x_grad, bias_grad, *_ = bias_dropout_residual_grad_op(x, bias, KEY, *[None] * 5, rate=1.0, keep_scale=0.0)
    assert (out.tolist(), x_grad.tolist(), bias_grad.tolist()) == (residual.tolist(), [[0] * 4] * 2, [0] * 4)


@pytest.mark.parametrize(("present", "epsilon"), [(PRE_NORM, None), (EVERYTHING, 0.01)], ids=["pre", "post"])
def test_sharding_changes_nothing(present, epsilon):
    """That includes a partial x, to which the bias and the residual must be added once."""
    arrays = arrays_for((4, 3, 24), present)
    function = functools.partial(fused, names=list(arrays), has_key=True, epsilon=epsilon)
    assert_sharding_changes_nothing(function, *arrays.values())


def test_a_shard_draws_the_bits_of_its_global_rows_and_columns(device):
    arrays, mesh = arrays_for((4, 3, 24), PRE_NORM), tk.Mesh({"a": 2, "b": 2})
    settings = {"names": list(arrays), "has_key": True, "epsilon": None}
    x, *others = arrays.values()
    out = fused(tk.shard(x, mesh, [tk.Shard(1), tk.Shard(2)], device), *others, **settings)
    assert out.placements == [tk.Shard(1), tk.Shard(2)]
    assert_close(out, reference(Bounded(x), *others, **settings))


def test_bad_arguments_are_named():
    x = normal(2, 4)
    with pytest.raises(ValueError, match=r"residual: got shape \(4,\), wanted \[2, 4\]"):
        bias_dropout_residual_op(x, None, normal(4), None, None, None)
    with pytest.raises(ValueError, match="epsilon: got None"):
        bias_dropout_residual_op(x, None, None, None, normal(4), None)
    with pytest.raises(TypeError, match="summed: got None"):
        bias_dropout_residual_grad_op(x, *[None] * 7, epsilon=0.1)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_a_streams_norm_makes_four_passes_each_way_with_no_bank_conflicts(device):
    x, skipped, scale, bias = leaves(
        [normal(*shape, dtype=tk.bfloat16) for shape in [(1024, 768)] * 2 + [(768,)] * 2], device
    )
    with tk.emulator.profile() as profile, tk.no_grad():
        out, summed, *statistics = add_layer_norm_op(x, skipped, None, scale, bias)
        add_layer_norm_grad_op(summed, None, scale, bias, *statistics, out, x)
    assert len(profile.launches) == 2
    for launch in profile.launches:
        assert 1 <= launch.counts.global_bytes / (4 * x.size * 2) <= 1.15
        assert launch.counts.wide_share >= 0.9 and launch.counts.wavefront_ratio <= 1


def check_stream(device, shape, dtype):
    def ours(x, skipped, *affine):
        out, summed, _, _ = add_layer_norm_op(x, skipped, KEY, *affine, rate=0.25, keep_scale=1.5)
        return tk.ops.concatenate([out, summed])

    def expected(x, skipped, *affine):
        summed = reference(x, skipped, names=["x", "residual"], has_key=True, epsilon=None).rounded()
        return np.concatenate([layer_norm(summed, *affine)[0], summed])

    assert_matches_reference(ours, expected, *arrays_for(shape, EVERYTHING[1:], dtype).values(), device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"), [((600, 72), tk.bfloat16), ((3, 2051), tk.float32), ((40, 8200), tk.float16)], ids=str
)
def test_a_streams_norm(device, shape, dtype):
    check_stream(device, shape, dtype)
