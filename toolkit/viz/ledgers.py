"""The ledger as bars."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.comm.ledger import Ledger, layers_of
from toolkit.viz.canvas import Box, Canvas
from toolkit.viz.reading import check_type
from toolkit.viz.style import LIGHT_SLATE, MUTED, SLATE, SMALL, byte_size, counted, shortened

ROW, BAR, MAX_ROWS = 25, 230, 24


def ledger(log: Ledger, *, ax: Axes | None = None) -> Figure:
    """A bar for each kind of collective, in order of first use, with its bytes for one device and its reason."""
    check_type("log", log, Ledger, "what `with tk.ledger() as log` gives")
    grouped = log._groups()
    groups = {key: [entry.bytes_per_device for entry in entries] for key, entries in grouped.items()}
    largest = sorted(groups, key=lambda key: -sum(groups[key]))[:MAX_ROWS]
    canvas = Canvas(ax)
    for row, key in enumerate(key for key in groups if key in largest):
        (phase, op, collective, axis, reason), size, y = key, sum(groups[key]), row * ROW
        canvas.text(-8, y + 6, f"{collective.replace('_', '-')} over {shortened(axis, 16)}", align="right")
        who = f"{op} in {layers}" if (layers := layers_of(grouped[key])) not in ("", op) else op
        canvas.text(-8, y + 16.5, shortened(f"{who}: {reason}", 110), SMALL - 1, "right", MUTED)
        bar = Box(0, y + 3, max(BAR * size / max(sum(groups[largest[0]]), 1), 0.5), ROW - 9)
        canvas.box(bar, SLATE if phase == "forward" else LIGHT_SLATE, gid=phase)
        calls = f" in {len(groups[key]):,} calls" * (len(groups[key]) > 1)
        canvas.text(bar.right + 5, bar.centre[1], byte_size(size) + calls, SMALL)
    if groups:
        canvas.legend([({"fill": SLATE}, "forward"), ({"fill": LIGHT_SLATE}, "backward")])
    if len(groups) > MAX_ROWS:
        canvas.note(f"{counted(len(groups) - MAX_ROWS, 'smaller kind')} not shown.")
    summary = f"{counted(len(log.entries), 'collective')}; each device sends {byte_size(log.bytes_per_device)}"
    return canvas.finish("The ledger", summary)
