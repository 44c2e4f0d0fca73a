"""Exact counts from the emulator, for the kernels whose own test files have none."""

import functools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import toolkit as tk
from tests.ops.machine_code import machine_code
from tests.support import assert_close, leaves, normal, values_and_gradients
from toolkit.devices import device_problem
from toolkit.emulator.program import translate

pytestmark = pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's compiler")
ROOT = Path(__file__).parents[2]
ROWS, WIDTH = 128, 768
ATTENTION_KERNELS = ("attention_forward", "attention_query_grad", "attention_key_value_grad")


def assert_near_the_least(profile, kernel, least_bytes):
    counts = profile.kernels[kernel].counts
    assert least_bytes <= counts.global_bytes <= 1.15 * least_bytes
    assert counts.sector_bytes <= 1.15 * least_bytes
    assert counts.wide_share >= 0.9


@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
def test_dropout_traffic(dtype):
    x = normal(ROWS, WIDTH, dtype=dtype)
    with tk.emulator.profile() as profile:
        values_and_gradients(tk.ops.dropout, leaves([x], "emulator"))
    assert_near_the_least(profile, "dropout", 4 * x.nbytes)


@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
def test_adamw_traffic(dtype):
    parameter, grad = leaves([normal(ROWS, WIDTH, dtype=dtype)] * 2, "emulator")
    parameter.grad = grad.detach()
    with tk.emulator.profile() as profile:
        tk.nn.AdamW([parameter]).step()
    wide_arrays = 2 if dtype == tk.float32 else 3  # the moments and the master weights, each read and written
    assert_near_the_least(profile, "adamw", parameter.size * (3 * dtype.itemsize + wide_arrays * 2 * 4))
    assert profile.kernels["adamw"].counts.wavefront_ratio <= 1


@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
def test_many_tensors_share_an_optimizers_launch(dtype):
    def parameters(device):
        sizes = [4096, 0, 1, 9001, 7, 8192, *range(3, 70)]
        made = leaves([normal(size, dtype=dtype, seed=seed) for seed, size in enumerate(sizes)], device)
        for seed, each in enumerate(made):
            each.grad = tk.tensor(normal(each.size, dtype=dtype, seed=100 + seed), device=device)
        return made

    ours, expected = parameters("emulator"), parameters("cpu")
    optimizers = [tk.nn.AdamW(each, lr=0.125) for each in (ours, expected)]
    with tk.emulator.profile() as profile:
        for optimizer in optimizers:
            optimizer.step()
    assert [launch.name for launch in profile.launches] == ["_count_steps", "adamw", "adamw"]
    assert all(parameter_bytes(launch.ptx) <= 4096 for launch in profile.launches)
    for found, wanted in zip(ours, expected, strict=True):
        assert_close(found, wanted, terms=0.25)
    for found, wanted in zip(*(each.state_dict().values() for each in optimizers), strict=True):
        assert_close(found, wanted, 0 if found.dtype == tk.int64 else None, terms=0.25)


def parameter_bytes(ptx):
    return translate(ptx).variables.parameter_bytes


@pytest.mark.parametrize("card", ["emulator:sm_80", "emulator:sm_90"])
def test_the_machine_code_uses_tensor_cores(card):
    with tk.emulator.profile() as profile:
        values_and_gradients(tk.ops.attention, leaves([normal(1, 64, 1, 64, dtype=tk.float16)] * 3, card))
        values_and_gradients(tk.ops.matmul, leaves([normal(64, 64, dtype=tk.float16)] * 2, card))
    products = [launch for launch in profile.launches if launch.name in ("matmul", *ATTENTION_KERNELS)]
    assert len(products) == 6
    for launch in products:
        code = machine_code(launch)
        assert "HMMA" in code and "LDGSTS" in code, launch.name  # mma.sync and cp.async


def test_the_benchmarks_notice_small_elements_that_are_wrong():
    agreement = runpy.run_path(str(ROOT / "benchmarks" / "agreement.py"))
    x = np.random.default_rng(0).standard_normal((64, 768)).astype(tk.bfloat16)
    right, moved = (special.softmax(each.astype(np.float32), -1) for each in (x, agreement["nudged"](x)))
    for floor in (None, agreement["rounding_noise"](right, moved) * 8 / 3e-2):
        error = functools.partial(agreement["worst_error"], expected=right, floor=floor)
        assert error(right.astype(tk.bfloat16).astype(np.float32)) <= 2**-8
        assert error(np.where(right < 0.01 * right.max(), 0, right)) > 3e-2
        assert np.isnan(error(np.where(right == right.min(), np.nan, right)))


def test_the_gpu_benchmark_runs_on_the_emulator():
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu.py", "--small", "GELU"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok |") == 2


@pytest.mark.slow
def test_the_benchmark_of_counts_runs():
    result = subprocess.run([sys.executable, ROOT / "benchmarks/counts.py", "--small"], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("% |") == 16, result.stdout + result.stderr
