"""Every row of tests/ops/table, through every check. On the emulator, conftest.py adds the sanitizer."""

import functools

import numpy as np
import pytest

import toolkit as tk
from tests.ops import table
from tests.ops.row import Row
from tests.program.models import assert_same
from tests.support import FLOATS, every_placement, scattered
from toolkit.core import registry
from toolkit.core.apply import watcher
from toolkit.core.tape import setting

ROWS = table.load()
REFERENCED = [name for name, row in ROWS.items() if row.reference]
SHIPPED = {name: op for name, op in sorted(registry.ops.items()) if not op.is_users}
MESHES = {"4": tk.Mesh({"a": 4}), "2x3": tk.Mesh({"a": 2, "b": 3}), "2x2x2": tk.Mesh({"a": 2, "b": 2, "c": 2})}


def check_values(row, dtype, device):
    arrays = row.arrays(dtype)
    found = row.run(arrays, device)
    row.assert_matches(found, row.expected(arrays, found))
    assert row.casts or dtype not in FLOATS or {each.dtype for each in found.values()} & set(FLOATS) <= {dtype}


@pytest.mark.parametrize("name", REFERENCED)
def test_values_and_gradients(device, name):
    check_values(ROWS[name], ROWS[name].dtypes[0], device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, each) for name in REFERENCED for each in ROWS[name].dtypes[1:]], ids=str
)
def test_the_other_dtypes(device, name, dtype):
    check_values(ROWS[name], dtype, device)


@pytest.mark.parametrize("name", REFERENCED)
def test_a_trace_and_its_graph_equal_eager(device, name):
    row = ROWS[name]
    arrays = row.arrays(row.dtypes[0])
    eager = row.run(arrays, device)
    for cuda_graph, calls in [(False, 1), (True, 3)]:
        traced = tk.to_static(functools.partial(row.function, tk), cuda_graph=cuda_graph)
        for _ in range(calls):
            assert_same(row.run(arrays, device, traced).values(), eager.values())
        assert traced.trace_count == 1


@pytest.mark.parametrize("name", REFERENCED)
def test_meta_gives_the_shapes_and_dtypes(name):
    row = ROWS[name]
    on_meta, on_cpu = (row.run(row.arrays(row.dtypes[0]), device) for device in ("meta", "cpu"))
    assert {key: (each.device, each.shape, each.dtype) for key, each in on_meta.items()} == {
        key: ("meta", each.shape, each.dtype) for key, each in on_cpu.items()
    }


@pytest.mark.parametrize("name", REFERENCED)
def test_sharding_changes_nothing(name):
    row, mesh, generator = ROWS[name], MESHES["2x3"], np.random.default_rng(0)
    arrays = row.arrays(row.dtypes[0])
    whole = row.run(arrays, "cpu")
    noise = None if row.exact else row.noise(arrays, whole)
    for _ in range(8):
        chosen = [each[generator.integers(len(each))] for each in (every_placement(x.ndim, mesh) for x in arrays)]

        def placed(arrays, device, chosen=chosen):
            return [scattered(x, mesh, each, device, row.exact) for x, each in zip(arrays, chosen, strict=True)]

        try:
            row.assert_matches(row.run(arrays, "cpu", tensors=placed), whole, noise)
        except AssertionError as error:
            error.add_note(f"placements: {chosen}")
            raise


@functools.cache
def calls():
    """For each op, the arrays and attributes that the rows give it: once for each kind of call, most axes first."""
    found = {}

    def keep(plan, inputs, attrs, made):
        if plan.device.name != "cpu":  # seeding writes to every device
            return
        arrays = [None if value is None else value.numpy() for value in inputs]
        key = repr(([None if array is None else array.shape for array in arrays], attrs))
        found.setdefault(plan.op.name, {}).setdefault(key, (arrays, attrs))

    def long_axes(call):
        return sum(size > 1 for array in call[0] if array is not None for size in array.shape)

    with setting(watcher, keep):
        for row in ROWS.values():
            row.run(row.arrays(row.dtypes[0]), "cpu")
    return {name: sorted(kinds.values(), key=long_axes, reverse=True) for name, kinds in found.items()}


def check_rule(name, mesh, chosen, samples):
    for arrays, attrs in chosen:
        each = max(samples // len(chosen), 4)
        report = tk.check_rule(SHIPPED[name], *arrays, mesh=MESHES[mesh], samples=each, device="cpu", **attrs)
        assert report.ok, report


def test_every_op_is_reached_by_a_row():
    assert [name for name in SHIPPED if name not in calls()] == []


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", SHIPPED)
def test_the_rule_on_two_calls(name, mesh):
    check_rule(name, mesh, calls()[name][:2], samples=24)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_the_rule_on_every_call(name):
    for mesh in MESHES:
        check_rule(name, mesh, calls()[name], samples=120)


def wrong_slope(lib, x):
    return x + x.detach()


@pytest.mark.parametrize(
    ("row", "where"),
    [
        (Row("value", lambda lib, x: x * 2.0001, lambda x: x * 2, (4, 6)), "in out0"),
        (Row("second", lambda lib, x: (x * 2, x * 2), lambda x: (x * 2, x * 3), (4, 6)), "in out1"),
        (Row("slope", wrong_slope, lambda x: x * 2, (4, 6)), "in d out0 / d in0"),
        (Row("exact slope", wrong_slope, lambda x: x * 2, (4, 6), exact=True), "in d out0 / d in0"),
        (Row("dtype", lambda lib, x: x > 0, lambda x: (x > 0).astype(int), (4, 6), exact=True), "in out0"),
    ],
    ids=str,
)
def test_a_wrong_row_fails(row, where):
    with pytest.raises(AssertionError, match=where):
        check_values(row, tk.float32, "cpu")
