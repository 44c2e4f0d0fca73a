import numpy as np
import pytest

import toolkit as tk
from tests.viz.looking import area, fills, read, says, tagged
from toolkit import Replicate, Shard

PAIR = tk.Mesh({"x": 2})
placed = tk.sharding.Spec.from_placements
# Tokens 0, 1, 2 and 5 want expert 0; the other two want expert 1.
GATES = np.array([[0.9, 0.1]] * 3 + [[0.2, 0.8]] * 2 + [[0.6, 0.4]], np.float32)


def dispatched(gates=GATES, mesh=None, k=1, **attrs):
    inputs = [np.zeros((len(gates), 4), np.float32), gates]
    inputs = [tk.shard(each, mesh, [Shard(0)], "cpu") if mesh else tk.tensor(each, device="cpu") for each in inputs]
    return tk.ops.moe_gate_dispatch(*inputs, k=k, **attrs)


def heights(figure, gid):
    return [bar.get_height() for bar in tagged(figure, gid)]


@pytest.mark.parametrize("use_pad", [True, False])
def test_expert_load_counts_kept_and_dropped_tokens(use_pad):
    figure = tk.viz.expert_load(dispatched(capacity=3, use_pad=use_pad), capacity=3)
    assert (heights(figure, "kept"), heights(figure, "dropped")) == ([3, 2], [1, 0])
    assert list(figure.axes[0].lines[0].get_ydata()) == [3, 3]
    assert "dropped: 1 of 6" in read(figure)


def test_expert_load_has_a_group_for_each_layer_and_stays_out_of_the_ledger():
    _, *routed = dispatched(mesh=PAIR, capacity=1, groups=2)
    with tk.ledger() as log:
        figure = tk.viz.expert_load([tk.nn.Routing(None, None, *routed, capacity=1, groups=2), dispatched(capacity=9)])
    assert (heights(figure, "kept"), heights(figure, "dropped")) == ([2, 1, 4, 2], [2, 1, 0, 0])
    assert {"layer 0", "layer 1"} <= set(read(figure)) and not log.entries


def test_dispatch_puts_each_token_in_its_slot_in_its_devices_colour():
    figure = tk.viz.dispatch(dispatched(mesh=PAIR, capacity=2, groups=2), [*"abcde", "$f$"], groups=2)
    slots = {token: tagged(figure, f"slot {token}") for token in range(6)}
    assert not slots[2] and len(tagged(figure, "dropped 2")) == 1 and len(tagged(figure, "padding")) == 3
    assert slots[0][0].get_y() == slots[5][0].get_y() < slots[3][0].get_y()
    assert slots[0][0].get_x() < slots[1][0].get_x() < slots[5][0].get_x() == slots[3][0].get_x()
    assert [fills(slots[token]) for token in (0, 5)] == [{tk.viz.device_color(rank)} for rank in (0, 1)]
    assert {"$f$", "2 slots for each of 2 groups"} <= set(read(figure))


@pytest.mark.parametrize(("k", "factor", "groups"), [(4, 3, 1), (4, 3, 2), (4, 3, 8), (1, 0.25, 5), (2, 1, 3)])
@pytest.mark.parametrize("tokens", [16, 32])
def test_every_listed_token_keeps_its_number_and_shows_its_group(tokens, k, factor, groups):
    gates = np.random.default_rng(0).dirichlet(np.ones(4), tokens).astype(np.float32)
    capacity = tk.ops.moe_capacity(factor, k, tokens, 4, groups)
    figure = tk.viz.dispatch(dispatched(gates, k=k, capacity=capacity, groups=groups), groups=groups)
    texts, size = read(figure), -(-tokens // groups)
    assert [texts.count(str(token)) for token in range(8, tokens)] == [k + 1] * (tokens - 8)
    brackets = [line.get_ydata() for line in figure.axes[0].lines if str(line.get_gid()).startswith("group")]
    sizes = [round((ys[-1] - ys[0] + 4) / 14) for ys in brackets]
    assert sizes == [min(size, tokens - first) for first in range(0, tokens, size) if groups > 1]


def test_a_large_dispatch_can_be_read():
    gates = np.random.default_rng(0).random((2048, 64), np.float32)
    assert {"expert 63", "60 slots"} <= set(read(tk.viz.dispatch(dispatched(gates, k=2, capacity=60))))


def test_traffic_counts_the_kept_tokens_between_devices():
    figure = tk.viz.traffic(dispatched(mesh=PAIR, capacity=2, groups=2))
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), [[2, 0], [1, 2]])
    assert "1 change device and 4 stay" in says(figure)


def test_heads_lie_across_on_their_devices():
    mesh = tk.Mesh({"dp": 2, "tp": 2})
    q, k = placed((2, 16, 6, 8), mesh, [Shard(0), Shard(2)]), placed((2, 16, 1, 8), mesh, [Shard(0), Replicate()])
    figure = tk.viz.attention_heads(q, k)
    first, second = (tagged(figure, f"device {rank}")[0] for rank in (0, 1))
    assert second.get_xy() == pytest.approx((first.get_x() + first.get_width(), first.get_y()))
    assert {"head", "batch: 1:2", "0, 1"} <= set(read(figure))


@pytest.mark.parametrize(("causal", "visited"), [(False, 12), (True, 2), ("last", 12)])
def test_causality_skips_tiles_and_a_mask_does_not(causal, visited):
    q, k = (placed((1, length, 1, 8), PAIR, [Shard(1)]) for length in (8, 48))
    figure = tk.viz.attention_tiles(q, k, np.arange(48) < 3, causal, tile=(4, 8))
    assert f"{visited} of 12 tiles" in says(figure)
    assert (figure.axes[0].images[0].get_array()[:, 3:] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "hiding",
    [
        {"causal": True},
        {"window": 40},
        {"segment_ids": np.repeat([0, 1, 2], [70, 26, 96])[None]},
        {"causal": True, "window": 70, "segment_ids": np.repeat([3, 1, 3, 2], [32, 64, 40, 56])[None]},
    ],
)
def test_the_tiles_drawn_are_those_that_the_kernel_computes(hiding):
    if problem := tk.devices.device_problem("emulator"):
        pytest.skip(problem)
    q = tk.tensor(np.zeros((1, 192, 1, 64), np.float32), device="emulator")
    products, areas = [], []
    for options in (hiding, {}):
        with tk.emulator.profile() as profile:
            tk.ops.attention(q, q, q, **options)
        products.append(max(counts.flops for counts in profile.lines.values()))
        areas.append(area(tagged(tk.viz.attention_tiles(q, **options), "visited")))
    assert areas[0] / areas[1] == pytest.approx(products[0] / products[1]) and areas[0] < 0.7 * areas[1]


def test_a_window_and_segments_hide_scores_and_skip_tiles():
    q, ids = placed((1, 128, 1, 8), PAIR, [Replicate()]), np.repeat([0, 1], 64)[None]
    query, key = np.ogrid[:128, :128]
    figure = tk.viz.attention_tiles(q, window=16, segment_ids=ids, tile=(16, 16))
    hidden = (figure.axes[0].images[0].get_array() == 1).all(axis=2)
    np.testing.assert_array_equal(~hidden, (key <= query) & (key > query - 16) & (key // 64 == query // 64))
    assert "14 of 64 tiles" in says(figure)


def outlined(patches):
    points = [patch.get_xy().T for patch in patches]
    return sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in points)


@pytest.mark.parametrize("options", [{}, {"zigzag": False}, {"causal": False}, {"window": 100}, {"window": 600}])
def test_a_ring_shows_each_devices_scores_step_by_step(options):
    q = placed((1, 1024, 1, 8), tk.Mesh({"cp": 4}), [Shard(1)])
    query, key = np.ogrid[:1024, :1024]
    visible = ((key <= query) | (options.get("causal") is False)) & (key > query - options.get("window", 1024))
    is_zigzag = options in ({}, {"window": 600})
    owner = np.repeat([0, 1, 2, 3, 3, 2, 1, 0] if is_zigzag else [0, 0, 1, 1, 2, 2, 3, 3], 128)
    for step in range(4):
        figure = tk.viz.ring(q, "cp", step, **options)
        for rank in range(4):
            scores = visible[np.ix_(owner == rank, owner == (rank - step) % 4)].sum()
            drawn = outlined(tagged(figure, f"device {rank} now")) * (1024 / 240) ** 2
            assert abs(drawn - scores) <= 256  # half a score in each row at each edge
    assert f"{visible[owner == 3].sum():,}" in read(figure) and ("zigzag" in says(figure)) == is_zigzag


def test_attention_maps_show_the_chosen_heads():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), (1, 4, 3))
    figure = tk.viz.attention_maps(probabilities, ["$a$", "b", "c"], heads=[3, 1])
    np.testing.assert_array_equal([image.get_array() for image in figure.axes[0].images], probabilities[0, [3, 1]])
    assert {"head 3", "$a$"} <= set(read(figure))
    assert "layer 2, head 1" in read(tk.viz.attention_maps({"layer 2, head 1": probabilities[0, 1]}))


def test_embedding_rows_counts_lookups_on_each_device():
    figure = tk.viz.embedding_rows([[0, 0], [2, 6]], placed((7, 4), PAIR, [Shard(0)]))
    assert np.divide(heights(figure, "lookups"), min(heights(figure, "lookups"))) == pytest.approx([2, 1, 1])
    assert "device 0 2 of 4 rows" in says(figure) and "device 1 1 of 3 rows" in says(figure)


@pytest.mark.parametrize("devices", [64, 1024])
def test_a_large_vocabulary_can_be_read(devices):
    table = placed((50257, 4), tk.Mesh({"x": devices}), [Shard(0)])
    assert "touch 51 of 50,257 rows" in says(tk.viz.embedding_rows(np.arange(0, 50257, 1000).repeat(40), table))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: tk.viz.expert_load([]), "routing: got list"),
        (lambda: tk.viz.dispatch(dispatched(capacity=3), ["a"]), "labels: got 1"),
        (lambda: tk.viz.dispatch(dispatched(capacity=3), groups=2), "groups: got 2"),
        (lambda: tk.viz.traffic(dispatched(capacity=3)), "wanted tokens split"),
        (lambda: tk.viz.attention_heads(placed((4, 4), PAIR, [Shard(0)])), "q: got shape"),
        (lambda: tk.viz.ring(placed((1, 8, 1, 4), PAIR, [Shard(1)]), "x", 2), "step: got 2"),
        (lambda: tk.viz.ring(placed((1, 8, 1, 4), PAIR, [Shard(1)]), "cp"), "cp"),
        (lambda: tk.viz.attention_tiles(placed((1, 8, 1, 4), PAIR, [Shard(1)]), segment_ids=[0]), "segment_ids: got"),
        (lambda: tk.viz.embedding_rows([7], placed((7, 4), PAIR, [Shard(0)])), "ids: got int64 from 7 to 7"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()


def test_a_dropless_routing_and_its_traffic():
    mesh = tk.Mesh({"ep": 2})
    layer = tk.parallelize(tk.nn.MoE(4, 4, 4, capacity_factor=None, device="cpu"), mesh, expert="ep")
    with tk.ledger() as log:
        routing = layer(tk.randn(12, 4, device="cpu"), return_routing=True)[1]
    entry = next(each for each in log.entries if each.uneven_bytes)
    (_, to_second), (to_first, _) = entry.uneven_bytes
    assert {f"{to_second} B", f"{to_first} B"} <= {text.get_text() for text in tk.viz.traffic(entry).axes[0].texts}
    assert sum(bar.get_height() for bar in tk.viz.expert_load(routing).axes[0].patches) == 24
    assert tk.viz.dispatch(routing).axes
