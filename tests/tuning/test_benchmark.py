"""benchmarks/gpu.py at tiny sizes, over the stand-in for the driver, with PyTorch on the CPU."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.devices import device_problem

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not device_problem("cuda"), reason="the stand-in needs a machine with no GPU")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def run(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu.py", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines() if line[:2] == "| "]
    return result, {(row[0], row[1]): row[2:] for row in rows[1:]}


def on_stand_in(*arguments, **environment):
    return run("--small", "--module", "tests.tuning.stand_in", *arguments, **environment)


@pytest.mark.slow
@needs_torch
def test_every_workload_is_checked_and_timed_beside_pytorch():
    result, rows = on_stand_in(STAND_IN_PEER="1")
    assert result.returncode == 0 and result.stdout.startswith("stand-in (sm_80"), result.stdout + result.stderr
    assert len(rows) == 2 * 17 + 1 + 5 + 2 * 2
    assert all(row[-1].endswith(" ok") and "x " in row[4] for (name, _), row in rows.items() if name != "launch")
    assert "x flash" in rows["causal attention", "backward"][4]
    assert "x compiled with graphs" in rows["SmolLM2 step", "replayed"][4]
    assert {line.split(": ")[1] for line in result.stdout.splitlines() if line[:2] == "- "} == {"no cuDNN"}


@pytest.mark.slow
@needs_torch
def test_a_crash_or_a_wrong_result_loses_only_its_own_rows():
    sabotage = "--module", "tests.tuning.sabotage", "--use", "attention=unmasked"
    result, rows = on_stand_in("RMSNorm", "softmax", "dropout", "GPT-2", *sabotage, STAND_IN_PEER="1")
    assert result.returncode == 1 and "softmax FAILED: crashed (exit status 3)" in result.stdout
    assert [(name, row[-1].split()[-1]) for (name, _), row in rows.items()] == [
        *[("RMSNorm", "WRONG"), ("RMSNorm", "ok")],  # backward finds the norm again
        ("softmax", "FAILED"),
        *[("dropout", "ok")] * 2,
        *[("GPT-2 step", "WRONG")] * 2,
    ]
    assert rows["GPT-2 step", "replayed"][0] == "portable, unmasked"


@pytest.mark.slow
def test_a_t4_without_pytorch():
    result, rows = on_stand_in("square", "launch", STAND_IN_CARD="sm_75")
    assert result.returncode == 0 and "In float16, " in result.stdout and "PyTorch is not installed" in result.stdout
    assert rows["square matmul", "backward"][-1].endswith(" ok") and len(rows) == 2 + 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "device 'cuda' is not available"),
        (["conv"], "no workload's name holds 'conv'"),
        (["--small", "--use", "matmul=best"], "matmul: got ['best', 'portable'], wanted one of portable"),
    ],
)
def test_refusals(arguments, message):
    result, _ = run(*arguments)
    assert result.returncode == 2 and message in result.stderr


def test_the_aims(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    format_row = runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"))["format_row"]

    def cells(part="forward", peers=(), **row):
        row = {"part": part, "seconds": 1e-3, "peers": dict(peers), "variants": [], "error": 0.5, **row}
        return format_row("name", row, {"bytes": 2e12, "flops": 5e14}, True).split(" | ")[4:]

    assert cells(bytes=1.9e9) == ["1,900.0 GB/s", "95%", "", "90% of copy: met", "0.50 ok |"]
    assert cells(bytes=1.7e9, error=float("nan"))[3:] == ["90% of copy: MISSED", "nan WRONG |"]
    assert cells(flops=4e11, peers={"cuBLAS": 9e-4})[:4] == [
        "400.0 TFLOP/s",
        "80%",
        "0.90x cuBLAS",
        "0.95x cuBLAS: MISSED",
    ]
    assert cells(peers={"cuDNN": 9e-4, "flash": 1.4e-3})[3] == "1.3x flash: met"
    assert cells("replayed", {"compiled": 1.1e-3, "compiled with graphs": 9e-4})[3] == "1x compiled: MISSED"
