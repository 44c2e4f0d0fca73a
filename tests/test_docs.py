"""The manual's examples run, and its list of the public API is the real one."""

import re
from pathlib import Path
from unittest import mock

import pytest

import toolkit as tk
from toolkit.core import registry, variants
from toolkit.devices import device_problem

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    if "emulator" in code and (problem := device_problem("emulator")):
        pytest.skip(problem)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "ops", dict(registry.ops))
    script = tmp_path / "examples.py"
    script.write_text(code, "utf-8")
    tk.tuning.variants()  # ours are declared for good
    with mock.patch.dict(variants.families):
        exec(compile(code, script, "exec"), {"__name__": "examples"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", EXAMPLE.sub("", page.read_text("utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "package",
    ["", "ops", "nn", "models", "parallel", "collectives", "sharding", "emulator", "program", "tuning", "viz"],
)
def test_every_public_name_is_in_the_api_page(package):
    prose = EXAMPLE.sub("", (ROOT / "docs" / "api.md").read_text("utf-8"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    assert set((getattr(tk, package) if package else tk).__all__) - named == set()


@pytest.mark.parametrize("package", ["", "ops", "nn", "models", "parallel", "collectives", "emulator", "tuning", "viz"])
def test_every_public_function_has_a_docstring(package):
    holder = getattr(tk, package) if package else tk
    assert [name for name in holder.__all__ if callable(each := getattr(holder, name)) and not each.__doc__] == []
