"""A kernel profile: source lines with their counts, and the roofline."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from toolkit.core.arguments import check_integer
from toolkit.emulator.profiling import SECTOR_BYTES, Counts, Profile
from toolkit.planner.hardware import Hardware, as_hardware
from toolkit.viz.canvas import Box, Canvas, text_width
from toolkit.viz.figures import chart, chart_legend, figure_of
from toolkit.viz.reading import check_type
from toolkit.viz.style import DROPPED, INK, LIGHT_SLATE, MUTED, PAPER, SLATE, SMALL, TINY, counted, shortened

ROW, BAR, COLUMN = 13, 58, 108
_MARKERS = "osD^vP*X"


def check_profile(profile: Any) -> Profile:
    check_type("profile", profile, Profile, "a tk.emulator.Profile")
    if not profile.launches:
        raise ValueError("profile: got one of no launches; run kernels inside it, on the device 'emulator'")
    return profile


def _measures(counts: Counts) -> dict[str, tuple[int, float]]:
    """Each total, and the part of it that was needed."""
    return {
        "warp instructions": (counts.instructions, counts.instructions * counts.lane_use),
        "global sectors": (counts.sectors, min(counts.global_bytes / SECTOR_BYTES, counts.sectors)),
        "shared wavefronts": (counts.shared_wavefronts, counts.ideal_wavefronts),
    }


def profile(profile: Profile, lines: int = 24, *, ax: Axes | None = None) -> Figure:
    """The costliest source lines, in order, with their instructions and memory traffic, and how much of it is waste.

    For one kernel of several, pass ``profile.kernels[name]``.
    """
    measured = {line: _measures(counts) for line, counts in check_profile(profile).lines.items()}
    totals = {name: total for name, (total, _) in _measures(profile.counts).items() if total}
    shares = {line: max(measured[line][name][0] / totals[name] for name in totals) for line in measured}
    shown = sorted(sorted(shares, key=lambda line: -shares[line])[: check_integer("lines", lines, least=1)])
    most = {name: max(measured[line][name][0] for line in shown) for name in totals}
    sources = {line: linecache.getline(*line).rstrip() for line in shown}
    indent = min((len(text) - len(text.lstrip()) for text in sources.values() if text), default=0)
    sources = {line: shortened(text[indent:], 100) or "(no source)" for line, text in sources.items()}
    left = max(text_width(text, SMALL - 0.5, mono=True) for text in sources.values()) + 14

    canvas, y = Canvas(ax), 0.0
    for column, name in enumerate(totals):
        canvas.text(left + column * COLUMN, -ROW, name, SMALL, bold=True)
    for file, some in itertools.groupby(shown, key=lambda line: line.file):
        if Path(file).is_file() and "ipykernel" not in file:  # a notebook cell's file name means nothing
            y = canvas.text(0, y, "/".join(Path(file).parts[-2:]), SMALL, color=MUTED, bold=True).centre[1] + ROW
        for row, line in enumerate(some):
            if row % 2 == 0:
                canvas.box(Box(-26, y - ROW / 2, left + len(totals) * COLUMN + 26, ROW), PAPER, zorder=0)
            canvas.text(-7, y, str(line.line), TINY, "right", MUTED)
            canvas.text(0, y, sources[line], SMALL - 0.5, mono=True)
            for column, name in enumerate(totals):
                _draw_bar(canvas, Box(left + column * COLUMN, y - 4, BAR, 8), *measured[line][name], most[name])
            y += ROW
    canvas.legend(
        [({"fill": SLATE}, "needed"), (DROPPED, "wasted: idle lanes, unused bytes of sectors, bank conflicts")]
    )
    summary = ", ".join(f"{total:,} {name}" for name, total in totals.items())
    hidden = f" {counted(len(measured) - len(shown), 'cheaper line')} not shown." * (len(shown) < len(measured))
    return canvas.finish(shortened(", ".join(profile.kernels), 60), f"{summary}.{hidden}")


def _draw_bar(canvas: Canvas, room: Box, total: int, needed: float, most: int) -> None:
    if total:
        canvas.box(room.part(0, 0, needed / most, 1), SLATE, gid="needed")
        if total > needed:
            canvas.box(room.part(needed / most, 0, (total - needed) / most, 1), **DROPPED, gid="wasted")
        canvas.text(room.x + room.width * total / most + 3, room.centre[1], f"{total:,}", TINY)


def roofline(
    profiles: Profile | Mapping[str, Profile],
    hardware: Hardware | str = "a100",
    half: bool = False,
    *,
    ax: Axes | None = None,
) -> Figure:
    """The most FLOP/s that each kernel's counted FLOPs a byte allow, if no cache helps. Nothing is timed.

    It takes a profile, or up to eight by name. The limits are those of a `tk.Hardware`, or of "a100", "h100" or
    "t4"; with `half`, they are those for 16-bit tensor cores.
    """
    named = profiles if isinstance(profiles, Mapping) else check_profile(profiles).kernels
    counts = {str(name): check_profile(each).counts for name, each in named.items()}
    intensities = {name: c.flops / c.sector_bytes for name, c in counts.items() if c.flops and c.sectors}
    if not intensities:
        raise ValueError("profiles: got no kernel with both FLOPs and global traffic, wanted at least one")
    chip = as_hardware(hardware)
    peak_flops, bandwidth = chip.half_flops if half else chip.float_flops, chip.memory_bandwidth
    ridge = peak_flops / bandwidth
    busiest = sorted(intensities, key=lambda name: -counts[name].instructions)[: len(_MARKERS)]
    ax = chart(ax, "Roofline: limits, not timings", "FLOPs a byte of global traffic", "TFLOP/s at most", (7, 4))
    across = np.array([min(*intensities.values(), ridge) / 3, ridge, max(*intensities.values(), ridge) * 12])
    roof = np.minimum(across * bandwidth, peak_flops) / 1e12
    (line,) = ax.loglog(across, roof, color=SLATE, lw=1.8)
    ax.fill_between(across, roof, roof[0] / 2, color=LIGHT_SLATE, alpha=0.18, lw=0)
    entries: list[tuple[Any, str]] = [
        (line, f"{shortened(chip.name, 16)}: {bandwidth / 1e9:,.0f} GB/s, then {peak_flops / 1e12:g} TFLOP/s")
    ]
    for name, marker in zip((name for name in intensities if name in busiest), _MARKERS, strict=False):
        x = intensities[name]
        y = min(x * bandwidth, peak_flops) / 1e12
        ax.plot([x, x], [roof[0] / 2, y], color=LIGHT_SLATE, lw=0.8)
        (point,) = ax.plot(x, y, marker, color=INK, markerfacecolor="white", markersize=7, gid=name)
        entries.append((point, f"{shortened(name, 28)}: {x:.3g}, {'memory' if x < ridge else 'compute'}-bound"))
    ax.set(xlim=across[[0, -1]], ylim=(roof[0] / 2, roof[-1] * 2))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    chart_legend(ax, entries, inside=True)
    return figure_of(ax)
