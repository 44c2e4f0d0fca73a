"""Each dtype, head-size class, kind of mask and use of dropout compiles its own CUDA kernels, so tests share a few."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.ops import attention_reference as reference
from tests.ops.references import dropout_mask
from tests.support import (
    FLOATS,
    assert_close,
    assert_matches_reference,
    assert_sharding_changes_nothing,
    leaves,
    normal,
    values_and_gradients,
)
from toolkit.ops.attention.op import attention_op, packed_attention
from toolkit.sharding import Spec


def operands(batch, queries, keys, heads, kv_heads, size, dtype=tk.float32):
    shapes = (batch, queries, heads, size), *[(batch, keys, kv_heads, size)] * 2
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def make_mask(kind, shape, dtype=tk.float32):
    values = normal(*shape, dtype=dtype, seed=3)
    return {None: None, "boolean": values > -0.5, "additive": np.where(values > -1, values, dtype.type(-np.inf))}[kind]


def check(device, sizes, dtype=tk.float32, mask=None, causal=False, rate=0.0):
    """Every element of the output and of the three gradients."""
    batch, queries, keys, heads, _, _ = sizes
    factors = dropout_mask((batch, heads, queries, keys), rate, seed=5) / (1 - rate) if rate else 1
    tk.seed(5)
    assert_matches_reference(
        lambda *qkv: tk.ops.attention(*qkv, mask, causal, rate),
        lambda *qkv: reference.attention(*qkv, mask, causal, factors, device),
        *operands(*sizes, dtype),
        device=device,
    )


@pytest.mark.parametrize("causal", [False, True, "last"])
@pytest.mark.parametrize(
    "sizes", [(2, 70, 70, 2, 2, 32), (1, 1, 150, 4, 2, 8), (1, 300, 45, 3, 1, 5), (2, 33, 280, 1, 1, 1)], ids=str
)
def test_lengths_and_grouped_heads(device, sizes, causal):
    check(device, sizes, causal=causal)


@pytest.mark.parametrize("kind", ["boolean", "additive"])
@pytest.mark.parametrize("shape", [(2, 3, 37, 70), (2, 1, 1, 70), (3, 1, 70), (37, 70), (37, 1), (70,), ()], ids=str)
def test_masks_broadcast(device, kind, shape):
    check(device, (2, 37, 70, 3, 3, 16), mask=make_mask(kind, shape), causal="last")


@pytest.mark.parametrize(
    ("dtype", "size", "kind", "rate"),
    [(tk.float16, 64, "boolean", 0.2), (tk.bfloat16, 40, "additive", 0), (tk.float64, 24, None, 0.2)],
    ids=str,
)
def test_other_dtypes(device, dtype, size, kind, rate):
    check(device, (2, 140, 150, 4, 2, size), dtype, make_mask(kind, (2, 1, 140, 150), dtype), True, rate)


def test_the_widest_head(device):
    check(device, (1, 40, 70, 2, 1, 256), causal="last")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [1, 33, 64, 100, 128, 129, 256])
def test_every_dtype_and_head_size(request, device, dtype, size):
    if dtype == tk.float64 and size > 128:
        request.applymarker(pytest.mark.may_spill)  # the promise of no spills ends at head size 128
    check(device, (1, 140, 150, 2, 1, size), dtype, make_mask("boolean", (140, 150)), "last", 0.1)


@given(
    batch=st.integers(1, 2),
    lengths=st.tuples(*[st.integers(1, 20) | st.integers(60, 300)] * 2),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    size=st.integers(1, 20) | st.integers(1, 256),
    dtype=st.sampled_from(FLOATS),
    kind=st.sampled_from([None, "boolean", "additive"]),
    stretched=st.tuples(*[st.booleans()] * 4),
    causal=st.sampled_from([False, True, "last"]),
    rate=st.sampled_from([0, 0.3]),
)
def test_any_problem_on_cpu(batch, lengths, heads, size, dtype, kind, stretched, causal, rate):
    group, kv_heads = heads
    mask = make_mask(kind, np.where(stretched, 1, (batch, group * kv_heads, *lengths)), dtype)
    check("cpu", (batch, *lengths, group * kv_heads, kv_heads, size), dtype, mask, causal, rate)


def test_dropout_gradients_are_right_despite_a_later_random_op(device):
    def attend_then_draw(q, k, v):
        out = tk.ops.attention(q, k, v, dropout_rate=0.5)
        tk.ops.dropout(out, 0.5)
        return out

    tk.seed(2)
    factors = dropout_mask((1, 2, 130, 130), 0.5, seed=2) * 2
    assert_matches_reference(
        attend_then_draw,
        lambda *qkv: reference.attention(*qkv, dropout_factors=factors),
        *operands(1, 130, 130, 2, 2, 4),
        device=device,
    )


@pytest.mark.parametrize(("kind", "rate"), [("boolean", 0), (None, 0.25)])
@pytest.mark.parametrize("size", [6, 16])
def test_packed_equals_separate(device, size, kind, rate):
    results = []
    for function in packed_attention, lambda qkv, *rest: tk.ops.attention(*(qkv[:, :, i] for i in range(3)), *rest):
        (qkv,) = leaves([normal(2, 75, 3, 3, size)], device)
        tk.seed(0)
        out = function(qkv, make_mask(kind, (2, 1, 1, 75)), True, rate)
        out.backward(normal(*out.shape))
        results.append((out.numpy(), qkv.grad.numpy()))
    for packed, separate in zip(*results, strict=True):
        assert_close(packed, separate, tolerance=0)


def test_gradients_repeat_bit_for_bit(device):
    arrays = operands(2, 150, 150, 4, 2, 16)
    first, second = (values_and_gradients(tk.ops.attention, leaves(arrays, device))[1] for _ in range(2))
    for one, other in zip(first, second, strict=True):
        assert_close(one, other, tolerance=0)


@pytest.mark.parametrize("sizes", [(0, 3, 4, 2, 2, 8), (2, 0, 4, 2, 2, 8), (2, 3, 0, 2, 1, 8)], ids=str)
def test_empty_axes(device, sizes):
    check(device, sizes, causal=True)


@pytest.mark.slow
def test_length_16384_in_linear_memory():
    """Scores for one head of this length would fill 1 GiB. Numba's scratch is traced too."""
    check("cpu", (1, 8, 8, 1, 1, 64))  # compiling is not what is measured
    peaks = []
    for length in 4096, 16384:
        arrays = operands(1, length, length, 1, 1, 64)
        tracemalloc.start()
        out, grads = values_and_gradients(lambda *qkv: tk.ops.attention(*qkv, causal=True), leaves(arrays, "cpu"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]
    assert peaks[1] < 16 * arrays[0].nbytes

    # Only the last queries see the last keys, so a short reference covers all four results there.
    q, k, v = (Bounded(array, requires_grad=True) for array in arrays)
    expected = reference.attention(q[:, -50:], k, v, causal="last")
    expected.backward(normal(*out.shape, seed=99)[:, -50:])
    for actual, wanted in zip([out, *grads], [expected, q.grad, k.grad, v.grad], strict=True):
        assert_close(actual.numpy()[:, -50:], wanted[:, -50:])


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (6, 3), (4, 2), (4, 1)])
def test_sharding_changes_nothing(device, heads, kv_heads):
    def attend(q, k, v):
        return tk.ops.attention(q, k, v, causal="last", dropout_rate=0.25)

    arrays = operands(2, 7, 10, heads, kv_heads, 4)
    assert_sharding_changes_nothing(attend, *arrays, device=device, samples=60 if device == "cpu" else 15)


def test_sharding_a_mask_changes_nothing(device):
    arrays = [*operands(3, 7, 10, 2, 2, 4), make_mask("boolean", (3, 1, 7, 10))]
    assert_sharding_changes_nothing(tk.ops.attention, *arrays, device=device, samples=25)


def test_sharding_packed_inputs_changes_nothing(device):
    def attend(qkv):
        return packed_attention(qkv, causal=True, dropout_rate=0.25)

    assert_sharding_changes_nothing(attend, normal(3, 7, 3, 4, 4), device=device, samples=30)


MESH = tk.Mesh({"dp": 2, "tp": 2})


def test_batch_and_head_splits_need_no_communication():
    q, k, v = (tk.shard(x, MESH, [tk.Shard(0), tk.Shard(2)], "cpu", True) for x in operands(2, 5, 5, 4, 2, 8))
    out_grad = tk.shard(normal(*q.shape), MESH, q.placements, "cpu")
    with tk.ledger() as log:
        out = tk.ops.attention(q, k, v, causal=True)
        out.backward(out_grad)
    assert out.placements == q.placements
    assert not log.entries


def test_a_query_split_gathers_keys_and_leaves_their_gradients_partial():
    tokens = Spec((2, 8, 4, 16), MESH, [-1, "tp", -1, -1])
    (q, k, v, _, _), (out, stats) = tk.rule("attention").forward(tokens, tokens, tokens)
    assert (q, out, stats.dims_mapping) == (tokens, tokens, [-1, -1, 1, -1])
    assert k.dims_mapping == v.dims_mapping == [-1] * 4
    _, (q_grad, k_grad, v_grad) = tk.rule("attention").grad(q, k, v, None, None, out, stats, out)
    assert (q_grad, k_grad.partial, v_grad.partial) == (tokens, (1,), (1,))


@pytest.mark.parametrize(("heads", "kv_heads", "splits"), [(8, 2, (1, 1)), (8, 1, (1, -1)), (6, 3, (-1, -1))])
def test_a_head_split_survives_only_between_groups(heads, kv_heads, splits):
    q, k = Spec((2, 8, heads, 16), MESH, [-1, -1, "tp", -1]), Spec((2, 8, kv_heads, 16), MESH, [-1] * 4)
    (q, k, *_), _ = tk.rule("attention").forward(q, k, k)
    assert (q.dims_mapping[2], k.dims_mapping[2]) == splits


def test_flops_leave_out_the_hidden_triangle():
    q = tk.tensor(normal(2, 4, 3, 8), device="cpu")
    assert attention_op.flops(q, q, q, None, None) == 4 * 2 * 3 * 16 * 8
    assert attention_op.flops(q, q, q, None, None, causal_offset=0) == 4 * 2 * 3 * 10 * 8


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": normal(2, 3, 8)}, ValueError, r"q: got shape \(2, 3, 8\), wanted \[batch, queries, heads, size\]"),
        ({"k": normal(2, 5, 4, 7)}, ValueError, r"k: got shape .*wanted \[2, keys, kv_heads, 8\]"),
        ({"v": normal(2, 6, 4, 8)}, ValueError, "v: got shape"),
        ({"v": None}, TypeError, "v: got None"),
        ({"v": normal(2, 5, 4, 8, dtype=tk.float64)}, TypeError, "v: got dtype float64, wanted float32"),
        (dict.fromkeys("kv", normal(2, 5, 3, 8)), ValueError, "k: got 3 heads, wanted a number that divides the 4"),
        (dict.fromkeys("qkv", normal(1, 1, 1, 257)), ValueError, "q: got head size 257, wanted 1 to 256"),
        (dict.fromkeys("qkv", normal(1, 1, 1, 0)), ValueError, "q: got head size 0"),
        ({"mask": np.ones((3, 5), np.int64)}, TypeError, "mask: got dtype int64"),
        ({"mask": np.ones((5, 3), bool)}, ValueError, r"mask: got shape .*\[2, 4, 3, 5\]"),
        ({"mask": np.ones((1,) * 5, bool)}, ValueError, "mask: got shape"),
        ({"causal": "first"}, ValueError, "causal: got 'first'"),
        ({"dropout_rate": 1.5}, ValueError, "dropout_rate: got 1.5"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        tk.ops.attention(**dict(zip("qkv", operands(2, 3, 5, 4, 4, 8), strict=True)) | changes)


def test_a_mask_that_wants_a_gradient_is_refused():
    out = tk.ops.attention(*leaves([*operands(1, 2, 2, 1, 1, 4), normal(2, 2)], "cpu"))
    with pytest.raises(NotImplementedError, match="mask: it requires a gradient"):
        out.sum().backward()
