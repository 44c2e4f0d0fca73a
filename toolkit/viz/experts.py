"""Each expert's load against its capacity."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from toolkit.viz.figures import chart, chart_legend, figure_of
from toolkit.viz.routing import is_routing, read_routing
from toolkit.viz.style import INK, LIGHT_RED, PAPER, RED, SLATE

MAX_EXPERT_LABELS, MAX_LAYER_LABELS = 24, 6
_KEPT: dict[str, Any] = {"facecolor": SLATE}
_DROPPED: dict[str, Any] = {"facecolor": LIGHT_RED, "edgecolor": RED, "hatch": "////", "linewidth": 0}


def expert_load(routing: Any, *, capacity: int | None = None, ax: Axes | None = None) -> Figure:
    """The tokens that each expert kept and dropped, against its capacity over all groups.

    `routing` is a `tk.nn.Routing` or what `moe_gate_dispatch` returns, or a list with one of those for each layer.
    `capacity` is only for results without padding, whose shapes do not tell it.
    """
    several = isinstance(routing, list | tuple) and len(routing) > 0 and not is_routing(routing)
    layers = [read_routing(each, capacity) for each in (routing if several else [routing])]
    dropped = sum(int(layer.dropped.sum()) for layer in layers)
    total = dropped + sum(int(layer.kept.sum()) for layer in layers)
    ax = chart(ax, "Load on each expert", "expert", "tokens")
    ticks: dict[float, str] = {}
    middles, start, limit = [], 0, None
    every = -(-sum(layer.experts for layer in layers) // MAX_EXPERT_LABELS)
    for layer in layers:
        places, kept = start + np.arange(layer.experts), layer.load(layer.kept)
        ax.bar(places, kept, 0.78, **_KEPT, gid="kept")
        for bar in ax.bar(places, layer.load(layer.dropped), 0.78, bottom=kept, **_DROPPED, gid="dropped"):
            bar.sticky_edges.y.clear()
        if layer.slots is not None:
            (limit,) = ax.plot([start - 0.5, places[-1] + 0.5], [layer.slots] * 2, color=INK, lw=1.1, ls=(0, (5, 2)))
        ticks.update({places[expert]: str(expert) for expert in range(0, max(layer.experts - every + 1, 1), every)})
        middles.append(places.mean())
        start += layer.experts + 1
    ax.set_xticks(list(ticks), list(ticks.values()))
    if len(layers) > 1:
        named = range(0, len(layers), -(-len(layers) // MAX_LAYER_LABELS))
        ax.xaxis.remove_overlapping_locs = False
        ax.set_xticks([middles[index] for index in named], [f"layer {index}" for index in named], minor=True)
        ax.tick_params(axis="x", which="minor", length=0, pad=19)
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color=PAPER)
    entries = [(Patch(**_KEPT), "kept"), (Patch(**_DROPPED), f"dropped: {dropped:,} of {total:,}")]
    chart_legend(ax, entries + ([(limit, "capacity, all groups together")] if limit else []))
    return figure_of(ax)
