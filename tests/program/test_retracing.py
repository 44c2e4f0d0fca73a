"""When a trace serves another call, and what cannot be traced."""

import gc
import inspect
import types
import weakref

import numpy as np
import pytest

import toolkit as tk
from tests.program.models import TOKENS, assert_like_eager, assert_same, leaf, transformer
from tests.support import normal
from toolkit.core import registry
from toolkit.program import TraceError

MESH = tk.Mesh({"dp": 2})


def test_a_change_of_shape_dtype_sharding_or_scalar(wrap):
    def formula(x, factor):
        return x * factor

    traced, values = wrap(formula), np.arange(1, 9, dtype=np.float32).reshape(2, 4)
    inputs = [tk.tensor(each, device="cpu") for each in (values, values[:1], values.astype(np.int32))]
    inputs += [tk.shard(values, MESH, [tk.Shard(axis)], "cpu") for axis in (0, 1)]
    calls = [(x, 2) for x in inputs] + [(inputs[2], 2.0), (inputs[0], 0.0), (inputs[0], -0.0), (inputs[0], 3)]
    for call in calls * 3:
        assert_same([traced(*call)], [formula(*call)])
        assert traced(*call).numpy().tobytes() == formula(*call).numpy().tobytes()
    assert traced.trace_count == len(calls)


@pytest.mark.parametrize("reach", ["layer", "method", "closure", "argument"])
def test_a_change_of_mode_or_weights(wrap, reach):
    def scenario(wrap):
        model, ids = transformer(layers=1), TOKENS[0, :, :8]
        by_argument = wrap(lambda model, ids: model(ids))
        function = {
            "layer": wrap(model),
            "method": wrap(model.forward),
            "closure": wrap(lambda ids: model(ids)),
            "argument": lambda ids: by_argument(model, ids),
        }[reach]
        changes = [
            model.eval,
            model.train,
            lambda: model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()}),
            lambda: setattr(model.norm, "bias", leaf(16)),
            lambda: setattr(model.blocks[0], "dropout", 0.5),
            lambda: tk.parallelize(model, MESH, data="dp"),
            model.blocks.clear,
        ]
        found = []
        for change in changes:
            found += [function(ids) for _ in range(2)]
            change()
        return [*found, function(ids)]

    assert_like_eager(scenario, wrap)


def test_going_back_to_a_mode_reuses_its_trace():
    layer = tk.to_static(tk.nn.Dropout(0.5))
    for mode in (True, False) * 3:
        layer.train(mode)
        assert (layer(np.ones(64, np.float32)).numpy() == 1).all() != mode
    assert layer.trace_count == 2


def test_attributes_are_set_through_the_wrapper():
    layer = tk.to_static(tk.nn.Dropout(0.5))
    for rate in (0.0, 1.0):
        layer.p = rate
        assert layer(np.ones(4, np.float32)).tolist() == [1 - rate] * 4


def test_another_librarys_array_is_data_and_not_a_constant():
    class Foreign:
        __slots__ = ("__dlpack__", "__dlpack_device__")

    values, array = np.ones(2, np.float32), Foreign()
    array.__dlpack__, array.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__
    one = tk.tensor([1.0], device="cpu")
    passed, closed_over = tk.to_static(lambda x: one * x), tk.to_static(lambda: one * array)
    for value in (2, 3):
        values[:] = value
        assert passed(array).tolist() == closed_over().tolist() == [value] * 2
    assert passed.trace_count == 1


def test_a_frozen_weight_gets_no_gradient(wrap):
    x, w = leaf(4), leaf(4, seed=1)
    product = wrap(lambda x: (x * w).sum())
    for wanted in (True, False, True):
        w.requires_grad, w.grad = wanted, None
        product(x).backward()
        assert (w.grad is not None) == wanted
    with tk.no_grad():
        assert not product(x).requires_grad


def test_a_function_redefined_in_a_cell(wrap):
    """Each new function is apt to land at the address of the one just freed."""
    cell, x = {"wrap": wrap}, tk.tensor([1.0], device="cpu")
    exec("@wrap\ndef outer(x): return helper(x) + offset", cell)
    for factor in range(20):
        for name in ("helper", "traced"):
            cell.pop(name, None)
        exec(f"def helper(x): return x * {factor}\ntraced = wrap(helper)\noffset = {factor // 3}", cell)
        assert cell["traced"](x).item() == factor
        assert cell["outer"](x).item() == factor + factor // 3


def test_closed_over_arrays_settings_and_classes(wrap):
    class Settings:
        shift = 1.0

    array, table, space = np.ones(2, np.float32), {"scale": 2.0}, types.SimpleNamespace(extra=[0.0])
    function = wrap(lambda x: x * array * table["scale"] + Settings.shift + space.extra[0])
    x = tk.tensor([1.0, 2.0], device="cpu")
    assert function(x).tolist() == [3, 5]
    array[1] = 10
    assert function(x).tolist() == [3, 41]
    table["scale"] = 1.0
    assert function(x).tolist() == [2, 21]
    Settings.shift = 0.0
    assert function(x).tolist() == [1, 20]
    space.extra[0] = 5.0
    assert function(x).tolist() == [6, 25]


def test_a_function_that_changes_python_state_is_traced_each_time():
    calls = []
    function = tk.to_static(lambda x: calls.append(1) or x * len(calls))
    assert function(np.float32([1])).item() == 1
    with pytest.warns(UserWarning, match="changes calls when it runs"):
        assert function(np.float32([1])).item() == 2


def test_the_cache_is_bounded_and_lets_go():
    gc.collect()
    function, executors = tk.to_static(lambda x, factor: x * factor, max_traces=3), len(tk.program.executor_cache)
    first = weakref.ref(function.trace(leaf(4), -1))
    for factor in range(20):
        function(leaf(4), factor).sum().backward()
        function(leaf(4), 0)
    gc.collect()
    assert (len(function.traces), function.trace_count, first()) == (3, 21, None)
    assert len(tk.program.executor_cache) == executors + 2 * 3


def test_a_replaced_model_is_let_go():
    layer = tk.nn.Linear(8, 8, device="cpu")
    function, old = tk.to_static(lambda x: layer(x)), weakref.ref(layer.weight)
    function(normal(4, 8))
    layer = tk.nn.Linear(8, 8, device="cpu")
    assert_same([function(normal(4, 8))], [layer(normal(4, 8))])
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("read", [bool, float, np.asarray, tk.Tensor.tolist])
@pytest.mark.parametrize("captured", [False, True])
def test_branching_on_a_value_points_at_the_line(read, captured):
    flag = leaf(1)

    def function(x):
        return x if read(flag if captured else x.sum()) else -x

    with pytest.raises(TraceError, match="function reads a tensor's value") as error:
        tk.to_static(function)(leaf(4))
    assert f'"{__file__}", line {inspect.getsourcelines(function)[1] + 1}' in str(error.value)
    assert "return x if read(" in str(error.value)


def test_effects_that_no_program_can_repeat_are_refused():
    kept, x = [], leaf(4)
    earlier = x * 2
    for function, args, message in [
        (lambda x: kept.append(x * 2), [x], "stores a tensor in kept.0"),
        (lambda x, into: into.append(x), [x, []], "changes a list, dict or record"),
        (lambda x: tk.seed(1), [x], "calls tk.seed"),
        (lambda y: y.sum().backward(), [earlier], "calls backward through ops that ran before it"),
        (lambda: earlier.sum().backward(), [], "calls backward through ops that ran before it"),
    ]:
        with pytest.raises(TraceError, match=message):
            tk.to_static(function)(*args)
    for use in (kept[0].numpy, kept[0].sum):
        with pytest.raises(TraceError, match="holds no data"):
            use()
    assert "float32" in repr(kept[0])
    earlier.sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_a_missing_backward_is_an_error_only_when_it_is_needed(monkeypatch):
    monkeypatch.setattr(registry, "ops", dict(registry.ops))
    floor = tk.Op("floor", inputs=["x"], numpy=np.floor)
    x = leaf(4)
    function = tk.to_static(lambda x: (floor(x), x * x))
    with pytest.raises(NotImplementedError, match="floor: it has no backward"):
        function(x)[0].sum().backward()
    function(x)[1].sum().backward()
    assert np.array_equal(x.grad.numpy(), 2 * x.numpy())


def test_a_weight_changed_before_backward_is_refused(wrap):
    x, w = leaf(4), leaf(4, seed=1)
    product = wrap(lambda x: (x * w).sum())
    for _ in range(3):
        y = product(x)
        with tk.no_grad():
            w += 1
        with pytest.raises(RuntimeError, match="needs w, which was changed in place"):
            y.backward()


def test_tracing_alone_changes_nothing():
    w = leaf(4)
    optimizer, pending = tk.nn.SGD([w], lr=1), (w * w).sum()
    tk.to_static(lambda: (w.sum().backward(), optimizer.step())).trace()
    assert w.grad is None
    pending.backward()
    assert np.array_equal(w.grad.numpy(), 2 * normal(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.to_static(3), "function: got int, wanted a function or a layer"),
        (lambda: tk.to_static(abs, cuda_graph=2), "cuda_graph: got 2"),
        (lambda: tk.to_static(abs, max_traces=0), "max_traces: got 0"),
        (lambda: tk.to_static(lambda x: x)(np.array(["a"])), "argument: got ndarray of dtype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
