"""Ring attention and Ulysses against one device, and what they send, hold and compute."""

import collections
import functools
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.comm.ranks import COMM, mesh_of_four, needs_mpi, run_ranks
from tests.program.models import assert_same
from tests.support import assert_all_close, leaves, normal, results_and_noise, rounding_noise, values_and_gradients
from toolkit.core.apply import watcher
from toolkit.core.planning import Run
from toolkit.core.tape import setting
from toolkit.core.variants import using
from toolkit.ops.attention.op import attend, packed_attention

METHODS = {"ring": tk.ops.ring_attention, "ulysses": tk.ops.ulysses_attention}
SPLITS = {"dp": tk.Shard(0), "cp": tk.Shard(1), "tp": tk.Shard(2), "pp": tk.Replicate()}
RING = tk.Mesh({"cp": 4})
each_method = pytest.mark.parametrize("method", METHODS)


def operands(length, heads=4, kv_heads=2, batch=2, value_size=8, dtype=tk.float32, size=8):
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    return [normal(batch, length, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def segments(length, batch=2):
    return np.sort(np.random.default_rng(length).integers(0, 3, (batch, length)), axis=1)


def split(arrays, mesh, device="cpu"):
    placements = [SPLITS[name] for name in mesh.axis_names]
    return [tk.shard(each, mesh, placements, device, requires_grad=True) for each in arrays]


def outputs_and_gradients(function, inputs, out_grads):
    tk.seed(1)
    found = function(*inputs)
    outputs = found if isinstance(found, tuple) else (found,)
    sum((out * grad).astype(tk.float64).sum() for out, grad in zip(outputs, out_grads, strict=False)).backward()
    return [*outputs, *(each.grad for each in inputs)]


def out_grads_for(q, k, v):
    batch, length, heads, _ = q.shape
    lse_dtype = tk.float64 if q.dtype == tk.float64 else tk.float32
    return normal(*q.shape[:3], v.shape[3], dtype=q.dtype, seed=9), normal(batch, heads, length, dtype=lse_dtype)


def assert_like_one_device(method, arrays, mesh, device="cpu", inputs=None, **options):
    def plainly(*values, device="cpu"):
        inputs = leaves(values[:3], device)
        return outputs_and_gradients(lambda *qkv: tk.ops.attention(*qkv, **options), inputs, values[3:])

    grads, inputs = out_grads_for(*arrays), inputs or split(arrays, mesh, device)
    found = outputs_and_gradients(lambda *qkv: METHODS[method](*qkv, "cp", **options), inputs, grads)
    assert found[0].mesh == mesh and found[0].placements[mesh.dim("cp")] == tk.Shard(1)
    assert found[0].dtype == arrays[0].dtype
    assert_all_close(found, plainly(*arrays, *grads), rounding_noise(plainly, *arrays, *grads))


EVERYTHING = {"causal": True, "dropout_rate": 0.25, "scale": 0.4, "return_lse": True}
CASES = {
    "full": (32, {}),
    "causal": (32, {"causal": True}),
    "full, uneven": (29, {"dropout_rate": 0.25, "return_lse": True}),
    "fewer tokens than ranks": (3, EVERYTHING),
    "short window": (61, EVERYTHING | {"window": 15}),
    "long window": (64, EVERYTHING | {"window": 40}),
    "segments": (45, EVERYTHING | {"segment_ids": segments(45)}),
    "several tiles": (600, EVERYTHING | {"segment_ids": segments(600), "window": 400}),
}


@each_method
@pytest.mark.parametrize("case", CASES)
def test_it_equals_one_device(method, case):
    length, options = CASES[case]
    assert_like_one_device(method, operands(length, value_size=5), mesh_of_four(cp=4), **options)


@each_method
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("axes", [("cp", "tp"), ("tp", "cp"), ("dp", "cp")], ids="-".join)
def test_beside_another_split(method, axes, kv_heads):
    mesh, arrays = mesh_of_four(**dict.fromkeys(axes, 2)), operands(21, 4, kv_heads, batch=3)
    assert_like_one_device(method, arrays, mesh, segment_ids=segments(21, 3), **EVERYTHING)


@each_method
def test_on_a_stage(method):
    assert_like_one_device(method, operands(21), mesh_of_four(pp=2, cp=2).stage("pp", 1), **EVERYTHING)


@each_method
def test_on_a_stage_with_split_heads(method):
    mesh = tk.Mesh({"cp": 2, "pp": 2, "tp": 2}).stage("pp", 1)
    assert_like_one_device(method, operands(21), mesh, **EVERYTHING)


@each_method
@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16, pytest.param(tk.float64, marks=pytest.mark.slow)], ids=str)
def test_the_other_dtypes(method, dtype):
    assert_like_one_device(method, operands(37, 4, 1, dtype=dtype), tk.Mesh({"cp": 3, "tp": 2}), **EVERYTHING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "length", "options"),
    [
        (tk.float16, 64, EVERYTHING),
        (tk.bfloat16, 45, EVERYTHING | {"segment_ids": segments(45), "window": 30}),
        (tk.float32, 29, {"window": 5}),
        (tk.float64, 29, {"return_lse": True}),
    ],
    ids=["dropout from a later key", "dropout from inside a draw", "short window", "full"],
)
def test_the_cuda_kernels(dtype, length, options):
    with tk.emulator.profile():
        assert_like_one_device("ring", operands(length, dtype=dtype), RING, "emulator", **options)


@pytest.mark.slow
def test_hoppers_kernels():
    arrays = operands(300, 2, 1, 1, 64, tk.bfloat16, 64)
    with using({}) as use:
        assert_like_one_device("ring", arrays, tk.Mesh({"cp": 2}), "emulator:sm_90a", causal=True, return_lse=True)
    assert {each for each in use.ran if "attention" in each[0]} == {("attention", "sm90"), ("attention_grad", "sm90")}


@each_method
def test_queries_that_see_no_key_and_keys_that_no_query_sees(method):
    arrays, ids = operands(24), np.arange(48).reshape(2, 24) // 5
    arrays[2][ids % 3 == 1] = np.nan
    pair = np.where(ids % 3 == 1, -1, ids), ids
    assert_like_one_device(method, arrays, RING, causal=True, segment_ids=pair)
    _, lse = METHODS[method](*split(arrays, RING), "cp", True, segment_ids=pair, return_lse=True)
    np.testing.assert_array_equal(np.isneginf(lse.numpy()).all(1), ids % 3 == 1)


def test_the_gradient_of_the_log_sum_exp_alone():
    arrays = operands(21)
    expected, noise = results_and_noise(lambda *qkv: tk.ops.attention(*qkv, **EVERYTHING)[1], *arrays)
    tk.seed(1)
    lse, grads = values_and_gradients(
        lambda *qkv: tk.ops.ring_attention(*qkv, "cp", **EVERYTHING)[1], split(arrays, RING)
    )
    assert_all_close([lse, *grads], expected, noise)


@settings(max_examples=15)
@given(st.data())
def test_any_call_on_any_mesh(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    sizes = {"dp": draw(1, 2), "cp": draw(2, 5), "tp": draw(1, 3)}
    mesh = tk.Mesh({name: sizes[name] for name in data.draw(st.permutations(list(sizes)))})
    length, batch, kv_heads = draw(1, 50), draw(1, 3), draw(1, 3)
    arrays = operands(length, kv_heads * draw(1, 4), kv_heads, batch, value_size=draw(1, 9))
    options = {
        "causal": bool(draw(0, 1)),
        "dropout_rate": draw(0, 1) / 4,
        "window": draw(1, length) if draw(0, 1) else None,
        "segment_ids": segments(length, batch) if draw(0, 1) else None,
        "return_lse": bool(draw(0, 1)),
    }
    anywhere = st.lists(st.sampled_from([tk.Replicate(), *map(tk.Shard, range(4))]), min_size=3, max_size=3)
    inputs = [tk.shard(x, mesh, data.draw(anywhere), "cpu", requires_grad=True) for x in arrays] if draw(0, 1) else None
    assert_like_one_device(data.draw(st.sampled_from(list(METHODS))), arrays, mesh, inputs=inputs, **options)


def sent(log, phase="forward"):
    """Bytes over the whole mesh, by collective."""
    found = collections.Counter()
    for entry in log.entries:
        found[entry.collective] += entry.total_bytes * (entry.phase == phase)
    return +found


def ledger_of(function, inputs):
    with tk.ledger() as log:
        out = function(*inputs)
        out.backward(out.detach())
    return log


@pytest.mark.parametrize(("length", "causal"), [(32, False), (29, False), (32, True), (29, True)])
def test_a_ring_sends_keys_and_values_n_minus_1_times(length, causal):
    q, k, v = arrays = operands(length, dtype=tk.float16)
    options = {"causal": causal, "dropout_rate": 0.25, "segment_ids": segments(length)}
    log = ledger_of(lambda *qkv: tk.ops.ring_attention(*qkv, "cp", **options), split(arrays, mesh_of_four(cp=4)))
    forward, backward = sent(log), sent(log, "backward")
    assert forward.pop("ppermute") == 3 * (k.nbytes + v.nbytes)
    assert backward.pop("ppermute") == 3 * (1 + 2) * (k.nbytes + v.nbytes)  # with their gradients, in float32
    assert forward == backward and list(forward) == ["all_to_all"] * causal
    assert forward.total() < 2 * q.nbytes + k.nbytes + v.nbytes


def test_a_short_window_sends_only_the_keys_that_it_sees():
    _, k, v = arrays = operands(64)
    log = ledger_of(lambda *qkv: tk.ops.ring_attention(*qkv, "cp", window=6), split(arrays, RING))
    assert sent(log) == {"ppermute": 3 * 5 * (k.nbytes + v.nbytes) // 64}


@pytest.mark.parametrize(("kv_heads", "repeats"), [(8, 1), (4, 1), (2, 2), (1, 4)])
def test_ulysses_repeats_key_heads_only_as_far_as_needed(kv_heads, repeats):
    q, k, v = arrays = operands(32, 8, kv_heads)
    log = ledger_of(lambda *qkv: tk.ops.ulysses_attention(*qkv, "cp", True), split(arrays, mesh_of_four(cp=4)))
    wanted = {"all_to_all": (2 * q.nbytes + repeats * (k.nbytes + v.nbytes)) * 3 // 4}
    assert sent(log) == sent(log, "backward") == wanted


@each_method
@pytest.mark.parametrize("axes", [("cp", "tp"), ("tp", "cp")], ids="-".join)
def test_nothing_crosses_the_axis_of_the_heads(method, axes):
    inputs = split(operands(32, 8, 2), mesh_of_four(**dict.fromkeys(axes, 2)))
    log = ledger_of(lambda *qkv: METHODS[method](*qkv, "cp", True), inputs)
    assert {entry.mesh_axis for entry in log.entries} == {"cp"}
    assert {entry.collective for entry in log.entries} <= {"all_to_all", "ppermute"}


def test_the_zigzag_order():
    assert tk.ops.zigzag_order(12, 3).tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    assert tk.ops.zigzag_order(9, 3) is None


@pytest.mark.parametrize("window", [None, 7, 30])
def test_tokens_in_zigzag_order_are_not_moved(window):
    arrays, order, ids = operands(40), tk.ops.zigzag_order(40, 4), segments(40)

    def layer(*qkv, ids=ids):
        return tk.ops.attention(*qkv, None, True, 0.25, window=window, segment_ids=ids)

    expected, noise = results_and_noise(layer, *arrays)
    inputs = split([each[:, order] for each in arrays], mesh_of_four(cp=4))
    tk.seed(1)
    with tk.ledger() as log, tk.ops.context_parallel("cp", "ring", is_zigzag=True):
        out = layer(*inputs, ids=ids[:, order])
    out.backward(normal(*out.shape, seed=99)[:, order])
    found = [each.numpy()[:, np.argsort(order)] for each in (out, *(x.grad for x in inputs))]
    assert_all_close(found, expected, noise)
    whole = 3 * (arrays[1].nbytes + arrays[2].nbytes)
    assert list(sent(log)) == ["ppermute"]
    assert sent(log).total() < whole / 2 if window == 7 else sent(log).total() == whole


def flops_of_each_rank(run, ranks):
    """By the emulator's count, over every kernel of every op."""
    totals, launch = np.zeros(ranks), Run.launch

    def counted(self, *args):
        with tk.emulator.profile(sanitize=False) as profile:
            outputs = launch(self, *args)
        totals[self.context.rank] += sum(each.counts.flops for each in profile.launches)
        return outputs

    with mock.patch.object(Run, "launch", counted):
        run()
    return totals


@pytest.mark.parametrize("length", [512, pytest.param(1030, marks=pytest.mark.slow)])
def test_every_rank_of_a_causal_ring_does_the_same_work(length):
    arrays = operands(length, 1, 1, 1, 64, tk.float16, 64)
    q, k, v = split(arrays, RING, "emulator")
    zigzag = flops_of_each_rank(lambda: tk.ops.ring_attention(q, k, v, "cp", True), 4)
    contiguous = flops_of_each_rank(lambda: tk.ops.attention(q, k, v, causal=True), 4)
    assert 0 < zigzag.max() < 1.05 * zigzag.min()
    assert contiguous.max() > 4 * contiguous.min()


@pytest.mark.slow
def test_and_the_same_work_in_backward():
    out = tk.ops.ring_attention(*split(operands(512, 1, 1, 1, 64, tk.float16, 64), RING, "emulator"), "cp", True)
    flops = flops_of_each_rank(lambda: out.backward(out.detach()), 4)
    assert 0 < flops.max() < 1.05 * flops.min()


def on_meta(mesh, length, heads=4, kv_heads=4, axis=1):
    placements = [tk.Shard(axis) if name == "cp" else SPLITS[name] for name in mesh.axis_names]
    blanks = (
        tk.zeros((mesh.size, length, each, 64), dtype=tk.float16, device="meta") for each in (heads, *[kv_heads] * 2)
    )
    return [tk.shard(each, mesh, placements, requires_grad=True) for each in blanks]


def test_a_price_counts_the_slowest_rank():
    def priced(function, axis=1, heads=4):
        return tk.price(lambda *qkv: function(*qkv, causal=True), *on_meta(RING, 512, heads, heads, axis))

    by_heads, by_tokens = priced(tk.ops.attention, axis=2), priced(tk.ops.attention)
    assert by_heads.flops_per_device * 4 == by_heads.flops == by_tokens.flops
    assert by_tokens.flops_per_device / by_heads.flops_per_device == pytest.approx(7 / 4, rel=0.01)
    assert priced(tk.ops.attention, axis=2, heads=5).flops_per_device == 2 * by_heads.flops_per_device
    ring = priced(lambda *qkv, causal: tk.ops.ring_attention(*qkv, "cp", causal))
    assert ring.flops_per_device == pytest.approx(by_heads.flops_per_device, rel=0.01)
    assert ring.flops == pytest.approx(by_heads.flops, rel=0.01)


@settings(max_examples=20)
@given(st.integers(1, 90), st.integers(2, 7), st.booleans(), st.none() | st.integers(1, 90))
def test_a_ring_counts_the_flops_of_one_device(length, devices, causal, window):
    def flops(function):
        inputs = on_meta(tk.Mesh({"cp": devices}), length)
        steps = tk.to_static(lambda *qkv: function(*qkv, causal=causal, window=window)).trace(*inputs).forward.steps
        return sum(step.flops for step in steps if "attention" in step.op)

    assert flops(functools.partial(tk.ops.ring_attention, axis="cp")) == flops(tk.ops.attention) > 0


def test_an_uneven_split_is_priced_by_its_largest_shard():
    x = tk.shard(np.ones((5, 8), np.float32), RING, [tk.Shard(0)])
    price = tk.price(tk.ops.relu, x)
    assert price.flops_per_device * 5 == price.flops * 2


def training_step(q, k, v, wrap=lambda function: function):
    out = wrap(lambda *qkv: tk.ops.ring_attention(*qkv, "cp", True) * 2)(q, k, v)
    out.backward(out.detach())


@pytest.mark.parametrize("wrap", [lambda function: function, tk.recompute], ids=["plain", "recomputed"])
def test_no_rank_holds_all_the_keys(wrap):
    def peak_in_pieces(devices):
        _, k, v = inputs = on_meta(tk.Mesh({"cp": devices}), 64 * devices)
        return tk.price(lambda *qkv: training_step(*qkv, wrap), *inputs).working_bytes / (
            2 * (k.size + v.size) / devices
        )

    assert peak_in_pieces(32) == pytest.approx(peak_in_pieces(8), rel=0.01)
    assert peak_in_pieces(32) < 20

    longest = []
    with setting(
        watcher,
        lambda plan, inputs, *_: longest.extend(
            x.local(0).shape[1] for x in inputs[:3] if x is not None and x.ndim == 4
        ),
    ):
        training_step(*split(operands(64), RING), wrap)
    assert max(longest) == 64 // 4


def test_tracing_grows_only_with_the_steps_of_the_ring():
    def python_calls(**axes):
        inputs, calls = on_meta(tk.Mesh(axes), 128 * axes["cp"]), []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            tk.price(training_step, *inputs)
        finally:
            sys.setprofile(None)
        return len(calls)

    few = python_calls(dp=2, cp=16)
    assert python_calls(dp=512, cp=16) < 1.1 * few
    assert python_calls(dp=2, cp=128) < 8 * few


@each_method
@pytest.mark.parametrize("how", ["to_static", "cuda_graph", "recompute", "to_static of recompute"])
def test_programs_equal_eager(method, how):
    check_program(method, how, operands(29), "cpu", segment_ids=segments(29), **EVERYTHING)


@pytest.mark.slow
def test_a_graph_of_the_cuda_kernels():
    check_program(
        "ring", "cuda_graph", operands(29, dtype=tk.bfloat16), "emulator", segment_ids=segments(29), **EVERYTHING
    )


def check_program(method, how, arrays, device, **options):
    mesh = mesh_of_four(cp=4)

    def layer(q, k, v):
        with tk.ops.context_parallel("cp", method):
            return tk.ops.attention(q * 2, k * 2, v * 2, **options)

    wrapped = tk.recompute(layer) if "recompute" in how else layer
    wrapped = wrapped if how == "recompute" else tk.to_static(wrapped, cuda_graph=how == "cuda_graph")
    for call in range(3):
        given = [np.roll(each, call) for each in arrays]
        found, eager = (
            outputs_and_gradients(f, split(given, mesh, device), out_grads_for(*given)) for f in (wrapped, layer)
        )
        assert_same(found, eager)
    assert how == "recompute" or wrapped.trace_count == 1


def test_the_next_keys_are_sent_before_a_step():
    program = tk.to_static(lambda *qkv: tk.ops.ring_attention(*qkv, "cp")).trace(*split(operands(32), RING)).forward
    sends = [step.bucket for step in program.steps if step.collective]
    step = "ring_attention_step"
    assert [each.op for each in program.steps] == ["ppermute", "ppermute", step] * 3 + [step, "ring_finish"]
    assert sends[::2] == sends[1::2] and len(set(sends) - {None}) == 3


def test_a_trace_belongs_to_the_block_that_it_was_made_in():
    traced, inputs = tk.to_static(lambda *qkv: tk.ops.attention(*qkv, causal=True)), split(operands(32), RING)

    def collectives():
        with tk.ledger() as log:
            traced(*inputs)
        return set(sent(log))

    assert collectives() == {"all_gather"}
    for _ in range(2):
        with tk.ops.context_parallel("cp", "ring", is_zigzag=True):
            assert collectives() == {"ppermute"}
    assert collectives() == {"all_gather"} and traced.trace_count == 2


def fused(x, qkv_weight, out_weight, **options):
    return tk.ops.fused_attention(x, qkv_weight, out_weight, causal=True, attn_dropout_rate=0.25, **options)


@each_method
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda qkv: packed_attention(qkv, causal=True, dropout_rate=0.25), [(2, 21, 3, 4, 8)]),
        pytest.param(fused, [(2, 21, 6), (3, 4, 8, 6), (4, 8, 6)], marks=pytest.mark.slow),
    ],
    ids=["packed", "fused"],
)
def test_the_other_attentions_follow_the_block(method, function, shapes):
    arrays = [normal(*shape) for shape in shapes]
    expected, noise = results_and_noise(function, *arrays)
    inputs = [*split(arrays[:1], RING), *leaves(arrays[1:], "cpu")]
    tk.seed(1)
    with tk.ledger() as log, tk.ops.context_parallel("cp", method):
        out, grads = values_and_gradients(function, inputs)
    assert_all_close([out, *grads], expected, noise)
    assert {entry.op for entry in log.entries if entry.phase == "forward"} == {f"{method}_attention"}


def test_ulysses_takes_a_mask():
    arrays, mask = operands(21), normal(2, 4, 21, 21) > -1
    expected, noise = results_and_noise(lambda *qkv: tk.ops.attention(*qkv, mask), *arrays)
    with tk.ops.context_parallel("cp", "ulysses"):
        inputs = split(arrays, tk.Mesh({"cp": 2, "tp": 2}))
        out, grads = values_and_gradients(lambda *qkv: tk.ops.attention(*qkv, mask), inputs)
    assert_all_close([out, *grads], expected, noise)


def test_decoding_and_other_meshes_stay_plain():
    arrays = operands(8)
    q, k, v = split(arrays, RING)
    calls = [
        lambda: tk.ops.attention(q[:, -2:], k, v, causal="last"),
        lambda: attend(q, k, v, causal=True, start=tk.tensor(0, tk.int64, "cpu")),
        lambda: tk.ops.attention(*split(arrays, tk.Mesh({"dp": 2})), causal=True),
    ]
    for call in calls:
        with tk.ledger() as log, tk.ops.context_parallel("cp", "ring"):
            found = call()
        assert "ppermute" not in sent(log)
        assert_same([found], [call()])
        with tk.ops.context_parallel("cp", "ring", True), pytest.raises(ValueError, match="is_zigzag: only the ring"):
            call()


def test_a_bad_id_that_one_rank_meets_is_raised_on_all():
    ids = segments(32)
    ids[0, -1] = 2**40
    with pytest.raises(ValueError, match="ids that fit int32"):
        tk.ops.ring_attention(*split(operands(32), mesh_of_four(cp=4)), "cp", window=4, segment_ids=ids)


def test_errors_name_their_cause():
    q, k, v = split(operands(12), RING)

    def in_block(function, *settings):
        with tk.ops.context_parallel("cp", *settings):
            function()

    weights = normal(3, 4, 8, 8), normal(4, 8, 8)
    for message, call in {
        "axis: got 'sp' with q on Mesh": lambda: tk.ops.ring_attention(q, k, v, "sp"),
        "q on no mesh": lambda: tk.ops.ulysses_attention(*operands(12), "cp"),
        "k: got shape": lambda: tk.ops.ring_attention(q, k[:, :8], v[:, :8], "cp"),
        "v: got dtype": lambda: tk.ops.ring_attention(q, k, v.astype(tk.float64), "cp"),
        "segment_ids: got shape": lambda: tk.ops.ring_attention(q, k, v, "cp", segment_ids=segments(8)),
        "method: got 'star'": lambda: in_block(None, "star"),
        "Ulysses wants the tokens": lambda: in_block(None, "ulysses", True),
        "is_zigzag: got 12 tokens": lambda: in_block(lambda: tk.ops.attention(q, k, v), "ring", True),
        "mask: ring attention": lambda: in_block(lambda: tk.ops.attention(q, k, v, np.ones((12, 12), bool))),
        "return_intermediates": lambda: in_block(lambda: fused(q[:, :, 0], *weights, return_intermediates=True)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@needs_mpi
@pytest.mark.skipif(COMM == "mpi", reason="it starts the job")
@pytest.mark.parametrize(
    "chosen",
    [
        "(one_device and short) or (beside and cp-tp-1) or (programs and recompute-ring) or bad_id",
        pytest.param(
            "one_device or beside or stage or sends or repeats or crosses or moved or programs", marks=pytest.mark.slow
        ),
    ],
    ids=["a few", "the rest"],
)
def test_four_ranks_under_mpi(chosen):
    status, output = run_ranks(4, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", chosen, seconds=600)
    assert status == 0 and output.count(" passed") == 4, output
