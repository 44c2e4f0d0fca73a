"""A mesh, and the groups that its collectives join."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.sharding import Mesh
from toolkit.viz.canvas import Box, Canvas, text_width
from toolkit.viz.reading import check_type, mesh_name, numbering_of
from toolkit.viz.style import BODY, INK, MAX_DEVICES, MUTED, SMALL, TINY, counted, device_color, elided, shortened

MAX_IN_LINE, MAX_PANELS, GAP = 8, 16, 6
Line = Sequence[int | None]


def lay_out(canvas: Canvas, mesh: Mesh, x: float, y: float, cell: Box, room: float = 620) -> dict[int, Box]:
    """Label a grid of cells of that size, and give each rank's. The last axis runs across, the one before it down."""
    names = [None, None, *(shortened(name, 12) for name in mesh.axis_names)][-max(mesh.ndim, 2) :]
    shape = (1, 1, *mesh.shape)[-len(names) :]
    most = MAX_DEVICES if mesh.size <= MAX_DEVICES else 4 if mesh.ndim > 2 else MAX_IN_LINE
    *leading, rows, columns = (elided(size, most) for size in shape)
    row_labels = {row: _place(names[-2], row) for row in rows}
    margin = max(text_width(label, SMALL) for label in row_labels.values()) + GAP
    across = max(cell.width, *(text_width(_place(names[-1], column), SMALL) for column in columns)) + GAP
    corners = itertools.product(*([at for at in line if at is not None] for line in leading))
    panels = itertools.product(itertools.islice(corners, MAX_PANELS), _chunks(rows), _chunks(columns))
    cells, left, bottom = {}, x, y
    for corner, some_rows, some_columns in panels:
        width = margin + across * len(some_columns)
        if left > x and left + width > x + room:
            left, y = x, bottom + GAP
        top = y + (28 if corner else 14)
        if corner:
            heading = ", ".join(map(_place, names, corner))
            width = max(width, canvas.text(left + margin, y + 6, heading, SMALL, bold=True).right - left)
        for index, column in enumerate(some_columns):
            middle = left + margin + index * across + cell.width / 2
            canvas.text(middle, top - 7, _place(names[-1], column), SMALL, "center", MUTED)
        for row in some_rows:
            height = 10 if row is None else cell.height
            canvas.text(left + margin - GAP, top + height / 2, row_labels[row], SMALL, "right", MUTED)
            for index, column in enumerate(some_columns):
                if row is not None and column is not None:
                    rank = int(np.ravel_multi_index((*corner, row, column), shape))
                    cells[rank] = cell._replace(x=left + margin + index * across, y=top)
            top += height + GAP
        left, bottom = left + width + 2 * GAP, max(bottom, top)
    return cells


def _place(name: str | None, index: int | None) -> str:
    return "" if name is None else "…" if index is None else f"{name}={index}"


def _chunks(line: Line) -> list[Line]:
    return [line[start : start + MAX_IN_LINE] for start in range(0, len(line), MAX_IN_LINE)]


def draw_chip(canvas: Canvas, box: Box, rank: int, size: float = SMALL) -> None:
    """A device's number on its colour."""
    canvas.box(box, device_color(rank), zorder=3, gid=f"chip {rank}")
    canvas.label(box, str(rank), size) or canvas.label(box, str(rank), TINY)


def mesh(mesh: Mesh, axis: str | int | None = None, *, ax: Axes | None = None) -> Figure:
    """The devices of a mesh, and the groups that a collective joins along `axis`, or along each axis."""
    check_type("mesh", mesh, Mesh, "a tk.Mesh")
    dims = range(mesh.ndim) if axis is None else [mesh.dim(axis)]
    canvas = Canvas(ax)
    cell = Box(0, 0, 44, 34) if mesh.size <= 16 else Box(0, 0, max(28, text_width(str(mesh.size), 11) + 4), 21)
    cells = lay_out(canvas, mesh, 0, 0, cell)
    for rank, box in cells.items():
        draw_chip(canvas, box, rank, 11 if mesh.size <= 16 else BODY)
    if len(cells) < mesh.size:
        canvas.note(f"{len(cells)} of the {mesh.size:,} devices are shown.")
    room = max(canvas.right, 400)
    for dim in dims if mesh.size > 1 else ():
        _draw_groups(canvas, mesh, dim, room)
    if numbering := numbering_of(mesh):
        canvas.note(numbering, INK)
    return canvas.finish(
        f"A mesh of {counted(mesh.size, 'device')}", f"{mesh_name(mesh)}. Devices are numbered by rank."
    )


def _draw_groups(canvas: Canvas, mesh: Mesh, dim: int, room: float) -> None:
    size, stride = mesh.shape[dim], math.prod(mesh.shape[dim + 1 :])
    count, is_large = mesh.size // size, mesh.size > MAX_DEVICES
    heading = f"A collective over {shortened(mesh.axis_names[dim], 24)} runs in {counted(count, 'group')} of {size:,}"
    x, y = 0.0, canvas.text(0, canvas.bottom + 18, heading).bottom + 5
    chip = Box(0, 0, max(17, text_width(str(mesh.size - 1), SMALL) + 4), 14)
    members, pitch = elided(size, 5 if is_large else 16), chip.width + 5
    for index in elided(count, 4 if is_large else MAX_DEVICES):
        width = 10 if index is None else pitch * len(members) - 5
        if x and x + width > room:
            x, y = 0.0, y + chip.height + 6
        middle = y + chip.height / 2
        if index is None:
            canvas.text(x, middle, "…", SMALL)
        else:
            group = mesh.group(index // stride * stride * size + index % stride, dim)
            canvas.line([(x + 1, middle), (x + width - 1, middle)], INK, 1.4, gid=f"group {group}")
            for place, member in enumerate(members):
                box = chip._replace(x=x + place * pitch, y=y)
                if member is None:
                    canvas.label(canvas.box(box, "white", zorder=3), "…")
                else:
                    draw_chip(canvas, box, group[member])
        x += width + 16
