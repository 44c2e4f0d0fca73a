import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import toolkit as tk
from toolkit.__main__ import main
from toolkit.demo import agreement, precompile, run
from toolkit.devices import device_problem
from toolkit.ops.norm.add_norm.op import add_layer_norm_grad_op
from toolkit.sharding import einsum_rule

ROOT = Path(__file__).parents[2]


@pytest.fixture
def demo(tmp_path, capsys):
    def call(*arguments):
        status = main(["demo", "--out", str(tmp_path / "out"), *arguments])
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(run, "device_problem", lambda name: "there is no compiler")


def test_a_short_run_on_ones_own_text_and_an_uneven_mesh(demo, tmp_path):
    (tmp_path / "story.txt").write_text("Über den Wolken muß die Freiheit wohl grenzenlos sein.\r\n" * 15, "utf-16")
    status, output = demo("--steps", "2", "--mesh", "dp=3,tp=2", "--text", str(tmp_path / "story.txt"))
    assert status == 0
    assert output.count(": ok: loss") == (1 if device_problem("emulator") else 2)
    for part in ("story.txt", "Compiling", "tokens a second", "Sample:", "bigram", "all_reduce"):
        assert part in output
    assert (tmp_path / "out" / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [[], pytest.param(["--model", "deepseek_v3"], marks=pytest.mark.slow)],
    ids=["ours", "with correction biases"],
)
def test_stages_a_ring_and_experts(demo, no_compiler, arguments):
    status, output = demo("--steps", "2", "--device", "cpu", "--mesh", "pp=2,ep=2,cp=2", *arguments)
    assert (status, output.count(": ok: loss")) == (0, 1)
    assert all(
        re.search(rf"{kind} +{axis}", output)
        for kind, axis in [("send", "pp"), ("ppermute", "cp"), ("all_to_all", "ep")]
    )
    status, output = demo("--mesh", "pp=3")
    assert status == 2 and "wanted at most the model's 2 layers" in output


def test_a_wrong_rule_fails_the_demo_and_a_missing_compiler_is_named(demo, no_compiler, monkeypatch):
    forgets_the_sum = einsum_rule("bl1,1,1,1,bl,bl,bl1,bl1->bl1,bl1,1,1", unsummed="bl")
    monkeypatch.setattr(add_layer_norm_grad_op, "rule", forgets_the_sum)
    status, output = demo("--steps", "1", "--device", "cpu")
    assert status == 1
    assert re.search(r"mesh against one device, on cpu: MISMATCH.*norm", output)
    assert "skipped, because there is no compiler" in output


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(precompile, "thread_count", lambda: 2)


def test_the_compiling_child_ends_with_its_block_and_needs_a_spare_core(two_cores, monkeypatch):
    with pytest.raises(KeyboardInterrupt), precompile.in_background("emulator") as child:
        raise KeyboardInterrupt
    assert child.returncode is not None
    monkeypatch.setattr(precompile, "thread_count", lambda: 1)
    with precompile.in_background("emulator") as child:
        assert child is None


@pytest.mark.slow
@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_the_child_compiles_all_that_the_check_needs(device, two_cores, tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE_DIR", str(tmp_path))
    with precompile.in_background(device) as child:
        assert child.wait() == 0
    made = set(tmp_path.glob("*/*"))
    check = (
        "from toolkit.demo import agreement, text, training as t;"
        "batches = text.random_batches(text.split_text(text.read_text(None, None), 64)[0], t.BATCH, t.CONFIG.context);"
        "agreement.loss_and_gradients(t.build_model('emulator'), next(batches))"
    )
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
    assert made and set(tmp_path.glob("*/*")) == made


def test_small_gradients_cannot_hide_beside_a_large_one():
    reference = {"loss": np.ones(()), "weight": np.array([1e4, *[1.0] * 999])}
    assert not agreement.compare(reference | {"weight": np.array([1e4, *[0.8] * 999])}, reference).ok


def test_a_nan_is_a_mismatch():
    reference = {"loss": np.ones(()), "first": np.ones(2), "second": np.ones(2)}
    assert agreement.compare(reference, reference).ok
    difference = agreement.compare(reference | {"second": np.array([1, np.nan])}, reference)
    assert (difference.ok, difference.worst_parameter) == (False, "second")


@pytest.mark.parametrize(
    "arguments", [["--mesh", "dp=0"], ["--mesh", "sp=2"], ["--mesh", "dp"], ["--steps", "-1"]], ids=str
)
def test_bad_options_are_named(demo, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        demo(*arguments)
    assert f"argument {arguments[0]}: got '{arguments[1]}'" in capsys.readouterr().err


def test_bad_paths_are_named_before_training(demo, tmp_path):
    (tmp_path / "file").touch()
    for option, path, message in [
        ("--text", "absent", "cannot read"),
        ("--text", "file", "is empty"),
        ("--out", "file", "cannot write"),
    ]:
        status, output = demo(option, str(tmp_path / path))
        assert (status, message in output, "Training" in output) == (2, True, False)


def test_the_encoding_reaches_the_text(demo, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Свет", "cp1251")
    status, output = demo("--text", str(tmp_path / "short.txt"))
    assert (status, "with --encoding" in output) == (2, True)
    assert "too short: it has 8 bytes" in demo("--text", str(tmp_path / "short.txt"), "--encoding", "cp1251")[1]
    with pytest.raises(SystemExit, match="2"):
        demo("--encoding", "cp1251")
    assert "the file of --text" in capsys.readouterr().err


@pytest.mark.slow
def test_the_default_demo_from_a_wheel_beats_the_bigram_model(tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    command = [sys.executable, "-m", "toolkit", "demo"]  # -m looks in the current folder first
    output = subprocess.run(command, cwd=tmp_path / "site", check=True, capture_output=True, encoding="utf-8").stdout
    ours, bigram = map(float, re.search(r"Held-out loss: ([\d.]+) .* ([\d.]+)", output).groups())
    assert ours < bigram
    assert (tmp_path / "site" / "toolkit" / "demo" / "opticks.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_the_demo_on_the_emulator(demo, device):
    status, output = demo("--steps", "2", "--device", device, "--mesh", "ep=2")
    assert (status, output.count(": ok: loss")) == (0, 2)


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ["gpt2", "llama", "mixtral", "ernie4_5_moe"]),
    ],
)
def test_a_published_architecture_trains(tmp_path, capsys, family):
    assert main(["demo", "--model", family, "--device", "cpu", "--steps", "12", "--out", str(tmp_path)]) == 0
    first, last = map(float, re.search(r"loss: (\S+) at step 1, (\S+)", capsys.readouterr().out).groups())
    assert last < first - 1 and (tmp_path / "demo.png").exists()


def test_the_comparison_takes_a_model_of_ones_own():
    class Own(tk.nn.Linear):
        def loss(self, x, y):
            return ((self(tk.tensor(x)) - tk.tensor(y)) ** 2).mean()

    model, (x, y) = Own(3, 3), np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    alone = agreement.loss_and_gradients(model, (x, y))
    assert not agreement.compare(agreement.loss_and_gradients(model, (x[:2], y[:2])), alone).ok
    tk.parallelize(model, tk.Mesh({"dp": 2}), data="dp")
    assert agreement.compare(agreement.loss_and_gradients(model, (x, y)), alone).ok
