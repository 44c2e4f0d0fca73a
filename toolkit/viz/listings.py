"""Highlighted source code."""

from __future__ import annotations

import inspect
import textwrap
from dataclasses import dataclass
from typing import Any

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from toolkit.emulator.profiling import Launch, Profile
from toolkit.viz.style import INK, PAPER


@dataclass(frozen=True, repr=False)
class Listing:
    code: str

    def __repr__(self) -> str:
        return self.code

    def _repr_html_(self) -> str:
        spans = highlight(self.code, PythonLexer(), HtmlFormatter(noclasses=True, nowrap=True))
        return f'<pre style="background:{PAPER};color:{INK};padding:10px;overflow-x:auto;white-space:pre">{spans}</pre>'


def source(*functions: Any, callee: str | None = None) -> Listing:
    """The code of kernels or functions, as a notebook's last expression. A profile stands for the kernels it ran.

    With `callee`, the code of the function of that name that they call.
    """
    if not functions:
        raise TypeError("functions: got none, wanted kernels, functions or profiles")
    found = [part for each in functions for part in (each.launches if isinstance(each, Profile) else [each])]
    if callee is not None:
        found = [names[callee] for names in map(_outer_names, found) if callee in names]
        if not found:
            raise ValueError(f"callee: got {callee!r}, wanted the name of a function that one of these calls directly")
    return Listing("\n\n\n".join(dict.fromkeys(map(_code, found))))


def _outer_names(function: Any) -> dict[str, Any]:
    function = function.kernel if isinstance(function, Launch) else function
    if not inspect.isfunction(function := getattr(function, "py_func", function)):
        return {}
    names = inspect.getclosurevars(function)
    return {**names.globals, **names.nonlocals}


def _code(function: Any) -> str:
    if isinstance(function, Launch):
        return function.ptx if function.kernel is None else _code(function.kernel)
    try:
        return textwrap.dedent(inspect.getsource(getattr(function, "py_func", function))).rstrip()
    except (OSError, TypeError) as error:
        raise TypeError(f"functions: got {function!r}, wanted a kernel or function whose source can be read") from error
