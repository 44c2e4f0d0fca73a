"""Reshards on four devices. These run in this process, and again under MPI from `test_under_mpi.py`."""

import itertools
import os

import numpy as np
import pytest

import toolkit as tk
from tests.comm.ranks import mesh_of_four, under_mpi
from tests.comm.wire import ledger_held_to_the_wire
from toolkit import Partial, Replicate, Shard
from toolkit.comm import communicator
from toolkit.devices import get_device
from toolkit.devices.threads import THREADS
from toolkit.dtypes import DTYPES
from toolkit.sharding import Spec

CHOICES = [Replicate(), Shard(0), Shard(1), Partial()]


def spread_out(values, mesh, placements, device="cpu"):
    """Every rank of a partial axis holds a share, and under MPI makes only its own."""
    spec = Spec.from_placements(values.shape, mesh, placements)
    first_weights = [1 - sum(range(2, size + 1)) for size in mesh.shape]

    def piece(rank):
        place = mesh.coordinates(rank)
        weight = np.prod([place[dim] + 1 if place[dim] else first_weights[dim] for dim in spec.partial])
        return (values[spec.slices(rank)] * weight).astype(values.dtype)

    pieces = [piece(rank) if rank in mesh.local_ranks else None for rank in range(mesh.size)]
    return tk.from_local(pieces, mesh, placements, device=device)


@pytest.mark.parametrize(("axes", "shape"), [({"a": 4}, (5, 10)), ({"a": 2, "b": 2}, (5, 1))])
def test_every_pair_of_placements(axes, shape):
    mesh = mesh_of_four(**axes)
    values = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    placements = list(itertools.product(CHOICES, repeat=mesh.ndim))
    for old in placements:
        source = spread_out(values, mesh, old)
        for new in placements:
            moved = source.reshard(new)
            assert (moved.shape, tuple(moved.placements)) == (shape, new)
            whole = moved.reshard(moved.spec.reduced().placements)
            for rank in mesh.local_ranks:
                np.testing.assert_array_equal(whole.local(rank), values[whole.spec.slices(rank)], f"{old} to {new}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_every_dtype_is_reduced_and_moved(dtype, reduce):
    mesh = mesh_of_four(a=4)
    pieces = np.random.default_rng(0).integers(0, 4, (4, 3, 5)).astype(dtype)
    expected = (np.add if reduce == "sum" else np.maximum).reduce(pieces, dtype=dtype)
    partial = tk.from_local(pieces, mesh, [Partial(reduce)], device="cpu")
    np.testing.assert_array_equal(partial.numpy(), expected)
    np.testing.assert_array_equal(partial.reshard([Shard(0)]).reshard([Shard(1)]).numpy(), expected)


@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(), (2,), (5, 3)], ids=str)
def test_16_bit_terms_are_added_in_float32(dtype, shape):
    pieces = [np.full(shape, value, dtype) for value in (4096, 1, 2, -4096)]
    partial = tk.from_local(pieces, mesh_of_four(a=4), [Partial()], device="cpu")
    for target in (Replicate(), *map(Shard, range(len(shape)))):
        np.testing.assert_array_equal(partial.reshard([target]).numpy(), np.full(shape, 3, dtype), strict=True)


@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(), (5, 3)], ids=str)
@pytest.mark.parametrize("wrap", [lambda function: function, tk.to_static(cuda_graph=True)], ids=["eager", "graph"])
def test_a_16_bit_sum_over_two_mesh_axes_is_rounded_once(dtype, shape, wrap):
    """Whichever axis goes first, its sums need more than 16 bits."""
    pieces = [np.full(shape, value, dtype) for value in (4096, 1, 2, -4096)]
    partial = tk.from_local(pieces, mesh_of_four(a=2, b=2), [Partial()] * 2, device="cpu")
    for target in itertools.product([Replicate(), *map(Shard, range(len(shape)))], repeat=2):
        reduce = wrap(lambda x, target=target: x.reshard(target))
        for _ in range(3):
            np.testing.assert_array_equal(reduce(partial).numpy(), np.full(shape, 3, dtype), strict=True)


def test_a_max_keeps_a_nan_from_any_rank():
    pieces = np.where(np.eye(4, 5), np.nan, 1).astype(np.float32)
    found = tk.from_local(pieces, mesh_of_four(a=4), [Partial("max")], device="cpu").numpy()
    np.testing.assert_array_equal(found, [np.nan] * 4 + [1])


def test_scalars_and_empty_tensors():
    mesh = mesh_of_four(a=4)
    assert tk.from_local([1.0, 2.0, 3.0, 4.0], mesh, [Partial()], device="cpu").item() == 10
    empty = tk.shard(np.zeros((0, 3), np.float32), mesh, [Partial()], device="cpu")
    assert empty.reshard([Shard(1)]).reshard([Shard(0)]).numpy().shape == (0, 3)


def test_shards_in_device_memory(device):
    mesh, values = mesh_of_four(a=4), np.arange(15, dtype=np.float32).reshape(5, 3)
    moved = spread_out(values, mesh, [Partial()], device).reshard([Shard(0)]).reshard([Shard(1)])
    assert moved.device == get_device(device).name
    np.testing.assert_array_equal(moved.numpy(), values)


def test_replicas_that_differ_are_refused():
    with pytest.raises(ValueError, match="ranks 2 and 3 differ"):
        tk.from_local([[1.0], [1.0], [2.0], [3.0]], mesh_of_four(a=2, b=2), [Shard(0), Replicate()])


@under_mpi
@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
def test_the_ledger_equals_the_bytes_sent(dtype):
    mesh, values = mesh_of_four(a=2, b=2), np.ones((5, 3), dtype)
    for old, new in itertools.permutations([(0, 0), (1, 1), (1, 2), (2, 1), (3, 0), (3, 3), (1, 3)], 2):
        source = tk.shard(values, mesh, [CHOICES[index] for index in old], "cpu")
        with ledger_held_to_the_wire(mesh):
            source.reshard([CHOICES[index] for index in new])


@under_mpi
def test_the_ledger_equals_the_bytes_of_an_unrounded_gradient():
    mesh = mesh_of_four(a=4)
    bias = tk.shard(np.ones(5, tk.bfloat16), mesh, [Replicate()], "cpu", requires_grad=True)
    x = tk.shard(np.ones((4, 5), tk.bfloat16), mesh, [Shard(0)], "cpu")
    with ledger_held_to_the_wire(mesh) as log:
        (x + bias).backward(x)
    assert log.entries[0].total_bytes == 5 * 3 * (4 + 2)
    assert bias.grad.tolist() == [4] * 5


@under_mpi
def test_a_rank_holds_only_its_own_shard():
    mesh = mesh_of_four(a=4)
    (rank,) = mesh.local_ranks
    x = tk.shard(np.arange(8.0), mesh, [Shard(0)], "cpu")
    assert [x._device.download(piece).tolist() for piece in x._pieces] == [[2 * rank, 2 * rank + 1]]
    with pytest.raises(ValueError, match="whose piece is in another process"):
        x.local((rank + 1) % 4)


@under_mpi
def test_ranks_share_the_cores():
    assert 1 <= THREADS <= max(os.cpu_count() // 4, 1)


@under_mpi
def test_a_mesh_must_match_the_job():
    with pytest.raises(ValueError, match=r"has 6 devices, in a job of 4; .* mpiexec -n 6"):
        tk.Mesh({"a": 2, "b": 3}, comm="mpi")


@under_mpi
@pytest.mark.usefixtures("agreement_check")
def test_ranks_that_disagree_get_an_error_and_can_go_on():
    mesh = mesh_of_four(a=2, b=2)
    odd_one_out = mesh.local_ranks[0] == 1
    with pytest.raises(RuntimeError, match=r"(?s)rank 0: all_reduce of float64 \[3\].*rank 1: .*float64 \[4\]"):
        tk.shard(np.ones(3 + odd_one_out), mesh, [Partial(), Replicate()], "cpu").numpy()
    with pytest.raises(RuntimeError, match="disagree on the next collective"):
        tk.shard(np.ones(4), mesh, [Shard(0), Replicate()][:: -1 if odd_one_out else 1], "cpu").numpy()
    assert tk.shard(np.ones(3), mesh, [Partial(), Shard(0)], "cpu").tolist() == [1, 1, 1]


def test_a_checkpoint_is_whole_on_every_rank_once_it_is_saved(tmp_path):
    mesh = mesh_of_four(a=4)
    path = communicator(mesh).share("picks a folder", [tmp_path] * len(mesh.local_ranks))[0] / "saved.safetensors"
    tk.save({"x": tk.shard(np.arange(5.0), mesh, [Shard(0)], "cpu")}, path)
    assert tk.load(path, "cpu")["x"].tolist() == [0, 1, 2, 3, 4]


def test_every_rank_resumes_from_a_checkpoint(tmp_path):
    mesh = mesh_of_four(a=4)
    path = communicator(mesh).share("picks a folder", [tmp_path] * len(mesh.local_ranks))[0] / "run.safetensors"
    layer = tk.parallelize(tk.nn.Linear(4, 8, dtype=tk.bfloat16, device="cpu"), mesh, sharded_parameters="a")
    optimizer, x = tk.nn.AdamW(layer.parameters()), tk.shard(np.ones((4, 4), tk.bfloat16), mesh, [Shard(0)], "cpu")

    def step():
        optimizer.zero_grad()
        tk.ops.dropout(layer(x)).sum().backward()
        optimizer.step()
        return optimizer.state_dict()["0.master"].tolist()

    step()
    tk.save_checkpoint(path, layer, optimizer)
    expected = step()
    tk.load_checkpoint(path, layer, optimizer)
    assert step() == expected != step()
