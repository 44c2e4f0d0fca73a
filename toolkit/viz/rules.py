"""A rule's answer: the placements given, required and produced."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.dtypes import float32
from toolkit.sharding import Spec
from toolkit.sharding.result import RuleResult
from toolkit.sharding.rules import mesh_of
from toolkit.viz.blocks import View, block_keys, draw_whole
from toolkit.viz.canvas import Canvas, text_width
from toolkit.viz.reading import check_type, mesh_name
from toolkit.viz.reshards import bytes_sent, cost_in_words, step_name
from toolkit.viz.style import INK, LINE, MUTED, SMALL, shortened

_NO_MOVE, _MOVE = 76, 170


def rule(result: RuleResult, *, ax: Axes | None = None) -> Figure:
    """Each input as it was given and as the rule requires it, and the outputs. Bytes are for 4-byte elements."""
    check_type("result", result, RuleResult, "what tk.rule(...).forward, .reverse or .grad returns")
    mesh = mesh_of(result.inputs)
    size = (104, 54) if mesh.size <= 16 else (150, 96)
    count = len(result.inputs)
    names = result.names[:count] or [f"input {index}" for index in range(count)]
    inputs = [
        (shortened(name, 24), given, wanted, reason)
        for name, given, wanted, reason in zip(names, result.given, result.inputs, result.reasons, strict=True)
        if given is not None and wanted is not None
    ]
    moves = [step for _, given, wanted, _ in inputs for step in bytes_sent(given, wanted, float32).items()]
    column = max(size[0], *(text_width(caption(spec), SMALL, mono=True) for row in inputs for spec in row[1:3]))
    required = column + (_MOVE if moves else _NO_MOVE)

    canvas, y = Canvas(ax), 18.0
    for name, given, wanted, reason in inputs:
        view = View([given, wanted], *size)
        middle = y + view.height / 2
        canvas.text(-10, middle, name, align="right", bold=True)
        ends = [draw_captioned(canvas, view, spec, x, y) for spec, x in ((given, 0), (wanted, required))]
        y = max(*ends, _draw_move(canvas, given, wanted, reason, column + 6, required - 6, middle)) + 12
    brace = required + column + 10
    canvas.line([(brace - 5, 18), (brace, 18), (brace, y - 12), (brace - 5, y - 12)], LINE, 1.2)
    canvas.arrow((brace, 18 + min(size[1], y - 30) / 2), (brace + 34, 18 + min(size[1], y - 30) / 2))
    for x, heading in ((0, "given"), (required, "required"), (brace + 42, "produced")):
        canvas.text(x, 0, heading, color=MUTED)
    draw_outputs(canvas, result.names[count:], result.outputs, brace + 42, size)
    canvas.legend(block_keys([spec for spec in (*result.given, *result.inputs, *result.outputs) if spec is not None]))
    notation = f"{result._shown_notation().replace('->', ' → ')}   " if result.notation else ""
    title = f"The rule of {shortened(result.op)}" if result.names else "A sharding rule"
    return canvas.finish(title, f"{notation}On {mesh_name(mesh)}, {cost_in_words(moves)}.")


def caption(spec: Spec) -> str:
    return "\n".join(shortened(line, 40) for line in str(spec).replace("] partial", "]\npartial").split("\n"))


def draw_captioned(canvas: Canvas, view: View, spec: Spec, x: float, y: float) -> float:
    """Returns where it ends."""
    bottom, text = draw_whole(canvas, view, spec, x, y).bottom, caption(spec)
    return canvas.text(x, bottom + 8 + 5 * text.count("\n"), text, SMALL, mono=True).bottom


def draw_outputs(
    canvas: Canvas, names: Sequence[str], specs: Sequence[Spec | None], x: float, size: tuple[float, float]
) -> None:
    y = 18.0
    for name, spec in zip(names or [f"output {index}" for index in range(len(specs))], specs, strict=True):
        if spec is not None:
            view = View([spec], *size)
            canvas.text(x + view.width + 8, y + view.height / 2, shortened(name, 24), bold=True)
            y = draw_captioned(canvas, view, spec, x, y) + 12


def _draw_move(canvas: Canvas, given: Spec, wanted: Spec, reason: str, left: float, right: float, y: float) -> float:
    steps, middle = bytes_sent(given, wanted, float32), (left + right) / 2
    if not steps:
        return canvas.text(middle, y, "stays", SMALL, "center", MUTED).bottom
    y -= 6
    canvas.arrow((left, y), (right, y))
    lines = [(line, INK, True) for line in map(step_name, steps)] + [(cost_in_words(steps.items()), INK, False)]
    lines += [(line, MUTED, False) for line in textwrap.wrap(reason, 34)]
    for index, (line, color, bold) in enumerate(lines):
        bottom = canvas.text(
            middle, y + 10.5 * index + (-9 if index == 0 else -1), line, SMALL, "center", color, bold
        ).bottom
    return bottom
