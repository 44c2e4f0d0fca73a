import gc

import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_close, normal
from toolkit.devices import get_device


def leaf(values, **options):
    return tk.tensor(values, requires_grad=True, **options)


def test_gradients_add_up_over_paths_and_over_calls():
    x = leaf([1.0, 2.0])
    for _ in range(2):
        square = x * x
        (square + square * 2).sum().backward()
    assert x.grad.tolist() == [12, 24]


def test_a_gradient_shares_memory_with_nothing():
    x, y, seed = leaf([1.0]), leaf([1.0]), tk.tensor([5.0])
    (x + y).backward(seed)
    ((x + y) * 1).backward()
    x.backward(seed)
    assert (x.grad.item(), y.grad.item(), seed.item()) == (11, 6, 5)


def test_a_second_backward_needs_retain_graph():
    x = leaf([3.0])
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


def test_backward_refuses_a_saved_value_that_has_changed():
    x = leaf([[3.0, 4.0]])
    y = (x * x).sum()
    with tk.no_grad():
        x.reshape(2).copy_([0, 0])
    with pytest.raises(RuntimeError, match="multiply: its backward needs left, which was changed in place"):
        y.backward()


def test_a_parameter_changes_in_place_only_under_no_grad():
    x = original = leaf([3.0])
    with pytest.raises(RuntimeError, match="no_grad"):
        x -= 1
    with tk.no_grad():
        x -= 1
        assert not (x * 2).requires_grad
    assert x is original
    assert (x.item(), x.requires_grad) == (2, True)


def test_a_long_chain_needs_no_recursion():
    x = y = leaf([1.0])
    for _ in range(20_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_a_step_frees_its_memory_without_the_cycle_collector():
    mesh, pool = tk.Mesh({"a": 2}), get_device("cpu").pool

    def step():
        x = tk.shard(normal(8, 8), mesh, [tk.Shard(0)], "cpu", requires_grad=True)
        (x @ x / (x * x + 1)).sum().backward()
        (x @ x).sum()

    step()
    gc.collect()
    gc.disable()
    try:
        before = pool.bytes_in_use
        step()
        assert pool.bytes_in_use == before
    finally:
        gc.enable()


def test_gradients_cross_devices(device):
    x = leaf([1.0, 2.0], device="cpu")
    moved = x.to(device)
    (moved * moved).sum().backward()
    assert (moved.device, x.grad.device, x.grad.tolist()) == (device, "cpu", [2, 4])


def test_a_one_device_tensor_counts_as_replicated():
    scale = leaf(normal(4))
    (tk.shard(normal(5, 4), tk.Mesh({"a": 2}), [tk.Shard(0)]) * scale).sum().backward()
    assert scale.grad.mesh is None
    assert_close(scale.grad, normal(5, 4).sum(0))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: leaf([1, 2]), TypeError, "requires_grad: got a tensor of dtype int64"),
        (lambda: leaf([1.0, 2.0]).backward(), ValueError, r"grad: got None for a tensor of shape \(2,\)"),
        (lambda: leaf([1.0, 2.0]).backward(np.ones(3)), ValueError, r"grad: got shape \(3,\), wanted \[2\]"),
        (lambda: tk.tensor([1.0]).backward(), RuntimeError, "requires_grad=True"),
        (lambda: tk.tensor([1.0], device="gpu"), ValueError, "device: got 'gpu', wanted one of"),
        (lambda: tk.tensor([1.0], dtype="complex64"), TypeError, "dtype: got 'complex64', wanted one of"),
        (lambda: leaf([1.0], device="cpu") + leaf([1.0], device="meta"), ValueError, "left on cpu, right on meta"),
        (lambda: tk.tensor([1.0], device="meta").numpy(), RuntimeError, "shapes but no values"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize("name", ["reshard", "spread"])
def test_a_sparse_gradient_skips_no_function_for_its_name(name):
    def doubled(table):
        return table * 2

    doubled.__name__ = name
    table = tk.ones(3, 1, device="cpu", requires_grad=True)
    tk.ops.embedding([1], tk.to_static(doubled)(table), sparse=True).sum().backward()
    assert table.grad.tolist() == [[0], [2], [0]]
