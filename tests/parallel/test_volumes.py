"""The collectives of each strategy, counted on `meta`, against the published formulas."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

import toolkit as tk
from toolkit.planner.compare import train_step

BATCH, LENGTH, WIDTH, BYTES = 16, 128, 512, 2
CONFIG = tk.nn.TransformerConfig(vocabulary=8192, context=LENGTH, width=WIDTH, heads=8, layers=1)
IDS = np.zeros((BATCH, LENGTH), np.int32)


def step(axes, config=CONFIG, **strategy):
    """The model, and the entries of a training step. Those of the loss's scalars are left out."""
    model = tk.parallelize(tk.nn.Transformer(config, tk.bfloat16, "meta"), tk.Mesh(axes), **strategy)
    with tk.ledger() as log:
        train_step(model, tk.nn.AdamW(model.parameters()), IDS, IDS)
    return model, [entry for entry in log.entries if entry.source.ndim]


def of_one_layer(axes, config=CONFIG, keep=lambda entry: entry.source.ndim == 3, **strategy):
    """What a second layer adds, among the collectives of activations: calls by pass and kind, and elements sent."""
    two, one = (
        list(filter(keep, step(axes, dataclasses.replace(config, layers=layers), **strategy)[1])) for layers in (2, 1)
    )
    calls = Counter((each.phase, each.collective) for each in two)
    calls.subtract((each.phase, each.collective) for each in one)
    return +calls, (sent(two) - sent(one)) / BYTES


def sent(entries):
    return sum(entry.bytes_per_device for entry in entries)


def each_pass(*collectives):
    return {(phase, collective): 2 for phase in ("forward", "backward") for collective in collectives}


@pytest.mark.parametrize("t", [2, 8])
def test_tensor_and_sequence_parallel_send_the_same(t):
    elements = 8 * BATCH * LENGTH * WIDTH * (t - 1) / t
    assert of_one_layer({"tp": t}, tensor="tp") == (each_pass("all_reduce"), elements)
    assert of_one_layer({"tp": t}, tensor="tp", sequence=True) == (each_pass("all_gather", "reduce_scatter"), elements)


def test_tensor_parallel_sends_only_its_share_of_a_split_batch():
    def on_tp(entry):
        return entry.mesh_axis == "tp"

    elements = 8 * (BATCH // 4) * LENGTH * WIDTH * (2 - 1) / 2
    assert of_one_layer({"dp": 4, "tp": 2}, keep=on_tp, data="dp", tensor="tp") == (each_pass("all_reduce"), elements)


@pytest.mark.parametrize(("axes", "data"), [({"ep": 4}, ()), ({"ep": 8}, ()), ({"dp": 2, "ep": 4}, "dp")])
def test_experts_take_two_all_to_alls_each_way(axes, data):
    experts, devices, shards = 8, axes["ep"], tk.Mesh(axes).size
    config = dataclasses.replace(CONFIG, experts=experts, k=2, capacity_factor=1.25, groups=shards)
    capacity = 1.25 * 2 * (BATCH * LENGTH // shards) / experts
    entries = [entry for entry in step(axes, config, expert="ep", data=data)[1] if entry.op != "grad"]
    large = [entry for entry in entries if entry.source.ndim > 1]
    assert Counter((each.phase, each.collective) for each in large) == each_pass("all_to_all")
    assert {each.bytes_per_device / BYTES for each in large} == {experts * capacity * WIDTH * (devices - 1) / devices}


def test_data_parallel_reduces_each_gradient_once():
    model, entries = step({"dp": 4}, data="dp")
    assert Counter(each.collective for each in entries) == {"all_reduce": len(model.parameters())}
    # The gradients of the positions and of the four products' biases are sums, whose terms travel in float32.
    summed = LENGTH * WIDTH + (3 + 1 + 4 + 1) * WIDTH
    assert sent(entries) == (2 * BYTES * sum(each.size for each in model.parameters()) + (4 - BYTES) * summed) * 3 / 4


@pytest.mark.parametrize("tied", [True, False])
def test_sharded_parameters_are_gathered_for_each_pass_and_keep_a_share(tied):
    config = dataclasses.replace(CONFIG, tie_embeddings=tied)
    model, entries = step({"dp": 4}, config, sharded_parameters="dp")
    count, size = len(model.parameters()), sum(each.size for each in model.parameters()) * BYTES * 3 / 4
    forward, again, reduced = (
        [each for each in entries if (each.phase, each.collective) == kind]
        for kind in [("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter")]
    )
    assert (len(forward), len(reduced), len(entries)) == (count + tied, count, len(forward + again + reduced))
    assert sent(forward) == size + tied * model.tokens.weight.size * BYTES * 3 / 4
    assert sent(reduced) + size == sent(step({"dp": 4}, config, data="dp")[1])
    # Backward reads the five matrices and the three norms, but neither the lookups' tables nor the products' biases.
    assert sum(each.source.ndim > 1 for each in again) == 5 and len(again) <= 5 + 2 * 3
    moments = [each for name, each in tk.nn.AdamW(model.parameters()).state_dict().items() if "steps" not in name]
    assert all(np.prod(each.spec.region(0)[1]) * 4 == each.size for each in [*model.parameters(), *moments])


def test_a_split_vocabulary_moves_neither_the_table_nor_the_logits():
    _, entries = step({"tp": 4}, tensor="tp", vocabulary="tp")
    assert entries and not any(CONFIG.vocabulary in entry.source.shape for entry in entries)


@pytest.mark.parametrize("strategy", [{"data": "dp"}, {"data": "dp", "vocabulary": "v"}])
def test_a_sparse_gradient_moves_only_the_rows_of_the_batch(strategy):
    mesh = tk.Mesh({"dp": 4, "v": 2})
    table = tk.parallelize(tk.nn.Embedding(10**6, WIDTH, sparse=True, device="meta"), mesh, **strategy)
    with tk.ledger() as log:
        table(tk.shard(IDS, mesh, [tk.Shard(0), tk.Replicate()], "meta")).sum().backward()
    assert log.bytes_per_device == IDS.size * (WIDTH + 1) * 4 * 3 / 4
