"""What a notebook shows when one of the toolkit's objects is a cell's last expression, beside its plain repr."""

from __future__ import annotations

import html
import re
from collections.abc import Collection, Sequence
from typing import Any

from toolkit.comm.ledger import Ledger
from toolkit.core.tensor import Tensor
from toolkit.emulator.profiling import Profile
from toolkit.program import Program, Trace
from toolkit.program.program import present
from toolkit.sharding import Mesh
from toolkit.sharding.result import RuleResult
from toolkit.viz.meshes import mesh
from toolkit.viz.programs import passes
from toolkit.viz.rules import rule
from toolkit.viz.style import byte_size, counted
from toolkit.viz.tensors import tensor

MAX_STEPS = 120
_NUMBER = re.compile(r"[\d,.%-]*")
Bundle = tuple[dict[str, Any], dict[str, Any]]


def bundle(value: Any) -> Bundle | None:
    """The MIME data and its metadata, or None if the plain repr says it all."""
    if isinstance(value, Mesh):
        return picture_bundle(mesh(value))
    if isinstance(value, Tensor) and value.mesh is not None and value.ndim:
        return picture_bundle(tensor(value))
    if isinstance(value, RuleResult):
        return picture_bundle(rule(value))
    if isinstance(value, Ledger):
        rows = value._rows()
        return {"text/html": _table(rows, stressed=[len(rows) - 1])}, {}
    if isinstance(value, Profile) and value.launches:
        kernels, lines = value._tables()
        return {"text/html": _table(kernels) + _table(lines, code=["source"])}, {}
    if isinstance(value, Program | Trace):
        return {"text/html": "".join(map(_program_table, passes(value)))}, {}
    return None


def picture_bundle(picture: Any) -> Bundle:
    data, metadata = picture._repr_png_()
    return {"image/png": data}, {"image/png": metadata}


def _program_table(program: Program) -> str:
    steps, rows = program.steps[:MAX_STEPS], [["step", "results", "op", "reads", "note"]]
    for index, step in enumerate(steps):
        note = ", ".join(f"updates {value.name}" for value in step.mutates[:1])
        if step.collective:
            note = f"over {step.mesh_axis}, {byte_size(step.bytes_per_device)} a device: {step.reason}"
        results, inputs = "\n".join(map(str, present(step.outputs))), ", ".join(v.name for v in present(step.inputs))
        rows.append([str(index), results, step.op, inputs, note])
    if len(steps) < len(program.steps):
        rows.append(["", "", f"… {counted(len(program.steps) - len(steps), 'more step')}; print it to see all", "", ""])
    caption = (
        f"{program.name}: takes {', '.join(map(str, program.inputs)) or 'nothing'}; "
        f"returns {', '.join(value.name for value in program.outputs) or 'nothing'}"
    )
    stressed = [index + 1 for index, step in enumerate(steps) if step.collective]
    return f'<p class="tex2jax_ignore mathjax_ignore"><b>{html.escape(caption)}</b></p>' + _table(
        rows, stressed, ["results", "reads"]
    )


def _table(rows: Sequence[Sequence[str]], stressed: Collection[int] = (), code: Collection[str] = ()) -> str:
    """The first row is the headings. `stressed` rows are bold, and the columns named in `code` are monospaced."""
    sides = ["right" if all(map(_NUMBER.fullmatch, column[1:])) else "left" for column in zip(*rows, strict=True)]
    lines = []
    for index, row in enumerate(rows):
        tag, cells = "td" if index else "th", []
        for text, heading, side in zip(row, rows[0], sides, strict=True):
            content = html.escape(text).replace("\n", "<br>")
            content = f"<tt>{content}</tt>" if index and heading in code else content
            content = f"<b>{content}</b>" if index in stressed else content
            cells.append(f'<{tag} style="text-align:{side}">{content}</{tag}>')
        lines.append(f"<tr>{''.join(cells)}</tr>")
    # The classes keep MathJax away from a name with dollar signs.
    body = "\n".join(lines[1:])
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{lines[0]}</thead><tbody>{body}</tbody></table>'
