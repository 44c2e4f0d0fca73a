"""Threads, forks, read-only homes and missing packages."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_close, normal

DOUBLE = "import toolkit as tk; print((tk.tensor([1.0, 2.0], device='cpu') * 2).tolist())"


def python(code, **environment):
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_large_sum(device, seed=0):
    values = normal(600, 1000, seed=seed)
    x = tk.tensor(values, device=device)
    assert_close((x * x).sum(1), (values.astype(np.float64) ** 2).sum(1))


def test_two_threads_at_once(device):
    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(check_large_sum, [device] * 8, range(8)))) == 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child(device):
    check_large_sum(device)
    child = multiprocessing.get_context("fork").Process(target=check_large_sum, args=(device,), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == (1 if device == "cuda" else 0)


def test_it_works_with_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "folder")
    assert python(DOUBLE, TOOLKIT_CACHE_DIR=nowhere, HOME=nowhere, XDG_CACHE_HOME=nowhere) == "[2.0, 4.0]\n"


def test_a_second_process_compiles_nothing_and_survives_a_damaged_cache(tmp_path):
    kernel = "[*tk.rule('multiply').op.kernels.values()][0][0](False)"
    count = f"{DOUBLE}; print(len({kernel}.stats.cache_misses))"
    assert [python(count, TOOLKIT_CACHE_DIR=str(tmp_path))[-2] for _ in range(2)] == ["1", "0"]
    for path in (tmp_path / "cpu").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert python(count, TOOLKIT_CACHE_DIR=str(tmp_path)) == "[2.0, 4.0]\n1\n"


def test_importing_loads_no_heavy_package():
    loaded = python("import sys, toolkit; print(*sys.modules)").split()
    assert not {"numba", "llvmlite", "matplotlib", "ipywidgets", "scipy", "torch"} & set(loaded)


def test_cpu_works_without_numba_cuda_and_the_doctor_says_what_to_install():
    hidden = (
        "import sys; sys.modules['numba_cuda'] = None; from toolkit.__main__ import main; sys.exit(main(['doctor']))"
    )
    lines = {line.split()[0]: line for line in python(hidden).splitlines()}
    assert "works" in lines["cpu"]
    assert "not available" in lines["emulator"]
    has_wheel = sys.platform != "darwin" and sys.version_info < (3, 15)
    assert ("numba-mesh-toolkit[cu13]" if has_wheel else "Python 3.11 to 3.14") in lines["emulator"]


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_a_shard_past_the_limit_is_refused_before_any_launch(device):
    column, row = (tk.tensor(np.ones(shape), tk.float16, device) for shape in ((524289, 1), (1, 4096)))
    with pytest.raises(ValueError, match="at most 2,147,483,647"):
        column + row
