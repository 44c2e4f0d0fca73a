"""`set_float32_matmul_precision`: what TF32 computes, where it applies, and that a change reaches everything."""

import re
import threading

import numpy as np
import pytest

import toolkit as tk
from tests.bounded import Bounded, rounding
from tests.ops import attention_reference, references
from tests.ops.machine_code import machine_code
from tests.ops.test_attention import make_mask, operands
from tests.ops.test_matmul import TRANSPOSES, check_product
from tests.ops.test_tensor_cores import ATTENTION, LARGE_TILES, SM_75, SM_80, SM_90, assert_lean, launches
from tests.support import assert_close, leaves, normal, values_and_gradients
from toolkit.devices import device_problem

pytestmark = [
    pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's compiler"),
    pytest.mark.may_spill,  # see test_tensor_cores.py
]

# Exact in float32. In TF32 it is a tie, which goes away from zero: cutting it off, or rounding to even, would give 1.
TIE, ROUNDED = 1 + 2**-11, 1 + 2**-10


@pytest.fixture(autouse=True)
def _high_precision():
    assert tk.get_float32_matmul_precision() == "highest"
    tk.set_float32_matmul_precision("high")
    yield
    tk.set_float32_matmul_precision("highest")


def as_tf32(x):
    return (x.view(np.uint32) + np.uint32(0x1000) & np.uint32(0xFFFFE000)).view(np.float32)


def check_tf32_product(card, sizes, transposes):
    """The product of the rounded operands, to the accuracy of float32 sums. The bias is not rounded."""
    batch, rows, depth, columns = sizes
    a, b, bias = normal(batch, rows, depth), normal(batch, depth, columns, seed=1), normal(batch, columns)
    stored = [tk.tensor(x.mT if flip else x, device=card) for x, flip in zip((a, b), transposes, strict=True)]
    assert_close(tk.ops.matmul(*stored, bias, *transposes), Bounded(as_tf32(a)) @ as_tf32(b) + bias[:, None])


@pytest.mark.parametrize("transposes", [*TRANSPOSES[:3], pytest.param(TRANSPOSES[3], marks=pytest.mark.slow)], ids=str)
def test_matmul(transposes):
    (launch,) = launches(["matmul"], check_tf32_product, SM_80, (2, 70, 301, 75), transposes)
    assert_lean(launch, tk.float32, SM_80, allow_tf32=True)
    assert "cvt.rna.tf32.f32" in launch.ptx and "HMMA.1688.F32.TF32" in machine_code(launch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "transposes"), [(SM_90, TRANSPOSES[0]), (SM_80, TRANSPOSES[1]), ("emulator:sm_86", TRANSPOSES[2])], ids=str
)
def test_matmul_on_large_tiles(card, transposes):
    (launch,) = launches(["matmul"], check_tf32_product, card, LARGE_TILES, transposes)
    assert launch.grid[0] < 33 * 4 * 3
    assert_lean(launch, tk.float32, card, allow_tf32=True)


def check_within_ten_bits(function, reference, *arrays, card=SM_80):
    """Each operand of each product is rounded to 10 bits of mantissa, as float16 is: the references know that."""
    out, grads = values_and_gradients(function, leaves(arrays, card))
    inputs = [
        Bounded(x, rounding(x, tk.float16) ** 2, tk.float16, requires_grad=True) if x.dtype == tk.float32 else x
        for x in arrays
    ]
    expected = reference(*inputs)
    expected.rounded().backward(normal(*out.shape, seed=99))
    assert_close(out, expected)
    for grad, source in zip(grads, inputs, strict=True):
        if isinstance(source, Bounded):
            assert_close(grad, source.grad)


@pytest.mark.slow
def test_a_linear_layers_gradients():
    check_within_ten_bits(tk.ops.matmul, lambda x, w, bias: x @ w + bias, normal(1100, 72), normal(72, 40), normal(40))


@pytest.mark.slow
def test_grouped_matmul():
    arrays = normal(202, 33), normal(4, 33, 65), np.array([70, 0, 3, 129]), normal(4, 65)
    with tk.emulator.profile() as profile:
        check_within_ten_bits(tk.ops.grouped_matmul, references.grouped_matmul, *arrays)
    products = [launch for launch in profile.launches if launch.name.startswith("grouped_matmul")]
    assert len(products) == 4 and all(".tf32.tf32" in launch.ptx for launch in products)


@pytest.mark.parametrize(
    ("card", "size", "kind", "rate"),
    [
        (SM_80, 24, None, 0),
        pytest.param(SM_90, 64, "boolean", 0.2, marks=pytest.mark.slow),
        pytest.param(SM_80, 100, "additive", 0.2, marks=pytest.mark.slow),
    ],
)
def test_attention(card, size, kind, rate):
    mask = make_mask(kind, (1, 1, 140, 150))
    factors = references.dropout_mask((1, 2, 140, 150), rate, seed=5) / (1 - rate) if rate else 1
    tk.seed(5)
    for launch in launches(
        ATTENTION,
        check_within_ten_bits,
        lambda *qkv: tk.ops.attention(*qkv, mask, "last", rate),
        lambda *qkv: attention_reference.attention(*qkv, mask, "last", factors, card),
        *operands(1, 140, 150, 2, 1, size),
        card=card,
    ):
        assert_lean(launch, tk.float32, card, allow_tf32=True)


def test_a_hidden_number_that_rounds_to_infinity_stays_hidden():
    def results(padding):
        q, k, v = operands(1, 20, 40, 1, 1, 24)
        k[:, 20:] = v[:, 20:] = padding
        out, grads = values_and_gradients(lambda *qkv: tk.ops.attention(*qkv, causal=True), leaves([q, k, v], SM_80))
        return [out, *grads]

    for garbage, clean in zip(results(np.finfo(np.float32).max), results(0), strict=True):
        assert_close(garbage, clean, tolerance=0)


@pytest.mark.slow
def test_decoding():
    q, k, v = operands(1, 1, 300, 4, 2, 24)
    with tk.emulator.profile() as profile:
        out = tk.ops.attention(*(tk.tensor(x, device=SM_80) for x in (q, k, v)))
    assert ".tf32.tf32" in profile.kernels["attention_decode"].launches[0].ptx
    inputs = (Bounded(x, rounding(x, tk.float16) ** 2, tk.float16) for x in (q, k, v))
    assert_close(out, attention_reference.attention(*inputs, device=SM_80))


@pytest.mark.parametrize(("device", "precision"), [(SM_80, "highest"), (SM_75, "high"), ("cpu", "high")])
def test_elsewhere_float32_stays_exact(device, precision):
    tk.set_float32_matmul_precision(precision)
    with tk.emulator.profile() as profile:
        check_product(device, (2, 70, 301, 75))
    assert not any(re.search(r"tf32|mma\.sync", launch.ptx) for launch in profile.launches)


def ties():
    return tk.tensor(np.eye(8, dtype=np.float32) * np.float32(TIE), device=SM_80, requires_grad=True)


def times_identity(x):
    return x @ tk.tensor(np.eye(8, dtype=np.float32), device=SM_80)


def corners(function, between=lambda: None):
    """An element of the result and of the gradient: each is TIE if it was computed in float32, and else ROUNDED."""
    x = ties()
    out = function(x)
    between()
    out.backward(ties().detach())
    return out.numpy()[0, 0], x.grad.numpy()[0, 0]


WRAPPERS = {"eager": lambda f: f, "traced": tk.to_static, "replayed": tk.to_static(cuda_graph=True)}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_each_call_follows_the_mode_and_its_backward_follows_the_call(wrap):
    function = wrap(times_identity)
    modes = [("high", "highest", ROUNDED), ("highest", "high", TIE), ("medium", "highest", ROUNDED)]
    for precision, other, wanted in modes * 2:
        for _ in range(3):  # warm-up, capture and replay
            tk.set_float32_matmul_precision(precision)
            assert corners(function, lambda: tk.set_float32_matmul_precision(other)) == (wanted, wanted)  # noqa: B023
    assert getattr(function, "trace_count", 3) == 3


def test_recompute_repeats_the_forward_as_it_ran():
    x = ties()
    out = tk.recompute(lambda x: times_identity(x).detach() * x)(x)
    tk.set_float32_matmul_precision("highest")
    out.backward(np.ones((8, 8), np.float32))
    assert x.grad.numpy()[0, 0] == ROUNDED


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_function_may_change_the_mode(wrap):
    def exact_inside(x):
        outside = tk.get_float32_matmul_precision()
        tk.set_float32_matmul_precision("highest")
        out = times_identity(x)
        tk.set_float32_matmul_precision(outside)
        return out

    function, leaves_it_exact = wrap(exact_inside), wrap(lambda x: tk.set_float32_matmul_precision("highest") or x * 1)
    for _ in range(3):
        tk.set_float32_matmul_precision("high")
        assert corners(function) == (TIE, TIE) and tk.get_float32_matmul_precision() == "high"
        leaves_it_exact(ties())
        assert tk.get_float32_matmul_precision() == "highest"


def test_the_mode_holds_for_other_threads():
    found = []
    thread = threading.Thread(target=lambda: found.append(corners(times_identity)))
    thread.start()
    thread.join()
    assert found == [(ROUNDED, ROUNDED)]


@pytest.mark.parametrize("precision", ["tf32", "HIGH", None, True, ["high"]], ids=str)
def test_another_precision_is_refused(precision):
    with pytest.raises(ValueError, match=r"precision: got .*, wanted 'highest', 'high' or 'medium'"):
        tk.set_float32_matmul_precision(precision)
    assert tk.get_float32_matmul_precision() == "high"
