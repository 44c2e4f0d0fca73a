"""`check_rule` on every op that ships.

Each scenario runs once on one device, forward and backward. Every op call in it becomes a case, with the inputs that
it really got. So a new op needs only a line here that reaches it.
"""

import functools

import numpy as np
import pytest

import toolkit as tk
from tests.support import normal
from toolkit import ops
from toolkit.core import registry
from toolkit.core.apply import watcher
from toolkit.core.tape import setting
from toolkit.ops.attention.op import packed_attention
from toolkit.ops.norm.residual.op import bias_dropout_residual_op

SHIPPED = dict(sorted(registry.ops.items()))
MESHES = {"4": tk.Mesh({"a": 4}), "2x3": tk.Mesh({"a": 2, "b": 3}), "2x2x2": tk.Mesh({"a": 2, "b": 2, "c": 2})}
IDS = np.array([[0, 6, 2, 2], [5, 1, 6, 3], [4, 4, 0, 1]], np.int32)


def leaf(*shape, seed=0):
    return tk.tensor(normal(*shape, seed=seed), device="cpu", requires_grad=True)


def moe(tokens, **options):
    gates = ops.softmax(leaf(tokens, 4))
    y, weights, index, offset, _ = ops.moe_gate_dispatch(leaf(tokens, 5), gates, normal(4) / 9, k=2, **options)
    return ops.moe_combine(y * y, weights, index, options.get("groups", 1)), ops.moe_aux_loss(gates, offset)


def update(optimizer, sparse=False, **options):
    table = leaf(7, 5)
    step = optimizer([table], lr=0.1, **options)
    for _ in range(2):
        ops.embedding(IDS, table, sparse=sparse).backward(normal(3, 4, 5))
    tk.nn.clip_grad_norm_([table], 1.0)
    step.step()


def residual(*norm, **attrs):
    inputs = (leaf(3, 4, 6), leaf(6), leaf(3, 4, 6, seed=1), np.array([1, 2]), *norm)
    return bias_dropout_residual_op(*inputs, rate=0.25, keep_scale=2.0, **attrs)[0]


def selected_rows():
    rows = tk.SelectedRows(tk.tensor(IDS.ravel(), device="cpu"), normal(12, 5), 7)
    return [part.merge().to_dense() for part in rows.split([3, 4])]


def two_passes_in_16_bits():
    x = tk.tensor(normal(4, 6), tk.bfloat16, "cpu", requires_grad=True)
    for seed in range(2):
        x.backward(normal(4, 6, dtype=x.dtype, seed=seed))


def relations():
    left, right = (tk.tensor(np.round(normal(*shape)), device="cpu") for shape in [(4, 6), (6,)])  # with ties
    return left < right, left <= right, left != right.numpy()


def one_element_at_a_time():
    x = tk.tensor(np.abs(normal(4, 6)) + 0.5, device="cpu", requires_grad=True)
    return *(each(x) for each in (ops.exp, ops.log, ops.sqrt, ops.tanh)), x**3, ops.relu(x - 1), ops.gelu(x), 2 / x


SCENARIOS = [
    lambda: (leaf(4, 6) + leaf(6), leaf(4, 1) - leaf(4, 6), leaf(4, 6) * leaf(4, 1), leaf(4, 6) / (leaf(6) + 5)),
    lambda: (leaf(4, 6) * 3, leaf(4, 6).astype(tk.float64), leaf(4, 6).clone(), leaf(4, 6).detach().copy_(1)),
    lambda: (leaf(6, 4).reshape(3, 2, 4), leaf(3, 4, 5).transpose(2, 0, 1), leaf(4, 6)[:, 1:5:2]),
    lambda: ops.concatenate([leaf(4, 2), leaf(4, 3)], axis=1),
    lambda: (leaf(3, 4, 5).mean((0, 2)), leaf(4, 6).max(1)),
    lambda: (ops.matmul(leaf(4, 6), leaf(6, 5), leaf(5)), ops.matmul(leaf(3, 4, 6), leaf(3, 5, 6), transpose_b=True)),
    lambda: ops.dropout(leaf(4, 6)),
    one_element_at_a_time,
    relations,
    two_passes_in_16_bits,
    lambda: (ops.softmax(leaf(4, 6)), ops.cross_entropy(leaf(3, 4, 7), IDS, ignore_index=2)),
    lambda: (ops.layer_norm(leaf(3, 4, 6), leaf(6), leaf(6, seed=1)), ops.fast_ln(leaf(4, 6), leaf(6), leaf(6))[0]),
    lambda: ops.layer_norm(leaf(4, 3, 2), begin_norm_axis=1),
    lambda: residual(leaf(6, seed=2), leaf(6, seed=3), epsilon=1e-5),
    lambda: residual(None, None),
    lambda: ops.attention(leaf(3, 5, 4, 8), leaf(3, 7, 2, 8), leaf(3, 7, 2, 8, seed=1), None, "last", 0.25),
    lambda: ops.attention(leaf(3, 5, 4, 8), leaf(3, 7, 1, 8), leaf(3, 7, 1, 8, seed=1), None, "last", 0.25),
    lambda: packed_attention(leaf(2, 5, 3, 4, 8), causal=True, dropout_rate=0.25),
    lambda: ops.embedding(IDS, leaf(7, 5), padding_idx=2),
    selected_rows,
    lambda: moe(12, capacity=1, groups=6),
    lambda: moe(8, capacity=3, use_pad=False),
    lambda: update(tk.nn.AdamW),
    lambda: update(tk.nn.SGD, momentum=0.9),
    lambda: update(tk.nn.AdamW, sparse=True),
    lambda: update(tk.nn.SGD, sparse=True, momentum=0.9),
]


@functools.cache
def cases():
    """For each op, its calls: example arrays and attributes, once for each set of shapes and attributes."""
    found = {}

    def keep(plan, inputs, attrs, made):
        arrays = [None if value is None else value.numpy() for value in inputs]
        key = repr(([None if array is None else array.shape for array in arrays], attrs))
        found.setdefault(plan.op.name, {}).setdefault(key, (arrays, attrs))

    with setting(watcher, keep):
        for scenario in SCENARIOS:
            outputs = scenario()
            for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
                if output is not None and output.requires_grad:
                    output.backward(normal(*output.shape, dtype=output.dtype, seed=9), retain_graph=True)
    return {name: list(calls.values()) for name, calls in found.items()}


def check(name, mesh, samples, most_calls):
    calls = cases().get(name, [])[:most_calls]
    assert calls, f"no scenario in this file calls {name}; add one"
    where = {"mesh": MESHES[mesh], "device": "cpu"}
    for arrays, attrs in calls:
        report = tk.check_rule(SHIPPED[name], *arrays, samples=samples // len(calls), **where, **attrs)
        assert report.ok, report


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", SHIPPED)
def test_a_sample_of_placements(name, mesh):
    check(name, mesh, samples=24, most_calls=2)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", SHIPPED)
def test_many_placements(name, mesh):
    check(name, mesh, samples=120, most_calls=4)
