"""Where an instruction came from in the source."""

import re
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


Site = tuple[SourceLine, ...]  # the line itself, then the calls that it was inlined into


def own_lines(site: Site) -> Site:
    """The site without the lines inside Numba and CUDA's headers, unless it has no others."""
    lines = [line for line in site if line.line and not LIBRARY_FILE.search(line.file)]
    return tuple(dict.fromkeys(lines or site[:1])) or (SourceLine("<unknown>", 0),)


def where(site: Site) -> str:
    return ", called from ".join(map(str, own_lines(site)))
