"""Gate dispatch: from tokens to the experts' slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from toolkit.core.arguments import check_integer
from toolkit.viz.canvas import Box, Canvas, Key, text_width
from toolkit.viz.routing import Choices, read_routing
from toolkit.viz.style import (
    DROPPED,
    INK,
    LINE,
    MAX_DEVICES,
    MUTED,
    RED,
    SLATE,
    SMALL,
    TINY,
    counted,
    device_color,
    elided,
    shortened,
)

MAX_TOKENS_LISTED, MAX_EXPERTS, MAX_BOXES, ROOM = 32, 32, 600, 400
LEAST_LISTED_PITCH = 13  # room for two digits
EMPTY, FOLDED = -1, -2
_PADDING: dict[str, Any] = {"fill": "white", "edge": LINE}


def dispatch(
    routing: Any,
    labels: Sequence[str] | None = None,
    *,
    capacity: int | None = None,
    groups: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Which token fills which slot of which expert, which are dropped, and which slots are padding.

    `routing` and `capacity` are as in `expert_load`; `labels` names the tokens. A `Routing` knows its `groups`; give
    them with the results of `moe_gate_dispatch` to have the groups' tokens and slots marked off.
    """
    choices = read_routing(routing, capacity)
    count, k = choices.expert.shape
    if labels is not None and len(labels) != count:
        raise ValueError(f"labels: got {len(labels)}, wanted one for each of the {count} tokens")
    groups = check_integer("groups", getattr(routing, "groups", 1) if groups is None else groups, least=1)
    experts = elided(choices.experts, MAX_EXPERTS)
    queues = {expert: _queue(choices, expert) for expert in experts if expert is not None}
    slots, most_dropped = (max(len(queue[part]) for queue in queues.values()) for part in (0, 1))
    if choices.is_padded and slots % groups:
        raise ValueError(f"groups: got {groups}, wanted a divisor of an expert's {slots} slots")
    is_listed = 0 < count <= MAX_TOKENS_LISTED
    shown = [np.arange(slots)]
    if choices.is_padded and slots:
        folds = is_listed and (slots + most_dropped) * LEAST_LISTED_PITCH > ROOM
        shown = _shown_slots(np.array([held for held, _ in queues.values()]), groups, folds)
    columns = np.concatenate(shown)
    pitch = min(max(ROOM / max(len(columns) + most_dropped, 1), LEAST_LISTED_PITCH * is_listed), 22)
    height = max(count * 14 if is_listed else 0, len(experts) * 22)
    middles = {expert: (place + 0.5) * height / len(experts) for place, expert in enumerate(experts)}
    colors = _token_colors(choices)

    canvas = Canvas(ax)
    left = -text_width(f"expert {choices.experts - 1}", SMALL) - 10
    as_boxes = is_listed or (pitch >= 5 and (slots + most_dropped) * len(experts) <= MAX_BOXES)
    for expert, middle in middles.items():
        canvas.text(-6, middle, "…" if expert is None else f"expert {expert}", SMALL, "right")
        if expert is not None:
            draw, (held, dropped) = _draw_boxes if as_boxes else _draw_strip, queues[expert]
            held = np.where(columns == FOLDED, FOLDED, held[columns]) if choices.is_padded and slots else held
            draw(canvas, Box(0, middle - 8.5, pitch, 17), held, colors)
            draw(canvas, Box(len(columns) * pitch + 14, middle - 8.5, pitch, 17), dropped, None)
    _draw_headings(canvas, choices, Box(0, 0, len(columns) * pitch, height), list(map(len, shown)), most_dropped > 0)
    if is_listed:
        _draw_tokens(canvas, choices, labels, colors, middles, Box(left - 110, 0, 110, height))
    if is_listed and groups > 1:
        _draw_groups(canvas, count, groups, height)
    padding = choices.experts * slots - int(choices.kept.sum())
    canvas.legend(_keys(choices, is_listed) + [(_draw_fold, "more padding")] * (FOLDED in columns))
    if groups > 1 and count:
        canvas.note(_groups_in_words(count, groups))
    summary = f"{counted(count, 'token')}, top {k} of {counted(choices.experts, 'expert')}: "
    summary += f"{choices.kept.sum():,} choices kept, {choices.dropped.sum():,} dropped"
    return canvas.finish("Tokens to expert slots", summary + f", {counted(padding, 'slot')} padded" * choices.is_padded)


def _queue(choices: Choices, expert: int) -> tuple[np.ndarray, np.ndarray]:
    """The token in each of an expert's slots, and the tokens that it dropped."""
    mine = choices.expert == expert
    tokens, rows = np.nonzero(mine & choices.kept)[0], choices.row[mine & choices.kept]
    if choices.is_padded and choices.slots:
        held = np.full(choices.slots, EMPTY)
        held[rows - expert * choices.slots] = tokens
    else:
        held = tokens[np.argsort(rows)]
    return held, np.nonzero((mine & ~choices.kept).T)[1]


def _shown_slots(held: np.ndarray, groups: int, folds: bool) -> list[np.ndarray]:
    """For each group, the slots to draw. A long run that no expert fills is folded, which leaves room for numbers."""
    shown = []
    for slots in np.split(np.arange(held.shape[1]), groups):
        used = int((held[:, slots] != EMPTY).sum(axis=1).max())
        shown.append(np.append(slots[: used + 1], FOLDED) if folds and len(slots) > used + 3 else slots)
    return shown


def _groups_in_words(count: int, groups: int) -> str:
    size = -(-count // groups)
    filled = -(-count // size)
    words = f"A group is {counted(size, 'consecutive token')}, with slots of its own"
    words += f"; group {filled - 1} has {count % size}" * bool(count % size)
    return words + f". That leaves {counted(groups - filled, 'group')} with none" * (filled < groups) + "."


def _token_colors(choices: Choices) -> np.ndarray:
    """For each token, the colour of the lowest device that holds it; then white, for an empty slot."""
    colors, spec = np.ones((len(choices.expert) + 1, 3)), choices.tokens
    for rank in reversed(range(spec.mesh.size)):
        colors[spec.slices(rank)[0]] = to_rgb(device_color(rank))
    return colors


def _draw_boxes(canvas: Canvas, first: Box, tokens: np.ndarray, colors: np.ndarray | None) -> None:
    for place, token in enumerate(tokens):
        box = first._replace(x=first.x + place * first.width).grown(-0.8)
        if token == EMPTY:
            canvas.box(box, **_PADDING, gid="padding")
            continue
        if token == FOLDED:
            _draw_fold(canvas, box)
            continue
        if colors is None:
            canvas.box(box, **DROPPED, gid=f"dropped {token}")
        else:
            canvas.box(box, tuple(colors[token]), gid=f"slot {token}")
        canvas.label(box, str(token), SMALL if first.width > 16 else TINY, RED if colors is None else INK)


def _draw_fold(canvas: Canvas, box: Box) -> None:
    canvas.text(*box.centre, "…", TINY, "center", MUTED)


def _draw_strip(canvas: Canvas, first: Box, tokens: np.ndarray, colors: np.ndarray | None) -> None:
    strip = first._replace(width=first.width * len(tokens))
    if len(tokens) and colors is None:
        canvas.label(canvas.box(strip, **DROPPED), f"{len(tokens):,}", color=RED)
    elif len(tokens) and colors is not None:
        canvas.image(strip, colors[tokens][None])
        canvas.box(strip, edge=LINE)


def _draw_headings(canvas: Canvas, choices: Choices, slots: Box, columns: list[int], has_drops: bool) -> None:
    """`columns` has the number drawn for each group."""
    heading, groups, y = "rows of y", len(columns), -9
    if choices.is_padded and choices.slots:
        heading = counted(choices.slots // groups, "slot") + f" for each of {groups} groups" * (groups > 1)
        edges = np.cumsum([0, *columns]) * slots.width / sum(columns)
        for group in range(groups if 1 < groups <= MAX_DEVICES else 0):
            above, y = Box(edges[group], -13, edges[group + 1] - edges[group], 11), -21
            if not canvas.label(above, f"group {group}", TINY, MUTED):
                canvas.label(above, str(group), TINY, MUTED)
            if group:
                canvas.line([above[:2], (above.x, slots.bottom)], INK, 0.7, linestyle=(0, (1, 2)))
        canvas.line([(slots.right + 7, 0), (slots.right + 7, slots.bottom)], INK, 1.1, linestyle=(0, (5, 2)))
    canvas.text(max(slots.right, 0), y, heading, SMALL, "right", MUTED)
    if has_drops:
        canvas.text(slots.right + 14, -9, "over capacity", SMALL, color=RED)


def _draw_tokens(
    canvas: Canvas, choices: Choices, labels: Any, colors: np.ndarray, middles: dict[Any, float], gap: Box
) -> None:
    count, strongest = len(choices.expert), max(np.nan_to_num(np.abs(choices.weight)).max(), 1e-30)
    canvas.text(gap.x, -9, "token", SMALL, "right", MUTED)
    for token in range(count):
        middle = (token + 0.5) * gap.height / count
        canvas.label(canvas.box(Box(gap.x - 20, middle - 6, 20, 12), tuple(colors[token])), str(token))
        if labels is not None:
            canvas.text(gap.x - 25, middle, shortened(str(labels[token]), 16), SMALL, "right")
        for expert, weight, kept in zip(choices.expert[token], choices.weight[token], choices.kept[token], strict=True):
            if expert in middles:
                width = 0.4 + 1.8 * np.nan_to_num(abs(float(weight)) / float(strongest))
                _draw_choice(canvas, (gap.x, middle), (gap.right, middles[expert]), width if kept else None)


def _draw_groups(canvas: Canvas, count: int, groups: int, height: float) -> None:
    """A bracket beside each group's tokens."""
    size, x = -(-count // groups), canvas.left - 8
    for group, first in enumerate(range(0, count, size)):
        top, bottom = first * height / count + 2, min(first + size, count) * height / count - 2
        canvas.line([(x + 4, top), (x, top), (x, bottom), (x + 4, bottom)], INK, gid=f"group {group}")
        canvas.text(x - 4, (top + bottom) / 2, f"group {group}", SMALL, "right", MUTED)


def _draw_choice(canvas: Canvas, start: Any, end: Any, width: float | None) -> None:
    if width is None:
        canvas.curve(start, end, RED, 0.8, linestyle=(0, (2, 2)))
    else:
        canvas.curve(start, end, SLATE, width, alpha=0.65)


def _keys(choices: Choices, is_listed: bool) -> list[Key]:
    def choice(width: float | None) -> Any:
        return lambda canvas, box: _draw_choice(canvas, (box.x, box.bottom), (box.right, box.y), width)

    spec = choices.tokens
    firsts = [rank for rank in range(spec.mesh.size) if spec.owner(rank) == rank]
    keys: list[Key] = [({"fill": device_color(0)}, "a token" + ", in its device's colour" * (len(firsts) > 1))]
    if 1 < len(firsts) <= 8:
        keys = [({"fill": device_color(rank)}, f"from device {rank}") for rank in firsts]
    keys += [(_PADDING, "padding")] * choices.is_padded + [(DROPPED, "dropped")]
    return keys + [(choice(1.8), "choice, as wide as its weight"), (choice(None), "dropped choice")] * is_listed
