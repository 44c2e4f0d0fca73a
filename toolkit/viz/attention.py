"""Attention: heads on devices, the tiles that the kernel visits, and the probabilities."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from toolkit import interrupts
from toolkit.core.arguments import check_integer, check_shape
from toolkit.core.tensor import Tensor
from toolkit.dtypes import float32
from toolkit.jit.target import emulated_target
from toolkit.ops.attention.op import causal_offset
from toolkit.sharding import Spec
from toolkit.viz.blocks import View, block_keys, cuts, draw_whole
from toolkit.viz.canvas import Box, Canvas, Key, text_width
from toolkit.viz.meshes import draw_chip
from toolkit.viz.reading import mesh_name, spec_of, values_of
from toolkit.viz.style import INK, LIGHT_SLATE, LINE, MUTED, SHADES, SLATE, SMALL, TINY, device_color, shortened
from toolkit.viz.tensors import label_axes

AXES = ("batch", "position", "head", "size")
SIDE, MAX_PIXELS, MAX_TILE_LINES, MAX_MAPS, MAX_LABELS = 220, 512, 64, 16, 32
SEGMENT_CHUNK = 32  # as in ops/attention/cuda_limits.py, which needs numba-cuda


class _Sight(NamedTuple):
    """What hides keys from queries, a mask apart."""

    queries: int
    keys: int
    offset: int | None
    window: int | None
    ids: tuple[np.ndarray, np.ndarray] | None

    def key_range(self, shard: int, first: int, stop: int) -> tuple[int, int]:
        """The keys that the kernel visits for these queries. It knows segments only by chunks."""
        end = self.keys if self.offset is None else min(max(stop + self.offset, 0), self.keys)
        start = 0 if self.window is None else max(first + (self.offset or 0) + 1 - self.window, 0)
        if self.ids is None:
            return start, end
        edges, chunks = np.arange(0, self.keys, SEGMENT_CHUNK), range(first - (first - shard) % SEGMENT_CHUNK, stop)
        lows, highs = np.minimum.reduceat(self.ids[1], edges), np.maximum.reduceat(self.ids[1], edges)
        owns = (self.ids[0][each : each + SEGMENT_CHUNK] for each in chunks[::SEGMENT_CHUNK])
        met = edges[np.any([(lows <= own.max()) & (highs >= own.min()) for own in owns], axis=0)]
        return (max(start, met[0]), min(end, met[-1] + SEGMENT_CHUNK)) if met.size else (0, 0)


def attention_heads(q: Tensor | Spec, k: Tensor | Spec | None = None, *, ax: Axes | None = None) -> Figure:
    """Which device has which heads and positions of q [batch, length, heads, size], and of k if it is given."""
    specs = {name: spec_of(name, value) for name, value in {"q": q, "k": k}.items() if value is not None}
    canvas, x = Canvas(ax), 0.0
    for name, spec in specs.items():
        check_shape(name, spec, *AXES)
        sheets = len(View([spec], 1, 1, face=(1, 2)).sheets)
        columns, rows = min(sheets, 4), -(-sheets // 4)
        view = View([spec], min(280 * columns, 600), 100 * rows, face=(1, 2), stretch=True)
        x, y = (0, canvas.bottom + 26) if x and columns > 1 else (x, 0)
        canvas.text(x, y, f"{name}  {spec}", SMALL, mono=True, bold=True)
        label_axes(canvas, view, spec, draw_whole(canvas, view, spec, x, y + 36), AXES)
        x = canvas.right + 50
    canvas.legend(block_keys(list(specs.values())))
    return canvas.finish("Heads on devices", f"On {mesh_name(specs['q'].mesh)}")


def attention_tiles(
    q: Tensor | Spec,
    k: Tensor | Spec | None = None,
    mask: Any = None,
    causal: bool | str = False,
    *,
    tile: tuple[int, int] | None = None,
    ax: Axes | None = None,
    window: int | None = None,
    segment_ids: Any = None,
) -> Figure:
    """For the first sequence and head: the scores that count, and the tiles that the forward CUDA kernel computes.

    The arguments are those of `tk.ops.attention`. `tile` is a warp's queries and the keys of a step; by default they
    are what the launcher chooses on compute capability 8.0, which needs numba-cuda.
    """
    spec = spec_of("q", q)
    key_spec = spec if k is None else spec_of("k", k)
    for name, each in (("q", spec), ("k", key_spec)):
        check_shape(name, each, *AXES)
        check_integer(f"{name}'s length", each.shape[1], least=1)
    queries, keys = spec.shape[1], key_spec.shape[1]
    offset = causal_offset(causal, queries, keys)
    if window is not None and offset is None and queries != keys:
        raise ValueError(f"causal: with a window, {queries} queries and {keys} keys, wanted True or 'last'")
    sight = _Sight(
        queries, keys, offset if window is None else offset or 0, window, _first_ids(segment_ids, queries, keys)
    )
    if window is not None:
        check_integer("window", window, least=1)
    if tile is not None and not (isinstance(tile, Sequence) and len(tile) == 2):
        raise TypeError(f"tile: got {tile!r}, wanted (queries, keys)")
    rows, columns = (check_integer("tile", each, least=1) for each in tile or _launchers_tile(q, spec))
    aspect = min(max(keys / queries, 0.4), 2.5)
    seen = Box(0, 0, SIDE * min(aspect, 1.2), SIDE * min(aspect, 1.2) / aspect)
    tiles = seen._replace(x=seen.right + 60)

    canvas = Canvas(ax)
    canvas.image(seen, np.array([to_rgb("white"), to_rgb(SLATE)])[_visible(sight, mask).astype(int)])
    visited = total = 0
    owners = {spec.region(rank)[0][1]: rank for rank in reversed(range(spec.mesh.size)) if spec.region(rank)[1][1]}
    is_fine = max(queries / rows, keys / columns) > MAX_TILE_LINES
    for shard, first, stop, start, end in _tile_rows(spec, sight, rows, columns):
        band, across = tiles.part(0, first / queries, 1, (stop - first) / queries), -(-keys // columns)
        color = device_color(owners.get(shard, 0))
        left = min(start * columns / keys, 1)
        canvas.box(band.part(left, 0, min(end * columns / keys, 1) - left, 1), color, gid="visited")
        visited, total = visited + end - start, total + across
        if not is_fine:
            canvas.line([band[:2], (band.right, band.y)], MUTED, 0.4)
    for start in () if is_fine else range(columns, keys, columns):
        canvas.line([tiles.part(start / keys, down, 0, 0)[:2] for down in (0, 1)], MUTED, 0.4)
    for start, stop in cuts([spec], 1) if spec.splits[1] else ():
        side = tiles.part(1, start / queries, 0, (stop - start) / queries)
        draw_chip(canvas, side._replace(x=side.x + 4, width=20), owners.get(start, 0))
    for box, heading in ((seen, "the mask"), (tiles, f"tiles of {rows} by {columns}")):
        _frame(canvas, box, heading, queries, keys)
    legend: list[Key] = [({"fill": SLATE}, "the query sees the key")]
    legend += [({"fill": device_color(0)}, "computed, in the device's colour")]
    canvas.legend([*legend, ({"fill": "white", "edge": LINE}, "hidden, or skipped")])
    if mask is not None:
        canvas.note("Causality, windows and segments skip tiles. A mask is applied to scores already computed.")
    return canvas.finish("Tiles visited and skipped", f"{visited:,} of {total:,} tiles of a head are computed")


def _launchers_tile(q: Any, spec: Spec) -> tuple[int, int]:
    try:
        with interrupts.deferred():
            from toolkit.ops.attention.cuda import choose_tiling
    except ImportError as error:
        raise ImportError("tile: without numba-cuda the kernel's is not known; give one, such as (16, 32)") from error
    target = emulated_target((8, 0))
    tiling, _ = choose_tiling(getattr(q, "dtype", float32), spec.shape[3], target, is_backward=False, is_plain=True)
    return tiling.warp_rows, tiling.step


def _first_ids(segment_ids: Any, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray] | None:
    if segment_ids is None:
        return None
    is_pair = isinstance(segment_ids, tuple | list) and len(segment_ids) == 2 and values_of(segment_ids[0]).ndim == 2
    found = [values_of(each) for each in (segment_ids if is_pair else [segment_ids] * 2)]
    for ids, length in zip(found, (queries, keys), strict=True):
        if ids.ndim != 2 or ids.shape[1] != length or not len(ids):
            raise ValueError(f"segment_ids: got shape {ids.shape}, wanted [batch, {length}]")
    return found[0][0], found[1][0]


def _tile_rows(spec: Spec, sight: _Sight, rows: int, columns: int) -> Iterator[tuple[int, ...]]:
    """Each warp's shard, its queries, and its first step and the end of its steps."""
    for shard, shard_stop in cuts([spec], 1):
        for first in range(shard, shard_stop, rows):
            stop = min(first + rows, shard_stop)
            start, end = sight.key_range(shard, first, stop)
            yield shard, first, stop, *((start // columns, -(-end // columns)) if start < end else (0, 0))


def _visible(sight: _Sight, mask: Any) -> np.ndarray:
    queries, keys, offset, window, ids = sight
    query, key = np.ix_(*(np.linspace(0, n - 1, min(n, MAX_PIXELS)).round().astype(int) for n in (queries, keys)))
    visible = key <= query + (keys if offset is None else offset)
    if window is not None:
        visible &= key > query + (offset or 0) - window
    if ids is not None:
        visible &= ids[0][query] == ids[1][key]
    if mask is None:
        return visible
    values = np.atleast_2d(values_of(mask))
    if values.shape[-2] not in (1, queries) or values.shape[-1] not in (1, keys):
        raise ValueError(f"mask: got shape {values.shape}, wanted one that broadcasts to [..., {queries}, {keys}]")
    values = np.broadcast_to(values[(0,) * (values.ndim - 2)], (queries, keys))[query, key]
    return visible & (values if values.dtype == bool else values.astype(float) > -100)  # exp(-100) is as good as 0


def _frame(canvas: Canvas, box: Box, heading: str, queries: int, keys: int) -> None:
    canvas.box(box, edge=INK, zorder=3)
    canvas.text(box.x, box.y - 10, heading, bold=True)
    for share, text in ((0, "0"), (0.5, "key"), (1, str(keys))):
        canvas.text(box.x + share * box.width, box.bottom + 8, text, SMALL, "center", MUTED)
    canvas.text(box.x - 4, box.y + 3, "0", SMALL, "right", MUTED)
    canvas.text(box.x - 4, box.bottom - 3, str(queries), SMALL, "right", MUTED)
    canvas.text(box.x - 9, box.centre[1], "query", SMALL, color=MUTED, upright=True)


def attention_maps(
    probabilities: Any,
    labels: Sequence[str] | None = None,
    heads: Sequence[int] | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Probabilities [heads, queries, keys], or the first of a batch of them. `labels` names the keys' tokens.

    It shows the `heads` that are listed, or else the first 16. A dict of [queries, keys] maps is titled by its keys.
    """
    titles = None
    if isinstance(probabilities, Mapping):
        titles, probabilities = list(probabilities), np.array([values_of(each) for each in probabilities.values()])
    values = values_of(probabilities).astype(float)
    if values.ndim not in ((3,) if titles else (2, 3, 4)) or not values.size:
        raise ValueError(f"probabilities: got shape {values.shape}, wanted [heads, queries, keys]")
    values = values[None] if values.ndim == 2 else values[0] if values.ndim == 4 else values
    count, queries, keys = values.shape
    shown = [check_integer("heads", head, 0, count - 1) for head in (range(count) if heads is None else heads)]
    if labels is not None and len(labels) != keys:
        raise ValueError(f"labels: got {len(labels)}, wanted one for each of the {keys} keys")
    names = [shortened(str(label), 12) for label in labels] if labels is not None and keys <= MAX_LABELS else []
    width = max(130, 9 * len(names))
    size, across = Box(0, 0, width, min(max(width * queries / keys, 9), 2 * width)), max(600 // width, 1)
    shown = shown[:MAX_MAPS]

    canvas = Canvas(ax)
    for place, head in enumerate(shown):
        row, column = divmod(place, across)
        box = size._replace(x=column * (size.width + 12), y=row * (size.height + 24))
        canvas.image(box, values[head])
        canvas.box(box, edge=LIGHT_SLATE)
        canvas.text(box.x, box.y - 8, shortened(str(titles[head]), width // 4) if titles else f"head {head}", SMALL)
        for index, name in enumerate(names[keys - queries :] if column == 0 and queries <= keys else ()):
            canvas.text(box.x - 3, box.y + (index + 0.5) * box.height / queries, name, TINY, "right")
        for index, name in enumerate(names if row == (len(shown) - 1) // across else ()):
            x, y = box.x + (index + 0.5) * box.width / keys, box.bottom + 3 + text_width(name, TINY) / 2
            canvas.text(x, y, name, TINY, upright=True)
    shares = {0.0: "probability 0", 0.25: "0.25", 0.5: "0.5", 1.0: "1"}
    canvas.legend([({"fill": to_hex(SHADES(share)), "edge": LINE}, text) for share, text in shares.items()])
    return canvas.finish("Attention maps", f"A row is a query, and a column a key. {len(shown)} of {count} heads.")
