"""Submeshes, stages, routes and buckets on four devices: in this process, and again under MPI."""

import numpy as np
import pytest

import toolkit as tk
from tests.comm import wire
from tests.comm.ranks import COMM, ON_NCCL, mesh_of_four, under_mpi
from tests.comm.wire import ledger_held_to_the_wire
from toolkit import Partial, Replicate, Shard
from toolkit.comm import buckets
from toolkit.comm.job import job
from toolkit.core.exchange import exchange_rows
from toolkit.core.reshard import follow, onto
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.routes import Leg, Route, permutation

VALUES = np.arange(1, 16, dtype=np.float32).reshape(5, 3)


def sent(x, mesh):
    return onto(x, mesh, "test", "asked for")


@pytest.mark.parametrize("axes", [("a",), ("b",), ("b", "a")], ids="".join)
def test_a_submesh_reshards_among_its_members(axes):
    part = mesh_of_four(a=2, b=2)[axes]
    pieces = [VALUES * (rank + 1) for rank in range(part.size)]
    x = tk.from_local(pieces, part, [Partial()] * part.ndim, device="cpu").reshard([Shard(0)] * part.ndim)
    for rank in part.local_ranks:
        np.testing.assert_array_equal(x.local(rank), sum(pieces)[x.spec.slices(rank)])
    np.testing.assert_array_equal(x.reshard([Shard(1)] * part.ndim).numpy(), sum(pieces))


@pytest.mark.parametrize("axes", [{"pp": 2, "tp": 2}, {"tp": 2, "pp": 2}, {"pp": 4, "tp": 1}], ids=str)
@pytest.mark.parametrize("wrap", [lambda function: function, tk.to_static(cuda_graph=True)], ids=["eager", "graph"])
def test_a_value_goes_from_stage_to_stage(axes, wrap):
    mesh = mesh_of_four(**axes)

    def placed(placement):
        return [placement if name == "tp" else Replicate() for name in axes]

    @wrap
    def relay(x):
        for chunk in (1, 2, 4, 7):
            x = sent(x + x, mesh.stage("pp", chunk)).reshard(placed(Shard(chunk % 2)))
        return x

    for scale in (1, 2, 3):
        x = tk.shard(VALUES * scale, mesh.stage("pp", 0), placed(Shard(0)), "cpu")
        with ledger_held_to_the_wire(mesh):
            np.testing.assert_array_equal(relay(x).numpy(), 16 * scale * VALUES)


def test_local_pieces_join_on_a_stage():
    stage = mesh_of_four(pp=2, tp=2).stage("pp", 1)
    pieces = [piece if rank in stage.local_ranks else None for rank, piece in enumerate([VALUES[:3], VALUES[3:]])]
    x = tk.from_local(pieces, stage, [Replicate(), Shard(0)], device="cpu")
    assert len(x._pieces) == len(stage.local_ranks)
    np.testing.assert_array_equal(x.numpy(), VALUES)


def test_a_route_moves_blocks_and_leaves_zeros():
    mesh, values = mesh_of_four(a=4), np.arange(1, 33, dtype=np.float32).reshape(2, 16)
    x = tk.shard(values, mesh, [Shard(1)], "cpu")
    legs = (Leg(0, 1, 0, 2, 2), Leg(0, 1, 3, 0, 1), Leg(1, 1, 0, 1, 1), Leg(3, 0, 1, 0, 3), Leg(3, 2, 1, 1, 3))
    expected = np.zeros_like(values)
    for sender, receiver, start, end, length in legs:
        expected[:, 4 * receiver + end :][:, :length] = values[:, 4 * sender + start :][:, :length]
    with ledger_held_to_the_wire(mesh):
        moved = follow(x, Route("ppermute", 0, x.spec, x.spec, legs, axis=1), "test", "asked for")
        np.testing.assert_array_equal(moved.numpy(), expected)


def test_a_ring_turns_inside_one_stage():
    x = tk.shard(VALUES[:4], mesh_of_four(pp=2, cp=2).stage("pp", 1), [Replicate(), Shard(0)], "cpu")
    turned = follow(x, permutation(x.spec, 1, [(0, 1), (1, 0)]), "test", "asked for")
    np.testing.assert_array_equal(turned.numpy(), VALUES[[2, 3, 0, 1]])


@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Partial(), Replicate()),
        (Partial("max"), Replicate()),
        (Partial(), Shard(1)),
        (Shard(1), Replicate()),
        (Shard(0), Shard(1)),
    ],
    ids=str,
)
def test_a_bucket_gives_the_bits_of_one_process(dtype, old, new):
    def tensors(mesh, device):
        rng = np.random.default_rng(0)
        for shape in [(5, 3), (0, 2), (8, 4), (1, 1)]:
            values = rng.normal(size=(4, *shape)).astype(dtype)
            if isinstance(old, Partial):
                yield tk.from_local(values, mesh, [old], device=device)
            else:
                yield tk.shard(values[0], mesh, [old], device)

    expected = [x.reshard([new]).numpy() for x in tensors(tk.Mesh({"a": 4}), "cpu")]
    mesh = mesh_of_four(a=4)
    sources = list(tensors(mesh, "cpu"))
    with ledger_held_to_the_wire(mesh), buckets.together():
        moved = [x.reshard([new]) for x in sources]
    for x in sources:  # the bucket has taken what it needs
        x._device.fill(x._pieces[0], 0)
    if COMM == "mpi":
        assert len(wire.calls) <= (2 if new == Replicate() and isinstance(old, Partial) else 1)
    for found, wanted in zip(moved, expected, strict=True):
        if ON_NCCL and dtype == tk.float32 and old == Partial():  # NCCL adds these in an order of its own
            np.testing.assert_allclose(found.numpy(), wanted, rtol=0, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


def test_only_the_routed_rows_travel():
    def exchanged(mesh):
        rows = tk.shard(np.arange(1, 17, dtype=np.float32).reshape(2, 4, 2), mesh, [Replicate(), Shard(0)], "cpu")
        counts = tk.shard(np.int32([[1, 3], [4, 0]]), mesh, [Replicate()] * 2, "cpu")
        return exchange_rows(rows, counts, Exchange(1, rows.spec, rows_at_experts=5), is_return=False, op="test")

    mesh = mesh_of_four(pp=2, ep=2)
    with ledger_held_to_the_wire(mesh) as log:
        moved = exchanged(mesh)
    assert [entry.total_bytes for entry in log.entries] == [2 * (3 + 4) * 8]
    for each in (moved, exchanged(mesh.stage("pp", 1))):
        assert each.numpy()[0, :, :, 0].tolist() == [[1, 9, 11, 13, 15], [3, 5, 7, 0, 0]]


@under_mpi
def test_a_stage_runs_ahead_of_the_next():
    """The second stage starts only when the first has finished, so a first stage that waited would hang."""
    mesh, world = mesh_of_four(pp=2, tp=2), job().MPI.COMM_WORLD
    first, second = mesh.stage("pp", 0), mesh.stage("pp", 1)
    values = np.arange(1 << 16, dtype=np.float32)  # too long for MPI to buffer
    x = tk.shard(values, first, [Replicate(), Partial()], "cpu")
    sent(x.reshard([Replicate()] * 2), second).numpy()  # NCCL connects at a first use, which waits
    if second.local_ranks:
        world.recv(source=world.rank - 2)
    arrived = [sent(x.reshard([Replicate(), Shard(0)]), second) for _ in range(3)]
    if first.local_ranks:
        world.send(None, world.rank + 2)
    for each in arrived:
        np.testing.assert_array_equal(each.numpy(), values)


@under_mpi
@pytest.mark.parametrize("lengths", [(3, 5), (5, 3), (1 << 16, 4)], ids=str)
@pytest.mark.skipif(ON_NCCL, reason="with NCCL it ends the job")
def test_sends_that_differ_are_an_error_for_the_receiver(lengths):
    mesh = mesh_of_four(pp=2, tp=2)
    first, second = mesh.stage("pp", 0), mesh.stage("pp", 1)
    x = sent(tk.shard(np.ones(lengths[bool(second.local_ranks)]), first, [Replicate()] * 2, "cpu"), second)
    if second.local_ranks:
        with pytest.raises(RuntimeError, match=rf"(?s)next send.*float64 \[{lengths[0]}\].*float64 \[{lengths[1]}\]"):
            x.local(second.local_ranks[0])
    np.testing.assert_array_equal(sent(tk.shard(VALUES, first, [Replicate()] * 2, "cpu"), second).numpy(), VALUES)


@pytest.mark.usefixtures("agreement_check")
def test_a_bad_value_on_one_stage_is_raised_on_every_rank():
    mesh = mesh_of_four(pp=2, tp=2)
    table = tk.shard(VALUES, mesh.stage("pp", 0), [Replicate()] * 2, "cpu")

    def look_up(*ids):
        ids = tk.shard(np.array(ids), table.mesh, [Replicate(), Shard(0)], "cpu")
        return sent(tk.ops.embedding(ids, table), mesh.stage("pp", 1)).numpy()

    with pytest.raises(IndexError, match="ids: got 77"):
        look_up(1, 77)
    np.testing.assert_array_equal(look_up(1, 4), VALUES[[1, 4]])
