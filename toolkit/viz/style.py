"""Colours and wording that all pictures share. Hues are for devices; everything else is slate, or red if it is lost."""

from __future__ import annotations

import re
from typing import Any

from matplotlib.colors import LinearSegmentedColormap, to_hex, to_rgb

INK, MUTED, LINE, PAPER = "#1f2933", "#616e7c", "#c3cbd4", "#f3f5f7"
SLATE, LIGHT_SLATE = "#4a5d75", "#a9b7c9"
RED, LIGHT_RED = "#b2182b", "#f9dfe0"
SHADES = LinearSegmentedColormap.from_list("slate", ["#ffffff", LIGHT_SLATE, SLATE, "#141c27"])
DROPPED: dict[str, Any] = {"fill": LIGHT_RED, "edge": RED, "width": 0.5}
DASHES = ((0, (5, 2)), (0, (1, 1.5)), (0, (6, 2, 1, 2)), (0, (10, 3)))

TITLE, BODY, SMALL, TINY = 12.0, 9.0, 8.0, 6.5
MAX_DEVICES = 64
"""Larger meshes are summarised."""

# Paul Tol's "light" scheme, which is made for colour-blind readers and for dark labels.
_HUES = ("#77aadd", "#ee8866", "#44bb99", "#eedd88", "#ffaabb", "#99ddff", "#bbcc33", "#aaaa00")
_LIGHTENING = (0.0, 0.35, -0.12, 0.18, -0.06, 0.42, -0.17, 0.26)


def device_color(rank: int) -> str:
    """The colour of a device in every picture. Each further eight devices repeat the hues in another shade."""
    lightening = _LIGHTENING[rank // len(_HUES) % len(_LIGHTENING)]
    return blend(_HUES[rank % len(_HUES)], "white" if lightening > 0 else "black", abs(lightening))


def blend(color: str, other: str, share: float) -> str:
    red, green, blue = (old + (new - old) * share for old, new in zip(to_rgb(color), to_rgb(other), strict=True))
    return to_hex((red, green, blue))


def byte_size(count: float) -> str:
    """Exact below 10,000, and then to three digits."""
    if count < 10_000:
        return f"{count:,.0f} B"
    units = ["kB", "MB", "GB", "TB", "PB"]
    while (count := count / 1000) >= 999.5 and len(units) > 1:
        units.pop(0)
    return f"{count:.3g} {units[0]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def shortened(text: str, most: int = 48) -> str:
    """One line of at most `most` characters, cut between words unless that would lose most of it."""
    text = " ".join(text.splitlines())
    if len(text) <= most:
        return text
    end = max(boundary.start() for boundary in re.finditer(r"^|\b", text) if boundary.start() < most)
    return text[: end if 2 * end >= most else most - 1] + "…"


def elided(count: int, most: int, kept: int | None = None) -> list[int | None]:
    """0 to count - 1; if those are more than `most`, the first `kept`, None for the gap, and the last."""
    return list(range(count)) if count <= most else [*range(most - 2 if kept is None else kept), None, count - 1]
