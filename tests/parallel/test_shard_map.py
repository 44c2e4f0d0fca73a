"""Per-shard code. `test_under_mpi.py` repeats the tests named `on_four` with real ranks."""

import re

import numpy as np
import pytest

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.parallel.equal import assert_same, decoder, plain_step, results, seeded, sent
from tests.support import assert_close, leaves, normal, values_and_gradients
from toolkit import collectives as cc

LINE, GRID = tk.Mesh({"tp": 2}), tk.Mesh({"dp": 2, "tp": 2})
R, S, P = tk.Replicate(), tk.Shard, tk.Partial()
X, W = normal(8, 12, dtype=tk.float64), normal(12, 4, dtype=tk.float64)
RING = [(index, (index + 1) % 4) for index in range(4)]


def assert_like(function, reference, *arrays):
    def run(each):
        out, grads = values_and_gradients(each, leaves(arrays, "cpu"))
        return {str(index): value.numpy() for index, value in enumerate([out, *grads])}

    assert_same(run(function), run(reference))


def blocks(x):
    return x.reshape(4, 2, 12)


# Each is given [2, 12] of an [8, 12]; then where its result lies, the same on one device, and the elements sent.
COLLECTIVES = {
    "psum": (lambda x: cc.psum(x, "a"), R, lambda x: blocks(x).sum(0), 2 * 3 * 24),
    "pmean": (lambda x: cc.pmean(x, "a"), R, lambda x: blocks(x).mean(0), 2 * 3 * 24),
    "pmax": (lambda x: cc.pmax(x, "a"), R, lambda x: tk.max(blocks(x), 0), 2 * 3 * 24),
    "all_gather": (lambda x: cc.all_gather(x, "a", 1), R, lambda x: blocks(x).transpose(0, 1).reshape(2, 48), 3 * 96),
    "reduce_scatter": (lambda x: cc.reduce_scatter(x, "a", 1), S(1), lambda x: blocks(x).sum(0), 3 * 24),
    "all_to_all": (lambda x: cc.all_to_all(x, "a", 1, 0), S(1), lambda x: x * 1, 72),
    "all_to_all on one axis": (
        lambda x: cc.all_to_all(x, "a", 1, 1),
        S(0),
        lambda x: x.reshape(4, 2, 4, 3).transpose(0, 2).reshape(8, 12),
        72,
    ),
    "ppermute": (lambda x: cc.ppermute(x, "a", RING), S(0), lambda x: x.roll(2, 0), 96),
    "ppermute with gaps": (lambda x: cc.ppermute(x, "a", RING[:3]), S(0), lambda x: tk.pad(x[:6], (0, 0, 2, 0)), 72),
    "axis_index": (lambda x: x * cc.axis_index("a"), S(0), lambda x: x * (np.arange(8.0)[:, None] // 2), 0),
    "partial result": (lambda x: x * x, P, lambda x: blocks(x * x).sum(0), 0),
    "psum of what is shared": (lambda x: cc.psum(cc.psum(x, "a"), "a"), R, lambda x: 4 * blocks(x).sum(0), 4 * 3 * 24),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_has_the_right_values_gradients_and_bytes_on_four(name):
    function, placement, reference, elements = COLLECTIVES[name]
    mapped = tk.shard_map(function, mesh_of_four(a=4), [[S(0)]], [placement])
    assert_like(mapped, reference, X)
    with tk.ledger() as log:
        mapped(tk.tensor(X, device="cpu"))
    assert sent(log) == 8 * elements


def ring_matmul(x, w):
    """Rows of `w` go round the ring, and each meets its own columns of `x`."""
    count, out = cc.axis_size("a"), 0
    parts = x.reshape(len(x), count, -1)
    for step in range(count):
        owner = (cc.axis_index("a") - step) % count
        out = out + parts.index_select(1, owner.reshape(1)).squeeze(1) @ w
        w = cc.ppermute(w, "a", [(index, (index + 1) % count) for index in range(count)])
    return out


@pytest.mark.parametrize(
    "wrap", [lambda each: each, tk.to_static, tk.recompute, lambda each: tk.to_static(each, cuda_graph=True)]
)
def test_a_ring_matmul_on_four(wrap):
    mapped = wrap(tk.shard_map(ring_matmul, mesh_of_four(a=4), [[S(0)], [S(0)]], [S(0)]))
    for _ in range(3):
        assert_like(mapped, tk.ops.matmul, X, W)


def norm(x, scale, sums=True):
    squares = (x * x).sum(-1, keepdims=True)
    return x * tk.rsqrt((cc.psum(squares, "tp") if sums else squares) / 12) * scale


def plain_norm(x, scale):
    return tk.ops.rms_norm(x, scale, 0.0)


def test_a_submesh_leaves_the_other_axes_to_the_rules_on_four():
    mesh = mesh_of_four(dp=2, tp=2)
    mapped = tk.shard_map(norm, mesh["tp"], [[S(1)], [S(0)]], [S(1)])
    assert_like(mapped, plain_norm, X, X[0])
    assert_like(lambda x, scale: mapped(x + tk.shard(X * 0, mesh, [S(0), R], "cpu"), scale), plain_norm, X, X[0])
    assert mapped(tk.shard(X[:7], mesh, [S(0), R], "cpu"), X[0]).placements == [S(0), S(1)]


def test_what_the_function_closes_over_gets_the_sum_of_its_gradients():
    def one_replica(model, ids):
        return tk.shard_map(lambda ids: cc.pmean(model.loss(ids, ids), "dp"), GRID["dp"], [S(0)], [R])(ids)

    ids, model = (
        np.random.default_rng(0).integers(29, size=(4, 8)),
        seeded(lambda: decoder(layers=1, experts=4, aux_loss_weight=0)),
    )
    wanted = results(model, plain_step(model, ids, ids))
    model.zero_grad()
    (loss := one_replica(model, ids)).backward()
    assert_same(results(model, loss), wanted)


def test_nested_arguments_several_results_and_plain_values():
    def function(pair, factor, *, shift):
        return cc.psum(pair["x"] @ pair["y"].T, ("dp", "tp")) * factor + shift, pair["x"].shape

    out, shape = tk.shard_map(function, GRID, [[S(1), S(1)], None], [{}, None])(
        {"x": tk.tensor(X, device="cpu"), "y": X}, 2, shift=1
    )
    assert shape == (8, 3)
    assert_close(out, X @ X.T * 2 + 1, terms=100)


def test_each_shard_drops_other_elements_and_replicas_drop_the_same():
    ones = tk.ones(2, 256, device="cpu", requires_grad=True)
    dropped = tk.shard_map(lambda x: tk.ops.dropout(x, 0.5), GRID, [S(0), R], [S(0), R])(ones)
    dropped.sum().backward()
    first, second = dropped.numpy()
    assert 80 < (first != second).sum() < 176
    assert np.array_equal(ones.grad.numpy(), dropped.numpy())


def test_sixteen_bit_gradients_of_a_shared_weight():
    x, w = X.astype(tk.bfloat16), W.astype(tk.bfloat16)
    _, (_, grad) = values_and_gradients(tk.shard_map(tk.ops.matmul, LINE, [[S(0)], [R]], [S(0)]), leaves([x, w], "cpu"))
    out_grad = normal(8, 4, dtype=tk.bfloat16, seed=99).astype(float)
    terms = np.abs(x.astype(float)).T @ np.abs(out_grad)
    assert grad.dtype == tk.bfloat16
    assert_close(grad, x.astype(float).T @ out_grad, noise=terms * 2.0**-10)


def test_the_checks_pass_what_is_right():
    mapped = tk.shard_map(norm, LINE, [[S(1)], [S(0)]], [S(1)])
    assert "matches one device" in repr(tk.check_rule(mapped, X, X[0], mesh=LINE, device="cpu", samples=20))
    assert tk.check_grad(mapped, X[:2], X[0], device="cpu", samples=5)
    swap = tk.shard_map(lambda x: cc.ppermute(x, "tp", [(0, 1), (1, 0)]), LINE, [S(0)], [S(0)])
    assert "ok: " in repr(
        report := tk.check_rule(swap, X, mesh=LINE, device="cpu", samples=10)
    ) and "cannot run on one" in repr(report)


def test_the_checks_catch_a_missing_sum():
    product = tk.shard_map(lambda x, w: x @ w, LINE, [[S(1)], [S(0)]], [R])
    for report in tk.check_rule(product, X, W, mesh=LINE, device="cpu"), tk.check_grad(product, X, W, device="cpu"):
        assert not report and "Is a sum missing?" in repr(report)
    unsummed = tk.shard_map(lambda x, scale: norm(x, scale, sums=False), LINE, [[S(1)], [S(0)]], [S(1)])
    report = tk.check_rule(unsummed, X, X[0], mesh=LINE, device="cpu", samples=5)
    assert not report and "on one device" in report.counterexample.problem


def test_check_grad_catches_a_backward_that_lacks_its_sum():
    def scaled(sums):
        op = tk.Op(
            f"scaled_by_total_{sums}",
            inputs=["x", "total"],
            numpy=lambda x, total: x * total,
            saves=["x", "total"],
            backward=lambda call, grad: grad * call.total + (cc.psum(grad * call.x, "tp") if sums else grad * call.x),
        )
        op.backward = lambda call, grad, of_x=op.backward: (of_x(call, grad), None)
        return tk.shard_map(lambda x: op(x, cc.psum(x.detach(), "tp")), LINE, [S(0)], [S(0)])

    assert tk.check_grad(scaled(True), X[:2, :3], device="cpu")
    assert not tk.check_grad(scaled(False), X[:2, :3], device="cpu")


@pytest.mark.parametrize(
    ("function", "placements", "error", "message"),
    [
        (lambda x: x, ([S(0)], [R]), ValueError, "differs between the devices along 'tp'"),
        (lambda x: x.numpy(), ([S(0)], [R]), ValueError, "has no global value"),
        (lambda x: cc.psum(x, "dp"), ([S(0)], [R]), ValueError, "wanted one of shard_map's: ('tp',)"),
        (lambda x: cc.ppermute(x, "tp", [(0, 1), (1, 1)]), ([S(0)], [S(0)]), ValueError, "at most once"),
        (lambda x: cc.ppermute(x, "tp", [(0, 2)]), ([S(0)], [S(0)]), ValueError, "pairs of positions on 'tp'"),
        (lambda x: cc.reduce_scatter(x, "tp", 1), ([S(0)], [S(0)]), ValueError, "wanted shards of one size"),
        (lambda x: x, ([S(1)], [S(1)]), ValueError, "wanted shards of one size"),
        (lambda x: x, ([P], [R]), ValueError, "got Partial"),
        (lambda x: x, ([R, R], [R]), ValueError, "a placement for each axis"),
        (lambda x, y: x, ([[R], [R]], [R]), TypeError, "got 1 positional arguments, and in_placements for 2"),
        (lambda x: x, ([R], [[R], [R]]), ValueError, "it gave 1 results"),
    ],
)
def test_mistakes_are_named(function, placements, error, message):
    with pytest.raises(error, match=re.escape(message)):
        tk.shard_map(function, LINE, *placements)(tk.tensor(X[:, :3], device="cpu"))


def test_a_collective_outside_shard_map_says_so():
    with pytest.raises(RuntimeError, match=r"inside tk\.shard_map"):
        cc.psum(tk.shard(X, LINE, [S(0)], "cpu"), "tp")


def test_a_sparse_lookup_gets_a_dense_gradient():
    ids = np.array([0, 3, 3, 5])
    lookup = tk.shard_map(lambda ids, table: tk.ops.embedding(ids, table, sparse=True), LINE, [[S(0)], [R]], [S(0)])
    assert_like(lambda table: lookup(ids, table), lambda table: tk.ops.embedding(ids, table), X)
