"""The block is made of ops that have suites of their own, so the sweeps over its options run on `cpu` alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.ops.references import dropout_mask, layer_norm, softmax
from tests.support import (
    FLOATS,
    assert_all_close,
    assert_close,
    assert_sharding_changes_nothing,
    leaves,
    normal,
    rounding_noise,
)

BATCH, LENGTH, WIDTH, HEADS, SIZE = 2, 7, 16, 4, 8
NO_DROPOUT = {"attn_dropout_rate": 0, "dropout_rate": 0}
FIXED_SEEDS = {"attn_dropout_fix_seed": True, "attn_dropout_seed": 11, "dropout_fix_seed": True, "dropout_seed": 12}
OPTIONS = {"attn_dropout_rate": 0.25, "dropout_rate": 0.4, "epsilon": 0.1, "ln_epsilon": 0.3, **FIXED_SEEDS}
OPTIONAL = ["qkv_bias", "out_linear_bias", "ln_scale", "ln_bias", "ln_scale_2", "ln_bias_2"]
OUT_GRAD = normal(BATCH, LENGTH, WIDTH, seed=9)
both_norms = pytest.mark.parametrize("pre_layer_norm", [False, True])
both_routes = pytest.mark.parametrize("unfused", [False, True])


def make_arrays(dtype=tk.float32, width_first=False, absent=()):
    shapes = dict.fromkeys(OPTIONAL, (WIDTH,)) | {
        "x": (BATCH, LENGTH, WIDTH),
        "qkv_weight": (WIDTH, 3 * HEADS * SIZE) if width_first else (3, HEADS, SIZE, WIDTH),
        "qkv_bias": (3 * HEADS * SIZE,) if width_first else (3, HEADS, SIZE),
        "out_linear_weight": (HEADS * SIZE, WIDTH),
    }
    return {
        name: (normal(*shape, seed=seed) * (0.25 if "weight" in name else 1)).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
        if name not in absent
    }


def on(device, arrays):
    return dict(zip(arrays, leaves(arrays.values(), device), strict=True))


def run(tensors, unfused=False, **options):
    result = tk.ops.fused_attention(**tensors, **options, return_intermediates=unfused)
    return result[0] if unfused else result


def reference(arrays, options):
    """The output, every intermediate, and every gradient by the name of its input or intermediate.

    Each step of the unfused route is an op that rounds its result. The fused route makes some of the same roundings.
    """
    given, saved, steps = {name: Bounded(array, requires_grad=True) for name, array in arrays.items()}, {}, {}
    x, is_pre_norm = given["x"], options.get("pre_layer_norm")

    def step(name, value):
        saved[name] = steps[name] = value.rounded().reshape(value.shape)
        return saved[name]

    def norm(value, suffix, epsilon):
        out, mean, variance = layer_norm(
            value, given.get("ln_scale" + suffix, 1), given.get("ln_bias" + suffix, 0), epsilon
        )
        saved["ln_mean" + suffix], saved["ln_var" + suffix] = mean.reshape(-1), variance.reshape(-1)
        return out

    def drop(value, prefix):
        rate, upscales = options[prefix + "_rate"], "down" not in options.get(prefix + "_implementation", "")
        if options.get("is_test") or not rate:
            return value if upscales else value * (1 - rate)
        saved[prefix + "_mask_out"] = mask = dropout_mask(value.shape, rate, options[prefix + "_seed"])
        return value * mask / (1 - rate if upscales and rate < 1 else 1)

    hidden = step("ln_out", norm(x, "", options["epsilon"])) if is_pre_norm else x.rounded()
    weight = given["qkv_weight"]
    qkv = step("qkv_out", hidden @ weight if weight.ndim == 2 else np.einsum("blw,phsw->blphs", hidden, weight))
    if "qkv_bias" in given:
        qkv = step("qkv_bias_out", qkv + given["qkv_bias"])
    q, k, v = step("transpose_out_2", qkv.reshape(BATCH, LENGTH, 3, HEADS, SIZE).transpose(2, 0, 3, 1, 4))
    q = (q / np.sqrt(SIZE)).rounded()
    saved["transpose_out_2"] = np.stack([q, k, v])  # q is saved scaled, but its gradient is for the unscaled one
    scores = step("qk_out", q @ k.mT)
    mask = options.get("src_mask")
    if mask is not None or options.get("causal"):
        bias = 0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        scores = step("src_mask_out", scores + np.where(np.tri(LENGTH) >= options.get("causal", 0), bias, -np.inf))
    weights = step("softmax_out", softmax(scores))
    if options["attn_dropout_rate"]:
        weights = step("attn_dropout_out", drop(weights, "attn_dropout"))
    attended = step("fmha_out", step("qktv_out", weights @ v).swapaxes(1, 2))
    projected = step("out_linear_out", attended.reshape(BATCH, LENGTH, -1) @ given["out_linear_weight"])
    out = drop(projected + given.get("out_linear_bias", 0), "dropout") + x * options.get("add_residual", True)
    if not is_pre_norm:
        out = norm(step("bias_dropout_residual_out", out), "_2", options["ln_epsilon"])
    out.backward(OUT_GRAD.astype(arrays["x"].dtype))
    return out, saved, {f"{name}_grad": value.grad for name, value in (given | steps).items() if value.grad is not None}


def check(device, arrays, options):
    """Both routes, and all four ways to get gradients, against the reference."""
    dtype = arrays["x"].dtype
    out_grad = OUT_GRAD.astype(dtype)
    expected, expected_saved, expected_grads = reference(arrays, options)
    _, saved = tk.ops.fused_attention(**on(device, arrays), **options, return_intermediates=True)
    assert saved.keys() == expected_saved.keys()
    for name, value in saved.items():
        assert_close(value, expected_saved[name], 0 if "dropout_mask" in name else None)

    unused = ("ln_scale_2", "ln_bias_2") if options.get("pre_layer_norm") else ("ln_scale", "ln_bias")
    trained = arrays.keys() - unused
    gradients = []
    for unfused in False, True:
        tensors = on(device, arrays)
        out = run(tensors, unfused, **options)
        assert out.dtype == dtype
        assert_close(out, expected)
        out.backward(out_grad)
        gradients.append(({f"{name}_grad": x.grad for name, x in tensors.items() if x.grad is not None}, trained))
    if not options.get("is_test"):
        steps = {name for name in saved if not any(part in name for part in ("mean", "var", "dropout_mask"))}
        gradients.append((tk.ops.fused_attention_grad(out_grad, **tensors, **options), trained))
        gradients.append((tk.ops.fused_attention_grad(out_grad, **tensors, **options, **saved), trained | steps))

    for grads, names in gradients:
        assert grads.keys() == {f"{name}_grad" for name in names}
        for name, grad in grads.items():
            assert grad.dtype == dtype
            assert_close(grad, expected_grads[name])


@both_norms
def test_every_step_and_gradient(device, pre_layer_norm):
    options = {"pre_layer_norm": pre_layer_norm, "transpose_qkv_wb": pre_layer_norm, "num_heads": HEADS, "causal": True}
    check(device, make_arrays(width_first=pre_layer_norm), OPTIONS | options)


def check_dtype_with_a_mask(device, dtype):
    check(device, make_arrays(dtype), OPTIONS | {"src_mask": normal(BATCH, 1, LENGTH, LENGTH) > -1})


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_dtype_on_cpu(dtype):
    check_dtype_with_a_mask("cpu", dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_dtype(device, dtype):
    check_dtype_with_a_mask(device, dtype)


rates, implementations = st.sampled_from([0, 0.3, 1]), st.sampled_from(["upscale_in_train", "downgrade_in_infer"])
masks = st.sampled_from([None, normal(LENGTH), normal(BATCH, 1, 1, LENGTH) > 0, normal(HEADS, LENGTH, LENGTH)])


@given(
    st.sets(st.sampled_from(OPTIONAL)),
    st.fixed_dictionaries(
        dict.fromkeys(["transpose_qkv_wb", "pre_layer_norm", "is_test", "add_residual", "causal"], st.booleans())
        | dict.fromkeys(["attn_dropout_rate", "dropout_rate"], rates)
        | dict.fromkeys(["attn_dropout_implementation", "dropout_implementation"], implementations)
        | {"src_mask": masks}
    ),
)
def test_any_options_on_cpu(absent, options):
    options |= {"num_heads": HEADS, "add_residual": options["add_residual"] or not options["pre_layer_norm"]}
    check("cpu", make_arrays(tk.float64, options["transpose_qkv_wb"], absent), OPTIONS | options)


def test_halves_take_float32_norm_parameters():
    arrays = make_arrays(tk.float16) | {name: make_arrays()[name] for name in ("ln_scale_2", "ln_bias_2")}
    tensors = on("cpu", arrays)
    assert_close(run(tensors, **OPTIONS), reference(arrays, OPTIONS)[0])
    assert (
        tk.ops.fused_attention_grad(OUT_GRAD.astype(tk.float16), **tensors, **OPTIONS)["ln_scale_2_grad"].dtype == "f4"
    )


def test_free_seeds_advance_and_both_routes_follow_them(device):
    def two_calls(*arrays, unfused=False, device="cpu"):
        tk.seed(3)
        tensors = on(device, dict(zip(make_arrays(), arrays, strict=True)))
        return [run(tensors, unfused).numpy() for _ in range(2)]

    arrays = make_arrays().values()
    fused, unfused = (two_calls(*arrays, unfused=each, device=device) for each in (False, True))
    assert np.abs(fused[0] - fused[1]).max() > 0.1
    assert_all_close(fused, unfused, rounding_noise(two_calls, *arrays))


@both_routes
def test_decoding_through_the_cache_matches_one_causal_pass(device, unfused):
    arrays, options = make_arrays(), OPTIONS | {"is_test": True, "causal": True, "pre_layer_norm": True}
    expected, saved, _ = reference(arrays, options)
    cache = np.zeros((2, BATCH, HEADS, 0, SIZE), np.float32)
    for tokens in slice(0, 3), slice(3, 6), slice(6, 7):
        tensors = on(device, arrays | {"x": arrays["x"][:, tokens]})
        out, cache, *_ = tk.ops.fused_attention(**tensors, **options, cache_kv=cache, return_intermediates=unfused)
        assert_close(out, expected[:, tokens])
    assert_close(cache, saved["transpose_out_2"][1:])


def test_the_fused_route_makes_nothing_of_length_by_length(monkeypatch):
    length, shapes = 100, []
    tensors = on("cpu", make_arrays() | {"x": normal(1, length, WIDTH)})
    device = tensors["x"]._device
    allocate = device.empty
    monkeypatch.setattr(device, "empty", lambda shape, dtype: shapes.append(shape) or allocate(shape, dtype))
    for unfused in False, True:
        run(tensors, unfused, causal=True).sum().backward()
        assert (max(map(np.prod, shapes)) >= length**2) == unfused


@both_norms
@both_routes
def test_sharding_changes_nothing(pre_layer_norm, unfused):
    arrays = make_arrays(tk.float64)

    def block(*tensors):
        return run(dict(zip(arrays, tensors, strict=True)), unfused, pre_layer_norm=pre_layer_norm, causal=True)

    assert_sharding_changes_nothing(block, *arrays.values(), samples=10)


MESH = tk.Mesh({"dp": 2, "tp": 2})


@both_norms
@both_routes
@pytest.mark.parametrize("width_first", [False, True])
def test_split_heads_cost_one_all_reduce_each_way(pre_layer_norm, unfused, width_first):
    mesh, arrays = tk.Mesh({"tp": 2}), make_arrays(width_first=width_first)
    options = OPTIONS | {"pre_layer_norm": pre_layer_norm, "transpose_qkv_wb": width_first, "num_heads": HEADS}
    expected = {
        name: grad for name, grad in reference(arrays, options)[2].items() if name.removesuffix("_grad") in arrays
    }
    if width_first:
        arrays["qkv_weight"] = arrays["qkv_weight"].reshape(WIDTH, 3, HEADS, SIZE)
        arrays["qkv_bias"] = arrays["qkv_bias"].reshape(3, HEADS, SIZE)
    splits = {"qkv_weight": tk.Shard(1 + width_first), "qkv_bias": tk.Shard(1), "out_linear_weight": tk.Shard(0)}
    tensors = {name: tk.shard(x, mesh, [splits.get(name, tk.Replicate())], "cpu", True) for name, x in arrays.items()}

    def collectives(log):
        return [(entry.collective, entry.mesh_axis) for entry in log.entries if entry.bytes_per_device]

    with tk.ledger() as forward:
        result = tk.ops.fused_attention(**tensors, **options, ring_id=0, return_intermediates=unfused)
    out, saved = result if unfused else (result, None)
    with tk.ledger() as backward:
        if unfused:
            grads = tk.ops.fused_attention_grad(OUT_GRAD, **tensors, **options, **saved, ring_id=0)
        else:
            out.backward(OUT_GRAD)
            grads = {f"{name}_grad": tensor.grad for name, tensor in tensors.items()}
    assert collectives(forward) == collectives(backward) == [("all_reduce", "tp")]
    for name, grad in expected.items():
        assert grads[name].placements == tensors[name.removesuffix("_grad")].placements
        assert_close(grads[name].numpy().reshape(grad.shape), grad)


@pytest.mark.parametrize("ring_id", [1, "tp"])
def test_ring_id_splits_the_heads_of_whole_weights(device, ring_id):
    arrays = make_arrays(width_first=True)
    options = OPTIONS | {"transpose_qkv_wb": True, "num_heads": HEADS, "causal": True}
    expected = {
        name: grad for name, grad in reference(arrays, options)[2].items() if name.removesuffix("_grad") in arrays
    }
    tensors = on(device, arrays) | {"x": tk.shard(arrays["x"], MESH, [tk.Shard(0), tk.Shard(1)], device)}
    options["ring_id"] = ring_id
    out, saved = tk.ops.fused_attention(**tensors, **options, return_intermediates=True)
    assert saved["softmax_out"].placements == [tk.Shard(0), tk.Shard(1)]
    for result in out, run(tensors, **options):
        assert_close(result, reference(arrays, options)[0])
    for intermediates in {}, saved:
        grads = tk.ops.fused_attention_grad(OUT_GRAD, **tensors, **options, **intermediates)
        for name, grad in expected.items():
            assert_close(grads[name], grad)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": normal(LENGTH, WIDTH)}, ValueError, r"x: got shape \(7, 16\), wanted \[batch, length, width\]"),
        ({"qkv_weight": None}, TypeError, "qkv_weight: got None"),
        ({"qkv_weight": normal(WIDTH, 96)}, ValueError, r"qkv_weight: got shape .*\[3, heads, size, 16\]"),
        ({"qkv_weight": normal(3, 1, 257, WIDTH)}, ValueError, "qkv_weight: got 1 heads of size 257"),
        ({"qkv_weight": normal(WIDTH, 96), "transpose_qkv_wb": True}, ValueError, "num_heads: got -1"),
        ({"qkv_weight": normal(WIDTH, 96), "transpose_qkv_wb": True, "num_heads": 5}, ValueError, "got 96 columns"),
        ({"qkv_bias": normal(96)}, ValueError, "qkv_bias: got shape"),
        ({"out_linear_weight": normal(WIDTH, WIDTH)}, ValueError, "out_linear_weight: got shape"),
        ({"out_linear_bias": normal(WIDTH, dtype=tk.float64)}, TypeError, "out_linear_bias: got dtype float64"),
        ({"ln_scale_2": normal(3)}, ValueError, "ln_scale_2: got shape"),
        ({"src_mask": np.ones(LENGTH, np.int32)}, TypeError, "src_mask: got dtype int32"),
        ({"src_mask": normal(3, LENGTH)}, ValueError, "src_mask: got shape"),
        ({"cache_kv": normal(2, BATCH, 3, HEADS, SIZE)}, ValueError, "cache_kv: got shape"),
        ({"attn_dropout_rate": 2}, ValueError, "attn_dropout_rate: got 2"),
        ({"dropout_implementation": "up"}, ValueError, "dropout_implementation: got 'up'"),
        ({"ln_epsilon": -1}, ValueError, "ln_epsilon: got -1"),
        ({"add_residual": False}, ValueError, "add_residual: got False"),
        ({"ring_id": 0}, ValueError, "ring_id: got 0, but no input is on a mesh"),
        (
            {"ring_id": "pp", "x": tk.shard(OUT_GRAD, MESH, [tk.Replicate()] * 2, "cpu")},
            ValueError,
            "ring_id: got 'pp'",
        ),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        tk.ops.fused_attention(**make_arrays() | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"is_test": True}, ValueError, "is_test: got True"),
        ({"cache_kv": normal(2, BATCH, HEADS, 1, SIZE)}, ValueError, "cache_kv: got a cache"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_fix_seed: got False"),
        ({"out_grad": normal(WIDTH)}, ValueError, "out_grad: got shape"),
        ({"qk_out": normal(1)}, TypeError, "transpose_out_2: got None"),
        ({"transpose_out_2": normal(1)}, ValueError, "transpose_out_2: got shape"),
        ({"softmax": normal(1)}, TypeError, "unexpected keyword argument 'softmax'"),
    ],
)
def test_bad_arguments_of_the_gradient_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        tk.ops.fused_attention_grad(**{"out_grad": OUT_GRAD} | make_arrays() | NO_DROPOUT | changes)
