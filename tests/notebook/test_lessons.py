"""What nbval does not see of the notebooks: their links and names, their exercises, and a machine with a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from toolkit.devices import device_problem

ROOT = Path(__file__).parents[2]
LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PUBLIC = {"toolkit", "toolkit.demo", "toolkit.demo.notebook", "toolkit.devices", "toolkit.kernel", "toolkit.parallel"}
ON_THE_STAND_IN = """
from tests.devices.fake_gpu import fake_gpu
from toolkit.devices import default_device, gpu_probe

_stand_in = fake_gpu(count=1)
_stand_in.__enter__()
gpu_probe.missing_gpu = gpu_probe._missing_hardware = lambda: None
assert default_device() == "cuda"
"""
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def sources(path, kind):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


def printed(cells, monkeypatch):
    if problem := device_problem("emulator"):
        pytest.skip(problem)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=900).execute()
    return ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells]


@each_lesson
def test_it_installs_on_colab_links_to_what_exists_and_uses_public_names(path):
    code, prose = sources(path, "code"), "\n".join(sources(path, "markdown"))
    assert code[0] == sources(LESSONS[0], "code")[0] and "google.colab" in code[0]
    links = re.findall(r"\]\((?!https?:)([^)#]+\.\w+)[)#]", prose)
    assert links and [link for link in links if not (path.parent / link).exists()] == []
    assert set(re.findall(r"^\s*(?:from|import) (toolkit[\w.]*)", "\n".join(code), re.MULTILINE)) <= PUBLIC
    assert re.findall(r"\._[a-z]\w*", "\n".join(code)) == []
    assert f"(notebooks/{path.name})" in (ROOT / "README.md").read_text("utf-8")
    assert not re.search(r"[\s\"'(]/(tmp|home|root|work)/|\"output_type\": \"error\"", path.read_text("utf-8"))


@pytest.mark.slow
@each_lesson
def test_the_exercises_answers_run_and_nothing_is_skipped(path, monkeypatch):
    for name in ("huggingface_hub", "tokenizers", "torch", "mpi4py"):
        pytest.importorskip(name)
    exercises = "\n".join(sources(path, "markdown")).partition("## Exercises")[2]
    answers = re.findall(r"^```python\n(.*?)^```", exercises, re.MULTILINE | re.DOTALL)
    texts = printed([*sources(path, "code"), *answers], monkeypatch)
    assert "<details>" in exercises and [text for text in texts if re.search("Skipped|stand in", text)] == []


@pytest.mark.slow
def test_your_own_op_can_be_run_again_once_it_is_mended(monkeypatch):
    code = sources(ROOT / "notebooks" / "07_your_own_op.ipynb", "code")
    checks = [cell for cell in code if re.search("KernelError|tk.check_", cell)]
    assert "No race is left" in printed([*code, *checks], monkeypatch)[len(code)]


@pytest.mark.slow
@each_lesson
def test_nbval_passes_where_cuda_is_the_default(path, tmp_path, pytestconfig):
    if path.name[:2] in ("00", "04", "09") and not pytestconfig.getoption("--whole-sweeps"):
        pytest.skip("it trains for hundreds of steps, each on the emulator: pass --whole-sweeps")
    if problem := device_problem("emulator"):
        pytest.skip(problem)
    (startup := tmp_path / "profile_default" / "startup").mkdir(parents=True)
    (startup / "gpu.py").write_text(ON_THE_STAND_IN + f"open({str(tmp_path / 'began')!r}, 'w').close()")
    settings = {"IPYTHONDIR": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", str(path)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "began").exists(), done.stdout[-4000:]
