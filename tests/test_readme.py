"""The README's first screen. `.ci/installed` also runs this file by itself, beside an installed wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.devices import device_problem

README = Path(os.environ.get("README") or Path(__file__).parents[1] / "README.md").read_text("utf-8")


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)[1]


def run(folder, code):
    (folder / "race.py").write_text(code, "utf-8")
    return subprocess.run([sys.executable, "race.py"], cwd=folder, capture_output=True, text=True, timeout=300)


def test_the_race_is_reported_as_shown_and_a_barrier_mends_it(tmp_path):
    if problem := device_problem("emulator"):
        pytest.skip(problem)
    message = run(tmp_path, block("py")).stderr.replace(f"{tmp_path}{os.sep}", "")
    assert " ".join(block("text").split()) in " ".join(message.split())
    mended = run(tmp_path, block("py").replace("x[i + half]\n", "x[i + half]\n        cuda.syncwarp()\n"))
    assert mended.returncode == 0, mended.stderr


def test_the_picture_is_drawn(tmp_path):
    assert run(tmp_path, block("python").rstrip() + ".savefig('mesh.png')").returncode == 0
    assert (tmp_path / "mesh.png").stat().st_size > 10_000


def test_ipythons_terminal_shows_the_line_of_the_race(tmp_path):
    if problem := device_problem("emulator"):
        pytest.skip(problem)
    code = f"from IPython import InteractiveShell\nInteractiveShell(colors='nocolor').run_cell({block('py')!r})"
    assert re.search(r"by thread \(16, 0, 0\)\s+x\[i\] \+= x", run(tmp_path, code).stdout)
