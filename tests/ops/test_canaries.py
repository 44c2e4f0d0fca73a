"""Wrong kernels are planted in each family, and the family's own check must reject them.

The comparison is the same on every device, so they run on `cpu`, which compiles least.
"""

import functools
import operator

import numpy as np
import pytest

import toolkit as tk
from tests.bounded import Bounded
from tests.nn import test_optimizers, test_sparse_training
from tests.ops import (
    moe_reference,
    references,
    test_activations,
    test_attention,
    test_cross_entropy,
    test_dropout,
    test_embedding,
    test_fused_attention,
    test_grouped_matmul,
    test_layer_norm,
    test_long_attention,
    test_moe_aux_loss,
    test_moe_gate_dispatch,
    test_residual,
    test_rms_norm,
    test_softmax,
    test_views,
)
from tests.support import FLOATS, assert_close, assert_matches_reference, assert_sharding_changes_nothing, exact, normal
from toolkit.core import registry

rejected = functools.partial(pytest.raises, AssertionError, match="elements differ|Arrays are not equal")


def formula(function, *shapes):
    def check(dtype):
        arrays = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
        assert_matches_reference(function, function, *arrays, device="cpu")

    return check


def check_moe(dtype):
    arrays = normal(21, 40, dtype=dtype), moe_reference.spaced_gates(21, 8, dtype)
    test_moe_gate_dispatch.check_layer("cpu", *arrays, k=2, capacity=4)


def check_embedding(dtype, sparse=False):
    test_embedding.assert_looks_up(test_embedding.skewed_ids(50, 200), normal(50, 8, dtype=dtype), "cpu", 2, sparse)


def check_matmul(dtype):
    arrays = [normal(*shape, dtype=dtype) for shape in [(2, 70, 40), (40, 33), (33,)]]
    assert_matches_reference(tk.ops.matmul, lambda a, b, bias: a @ b + bias, *arrays, device="cpu")


# For each family: the op to spoil, the inputs that it gives gradients, and the check.
FAMILIES = {
    "grouped_matmul": (
        "grouped_matmul",
        "x weights bias",
        lambda dtype: test_grouped_matmul.check("cpu", [9, 0, 30], dtype=dtype),
    ),
    "long_attention": (
        "varlen_attention",
        "q k v",
        lambda dtype: test_long_attention.check("cpu", (1, 40, 40, 2, 1, 16, 8), dtype, 9),
    ),
    "rms_norm": ("rms_norm", "x scale", functools.partial(test_rms_norm.check, "cpu", (11, 33))),
    "rope": (
        "rope",
        "x",
        lambda dtype: assert_matches_reference(
            tk.ops.rope, references.rope, normal(2, 9, 2, 8, dtype=dtype), device="cpu"
        ),
    ),
    "activations": ("gelu", "x", lambda dtype: test_activations.check("cpu", "gelu", (9, 124), dtype)),
    "arithmetic": ("multiply", "left right", formula(operator.mul, (9, 40), (40,))),
    "attention": ("attention", "q k v", lambda dtype: test_attention.check("cpu", (1, 40, 40, 2, 1, 16), dtype)),
    "cross_entropy": ("cross_entropy", "logits", lambda dtype: test_cross_entropy.check("cpu", (9, 43), dtype)),
    "dropout": ("dropout", "x", functools.partial(test_dropout.test_every_device_draws_the_same_mask, "cpu", (5, 136))),
    "embedding": ("embedding", "table", check_embedding),
    "fused_attention": (
        "packed_attention",
        "qkv",
        functools.partial(test_fused_attention.check_dtype_with_a_mask, "cpu"),
    ),
    "layer_norm": ("layer_norm", "x scale bias", functools.partial(test_layer_norm.check, "cpu", (11, 33))),
    "matmul": ("matmul", "a b bias", check_matmul),
    "moe_aux_loss": ("moe_aux_loss", "gates", functools.partial(test_moe_aux_loss.test_value_and_gradient, "cpu")),
    "moe_combine": ("moe_combine", "y combine_weights", check_moe),
    "moe_gate_dispatch": ("moe_gate_dispatch", "x gate_logits", check_moe),
    "reduce": ("sum", "x", formula(lambda x: x.sum(1), (300, 20))),
    "residual": (
        "bias_dropout_residual",
        "x bias residual ln_scale ln_bias",
        functools.partial(test_residual.check, "cpu", (9, 72), test_residual.EVERYTHING, 0.01),
    ),
    "selected_rows": ("embedding", "table", functools.partial(check_embedding, sparse=True)),
    "softmax": ("softmax", "x", functools.partial(test_softmax.check, "cpu", (9, 132))),
    "views": ("transpose", "x", formula(test_views.FORMULAS["transpose"], (6, 4, 8))),
}
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def plant(monkeypatch, name, argument, spoil):
    """After the op's kernel has run, one of its arrays becomes ``spoil(what it is, what it was)``."""
    op = registry.ops[name]
    launch, index = op.launcher("cpu"), op.arguments.index(argument)

    def launch_and_spoil(ctx, *arrays, **attrs):
        before = arrays[index].copy()
        launch(ctx, *arrays, **attrs)
        arrays[index][...] = spoil(exact(arrays[index]), before)

    monkeypatch.setitem(op._launchers, "cpu", launch_and_spoil)
    monkeypatch.setattr(op, "plans", {})  # those so far are bound to the right launcher


def without_small_elements(values, before):
    return np.where(np.abs(values) < 0.01 * np.abs(values).max(), 0, values)


def with_a_nan(values, before):
    return np.where(np.arange(values.size).reshape(values.shape) == values.size - 1, np.nan, values)


@every_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_the_right_kernels_pass(family, dtype):
    FAMILIES[family][2](dtype)


@every_dtype
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "selected_rows"])
def test_a_kernel_that_drops_outputs_under_a_hundredth_of_the_largest(monkeypatch, family, dtype):
    name, _, check = FAMILIES[family]
    argument = registry.ops[name].outputs[0]
    # A loss is one number, so there it is the gradient that has small elements.
    if family == "cross_entropy":
        name, argument = "cross_entropy_grad", "logits_grad"
    spoil = (lambda loss, before: 0.98 * loss) if family == "moe_aux_loss" else without_small_elements
    plant(monkeypatch, name, argument, spoil)
    with rejected():
        check(dtype)


@every_dtype
@pytest.mark.parametrize(
    ("family", "argument"), [(family, each) for family, (_, inputs, _) in FAMILIES.items() for each in inputs.split()]
)
def test_a_gradient_that_is_a_fifth_too_small(monkeypatch, family, argument, dtype):
    name, _, check = FAMILIES[family]
    op = registry.ops[name]
    backward = op.backward

    def too_small(*arguments):
        grads = backward(*arguments)
        named = zip(op.inputs, grads if isinstance(grads, tuple | list) else [grads], strict=True)
        return [0.8 * grad if each == argument else grad for each, grad in named]

    monkeypatch.setattr(op, "backward", too_small)
    with rejected():
        check(dtype)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "selected_rows"])
def test_a_kernel_that_writes_one_nan(monkeypatch, family):
    name, _, check = FAMILIES[family]
    plant(monkeypatch, name, registry.ops[name].outputs[0], with_a_nan)
    with rejected():
        check(tk.float32)


def check_optimizer(name):
    test_optimizers.check(name, tk.tensor(normal(7), device="cpu", requires_grad=True))


def check_sparse_optimizer(name):
    check = test_sparse_training.test_rows_that_are_present_get_the_dense_update_and_the_others_none
    check("cpu", name, tk.float32, 2)


@pytest.mark.parametrize(
    ("name", "argument", "check"),
    [
        ("adamw", "parameter", lambda: check_optimizer("adamw")),
        ("sgd", "parameter", lambda: check_optimizer("sgd")),
        ("sparse_adamw", "parameter", lambda: check_sparse_optimizer("adamw")),
        ("clip_to_norm", "grad", lambda: test_sparse_training.test_clipping_scales_all_gradients_alike("cpu", 2.5)),
    ],
    ids=["adamw", "sgd", "sparse_adamw", "clip"],
)
def test_an_update_that_is_a_thousandth_too_small(monkeypatch, name, argument, check):
    check()
    plant(monkeypatch, name, argument, lambda after, before: before + 0.999 * (after - before))
    with rejected():
        check()


def test_a_kernel_that_drops_small_elements_only_on_a_mesh(monkeypatch):
    x = normal(4, 6) * np.float32([1e8, 1, 1, 1, 1, 1e-8])
    assert_sharding_changes_nothing(tk.ops.relu, x, samples=5)
    plant(monkeypatch, "relu", "out", lambda out, before: np.where((out < 1e-6) & (out.size < x.size), 0, out))
    with rejected():
        assert_sharding_changes_nothing(tk.ops.relu, x, samples=5)


@every_dtype
@pytest.mark.parametrize("wrap", [np.asarray, Bounded], ids=["plain", "bounded"])
def test_no_element_hides_behind_another(dtype, wrap):
    right = np.array([30000, 1e-3, 0, np.inf], dtype)
    assert_close(right, wrap(exact(right)))
    for index, wrong in [(1, 0.98e-3), (1, np.inf), (2, 1e-6), (2, np.nan), (3, 30000), (3, -np.inf)]:
        with rejected():
            assert_close(np.where(np.arange(4) == index, wrong, exact(right)).astype(dtype), wrap(exact(right)))
    with rejected():
        assert_close(np.array([np.nan], dtype), wrap([np.nan]))


def test_a_sum_may_be_off_by_the_rounding_of_its_own_terms_only():
    terms = np.float32([[1e4, 1, -1e4], [1e-4, 1, -1e-4]])
    for expected, options in (Bounded(terms).sum(1), {}), ([1, 1], {"terms": np.abs(terms).sum(1)}):
        assert_close(np.float32([1.001, 1]), expected, **options)
        with rejected():
            assert_close(np.float32([1, 1.001]), expected, **options)
