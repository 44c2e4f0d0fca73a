"""What a figure says, and whether it can be read."""

import itertools

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_hex


class _Recorder(RendererAgg):
    """Notes which texts a drawing reaches, and spares the time of painting them."""

    def __init__(self, figure):
        super().__init__(*figure.canvas.get_width_height(), figure.dpi)
        self.texts = {}

    def draw_text(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
        assert not ismath, f"{s!r} was parsed as mathtext"
        width, height, descent = self.get_text_width_height_descent(s, prop, False)
        box = (
            (x - height + descent, y - width, x + descent, y)
            if angle
            else (x, y - height + descent, x + width, y + descent)
        )
        self.texts[s, box] = prop.get_size()


def read(figure):
    """The figure's lines of text, after checking that none is cut off, overlapped or too small."""
    recorder = _Recorder(figure)
    figure.draw_without_rendering() if figure.get_layout_engine() else None
    figure.set_layout_engine("none")
    figure.draw(recorder)
    width, height = figure.canvas.get_width_height()
    for (text, (left, top, right, bottom)), size in recorder.texts.items():
        assert left >= -1 and top >= -1 and right <= width + 1 and bottom <= height + 1, f"{text!r} is cut off"
        assert size >= 4.5, f"{text!r} has {size:.1f} points"
    for (first, a), (second, b) in itertools.combinations(recorder.texts, 2):
        overlap = min(min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1]))
        assert overlap <= 1, f"{first!r} overlaps {second!r}"
    return [text for text, _ in recorder.texts]


def says(figure):
    return " ".join(read(figure))


def tagged(figure, gid):
    return [patch for ax in figure.axes for patch in ax.patches if patch.get_gid() == gid]


def area(patches):
    return float(np.sum([patch.get_width() * patch.get_height() for patch in patches]))


def fills(patches):
    return {to_hex(patch.get_facecolor()) for patch in patches}
