"""Resuming: from `save_checkpoint`, and from the files of every format version."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import toolkit as tk
from tests.program.models import training_step

STORED = Path(__file__).parents[2] / "data" / "checkpoints"
RECIPE = runpy.run_path(str(STORED / "make.py"))
train, BATCHES = RECIPE["train"], RECIPE["BATCHES"]
CONFIG = tk.nn.TransformerConfig(vocabulary=11, context=4, width=16, layers=1, heads=2, dropout=0.3)


def build(seed, dtype=tk.float32, device="cpu", mesh=None, **strategy):
    tk.seed(seed)
    model = tk.nn.Transformer(CONFIG, dtype, device)
    if mesh:
        tk.parallelize(model, tk.Mesh(mesh), **strategy)
    return model, tk.nn.AdamW(model.parameters(), lr=0.01, weight_decay=0.1 * seed)


def values(*holders):
    return [{name: value.numpy().tobytes() for name, value in each.state_dict().items()} for each in holders]


def interrupted(path, **options):
    """Saves after three steps, and returns how the run went on."""
    model, optimizer = build(1, **options)
    train(model, optimizer, BATCHES[:3])
    optimizer.lr = 0.02
    tk.save_checkpoint(path, model, optimizer, {"step": 3})
    return train(model, optimizer, BATCHES[3:]), values(model, optimizer, tk.nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
def test_resuming_is_exact_with_dropout(tmp_path, dtype):
    expected = interrupted(tmp_path / "run", dtype=dtype)
    model, optimizer = build(2, dtype)
    step = tk.load_checkpoint(tmp_path / "run", model, optimizer)["step"]
    assert (train(model, optimizer, BATCHES[step:]), values(model, optimizer, tk.nn.Linear(2, 2))) == expected


def test_resuming_on_another_mesh_and_device(tmp_path, device):
    expected, _ = interrupted(tmp_path / "run", mesh={"tp": 2}, tensor="tp", sequence=True)
    model, optimizer = build(2, device=device, mesh={"dp": 2}, sharded_parameters="dp")
    tk.load_checkpoint(tmp_path / "run", model, optimizer)
    assert_allclose(train(model, optimizer, BATCHES[3:]), expected, rtol=1e-5, equal_nan=False)


def test_a_captured_step_goes_on_from_a_loaded_checkpoint(tmp_path):
    expected, _ = interrupted(tmp_path / "run")
    model, optimizer = build(1)
    step = tk.to_static(training_step(model, optimizer), cuda_graph=True)
    for ids in BATCHES[:4]:
        step(ids)
    tk.load_checkpoint(tmp_path / "run", model, optimizer)
    assert [step(ids).item() for ids in BATCHES[3:]] == expected
    assert step.trace_count == 1


def test_the_random_state_comes_back_from_a_file(tmp_path, device):
    def draws():
        return tk.ops.dropout(tk.tensor(np.ones(64, np.float32), device=device)).tolist(), values(tk.nn.Linear(3, 1))

    tk.seed(2**62 + 5)
    draws()
    tk.save(tk.get_rng_state(), tmp_path / "state")
    first, second = draws(), draws()
    tk.seed(0)
    tk.set_rng_state(tk.load(tmp_path / "state", "cpu"))
    assert draws() == first != second
    with pytest.raises(ValueError, match=r"wanted what tk.get_rng_state"):
        tk.set_rng_state({"seed": [1]})
    assert draws() == second


def test_a_parameter_outside_the_model_is_saved(tmp_path):
    model, temperature = tk.nn.Linear(1, 1), tk.tensor([2.0], requires_grad=True)
    tk.save_checkpoint(tmp_path / "run", model, tk.nn.SGD([*model.parameters(), temperature]))
    temperature = tk.tensor([1.0], requires_grad=True)
    tk.load_checkpoint(tmp_path / "run", model, tk.nn.SGD([*model.parameters(), temperature]))
    assert temperature.item() == 2


@pytest.mark.parametrize("stored", [2, 4])
def test_an_optimizer_of_format_1_for_a_model_with_layers_in_a_dict(stored):
    """Those were not in `parameters()` then, so the optimizer lacked them, or got them after the others."""

    class Net(tk.nn.Module):
        def __init__(self):
            self.heads, self.body = {"a": tk.nn.Linear(1, 1)}, [tk.nn.Linear(1, 1)]

    model = Net()
    assert [name for name, _ in model.named_parameters()][::2] == ["body.0.weight", "heads.a.weight"]
    optimizer, shapes = tk.nn.SGD(model.parameters(), momentum=0.5), [(1, 1), (1,)] * 2
    optimizer.load_state_dict({"steps": [3]} | {f"{at}.velocity": np.full(shapes[at], at + 1) for at in range(stored)})
    model.heads["a"](model.body[0]([1.0])).sum().backward()
    for each in model.parameters():
        each.grad.copy_(0)
    optimizer.step()
    found = [optimizer.state_dict()[f"{at}.velocity"].item() for at in range(4)]
    assert found == [0.5, 1, 1.5, 2][:stored] + [0] * (4 - stored)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = st.text() | st.integers() | st.tuples(st.integers())


@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)))
def test_extra_comes_back_as_it_was(tmp_path, extra):
    tk.save_checkpoint(tmp_path / "run", tk.nn.Dropout(), extra=extra)
    assert repr(tk.load_checkpoint(tmp_path / "run", tk.nn.Dropout())) == repr(extra)


def test_extra_holds_arrays_and_a_generators_state(tmp_path):
    generator = np.random.default_rng(3)
    extra = [generator.bit_generator.state, np.uint16([1, 2]), np.float32(0.5), tk.tensor([1.0], tk.bfloat16, "cpu")]
    tk.save_checkpoint(tmp_path / "run", tk.nn.Dropout(), extra=extra)
    assert repr(tk.load_checkpoint(tmp_path / "run", tk.nn.Dropout())) == repr(extra)
    with pytest.raises(TypeError, match=r"extra\['data'\]\[0\]: got Generator"):
        tk.save_checkpoint(tmp_path / "run", tk.nn.Dropout(), extra={"data": [generator]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: tk.nn.SGD(model.parameters()), "saved with another kind"),
        (lambda model: tk.nn.AdamW(model.parameters()[1:]), "it has 15 parameters"),
        (
            lambda model: tk.nn.AdamW(model.parameters()[::-1]),
            "its parameter 0 is norm.bias, but in .* it is positions",
        ),
        (
            lambda model: tk.nn.AdamW(model.parameters(), master_weights=False),
            "it has 0.master, wanted 16-bit parameters and",
        ),
    ],
)
def test_an_optimizer_that_does_not_fit_changes_nothing(tmp_path, make, message):
    tk.save_checkpoint(tmp_path / "run", *build(1, tk.bfloat16))
    model, _ = build(2, tk.bfloat16)
    optimizer = make(model)
    before = values(model, optimizer), repr(tk.get_rng_state())
    with pytest.raises(ValueError, match=message):
        tk.load_checkpoint(tmp_path / "run", model, optimizer)
    assert (values(model, optimizer), repr(tk.get_rng_state())) == before


def test_other_files_and_models_are_named(tmp_path):
    model, optimizer = build(1)
    tk.save(model.state_dict(), tmp_path / "weights")
    tk.save_checkpoint(tmp_path / "run", model)
    with pytest.raises(ValueError, match="is not from save_checkpoint"):
        tk.load_checkpoint(tmp_path / "weights", model)
    with pytest.raises(ValueError, match="was saved without one"):
        tk.load_checkpoint(tmp_path / "run", model, optimizer)
    with pytest.raises(ValueError, match=r"missing blocks.1"):
        tk.load_checkpoint(tmp_path / "run", tk.nn.Transformer(dataclasses.replace(CONFIG, layers=2)))
    with pytest.raises(ValueError, match="load_checkpoint"):
        model.load_state_dict(tk.load(tmp_path / "run"))


@pytest.mark.parametrize("frozen_on_resuming", [False, True])
@pytest.mark.parametrize("frozen_from", [0, 2])
def test_frozen_parameters_resume(tmp_path, frozen_from, frozen_on_resuming):
    def build_frozen(is_frozen):
        model, _ = build(1)
        model.positions.requires_grad = not is_frozen
        return model, tk.nn.AdamW(model.parameters())

    model, optimizer = build_frozen(frozen_from == 0)
    train(model, optimizer, BATCHES[:2])
    model.positions.requires_grad = False
    tk.save_checkpoint(tmp_path / "run", model, optimizer)
    found = []
    for pair in ((model, optimizer), build_frozen(frozen_on_resuming)):
        tk.load_checkpoint(tmp_path / "run", *pair)
        pair[0].positions.requires_grad = True
        found.append((train(*pair, BATCHES[2:]), values(*pair)))
    assert found[0] == found[1]


@pytest.mark.parametrize("run", RECIPE["RUNS"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_training_resumes_from_every_format_version(version, run):
    parts = {"model": {}, "optimizer": {}, "later": {}}
    for key, value in tk.load(STORED / version / "training.safetensors", "cpu").items():
        if key.startswith(f"{run}/"):
            parts[key.split("/")[1]][key.split("/")[2]] = value
    model, optimizer = RECIPE["build"](run, seed=5)
    optimizer.load_state_dict(parts["optimizer"])
    model.load_state_dict(parts["model"])
    loaded = {value.numpy().tobytes() for value in optimizer.state_dict().values()}
    assert all(value.numpy().tobytes() in loaded for value in parts["optimizer"].values())
    # Other processors round differently, and bfloat16 had no master weights in version 1.
    tolerance = 2**-7 if "bfloat16" in run else 1e-5
    assert_allclose(train(model, optimizer, BATCHES[3:]), parts["later"]["losses"], rtol=tolerance, equal_nan=False)
    if "adamw" in run:
        assert_array_equal([optimizer.state_dict()[name].item() for name in ("steps", "0.steps")], 6)


def test_training_resumes_from_a_stored_checkpoint():
    model, optimizer = RECIPE["build"]("adamw", seed=5)
    step = tk.load_checkpoint(STORED / "v2" / "checkpoint.safetensors", model, optimizer)["step"]
    expected = tk.load(STORED / "v2" / "training.safetensors", "cpu")["adamw/later/losses"]
    assert_allclose(train(model, optimizer, BATCHES[step:]), expected, rtol=1e-5, equal_nan=False)
