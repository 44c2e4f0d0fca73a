"""RMSNorm, the norms along a split axis, SwiGLU and rope, at their sizes and edges."""

import numpy as np
import pytest

import toolkit as tk
from tests.ops import references
from tests.support import FLOATS, assert_close, assert_matches_reference, leaves, normal, values_and_gradients

SHAPES = [(70, 768), (5, 1001), (3, 2048), (2, 1), (0, 8)]
MESH = tk.Mesh({"dp": 2, "tp": 3})


def check(device, shape, dtype=tk.float32, function=tk.ops.rms_norm):
    arrays = normal(*shape, dtype=dtype), normal(shape[-1], dtype=dtype, seed=1)
    assert_matches_reference(function, references.rms_norm, *arrays, device=device)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_widths(device, shape):
    check(device, shape)


@pytest.mark.slow
@pytest.mark.parametrize("function", [tk.ops.rms_norm, tk.ops.split_rms_norm], ids=lambda each: each.__name__)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 8192), (2, 40000)], ids=str)
def test_every_dtype_and_width(device, shape, dtype, function):
    check(device, shape, dtype, function)


def test_no_scale_and_a_row_of_zeros(device):
    x = normal(3, 768) * np.array([[1], [0], [1e-4]], np.float32)
    assert_matches_reference(tk.ops.rms_norm, references.rms_norm, x, device=device)


def test_a_large_mean_costs_a_split_layer_norm_no_precision(device):
    x, scale = normal(4, 6) + np.float32(1e4), normal(6)
    out = tk.ops.split_layer_norm(tk.shard(x, MESH, [tk.Shard(0), tk.Shard(1)], device), scale)
    centred = x.astype(float) - x.astype(float).mean(1, keepdims=True)
    assert_close(out, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * scale, terms=4 * np.abs(scale))


@pytest.mark.parametrize(
    ("function", "numbers"), [(tk.ops.split_rms_norm, [1, 1]), (tk.ops.split_layer_norm, [1, 2, 2])]
)
def test_only_statistics_cross_a_split_axis(function, numbers):
    mesh, rows = tk.Mesh({"tp": 2}), 6
    x, scale = (tk.shard(normal(*shape), mesh, [tk.Shard(-1)], "cpu", True) for shape in [(rows, 1000), (1000,)])
    out_grad = tk.shard(normal(rows, 1000, seed=1), mesh, x.placements, "cpu")
    with tk.ledger() as log:
        out = function(x, scale)
        out.backward(out_grad)
    assert out.placements == x.placements
    assert [(each.collective, each.bytes_per_device) for each in log.entries] == [
        ("all_reduce", rows * 4 * n) for n in numbers
    ]


def test_the_plain_rule_gathers_the_axis():
    x = tk.shard(normal(4, 6), MESH, [tk.Shard(0), tk.Shard(1)], "cpu")
    assert tk.ops.rms_norm(x).placements == [tk.Shard(0), tk.Replicate()]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("size", [2, 64])
def test_rope_is_as_precise_at_a_late_position(device, size, interleaved):
    positions = np.array([0, 1, 1000, 131071, 10**7, -5])
    assert_matches_reference(
        lambda x: tk.ops.rope(x, positions, 5e5, interleaved),
        lambda x: references.rope(x, positions, 5e5, interleaved),
        normal(2, 6, 3, size),
        device=device,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tk.ops.rms_norm(x, normal(5)), "scale: got shape"),
        (lambda x: tk.ops.add_rms_norm(x, normal(2, 3)), "residual: got shape"),
        (lambda x: tk.ops.rope(x[..., :3]), "head size 3, wanted an even one"),
        (lambda x: tk.ops.rope(x, np.arange(4)), "positions: got shape"),
        (lambda x: tk.ops.rope(x, theta=0), "theta: got 0"),
        (lambda x: tk.ops.rope(x, scaling={"rope_type": "longrope"}), "the rope_type 'longrope'"),
        (lambda x: tk.ops.rope(x, scaling={"rope_type": "yarn", "factor": 2}), "needs original_max_position"),
        (lambda x: tk.ops.rope(x, scaling={"type": "linear", "factor": 2, "beta": 1}), "got beta"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(tk.tensor(normal(2, 3, 2, 4), device="cpu"))


@pytest.mark.parametrize(
    ("function", "shapes", "arrays_moved"),
    [
        (tk.ops.rms_norm, [(512, 768), (768,)], 5),
        (lambda *inputs: tk.ops.add_rms_norm(*inputs)[0], [(512, 768), (512, 768), (768,)], 7),
        (tk.ops.swiglu, [(64, 768)] * 2, 8),
        (tk.ops.rope, [(2, 32, 12, 64)], 4),
    ],
    ids=["rms_norm", "add_rms_norm", "swiglu", "rope"],
)
@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_traffic(device, function, shapes, arrays_moved):
    arrays = [normal(*shape, dtype=tk.bfloat16) for shape in shapes]
    with tk.emulator.profile() as profile:
        values_and_gradients(function, leaves(arrays, device))
    # Where two leaves get one gradient, the tape copies it.
    counts = [launch.counts for launch in profile.launches if not launch.name.startswith("copy")]
    least = arrays_moved * arrays[0].nbytes
    assert least <= sum(each.global_bytes for each in counts) <= 1.15 * least
    assert profile.counts.wide_share >= 0.9
