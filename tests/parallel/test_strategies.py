"""Each strategy trains as one device does. `test_under_mpi.py` repeats `test_a_job_of_ranks` with real ranks."""

import dataclasses
import functools

import numpy as np
import pytest

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.support import assert_close, parameter_noise

# No mesh axis divides the vocabulary, the length or the hidden units.
DENSE = tk.nn.TransformerConfig(vocabulary=29, context=7, width=32, layers=2, heads=4, hidden=19, dropout=0.1)
EXPERTS = dataclasses.replace(DENSE, experts=4, groups=4)
SPARSE = dataclasses.replace(DENSE, sparse_embeddings=True, tie_embeddings=False)
IDS, LABELS = np.random.default_rng(0).integers(29, size=(2, 4, 7), dtype=np.int32)
MEGATRON = {"tensor": "tp", "sequence": True, "vocabulary": "tp"}
EVERYTHING = {"expert": "dp", "sharded_parameters": "dp", **MEGATRON}


def build(config, device="cpu"):
    tk.seed(0)
    return tk.nn.Transformer(config, device=device)


def train(model, mesh=None, wrap=lambda step: step, steps=2, **strategy):
    """The losses, the first gradients and the last weights, and the first step's ledger."""
    model = tk.parallelize(model, mesh, **strategy) if mesh else model
    # Adam would blow up the rounding noise in a gradient that is truly zero, such as the key bias's.
    optimizer = tk.nn.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(ids, labels):
        optimizer.zero_grad()
        loss = model.loss(ids, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    with tk.ledger() as log:
        losses = [step(IDS, LABELS)]
    assert all(each.grad.placements == each.placements for each in model.parameters())
    found = {f"{name}.grad": each.grad.numpy() for name, each in model.named_parameters()}
    losses += [step(IDS, LABELS) for _ in range(steps - 1)]
    found |= {name: each.numpy() for name, each in model.named_parameters()}
    return {"losses": np.float32([loss.item() for loss in losses]), **found}, log


@functools.cache
def on_one_device(config, steps):
    noises = parameter_noise(lambda: build(config), lambda model: train(model, steps=steps)[0].values())
    return train(build(config), steps=steps)[0], noises


def assert_trains_alike(config, mesh, steps=2, device="cpu", **options):
    found, log = train(build(config, device), mesh, steps=steps, **options)
    results, noises = on_one_device(config, steps)
    for (name, expected), noise in zip(results.items(), noises, strict=True):
        try:
            assert_close(found[name], expected, noise=noise)
        except AssertionError as error:
            error.add_note(name)
            raise
    return log


@pytest.mark.parametrize(
    ("config", "axes", "strategy"),
    [
        (DENSE, {"dp": 3}, {"data": "dp"}),
        (DENSE, {"tp": 3}, {"tensor": "tp"}),
        (DENSE, {"tp": 2}, {"tensor": "tp", "sequence": True}),
        (DENSE, {"v": 4}, {"vocabulary": "v"}),
        (DENSE, {"dp": 3}, {"sharded_parameters": "dp"}),
        (DENSE, {"dp": 2, "tp": 2}, {"data": "dp", **MEGATRON}),
        (DENSE, {"tp": 2, "dp": 2}, {"sharded_parameters": "dp", **MEGATRON}),
        (DENSE, {"dp": 1, "tp": 1}, {"sharded_parameters": "dp", **MEGATRON}),
        (SPARSE, {"dp": 2, "v": 3}, {"data": "dp", "vocabulary": "v"}),
        (SPARSE, {"dp": 2}, {"vocabulary": "dp", "data": "dp"}),
        (SPARSE, {"dp": 2, "tp": 2}, {"sharded_parameters": "dp", **MEGATRON}),
        (EXPERTS, {"ep": 4}, {"expert": "ep"}),
        (EXPERTS, {"ep": 3}, {"expert": "ep"}),
        (EXPERTS, {"ep": 2, "dp": 2}, {"expert": "ep", "data": "dp"}),
        (EXPERTS, {"dp": 2, "ep": 2, "tp": 2}, {"sharded_parameters": "dp", "expert": "ep", **MEGATRON}),
        (dataclasses.replace(EXPERTS, recompute=True), {"dp": 2, "tp": 2}, EVERYTHING),
    ],
    ids=lambda value: "+".join(f"{name}={each}" for name, each in value.items()) if isinstance(value, dict) else "",
)
def test_a_strategy_equals_one_device(config, axes, strategy):
    assert_trains_alike(config, tk.Mesh(axes), **strategy)


@pytest.mark.parametrize(
    ("config", "strategy"), [(EXPERTS, EVERYTHING), (SPARSE, {"data": "dp", **MEGATRON})], ids=["experts", "sparse"]
)
def test_a_job_of_ranks(config, strategy):
    """Equal to one device, and with the ledger of an in-process mesh."""
    logs = (
        assert_trains_alike(config, mesh_of_four(dp=2, tp=2), **strategy),
        train(build(config), tk.Mesh({"dp": 2, "tp": 2}), steps=1, **strategy)[1],
    )
    ours, local = ([(*dataclasses.astuple(each)[:6], str(each.target)) for each in log.entries] for log in logs)
    assert ours and ours == local


def test_a_job_of_ranks_replays_a_graph():
    as_graph = functools.partial(tk.to_static, cuda_graph=True)
    assert_trains_alike(DENSE, mesh_of_four(dp=2, tp=2), steps=4, wrap=as_graph, data="dp", tensor="tp")


@pytest.mark.slow
def test_every_strategy_at_once_on_cuda_kernels():
    assert_trains_alike(EXPERTS, tk.Mesh({"dp": 2, "tp": 2}), device="emulator", **EVERYTHING)


@pytest.mark.parametrize(
    ("strategy", "error", "message"),
    [
        ({"data": "pp"}, ValueError, "mesh axis: got 'pp'"),
        ({"data": "dp", "tensor": "dp"}, ValueError, "does not also split the batch"),
        ({"sequence": True}, ValueError, "without `tensor`"),
        ({"tensor": "tp", "sequence": "dp"}, TypeError, "sequence: got 'dp'"),
        ({"expert": "dp"}, ValueError, "the model has no MoE layer"),
    ],
)
def test_a_bad_strategy_leaves_the_model_alone(strategy, error, message):
    model = tk.nn.Transformer(DENSE, device="meta")
    with pytest.raises(error, match=message):
        tk.parallelize(model, tk.Mesh({"dp": 2, "tp": 2}), **strategy)
    assert all(each.mesh is None for each in model.parameters())


def test_a_model_can_be_spread_again_and_a_tied_table_stays_one():
    (noise,) = parameter_noise(lambda: build(DENSE).eval(), lambda model: [model(IDS)])
    model = tk.parallelize(build(DENSE).eval(), tk.Mesh({"tp": 2}), **MEGATRON)
    before, count = model(IDS).numpy(), len(model.parameters())
    tk.parallelize(model, tk.Mesh({"dp": 4}), sharded_parameters="dp")
    assert len(model.parameters()) == count
    assert_close(model(IDS), before, noise=noise)
