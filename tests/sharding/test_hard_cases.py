"""Inputs that have broken sharding libraries. These run in this process, and again from `test_under_mpi.py`.

A job has four ranks, so "two ranks" is the first axis of a 2x2 mesh. Ranks that fail are in `tests/comm`.
"""

import numpy as np
import pytest

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.support import assert_close, normal
from toolkit import Partial, Replicate, Shard


def over_two(values, placement, requires_grad=False):
    return tk.shard(np.float32(values), mesh_of_four(a=2, b=2), [placement, Replicate()], "cpu", requires_grad)


def partial_sum(first, second):
    pieces = np.float32([first, first, second, second])
    return tk.from_local(pieces, mesh_of_four(a=2, b=2), [Partial(), Replicate()], device="cpu")


@pytest.mark.parametrize(("rows", "pieces"), [(10, [3, 3, 3, 1]), (5, [2, 2, 1, 0])])
def test_an_uneven_split_has_ceil_sized_pieces(rows, pieces):
    mesh, values = mesh_of_four(a=4), normal(rows, 3)
    x = tk.shard(values, mesh, [Shard(0)], "cpu")
    assert x.shape == (rows, 3)
    for there in (Replicate(), Shard(1), Partial()):
        back = x.reshard([there]).reshard([Shard(0)])
        for rank in mesh.local_ranks:
            np.testing.assert_array_equal(back.local(rank), np.split(values, np.cumsum(pieces))[rank], strict=True)


def test_pieces_that_do_not_fit_the_split():
    mesh = mesh_of_four(a=4)
    pieces = [np.zeros((rank + 2, 1)) if rank in mesh.local_ranks else None for rank in range(4)]
    with pytest.raises(ValueError, match=r"got shapes \[\(2, 1\), \(3, 1\), \(4, 1\), \(5, 1\)\], wanted \[\(4, 1\)"):
        tk.from_local(pieces, mesh, [Shard(0)])


def test_the_mean_of_uneven_and_empty_shards():
    assert over_two(np.arange(12).reshape(3, 4), Shard(0)).mean().item() == pytest.approx(5.5, rel=1e-6)
    assert over_two(np.arange(4).reshape(1, 4), Shard(0)).mean().item() == 1.5


def test_partial_sums_are_reduced_before_anything_nonlinear():
    x = partial_sum([3, -1], [-5, 2])
    assert tk.ops.relu(x).tolist() == [0, 1]
    assert x.max().item() == 1
    assert_close(tk.ops.layer_norm(x.reshape(1, 2)), [[-1, 1]])
    assert_close(tk.ops.softmax(x), np.exp([-2, 1]) / np.exp([-2, 1]).sum())
    *_, expert_id = tk.ops.moe_gate_dispatch(normal(1, 2), x.reshape(1, 2), k=1, capacity=1)
    assert expert_id.tolist() == [[1]]


def test_what_is_added_to_a_partial_value_counts_once():
    assert (over_two(np.arange(10), Shard(0)).sum() + 10).item() == 55
    x, w, bias, residual = normal(3, 4), normal(4, 5), normal(5), normal(3, 5)
    product = tk.ops.matmul(over_two(x, Shard(1)), over_two(w, Shard(0)), bias)
    assert product.placements == [Partial(), Replicate()]
    assert_close(product + residual, x @ w + bias + residual)
    assert_close(over_two(x, Shard(1)) @ over_two(w, Shard(0)) + bias, x @ w + bias)


def test_layer_norm_gradients_are_partial_over_a_row_split():
    x, out_grad = over_two([[1, 2, 6], [0, 0, 3]], Shard(0)), over_two([[1, 0, 0], [0, 1, 2]], Shard(0))
    scale, bias = (over_two([value] * 3, Replicate(), requires_grad=True) for value in (1, 0))
    y, mean, variance = tk.ops.layer_norm(x, scale, bias, return_stats=True)
    y.backward(out_grad)
    with tk.no_grad():
        _, *partial = tk.ops.layer_norm_grad(x, scale, bias, mean, variance, out_grad)
    assert [each.placements for each in partial] == [[Partial(), Replicate()]] * 2
    for scale_grad, bias_grad in (partial, (scale.grad, bias.grad)):
        assert_close(scale_grad, [-0.92582, -0.70711, 2.82842])
        assert bias_grad.tolist() == [1, 1, 2]


@pytest.mark.parametrize("ids", [[0, 1, 2, 4], [0, 4]], ids=["even", "some ranks have no id"])
@pytest.mark.usefixtures("agreement_check")
def test_a_bad_id_on_one_rank_is_an_error_on_all(ids):
    mesh, table = mesh_of_four(a=4), normal(4, 2)
    with pytest.raises(IndexError, match="got 4"):
        rows = tk.ops.embedding(tk.shard(np.int32(ids), mesh, [Shard(0)], "cpu"), table)
        if rows.device == "cuda":  # on NCCL's stand-in; a GPU raises when it is next waited for
            rows.numpy()
    assert_close(tk.ops.embedding(tk.shard(np.int32([3, 1]), mesh, [Shard(0)], "cpu"), table), table[[3, 1]])


def test_one_token_and_idle_experts_join_every_collective():
    def gradients(mesh):
        tk.seed(0)
        layer, x = tk.nn.MoE(4, 8, experts=4, k=1, device="cpu"), normal(1, 4)
        if mesh:
            layer, x = tk.parallelize(layer, mesh, expert="a"), tk.shard(x, mesh, [Shard(0)], "cpu")
        layer(x).sum().backward()
        return [each.grad for each in layer.parameters()]

    for found, expected in zip(gradients(mesh_of_four(a=4)), gradients(None), strict=True):
        assert_close(found, expected)
