"""A program as a graph, and its memory over time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from toolkit.program import Program, Step, Trace, Value
from toolkit.program.program import present
from toolkit.viz.canvas import Box, Canvas, Key, text_width
from toolkit.viz.figures import chart, chart_legend, figure_of
from toolkit.viz.reading import check_type
from toolkit.viz.style import DASHES, INK, LIGHT_SLATE, MUTED, PAPER, SLATE, SMALL, byte_size, counted, shortened

ROW, LANE, MAX_STEPS = 15, 11, 80
_NODES: dict[str, dict[str, Any]] = {
    "input": {"marker": "s", "markerfacecolor": "white", "markersize": 5.5},
    "op": {"marker": "o", "markerfacecolor": "white", "markersize": 6},
    "op whose result is saved for backward": {"marker": "o", "markersize": 6},
    "collective": {"marker": "D", "markersize": 6},
}


class _Node(NamedTuple):
    kind: str
    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    remark: str


def passes(traced: Any, name: str = "traced") -> list[Program]:
    """A program, or the forward and any backward program of a trace."""
    if isinstance(traced, Trace):
        return [each for each in (traced.forward, traced.backward) if each is not None and each.steps] or [
            traced.forward
        ]
    check_type(name, traced, Program, "a Program, or the Trace that `static.trace(...)` returns")
    return [traced]


def program(traced: Program | Trace, steps: slice = slice(None), *, ax: Axes | None = None) -> Figure:
    """A row for each step, with lines that carry each result to its readers. It shows the first 80 of `steps`."""
    programs = passes(traced)
    check_type("steps", steps, slice, "a slice")
    graphs = [_nodes(each, each.steps[steps][:MAX_STEPS]) for each in programs]
    routes = [_route(nodes) for nodes in graphs]
    names = (max(max(lanes, default=0) for lanes, _ in routes) + 1) * LANE + 6
    every = [node for nodes in graphs for node in nodes]
    results = names + max((text_width(node.name, SMALL, bold=True) for node in every), default=0) + 12
    remarks = results + max((text_width(_results(node), SMALL, mono=True) for node in every), default=0) + 12
    right = remarks + max((text_width(node.remark, SMALL) for node in every), default=0) + 4

    canvas, top = Canvas(ax), 0.0
    for each, nodes, (lanes, edges) in zip(programs, graphs, routes, strict=True):
        if len(programs) > 1:
            top = canvas.text(-6, top, shortened(each.name), bold=True).bottom + ROW / 1.5
        points = [(lane * LANE, top + row * ROW) for row, lane in enumerate(lanes)]
        for writer, reader in edges:
            bend = (points[writer][0], points[reader][1] - ROW)
            canvas.line([points[writer], bend], LIGHT_SLATE, 1.3, gid="edge")
            canvas.curve(bend, points[reader], LIGHT_SLATE, 1.3, down=True)
        for node, (x, y) in zip(nodes, points, strict=True):
            if sends := node.kind == "collective":
                canvas.box(Box(-7, y - ROW / 2 + 0.5, right + 7, ROW - 1), "#e1e7ef", zorder=0, gid="collective")
            _draw_node(canvas, node.kind, (x, y))
            canvas.text(names, y, node.name, SMALL, color=MUTED if node.kind == "input" else INK, bold=sends)
            canvas.text(results, y, _results(node), SMALL, mono=True)
            canvas.text(remarks, y, node.remark, SMALL, color=INK if sends else MUTED)
        if hidden := len(each.steps) - len(each.steps[steps][:MAX_STEPS]):
            canvas.note(f"{counted(hidden, 'more step')}; choose them with steps=slice(start, stop).")
        top = canvas.bottom + 20
    canvas.legend([_key(kind) for kind in _NODES if any(node.kind == kind for node in every)])
    sent = [step.bytes_per_device for each in programs for step in each.collectives]
    summary = f"{counted(sum(len(each.steps) for each in programs), 'step')}, {counted(len(sent), 'collective')}"
    return canvas.finish(shortened(traced.name), summary + f"; each device sends {byte_size(sum(sent))}" * bool(sent))


def _nodes(program: Program, steps: Sequence[Step]) -> list[_Node]:
    outside, saved = {*program.parameters, *program.restored}, set(program.saved)
    nodes = [_Node("input", "input", (), [value], "") for value in program.inputs[:MAX_STEPS]]
    for step in steps:
        inputs, outputs = present(step.inputs), present(step.outputs)
        kind = "collective" if step.collective else "op" if saved.isdisjoint(outputs) else list(_NODES)[2]
        names = [value.name for value in inputs if value in outside]
        read = (
            ", ".join(names)
            if len(", ".join(names)) < 38 or len(names) == 1
            else f"{names[0]} and {len(names) - 1} more"
        )
        remark = f"updates {step.mutates[0].name}" if step.mutates else f"reads {read}" if read else ""
        if step.collective:
            remark = f"over {step.mesh_axis}, {byte_size(step.bytes_per_device)} a device"
        nodes.append(_Node(kind, shortened(step.op, 28), inputs, outputs, shortened(remark, 44)))
    return nodes


def _results(node: _Node) -> str:
    if not node.outputs:
        return ""
    others = f" and {len(node.outputs) - 1} more" * (len(node.outputs) > 1)
    return shortened(f"{shortened(node.outputs[0].name, 24)} {node.outputs[0].spec}{others}", 58)


def _route(nodes: Sequence[_Node]) -> tuple[list[int], list[tuple[int, int]]]:
    """Each node's lane, which it keeps until its last reader; and the edges, as rows."""
    writers = {value.name: row for row, node in enumerate(nodes) for value in node.outputs}
    pairs = ((writers.get(value.name, row), row) for row, node in enumerate(nodes) for value in node.inputs)
    edges = sorted({(writer, reader) for writer, reader in pairs if writer < reader})
    last_reader, lanes = dict(edges), list[int]()
    for row in range(len(nodes)):
        busy = {lane for writer, lane in enumerate(lanes) if last_reader.get(writer, 0) > row}
        freed = (lane for writer, lane in enumerate(lanes) if last_reader.get(writer) == row)
        lanes.append(min(freed, default=next(lane for lane in itertools.count() if lane not in busy)))
    return lanes, edges


def _draw_node(canvas: Canvas, kind: str, point: tuple[float, float]) -> None:
    canvas.line([point], INK if kind == "collective" else SLATE, zorder=4, **_NODES[kind])


def _key(kind: str) -> Key:
    return lambda canvas, box: _draw_node(canvas, kind, box.centre), kind


def memory(traced: Program | Trace | Mapping[str, Program | Trace], *, ax: Axes | None = None) -> Figure:
    """The bytes that one device holds at each step, parameters aside. A dict of up to four compares them."""
    named = traced if isinstance(traced, Mapping) else {"": traced}
    if not 1 <= len(named) <= len(DASHES):
        raise ValueError(f"traced: got {len(named)} programs, wanted 1 to {len(DASHES)}")
    runs = {str(name): passes(each) for name, each in named.items()}
    ax = chart(ax, "Memory on one device, parameters aside", "step", "")
    entries: list[tuple[Any, str]] = []
    turn = None
    styles: list[dict[str, Any]] = [{"fill": True, "color": LIGHT_SLATE}]
    styles += [{"baseline": None, "color": INK, "linestyle": dashes} for dashes in ("solid", *DASHES)]
    for (name, programs), style in zip(runs.items(), styles, strict=False):
        held = np.array([size for each in programs for size in each.memory] or [0])
        line = ax.stairs(held, gid="memory", **style)
        entries.append((line, f"{shortened(name, 24)}{': ' * bool(name)}peak {byte_size(held.max())}"))
        if len(programs) > 1:
            turn = ax.axvline(len(programs[0].steps), color=MUTED, lw=0.8, linestyle=DASHES[-1])
    ax.set_ylim(bottom=0)
    ax.margins(x=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda size, _: byte_size(size)))
    ax.grid(axis="y", color=PAPER)
    chart_legend(ax, entries + [(turn, "backward starts")] * bool(turn), inside=len(entries) > 2)
    return figure_of(ax)
