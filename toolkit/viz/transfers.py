"""What each device sends to each other one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from toolkit.comm.ledger import Entry, Ledger
from toolkit.sharding import Mesh
from toolkit.sharding.reshard import Step
from toolkit.sharding.spec import piece_bounds
from toolkit.viz.canvas import Box, Canvas
from toolkit.viz.meshes import draw_chip
from toolkit.viz.reading import mesh_name
from toolkit.viz.routing import Choices, is_routing, read_routing
from toolkit.viz.style import INK, LINE, MAX_DEVICES, MUTED, SHADES, SMALL, TINY, byte_size, counted


def shown_ranks(mesh: Mesh, dim: int) -> Sequence[int]:
    """Every rank, or on a large mesh the first few of device 0's group."""
    return range(mesh.size) if mesh.size <= MAX_DEVICES else mesh.group(0, dim)[:16]


def pairwise_elements(step: Step, ranks: Sequence[int]) -> np.ndarray:
    """The elements from each rank to each other, if they are sent directly. They add up to what the ledger counts."""
    sent = np.zeros((len(ranks), len(ranks)))
    places = {rank: place for place, rank in enumerate(ranks)}
    wanted = {rank: step.target.slices(rank) for rank in ranks}
    for sender in ranks if step.communicates else ():
        held, group = step.source.slices(sender), step.source.mesh.group(sender, step.dim)
        for receiver in (rank for rank in group if rank in places and rank != sender):
            pairs = zip(held, wanted[receiver], strict=True)
            shared = math.prod(max(min(old.stop, new.stop) - max(old.start, new.start), 0) for old, new in pairs)
            # An all-reduce is a reduce-scatter and an all-gather, each of one part in `len(group)`.
            sent[places[sender], places[receiver]] = shared * (2 / len(group) if step.kind == "all_reduce" else 1)
    return sent


def draw_matrix(
    canvas: Canvas, box: Box, amounts: np.ndarray, ranks: Sequence[int], write: Callable[[float], str]
) -> None:
    """Senders down, receivers across, and darker for more."""
    count, most = len(ranks), amounts.max()
    canvas.image(box, amounts, most * 1.6)
    canvas.box(box, edge=LINE)
    chip = min(max(box.height / count, 9), 13)
    cell = box.part(0, 0, 1 / count, 1 / count)
    for place, rank in enumerate(ranks):
        draw_chip(canvas, Box(box.x + place * cell.width, box.y - chip - 2, cell.width, chip), rank)
        draw_chip(canvas, Box(box.x - 19, box.y + place * cell.height, 17, cell.height), rank)
    for place in range(0, count, 8) if cell.height < 7.5 else ():  # the chips are too thin for their numbers
        canvas.text(box.right + 3, box.y + (place + 0.5) * cell.height, str(ranks[place]), TINY, color=MUTED)
    for (sender, receiver), amount in np.ndenumerate(amounts if count <= 16 else []):
        if amount:
            pair = box.part(receiver / count, sender / count, 1 / count, 1 / count)
            canvas.box(pair, edge="white", width=0.8)
            canvas.label(
                pair, write(amount), SMALL if cell.width > 40 else TINY, "white" if amount > 0.75 * most else INK
            )
    canvas.text(box.centre[0], box.y - chip - 9, "to device", TINY, "center", MUTED)
    canvas.text(box.x - 26, box.centre[1], "from device", TINY, color=MUTED, upright=True)


def traffic(source: Any, axis: str | int | None = None, *, ax: Axes | None = None) -> Figure:
    """A matrix of what each device sends to each other.

    For a ledger, one entry or a list of entries, it counts bytes, padding included. For a routing (see `expert_load`)
    it counts the tokens that were kept, with the experts split over mesh axis `axis`, by default the tokens' own.
    """
    write: Callable[[float], str]
    if is_routing(source):
        choices = read_routing(source)
        mesh, dim = choices.tokens.mesh, _expert_dim(choices, axis)
        ranks = shown_ranks(mesh, dim)
        amounts, write = _tokens(choices, dim, ranks), lambda amount: f"{amount:,.0f}"
        title = "Tokens on their way to the experts"
        summary = f"{amounts.sum() - amounts.trace():,.0f} change device and {amounts.trace():,.0f} stay (the diagonal)"
    else:
        entries = _entries(source, axis)
        mesh = entries[0].source.mesh.whole
        ranks = shown_ranks(mesh, mesh.dim(entries[0].mesh_axis))
        amounts, write = np.sum([_bytes_on_whole_mesh(entry, ranks) for entry in entries], axis=0), byte_size
        title = "Bytes between devices"
        summary = f"{counted(len(entries), 'collective')}, {byte_size(sum(e.total_bytes for e in entries))} in all"
    canvas, count = Canvas(ax), len(ranks)
    pitch = 48 if count <= 4 else 42 if count <= 8 else 36 if count <= 16 else 10
    draw_matrix(canvas, Box(0, 0, count * pitch, count * min(pitch, 28 if count <= 8 else 18)), amounts, ranks, write)
    shades = [({"fill": to_hex(SHADES(share / 1.6)), "edge": LINE}, write(share * amounts.max())) for share in (0, 1)]
    canvas.legend([shades[0], (shades[1][0], f"{shades[1][1]}, the most between two devices")])
    if count < mesh.size:
        canvas.note(f"{count} of the {mesh.size:,} devices are shown, from device 0's group.")
    return canvas.finish(title, f"On {mesh_name(mesh)}: {summary}.")


def _entries(source: Any, axis: str | int | None) -> list[Entry]:
    entries = source.entries if isinstance(source, Ledger) else source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(entry, Entry) for entry in entries):
        raise TypeError(f"source: got {type(source).__name__}, wanted a ledger, some of its entries, or a routing")
    meshes = {entry.source.mesh.whole for entry in entries}
    if len(meshes) == 1 and axis is not None:
        mesh = meshes.copy().pop()
        entries = [entry for entry in entries if mesh.dim(entry.mesh_axis) == mesh.dim(axis)]
    if len(meshes) != 1 or not entries:
        raise ValueError(f"source: got {len(entries)} collectives on {len(meshes)} meshes, wanted some, on one mesh")
    return list(entries)


def _bytes_on_whole_mesh(entry: Entry, ranks: Sequence[int]) -> np.ndarray:
    mesh, sent = entry.source.mesh, np.zeros((len(ranks), len(ranks)))
    if entry.route is not None:
        for place, sender in enumerate(ranks):
            for peer, _, shape in entry.route.outgoing(sender):
                if peer in ranks and peer != sender:
                    sent[place, ranks.index(peer)] += math.prod(shape)
        return sent * (entry.total_bytes / max(entry.route.elements_sent, 1))
    places = [place for place, rank in enumerate(ranks) if mesh.whole.members[rank] in mesh.members]
    sent[np.ix_(places, places)] = _bytes(entry, [mesh.nearest(mesh.whole, ranks[place]) for place in places])
    return sent


def _bytes(entry: Entry, ranks: Sequence[int]) -> np.ndarray:
    if entry.source.shape != entry.target.shape:
        return _uneven_bytes(entry, ranks)
    step = Step(entry.collective, entry.source.mesh.dim(entry.mesh_axis), entry.source, entry.target)
    return pairwise_elements(step, ranks) * (entry.total_bytes / max(step.elements_sent, 1))


def _uneven_bytes(entry: Entry, ranks: Sequence[int]) -> np.ndarray:
    """A price has no counts, and takes the routing to be even."""
    mesh, sent = entry.source.mesh, np.zeros((len(ranks), len(ranks)))
    for place, sender in enumerate(ranks):
        members = mesh.group(sender, mesh.dim(entry.mesh_axis))
        even = [entry.total_bytes / mesh.size / (len(members) - 1)] * len(members)
        for receiver, amount in zip(members, entry.uneven_bytes[sender] if entry.uneven_bytes else even, strict=True):
            if receiver in ranks and receiver != sender:
                sent[place, ranks.index(receiver)] = amount
    return sent


def _expert_dim(choices: Choices, axis: str | int | None) -> int:
    splits = choices.tokens.splits[0]
    dim = choices.tokens.mesh.dim(axis) if axis is not None else splits[-1] if splits else None
    if dim is None or dim not in splits:
        raise ValueError(f"source: got a routing placed {choices.tokens}, wanted tokens split over the experts' axis")
    return dim


def _tokens(choices: Choices, dim: int, ranks: Sequence[int]) -> np.ndarray:
    mesh, sent = choices.tokens.mesh, np.zeros((len(ranks), len(ranks)))
    for place, sender in enumerate(ranks):
        rows = choices.tokens.slices(sender)[0]
        load = np.bincount(choices.expert[rows][choices.kept[rows]], minlength=choices.experts)
        for index, receiver in enumerate(mesh.group(sender, dim)):
            if receiver in ranks:
                first, count = piece_bounds(choices.experts, mesh.shape[dim], index)
                sent[place, ranks.index(receiver)] = load[first : first + count].sum()
    return sent
