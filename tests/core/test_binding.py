"""From its third call on, a cpu launcher is replaced by the steps that it was seen to make."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import toolkit as tk
from tests.ops import table
from tests.program.models import assert_same
from tests.support import normal, scattered
from toolkit.core import binding, registry
from toolkit.core.apply import watcher
from toolkit.core.tape import setting
from toolkit.devices import get_device

ROWS = table.load()


@pytest.fixture(autouse=True)
def no_earlier_plans(monkeypatch):
    monkeypatch.setattr(registry, "ops", dict(registry.ops))
    for op in registry.ops.values():
        monkeypatch.setattr(op, "plans", {})


def runs_of(function):
    """The function's result, and the name and `Run` of each launch."""
    found = []

    def note(plan, *others):
        found.extend((plan.op.name, run) for run in plan.runs if run.has_work and not plan.op.view)

    with setting(watcher, note):
        return function(), found


def check_row(row, dtype):
    arrays = row.arrays(dtype)
    first, _ = (row.run(arrays, "cpu") for _ in range(2))
    again, runs = runs_of(lambda: row.run(arrays, "cpu"))
    assert_same(again.values(), first.values())
    assert [name for name, run in runs if run.bound is None and run.context.op.binds] == []


@pytest.mark.parametrize("name", ROWS)
def test_every_row_is_bound_and_keeps_its_bits(name):
    check_row(ROWS[name], ROWS[name].dtypes[0])


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if tk.bfloat16 in row.dtypes])
def test_every_row_in_16_bits(name):
    check_row(ROWS[name], tk.bfloat16)


def our_op(launcher, inputs=("x",)):
    """Like a built-in op. A user's launcher, which may read anything, is never bound."""
    op = tk.Op("ours", inputs=inputs)
    op._launchers["cpu"], op.binds = launcher, True
    return op


def check_doubles(op, is_bound, size=6):
    for seed in range(4):
        x = normal(size, seed=seed)
        out, [(_, run)] = runs_of(lambda x=x: op(tk.tensor(x, device="cpu")))
        np.testing.assert_array_equal(out.numpy(), 2 * x)
    assert (run.bound is not None) == is_bound


def test_scratch_views_and_tuples_follow_the_call():
    def launcher(ctx, x, out):
        scratch = ctx.empty((2, 3), x.dtype)
        ctx.run(np.copyto, scratch.view(np.uint8), x.reshape(2, 3).view(np.uint8))
        for column in range(3):
            ctx.run(lambda pair, into: np.add(*pair, out=into), (scratch[:, column], x[column::3]), out[column::3])

    check_doubles(our_op(launcher), is_bound=True)


@pytest.mark.parametrize(
    "launcher",
    [
        lambda ctx, x, out: np.add(x, x, out=out),
        lambda ctx, x, out: ctx.run(lambda: np.add(x, x, out=out)),
        lambda ctx, x, out: ctx.run(lambda pair, into: np.add(*pair, out=into), [x, x], out),
        lambda ctx, x, out: ctx.run(lambda ctx, x, out: ctx.run(np.add, x, x, out), ctx, x, out),
    ],
    ids=["on the host", "closure", "list", "context"],
)
def test_a_launcher_that_does_more_than_its_steps_is_called_each_time(launcher):
    check_doubles(our_op(launcher), is_bound=False)


@pytest.mark.parametrize(("limit", "is_bound"), [(47, False), (71, False), (72, True)])
def test_arrays_and_scratch_count_against_the_limit(monkeypatch, limit, is_bound):
    def launcher(ctx, x, out):
        ctx.run(np.add, x, x, scratch := ctx.empty(x.shape, x.dtype))
        ctx.run(np.copyto, out, scratch)

    monkeypatch.setattr(binding, "MAX_BYTES", limit)
    check_doubles(our_op(launcher), is_bound)


def test_a_users_launcher_sees_what_has_changed():
    factors = [1]
    op = tk.Op("scaled", inputs=("x",), numpy=lambda x: x * factors[-1])
    for factor in range(5):
        factors.append(factor)
        assert op(tk.tensor([3.0], device="cpu")).item() == 3 * factor


def test_equal_attributes_that_differ():
    x = tk.tensor([1.0], device="cpu")
    for zero in 0.0, 0.0, 0.0, -0.0, 0.0:
        assert np.signbit((x * zero).item()) == np.signbit(zero)
    op = our_op(lambda ctx, x, out, pair: ctx.fill(out, isinstance(pair[0], float)))
    assert [op(x, pair=(one,)).item() for one in (1, 1, 1, 1.0)] == [0, 0, 0, 1]


def test_inputs_that_were_one_array_when_it_was_bound():
    x, y = (tk.tensor(normal(5, seed=seed), device="cpu") for seed in (0, 1))
    for _ in range(3):
        x - x
    np.testing.assert_array_equal((x - y).numpy(), x.numpy() - y.numpy())


def test_a_bad_value_is_still_reported_at_once():
    weights = tk.tensor(normal(4, 2), device="cpu")
    for _ in range(3):
        tk.ops.embedding(np.array([3]), weights)
    with pytest.raises(IndexError, match="got 4"):
        tk.ops.embedding(np.array([4]), weights)


def test_each_shard_keeps_its_own_offsets():
    x, mesh = normal(7, 10), tk.Mesh({"a": 3})
    found = []
    for _ in range(4):
        tk.seed(1)
        found.append(tk.ops.dropout(scattered(x, mesh, [tk.Shard(0)], "cpu")).numpy())
    tk.seed(1)
    np.testing.assert_array_equal(found, [tk.ops.dropout(tk.tensor(x, device="cpu")).numpy()] * 4)


def test_threads_share_the_steps_but_no_array():
    def column_sums(seed):
        x = normal(3000, 200, seed=seed)  # in two stages with scratch between, and large enough for the workers
        return [tk.tensor(x, device="cpu").sum(0).numpy() for _ in range(5)]

    before = get_device("cpu").pool.bytes_in_use
    alone = list(map(column_sums, range(4)))
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(column_sums, range(4))), alone)
    assert get_device("cpu").pool.bytes_in_use <= before
