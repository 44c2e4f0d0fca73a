"""Every op family, a graph and the demo's step on `cuda`, over the stand-in driver.

The PTX is the emulator's, and at these sizes so are the launch shapes, so the results must have the same bits.
"""

from pathlib import Path

import numpy as np
import pytest

import toolkit as tk
from tests.program.models import training_step
from tests.support import normal
from toolkit import ops
from toolkit.demo import training
from toolkit.devices import device_problem
from toolkit.ops.attention.packing.op import pack_op
from toolkit.ops.loss.padded_logits.op import padded_cross_entropy
from toolkit.ops.norm.add_norm.op import add_layer_norm_op
from toolkit.ops.norm.residual.op import bias_dropout_residual_op

if device_problem("emulator") or not device_problem("cuda"):
    pytest.skip("needs NVIDIA's compiler and no GPU", allow_module_level=True)

from tests.devices.fake_gpu import fake_gpu

IDS = np.array([[0, 6, 2, 2], [5, 1, 6, 3]], np.int32)


@pytest.fixture(scope="module")
def gpu():
    with fake_gpu() as fake:
        yield fake


def experts(leaf):
    gates = ops.softmax(leaf(8, 4))
    y, weights, index, offset, _ = ops.moe_gate_dispatch(leaf(8, 8), gates, None, k=2, capacity=3)
    return ops.moe_combine(y, weights, index) * ops.moe_aux_loss(gates, offset)


def decode(leaf):
    x = leaf(1, 1, 2, 8).detach()
    return tk.nn.KVCache(1, 1, 4, 2, 8, device=x.device).attend(0, ops.rope(x, [3]), x, x)


def ring(leaf):
    x = leaf(1, 5, 2, 8)
    on_mesh = x * tk.shard(np.ones((), np.float32), tk.Mesh({"cp": 2}), [tk.Replicate()], x.device)
    return ops.ring_attention(on_mesh, x, x, "cp", causal=True)


def dropless(leaf):
    x = leaf(8, 8)
    return tk.nn.MoE(8, 8, 4, capacity_factor=None, device=x.device)(x)


def update(leaf, sparse):
    table = leaf(7, 8)
    ops.embedding(IDS, table, sparse=sparse).backward(normal(2, 4, 8))
    tk.nn.clip_grad_norm_([table], 1.0)
    tk.nn.AdamW([table], lr=0.1).step()
    return table.detach()


def two_passes(leaf):
    x = leaf(4, 8, dtype=tk.bfloat16)
    for seed in range(2):
        x.backward(normal(4, 8, dtype=x.dtype, seed=seed))
    return x.grad


def residual(leaf):
    inputs = leaf(2, 4, 8), leaf(8), leaf(2, 4, 8), np.array([1, 2]), None, None
    return bias_dropout_residual_op(*inputs, rate=0.25, keep_scale=2.0)[0]


# The families that a sample must reach, and the sample.
SAMPLES = {
    "attention": lambda leaf: ops.attention(*(leaf(1, 5, 2, 8) for _ in "qkv"), causal=True),
    "attention/context": ring,
    "attention/packing": lambda leaf: pack_op(*(leaf(3, 2, 4) for _ in "qkv"), None, None, None)[0],
    "builders elementwise/cast": lambda leaf: ops.gelu(leaf(4, 8)).astype(tk.float16).astype(tk.float32) * 2,
    "attention/cache attention/rope": decode,
    "loss/cross_entropy matmul": lambda leaf: ops.linear_cross_entropy(leaf(2, 4, 8), leaf(7, 8), IDS),
    "matmul/grouped moe/assign": dropless,
    "norm/rms_norm norm/split": lambda leaf: ops.split_rms_norm(ops.rms_norm(leaf(4, 8), leaf(8)), leaf(8)),
    "dropout": lambda leaf: ops.dropout(leaf(4, 8)),
    "embedding optim/clip optim/dense": lambda leaf: update(leaf, sparse=False),
    "embedding/selected_rows optim/sparse sorting": lambda leaf: update(leaf, sparse=True),
    "indexing sorting/cumsum sorting/order": lambda leaf: leaf(4, 8).sort()[0].cumsum(1),
    "loss/cross_entropy": lambda leaf: ops.cross_entropy(leaf(2, 4, 8), IDS),
    "loss/cross_entropy matmul reduce": lambda leaf: padded_cross_entropy(leaf(2, 4, 8), leaf(7, 8), IDS),
    "matmul": lambda leaf: ops.matmul(leaf(4, 8), leaf(8, 8)),
    "moe/aux_loss moe/combine moe/gate_dispatch": experts,
    "norm/add_norm": lambda leaf: add_layer_norm_op(leaf(4, 8), None, None, leaf(8), leaf(8))[0],
    "norm/layer_norm": lambda leaf: ops.layer_norm(leaf(4, 8), leaf(8), leaf(8)),
    "norm/residual": residual,
    "optim/running_sum": two_passes,
    "random": lambda leaf: tk.randn_like(leaf(4, 8)),
    "reduce": lambda leaf: leaf(4, 8).sum(0),
}


def test_every_family_has_a_sample():
    root = Path(ops.__file__).parent
    families = {path.parent.relative_to(root).as_posix() for path in root.rglob("cuda.py")}
    assert families == {family for names in SAMPLES for family in names.split()}


def results(sample, device):
    leaves = []

    def leaf(*shape, dtype=tk.float32):
        leaves.append(tk.tensor(normal(*shape, dtype=dtype, seed=len(leaves)), device=device, requires_grad=True))
        return leaves[-1]

    tk.seed(0)
    out = sample(leaf)
    if not out.requires_grad:
        return [out.numpy()]
    out.backward(normal(*out.shape, seed=9))
    return [each.numpy() for each in (out, *(each.grad for each in leaves))]


def assert_same_bits(found, expected):
    assert all(np.isfinite(each.astype(float)).all() for each in found)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


def mangled(family):
    return "".join(f"{len(part)}{part}" for part in ("ops", *family.split("/")))


@pytest.mark.parametrize("families", SAMPLES)
def test_a_sample_gives_the_emulators_bits(gpu, families):
    gpu.launches.clear()
    assert_same_bits(results(SAMPLES[families], "cuda"), results(SAMPLES[families], "emulator"))
    kernels = " ".join(launch.module.program.kernel.name for launch in gpu.launches)
    assert [family for family in families.split() if mangled(family) not in kernels] == []


@pytest.mark.slow
def test_the_demos_step_as_a_graph_gives_the_emulators_bits(gpu):
    tokens = np.random.default_rng(0).integers(256, size=(3, 2, training.CONFIG.context + 1))

    def train(device, wrap):
        model = training.build_model(device)
        step = wrap(training_step(model, tk.nn.AdamW(model.parameters())))
        losses = [step(tk.tensor(batch, device=device)).numpy() for batch in tokens]
        return losses + [each.numpy() for each in model.parameters()]

    expected = train("emulator", lambda step: step)
    assert_same_bits(train("cuda", lambda step: step), expected)
    assert_same_bits(train("cuda", tk.to_static(cuda_graph=True)), expected)
    assert gpu.graph_launches
