"""A tensor on a mesh: who holds which slice."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS
from toolkit.sharding import Partial, Shard, Spec
from toolkit.viz.blocks import MAX_SHEETS, View, block_keys, cuts, draw_held, draw_values, draw_whole
from toolkit.viz.canvas import Box, Canvas, text_width
from toolkit.viz.meshes import draw_chip, lay_out
from toolkit.viz.reading import mesh_name, numbering_of, spec_of
from toolkit.viz.style import INK, MAX_DEVICES, MUTED, SMALL, TINY, shortened

MAX_VALUES_PER_SIDE = 8


def tensor(value: Tensor | Spec, axes: Sequence[str] | None = None, *, ax: Axes | None = None) -> Figure:
    """The whole tensor coloured by holder, beside what each device holds. `axes` names the tensor's axes.

    A tensor of up to 8 by 8 on up to 8 devices also shows each device's values. Nothing is sent between devices.
    """
    spec = spec_of("value", value)
    names = axis_names(spec, axes)
    canvas = Canvas(ax)
    view = View([spec], *((170, 130) if spec.mesh.size <= 16 else (230, 190)))
    if len(view.sheets) > 1:
        view = View([spec], 130 * min(len(view.sheets), 4), 110 * -(-len(view.sheets) // 4))
    whole = draw_whole(canvas, view, spec, 0, 44)
    label_axes(canvas, view, spec, whole, names)
    canvas.text(0, 0, "the whole tensor", bold=True)

    if spec.mesh.size <= MAX_DEVICES:
        _draw_devices(canvas, spec, value)
    else:
        canvas.note(f"A device holds at most {list(spec.region(0)[1])}.", INK)
    if numbering := numbering_of(spec.mesh):
        canvas.note(numbering, INK)
    canvas.legend(block_keys([spec]))
    title, subtitle = shortened(str(spec), 70), _in_words(spec, names)
    if isinstance(value, Tensor):
        subtitle = f"{value.dtype}, device {value.device}. {subtitle}"
        if not spec.ndim and value._pieces and (number := value._values_to_show()) is not None:
            title = f"The scalar {np.array2string(number)}"
    return canvas.finish(title, subtitle)


def _draw_devices(canvas: Canvas, spec: Spec, value: Tensor | Spec) -> None:
    card, values = _card(spec, value)
    captions = spec.mesh.size <= 16
    caption = max(text_width(_index(spec, rank), TINY, mono=True) for rank in range(spec.mesh.size)) if captions else 0
    chip = Box(0, 0, max(15, text_width(str(spec.mesh.size - 1), TINY) + 3), 11)
    cell = Box(0, 0, max(card.width, chip.width + 4 + caption), card.height + 14)
    is_beside = canvas.right + cell.width * spec.mesh.size / (1, 1, *spec.mesh.shape)[-2] < 600 and captions
    x, y = (canvas.right + 30, 0.0) if is_beside else (canvas.left, canvas.bottom + 22)
    canvas.text(x, y, "what each device holds", bold=True)
    for rank, box in lay_out(canvas, spec.mesh, x, y + 16, cell, 700 - x).items():
        draw_chip(canvas, chip._replace(x=box.x, y=box.y), rank, TINY)
        if captions:
            canvas.text(box.x + chip.width + 3, box.y + chip.height / 2, _index(spec, rank), TINY, mono=True)
        for held in draw_held(canvas, card, spec, rank, box.x, box.y + 14):
            if values:
                draw_values(canvas, held, values[rank], rank)


def axis_names(spec: Spec, axes: Sequence[str] | None) -> list[str]:
    if axes is not None and (isinstance(axes, str) or len(axes) != spec.ndim):
        raise ValueError(f"axes: got {axes!r}, wanted a name for each axis of shape {spec.shape}")
    return [shortened(str(name), 16) for name in axes] if axes else [f"axis {axis}" for axis in range(spec.ndim)]


def label_axes(canvas: Canvas, view: View, spec: Spec, whole: Box, names: Sequence[str]) -> None:
    """Name the axes of a view, and number its cuts."""
    frames = view.frames(whole.x, whole.y)
    first = frames[0]
    if view.across is not None:
        for share, text in _edges(spec, view.across, first.width):
            canvas.text(first.x + share * first.width, first.y - 6, text, TINY, "center", MUTED)
        canvas.text(first.centre[0], first.y - 18, names[view.across], SMALL, "center", MUTED)
    if view.down is not None:
        left = first.x
        for share, text in _edges(spec, view.down, first.height):
            left = min(left, canvas.text(first.x - 5, first.y + share * first.height, text, TINY, "right", MUTED).x)
        canvas.text(left - 8, first.centre[1], names[view.down], SMALL, color=MUTED, upright=True)
    if view.sheet_axes:
        for frame, spans in zip(frames, view.sheets, strict=True):
            parts = (
                f"{names[axis]}: {start}:{stop}" for axis, (start, stop) in zip(view.sheet_axes, spans, strict=True)
            )
            canvas.label(Box(frame.x, frame.bottom + 1, frame.width, 9), ", ".join(parts), TINY, MUTED)
    if view.sheet_count > MAX_SHEETS:
        canvas.note(f"The first {MAX_SHEETS} of {view.sheet_count:,} sheets are shown.")


def _edges(spec: Spec, axis: int, room: float) -> list[tuple[float, str]]:
    """The cuts of an axis that there is room to number, as shares of its length."""
    length = spec.shape[axis]
    least = (text_width(str(length), TINY) + 6) / room
    edges = [(0.0, "0")]
    for start, _ in cuts([spec], axis)[1:]:
        if edges[-1][0] + least <= start / length <= 1 - least:
            edges.append((start / length, str(start)))
    return [*edges, (1.0, str(length))]


def _card(spec: Spec, value: Tensor | Spec) -> tuple[View, list[np.ndarray]]:
    """The view of one device's block, and each device's values if they are to be written there."""
    is_small = spec.ndim <= 2 and spec.mesh.size <= 8 and all(0 < size <= MAX_VALUES_PER_SIDE for size in spec.shape)
    if is_small and isinstance(value, Tensor) and value.device != "meta" and spec.mesh.comm == "local":
        rows, columns = (1, 1, *spec.shape)[-2:]
        form = "%.3g" if value.dtype in FLOATS else "%d"
        texts = [np.char.mod(form, np.atleast_2d(value.local(rank))) for rank in range(spec.mesh.size)]
        cell = max(18, *(text_width(str(text), SMALL - 0.5) + 6 for each in texts for text in each.flat))
        return View([spec], max(columns * cell, 34), rows * 14, stretch=True), texts
    sheets = min(len(View([spec], 1, 1).sheets), 4)
    width, height = (70, 50) if spec.mesh.size <= 16 else (34, 24)
    return View([spec], width * sheets**0.4, height), []


def _index(spec: Spec, rank: int) -> str:
    regions = zip(spec.slices(rank), spec.splits, strict=True)
    parts = [f"{part.start}:{part.stop}" if dims else ":" for part, dims in regions]
    if 0 in spec.region(rank)[1]:
        return "nothing"
    return f"[{', '.join(parts)}]" if any(spec.splits) else "a term" if spec.partial else "all"


def _in_words(spec: Spec, names: Sequence[str]) -> str:
    clauses = []
    for name, placement in zip(spec.mesh.axis_names, spec.placements, strict=True):
        if isinstance(placement, Shard):
            clauses.append(f"{name} splits {names[placement.axis]}")
        elif isinstance(placement, Partial):
            clauses.append(f"the {placement.reduce} over {name} is still to be taken")
        else:
            clauses.append(f"{name} holds copies")
    return f"On {mesh_name(spec.mesh)}" + (f": {'; '.join(clauses)}." if clauses else ".")
