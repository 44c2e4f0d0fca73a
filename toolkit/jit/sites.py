"""Where an instruction came from in the source."""

import linecache
import re
import sys
from typing import NamedTuple

LIBRARY_FILE = re.compile(
    r"[/\\]numba[/\\]cuda[/\\]|-packages[/\\]numba[/\\]|^<(string|ptx)>$|[/\\]include[/\\].*\.h(pp)?$"
)
NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$")  # a made-up name, which changes with every run


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"cell:{self.line}" if NOTEBOOK_CELL.search(self.file) else f"{self.file}:{self.line}"


def as_python_named_it(file: str) -> str:
    """The compiler puts a folder before the made-up name of IPython's cell, under which its source is kept."""
    return re.sub(r"^.*[/\\](?=<ipython-input-.*>$)", "", file)


def cell_name(file: str) -> str | None:
    """`In[3]`, if the file stands for a cell that this IPython session has run."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        named = shell.compile.format_code_name(file)
        return named and re.sub(r"In ?\[", "In[", named[1])
    source = "".join(linecache.getlines(file)).strip()  # before IPython 8, as on Colab, cells are known only by text
    numbers = [number for number, cell in enumerate(shell.history_manager.input_hist_parsed) if cell.strip() == source]
    return f"In[{numbers[-1]}]" if source and numbers else None


Site = tuple[SourceLine, ...]  # the line itself, then the calls that it was inlined into


def own_lines(site: Site) -> Site:
    """The site without the lines inside Numba and CUDA's headers, unless it has no others."""
    lines = [line for line in site if line.line and not LIBRARY_FILE.search(line.file)]
    return tuple(dict.fromkeys(lines or site[:1])) or (SourceLine("<unknown>", 0),)


def where(site: Site) -> str:
    return ", called from ".join(map(str, own_lines(site)))
