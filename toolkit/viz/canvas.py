"""A sheet for diagrams. It is laid out in points, y downwards, then scaled as a whole, text and all, to its axes."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Polygon, Rectangle
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from toolkit.viz.figures import Picture, check_axes, figure_of
from toolkit.viz.style import BODY, INK, LINE, MUTED, SHADES, SMALL, TITLE

POINTS_PER_INCH, MARGIN, LINE_HEIGHT = 72, 8, 1.3
MAX_ENLARGEMENT = 1.3
Point = tuple[float, float]


Key = tuple[Any, str]
"""A legend entry: the arguments of `Canvas.box`, or a function of the canvas and a box that draws; and its meaning."""


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    def part(self, left: float, top: float, width: float, height: float) -> Box:
        """A box inside this one, given in fractions of it."""
        return Box(self.x + left * self.width, self.y + top * self.height, width * self.width, height * self.height)

    def grown(self, by: float) -> Box:
        return Box(self.x - by, self.y - by, self.width + 2 * by, self.height + 2 * by)


def _font(size: float, bold: bool, mono: bool) -> FontProperties:
    # These two come with matplotlib, so a layout is the same everywhere.
    return FontProperties(
        family=["DejaVu Sans Mono" if mono else "DejaVu Sans"], weight=700 if bold else 400, size=size
    )


@functools.lru_cache(maxsize=4096)
def text_width(text: str, size: float = BODY, bold: bool = False, mono: bool = False) -> float:
    font = _font(size, bold, mono)
    widths = [text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.split("\n") if line]
    return max(widths, default=0) * 1.02


class _ScaledText(Text):
    """Text whose size is in the units of its axes."""

    size_on_sheet = BODY

    def _scaled(self) -> Any:
        scale = self.get_transform().get_matrix()[0, 0] * POINTS_PER_INCH / self.figure.dpi
        self.get_fontproperties().set_size(self.size_on_sheet * scale)
        return rc_context({"text.hinting": "none"})  # hinted text does not keep its proportions

    def draw(self, renderer: Any) -> None:
        with self._scaled():
            super().draw(renderer)

    def get_window_extent(self, *args: Any, **kwargs: Any) -> Any:
        with self._scaled():
            return super().get_window_extent(*args, **kwargs)


class Canvas:
    """Draw anywhere; `finish` adds the heading above it all and fits the figure, or the given axes, around it."""

    def __init__(self, ax: Axes | None) -> None:
        self.picture = Picture() if ax is None else None
        self.ax = check_axes(ax) if self.picture is None else self.picture.add_axes((0, 0, 1, 1))
        self.left = self.top = self.right = self.bottom = 0.0

    def _add(self, artist: Artist, points: Sequence[Point]) -> None:
        xs, ys = zip(*points, strict=True)
        self.left, self.right = min(self.left, *xs), max(self.right, *xs)
        self.top, self.bottom = min(self.top, *ys), max(self.bottom, *ys)
        self.ax.add_artist(artist)
        artist.set_in_layout(False)
        artist.set_clip_on(False)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        size: float = BODY,
        align: str = "left",
        color: str = INK,
        bold: bool = False,
        mono: bool = False,
        upright: bool = False,
    ) -> Box:
        """`y` is the middle of the text. `upright` text reads upwards and is centred on the point."""
        if not text:
            return Box(x, y, 0, 0)
        width, height = text_width(text, size, bold, mono), size * LINE_HEIGHT * (text.count("\n") + 1)
        box = Box(x - width * {"left": 0, "center": 0.5, "right": 1}[align], y - height / 2, width, height)
        if upright:
            box, align = Box(x - height / 2, y - width / 2, height, width), "center"
        font = _font(size, bold, mono)
        artist = _ScaledText(x, y, text, color=color, fontproperties=font, parse_math=False, usetex=False)
        artist.set(ha=align, va="center" if upright or "\n" in text else "center_baseline", rotation=90 * upright)
        artist.set_zorder(5)
        artist.size_on_sheet = size
        self._add(artist, [box[:2], (box.right, box.bottom)])
        return box

    def label(
        self, box: Box, text: str, size: float = SMALL, color: str = INK, backed: bool = False, upright: bool = False
    ) -> bool:
        """Write in the middle of a box if there is room, and say whether there was."""
        width, height = text_width(text, size), size * 1.15 * (text.count("\n") + 1)
        along, across = (box.height, box.width) if upright else (box.width, box.height)
        if width + 1 + 4 * backed > along or height + 2 * backed > across:
            return False
        written = self.text(*box.centre, text, size, "center", color, upright=upright)
        if backed:
            padded = written.grown(2)
            backing = (
                written._replace(y=padded.y, height=padded.height)
                if upright
                else written._replace(x=padded.x, width=padded.width)
            )
            self.box(backing, "#ffffffe0", zorder=4)
        return True

    def box(self, box: Box, fill: Any = "none", edge: str = "none", width: float = 0.6, **style: Any) -> Box:
        patch = Rectangle(box[:2], box.width, box.height, facecolor=fill, edgecolor=edge, linewidth=width, **style)
        self._add(patch, [box[:2], (box.right, box.bottom)])
        return box

    def polygon(self, points: Sequence[Point], fill: str, **style: Any) -> None:
        self._add(Polygon(points, facecolor=fill, linewidth=0, **style), points)

    def line(self, points: Sequence[Point], color: str = LINE, width: float = 0.7, **style: Any) -> None:
        xs, ys = zip(*points, strict=True)
        self._add(Line2D(xs, ys, color=color, linewidth=width, **style), points)

    def curve(self, start: Point, end: Point, color: str, width: float = 1, down: bool = False, **style: Any) -> None:
        """An S from one point to another, which leaves and arrives horizontally, or vertically if `down`."""
        even = np.linspace(0, 1, 24)
        eased = even * even * (3 - 2 * even)
        shares = np.stack([eased, even] if down else [even, eased], axis=1)
        self.line((start + shares * np.subtract(end, start)).tolist(), color, width, **style)

    def arrow(self, start: Point, end: Point, color: str = INK, width: float = 1.1) -> None:
        patch = FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=9, color=color, linewidth=width)
        self._add(patch, [start, end])

    def image(self, box: Box, values: np.ndarray, most: float = 1) -> None:
        """RGB values, or numbers shaded from white at 0 to dark at `most`."""
        extent = (box.x, box.right, box.bottom, box.y)
        image = AxesImage(self.ax, cmap=SHADES, interpolation="nearest", origin="upper", extent=extent)
        image.set_data(values)
        image.set_clim(0, most or 1)
        self._add(image, [box[:2], (box.right, box.bottom)])

    def legend(self, entries: Sequence[Key], gap: float = 14) -> None:
        """Keys under everything so far."""
        x, y, limit = self.left, self.bottom + gap, max(self.right, self.left + 380)
        for style, meaning in entries:
            if x > self.left and x + 17 + text_width(meaning, SMALL) > limit:
                x, y = self.left, y + 14
            if callable(style):
                style(self, Box(x, y - 4.5, 13, 9))
            else:
                self.box(Box(x, y - 4.5, 13, 9), **style)
            x = self.text(x + 17, y, meaning, SMALL).right + 12

    def note(self, text: str, color: str = MUTED) -> None:
        """A remark under everything so far."""
        text = self._wrapped(text, SMALL)
        self.text(
            self.left, self.bottom + 6 + SMALL * LINE_HEIGHT * (text.count("\n") + 1) / 2, text, SMALL, color=color
        )

    def _wrapped(self, text: str, size: float) -> str:
        return textwrap.fill(text, int(max(self.right - self.left, 380) / (0.54 * size)))

    def finish(self, title: str, subtitle: str = "") -> Figure:
        y, content_top, content_texts = self.top - 10, self.top, len(self.ax.texts)
        if subtitle:
            subtitle = self._wrapped(subtitle, BODY)
            y -= BODY * LINE_HEIGHT * (subtitle.count("\n") + 1) / 2
            y = self.text(self.left, y, subtitle, color=MUTED).y - 1
        self.text(self.left, y - TITLE * LINE_HEIGHT / 2, title, TITLE, bold=True)
        sheet = Box(self.left, self.top, self.right - self.left, self.bottom - self.top).grown(MARGIN)
        if self.picture is not None:
            self.picture.description = title
            self.picture.set_size_inches(sheet.width / POINTS_PER_INCH, sheet.height / POINTS_PER_INCH)
        else:  # a small diagram in large axes gets blank space, not huge letters
            room = self.ax.get_window_extent().width * POINTS_PER_INCH / figure_of(self.ax).dpi
            sheet = Box(sheet.x, content_top, max(sheet.width, room / MAX_ENLARGEMENT), sheet.bottom - content_top)
            for heading in self.ax.texts[content_texts:]:  # above the axes, in line with its neighbours' titles
                heading.set_in_layout(True)
        self.ax.set(xlim=(sheet.x, sheet.right), ylim=(sheet.bottom, sheet.y), xticks=[], yticks=[])
        self.ax.set_aspect("equal", adjustable="box", anchor="NW")
        self.ax.set_axis_off()
        return figure_of(self.ax)
