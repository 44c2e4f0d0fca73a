"""The case in which a check failed."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.checks.report import Counterexample, Report, in_brief
from toolkit.viz.blocks import View, block_keys
from toolkit.viz.canvas import Box, Canvas, Key
from toolkit.viz.reading import check_type, mesh_name
from toolkit.viz.rules import draw_captioned
from toolkit.viz.style import DROPPED, INK, LINE, MUTED, PAPER, RED, SMALL, TINY, shortened

MAX_ROWS, MAX_COLUMNS, ROOM = 8, 6, 600
CELL = Box(0, 0, 47, 16)
SHOWN_DIGITS = 4


def counterexample(report: Report | Counterexample, *, ax: Axes | None = None) -> Figure:
    """How the inputs of a failed `check_rule` were placed, and the result beside the right one.

    It also takes the report of a failed `check_grad`.
    """
    if isinstance(report, Report) and report.ok:
        raise ValueError("report: got one that passed, wanted one with a counterexample")
    case = report.counterexample if isinstance(report, Report) else report
    check_type("report", case, Counterexample, "what tk.check_rule returns")
    assert case is not None
    canvas, x, y = Canvas(ax), 0.0, 0.0
    specs = {name: case.specs[name] for name in case.inputs if name in case.specs}
    for name, spec in specs.items():
        x, y = (0, canvas.bottom + 18) if x + 140 > ROOM else (x, y)
        canvas.text(x, y, shortened(name, 20), bold=True)
        bottom = draw_captioned(canvas, View([spec], 110, 64), spec, x, y + 10)
        values = f"= {in_brief(case.inputs[name])}"
        x = max(x + 150, canvas.text(x, bottom + 6, values if len(values) <= 44 else "", TINY, mono=True).right + 16)
    keys: list[Key] = block_keys(list(specs.values())) if specs else []
    if case.found is not None and case.expected is not None and np.shape(case.found) == np.shape(case.expected):
        headings = ("on the mesh", "on one device") if specs else ("found", "expected")
        _draw_results(canvas, case.found, case.expected, headings, canvas.bottom + 24)
        keys.append((DROPPED, "differs in the digits shown"))
    if keys:
        canvas.legend(keys)
    where = f"On {mesh_name(next(iter(specs.values())).mesh)}, " if specs else ""
    return canvas.finish("A counterexample", where + shortened(case.problem, 400))


def _draw_results(canvas: Canvas, found: np.ndarray, expected: np.ndarray, headings: tuple[str, str], y: float) -> None:
    ours, theirs = (np.atleast_2d(each).astype(float) for each in (found, expected))
    ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (ours, theirs))
    with np.errstate(invalid="ignore"):
        error = np.where(ours == theirs, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    worst = np.unravel_index(error.argmax(), error.shape)
    top, left = (at // most * most for at, most in zip(worst, (MAX_ROWS, MAX_COLUMNS), strict=True))
    window = np.s_[top : top + MAX_ROWS, left : left + MAX_COLUMNS]
    texts = [np.char.mod(f"%.{SHOWN_DIGITS}g", each[window] + 0.0) for each in (ours, theirs)]
    x = 0.0
    for heading, table, is_found in zip(headings, texts, (True, False), strict=True):
        canvas.text(x, y, heading, bold=True)
        for (row, column), text in np.ndenumerate(table):
            cell = CELL._replace(x=x + column * CELL.width, y=y + 10 + row * CELL.height).grown(-0.8)
            if is_wrong := is_found and text != texts[1][row, column]:
                canvas.box(cell, **DROPPED, gid="wrong")
            else:
                canvas.box(cell, PAPER, LINE, 0.4)
            color = RED if is_wrong else INK
            canvas.label(cell, str(text), SMALL, color) or canvas.label(cell, str(text), TINY, color)
        x += max(table.shape[1] * CELL.width, 120) + 30
    if texts[0].size < ours.size:
        canvas.note(f"Around the largest difference: from row {top} and column {left} of {list(ours.shape)}.", MUTED)
