import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import Mesh, Partial, Replicate, Shard
from toolkit.checks.placing import every_placement
from toolkit.sharding import Spec
from toolkit.sharding.spec import piece_runs, same_cuts, split_bounds

MESH = Mesh({"dp": 2, "tp": 3})
counts = st.lists(st.integers(1, 5), min_size=1, max_size=3)


def test_ranks_fill_a_mesh_in_row_major_order():
    mesh = Mesh({"a": 2, "b": 3, "c": 2})
    assert (mesh.shape, mesh.size, list(mesh.local_ranks)) == ((2, 3, 2), 12, list(range(12)))
    assert [mesh.coordinates(rank) for rank in range(12)] == list(np.ndindex(2, 3, 2))
    assert [mesh.group(9, axis) for axis in ("a", "b", 2)] == [(3, 9), (7, 9, 11), (8, 9)]


def test_meshes_are_equal_by_names_sizes_and_order():
    assert {MESH} == {Mesh({"dp": 2, "tp": 3})}
    assert MESH not in (Mesh({"tp": 3, "dp": 2}), Mesh({"dp": 2, "ep": 3}))
    assert repr(MESH) == "Mesh({'dp': 2, 'tp': 3})"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Mesh({}), ValueError, "axes: got {}"),
        (lambda: Mesh([2, 2]), ValueError, "wanted names and sizes"),
        (lambda: Mesh({"dp": 0}), ValueError, "got size 0 for 'dp'"),
        (lambda: Mesh({"dp": 2.0}), ValueError, "got size 2.0"),
        (lambda: Mesh({3: 2}), ValueError, "got the name 3"),
        (lambda: Mesh({"dp": 2}, comm="nccl"), ValueError, "comm: got 'nccl'"),
        (lambda: MESH.dim("ep"), ValueError, "mesh axis: got 'ep'"),
        (lambda: MESH.coordinates(6), ValueError, "rank: got 6"),
        (lambda: Shard("dp"), TypeError, "axis: got 'dp'"),
        (lambda: Partial("mean"), ValueError, "reduce: got 'mean'"),
        (lambda: Spec((4, 4), MESH, [0]), ValueError, "one entry for each axis"),
        (lambda: Spec((4, 4), MESH, [0, 0]), ValueError, "each mesh axis used once"),
        (lambda: Spec((4,), MESH, [0], partial=[0]), ValueError, "each mesh axis used once"),
        (lambda: Spec((4,), MESH, [(1, 0)]), ValueError, "in mesh order"),
        (lambda: Spec((4,), MESH, [2]), ValueError, "mesh axis: got 2"),
        (lambda: Spec((-4,), MESH, [0]), ValueError, "shape: got"),
        (lambda: Spec((4,), {"dp": 2}, [0]), TypeError, "mesh: got"),
        (lambda: Spec.from_placements((4,), MESH, [Shard(0)]), ValueError, "one for each axis"),
        (lambda: Spec.from_placements((4,), MESH, [Shard(1), Shard(0)]), ValueError, "got Shard.1., wanted an axis"),
        (lambda: Spec.from_placements((4,), MESH, [Replicate, Shard(0)]), TypeError, "placements: got <class"),
        (lambda: Spec.from_placements((4,), MESH, [Partial(), Partial("max")]), ValueError, "but not both"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_placements_and_dims_mapping_convert_both_ways():
    for placements in every_placement(3, MESH):
        spec = Spec.from_placements((4, 5, 6), MESH, placements)
        again = Spec(spec.shape, MESH, spec.dims_mapping, spec.partial, spec.reduce)
        assert {again} == {spec} and again.placements == placements
    assert Spec((4, 5), MESH, ["tp", None], ["dp"]).placements == (Partial(), Shard(0))
    assert Spec.from_placements((4, 5), MESH, [Shard(-1), Shard(1)]).dims_mapping == [-1, (0, 1)]


def test_the_short_notation():
    assert str(Spec((8, 16), MESH, [0, -1], ["tp"])) == "[8/dp, 16] partial sum over tp"
    assert repr(Spec((8,), MESH, [("dp", "tp")])) == "Spec([8/dp/tp])"


def test_splits_of_one_axis_nest_in_mesh_order():
    spec = Spec((10,), Mesh({"a": 2, "b": 2}), [(0, 1)])
    assert [spec.region(rank) for rank in range(4)] == [((0,), (3,)), ((3,), (2,)), ((5,), (3,)), ((8,), (2,))]


def test_an_empty_shard_need_not_be_the_last():
    spec = Spec((7,), MESH, [(0, 1)])
    assert [spec.region(rank)[1][0] for rank in range(6)] == [2, 2, 0, 1, 1, 1]
    assert spec.has_empty_shard and not Spec((6,), MESH, [(0, 1)]).has_empty_shard


@given(st.tuples(st.integers(0, 9), st.integers(0, 9)), counts, st.data())
def test_owners_cover_each_element_once(shape, sizes, data):
    mesh = Mesh(dict(zip("abc", sizes, strict=False)))
    spec = Spec.from_placements(shape, mesh, data.draw(st.sampled_from(every_placement(2, mesh)))).reduced()
    held = np.zeros(shape)
    for rank in range(mesh.size):
        assert spec.slices(rank) == spec.slices(spec.owner(rank))
        held[spec.slices(rank)] += spec.owner(rank) == rank
    assert (held == 1).all()


def test_closed_forms_agree_with_listing_every_shard():
    def lengths(length, cuts, item=1):
        return [size * item for _, size in split_bounds(length, cuts)]

    for length, pieces in itertools.product(range(14), range(1, 7)):
        assert [size for size, times in piece_runs(length, pieces) for _ in range(times)] == lengths(length, [pieces])
    for first, second, cuts in itertools.product(*[[1, 2, 3, 4, 6, 8, 12, 24]] * 2, [(2,), (3,), (5,), (2, 3), (4, 2)]):
        expected = lengths(first, cuts, 24 // first) == lengths(second, cuts, 24 // second)
        assert same_cuts((first, 24 // first), (second, 24 // second), cuts) == expected
