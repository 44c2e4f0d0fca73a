"""Which device holds what, for a whole model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.core.tensor import Tensor
from toolkit.nn.module import Module
from toolkit.sharding import Mesh, Replicate, Spec
from toolkit.sharding.mesh import ONE_DEVICE
from toolkit.sharding.spec import replicated
from toolkit.viz.blocks import PARTIAL
from toolkit.viz.canvas import Box, Canvas, text_width
from toolkit.viz.reading import check_type, mesh_name
from toolkit.viz.style import (
    INK,
    LIGHT_SLATE,
    LINE,
    MAX_DEVICES,
    MUTED,
    PAPER,
    SMALL,
    TINY,
    blend,
    byte_size,
    counted,
    device_color,
    elided,
    shortened,
)

ROW, MAX_ROWS = 19, 48
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def holdings(tensors: Module | Mapping[str, Tensor], *, ax: Axes | None = None) -> Figure:
    """A row for each of a module's parameters, or of a dict's tensors, and a column for each device.

    Rows whose names differ only in a number, such as ``blocks.0`` and ``blocks.1``, are folded if placed alike.
    """
    named = _named(tensors)
    mesh = next((value.mesh.whole for value in named.values() if value.mesh), ONE_DEVICE)
    specs = {name: _on_mesh(name, value, mesh) for name, value in named.items()}
    rows = _folded(specs)
    ranks = elided(mesh.size, MAX_DEVICES, kept=7)
    pitch = min(max(400 / len(ranks), 12), 54)
    name_right = -max(64, *(text_width(str(spec), SMALL, mono=True) for _, spec in rows[:MAX_ROWS])) - 22

    canvas = Canvas(ax)
    canvas.text(name_right, -ROW / 2, "tensor", SMALL, "right", MUTED)
    canvas.text(name_right + 10, -ROW / 2, "shape / split by", SMALL, color=MUTED)
    canvas.text(len(ranks) * pitch + 6, -ROW / 2, "stored", SMALL, color=MUTED)
    cells = [Box(column * pitch, 0, pitch * 0.88, ROW - 5) for column in range(len(ranks))]
    for cell, rank in zip(cells, ranks, strict=True):
        _heading(canvas, cell._replace(y=2.5 - ROW), rank)
    for index, (name, spec) in enumerate(rows[:MAX_ROWS]):
        middle, copies = (index + 0.5) * ROW + 3, _copies(spec)
        is_copy = copies == mesh.size > 1
        canvas.text(name_right, middle, shortened(name), SMALL, "right", MUTED if is_copy else INK)
        canvas.text(name_right + 10, middle, str(spec), SMALL, color=MUTED if is_copy else INK, mono=True)
        for cell, rank in zip(cells, ranks, strict=True):
            if rank is not None:
                _slice(canvas, cell._replace(y=middle - cell.height / 2), spec, rank, is_copy)
        stored = "replicated" if is_copy else "once" if copies == 1 else f"{copies:,} times"
        canvas.text(len(ranks) * pitch + 6, middle, stored, SMALL, color=MUTED if is_copy else INK)
    if len(rows) > MAX_ROWS:
        canvas.note(f"… and {counted(len(rows) - MAX_ROWS, 'more row')}")
    keys = [({"fill": LIGHT_SLATE}, "in its colour: a device's slice"), ({"fill": "white", "edge": LINE}, "not held")]
    keys.append(({"fill": blend(LIGHT_SLATE, "white", 0.7)}, "pale: a full copy on every device"))
    if mesh.size > 1:
        canvas.legend(
            keys + [({**PARTIAL, "fill": LIGHT_SLATE}, "partial")] * any(spec.partial for spec in specs.values())
        )

    whole = sum(value.size * value.dtype.itemsize for value in named.values())
    first = sum(
        math.prod(specs[name].region(0)[1]) * value.dtype.itemsize
        for name, value in named.items()
        if _holds(specs[name], 0)
    )
    summary = f"{mesh_name(mesh)}: device 0 holds {byte_size(first)} of {byte_size(whole)}"
    return canvas.finish("Which device holds what", summary)


def _named(tensors: Any) -> dict[str, Tensor]:
    named = dict(tensors.named_parameters()) if isinstance(tensors, Module) else tensors
    check_type("tensors", named, Mapping, "a tk.nn.Module or a dict of tensors")
    if not named:
        raise ValueError("tensors: got none, wanted at least one")
    for name, value in named.items():
        check_type(f"tensors[{name!r}]", value, Tensor, "a Tensor")
    return {str(name): value for name, value in named.items()}


def _on_mesh(name: str, value: Tensor, mesh: Mesh) -> Spec:
    if value.mesh and value.mesh.whole != mesh:
        raise ValueError(f"tensors: got {name} on {value.mesh} and others on {mesh}, wanted one mesh")
    return value.spec if value.mesh else replicated(value.shape, mesh)


def _folded(specs: Mapping[str, Spec]) -> list[tuple[str, Spec]]:
    groups: dict[tuple[tuple[str, ...], Spec], list[str]] = {}
    for name, spec in specs.items():
        groups.setdefault((tuple(_INDEX.split(name, maxsplit=1)), spec), []).append(name)
    rows = []
    for (parts, spec), names in groups.items():
        numbers = [int(found[0]) for name in names if (found := _INDEX.search(name))]
        is_run = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[-1] + 1))
        rows.append(((f"{numbers[0]}-{numbers[-1]}" if is_run else ",".join(map(str, numbers))).join(parts), spec))
    return rows


def _copies(spec: Spec) -> int:
    return math.prod(size for size, each in zip(spec.mesh.shape, spec.placements, strict=True) if each == Replicate())


def _heading(canvas: Canvas, cell: Box, rank: int | None) -> None:
    canvas.box(cell, PAPER if rank is None else device_color(rank))
    for text, size in [("…", SMALL)] if rank is None else [(f"device {rank}", SMALL), (str(rank), TINY)]:
        if canvas.label(cell, text, size):
            break


def _holds(spec: Spec, rank: int) -> bool:
    """False of a device on another pipeline stage."""
    return spec.mesh.stage_axis is None or spec.mesh.whole.members[rank] in spec.mesh.members


def _slice(canvas: Canvas, cell: Box, spec: Spec, rank: int, is_copy: bool) -> None:
    """The cell is the whole tensor. Its last split axis runs across, and any earlier ones run down, nested."""
    if not _holds(spec, rank):
        canvas.box(cell, edge=LINE)
        return
    offsets, sizes = spec.region(spec.mesh.nearest(spec.mesh.whole, rank))
    split = [axis for axis in range(spec.ndim) if spec.splits[axis] and spec.shape[axis]]
    held = cell
    for axis in split:
        start, share = offsets[axis] / spec.shape[axis], sizes[axis] / spec.shape[axis]
        held = held.part(start, 0, share, 1) if axis == split[-1] else held.part(0, start, 1, share)
    color = blend(device_color(rank), "white", 0.7 * is_copy)
    canvas.box(held, color, gid=f"device {rank}", **(PARTIAL if spec.partial else {}))
    if not is_copy:
        canvas.box(cell, edge=LINE)
