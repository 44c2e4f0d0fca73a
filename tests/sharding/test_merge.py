"""The einsum merge, and how its answers explain themselves."""

import pytest

import toolkit as tk
from toolkit.sharding import Spec, einsum_rule

MESH = tk.Mesh({"dp": 2, "tp": 3})
PRODUCT = einsum_rule("mk,kn->mn")


def spec(*dims_mapping, partial=(), shape=None, reduce="sum"):
    return Spec(shape or (6,) * len(dims_mapping), MESH, dims_mapping, partial, reduce)


@pytest.mark.parametrize(
    ("given", "inputs", "output"),
    [
        ((spec(0, -1), spec(-1, 1)), (spec(0, -1), spec(-1, 1)), spec(0, 1)),
        ((spec(-1, 1), spec(-1, -1)), (spec(-1, 1), spec(1, -1)), spec(-1, -1, partial=[1])),
        ((spec(0, -1), spec(-1, 0)), (spec(0, -1), spec(-1, -1)), spec(0, -1)),
        ((spec(-1, 1), spec(0, -1)), (spec(-1, (0, 1)), spec((0, 1), -1)), spec(-1, -1, partial=[0, 1])),
        ((spec(-1, -1, partial=[0]), spec(-1, -1)), (spec(-1, -1), spec(-1, -1)), spec(-1, -1)),
        ((spec(-1, -1, partial=[0]), spec(0, -1)), (spec(-1, 0), spec(0, -1)), spec(-1, -1, partial=[0])),
    ],
    ids=["no conflict", "summed letter", "first wins", "two mesh axes", "partial is reduced", "or scattered"],
)
def test_a_product(given, inputs, output):
    assert tuple(PRODUCT.forward(*given)) == (list(inputs), [output])


def test_whole_axes_are_gathered():
    assert tuple(einsum_rule("r1->r1").forward(spec(0, 1))) == ([spec(0, -1)], [spec(0, -1)])
    assert tuple(einsum_rule("rc->r", whole="c").forward(spec(0, 1))) == ([spec(0, -1)], [spec(0)])


def test_a_broadcast_axis_is_never_split():
    inputs, outputs = einsum_rule("...,...->...").forward(spec(1, -1, shape=(1, 6)), spec(-1, 0, -1))
    assert (inputs, outputs) == ([spec(-1, -1, shape=(1, 6)), spec(-1, 0, -1)], [spec(-1, 0, -1)])


def test_partial_values_pass_only_if_all_linear_inputs_are_partial_alike():
    add, partial = einsum_rule("i,i->i", linear=(0, 1)), spec(-1, partial=[0])
    assert add.forward(partial, partial).outputs == (partial,)
    assert add.forward(partial, spec(-1)).inputs == (spec(-1), spec(-1))
    assert add.forward(*[spec(-1, partial=[0], reduce="max")] * 2).outputs == (spec(-1),)


def test_an_addend_becomes_partial_with_the_output():
    inputs, _ = einsum_rule("mk,kn,n->mn", addends=(2,)).forward(spec(-1, 0), spec(-1, 1), spec(-1))
    assert inputs[2] == spec(1, partial=[0])


def test_order_preference_and_veto():
    assert einsum_rule("ij,ij->ij", order=(1, 0)).forward(spec(0, -1), spec(-1, 0)).outputs == (spec(-1, 0),)
    assert einsum_rule("ij->ij", prefer=((0, "j"), (1, "j"))).forward(spec(0, -1)).outputs == (spec(0, 1),)
    only_halves = einsum_rule("i->i", veto=lambda letter, counts: "no thirds" if 3 in counts else None)
    result = only_halves.forward(spec((0, 1)))
    assert (result.outputs, result.reasons) == ((spec(0),), ("no thirds",))


def test_reverse_places_inputs_from_outputs():
    inputs, outputs = PRODUCT.reverse([spec(1, 0), spec(-1, -1)], [spec(0, 1)])
    assert (inputs, outputs) == ([spec(0, -1), spec(-1, 1)], [spec(0, 1)])


def test_an_answer_explains_itself():
    result = tk.rule("matmul").forward(spec(0, 1, shape=(4, 6)), spec(-1, 0, shape=(6, 8)), spec(-1, shape=(8,)))
    assert repr(result).splitlines() == [
        "matmul: mk,kn,n->mn on Mesh({'dp': 2, 'tp': 3})",
        "  a       [4/dp, 6/tp] stays",
        "  b       [6, 8/dp] becomes [6/tp, 8] by slice over tp, then all_gather over dp: "
        "dp splits 'm' here; tp splits 'k' here",
        "  bias    [8] becomes [8] partial sum over tp by make_partial over tp: it must be added only once over tp",
        "  -> out  [4/dp, 8] partial sum over tp",
    ]


def test_every_kind_of_rule_explains_itself():
    assert "input 0      [6/dp] becomes [6] by all_gather over dp: axis 0 must" in repr(
        einsum_rule("1->1").forward(spec(0))
    )
    assert "-> out  [6/dp, 6]" in repr(tk.rule("matmul").reverse([spec(-1, -1)] * 2, [spec(0, -1)]))
    assert "the op has no sharding rule" in repr(tk.rule("count_step").forward(spec(0, shape=(1,))))
    assert tk.rule("assign").forward(spec(0), spec(1)).reasons == ("", "the op's rule asks for it")
    both = tk.rule("relu").forward(spec(-1, partial=[0, 1]))
    assert both.reasons == ("the partial sum over dp and tp must be reduced first",)


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda: einsum_rule("mk,kn"), ValueError, "notation: got 'mk,kn'"),
        (lambda: einsum_rule("ii->i"), ValueError, "no letter twice"),
        (lambda: einsum_rule("i->i", linear=(1,)), ValueError, "linear: got"),
        (lambda: einsum_rule("i->i", reduce="mean"), ValueError, "reduce: got 'mean'"),
        (lambda: PRODUCT.forward(spec(0, -1)), ValueError, "got 1 inputs, wanted 2"),
        (lambda: PRODUCT.forward(spec(0), spec(0, -1)), ValueError, "for input 0, wanted the axes 'mk'"),
        (lambda: PRODUCT.forward(spec(0, -1), (6, 6)), TypeError, "wanted a Spec"),
        (lambda: PRODUCT.forward(spec(0, -1), Spec((6, 6), tk.Mesh({"a": 2}), [0, -1])), ValueError, "exactly one"),
        (lambda: tk.rule("matmal"), ValueError, "got 'matmal', wanted one of"),
    ],
)
def test_bad_arguments(ask, error, message):
    with pytest.raises(error, match=message):
        ask()
