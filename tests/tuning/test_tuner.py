"""`python -m toolkit tune` from end to end, with real child processes, over the stand-in for the driver."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import toolkit as tk
from tests.tuning.test_choice import chosen, remember
from toolkit.__main__ import main
from toolkit.core.variants import families, resolve, using
from toolkit.devices import device_problem
from toolkit.tuning import tune

pytestmark = pytest.mark.skipif(not device_problem("cuda"), reason="the stand-in needs a machine with no GPU")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
STAND_IN = "tests.tuning.stand_in"
LIMIT = 8


@pytest.fixture(autouse=True)
def _one_compiler(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")


def test_a_wrong_variant_and_an_endless_one_lose_and_the_fast_one_is_used(planted, gpu, capsys):
    assert chosen(planted.planted) == "slow" and "tune" in capsys.readouterr().err
    assert main(["tune", "planted", "--module", STAND_IN, "--time-limit", str(LIMIT)]) == 1
    out, progress = capsys.readouterr()
    assert out.startswith("stand-in (sm_80, 108 multiprocessors)") and "PyTorch is not installed" in out
    assert "FAILED: wrong, on ragged: wrong in 1 of the 257 elements of result 0; [256] is nan" in out
    assert f"FAILED: endless, on ragged: hung: no end after {LIMIT} s" in out
    assert re.search(r"\| float32 \| whole \| [\d.]+ \| fast \|", out) and "Passed: fast." in out
    assert "0/2" in progress
    assert chosen(planted.planted) == "fast"
    assert chosen(planted.planted, size=300) == "slow"


@pytest.mark.slow
def test_each_failure_loses_only_its_own_variant(planted, gpu, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")  # the parallel compilers meet them too
    failures = {name: reason for (_, name), reason in tune("troubled", modules=[STAND_IN]).items()}
    reasons = {
        "inexact": "wrong in ",
        "unrepeatable": "a rerun changed 1 of the 257",
        "faulting": "CUDA_ERROR_ILLEGAL_ADDRESS",
        "crashing": "crashed (Killed)",
        "missing": "No module named 'no_such_module'",
    }
    assert {name: reasons[name] in reason for name, reason in failures.items()} == dict.fromkeys(reasons, True)
    assert chosen(planted.troubled) == "fast"


@pytest.mark.slow
def test_a_long_compile_is_no_hang_and_a_damaged_file_is_replaced(planted, gpu, monkeypatch):
    monkeypatch.setenv("COMPILE_SECONDS", str(LIMIT + 1))
    remember("sound", {}).write_text("{")
    assert main(["tune", "sound", "--module", STAND_IN, "--time-limit", str(LIMIT)]) == 0
    monkeypatch.delenv("COMPILE_SECONDS")
    assert [chosen(planted.sound), chosen(planted.sound, size=300)] == ["fast", "late"]


@pytest.mark.slow
def test_nothing_passes_a_test_on_which_the_default_fails(planted, gpu):
    assert list(tune("baseless", modules=[STAND_IN])) == [("baseless", "slow")]
    assert chosen(planted.baseless) == "slow"


@pytest.mark.slow
@needs_torch
def test_a_failure_of_pytorch_loses_only_its_columns(planted, gpu, monkeypatch, capsys):
    monkeypatch.setenv("STAND_IN_PEER", "1")
    assert tune("peerless", modules=[STAND_IN]) == {}
    assert "PyTorch is left out from here on. It failed on whole: " in capsys.readouterr().out
    assert chosen(planted.peerless) == "fast"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_stopping_it_keeps_what_is_finished_and_leaves_no_kernel_running(planted, gpu, tmp_path, stop):
    command = [sys.executable, "-m", "toolkit", "tune", "peerless", "stuck", "--time-limit", "600"]
    with subprocess.Popen(
        [*command, "--module", STAND_IN, "--module", "tests.tuning.planted"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PROCESS_NOTE": str(note := tmp_path / "process")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits none
    ) as tuner:
        try:
            wait_until(lambda: note.exists() and note.read_text())
            time.sleep(1)
            child = int(note.read_text())
            assert is_alive(child)
        finally:
            tuner.send_signal(stop)
        errors = tuner.stderr.read()
    wait_until(lambda: not is_alive(child))
    if stop == signal.SIGINT:
        assert tuner.returncode == 130 and errors.endswith("Stopped. Finished and saved: peerless.\n")
    assert [chosen(planted.peerless), chosen(planted.stuck)] == ["fast", "slow"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "device 'cuda' is not available: "),
        (["--time-limit", "0"], "time_limit: got 0.0, wanted a positive"),
        pytest.param(["gemm", "--module", STAND_IN], "family: got 'gemm', wanted one of", marks=pytest.mark.slow),
        pytest.param(["--module", "nowhere"], "No module named 'nowhere'", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_tuned(arguments, message, capsys, folder):
    assert main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err and not folder.exists()


@pytest.mark.slow
def test_an_unwritable_folder_is_refused_before_any_trial(folder, capsys):
    folder.write_text("a file in its place")
    assert main(["tune", "--module", STAND_IN]) == 2
    out, errors = capsys.readouterr()
    assert out == "" and "cannot be saved" in errors and "set TOOLKIT_TUNING_DIR" in errors


def test_ranks_do_not_tune(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.raises(RuntimeError, match=r"one of 4 ranks .* tune in one process"):
        tune()


def test_a_family_in_a_notebook_is_refused(planted):
    families["sound"].module = "__main__"
    with pytest.raises(ValueError, match="sound is declared in a script or a notebook"):
        tune()


@pytest.mark.slow
@needs_torch
def test_our_own_families_beside_pytorch(monkeypatch, capsys):
    monkeypatch.setenv("STAND_IN_PEER", "1")
    monkeypatch.setenv("STAND_IN_CARD", "sm_90")
    assert tune(modules=[STAND_IN, "tests.tuning.small"], time_limit=300) == {}
    out = capsys.readouterr().out
    assert re.findall(r"### (\w+)", out) == list(tk.tuning.variants())
    assert len(re.findall(r"\| [\d.]+x \|\n", out)) == out.count("\n| float16") == 1 + 2 + 1 + 2 + 2
    assert len(re.findall(r"- Passed: .*sm90", out)) == 5


@pytest.mark.parametrize("name", tk.tuning.variants())
def test_each_timed_sample_of_ours_has_a_kind_of_its_own(name, monkeypatch):
    """At their real sizes, with memory that is never touched and kernels that never start."""
    from toolkit.devices import get_device
    from toolkit.tuning.trial import Trial

    device, family, kinds = get_device("emulator"), families[name], []
    monkeypatch.setattr(device, "_allocate", lambda nbytes: None)
    monkeypatch.setattr(device, "launch", lambda *args, **options: None)
    monkeypatch.setattr(device, "upload", lambda *args: None)
    monkeypatch.setattr(device, "check_now", lambda: None)
    monkeypatch.setattr("toolkit.core.random._states", {})
    for sample in resolve(family.samples)():
        passes = Trial(device, family, sample, lambda *turn: None).passes
        with using({}) as block:
            outputs = passes.forward()
            if sample.backward:
                assert any(grad is not None for grad in passes.backward(outputs, [each.detach() for each in outputs]))
        found = [kind for called, kind in block.kinds if called == name]
        assert found, sample.name
        kinds += found * sample.is_timed
    assert len(kinds) == len(set(kinds)) >= 6
