"""Constants, changes of shape and `einsum`, beyond their rows in the op table."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import toolkit as tk
from tests.support import every_placement
from toolkit.dtypes import DTYPES

MESH = tk.Mesh({"a": 2, "b": 3})


def whole_numbers(shapes):
    """Their sums of products are exact."""
    generator = np.random.default_rng(0)
    return [np.asarray(generator.integers(-4, 5, shape), np.float32) for shape in shapes]


TERMS = st.text("abcd", max_size=3)


@given(st.lists(TERMS, min_size=1, max_size=4), st.randoms(), st.sampled_from([np.float32, np.int64]))
def test_random_equations(terms, random, dtype):
    lengths = {letter: random.choice([1, 2, 3]) for letter in "abcd"}
    letters = sorted(set("".join(terms)))
    equation = f"{','.join(terms)}->{''.join(random.sample(letters, random.randint(0, len(letters))))}"
    arrays = [each.astype(dtype) for each in whole_numbers([[lengths[letter] for letter in term] for term in terms])]
    found = tk.einsum(equation, *(tk.tensor(each, device="cpu") for each in arrays))
    assert_array_equal(found.numpy(), np.einsum(equation, *arrays), equation, strict=True)


def test_einsum_keeps_split_heads_and_transposes_nothing_needlessly():
    q = tk.zeros(2, 6, 4, 8, device="meta", mesh=MESH, placements=[tk.Shard(0), tk.Shard(1)])
    trace = tk.to_static(lambda q: tk.einsum("bhqd,bhkd->bhqk", q, q)).trace(q)
    assert [(step.op, step.outputs[0].placements) for step in trace.forward.steps] == [("matmul", q.placements)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constants_in_every_dtype(device, dtype):
    options = {"dtype": dtype, "device": device}
    found = [tk.zeros(2, 4, **options), tk.ones((2, 4), **options), tk.full(8, 3, **options), tk.arange(8, **options)]
    for ours, theirs in zip(found, (np.zeros((2, 4)), np.ones((2, 4)), np.full(8, 3), np.arange(8)), strict=True):
        assert_array_equal(ours.numpy(), theirs.astype(dtype), strict=True)


def test_default_dtypes_and_exact_values():
    found = [tk.zeros(()), tk.full([1], 2**60 + 1), tk.full(1, True), tk.full(1, -np.inf), tk.arange(5, 0, -2)]
    found += [tk.arange(0, 1, 0.25), tk.arange(0), tk.ones_like(np.int32([7])), tk.zeros_like([1.0], dtype=tk.int64)]
    assert [(each.dtype.name, each.tolist()) for each in found] == [
        *(("float32", 0), ("int64", [2**60 + 1]), ("bool", [True]), ("float32", [-np.inf]), ("int64", [5, 3, 1])),
        *(("float32", [0, 0.25, 0.5, 0.75]), ("int64", []), ("int32", [1]), ("int64", [0])),
    ]


@pytest.mark.parametrize("wrap", [lambda function: function, tk.to_static])
def test_constants_on_a_mesh(wrap):
    for placements in every_placement(1, MESH):
        options = {"mesh": MESH, "placements": placements, "device": "cpu"}
        with tk.ledger() as log:
            twos, steps = wrap(lambda options=options: (tk.full(5, 2.0, **options), tk.arange(5, **options)))()
            like = tk.ones_like(twos, requires_grad=True)
        assert not log.entries and twos.placements == steps.placements == placements
        assert (twos.tolist(), steps.tolist(), like.tolist()) == ([2] * 5, [0, 1, 2, 3, 4], [1] * 5)
        assert like.spec == twos.spec.reduced() and isinstance(like, tk.nn.Parameter)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: tk.zeros(2, -1), "size: got -1"),
        (lambda x: tk.full(2, 1e6, dtype=tk.float16), "which float16 cannot hold"),
        (lambda x: tk.full(2, np.nan, dtype=tk.int32), "which int32 cannot hold"),
        (lambda x: tk.full(2, x), "fill_value: got Tensor"),
        (lambda x: tk.ones(2, placements=[tk.Shard(0)]), "mesh: got None"),
        (lambda x: tk.arange(1, 2, 0), "step: got 0"),
        (lambda x: tk.arange(np.inf), "end: got inf"),
        (lambda x: x.unsqueeze(3), "dim: got 3"),
        (lambda x: x.flatten(1, 0), "start_dim: got 1"),
        (lambda x: x.expand(-1, 2, 3), "size: got"),
        (lambda x: x.expand(4, 3), "wanted one that broadcasts"),
        (lambda x: x.split([1, 2]), "add up to 2"),
        (lambda x: x.roll((1, 2)), "shifts: got"),
        (lambda x: tk.stack([x, x.T]), "tensors: got shape"),
        (lambda x: tk.stack([]), "tensors: got none"),
        (lambda x: tk.pad(x, (1,)), "two counts"),
        (lambda x: tk.pad(x, (-2, -2)), "cuts more than the 3"),
        (lambda x: tk.pad(x, (1, 1), "reflect"), "mode: got 'reflect'"),
        (lambda x: tk.einsum("ij,jk->ik", x, x), "does not fit shapes"),
        (lambda x: tk.einsum("ij->ii", x), "does not fit shapes"),
        (lambda x: tk.einsum("ij,jk", x), "does not fit shapes"),
        (lambda x: tk.einsum("ijk", x), "does not fit shapes"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action(tk.zeros(2, 3, device="cpu"))
