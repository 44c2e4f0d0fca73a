"""Pictures that follow their controls, and `interact`, which gives any picture some."""

from __future__ import annotations

import html
import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
from matplotlib.figure import Figure

from toolkit.viz.figures import CSS_DPI, png_of
from toolkit.viz.style import RED, shortened

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
SLIDER = {"continuous_update": False, "style": {"description_width": "initial"}}


class LivePictures(widgets.VBox):
    """A bad choice shows its error in `message`, in place of the `pictures`."""

    def __init__(self, drawers: Sequence[Callable[[], Any]]) -> None:
        super().__init__()
        self._draw_each, self.message = drawers, widgets.HTML()
        self.pictures = [widgets.Image(format="png", layout={"max_width": "100%"}) for _ in drawers]

    def _draw(self) -> None:
        pictures = [draw() for draw in self._draw_each]
        for picture in pictures:
            if not isinstance(picture, Figure):
                wanted = "a matplotlib figure, such as tk.viz.tensor or tk.viz.rule gives"
                raise TypeError(f"draw: it gave {type(picture).__name__}, wanted {wanted}")
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(picture)  # or the notebook would show it a second time, and keep every one
        # First all are rendered, so that they change together.
        rendered = [(png_of(picture), f"{round(picture.get_figwidth() * CSS_DPI)}px") for picture in pictures]
        for image, (png, width) in zip(self.pictures, rendered, strict=True):
            image.value, image.layout.width = png, width

    def _redraw(self, change: Any) -> None:
        try:
            self._draw()
            self.message.value = ""
        except Exception as error:  # a callback's would go to a log that nobody reads, and leave the old picture
            text = str(error) if isinstance(error, TypeError | ValueError) else repr(error)
            self.message.value = f'<span style="color:{RED}">{html.escape(text)}</span>'
        for image in self.pictures:
            image.layout.display = "none" if self.message.value else None

    _ipython_display_ = None  # ipywidgets 7 has one, which IPython would call in place of the method below

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        """Where widgets do not run, as on GitHub, the first picture stands in."""
        first = self.pictures[0]
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        data = {"text/plain": repr(self), WIDGET_VIEW: view, "image/png": bytes(first.value)}
        return data, {"image/png": {"width": int(first.layout.width.removesuffix("px"))}}


def interact(draw: Callable[..., Any], /, **choices: Iterable[Any]) -> widgets.Widget:
    """A panel that shows the picture ``draw(**chosen)``, with a control for each keyword's list of values.

    Numbers get a slider, and anything else a menu; a dict gives its values names. Each starts at `draw`'s default, or
    else at its first value. Unlike ipywidgets' own, the panel leaves its first picture in a saved notebook. Its
    `controls` are by name.
    """
    if not callable(draw):
        raise TypeError(f"draw: got {type(draw).__name__}, wanted a function that returns a picture")
    return _Interactive(draw, choices)


class _Interactive(LivePictures):
    def __init__(self, draw: Callable[..., Any], choices: dict[str, Iterable[Any]]) -> None:
        super().__init__([lambda: draw(**{name: self._chosen(name) for name in choices})])
        self._name, parameters = getattr(draw, "__name__", "draw"), inspect.signature(draw).parameters
        self._choices = choices
        self.controls = {name: _control(name, values, parameters.get(name)) for name, values in choices.items()}
        for control in self.controls.values():
            control.observe(self._redraw, "value")
        row = widgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self.children = (row, self.message, *self.pictures)
        self._draw()

    def _chosen(self, name: str) -> Any:
        values, choice = self._choices[name], self.controls[name].value
        return values[choice] if isinstance(values, Mapping) else choice

    def __repr__(self) -> str:
        return f"<interact({shortened(self._name)})>"


def _control(name: str, values: Iterable[Any], parameter: inspect.Parameter | None) -> widgets.Widget:
    # To ipywidgets, a tuple of numbers is the ends of a range.
    is_ends = isinstance(values, tuple) and len(values) in (2, 3) and all(map(_is_number, values))
    if isinstance(values, str) or not isinstance(values, Iterable) or is_ends or not (options := list(values)):
        raise TypeError(f"{name}: got {values!r}, wanted a list, a range or a dict of values to choose from")
    if any(map(_is_array, options)):
        raise TypeError(f"{name}: got arrays, which a menu cannot show; name them in a dict")
    meant = list(values.values()) if isinstance(values, Mapping) else options
    default = [index for index, each in enumerate(meant) if parameter and _same(each, parameter.default)]
    start = options[default[0] if default else 0]
    settings = {"options": [(str(each), each) for each in options], "value": start, "description": name}
    if all(map(_is_number, options)):
        return widgets.SelectionSlider(**settings, **SLIDER)
    return widgets.Dropdown(**settings, style=SLIDER["style"])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(getattr(value, "shape", ()))


def _same(a: Any, b: Any) -> bool:
    return a is b or (not _is_array(a) and not _is_array(b) and bool(a == b))
