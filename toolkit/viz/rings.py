"""Ring attention, a step at a time."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.core.arguments import check_integer, check_shape
from toolkit.core.tensor import Tensor
from toolkit.ops.attention.context.layout import Chunk, Ring, steps
from toolkit.sharding import Spec
from toolkit.viz.attention import AXES
from toolkit.viz.canvas import Box, Canvas, Key
from toolkit.viz.meshes import draw_chip
from toolkit.viz.reading import spec_of
from toolkit.viz.style import INK, LINE, MUTED, SLATE, SMALL, TINY, blend, device_color

SIDE, BAR, MAX_RING = 240, 190, 16


def ring(
    q: Tensor | Spec,
    axis: str,
    step: int = 0,
    causal: bool = True,
    *,
    window: int | None = None,
    zigzag: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The scores that each device of a ring computes at a step, and its work so far, for up to 16 devices.

    `q`, `axis`, `causal` and `window` are as in `tk.ops.ring_attention`, and by default so is the layout; `zigzag`
    chooses it instead. At step s, device r has the keys of device r - s.
    """
    spec = spec_of("q", q)
    check_shape("q", spec, *AXES)
    devices = check_integer(f"the size of {axis!r}", spec.mesh.shape[spec.mesh.dim(axis)], 1, MAX_RING)
    window = None if window is None else check_integer("window", window, least=1)
    layout = Ring(check_integer("q's length", spec.shape[1], least=1), devices, bool(causal or window), window, False)
    layout = layout._replace(is_zigzag=layout.is_causal and not layout.has_short_window if zigzag is None else zigzag)
    step = check_integer("step", step, 0, devices - 1)
    work = [[_pairs(layout, rank, each) for each in range(devices)] for rank in range(devices)]

    canvas = Canvas(ax)
    _draw_scores(canvas, layout, step)
    _draw_work(canvas, work, step, Box(SIDE + 60, 0, BAR, min(24 * devices, SIDE)))
    keys: list[Key] = [({"fill": device_color(0)}, "computed at this step, in the device's colour")]
    canvas.legend([*keys, ({"fill": _faded(0)}, "at earlier steps"), ({"edge": LINE}, "still to come, or hidden")])
    if step not in steps(layout):
        canvas.note("No query sees these keys, so the ring leaves this step out.")
    slowest, total = sum(map(max, zip(*work, strict=True))), sum(map(sum, work))
    summary = (
        f"Each step waits for its slowest device, so the ring takes {slowest * devices / total:.2f} times the ideal."
    )
    return canvas.finish(f"Step {step} of a ring of {devices}, {'zigzag' if layout.is_zigzag else 'in order'}", summary)


def _pairs(layout: Ring, rank: int, step: int) -> int:
    return sum(layout.pairs(*block) for block in layout.blocks(rank, step))


def _faded(rank: int) -> str:
    return blend(device_color(rank), "white", 0.7)


def _seen(layout: Ring, queries: Chunk, keys: Chunk) -> list[tuple[float, float]]:
    """The outline of a block's visible scores, as (key, query)."""
    reach = layout.window or layout.length
    bends = [keys.first, keys.end, keys.first + reach, keys.end + reach]
    rows = sorted({queries.first, queries.end, *(row for row in bends if queries.first < row < queries.end)})

    def edge(key: int) -> int:
        return min(max(key, keys.first), keys.end)

    right = [(edge(row if layout.is_causal else keys.end), row) for row in rows]
    return [*right, *((edge(row - reach), row) for row in reversed(rows))]


def _draw_scores(canvas: Canvas, layout: Ring, step: int) -> None:
    scale = SIDE / layout.length
    for rank in range(layout.devices):
        for each in range(step + 1):
            color, when = (device_color(rank), "now") if each == step else (_faded(rank), "earlier")
            for block in layout.blocks(rank, each):
                outline = [(key * scale, query * scale) for key, query in _seen(layout, *block)]
                canvas.polygon(outline, color, gid=f"device {rank} {when}")
        for chunk in layout.chunks(rank):
            start, size = chunk.first * scale, chunk.length * scale
            draw_chip(canvas, Box(-18, start, 14, size), rank, TINY)
            draw_chip(canvas, Box(start, -16, size, 12), (rank + step) % layout.devices, TINY)
            canvas.line([(0, start), (SIDE, start)], LINE, 0.5)
            canvas.line([(start, 0), (start, SIDE)], LINE, 0.5)
    canvas.box(Box(0, 0, SIDE, SIDE), edge=INK, zorder=3)
    canvas.text(SIDE / 2, -25, "keys, by the device that has them now", SMALL, "center", MUTED)
    canvas.text(-27, SIDE / 2, "queries, by their device", SMALL, color=MUTED, upright=True)


def _draw_work(canvas: Canvas, work: list[list[int]], step: int, room: Box) -> None:
    """A bar for each device. A step starts when the slowest has finished the one before."""
    lengths = list(map(max, zip(*work, strict=True)))
    scale, height = room.width / sum(lengths), room.height / len(work)
    canvas.text(room.x - 18, -25, "time, in scores computed; gaps are waiting", SMALL, color=MUTED)
    for rank, own in enumerate(work):
        y = rank * height
        draw_chip(canvas, Box(room.x - 18, y + 1, 14, height - 2), rank, TINY)
        for each, pairs in enumerate(own):
            bar = Box(room.x + sum(lengths[:each]) * scale, y + 2, pairs * scale, height - 4)
            fill = "white" if each > step else device_color(rank) if each == step else _faded(rank)
            if pairs:
                canvas.box(bar, fill, SLATE if each == step else LINE, gid=f"work of {rank}")
        canvas.text(room.right + 6, y + height / 2, f"{sum(own):,}", TINY, color=MUTED)
