"""`tk.elementwise` as a user meets it. The built-in declarations are in the op table."""

import functools
import math
from math import exp

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import toolkit as tk
from tests.support import FLOATS, assert_close, assert_matches_reference, assert_sharding_changes_nothing, normal
from toolkit.formula.symbols import Trace
from toolkit.formula.tracing import run

MESH = tk.Mesh({"a": 2})


def logistic(x):
    if x >= 0:
        return 1 / (1 + exp(-x))
    return math.exp(x) / (1 + math.exp(x))


def gated_backward(grad, gate, up):
    return grad * up * logistic(gate) * (1 + gate * (1 - logistic(gate))), grad * gate * logistic(gate)


gated = tk.elementwise("gated", lambda gate, up: gate * logistic(gate) * up, gated_backward)
leaky = tk.elementwise(
    "leaky", lambda x, slope=0.25: x if x > 0 else slope * x, lambda grad, x, slope: grad if x > 0 else slope * grad
)


def gated_reference(gate, up):
    return gate * special.expit(gate) * up


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_and_gradients(device, dtype):
    arrays = normal(5, 24, dtype=dtype), normal(5, 24, dtype=dtype, seed=1)
    assert_matches_reference(gated, gated_reference, *arrays, device=device)


def test_inputs_broadcast_and_may_be_numbers(device):
    assert_matches_reference(gated, gated_reference, normal(3, 1, 7), normal(5, 1), device=device)
    assert_matches_reference(lambda x: gated(x, up=3), lambda x: gated_reference(x, 3), normal(7), device=device)


def test_it_passes_the_checks_and_shards():
    arrays = normal(4, 6), normal(6)
    assert tk.check_grad(gated, *arrays).ok
    assert tk.check_rule(gated, *arrays, mesh=tk.Mesh({"a": 2, "b": 3})).ok
    assert_sharding_changes_nothing(gated, *arrays, samples=10)
    assert not tk.check_grad(tk.elementwise("wrong", lambda x: x * x, lambda grad, x: grad * x), arrays[0]).ok


def test_backward_is_one_launch_that_moves_the_least_bytes():
    gate, up = (tk.tensor(normal(8, 256), tk.bfloat16, "emulator", requires_grad=True) for _ in range(2))
    out, grad = gated(gate, up), tk.ones_like(gate)
    with tk.emulator.profile() as profile:
        gated.grad(gate.detach(), up.detach(), grad)
    assert [launch.name for launch in profile.launches] == ["gated_grad"]
    assert profile.counts.global_bytes == 5 * 2 * out.size


@pytest.mark.parametrize(
    ("formula", "is_linear"),
    [
        (lambda x, y: 2 * x - y / 3, True),
        (lambda x, y: -(x + y) * math.pi, True),
        (lambda x, y: x + y + 1, False),
        (lambda x, y: x * y, False),
        (lambda x, y: x + 1 / y, False),
        (lambda x, y: x + abs(y), False),
        (lambda x, y: 0.0, False),
    ],
)
def test_partial_sums_pass_only_through_a_linear_formula(formula, is_linear):
    x, y = (tk.from_local(pieces, MESH, [tk.Partial()], device="cpu") for pieces in ([[1.0], [2.0]], [[3.0], [-7.0]]))
    out = tk.elementwise("own", formula)(x, y)
    assert (out.placements == [tk.Partial()]) == is_linear
    assert_close(out, [formula(3, -4)])


def test_a_float_option_shares_the_kernel_and_any_other_has_its_own():
    x = tk.tensor([-4.0, 2.0], device="emulator")
    with tk.emulator.profile() as profile:
        found = [leaky(x).tolist(), leaky(x, 0.5).tolist(), leaky(x, slope=2).tolist()]
    assert found == [[-1, 2], [-2, 2], [-8, 2]]
    assert len({launch.ptx for launch in profile.launches}) == 1
    series = tk.elementwise("series", lambda x, *, terms: sum(x**power for power in range(terms)))
    assert [series(x.to("cpu"), terms=count).tolist() for count in (1, 3)] == [[1, 1], [13, 7]]


def test_dtypes_follow_the_formula():
    ids = tk.tensor([2**40 + 1, -3], device="cpu")
    found = [
        tk.elementwise("own", each)(ids) for each in (lambda x: max(x, 0) * 2, lambda x: x / 2, lambda x: 0 < x < 2**41)
    ]
    assert [each.dtype for each in found] == [tk.int64, tk.float32, bool]
    assert (found[0].tolist(), found[2].tolist()) == ([2**41 + 2, 0], [True, False])


def test_any_number_of_inputs():
    total = tk.elementwise("total", lambda *xs: sum(xs), lambda grad, *xs: [grad] * len(xs))
    x = tk.tensor([1.0], device="cpu", requires_grad=True)
    (total(x, x) + total(x, x, x, 4)).backward()
    assert (total(x, x, x, 4).item(), x.grad.item()) == (7, 5)


def test_only_what_backward_reads_is_kept():
    x, w = (tk.tensor([1.0], device="cpu", requires_grad=True) for _ in range(2))
    y = (x + w) * 3 + x * tk.tensor([True], device="cpu")
    with tk.no_grad():
        x += 1
    y.backward()
    assert (x.grad.item(), w.grad.item()) == (4, 3)


@pytest.mark.parametrize("wrap", [tk.to_static, functools.partial(tk.to_static, cuda_graph=True), tk.recompute])
def test_traced_replayed_and_recomputed(device, wrap):
    def formula(x, y):
        return gated(gated(x, y), y)

    def run(function, seed):
        x, y = (tk.tensor(normal(5, 24, seed=seed + each), device=device, requires_grad=True) for each in range(2))
        (out := function(x, y)).backward(tk.ones_like(x))
        return [out.tolist(), x.grad.tolist(), y.grad.tolist()]

    wrapped = wrap(formula)
    for seed in range(3):
        assert run(wrapped, seed) == run(formula, seed)


def imports_inside(x):
    import math as library

    return library.floor(x) + library.log(8, 2)


def halvings(x):
    for count in range(6):
        if abs(x) < 0.25:
            return count
        x /= 2
    return -1


def steps(x):
    x = -1 if x < -1 else x
    x = x * x if (x > 0.5 and x != 2) or not x else x
    return math.exp(x) * x


SPELLINGS = [
    imports_inside,
    halvings,
    steps,
    lambda x: np.where(x > 0, np.float32(2) * np.tanh(x), special.erf(x)) + np.clip(x, -1, 1),
    lambda x: float(x > 0) - int(x) + round(x) + x % 0.75 + x // -0.75 + min(x, 1, -x),
    lambda x: 2**x + abs(x) ** 1.5 + (x + 9) ** -2 + math.atan2(x, 2) + math.copysign(math.pi, x),
    functools.partial(lambda scale, x: scale * logistic(x), 3),
    numba.njit(lambda x: math.erfc(x) if math.isfinite(x) else 0.0),
]


def test_the_ways_to_write_a_formula(device):
    x = np.arange(-23, 25) / 8
    # As one op, so as to compile once.
    op = tk.elementwise(
        "own", lambda x, which: sum(np.where(which == at, each, 0) for at, each in enumerate(all_of(x)))
    )
    found = op(tk.tensor(x, device=device), np.arange(len(SPELLINGS), dtype=float)[:, None])
    assert_close(found, [[float(formula(each)) for each in x.tolist()] for formula in SPELLINGS], terms=16)


def all_of(x):
    return [run(x.trace, formula, x) for formula in SPELLINGS]


def test_what_follows_an_if_is_computed_once():
    trace = Trace()
    result = run(trace, steps, trace.input("x"))
    assert [name for name, *_ in trace.extract([result.node])[0].code].count("exp") == 1


EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "y", "2", "-1", "0"]),
    lambda parts: st.builds(
        str.format,
        st.sampled_from(
            [
                "({} + {})",
                "({} * {})",
                "({} - ({} < {}))",
                "({} if {} else {})",
                "({} if {} <= {} else {})",
                "max({}, {})",
                "({} and {})",
                "(not {})",
                "({} // (2 * {} + 1))",
                "({} % (2 * {} + 1))",
                "abs({})",
            ]
        ),
        *[parts] * 4,
    ),
    max_leaves=12,
)
PYTHON = {
    **{"add": "+", "subtract": "-", "multiply": "*", "floor_divide": "//", "remainder": "%"},
    **{"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="},
}


@given(EXPRESSIONS)
def test_a_trace_computes_what_python_does(text):
    formula, trace = eval(f"lambda x, y: {text}"), Trace()
    result = trace.symbol(run(trace, formula, trace.input("x"), trace.input("y")))
    for x, y in np.ndindex(5, 5):
        values = {}
        for node in trace.reached([result.node]):
            name, *rest = trace.code[node]
            if name in ("input", "constant", "truth"):
                values[node] = eval(rest[0], {"x": x - 2, "y": y - 2})
            else:
                forms = {"select": "{1} if {0} else {2}", "number": "{}", "abs": "abs({})", "negate": "-({})"}
                values[node] = eval((forms.get(name) or f"({{}}) {PYTHON[name]} ({{}})").format(*map(values.get, rest)))
        assert values[result.node] == formula(x - 2, y - 2)


def endless(x):
    while x > 1:
        x /= 2
    return x


def no_else(x):
    if x > 0:
        return x


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (endless, None, ValueError, "wanted loops of a fixed length"),
        (lambda x: sum(1 if x > at else 0 for at in range(20)), None, ValueError, "over 256 ways"),
        (no_else, None, TypeError, "is an `else` missing"),
        (lambda x: [1, 2][x], None, TypeError, "not as an index"),
        (lambda x: math.frexp(x), None, TypeError, "got the function frexp"),
        (lambda x: x * np.ones(3), None, TypeError, "pass tensors as arguments"),
        (lambda x: x.sum(), None, TypeError, "tk.rowwise and tk.reduction have it"),
        (lambda x: (x, x), None, TypeError, "forward: it gave a tuple"),
        (lambda x: colum, None, NameError, "colum"),  # noqa: F821
        (lambda x, y: x, lambda grad, x, y: grad, ValueError, "it gave 1 gradients, wanted one for each"),
        (lambda: 1, None, ValueError, "wanted at least one"),
        (3, None, TypeError, "forward: got int"),
    ],
)
def test_a_mistake_shows_at_the_declaration(forward, backward, error, message):
    with pytest.raises(error, match=message):
        tk.elementwise("own", forward, backward)


def test_bad_calls_are_named():
    x = tk.tensor([1.0], device="cpu", requires_grad=True)
    for call, message in [
        (lambda: gated(x), "up: got None"),
        (lambda: gated(x, x, x), "got 3 arguments"),
        (lambda: leaky(x, slop=1), "got the keyword 'slop'"),
        (lambda: leaky(x, x), "slope: got a Tensor"),
        (lambda: x & x, "wanted integers or the results of comparisons"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="own: it has no backward"):
        tk.elementwise("own", lambda x: x * x)(x).backward()


@pytest.mark.parametrize("shape", [(1025, 2048), (1025, 2047)], ids=["streamed", "unaligned rows"])
def test_outputs_larger_than_the_caches(shape):
    x, row = normal(*shape), normal(shape[1])
    assert_close(tk.tensor(x, device="cpu") * row, x * row, tolerance=0)
