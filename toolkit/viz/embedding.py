"""The rows of an embedding table that some ids touch."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.core.arguments import check_shape
from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tensor import Tensor
from toolkit.sharding import Spec
from toolkit.viz.blocks import cuts
from toolkit.viz.canvas import Box, Canvas, text_width
from toolkit.viz.reading import mesh_name, spec_of, values_of
from toolkit.viz.style import INK, LINE, MAX_DEVICES, MUTED, PAPER, SLATE, SMALL, TINY, counted, device_color

WIDTH, HEIGHT, MAX_BARS = 560, 120, 256


def embedding_rows(ids: Any, table: Tensor | Spec, *, ax: Axes | None = None) -> Figure:
    """How often each row of a table is looked up, and on which device it lies. `ids` may be a sparse gradient."""
    spec = spec_of("table", table)
    check_shape("table", spec, "rows", "width")
    height = spec.shape[0]
    rows = values_of(ids.rows if isinstance(ids, SelectedRows) else ids).ravel()
    if not rows.size or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= height:
        came = f"{rows.dtype} from {rows.min()} to {rows.max()}" if rows.size else "none"
        raise ValueError(f"ids: got {came}, wanted whole numbers from 0 to {height - 1}")
    rows, touched = np.sort(rows).astype(np.int64), np.unique(rows).astype(np.int64)
    pieces = cuts([spec], 0)
    is_large = len(pieces) > MAX_DEVICES
    owners = {spec.region(rank)[0][0]: rank for rank in reversed(range(spec.mesh.size)) if spec.region(rank)[1][0]}
    pieces, run = [(0, height)] if is_large else pieces, -(-height // MAX_BARS)
    edges = [np.append(np.arange(start, stop, run), stop) for start, stop in pieces]
    counts = [np.diff(np.searchsorted(rows, each)) for each in edges]
    most = max(each.max() for each in counts)

    canvas, table_box = Canvas(ax), Box(0, HEIGHT + 5, WIDTH, 10)
    scale = _draw_scale(canvas, most, "lookups" if run == 1 else f"lookups in {run:,} rows")
    last_label = -np.inf
    for (start, stop), starts, tallies in zip(pieces, edges, counts, strict=True):
        color, span = SLATE if is_large else device_color(owners[start]), _span(table_box, start, stop, height)
        canvas.box(span, PAPER, MUTED, 0.4)
        for index in np.flatnonzero(tallies):
            strip, tall = _span(table_box, starts[index], starts[index + 1], height), scale(tallies[index])
            canvas.box(Box(strip.x, HEIGHT - tall, strip.width * 0.85, tall), color, gid="lookups")
            canvas.box(strip, INK if run == 1 else SLATE, gid="touched")
        owner = canvas.box(span._replace(y=span.bottom + 16, height=28), PAPER if is_large else color, "white")
        used = np.diff(np.searchsorted(touched, (start, stop)))[0]
        names = [f"device {owners[start]}\n{used:,} of {stop - start:,} rows", f"{owners[start]}\n{used:,} rows"]
        for text in [f"{spec.mesh.size:,} devices"] if is_large else [*names, str(owners[start])]:
            if (len(pieces) <= 32 and canvas.label(owner, text)) or canvas.label(
                owner, text, TINY, upright=text.isdigit()
            ):
                break
        if last_label + 8 < span.x - text_width(f"{start:,}", TINY) / 2 < WIDTH - 55:
            last_label = canvas.text(span.x, span.bottom + 7, f"{start:,}", TINY, "center", MUTED).right
    canvas.text(WIDTH, table_box.bottom + 7, f"{height:,}", TINY, "center", MUTED)
    canvas.text(-6, table_box.centre[1], "table", SMALL, "right", MUTED)
    some = "a row that is touched" if run == 1 else f"{run:,} rows, of which some are touched"
    keys = [({"fill": INK if run == 1 else SLATE}, some), ({"fill": PAPER, "edge": LINE}, "untouched")]
    canvas.legend(keys + [({"fill": device_color(0)}, "colour: the first device that holds the rows")] * (not is_large))
    summary = f"{counted(len(rows), 'id')} touch {len(touched):,} of {height:,} rows ({len(touched) / height:.1%})"
    return canvas.finish("The rows touched", f"{summary}. The table is {spec} on {mesh_name(spec.mesh)}.")


def _span(table: Box, start: int, stop: int, height: int) -> Box:
    return table.part(start / height, 0, (stop - start) / height, 1)


def _draw_scale(canvas: Canvas, most: int, name: str) -> Any:
    """Logarithmic where counts differ widely, as words' do. Returns the height of a count."""
    is_log = most > 30

    def scale(count: Any) -> float:
        return HEIGHT * (np.log(2 * count) / np.log(2 * most) if is_log else count / most)

    left = 0.0
    for tick in 10 ** np.arange(int(np.log10(most)) + 1) if is_log else range(0, most + 1, -(-most // 5)):
        canvas.line([(0, HEIGHT - scale(tick)), (WIDTH, HEIGHT - scale(tick))], PAPER, zorder=0)
        left = min(left, canvas.text(-6, HEIGHT - scale(tick), f"{tick:,}", SMALL, "right", MUTED).x)
    canvas.text(left - 9, HEIGHT / 2, name, SMALL, color=MUTED, upright=True)
    return scale
