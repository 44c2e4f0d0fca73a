"""Figures that pyplot knows nothing of, so that they need no screen and a notebook shows them once."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from toolkit.core.arguments import check_integer
from toolkit.viz.style import BODY, INK, LINE, MUTED, SMALL, TITLE

NOTEBOOK_DPI, CSS_DPI = 150, 96


class Picture(Figure):
    """A matplotlib figure that shows itself in a notebook."""

    description = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"facecolor": "white", **kwargs})
        FigureCanvasAgg(self)

    def png(self) -> bytes:
        return png_of(self)

    @property
    def css_width(self) -> int:
        return round(self.get_figwidth() * CSS_DPI)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": self.css_width}

    def __repr__(self) -> str:
        return f"<Picture: {self.description}>" if self.description else "<Picture>"


def png_of(figure: Figure) -> bytes:
    """In 256 colours, which makes a saved notebook a third of the size."""
    full, reduced = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=NOTEBOOK_DPI, pil_kwargs={"compress_level": 0})
    Image.open(full).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(reduced, "png")
    return reduced.getvalue()


def panels(rows: int = 1, columns: int = 2, size: tuple[float, float] | None = None) -> tuple[Figure, Any]:
    """A figure and its axes, to pass as `ax=`. Unlike pyplot's, it shows only as a cell's last expression."""
    rows, columns = check_integer("rows", rows, least=1), check_integer("columns", columns, least=1)
    figure = Picture(figsize=size or (min(5.5 * columns, 11), 3.4 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns)


def check_axes(ax: Any) -> Axes:
    if not isinstance(ax, Axes):
        raise TypeError(f"ax: got {type(ax).__name__}, wanted one matplotlib Axes or None")
    return ax


def figure_of(ax: Axes) -> Figure:
    return ax.figure.figure  # the second step leaves a subfigure


def chart(ax: Axes | None, title: str, x_label: str, y_label: str, size: tuple[float, float] = (7, 3.4)) -> Axes:
    """Axes with quiet lines, and room under the title for `chart_legend`."""
    if ax is None:
        figure = Picture(figsize=size, layout="constrained")
        figure.description, ax = title, figure.subplots()
    check_axes(ax).set_title(title, loc="left", size=TITLE, weight="bold", color=INK, pad=22, parse_math=False)
    ax.set_xlabel(x_label, size=BODY, color=MUTED, parse_math=False)
    ax.set_ylabel(y_label, size=BODY, color=MUTED, parse_math=False)
    ax.tick_params(which="both", labelsize=SMALL, labelcolor=INK, color=LINE)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(LINE)
    ax.set_axisbelow(True)
    return ax


def chart_legend(ax: Axes, entries: Sequence[tuple[Any, str]], inside: bool = False) -> None:
    """A row of keys between the title and the plot, or a column of them inside it."""
    above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": len(entries), "borderaxespad": 0.2}
    place: dict[str, Any] = {"loc": "best"} if inside else {**above, "borderpad": 0.2, "columnspacing": 1.2}
    handles = [handle for handle, _ in entries]
    legend = ax.legend(handles, ["-"] * len(entries), fontsize=SMALL, frameon=inside, edgecolor="none", **place)
    # Set afterwards, since a legend would hide a label that starts with "_".
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False, color=INK)
