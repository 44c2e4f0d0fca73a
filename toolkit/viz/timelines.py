"""A priced step, or a schedule, in time."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from toolkit.parallel.pipeline import Pipeline
from toolkit.parallel.schedules import Schedule
from toolkit.planner.pricing import Price, in_units
from toolkit.planner.timeline import COMPUTE, Part, Timeline
from toolkit.planner.training import KINDS
from toolkit.viz.figures import chart, chart_legend, figure_of
from toolkit.viz.style import INK, LIGHT_SLATE, MUTED, RED, SLATE, TINY, elided, shortened

COLORS = {"forward": SLATE, "backward": LIGHT_SLATE, "weights": "#dde3ea", "optimizer": INK, "communication": RED}
MAX_STAGES, WIDTH, PIXELS = 8, 10, 3000


def timeline(source: Any, *, ax: Axes | None = None) -> Figure:
    """A row for each pipeline stage's kernels, and under it one for each mesh axis's collectives. White is idle.

    `source` is a price or its timeline; or a `Pipeline` or a `Schedule`, in which a backward takes twice a forward.
    """
    found, title, unit = _read(source)
    shown = [stage for stage in elided(found.stages, MAX_STAGES + 1, kept=MAX_STAGES - 1) if stage is not None]
    bars: dict[tuple[int, str], dict[str, list[tuple[float, float]]]] = {
        (stage, COMPUTE): collections.defaultdict(list) for stage in shown
    }
    parts = [part for part in found.parts if part.stage in shown]
    for part in parts:
        for span in part.spans:
            bars.setdefault(span[2:4], collections.defaultdict(list))[span.kind].append(
                (part.start + span.start, part.start + span.end)
            )
        if not part.spans and part.kind:
            bars[part.stage, COMPUTE][part.kind].append((part.start, part.end))
    rows = sorted(bars, key=lambda row: (row[0], row[1] != COMPUTE, row[1]))
    tops, bottom = {}, 0.0
    for row in rows:
        tops[row] = bottom = bottom + 0.25 * (row[1] == COMPUTE)
        bottom += 1 if row[1] == COMPUTE else 0.5
    ax = chart(ax, title, unit, "", (WIDTH, 1.25 + 0.36 * bottom))
    for row in rows:
        for kind, spans in bars[row].items():
            place = (tops[row], 0.9 if row[1] == COMPUTE else 0.35)
            ax.broken_barh(
                _merged(spans, found.seconds / PIXELS),
                place,
                facecolor=COLORS[kind],
                linewidth=0,
                gid=kind,
                antialiased=True,
                snap=False,
            )
    for part in (part for part in parts if part.name and part.kind != "optimizer"):
        share, top = (part.end - part.start) / found.seconds, tops[part.stage, COMPUTE]
        if share > 0.004:
            ax.plot([part.end] * 2, [top, top + 0.9], color="white", lw=0.7, solid_capstyle="butt")
        label = part.name if share * WIDTH * 72 > 5.5 * len(part.name) + 2 else part.name[1:].partition(".")[0]
        if share * WIDTH * 72 > 5 * len(label) + 1:
            ink = "white" if part.kind == "forward" else INK
            ax.text((part.start + part.end) / 2, top + 0.47, label, size=TINY, color=ink, ha="center", va="center")
    names = [
        (f"stage {stage}" if found.stages > 1 else "kernels") if stream == COMPUTE else shortened(stream, 12)
        for stage, stream in rows
    ]
    ax.set_yticks([tops[row] + (0.45 if row[1] == COMPUTE else 0.18) for row in rows], names, parse_math=False)
    for tick, row in zip(ax.get_yticklabels(), rows, strict=True):
        tick.set_color(INK if row[1] == COMPUTE else MUTED)
    ax.set(xlim=(0, found.seconds or 1), ylim=(bottom + 0.1, 0))
    used = {kind for row in bars.values() for kind in row}
    chart_legend(
        ax,
        [(Patch(color=color), kind) for kind, color in COLORS.items() if kind in used]
        or [(Patch(color="white"), "nothing runs")],
    )
    return figure_of(ax)


def _read(source: Any) -> tuple[Timeline, str, str]:
    source = source.schedule if isinstance(source, Pipeline) else source
    if isinstance(source, Schedule):
        parts = [  # in a whole stage's passes, so that schedules with more chunks compare with those with fewer
            Part(start / source.chunks, end / source.chunks, stage, repr(action), KINDS[action.kind], ())
            for start, end, stage, action in source.order
        ]
        title = f"{shortened(source.name)}: the bubble is {source.bubble:.1%} of the work"
        return Timeline(parts[-1].end, len(source.stages), parts), title, "time, in a stage's forward passes"
    found = source.timeline if isinstance(source, Price) else source
    if not isinstance(found, Timeline):
        raise TypeError(f"source: got {type(source).__name__}, wanted a price, its timeline, a Pipeline or a Schedule")
    left_out = f"; the first {MAX_STAGES - 1} and the last of {found.stages} stages" * (found.stages > MAX_STAGES + 1)
    return found, f"An estimated {in_units(found.seconds, 's')}{left_out}", "seconds"


def _merged(spans: Iterable[tuple[float, float]], resolution: float) -> list[tuple[float, float]]:
    """Starts and lengths. Spans too close to tell apart become one, of their total length, so that the ink is true."""
    found: list[list[float]] = []
    for start, end in sorted(spans):
        if found and start - (found[-1][0] + found[-1][1]) < resolution:
            found[-1][1] += end - start
        else:
            found.append([start, end - start])
    return [(start, length) for start, length in found]
