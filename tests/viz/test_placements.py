import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.viz.looking import area, fills, read, says, tagged
from toolkit import Partial, Replicate, Shard
from toolkit.sharding.reshard import plan_reshard
from toolkit.viz.transfers import pairwise_elements

LINE, GRID = tk.Mesh({"x": 4}), tk.Mesh({"dp": 2, "tp": 2})
placed = tk.sharding.Spec.from_placements


def test_the_groups_drawn_are_those_of_the_mesh():
    mesh = tk.Mesh({"dp": 2, "$ep$": 3, "tp": 2})
    figure = tk.viz.mesh(mesh, "$ep$")
    assert {line.get_gid() for line in figure.axes[0].lines} == {f"group {mesh.group(rank, 1)}" for rank in range(12)}
    assert "A collective over $ep$ runs in 4 groups of 3" in read(figure)


def test_a_device_keeps_its_colour_and_no_two_of_64_share_one():
    assert len({tk.viz.device_color(rank) for rank in range(64)}) == 64
    for mesh in (LINE, tk.Mesh({"dp": 2, "tp": 4})):
        assert fills(tagged(tk.viz.mesh(mesh), "chip 3")) == {tk.viz.device_color(3)}


@pytest.mark.parametrize(
    ("axes", "phrase"),
    [
        ({"x": 1}, "A mesh of 1 device"),
        ({"dp": 2, "tp": 32}, "tp=31"),
        ({"pp": 8, "dp": 16, "tp": 8}, "27 of the 1,024 devices are shown."),
    ],
)
def test_meshes_of_any_size_can_be_read(axes, phrase):
    assert phrase in read(tk.viz.mesh(tk.Mesh(axes), 0))


def test_uneven_shards_are_drawn_to_scale():
    figure = tk.viz.tensor(placed((5, 7), LINE, [Shard(0)]))
    areas = [area(tagged(figure, f"held by {rank}")) for rank in range(4)]
    assert np.divide(areas, areas[2]) == pytest.approx([2, 2, 1, 0])
    assert {"[4:5, :]", "nothing"} <= set(read(figure))


def test_a_partial_tensor_shows_its_terms_and_sends_nothing():
    value = tk.from_local([np.full((1, 2), 11.0 * rank) for rank in range(1, 5)], GRID, [Shard(0), Partial()])
    with tk.ledger() as log:
        figure = tk.viz.tensor(value)
    assert {"0+1", "2+3", "11", "22", "33", "44"} <= set(read(figure))
    assert tagged(figure, "partial") and not log.entries


@pytest.mark.parametrize(
    ("values", "written"),
    [
        (np.array([1234567, -1]), "1234567"),
        (np.array([True, False]), "1"),
        (np.array([-1.234e-5, 0], tk.bfloat16), "-1.23e-05"),
    ],
)
def test_values_of_any_dtype_fit_their_cells(values, written):
    assert written in read(tk.viz.tensor(tk.shard(values, tk.Mesh({"x": 1}), [Replicate()], "cpu")))


def test_replicas_are_named_and_not_marked_partial():
    figure = tk.viz.tensor(placed((12,), GRID, [Replicate(), Shard(0)]), ["width"])
    assert {"0, 2", "1, 3", "On dp=2, tp=2: dp holds copies; tp splits width."} <= set(read(figure))
    assert not tagged(figure, "partial")


@pytest.mark.parametrize(
    ("shape", "axes", "placements", "phrase"),
    [
        ((), {"x": 2}, [Partial("max")], "max(0,1)"),
        ((0, 3), {"x": 2}, [Shard(1)], "nothing"),
        ((4, 3, 8, 2, 16), {"a": 2, "b": 2, "c": 2}, [Shard(0), Shard(2), Shard(4)], "axis 0: 2:4"),
        ((64, 64), {"dp": 8, "tp": 8}, [Shard(0), Shard(1)], "63"),
        ((4096, 512), {"dp": 128, "tp": 8}, [Shard(0), Replicate()], "128 blocks, each on 8 devices"),
    ],
)
def test_tensors_of_any_rank_can_be_read(shape, axes, placements, phrase):
    assert phrase in says(tk.viz.tensor(placed(shape, tk.Mesh(axes), placements)))


PLACEMENTS = st.sampled_from([Replicate(), Shard(0), Shard(1), Partial()])


@given(st.tuples(st.integers(0, 9), st.integers(1, 9)), st.lists(PLACEMENTS, min_size=4, max_size=4))
def test_the_amounts_between_devices_add_up_to_the_ledgers(shape, placements):
    mesh = tk.Mesh({"a": 2, "b": 3})
    for step in plan_reshard(placed(shape, mesh, placements[:2]), placed(shape, mesh, placements[2:])):
        assert pairwise_elements(step, range(6)).sum() == pytest.approx(step.elements_sent)


def test_a_reshard_shows_what_the_ledger_records():
    value = tk.shard(np.zeros((8, 8), np.float16), LINE, [Shard(0)], device="meta")
    with tk.ledger() as log:
        value.reshard([Shard(1)])
    figure = tk.viz.reshard(value, [Shard(1)])
    texts = read(figure)
    assert {"all-to-all over x", f"each device sends {log.bytes_per_device} B"} <= set(texts)
    assert texts.count("8 B") == sum(line.get_gid() == "message" for line in figure.axes[0].lines) == 12
    assert read(tk.viz.traffic(log)).count("8 B") == 12


@pytest.mark.parametrize("tp", [4, 512])
def test_a_reshard_of_several_steps_can_be_read(tp):
    source = placed((1024, 1024), tk.Mesh({"dp": 2, "tp": tp}), [Partial(), Shard(1)])
    assert {"reduce-scatter over dp", "all-gather over tp"} <= set(
        read(tk.viz.reshard(source, [Shard(0), Replicate()]))
    )


def test_a_rule_shows_what_moves_and_why():
    x, scale = placed((8, 12), GRID, [Shard(0), Shard(1)]), placed((12,), GRID, [Replicate()] * 2)
    texts = read(tk.viz.rule(tk.rule("layer_norm").forward(x, scale)))
    assert {"x", "all-gather over tp", "each device sends 96 B", "axis 1 must stay whole", "variance"} <= set(texts)
    assert texts.count("stays") == 1 and "bias" not in texts


def test_a_counterexample_marks_the_wrong_values():
    op = tk.Op("$centre$", inputs=["x"], numpy=lambda x: x - x.sum(), rule=tk.sharding.einsum_rule("a->a"))
    report = tk.check_rule(op, np.array([1.0, 2.0]), mesh=tk.Mesh({"x": 2}), device="cpu")
    figure = tk.viz.counterexample(report)
    assert {"on the mesh", "on one device", "[2/x]", "-2", "-1"} <= set(read(figure))
    assert len(tagged(figure, "wrong")) == 2


def test_the_ledger_has_a_bar_for_each_kind_of_collective():
    value = tk.shard(np.zeros((8, 8), np.float32), LINE, [Partial()], device="meta")
    with tk.ledger() as log:
        for placement in (Replicate(), Replicate(), Shard(0)):
            value.reshard([placement])
    figure = tk.viz.ledger(log)
    reduced, scattered = tagged(figure, "forward")
    assert reduced.get_width() == pytest.approx(4 * scattered.get_width())
    assert {"all-reduce over x", "768 B in 2 calls", "192 B"} <= set(read(figure))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: tk.viz.mesh({"x": 2}), "mesh: got dict"),
        (lambda: tk.viz.mesh(LINE, "y"), "mesh axis: got 'y'"),
        (lambda: tk.viz.tensor(np.zeros(3)), "value: got ndarray"),
        (lambda: tk.viz.tensor(placed((4,), LINE, [Shard(0)]), ["a", "b"]), "axes: got"),
        (lambda: tk.viz.rule(tk.rule("matmul")), "result: got OpRule"),
        (lambda: tk.viz.traffic([]), "source: got 0 collectives"),
        (lambda: tk.viz.counterexample(None), "report: got NoneType"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
