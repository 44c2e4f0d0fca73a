"""Sphinx's settings. The source folder is the checkout, so the links that work on GitHub work here too."""

import inspect
import operator
import re
import shutil
from pathlib import Path
from typing import Any

import toolkit as tk

project = html_title = "numba-mesh-toolkit"
extensions = ["myst_nb", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "docs/*.rst", "notebooks/*.ipynb"]
html_theme = "furo"
html_copy_source = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the tests run them
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]  # a widget's picture

default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
add_module_names = False

PACKAGES = "ops nn models parallel collectives sharding comm program emulator kernel kernel.sm90 tuning viz"


def add_reference(app: Any, name: str, source: list[str]) -> None:
    """`automodule` would leave out what Numba has wrapped, so each name is listed."""
    if name != "docs/reference":
        return
    classes = set()
    for title in ["tk", *(f"tk.{each}" for each in PACKAGES.split())]:
        package = tk if title == "tk" else operator.attrgetter(title.removeprefix("tk."))(tk)
        source[0] += f"\n{title}\n{'-' * len(title)}\n\n.. currentmodule:: {package.__name__}\n"
        for member in sorted(dir(tk) if package is tk else package.__all__):
            value = getattr(package, member)
            if inspect.isclass(value):
                source[0] += f"\n.. autoclass:: {member}\n" + "   :no-index:\n" * (value in classes)
                classes.add(value)
            elif not inspect.ismodule(value):
                source[0] += f"\n.. autofunction:: {member}\n" if callable(value) else f"\n.. py:data:: {member}\n"


def hide_typing_context(app: Any, kind: str, name: str, value: Any, options: Any, signature: Any, result: Any) -> Any:
    """Numba gives an intrinsic a first parameter that its callers do not pass."""
    if type(value).__name__ == "_Intrinsic":
        return f"({', '.join(map(str, list(inspect.signature(value.__wrapped__).parameters.values())[1:]))})", None
    return None


def add_contents(app: Any, name: str, source: list[str]) -> None:
    """The sidebar has the pages that the README's tables link to, in their order."""
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?)\)", source[0], re.MULTILINE)
        pages += ["docs/reference.rst", "CONTRIBUTING.md"]
        for caption, is_notebook in (("Notebooks", True), ("Manual", False)):
            listed = "\n".join(page for page in pages if page.endswith(".ipynb") == is_notebook)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{listed}\n```\n"


def add_index(app: Any, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", add_contents)
    app.connect("source-read", add_reference)
    app.connect("autodoc-process-signature", hide_typing_context)
    app.connect("build-finished", add_index)
