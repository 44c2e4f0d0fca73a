"""Ring attention and Ulysses against one device, and what they send, hold and compute."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.support import assert_all_close, leaves, normal, rounding_noise

METHODS = {"ring": tk.ops.ring_attention, "ulysses": tk.ops.ulysses_attention}
SPLITS = {"dp": tk.Shard(0), "cp": tk.Shard(1), "tp": tk.Shard(2), "pp": tk.Replicate()}
RING = tk.Mesh({"cp": 4})
each_method = pytest.mark.parametrize("method", METHODS)


def operands(length, heads=4, kv_heads=2, batch=2, value_size=8, dtype=tk.float32, size=8):
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    return [normal(batch, length, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def segments(length, batch=2):
    return np.sort(np.random.default_rng(length).integers(0, 3, (batch, length)), axis=1)


def split(arrays, mesh, device="cpu"):
    placements = [SPLITS[name] for name in mesh.axis_names]
    return [tk.shard(each, mesh, placements, device, requires_grad=True) for each in arrays]


def outputs_and_gradients(function, inputs, out_grads):
    tk.seed(1)
    found = function(*inputs)
    outputs = found if isinstance(found, tuple) else (found,)
    sum((out * grad).astype(tk.float64).sum() for out, grad in zip(outputs, out_grads, strict=False)).backward()
    return [*outputs, *(each.grad for each in inputs)]


def out_grads_for(q, k, v):
    batch, length, heads, _ = q.shape
    lse_dtype = tk.float64 if q.dtype == tk.float64 else tk.float32
    return normal(*q.shape[:3], v.shape[3], dtype=q.dtype, seed=9), normal(batch, heads, length, dtype=lse_dtype)


def assert_like_one_device(method, arrays, mesh, device="cpu", inputs=None, **options):
    def plainly(*values, device="cpu"):
        inputs = leaves(values[:3], device)
        return outputs_and_gradients(lambda *qkv: tk.ops.attention(*qkv, **options), inputs, values[3:])

    grads, inputs = out_grads_for(*arrays), inputs or split(arrays, mesh, device)
    found = outputs_and_gradients(lambda *qkv: METHODS[method](*qkv, "cp", **options), inputs, grads)
    assert found[0].mesh == mesh and found[0].placements[mesh.dim("cp")] == tk.Shard(1)
    assert found[0].dtype == arrays[0].dtype
    # The key of dropout is counted for each device, and seeding restarts them all.
    assert_all_close(found, plainly(*arrays, *grads), rounding_noise(plainly, *arrays, *grads))


EVERYTHING = {"causal": True, "dropout_rate": 0.25, "scale": 0.4, "return_lse": True}
CASES = {
    "full": (32, {}),
    "causal": (32, {"causal": True}),
    "full, uneven": (29, {"dropout_rate": 0.25, "return_lse": True}),
    "fewer tokens than ranks": (3, EVERYTHING),
    "short window": (61, EVERYTHING | {"window": 15}),
    "long window": (64, EVERYTHING | {"window": 40}),
    "segments": (45, EVERYTHING | {"segment_ids": segments(45)}),
    "several tiles": (600, EVERYTHING | {"segment_ids": segments(600), "window": 400}),
}


@each_method
@pytest.mark.parametrize("case", CASES)
def test_it_equals_one_device(method, case):
    length, options = CASES[case]
    assert_like_one_device(method, operands(length, value_size=5), mesh_of_four(cp=4), **options)


@each_method
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("axes", [("cp", "tp"), ("tp", "cp"), ("dp", "cp")], ids="-".join)
def test_beside_another_split(method, axes, kv_heads):
    mesh, arrays = mesh_of_four(**dict.fromkeys(axes, 2)), operands(21, 4, kv_heads, batch=3)
    assert_like_one_device(method, arrays, mesh, segment_ids=segments(21, 3), **EVERYTHING)


@each_method
def test_on_a_stage(method):
    assert_like_one_device(method, operands(21), mesh_of_four(pp=2, cp=2).stage("pp", 1), **EVERYTHING)


@each_method
def test_on_a_stage_with_split_heads(method):
    mesh = tk.Mesh({"cp": 2, "pp": 2, "tp": 2}).stage("pp", 1)
    assert_like_one_device(method, operands(21), mesh, **EVERYTHING)


@each_method
@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16, pytest.param(tk.float64, marks=pytest.mark.slow)], ids=str)
def test_the_other_dtypes(method, dtype):
    assert_like_one_device(method, operands(37, 4, 1, dtype=dtype), tk.Mesh({"cp": 3, "tp": 2}), **EVERYTHING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "length", "options"),
    [
        (tk.float16, 64, EVERYTHING),
        (tk.bfloat16, 45, EVERYTHING | {"segment_ids": segments(45), "window": 30}),
        (tk.float32, 29, {"window": 5}),
        (tk.float64, 29, {"return_lse": True}),
    ],
    ids=["dropout from a later key", "dropout from inside a draw", "short window", "full"],
)
def test_the_cuda_kernels(dtype, length, options):
    with tk.emulator.profile():
        assert_like_one_device("ring", operands(length, dtype=dtype), RING, "emulator", **options)


@settings(max_examples=25)
@given(st.data())
def test_any_call_on_any_mesh(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    sizes = {"dp": draw(1, 2), "cp": draw(2, 5), "tp": draw(1, 3)}
    mesh = tk.Mesh({name: sizes[name] for name in data.draw(st.permutations(list(sizes)))})
    length, batch, kv_heads = draw(1, 50), draw(1, 3), draw(1, 3)
    arrays = operands(length, kv_heads * draw(1, 4), kv_heads, batch, value_size=draw(1, 9))
    options = {
        "causal": bool(draw(0, 1)),
        "dropout_rate": draw(0, 1) / 4,
        "window": draw(1, length) if draw(0, 1) else None,
        "segment_ids": segments(length, batch) if draw(0, 1) else None,
        "return_lse": bool(draw(0, 1)),
    }
    anywhere = st.lists(st.sampled_from([tk.Replicate(), *map(tk.Shard, range(4))]), min_size=3, max_size=3)
    inputs = [tk.shard(x, mesh, data.draw(anywhere), "cpu", requires_grad=True) for x in arrays] if draw(0, 1) else None
    assert_like_one_device(data.draw(st.sampled_from(list(METHODS))), arrays, mesh, inputs=inputs, **options)
