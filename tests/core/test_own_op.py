"""An op written by a user, with the public `Op` class."""

import subprocess
import sys

import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_matches_reference, assert_sharding_changes_nothing, normal
from toolkit.core import registry, seams


@pytest.fixture(autouse=True)
def _forget_new_ops(monkeypatch):
    monkeypatch.setattr(registry, "ops", dict(registry.ops))


def row_energy(**changes):
    fields = {
        "inputs": ["x"],
        "infer": lambda x: (x.shape[:1], x.dtype),
        "numpy": lambda x: (x * x).sum(1),
        "rule": tk.sharding.einsum_rule("mk->m"),
        "saves": ["x"],
        "backward": lambda call, grad: 2 * call.x * grad[:, None],
    }
    return tk.Op("row_energy", **{**fields, **changes})


def test_it_gets_autograd_and_sharding():
    assert_matches_reference(row_energy(), lambda x: (x * x).sum(1), normal(5, 4), device="cpu")
    assert_sharding_changes_nothing(row_energy(), normal(5, 4))
    assert_sharding_changes_nothing(row_energy(rule=None), normal(5, 4), samples=10)


def test_it_may_have_only_a_cuda_kernel(device):
    if device == "cpu":
        with pytest.raises(NotImplementedError, match="no cpu launcher"):
            row_energy(numpy=None)(tk.tensor(normal(5, 4), device="cpu"))
        return
    from numba import cuda

    @cuda.jit
    def energy(x, out):
        row = cuda.grid(1)
        if row < len(x):
            out[row] = 0
            for value in x[row]:
                out[row] += value * value

    op = row_energy(numpy=None, cuda=lambda ctx, x, out: ctx.launch(energy, 1, 32, x, out))
    assert_matches_reference(op, lambda x: (x * x).sum(1), normal(5, 4), device=device)


def test_a_numpy_op_never_moves_to_the_host_by_itself(device):
    x = tk.tensor(normal(5, 4), device=device)
    if device == "cpu":
        assert row_energy()(x).shape == (5,)
    else:
        with pytest.raises(NotImplementedError, match="no cuda launcher"):
            row_energy()(x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"numpy": lambda x: x}, r"got local shape \(5, 4\) for out, wanted \(5,\)"),
        ({"saves": []}, "its backward reads 'x', but it saves only"),
        ({"saves": ["y"]}, "saves: got"),
        ({"backward": None}, "it has no backward"),
        ({"backward": lambda call, grad: grad}, r"its backward gave shape \(5,\) for x"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises((ValueError, AttributeError, NotImplementedError), match=message):
        row_energy(**changes)(tk.tensor(normal(5, 4), device="cpu", requires_grad=True)).backward(np.ones(5))


def test_an_op_cannot_take_a_builtin_name():
    own = tk.Op("tanh", inputs=["x"], numpy=np.negative)
    x = tk.tensor([0.5], device="cpu")
    assert (own(x).item(), tk.ops.tanh(x).item()) == (-0.5, pytest.approx(np.tanh(0.5)))
    with pytest.warns(UserWarning, match="'tanh' means the built-in op"):
        assert tk.rule("tanh").op is not tk.rule(own).op
    again = [tk.Op("own", inputs=["x"], numpy=np.negative) for _ in range(2)]
    assert tk.rule("own").op is again[1]


def test_every_seam_is_filled_and_every_op_of_ours_is_built_in():
    assert set(vars(seams.functions)) == set(seams.TensorFunctions.__annotations__)
    script = "import toolkit as tk; assert not any(op.is_users for op in tk.core.registry.ops.values())"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_name_that_was_free_in_the_first_release_finds_the_users_op(monkeypatch):
    monkeypatch.setattr(tk.core.registry, "_namesakes", {})
    own = tk.Op("rms_norm", inputs=["x"], numpy=np.negative)
    assert tk.rule("rms_norm").op is own
    assert tk.ops.rms_norm(tk.tensor([[2.0]], device="cpu"), epsilon=0).item() == 1
