"""A reshard, step by step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.core.reshard import typed_steps
from toolkit.core.tensor import Tensor
from toolkit.dtypes import as_dtype
from toolkit.sharding import Spec
from toolkit.sharding.placements import Placement
from toolkit.sharding.reshard import Step
from toolkit.viz.blocks import View, block_keys, draw_held, draw_whole
from toolkit.viz.canvas import Box, Canvas
from toolkit.viz.meshes import draw_chip
from toolkit.viz.reading import mesh_name, spec_of
from toolkit.viz.style import MUTED, SLATE, SMALL, TINY, byte_size, device_color, shortened
from toolkit.viz.transfers import draw_matrix, pairwise_elements, shown_ranks

MAX_CARDS = 8
_MEANINGS = {
    "slice": "each keeps a part of its copy",
    "make_partial": "the copy will count only once",
    "all_gather": "each sends its slice to the others",
    "all_to_all": "each sends a different part to each",
    "all_reduce": "all end with the whole result",
    "reduce_scatter": "each ends with a slice of the result",
}


def step_name(step: Step) -> str:
    kind = step.kind.replace("_", "-" if step.kind != "make_partial" else " ")
    return f"{kind} over {shortened(step.source.mesh.axis_names[step.dim], 16)}"


def bytes_sent(source: Spec, target: Spec, dtype: np.dtype) -> dict[Step, int]:
    """The steps of a reshard, each with its bytes over the whole mesh, as the ledger counts them."""
    sent, given = {}, dtype
    for step, result in typed_steps(source, target, dtype, dtype):
        sent[step], given = step.bytes_sent(given.itemsize, result.itemsize), result
    return sent


def cost_in_words(steps: Iterable[tuple[Step, int]]) -> str:
    size = sum(-(-total // step.source.mesh.size) for step, total in steps)
    return f"each device sends {byte_size(size)}" if size else "nothing is sent"


def reshard(
    source: Tensor | Spec, target: Sequence[Placement] | Spec, *, dtype: Any = None, ax: Axes | None = None
) -> Figure:
    """The steps from one placement to another, with the bytes between devices. A Spec counts as float32 or `dtype`."""
    first = spec_of("source", source)
    last = target if isinstance(target, Spec) else Spec.from_placements(first.shape, first.mesh, target)
    dtype = as_dtype(getattr(source, "dtype", "float32") if dtype is None else dtype)
    steps = bytes_sent(first, last, dtype)
    states, mesh = [first, *(step.target for step in steps)], first.mesh
    has_cards = mesh.size <= MAX_CARDS
    view = View(states, *((130, 78) if has_cards else (200, 110)))
    card = View(states, 62 if mesh.size <= 4 else 42, 46)
    pitch, left = max(card.width, 30) + 9, 205 if has_cards else 225
    matrix = Box(0, 0, *((38 * mesh.size, 15 * mesh.size) if mesh.size <= 4 else (96, 80) if has_cards else (150, 150)))

    canvas, y = Canvas(ax), 0.0
    for spec, step in zip(states, [*steps, None], strict=True):
        canvas.text(0, y + 5, shortened(str(spec), 39 if has_cards else 60), SMALL, mono=True)
        bottom = draw_whole(canvas, view, spec, 0, y + 15).bottom
        for rank in range(mesh.size) if has_cards else ():
            draw_chip(canvas, Box(left + rank * pitch, y, card.width, 11), rank, TINY)
            draw_held(canvas, card, spec, rank, left + rank * pitch, y + 15)
        if step is None:
            break
        top, y = y, max(bottom + 66, y + matrix.height + 60)
        middle = (bottom + y) / 2
        canvas.arrow((10, bottom + 5), (10, y - 5))
        canvas.text(22, middle - 12, step_name(step), bold=True)
        canvas.text(22, middle, _MEANINGS[step.kind], SMALL, color=MUTED)
        canvas.text(22, middle + 12, cost_in_words([(step, steps[step])]), SMALL)
        ranks = shown_ranks(mesh, step.dim)
        sent = pairwise_elements(step, ranks) * (steps[step] / max(step.elements_sent, 1))
        for sender, receiver in np.argwhere(sent) if has_cards else ():
            start, end = (left + rank * pitch + card.width / 2 for rank in (sender, receiver))
            canvas.curve((start, top + 18 + card.height), (end, y - 3), device_color(sender), 1.7, True, gid="message")
        if sent.any():
            x = left + has_cards * mesh.size * pitch + 38
            draw_matrix(canvas, matrix._replace(x=x, y=middle - matrix.height / 2), sent, ranks, byte_size)
            canvas.text(
                x,
                middle + matrix.height / 2 + 8,
                f"darkest: {byte_size(sent.max())}" + "; device 0's group" * (len(ranks) < mesh.size),
                TINY,
                color=MUTED,
            )
    keys = block_keys(states)
    if has_cards and any(step.communicates for step in steps):
        keys.append((_draw_message_key, "a message, in its sender's colour"))
    canvas.legend(keys)
    summary = f"On {mesh_name(mesh)}, in {dtype}: {cost_in_words(steps.items())}."
    return canvas.finish(f"Reshard from {list(first.placements)} to {list(last.placements)}", summary)


def _draw_message_key(canvas: Canvas, box: Box) -> None:
    canvas.curve(box[:2], (box.right, box.bottom), SLATE, 1.7, True)
