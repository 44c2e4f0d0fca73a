"""Paddle's pieces: scopes, their pool, `run_program` and its legacy form, and the executor cache."""

import numpy as np
import pytest

import toolkit as tk
from tests.program.models import bytes_in_use, leaf
from tests.support import normal
from toolkit import program
from toolkit.core import registry


@pytest.fixture
def case():
    x, w = leaf(4), leaf(4, seed=1)
    return x, w, tk.to_static(lambda x: (x + 1) * w + 2).trace(x)


def ones():
    return tk.tensor(np.ones(4, np.float32), device="cpu")


def test_the_scope_holds_just_what_backward_reads(case):
    x, w, trace = case
    scope = program.Scope()
    assert program.require_any_grad([x], trace.parameters)
    (y,) = program.run_program([x], trace.parameters, [scope], True, trace)
    assert np.array_equal(y.numpy(), (x.numpy() + 1) * w.numpy() + 2)
    assert (set(scope.held), scope.reusable) == ({"%0", "w"}, False)
    with pytest.raises(RuntimeError, match="awaits its backward"):
        program.run_program([x], trace.parameters, scope, True, trace)

    (x_grad,), (w_grad,) = program.run_program_grad([ones()], [scope], trace)
    assert np.array_equal(x_grad.numpy(), w.numpy()) and np.array_equal(w_grad.numpy(), x.numpy() + 1)
    assert (scope.held, scope.reusable, scope["%0"]) == ([], True, None)
    with pytest.raises(RuntimeError, match="holds no forward run"):
        program.run_program_grad([ones()], scope, trace)


def test_without_gradients_the_scope_is_emptied_at_once(case):
    x, _, trace = case
    with tk.no_grad():
        assert not program.require_any_grad([x], trace.parameters)
    assert not program.require_any_grad([x.detach()], [])
    (y,) = program.run_program([x], [ones()], scope := program.Scope(), False, trace)
    assert np.array_equal(y.numpy(), x.numpy() + 1 + 2)
    assert (scope.held, scope.reusable) == ([], True)


def test_gc_scope_spares_persistent_names_and_what_was_handed_out(case):
    x, w, trace = case
    program.run_program([x], [w], scope := program.Scope(), True, trace)
    names, saved = list(scope), scope["%0"]
    program.gc_scope(scope, {"w", "unknown"})
    assert (scope.held, list(scope)) == (["w"], names)
    assert np.array_equal(saved.numpy(), x.numpy() + 1)
    with pytest.raises(RuntimeError, match="needs %0, which is no longer in the scope"):
        program.run_program_grad([ones()], scope, trace)
    assert scope.reusable


def test_the_legacy_pair_fills_the_callers_tensors(case):
    x, w, trace = case
    out, w_grad, scope = ones(), ones(), program.Scope()
    program.legacy_run_program([x], [w], [out], [scope], True, trace)
    executors = len(program.executor_cache)
    program.run_program([x], [w], program.Scope(), True, trace)
    assert len(program.executor_cache) <= executors
    program.legacy_run_program_grad([ones()], [scope], trace, [None], [w_grad])
    assert np.array_equal(out.numpy(), (x.numpy() + 1) * w.numpy() + 2)
    assert np.array_equal(w_grad.numpy(), x.numpy() + 1)


def test_executors_are_cached_by_program_and_place(case):
    trace, get = case[2], program.executor_cache.get
    assert get(trace.forward, "here") is get(trace.forward, "here")
    assert len({get(trace.forward, "here"), get(trace.forward, "there"), get(trace.backward, "here")}) == 3


def test_bad_arguments(case):
    x, w, trace = case
    scope, run = program.Scope(), program.run_program
    for call, message in [
        (lambda: run([leaf(5)], [w], scope, True, trace), r"x: got float32\[5\] on cpu for x, wanted float32\[4\]"),
        (lambda: run([x], [], scope, True, trace), "params: got 0, wanted a list of 1"),
        (lambda: run([normal(4)], [w], scope, True, trace), "x: got ndarray"),
        (lambda: run([x], [w], [scope, scope], True, trace), "step_scope: .* exactly one"),
        (lambda: run([x], [w], scope, True, trace.forward), "prog_attrs: got Program"),
        (lambda: run([x], [w], scope, True, trace, 2), "cuda_graph_attrs: got int"),
        (lambda: program.GraphAttrs(7), "cuda_graph_state: got 7"),
        (lambda: program.gc_scope(scope, "w"), "persistent_names: got the string"),
        (lambda: program.legacy_run_program([x], [w], [leaf(5)], scope, True, trace), "out: got float32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    run([x], [w], scope, True, trace)
    with pytest.raises(ValueError, match="out_grad: got"):
        program.run_program_grad([leaf(5)], scope, trace)


def check_flat(wrap, device, use):
    x, w = leaf(4, 8, device=device), leaf(8, device=device)
    function = wrap(lambda x: (x * w * x).sum())
    calls = {
        "no_grad": tk.no_grad()(lambda: function(x)),
        "discarded": lambda: function(x),
        "backward": lambda: function(x).backward(),
    }
    readings = []
    for count in (3, 1000):
        for _ in range(count):
            calls[use]()
        (scope,) = function.traces[0].scopes
        assert scope.reusable and not scope.held
        readings.append((bytes_in_use(device), len(program.executor_cache)))
    assert readings[0] == readings[1]


@pytest.mark.parametrize("use", ["no_grad", "discarded", "backward"])
def test_a_thousand_calls_leave_scopes_and_memory_flat(wrap, use):
    check_flat(wrap, "cpu", use)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["no_grad", "discarded", "backward"])
def test_a_thousand_calls_on_each_device(wrap, use, device):
    check_flat(wrap, device, use)


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_an_error_in_the_middle_leaves_the_pool_usable(wrap, fails_in, monkeypatch):
    def positive(x):
        if (x < 0).any():
            raise ArithmeticError("negative")
        return x

    monkeypatch.setattr(registry, "ops", dict(registry.ops))
    checked = tk.Op("checked", inputs=["x"], numpy=positive, backward=lambda call, grad: checked(grad))
    function, x = wrap(lambda x: checked(x * 2) * x), ones()
    x.requires_grad = True
    for _ in range(3):
        with pytest.raises(ArithmeticError):
            function(-x if fails_in == "forward" else x * 1).backward(-ones())
        x.grad = None
        function(x * 1).backward(ones())
        assert x.grad.tolist() == [4] * 4
        (scope,) = function.traces[0].scopes
        assert scope.reusable and not scope.held
