"""The loss over a run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from toolkit.viz.figures import chart, chart_legend, figure_of
from toolkit.viz.reading import values_of
from toolkit.viz.style import DASHES, INK, LIGHT_SLATE, PAPER, RED, SLATE, shortened

SMOOTHED_FROM = 100


def loss_curve(losses: Sequence[Any], marks: Mapping[str, float] | None = None, *, ax: Axes | None = None) -> Figure:
    """The loss at each step, with a horizontal line for each of `marks`. A long run also gets a running mean."""
    values = np.array([values_of(loss) for loss in losses], np.float64)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"losses: got shape {values.shape}, wanted one number for each step, and at least one step")
    ax = chart(ax, "Training loss", "step", "loss")
    steps, is_long = np.arange(1, len(values) + 1), len(values) >= SMOOTHED_FROM
    style: dict[str, Any] = {"color": LIGHT_SLATE, "lw": 0.9} if is_long else {"color": SLATE, "marker": "."}
    entries: list[tuple[Any, str]] = [(ax.plot(steps, values, **style)[0], "each step")]
    if is_long:
        window = len(values) // 50 * 2 + 1
        means = np.convolve(values, np.ones(window) / window, "valid")
        (line,) = ax.plot(steps[window // 2 : -(window // 2)], means, color=SLATE, lw=1.8)
        entries.append((line, f"mean of {window} steps"))
    if (broken := steps[~np.isfinite(values)]).size:
        entries.append((ax.axvline(broken[0], color=RED, lw=1), f"not finite, first at step {broken[0]}"))
    for (name, value), dashes in zip((marks or {}).items(), itertools.cycle(DASHES)):
        line = ax.axhline(float(value), color=INK, lw=1, linestyle=dashes)
        entries.append((line, f"{shortened(str(name))}: {float(value):.3f}"))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color=PAPER)
    chart_legend(ax, entries, inside=True)
    return figure_of(ax)
