"""Capture and replay."""

import numpy as np
import pytest

import toolkit as tk
from tests.program.models import MODES, assert_like_eager, assert_same, bytes_in_use, leaf
from tests.support import normal
from toolkit.core import registry
from toolkit.devices import get_device
from toolkit.devices.graph import Graph
from toolkit.program import GraphState

graphed = MODES["graph"]


@pytest.fixture
def launches(monkeypatch):
    """The graphs that were launched, in order."""
    found, launch = [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda graph: found.append(graph) or launch(graph))
    return found


def test_warm_up_then_capture_then_replay_in_both_passes(device, launches):
    w, counts = leaf(8, device=device), []
    function = graphed(lambda x: (x * w).sum())
    for seed in range(4):
        w.grad = None
        function(normal(8, seed=seed)).backward()
        assert np.array_equal(w.grad.numpy(), normal(8, seed=seed))
        counts.append((len(launches), len(set(launches))))
    assert counts == [(0, 0), (2, 2), (4, 2), (6, 2)]


def test_a_captured_call_takes_effect_once(device):
    total = tk.tensor([0.0], device=device)
    bump = graphed(lambda: total.copy_(total + 1))
    assert [bump().item() for _ in range(4)] == [1, 2, 3, 4]
    assert total.item() == 4


def test_an_output_keeps_its_value_after_the_next_replay(device):
    double = graphed(lambda x: x * 2)
    outputs = [double(tk.tensor([float(value)], device=device)) for value in range(5)]
    assert [each.item() for each in outputs] == [0, 2, 4, 6, 8]


def test_dropout_draws_anew_on_each_replay_and_follows_the_seed(device):
    def scenario(wrap):
        x = tk.tensor(np.ones((4, 32), np.float32), device=device, requires_grad=True)
        drop, found = wrap(lambda x: tk.ops.dropout(x, 0.5)), []
        for index in range(8):
            if index % 4 == 0:
                tk.seed(5)
            x.grad = None
            found.append(drop(x))
            found[-1].sum().backward()
            assert_same([x.grad], found[-1:])
        assert len({each.numpy().tobytes() for each in found}) == 4
        assert_same(found[:4], found[4:])
        return found

    assert_like_eager(scenario, graphed)


def test_states_and_dispatch_keys_set_by_hand(launches):
    double, x = tk.to_static(lambda x: x * 2), tk.tensor([1.0], device="cpu")

    def call(state, key):
        double.cuda_graph_state, double.cuda_graph_dispatch_key = state, key
        assert double(x).item() == 2
        return len(launches), len(set(launches))

    assert [call(GraphState.WARMUP, 0) for _ in range(3)] == [(0, 0)] * 3
    with pytest.raises(RuntimeError, match="no graph for dispatch key 0"):
        call(GraphState.REPLAY, 0)
    assert [call(GraphState.CAPTURE, 0), call(GraphState.REPLAY, 0), call(3, 0)] == [(1, 1), (2, 1), (3, 1)]
    assert [call(GraphState.CAPTURE, 7), call(GraphState.REPLAY, 0), call(0, 0)] == [(4, 2), (5, 2), (5, 2)]


def test_other_parameters_get_a_graph_of_their_own():
    w, other = (tk.tensor([value], device="cpu") for value in (2.0, 5.0))
    trace, scope = tk.to_static(lambda x: x * w).trace(w * 1), tk.program.Scope()
    attrs = tk.program.GraphAttrs(GraphState.CAPTURE)
    results = [tk.program.run_program([other], [each], scope, False, trace, attrs)[0] for each in (w, other, w)]
    assert [each.item() for each in (*results, w)] == [10, 25, 10, 2]


def test_a_capture_runs_nothing_and_refuses_to_wait(device):
    x, target = tk.tensor([1.0], device=device), get_device(device)
    with target.capture() as graph:
        x += 1
        for action, message in [
            (target.synchronize, "a synchronisation"),
            (x.numpy, "a copy to the host"),
            (lambda: tk.tensor([1.0], device=device), "a copy from the host"),
        ]:
            with pytest.raises(RuntimeError, match=f"{message} is not allowed while a graph is captured"):
                action()
    assert x.item() == 1
    graph.launch()
    graph.launch()
    assert x.item() == 3


def test_a_graph_reuses_its_own_memory_and_returns_it(device):
    def chain(x):
        for _ in range(40):
            x = x + 1
        return x

    x = tk.tensor(np.zeros(1024, np.float32), device=device)
    function, before = graphed(chain), bytes_in_use(device)
    for _ in range(3):
        assert (function(x).numpy() == 40).all()
        others = [x + 7 for _ in range(8)]
        function(x)
        assert all((each.numpy() == 7).all() for each in others)
    del others
    assert bytes_in_use(device) - before <= 3 * 4096 + 256  # the input's buffer, two in turn, and the error record
    del function
    assert bytes_in_use(device) - before <= 256


def test_saved_values_outlive_their_graph():
    x = leaf(1024)
    cube = graphed(lambda x: (x * x * x).sum())
    cube(x)
    y = cube(x)
    tk.program.executor_cache.clear()
    _others = [x * 0 for _ in range(8)]
    y.backward()
    np.testing.assert_allclose(x.grad.numpy(), 3 * x.numpy() ** 2, rtol=1e-5, equal_nan=False)


def test_a_bad_id_in_a_replay_raises_at_the_next_read_and_spares_the_weights():
    table = leaf(5, 8)
    optimizer = tk.nn.SGD([table], lr=1)

    @graphed
    def step(ids):
        optimizer.zero_grad()
        tk.ops.embedding(ids, table).sum().backward()
        optimizer.step()

    for _ in range(2):
        step(np.array([0, 1]))
    before = table.numpy()
    step(np.array([0, 9]))
    with pytest.raises((IndexError, ValueError), match="9"):
        table.numpy()
    assert np.array_equal(table.numpy(), before)
    step(np.array([0, 1]))
    assert np.array_equal(table.numpy()[:2], before[:2] - 1)


def test_a_users_launcher_in_plain_numpy_is_replayed(monkeypatch):
    monkeypatch.setattr(registry, "ops", dict(registry.ops))
    negate = tk.Op("negate", inputs=["x"], cpu=lambda ctx, x, out: np.negative(x, out=out))
    function = graphed(lambda x: negate(x + 1))
    assert [function(tk.tensor([float(value)], device="cpu")).item() for value in range(4)] == [-1, -2, -3, -4]


def test_a_graph_stays_on_one_device():
    with pytest.raises(ValueError, match="uses cpu and meta, wanted one device"):
        graphed(lambda x: x.to("meta"))(leaf(4))
