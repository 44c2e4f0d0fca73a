"""Reshards on in-process meshes: their values, gradients, plans and bytes."""

import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.support import normal
from toolkit import Partial, Replicate, Shard
from toolkit.checks.placing import every_placement, lay_out
from toolkit.comm import communicator, in_process
from toolkit.sharding import Spec
from toolkit.sharding.reshard import plan_reshard

GRID, CUBE = tk.Mesh({"a": 2, "b": 3}), tk.Mesh({"a": 2, "b": 2, "c": 2})
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def assert_arrives(values, mesh, old, new):
    moved = lay_out(values, Spec.from_placements(values.shape, mesh, old), "cpu").reshard(new)
    assert tuple(moved.placements) == new
    # Put together by hand, so that the check does not rest on another reshard.
    whole = np.full(values.shape, np.nan)
    for rank in range(mesh.size):
        np.testing.assert_array_equal(moved.local(rank), moved.local(moved.spec.owner(rank)))
        if moved.spec.owner(rank) == rank:
            block, piece = whole[*moved.spec.slices(rank), ...], moved.local(rank)
            assert piece.shape == block.shape
            block[...] = np.fmax(block, piece) if moved.spec.reduce == "max" else np.nan_to_num(block) + piece
    np.testing.assert_array_equal(whole, values, f"{old} to {new}")


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [(GRID, (7, 2)), pytest.param(CUBE, (5, 3), marks=pytest.mark.slow)],
    ids=["2x3", "2x2x2"],
)
def test_every_pair_of_placements(mesh, shape):
    for old, new in itertools.product(every_placement(2, mesh), repeat=2):
        assert_arrives(normal(*shape), mesh, old, new)


@given(st.lists(st.integers(0, 6), max_size=3), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.data())
def test_any_shape_on_any_mesh(shape, sizes, data):
    mesh = tk.Mesh(dict(zip("abc", sizes, strict=False)))
    for _ in range(4):
        old, new = (data.draw(st.sampled_from(every_placement(len(shape), mesh))) for _ in range(2))
        assert_arrives(normal(*shape), mesh, old, new)


def test_the_gradient_of_a_reshard_is_the_identity():
    generator, out_grad = random.Random(0), normal(7, 2, seed=1)
    for _ in range(100):
        old, new, given = generator.choices(every_placement(2, GRID), k=3)
        x = tk.shard(normal(7, 2), GRID, old, "cpu", requires_grad=True)
        x.reshard(new).backward(lay_out(out_grad, Spec.from_placements((7, 2), GRID, given), "cpu"))
        assert x.grad.placements == x.placements
        np.testing.assert_array_equal(x.grad.numpy(), out_grad)


def plan(old, new, mesh=GRID, shape=(12, 12)):
    return plan_reshard(*(Spec.from_placements(shape, mesh, each) for each in (old, new)))


@pytest.mark.parametrize(
    ("old", "new", "steps"),
    [
        ((R, R), (R, R), ""),
        ((R, R), (S0, S0), "slice a, slice b"),
        ((S0, R), (R, R), "all_gather a"),
        ((S0, R), (S1, R), "all_to_all a"),
        ((R, P), (R, R), "all_reduce b"),
        ((P, R), (R, R), "all_reduce a"),
        ((P, R), (S0, R), "reduce_scatter a"),
        ((P, R), (R, S0), "slice b, all_reduce a"),
        ((S0, P), (R, S1), "reduce_scatter b, all_gather a"),
        ((P, P), (R, R), "reduce_scatter b, all_reduce a, all_gather b"),
        ((S0, S0), (R, S0), "all_to_all b, all_gather a, all_to_all b"),
    ],
)
def test_plans(old, new, steps):
    assert ", ".join(f"{step.kind} {'ab'[step.dim]}" for step in plan(old, new)) == steps


def test_a_mesh_axis_of_one_device_costs_nothing():
    for mesh, new in ((tk.Mesh({"a": 1, "b": 4}), (R, S0)), (tk.Mesh({"a": 4, "b": 1}), (S0, R))):
        assert not any(step.communicates for step in plan((S0, S0), new, mesh))


def cost_by_counting(source, target, dim):
    """What one step must send, from the sets of elements that ranks hold; None if no one step does it."""
    mesh, old, new = source.mesh, source.placements[dim], target.placements[dim]
    if isinstance(new, Partial) and old != R:
        return None
    numbers = np.arange(math.prod(source.shape)).reshape(source.shape)
    sent = 0
    for group in {mesh.group(rank, dim) for rank in range(mesh.size)}:
        held, wanted = ([set(numbers[spec.slices(rank)].flat) for rank in group] for spec in (source, target))
        if set.union(*held) != set.union(*wanted):
            return None
        if old == P:
            sent += len(held[0]) * (len(group) - 1) * (2 if new == R else 1)
        else:
            sent += sum(len(want - have) for want, have in zip(wanted, held, strict=True))
    return sent


@pytest.mark.parametrize("shape", [(12, 12), (7, 5)])
def test_no_chain_of_steps_on_the_same_mesh_axes_is_cheaper(shape):
    specs = [Spec.from_placements(shape, GRID, each) for each in itertools.product([R, P, S0, S1], repeat=2)]
    costs = np.full((2, len(specs), len(specs)), np.inf)
    for (row, source), (column, target), dim in itertools.product(enumerate(specs), enumerate(specs), range(2)):
        if source.placements[1 - dim] == target.placements[1 - dim]:
            cost = 0 if source == target else cost_by_counting(source, target, dim)
            costs[dim, row, column] = np.inf if cost is None else cost
    for (row, source), (column, target) in itertools.permutations(enumerate(specs), 2):
        steps = plan_reshard(source, target)
        assert all(step.elements_sent == cost_by_counting(step.source, step.target, step.dim) for step in steps)
        best = costs[sorted({step.dim for step in steps})].min(axis=0)
        for via in range(len(specs)):
            best = np.minimum(best, best[:, via, None] + best[via])
        assert sum(step.elements_sent for step in steps) == best[row, column], (source, target)


def test_the_ledger_equals_the_bytes_copied_between_ranks(monkeypatch):
    """Replicas are kept from sharing their work, and each read of another rank's piece is counted."""
    link, real, copied = communicator(GRID), in_process.overlap, []
    exchange = link.exchange

    def counting_exchange(step, device, held, dtype):
        def counting(array, spec, holder, other_spec, wanter):
            part = real(array, spec, holder, other_spec, wanter)
            if spec is step.source and holder != wanter:
                # The first of a group adds up an all-reduce, and sends the total to the others.
                first = GRID.group(holder, step.dim)[0] if step.kind == "all_reduce" else wanter
                itemsize = {holder: dtype.itemsize, wanter: array.itemsize}.get(first, 0)
                copied.append(math.prod(part.shape) * itemsize)
            return part

        with monkeypatch.context() as patch:
            patch.setattr(in_process, "overlap", counting)
            patch.setattr(link, "each_distinct", lambda spec, make: list(map(make, link.ranks)))
            return exchange(step, device, held, dtype)

    monkeypatch.setattr(link, "exchange", counting_exchange)
    for old, new in itertools.product(itertools.product([R, P, S0, S1], repeat=2), repeat=2):
        copied.clear()
        with tk.ledger() as log:
            tk.shard(normal(7, 2, dtype=tk.float16), GRID, old, "cpu").reshard(new)
        assert sum(copied) == sum(entry.total_bytes for entry in log.entries), (old, new)


def test_a_reshard_needs_a_mesh():
    with pytest.raises(ValueError, match=r"put it on one with tk\.shard"):
        tk.tensor([1.0], device="cpu").reshard([S0])
