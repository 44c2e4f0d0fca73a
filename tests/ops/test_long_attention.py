"""Windows, packed sequences, another value size, the log-sum-exp, and decoding through a cache."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from tests.bounded import Bounded
from tests.ops import attention_reference as reference
from tests.ops.references import dropout_mask
from tests.support import FLOATS, assert_close, assert_matches_reference, leaves, normal, values_and_gradients


def operands(batch, queries, keys, heads, kv_heads, size, value_size, dtype=tk.float32):
    shapes = (batch, queries, heads, size), (batch, keys, kv_heads, size), (batch, keys, kv_heads, value_size)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def segments(kind, batch, length):
    """Documents in a row, under ids in any order; or ids that come back."""
    generator = np.random.default_rng([batch, length])
    if kind == "scattered":
        return generator.integers(3, size=(batch, length))
    documents = (generator.random((batch, length)) < 1 / 45).cumsum(1)
    return None if kind is None else documents if kind == "rising" else generator.permutation(length + 1)[documents] - 9


def check(device, sizes, dtype=tk.float32, window=None, kind=None, causal="last", rate=0.0, result=0):
    """Every element of the output (`result` 0) or of the log-sum-exp (1), and of its three gradients."""
    batch, queries, keys, heads = sizes[:4]
    ids = segments(kind, batch, max(queries, keys))
    ids = None if ids is None else (ids[:, -queries:], ids[:, -keys:])
    factors = dropout_mask((batch, heads, queries, keys), rate, seed=5) / (1 - rate) if rate else 1
    mask, options = reference.visible(queries, keys, causal, window, ids), {"scale": 0.3, "return_lse": True}
    tk.seed(5)
    assert_matches_reference(
        lambda *qkv: tk.ops.attention(*qkv, None, causal, rate, window=window, segment_ids=ids, **options)[result],
        lambda *qkv: reference.attention(*qkv, mask, False, factors, device, **options)[result],
        *operands(*sizes, dtype),
        device=device,
    )


@pytest.mark.parametrize(
    ("window", "kind"), [(1, None), (33, None), (500, None), (None, "rising"), (70, "shuffled"), (None, "scattered")]
)
@pytest.mark.parametrize(
    "sizes", [(2, 300, 300, 2, 1, 16, 24), (1, 70, 200, 2, 2, 32, 5), (1, 150, 40, 1, 1, 7, 7)], ids=str
)
def test_windows_and_segments(device, sizes, window, kind):
    check(device, sizes, window=window, kind=kind)


def test_segments_without_causality_and_the_gradient_of_the_lse(device):
    check(device, (2, 200, 200, 2, 1, 16, 24), kind="shuffled", causal=False)
    check(device, (2, 200, 200, 2, 1, 16, 24), kind="shuffled", window=50, result=1)


def test_tensor_cores_with_dropout(device):
    check(device, (1, 200, 260, 2, 1, 40, 64), tk.bfloat16, 90, "rising", rate=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [(24, 8), (64, 64), (72, 128), (192, 128)], ids=str)
def test_every_dtype_and_head_size(request, device, dtype, sizes):
    if max(sizes) > 128:
        request.applymarker(pytest.mark.may_spill)  # the promise of no spills ends at head size 128
    check(device, (1, 140, 150, 2, 1, *sizes), dtype, 60, "shuffled")
    check_decoding(device, (2, 1, 300, 4, 2, *sizes), dtype)


@given(
    lengths=st.tuples(*[st.integers(1, 20) | st.integers(60, 400)] * 2),
    heads=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    sizes=st.tuples(*[st.integers(1, 20) | st.integers(1, 130)] * 2),
    window=st.none() | st.integers(1, 200),
    kind=st.sampled_from([None, "rising", "shuffled", "scattered"]),
    causal=st.sampled_from([True, "last"]),
    rate=st.sampled_from([0, 0.3]),
)
def test_any_problem_on_cpu(lengths, heads, sizes, window, kind, causal, rate):
    check("cpu", (2, *lengths, heads[0] * heads[1], heads[1], *sizes), tk.float32, window, kind, causal, rate)


def test_a_nan_stays_in_its_window_and_its_segment(device):
    q, k, v = operands(1, 200, 200, 1, 1, 16, 24)
    k[0, 20], v[0, 100] = np.nan, np.nan
    ids, spoiled = (np.arange(200)[None] > 104).astype(int), np.r_[20:30, 100:105]
    out, (q_grad, *_) = values_and_gradients(
        lambda *qkv: tk.ops.attention(*qkv, window=10, segment_ids=ids), leaves([q, k, v], device)
    )
    for found in out, q_grad:
        assert np.array_equal(np.nonzero(np.isnan(found.numpy()).any((0, 2, 3)))[0], spoiled)


def test_a_query_that_sees_nothing_has_lse_minus_infinity_and_no_gradient(device):
    q, k, v = leaves(operands(1, 3, 3, 1, 1, 16, 24), device)
    out, lse = tk.ops.attention(q, k, v, segment_ids=([[0, 1, 0]], [[0, 0, 0]]), return_lse=True)
    lse.backward(np.array([[[1, np.nan, 1]]], np.float32))
    assert lse.numpy()[0, 0, 1] == -np.inf and not out.numpy()[0, 1].any() and not q.grad.numpy()[0, 1].any()
    assert np.isfinite(k.grad.numpy()).all()


def test_halves_of_the_keys_merge_by_their_lse():
    def in_halves(q, k, v):
        (a, a_lse), (b, b_lse) = (tk.ops.attention(q, k[:, at], v[:, at], return_lse=True) for at in np.s_[:4, 4:])
        share = tk.sigmoid(a_lse - b_lse).transpose(1, 2).unsqueeze(3)
        return a * share + b * (1 - share)

    arrays = operands(2, 5, 9, 2, 1, 4, 3, tk.float64)
    (out, grads), (whole, expected) = (
        values_and_gradients(f, leaves(arrays, "cpu")) for f in (in_halves, tk.ops.attention)
    )
    for found, wanted in zip([out, *grads], [whole, *expected], strict=True):
        assert_close(found, wanted, terms=16)


@pytest.mark.too_large_to_sanitize
@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_hidden_tiles_are_skipped(device):
    arrays = operands(1, 4096, 4096, 1, 1, 64, 64, tk.bfloat16)

    def flops(**options):
        with tk.emulator.profile(sanitize=False) as profile:
            values_and_gradients(lambda *qkv: tk.ops.attention(*qkv, causal=True, **options), leaves(arrays, device))
        return np.array(
            [profile.kernels[f"attention_{name}"].counts.flops for name in ("forward", "query_grad", "key_value_grad")]
        )

    causal = flops()
    assert (flops(window=128) <= 0.15 * causal).all()
    assert (flops(segment_ids=np.arange(4096)[None] // 300) <= 0.15 * causal).all()


def check_decoding(device, sizes, dtype=tk.float32, window=None):
    q, k, v = operands(*sizes, dtype)
    out, lse = tk.ops.attention(tk.tensor(q, device=device), k, v, causal="last", window=window, return_lse=True)
    mask = reference.visible(1, sizes[2], "last", window)
    for found, wanted in zip(
        (out, lse), reference.attention(q, k, v, mask, device=device, return_lse=True), strict=True
    ):
        assert_close(found, wanted)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("sizes", [(2, 1, 700, 6, 2, 16, 24), (1, 1, 1, 20, 1, 5, 5)], ids=str)
def test_one_query(device, sizes, window):
    check_decoding(device, sizes, window=window)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_one_query_splits_the_keys(device):
    with tk.emulator.profile() as profile:
        check_decoding(device, (1, 1, 1024, 4, 2, 64, 64), tk.bfloat16)
    launch = next(each for each in profile.launches if each.name == "attention_decode")
    assert launch.grid == (2, 8, 1) and launch.counts.global_bytes < 1.15 * 2 * 1024 * 2 * 64 * 2


@pytest.mark.parametrize("window", [None, 4])
def test_decoding_through_a_cache_is_one_graph(device, window):
    q, k, v = operands(2, 12, 12, 4, 2, 16, 24)
    cache = tk.nn.KVCache(1, 2, 12, 2, 16, 24, device=device)
    cache.keys[0].copy_(np.nan)  # what lies past the length is never read
    cache.values[0].copy_(np.nan)

    def step(q, k, v):
        out = cache.attend(0, q, k, v, window=window)
        cache.advance(q.shape[1])
        return out

    def tokens(start, stop):
        return [tk.tensor(each[:, start:stop], device=device) for each in (q, k, v)]

    graph = tk.to_static(step, cuda_graph=True)
    outs = [step(*tokens(0, 3)), step(*tokens(3, 5)), *(graph(*tokens(at, at + 1)) for at in range(5, 12))]
    expected = reference.attention(*map(Bounded, (q, k, v)), reference.visible(12, 12, True, window))
    assert_close(tk.ops.concatenate(outs, axis=1), expected)
    assert graph.trace_count == 1 and cache.length.item() == 12
    with pytest.raises(IndexError, match="got 1 new tokens at position 12, but it has room for 12"):
        graph(*tokens(0, 1)).numpy()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0, "causal": True}, ValueError, "window: got 0"),
        ({"window": 2}, ValueError, "with a window, 3 queries and 5 keys, wanted True or 'last'"),
        ({"scale": np.nan}, ValueError, "scale: got nan"),
        ({"scale": np.inf}, ValueError, "scale: got inf, wanted a finite number"),
        ({"segment_ids": np.zeros((2, 3), int)}, ValueError, r"segment_ids: got shape \(2, 3\), wanted \[2, 5\]"),
        ({"segment_ids": np.zeros((2, 3))}, TypeError, "segment_ids: got dtype float64"),
        ({"segment_ids": (np.zeros((2, 3), int), np.full((2, 5), 2**32))}, ValueError, "got 4294967296, wanted ids"),
    ],
)
def test_bad_arguments_are_named(device, options, error, message):
    with pytest.raises(error, match=message):
        tk.ops.attention(*leaves(operands(2, 3, 5, 1, 1, 16, 24), device), **options).numpy()
