"""A traced call equals the eager one, in values, gradients and collectives."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.program.models import MODES, assert_like_eager, assert_same, eager, leaf, train, transformer
from tests.support import every_placement, normal, scattered

MESH = tk.Mesh({"dp": 2, "tp": 2})
VARIANTS = {
    "dense": {},
    "experts": {"experts": 4, "groups": 2, "recompute": True},
    "sparse": {"sparse_embeddings": True, "tie_embeddings": False},
}


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_training_a_transformer(wrap, variant, whole_step):
    assert_like_eager(lambda wrap: train(transformer(**VARIANTS[variant]), wrap, whole_step), wrap)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize(
    ("variant", "strategy"),
    [
        ("dense", {"sharded_parameters": "dp", "tensor": "tp", "sequence": True}),
        ("experts", {"expert": "dp", "tensor": "tp"}),
        ("sparse", {"data": "dp", "vocabulary": "tp"}),
    ],
)
def test_training_on_a_mesh_sends_the_same_bytes(wrap, variant, strategy, whole_step):
    results, entries = [], []
    for each in (wrap, eager):
        model = tk.parallelize(transformer(**VARIANTS[variant]), MESH, **strategy)
        with tk.ledger() as log:
            results.append(train(model, each, whole_step, steps=3))
        entries.append(sorted(map(repr, log.entries)))
    assert_same(*results)
    assert entries[0] == entries[1] != []


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_training_a_transformer_on_each_device(wrap, variant, device):
    assert_like_eager(lambda wrap: train(transformer(device, **VARIANTS[variant]), wrap), wrap)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b * 0.25,
    lambda a, b: a.T - b,
    lambda a, b: a + b.sum(0),
    lambda a, b: tk.ops.dropout(a, 0.5),
    lambda a, b: a.detach() * b,
    lambda a, b: a.reshape(-1).reshape(a.shape),
    lambda a, b: tk.recompute(lambda: tk.ops.dropout(a * b, 0.5) * a)(),
]
INDEX = st.integers(0, 99)


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), INDEX, INDEX), min_size=1, max_size=7),
    st.lists(st.sampled_from(every_placement(2, MESH)), min_size=2, max_size=2),
    st.sampled_from(list(MODES.values())),
)
def test_random_programs_on_random_placements(operations, placements, wrap):
    def scenario(wrap):
        x, w = (scattered(normal(3, 3, seed=seed), MESH, each) for seed, each in enumerate(placements))

        @wrap
        def function(x):
            values = [x, w]
            for operation, first, second in operations:
                values.append(operation(values[first % len(values)], values[second % len(values)]))
            return values[-1]

        found = []
        for _ in range(3):
            x.grad = w.grad = None
            found.append(function(x))
            if found[-1].requires_grad:
                found[-1].backward(normal(3, 3))
            found += [x.grad, w.grad]
        return found

    assert_like_eager(scenario, wrap)


@pytest.mark.parametrize("reverse", [False, True])
def test_two_forwards_before_a_backward(wrap, device, reverse):
    w = tk.tensor([3.0], device=device, requires_grad=True)
    f = wrap(lambda x: w * x)
    for _ in range(3):
        w.grad = None
        terms = [f(tk.tensor([x], device=device)) * x for x in ([2.0, 1.0] if reverse else [1.0, 2.0])]
        (terms[0] + terms[1]).backward()
        assert w.grad.tolist() == [5]
    assert len(f.traces[0].scopes) == 2


def test_it_is_one_node_between_eager_ops(wrap, device):
    def scenario(wrap):
        x, w = leaf(4, 8, device=device), leaf(8, device=device)
        doubled = w * 2
        middle = wrap(lambda x: x * x * doubled + w)
        for _ in range(3):
            y = middle(middle(x * 3))
            (y * x).sum().backward(retain_graph=True)
        assert y._node.name == ("add" if wrap is eager else "<lambda>")
        return [y, x.grad]

    assert_like_eager(scenario, wrap)


def test_an_unused_output_leaves_its_weight_without_a_gradient(wrap):
    def scenario(wrap):
        x, first, second = leaf(4), leaf(4, seed=1), leaf(4, seed=2)
        both = wrap(lambda x: (x * first, x * second))
        for _ in range(3):
            both(x)[0].sum().backward()
        found = [first.grad.clone(), second.grad]
        with tk.no_grad():
            second -= 1
        both(x)[1].sum().backward()
        return [*found, first.grad, second.grad, x.grad]

    assert_like_eager(scenario, wrap)


def test_a_second_backward_needs_retain_graph(wrap):
    x = leaf(4)
    square = wrap(lambda x: (x * x * x).sum())
    for _ in range(3):
        x.grad, y = None, square(x)
        y.backward(retain_graph=True)
        once = x.grad.numpy()
        y.backward()
        assert np.array_equal(x.grad.numpy(), 2 * once)
        with pytest.raises(RuntimeError, match="retain_graph"):
            y.backward()


def test_gradients_accumulate_inside_a_traced_step(wrap):
    def scenario(wrap):
        w = leaf(4)
        add_gradient = wrap(lambda x: (w * w * x).sum().backward())
        found = []
        for index in range(9):
            if index % 4 == 0:
                w.grad = None
            add_gradient(x := leaf(4, seed=index))
            found += [w.grad.clone(), x.grad]
        return found

    assert_like_eager(scenario, wrap)


def test_writes_in_place_reach_arguments_and_captured_tensors(wrap):
    def scenario(wrap):
        total, x = tk.tensor(normal(4), device="cpu"), tk.tensor(normal(4, seed=1), device="cpu")

        @wrap
        def bump(first, second):
            first += 1
            total.copy_(total + second)
            return first * second

        pairs = [(x, x * 2)] * 3 + [(x, x), (total, x), (x, total), (x, x * 2)]
        return [*(bump(*pair) for pair in pairs), total, x]

    assert_like_eager(scenario, wrap)


def test_tensors_made_inside_are_fresh_on_each_call(wrap, device):
    @wrap
    def count():
        start = tk.tensor([1.0, 2.0], device=device)
        start += np.float32([10, 20])
        return start

    for _ in range(3):
        result = count()
        assert result.tolist() == [11, 22]
        result += 5


def test_sharding_and_gathering_inside(wrap):
    def scenario(wrap):
        w = leaf(4, 6)

        @wrap
        def function(x):
            y = tk.shard(x, MESH, [tk.Shard(0), tk.Shard(1)]) * w
            return y, tk.tensor(y)

        for _ in range(3):
            results = function(normal(4, 6))
            results[0].sum().backward()
        return [*results, w.grad]

    assert_like_eager(scenario, wrap)


def test_moving_between_devices(device):
    def scenario(wrap):
        x = leaf(4, 8)
        y = wrap(lambda x: (x * x).to(device) * 2)(x)
        y.sum().backward()
        return [y, x.grad]

    assert_like_eager(scenario, tk.to_static)


@dataclasses.dataclass
class Batch:
    x: object
    scale: float


def test_nested_arguments_and_results(wrap):
    function = wrap(
        lambda batch, *, extra: {"y": [batch.x * batch.scale + extra["b"][0], None], "same": batch.x, "n": 3}
    )
    for seed in range(3):
        x = leaf(4, seed=seed)
        result = function(Batch(x, 2.0), extra={"b": (normal(4),)})
        assert np.array_equal(result["y"][0].numpy(), x.numpy() * 2 + normal(4))
        assert (result["y"][1], result["n"]) == (None, 3)
        result["same"].sum().backward()
        assert x.grad.tolist() == [1] * 4
    assert [value.name for value in function.traces[0].forward.inputs] == ["batch.x", "extra.b.0"]


def test_layers_methods_and_nesting(wrap):
    def scenario(wrap):
        class Outer(tk.nn.Module):
            def __init__(self):
                self.inner = wrap(tk.nn.Linear(8, 8, device="cpu"))

            @wrap
            def forward(self, x):
                return self.inner(self.inner(x))

        model = Outer()
        for _ in range(3):
            (model(normal(4, 8)).sum() + model.inner(normal(4, 8)).sum()).backward()
        assert list(model.state_dict()) == ["inner.weight", "inner.bias"]
        return [model.inner.weight.grad]

    traced, expected = (tk.seed(0) or scenario(each)[0].numpy() for each in (wrap, eager))
    np.testing.assert_allclose(traced, expected, rtol=1e-5, equal_nan=False)  # the three terms add up in another order


def test_calls_from_several_threads(wrap):
    w = leaf(8)
    function = wrap(lambda x: (x * w + x).sum(0))
    inputs = [tk.tensor(normal(4, 8, seed=seed), device="cpu") for seed in range(60)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert_same(threads.map(function, inputs), [(x * w + x).sum(0) for x in inputs])
