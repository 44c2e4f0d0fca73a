"""A buffer longer than a back end can count is refused on every rank, and a bucket is cut to fit."""

import numpy as np
import pytest

import toolkit as tk
from tests.comm import wire
from tests.comm.ranks import mesh_of_four, needs_mpi, run_ranks, under_mpi
from toolkit import Partial, Replicate, Shard
from toolkit.comm import buckets
from toolkit.comm.backends import backend
from toolkit.devices import get_device


@pytest.fixture
def limit_of_twenty(monkeypatch):
    monkeypatch.setattr(backend(get_device("cpu")), "max_count", lambda: (20, "the test says so"))


@under_mpi
@pytest.mark.usefixtures("limit_of_twenty")
@pytest.mark.parametrize(
    ("shape", "old", "new", "count"),
    [
        ((21,), Shard(0), Replicate(), 21),
        ((21,), Partial(), Replicate(), 24),
        ((1, 6), Partial(), Shard(0), 24),
        ((1, 21), Shard(0), Shard(1), 21),
    ],
    ids=["all_gather", "all_reduce", "one rank gets all the terms", "one rank has it all"],
)
def test_every_rank_refuses_and_can_go_on(shape, old, new, count):
    mesh = mesh_of_four(a=4)
    with pytest.raises(ValueError, match=f"buffer of {count} elements, wanted at most 20; split the tensor"):
        tk.shard(np.ones(shape, tk.bfloat16), mesh, [old], "cpu").reshard([new])
    assert tk.shard(np.arange(20.0), mesh, [Shard(0)], "cpu").tolist() == list(range(20))


@under_mpi
@pytest.mark.usefixtures("limit_of_twenty")
def test_a_bucket_is_cut_to_fit():
    mesh, arrays = mesh_of_four(a=4), [np.arange(size, 2.0 * size) for size in (12, 8, 5, 20)]
    sources = [tk.shard(each, mesh, [Shard(0)], "cpu") for each in arrays]
    with wire.ledger_held_to_the_wire(mesh), buckets.together():
        gathered = [each.reshard([Replicate()]) for each in sources]
    assert len(wire.calls) == 3
    assert [each.tolist() for each in gathered] == [each.tolist() for each in arrays]


SCRIPT = """
import numpy as np, toolkit as tk
from toolkit.core.creation import from_pieces
from toolkit.devices import get_device
from toolkit.sharding import Spec

mesh, cpu, count = tk.Mesh(dict(a=2), comm="mpi"), get_device("cpu"), 2**31 + 2**20
pattern = np.arange(2**20) % 7 == 0

def piece(rank):
    made = cpu.empty(spec.region(rank)[1], pattern.dtype)
    made.reshape(-1, pattern.size)[...] = pattern
    return made

spec = Spec.from_placements((1, count), mesh, [tk.Shard(0)])  # all on rank 0, so that one message has it all
try:
    (whole,) = from_pieces(spec, pattern.dtype, cpu, piece).reshard([tk.Replicate()])._pieces
    print("arrived", all(np.array_equal(row, pattern) for row in whole.reshape(count // pattern.size, -1)))
except ValueError as error:
    print(error)
from mpi4py import MPI
print("large counts:", MPI.Get_version() >= (4, 0))
"""


@needs_mpi
@pytest.mark.slow
def test_more_than_two_billion_elements_arrive_or_are_refused():
    """It takes 7 GB."""
    status, output = run_ranks(2, "-c", SCRIPT, seconds=300)
    wanted = "arrived True" if "large counts: True" in output else "wanted at most 2,147,483,647"
    assert status == 0 and output.count(wanted) == 2, output
