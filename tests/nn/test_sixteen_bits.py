"""16-bit values are added in float32 and rounded once: in updates, in gradients, and across ranks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import toolkit as tk
from tests.program.models import MODES, eager
from tests.support import normal
from toolkit.viz.reshards import bytes_sent

halves = pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16], ids=str)
OPTIMIZERS = {
    "adamw": lambda parameters, **options: tk.nn.AdamW(parameters, lr=1e-4, **options),
    "sgd": lambda parameters, **options: tk.nn.SGD(parameters, lr=1e-5, momentum=0.9, weight_decay=0.1, **options),
}


def rounded_sum(terms):
    return np.sum(terms, axis=0, dtype=np.float64).astype(terms[0].dtype)


@halves
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_parameter_is_the_rounding_of_a_float32_run(device, name, sparse, dtype):
    found = []
    for each, options in ((dtype, {}), (tk.float32, {}), (dtype, {"master_weights": False})):
        table = tk.tensor(np.ones((4, 8)), each, device, requires_grad=True)
        optimizer = OPTIMIZERS[name]([table], **options)
        for step in range(50):
            if step == 5:
                with tk.no_grad():  # rows that the user writes start again from the new value
                    table.copy_(np.where([[1], [0], [0], [0]], 2, table.numpy().astype(np.float32)))
            optimizer.zero_grad()
            tk.ops.embedding([0, 2], table, sparse=sparse).sum().backward()
            optimizer.step()
        found.append(table.numpy())
    assert_array_equal(found[0], found[1].astype(dtype), strict=True)
    assert (found[0][2] < 1).all() and (found[2][2] == 1).all()


def test_norm_gains_move_in_bfloat16():
    model = tk.nn.Transformer(tk.nn.TransformerConfig(vocabulary=64, context=16, width=32), tk.bfloat16, "cpu")
    optimizer, ids = tk.nn.AdamW(model.parameters(), lr=3e-4), np.random.default_rng(0).integers(64, size=(4, 17))
    for _ in range(40):
        optimizer.zero_grad()
        model.loss(ids[:, :-1], ids[:, 1:]).backward()
        optimizer.step()
    assert (model.norm.weight.numpy() != 1).mean() > 0.5


@halves
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("wrap", [eager, *MODES.values()], ids=["eager", *MODES])
def test_gradients_of_many_backward_passes(device, wrap, sparse, dtype):
    table = tk.tensor(np.zeros((3, 8)), dtype, device, requires_grad=True)
    add = wrap(lambda grad: tk.ops.embedding([1], table, sparse=sparse).backward(grad))
    for first in (4096, 2048):
        table.grad = None
        terms = [np.full((1, 8), value, dtype) for value in (first, *[1] * (4 if sparse else 32), -first)]
        for term in terms:
            add(term)
        assert_array_equal(table.grad.numpy()[1:2], rounded_sum(terms), strict=True)


@halves
def test_a_gradient_that_is_changed_in_place_starts_again(device, dtype):
    w = tk.tensor(np.zeros(7), dtype, device, requires_grad=True)
    for value in (4096, 1, 1):
        w.backward(np.full(7, value, dtype))
    w.grad.copy_(0)
    w.backward(np.full(7, 0.25, dtype))
    assert w.grad.tolist() == [0.25] * 7


@halves
@pytest.mark.parametrize("placement", [tk.Replicate(), tk.Shard(0)], ids=str)
def test_gradients_of_many_uses_in_one_pass(dtype, placement):
    w = tk.tensor(np.ones(2), dtype, "cpu", requires_grad=True)
    for factors in ([1, 1, 256], [*[1] * 16, 4096, *[1] * 16]):
        w.grad = None
        inputs = [
            tk.shard(np.array([[each] * 2, [0, 0]], dtype), tk.Mesh({"a": 2}), [placement], "cpu") for each in factors
        ]
        sum((x * w).astype(tk.float32).sum() for x in inputs).backward()
        assert w.grad.tolist() == [sum(factors)] * 2


@halves
@pytest.mark.parametrize("ranks", [3, 64, 1024])
def test_a_mean_and_a_sum_over_many_ranks(ranks, dtype):
    values, mesh = np.full(1024, 1.1, dtype), tk.Mesh({"dp": ranks})
    x = tk.shard(values, mesh, [tk.Shard(0)], "cpu", requires_grad=True)
    assert_array_equal(x.mean().numpy(), values[0], strict=True)
    assert_array_equal(x.sum().numpy(), rounded_sum(values), strict=True)
    x.mean().backward()
    assert_array_equal(x.grad.numpy(), np.full(1024, 2**-10, dtype), strict=True)


@halves
def test_partial_sums_neither_overflow_nor_lose_small_terms(device, dtype):
    mesh = tk.Mesh({"a": 2, "b": 2})
    values = np.array([49152, 49152, 1, 0, -49152, -49152, 2, 0], dtype)
    assert tk.shard(values, mesh, [tk.Shard(0), tk.Replicate()], device).sum().item() == 3
    assert tk.shard(values, mesh, [tk.Shard(0), tk.Shard(0)], device).mean().item() == 0.375
    assert tk.from_local([values[:4], values[4:]], tk.Mesh({"a": 2}), [tk.Partial()], device=device).sum().item() == 3


@halves
@pytest.mark.parametrize("target", [tk.Replicate(), tk.Shard(0)], ids=str)
def test_a_reduction_sends_16_bits_and_rounds_once(device, target, dtype):
    terms = [normal(9, 8, dtype=dtype, seed=rank) for rank in range(16)]
    with tk.ledger() as log:
        total = tk.from_local(terms, tk.Mesh({"a": 16}), [tk.Partial()], device=device).reshard([target])
    assert_array_equal(total.numpy(), rounded_sum(terms), strict=True)
    assert log.entries[0].total_bytes == terms[0].nbytes * 15 * (2 if target == tk.Replicate() else 1)


# Each pair's sum needs more than 16 bits, and the first two pairs' too.
TERMS = np.array([4096, 1, 1, 1, 1, 1, 2, -4096])
GRID = tk.Mesh({"a": 2, "b": 2})


def batch_of_products(x, bias):
    return tk.ops.matmul(x.reshape(4, 2, 4), np.eye(4, dtype=x.dtype)[None], bias).reshape(8, 4)


USES = {
    "added": lambda x, w: x + w,
    "sliced and reshaped": lambda x, w: x + w[:4].reshape(1, 4),
    "scaled": lambda x, w: x + w * 1,
    "expanded": lambda x, w: x + w.expand(8, 4),
    "as a bias": lambda x, w: tk.ops.matmul(x, np.eye(4, dtype=x.dtype), w),
    "shared by a batch, recomputed": tk.recompute(lambda x, w: tk.ops.relu(batch_of_products(x, w) + 1)),
    "made by a trace": lambda x, w: x + tk.to_static(lambda w: w[:4])(w),
}


@halves
@pytest.mark.parametrize("wrap", [eager, *MODES.values()], ids=["eager", *MODES])
@pytest.mark.parametrize("use", USES)
def test_a_gradient_that_is_summed_over_ranks_is_rounded_once(use, wrap, dtype):
    grad = tk.shard(np.tile(TERMS[:, None], 4).astype(dtype), GRID, [tk.Shard(0)] * 2, "cpu")
    replicated, sharded = tk.Replicate(), tk.Shard(0)
    for placements in (None, [replicated] * 2, [replicated, sharded], [sharded] * 2, [tk.Partial(), replicated]):
        w = tk.zeros(4, dtype=dtype, device="cpu", mesh=placements and GRID, placements=placements, requires_grad=True)
        function = wrap(USES[use])
        for _ in range(3):
            w.grad = None
            function(tk.zeros_like(grad), w).backward(grad)
            assert_array_equal(w.grad.numpy(), np.full(4, 7, dtype), strict=True)


@halves
def test_a_sum_in_a_users_backward_is_rounded_once(dtype):
    def backward(call, grad):
        return None, grad.sum(0)

    rule = tk.sharding.einsum_rule("mn,n->mn")
    shift = tk.Op("shift", inputs=("x", "w"), numpy=np.add, rule=rule, backward=backward)
    grad = tk.shard(TERMS[:, None].astype(dtype), GRID, [tk.Shard(0)] * 2, "cpu")
    w = tk.zeros(1, dtype=dtype, device="cpu", requires_grad=True)
    shift(grad, w).backward(grad)
    assert w.grad.tolist() == [7]


@halves
def test_a_weight_that_is_sharded_on_one_axis_and_replicated_on_another(dtype):
    """Its gradient is reduced by two reshards: the one that undoes its gathering, and the one that places `.grad`."""
    x = tk.shard(np.array([[4096] * 2, [1] * 2, [2] * 2, [-4096] * 2], dtype), GRID, [tk.Shard(0)] * 2, "cpu")
    w = tk.shard(np.zeros((2, 1), dtype), GRID, [tk.Replicate(), tk.Shard(0)], "cpu", requires_grad=True)
    out = x @ w.reshard([tk.Replicate()] * 2)
    out.backward(tk.ones_like(out))
    assert w.grad.tolist() == [[3], [3]]


@halves
def test_a_summed_gradient_and_that_of_a_product_are_reduced_together(dtype):
    x = tk.shard(np.ones((4, 2), dtype), tk.Mesh({"a": 2}), [tk.Shard(0)], "cpu")
    w = tk.zeros(2, 2, dtype=dtype, device="cpu", requires_grad=True)
    out = (x @ w)[:, None] + w
    with tk.ledger() as log:
        out.backward(tk.ones_like(out))
    assert ([each.collective for each in log.entries], w.grad.dtype) == (["all_reduce"], dtype)
    assert w.grad.tolist() == [[12, 12]] * 2


@halves
@pytest.mark.parametrize("shape", [(3,), (1, 3), (2, 1, 3)], ids=str)
def test_a_bias_that_a_batch_of_products_shares(device, shape, dtype):
    bias = tk.zeros(shape, dtype=dtype, device=device, requires_grad=True)
    grad = np.broadcast_to(TERMS.reshape(4, 2, 1), (2, 4, 2, 3)).astype(dtype)
    tk.ops.matmul(np.ones((2, 4, 2, 1), dtype), np.ones((4, 1, 3), dtype), bias).backward(grad)
    assert_array_equal(bias.grad.numpy(), np.full(shape, 7 if len(shape) == 3 else 14, dtype), strict=True)


def test_the_ledger_a_graph_a_price_and_a_picture_count_the_same_bytes():
    terms = tk.from_local([np.ones(64, tk.bfloat16)] * 4, GRID, [tk.Partial()] * 2, device="cpu")
    whole = [tk.Replicate()] * 2

    def reduce(x):
        return x.reshard(whole)

    # Each device sends 32 terms in 16 bits; 16 sums of two in float32; then 16 and 32 rounded sums.
    expected = [("reduce_scatter", 64), ("all_reduce", 64 + 32), ("all_gather", 64)]
    replayed, ledgers = tk.to_static(reduce, cuda_graph=True), [tk.price(reduce, terms).ledger]
    for run in (reduce, replayed, replayed, replayed):
        with tk.ledger() as log:
            run(terms)
        ledgers.append(log)
    for log in ledgers:
        assert [(each.collective, each.bytes_per_device) for each in log.entries] == expected
    assert [(each.op, each.bytes_per_device) for each in replayed.trace(terms).forward.collectives] == expected
    pictured = bytes_sent(terms.spec, terms.spec.reduced(), terms.dtype)
    assert [(step.kind, size // 4) for step, size in pictured.items()] == expected
