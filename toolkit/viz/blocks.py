"""Draws a tensor's blocks: all of them with their holders, or the one that a device holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.sharding import Spec
from toolkit.sharding.spec import split_bounds
from toolkit.viz.canvas import Box, Canvas, Key
from toolkit.viz.style import (
    INK,
    LIGHT_SLATE,
    LINE,
    MAX_DEVICES,
    MUTED,
    SLATE,
    SMALL,
    TINY,
    counted,
    device_color,
)

MAX_SHEETS, SHEETS_PER_ROW, MAX_CELL_LINES, MAX_BANDS = 16, 4, 16, 8
PARTIAL: dict[str, Any] = {"hatch": "....", "edge": "white", "width": 0}
Span = tuple[int, int]


def cuts(specs: Sequence[Spec], axis: int) -> list[Span]:
    """Start and stop of the stretches of an axis that no Spec cuts."""
    edges = {0, specs[0].shape[axis]}
    for spec in specs:
        counts = [spec.mesh.shape[dim] for dim in spec.splits[axis]]
        edges.update(start for start, _ in split_bounds(spec.shape[axis], counts))
    return list(itertools.pairwise(sorted(edges))) or [(0, 0)]


class View:
    """One way to lay a tensor flat, for some Specs of it.

    Two axes run down and across, the split ones by preference. Any further split axis gives a sheet for each piece.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        width: float,
        height: float,
        face: Sequence[int] | None = None,
        stretch: bool = False,
    ) -> None:
        self.shape = shape = specs[0].shape
        pieces = [cuts(specs, axis) for axis in range(len(shape))]
        face = face or sorted(sorted(range(len(shape)), key=lambda axis: (len(pieces[axis]), axis))[-2:])
        self.down, self.across = (None, None, *face)[-2:]
        self.sheet_axes = [axis for axis in range(len(shape)) if axis not in face and len(pieces[axis]) > 1]
        self.sheet_count = math.prod(len(pieces[axis]) for axis in self.sheet_axes)
        self.sheets = list(itertools.islice(itertools.product(*(pieces[a] for a in self.sheet_axes)), MAX_SHEETS))

        self.rows, self.columns = (1 if axis is None else shape[axis] for axis in (self.down, self.across))
        self._columns_of_sheets = min(len(self.sheets), SHEETS_PER_ROW)
        lines = -(-len(self.sheets) // SHEETS_PER_ROW)
        self._gap = min(width / 25, 10)
        width = (width + self._gap) / self._columns_of_sheets - self._gap
        height = (height + self._gap) / lines - self._gap
        if self.down is None:
            width, height = width if shape or stretch else min(width, 44), min(height, 26)
        elif len(self.sheets) == 1 and not stretch:
            aspect = min(max(self.columns / max(self.rows, 1), 0.75), 2.5)
            width, height = min(width, height * aspect), min(height, width / aspect)
        self._sheet = Box(0, 0, width, height)
        self.width = (width + self._gap) * self._columns_of_sheets - self._gap
        self.height = (height + self._gap) * lines - self._gap

    def frames(self, x: float, y: float) -> list[Box]:
        steps = (self._sheet.width + self._gap, self._sheet.height + self._gap)
        places = (divmod(index, SHEETS_PER_ROW) for index in range(len(self.sheets)))
        return [self._sheet._replace(x=x + column * steps[0], y=y + row * steps[1]) for row, column in places]

    def boxes(self, x: float, y: float, region: Sequence[slice]) -> Iterator[Box]:
        """Where a block lies, on each sheet that it reaches."""
        if any(part.start == part.stop for part in region):
            return
        (left, width), (top, height) = (self._shares(region, axis) for axis in (self.across, self.down))
        for frame, spans in zip(self.frames(x, y), self.sheets, strict=True):
            if all(region[a].start <= span[0] < region[a].stop for a, span in zip(self.sheet_axes, spans, strict=True)):
                yield frame.part(left, top, width, height)

    def _shares(self, region: Sequence[slice], axis: int | None) -> tuple[float, float]:
        if axis is None:
            return 0, 1
        return region[axis].start / self.shape[axis], (region[axis].stop - region[axis].start) / self.shape[axis]

    def draw_cell_lines(self, canvas: Canvas, frame: Box, color: str) -> None:
        if 1 < self.rows <= min(MAX_CELL_LINES, frame.height / 4):
            for y in np.linspace(frame.y, frame.bottom, self.rows + 1)[1:-1]:
                canvas.line([(frame.x, y), (frame.right, y)], color, 0.4)
        if 1 < self.columns <= min(MAX_CELL_LINES, frame.width / 4):
            for x in np.linspace(frame.x, frame.right, self.columns + 1)[1:-1]:
                canvas.line([(x, frame.y), (x, frame.bottom)], color, 0.4)


def holders(spec: Spec) -> dict[tuple[Span, ...], list[int]]:
    """The ranks that hold each block."""
    found: dict[tuple[Span, ...], list[int]] = {}
    for rank in range(spec.mesh.size):
        found.setdefault(tuple((part.start, part.stop) for part in spec.slices(rank)), []).append(rank)
    return found


def draw_whole(canvas: Canvas, view: View, spec: Spec, x: float, y: float) -> Box:
    """Every block in its holder's colour; one that several devices hold has a diagonal band for each."""
    is_large = spec.mesh.size > MAX_DEVICES
    for frame in view.frames(x, y):
        canvas.box(frame, LIGHT_SLATE, **PARTIAL if is_large and spec.partial else {})
        view.draw_cell_lines(canvas, frame, "#ffffff70")
        if is_large:
            _draw_cuts(canvas, view, spec, frame)
    if is_large:
        blocks = math.prod(spec.mesh.shape[dim] for dims in spec.splits for dim in dims)
        words = f"{counted(blocks, 'block')},\neach on\n{counted(spec.mesh.size // blocks, 'device')}"
        canvas.label(Box(x, y, view.width, view.height), words, backed=True)
    for spans, ranks in () if is_large else holders(spec).items():
        for box in view.boxes(x, y, [slice(*span) for span in spans]):
            _draw_bands(canvas, box, ranks[:: -(-len(ranks) // MAX_BANDS)])
            if spec.partial:
                canvas.box(box, **PARTIAL, gid="partial")
            canvas.box(box, edge=INK, width=0.7, zorder=3, gid="block")
            backed = len(ranks) > 1 or bool(spec.partial)
            for text, size, upright in itertools.product(_names(spec, ranks), (SMALL, TINY), (False, True)):
                if (not upright or len(text) > 2) and canvas.label(box, text, size, backed=backed, upright=upright):
                    break
    for frame in view.frames(x, y):
        canvas.box(frame, edge=INK, width=0.9, zorder=3)
    return Box(x, y, view.width, view.height)


def _draw_cuts(canvas: Canvas, view: View, spec: Spec, frame: Box) -> None:
    for axis, room in ((view.down, frame.height), (view.across, frame.width)):
        if axis is not None:
            spans = cuts([spec], axis)
            for start, _ in spans[:: math.ceil(2.5 * len(spans) / room)][1:]:  # as many as can be told apart
                share = start / spec.shape[axis]
                edge = frame.part(0, share, 1, 0) if axis == view.down else frame.part(share, 0, 0, 1)
                canvas.line([edge[:2], (edge.right, edge.bottom)], MUTED, 0.4)


def _draw_bands(canvas: Canvas, box: Box, ranks: Sequence[int]) -> None:
    canvas.box(box, device_color(ranks[0]), gid=f"device {ranks[0]}")
    for index, rank in enumerate(ranks[1:], 1):
        # What lies beyond a diagonal; later bands paint over earlier ones, and all end with equal areas.
        share = index / len(ranks)
        near, far = math.sqrt(2 * share), 1 - math.sqrt(2 - 2 * share)
        corners = [(near, 0), (1, 0), (1, 1), (0, 1), (0, near)] if share < 0.5 else [(1, far), (1, 1), (far, 1)]
        canvas.polygon([box.part(*corner, 0, 0)[:2] for corner in corners], device_color(rank), gid=f"device {rank}")


def _names(spec: Spec, ranks: Sequence[int]) -> list[str]:
    """Ways to name a block's holders, the fullest first: ``0+1, 2+3`` is two copies of a sum of two."""
    mesh = spec.mesh
    terms: dict[tuple[int, ...], list[str]] = {}
    for rank in ranks:
        place = tuple(at for dim, at in enumerate(mesh.coordinates(rank)) if dim not in spec.partial)
        terms.setdefault(place, []).append(str(rank))
    copies = ["+".join(each) if spec.reduce == "sum" else f"max({','.join(each)})" for each in terms.values()]
    if len(ranks) == mesh.size > 4 and not spec.partial:
        return [f"all {mesh.size}", "all"]
    names = (
        [", ".join(copies), ",".join(copies), "\n".join(copies)]
        if len(ranks) <= (8 if 1 < len(copies) < len(ranks) else 4)
        else []
    )
    if len(ranks) == 1:
        return names[:1]
    join = "+" if len(copies) == 1 and spec.reduce == "sum" else ","
    return [*names, f"{ranks[0]}{join}{ranks[1]}{join}…{join}{ranks[-1]}", f"{ranks[0]}{join}…"]


def draw_held(canvas: Canvas, view: View, spec: Spec, rank: int, x: float, y: float) -> list[Box]:
    """The outline of the tensor, with one device's block filled."""
    boxes = list(view.boxes(x, y, spec.slices(rank)))
    for frame in view.frames(x, y):
        canvas.box(frame, "white", LINE)
        if spec.mesh.size <= 16:
            view.draw_cell_lines(canvas, frame, "#1f293318")
    for box in boxes:
        canvas.box(box, device_color(rank), gid=f"held by {rank}")
        canvas.box(box, edge=INK, zorder=3)
        if spec.partial:
            canvas.box(box, **PARTIAL, gid="partial")
    return boxes


def draw_values(canvas: Canvas, box: Box, texts: np.ndarray, rank: int) -> None:
    """Write each element of a block into its cell, on a patch free of any hatching."""
    rows, columns = texts.shape
    for (row, column), text in np.ndenumerate(texts):
        cell = box.part(column / columns, row / rows, 1 / columns, 1 / rows)
        canvas.box(canvas.text(*cell.centre, str(text), SMALL - 0.5, "center"), device_color(rank), zorder=4)


def block_keys(specs: Sequence[Spec]) -> list[Key]:
    """The legend for `draw_whole`."""
    keys: list[Key] = [({"fill": device_color(0), "edge": INK}, "colour and number: the device that holds a block")]
    if specs[0].mesh.size > MAX_DEVICES:
        keys = [({"fill": LIGHT_SLATE, "edge": INK}, "blocks, on too many devices to colour")]
    elif any(len(ranks) > 1 for spec in specs for ranks in holders(spec).values()):
        keys.append((lambda canvas, box: _draw_bands(canvas, box, (0, 1)), "several devices hold it"))
    if reductions := {spec.reduce for spec in specs if spec.partial}:
        keys.append(
            (
                {**PARTIAL, "fill": SLATE},
                f"partial: the value is the {' or '.join(sorted(reductions))} of what they hold",
            )
        )
    return keys
