"""`check_rule` on a user's own ops: right rules pass, and each kind of planted mistake is found."""

import numpy as np
import pytest

import toolkit as tk
from tests.support import FLOATS, normal
from toolkit import Partial, Replicate, Shard
from toolkit.checks.comparing import RuleBroken, compare_replicas
from toolkit.checks.placing import every_placement, lay_out
from toolkit.core.apply import plan_call, run_launchers
from toolkit.sharding import Spec, einsum_rule

LINE, GRID, CUBE = tk.Mesh({"a": 2}), tk.Mesh({"a": 2, "b": 3}), tk.Mesh({"a": 2, "b": 2, "c": 2})
MESHES = pytest.mark.parametrize("mesh", [LINE, GRID, CUBE], ids=["2", "2x3", "2x2x2"])


def square(rule=None, grad_rule=None):
    grad = tk.Op("square_grad", inputs=("x", "out_grad"), numpy=lambda x, g: 2 * x * g, rule=grad_rule)
    return tk.Op(
        "square", inputs=("x",), numpy=np.square, rule=rule, saves=("x",), backward=lambda call, g: grad(call.x, g)
    )


def row_reduction(function, rule):
    return tk.Op("rows", inputs=("x",), infer=lambda x: (x.shape[:1], x.dtype), numpy=function, rule=rule)


@MESHES
def test_a_right_rule_passes(mesh):
    op = square(einsum_rule("...->..."), einsum_rule("...,...->..."))
    report = tk.check_rule(op, normal(4, 6), mesh=mesh, samples=60)
    assert report.ok and report and report.counterexample is None
    assert "matches one device in values and gradients" in str(report)
    assert not any(f" 0 with {kind}" in str(report) for kind in ("uneven", "empty", "partial")), report


def test_few_enough_placements_are_all_tried():
    seen = set()

    def rule(x):
        seen.add(x.placements)
        return [x.reduced()], [x.reduced()]

    report = tk.check_rule(square(rule), normal(4, 6), mesh=GRID, samples=23)
    assert seen == set(every_placement(2, GRID)) and len(seen) == 23
    assert "all 23 input placements" in str(report)


@MESHES
def test_a_partial_sum_through_a_square(mesh):
    report = tk.check_rule(square(einsum_rule("...->...", linear=(0,))), normal(4, 6), mesh=mesh)
    assert not report.ok and not report
    found = report.counterexample
    assert found.inputs["x"].shape == (1, 1) and len(found.specs["x"].partial) == 1
    # The ranks hold 2x and -x.
    np.testing.assert_allclose([found.expected, found.found], found.inputs["x"] ** 2 * [[[1]], [[5]]], rtol=1e-6)


def test_a_report_reads_as_text():
    report = tk.check_rule(square(einsum_rule("...->...", linear=(0,))), np.array([3.0, 4.0]), mesh=LINE)
    assert repr(report).splitlines() == [
        "FAILED: square on Mesh({'a': 2}) differs from one device. The smallest case found:",
        "  out[0] is 45 on the mesh, and 9 on one device",
        "  x: [1] partial sum over a = [3]",
        "  Of x, rank 0 holds [-3]; rank 1 holds [6]",
        "  The rule says square: a->a on Mesh({'a': 2})",
        "    x       [1] partial sum over a stays",
        "    -> out  [1] partial sum over a",
    ]


@MESHES
def test_a_split_of_an_axis_that_must_stay_whole(mesh):
    op = tk.Op("running_sum", inputs=("x",), numpy=lambda x: x.cumsum(1), rule=einsum_rule("rc->rc"))
    found = tk.check_rule(op, normal(4, 6), mesh=mesh).counterexample
    assert found.inputs["x"].shape == (1, 2)
    assert [each for each in found.specs["x"].placements if each != Replicate()] == [Shard(1)]
    assert tk.check_rule(op, normal(4, 6), mesh=mesh, rule=einsum_rule("r1->r1"), samples=40)


def test_replicas_are_compared_even_when_the_first_is_right():
    op = row_reduction(lambda x: x[:, :1].sum(1), einsum_rule("rc->r", unsummed="c"))
    report = tk.check_rule(op, normal(4, 6), mesh=LINE)
    assert "the rule of rows says that out is replicated over a, but" in str(report)


def test_a_rule_that_is_right_only_for_even_shards():
    def mean_of_means(ctx, x, out):
        pieces = 1 if x.shape[1] == ctx.global_shape("x")[1] else 2
        out[...] = x.sum(1) / max(x.shape[1], 1) / pieces

    op = tk.Op("row_mean", inputs=("x",), infer=lambda x: (x.shape[:1], x.dtype), cpu=mean_of_means)
    op.rule = einsum_rule("rc->r")
    assert tk.check_rule(op, normal(4, 6), mesh=LINE).counterexample.inputs["x"].shape == (1, 3)


def test_a_kernel_that_fails_only_on_an_empty_shard():
    op = row_reduction(lambda x: x.max(1), einsum_rule("rc->r", reduce="max"))
    found = tk.check_rule(op, normal(4, 6), mesh=LINE).counterexample
    assert found.problem.startswith("it raises ValueError: zero-size array") and found.specs["x"].has_empty_shard


def test_a_maximum_taken_for_a_sum():
    op = row_reduction(lambda x: x.sum(1), einsum_rule("r1->r", linear=(0,), reduce="max"))
    assert tk.check_rule(op, normal(4, 6), mesh=LINE).counterexample.specs["x"].placements == (Partial("max"),)


def test_a_mistake_in_the_backward_alone():
    wrong = tk.Op("backwards", inputs=("x",), numpy=lambda x: x[::-1], rule=einsum_rule("i->i"))
    op = tk.Op("flip", inputs=("x",), numpy=lambda x: x[::-1], backward=lambda call, grad: wrong(grad))
    found = tk.check_rule(op, normal(4), mesh=LINE).counterexample
    assert found.problem.startswith("x.grad[") and found.specs["out.grad"].placements == (Shard(0),)


def test_a_nan_on_the_mesh_fails_and_one_on_one_device_is_refused():
    op = tk.Op("root", inputs=("x",), numpy=lambda x: np.where(x < 0, np.nan, x), rule=einsum_rule("i->i", linear=(0,)))
    assert "is nan on the mesh" in str(tk.check_rule(op, np.ones(3), mesh=LINE))
    with pytest.raises(ValueError, match="NaN in out on one device"):
        tk.check_rule(op, -np.ones(3), mesh=LINE)


@MESHES
def test_a_bias_added_on_every_device_in_place_of_a_shipped_rule(mesh):
    op, examples = tk.rule("matmul").op, (normal(4, 6), normal(6, 5), normal(5))
    own = op.rule
    report = tk.check_rule("matmul", *examples, mesh=mesh, rule=einsum_rule("mk,kn,n->mn"))
    assert not report.ok and op.rule is own


def test_the_backward_runs_under_a_replaced_rule():
    def doubled_where_split(call, grad):
        return grad * (1 + len(call.spec("x").splits[0]))

    op = tk.Op("same", inputs=("x",), numpy=lambda x: x, backward=doubled_where_split)
    assert tk.check_rule(op, normal(4), mesh=LINE)
    assert "x.grad[0] is" in str(tk.check_rule(op, normal(4), mesh=LINE, rule=einsum_rule("i->i")))


def test_a_function_with_dropout_leaves_the_seed_alone():
    x = normal(4, 6)
    tk.seed(3)
    expected = tk.ops.dropout(x).numpy()
    tk.seed(3)
    with tk.no_grad():
        report = tk.check_rule(lambda x, rate: tk.ops.dropout(x, rate) + x, x, 0.5, mesh=GRID, samples=20)
    assert report and "values and gradients" in str(report)
    np.testing.assert_array_equal(tk.ops.dropout(x).numpy(), expected)


def test_a_result_that_cancels_to_zero_is_no_false_alarm():
    def centred_total(x):
        return (x - x.mean(1, keepdims=True)).sum(1), x * 1

    assert tk.check_rule(centred_total, normal(4, 6), mesh=GRID, samples=30)


def test_an_op_without_a_backward_says_so():
    report = tk.check_rule(row_reduction(lambda x: x.sum(1), einsum_rule("rc->r")), normal(4, 6), mesh=LINE)
    assert report and "no gradients: rows: it has no backward" in str(report)


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16, tk.float32, tk.int32, np.uint8, bool], ids=str)
def test_partial_shares_reduce_exactly(dtype, reduce):
    values = np.abs(normal(5, 7) * 9).astype(dtype)
    if np.dtype(dtype).kind == "f":
        values[0, :3] = [np.inf, -np.inf, np.finfo(dtype).max]
    placed = lay_out(values, Spec.from_placements(values.shape, GRID, [Partial(reduce)] * 2), "cpu")
    np.testing.assert_array_equal(placed.numpy(), values)
    assert not any(np.array_equal(placed.local(rank), values) for rank in range(GRID.size))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("no_such_op", [1.0]), {}, ValueError, "got 'no_such_op', wanted one of"),
        ((3, [1.0]), {}, TypeError, "op: got int"),
        (("clone",), {}, ValueError, "no example arrays"),
        (("clone", [1.0], [1.0]), {}, TypeError, "got 2 inputs, wanted 1"),
        (("clone", [1.0]), {"mesh": {"a": 2}}, TypeError, "mesh: got {'a': 2}"),
        (("clone", [1.0]), {"samples": 0}, ValueError, "samples: got 0"),
        ((lambda x: x, [1.0]), {"rule": einsum_rule("i->i")}, TypeError, "rule: got one for a function"),
        ((lambda x: x.numpy(), [1.0]), {}, TypeError, "it gave ndarray"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        tk.check_rule(*arguments, **{"mesh": LINE, **options})


every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def wrong_where_split(spoil, dtype, in_backward):
    """A copy that takes one dtype, and spoils the values or the gradient of a split tensor."""

    def infer(x):
        if x.dtype != dtype:
            raise TypeError(f"x: wanted {dtype}")
        return x

    def launch(ctx, x, out):
        out[...] = x if x.shape == ctx.global_shape("x") else spoil(x.astype(float))

    rule = einsum_rule("...->...")
    wrong = tk.Op("wrong", inputs=("x",), infer=infer, cpu=launch, rule=rule, backward=lambda call, grad: grad)
    same = tk.Op("same", inputs=("x",), numpy=lambda x: x, rule=rule, backward=lambda call, grad: wrong(grad))
    return same if in_backward else wrong


@every_dtype
@pytest.mark.parametrize("in_backward", [False, True], ids=["values", "gradients"])
@pytest.mark.parametrize("factor", [1, 0.8, 0, np.nan])
def test_small_elements_do_not_hide_behind_large_ones(factor, in_backward, dtype):
    op = wrong_where_split(lambda x: np.where(np.abs(x) < 0.01, factor * x, x), dtype, in_backward)
    sizes = np.array([[1e3], [1e-3], [1], [1e3]], dtype)
    examples = (1 + np.abs(normal(4, 3))).astype(dtype), sizes

    def scaled(x, sizes):
        return op(x) * sizes if in_backward else op(x * sizes)

    report = tk.check_rule(scaled, *examples, mesh=LINE, samples=25, device="cpu")
    assert report.ok == (factor == 1), report


@every_dtype
def test_a_gradient_a_fifth_too_small_behind_a_softmax(dtype):
    op = wrong_where_split(lambda grad: 0.8 * grad, dtype, in_backward=True)
    assert "x.grad[" in str(tk.check_rule(lambda x: tk.ops.softmax(op(x)), normal(4, 6, dtype=dtype), mesh=LINE))


def test_replicas_are_compared_element_by_element():
    op = row_reduction(lambda x: x[:, :1].sum(1), einsum_rule("rc->r", unsummed="c"))
    plan = plan_call(op, [x := tk.shard(np.float32([[1e6, 1e6], [1e-3, 2e-3]]), LINE, [Shard(1)], "cpu")], {})
    with pytest.raises(RuleBroken, match=r"out\[1\] is 0.001 on rank 0 and 0.002 on rank 1"):
        compare_replicas(plan, [x], {}, run_launchers(plan, [x], {}))


def test_16_bit_examples_are_tried_in_float32_too():
    def launch(ctx, x, out):
        out[...] = x.astype(float) * (1 if x.shape == ctx.global_shape("x") else 1.001)

    op = tk.Op("nearly", inputs=("x",), cpu=launch, rule=einsum_rule("i->i"))
    assert not tk.check_rule(op, normal(4, dtype=tk.bfloat16), mesh=LINE)


RIGHT = {
    "product": (lambda a, b, bias: tk.ops.gelu(tk.ops.matmul(a, b, bias)), [(5, 30), (30, 4), (4,)]),
    "attention": (lambda *qkv: tk.ops.attention(*qkv, causal=True), [(2, 5, 2, 4)] * 3),
    "everything cancels": (lambda x: (x - x.mean(1, keepdims=True)).sum(1), [(4, 6)]),
    "a kink nearby": (lambda a, b: tk.ops.relu(a @ b), [(20, 12), (12, 16)]),
    "absorbed": (lambda x: x.sum(1) + 1000 - 1000, [(40, 6)]),
    "through 16 bits": (lambda x: x.astype(tk.bfloat16).sum(0).astype(x.dtype), [(6, 5)]),
}


@every_dtype
@pytest.mark.parametrize("name", RIGHT)
def test_rounding_is_no_false_alarm(name, dtype):
    function, shapes = RIGHT[name]
    arrays = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    report = tk.check_rule(function, *arrays, mesh=GRID, samples=15, device="cpu")
    assert report, report


def test_a_name_means_the_public_function_where_that_prepares_its_op():
    arrays = np.random.default_rng(0).random((7, 4)), np.random.default_rng(1).random((3, 4, 5)), np.array([3, 0, 4])
    report = tk.check_rule("grouped_matmul", *arrays, mesh=tk.Mesh({"a": 2}), samples=20, device="cpu")
    assert report.ok, report
