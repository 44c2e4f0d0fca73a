"""`explore`: a panel in which to choose a mesh and placements, and see what an op's rule makes of them."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np

from toolkit import ops
from toolkit.core.creation import shard
from toolkit.core.op import Op
from toolkit.core.rules import rule as rule_of
from toolkit.sharding import Mesh, Partial, Replicate, Shard, Spec
from toolkit.sharding.placements import Placement
from toolkit.sharding.result import RuleResult
from toolkit.sharding.spec import replicated
from toolkit.viz.dispatching import dispatch
from toolkit.viz.interacting import SLIDER, LivePictures
from toolkit.viz.reading import check_type, mesh_name, values_of
from toolkit.viz.rules import rule
from toolkit.viz.style import shortened

Shapes = Sequence[tuple[int, ...] | None]
DISPATCH = "moe_gate_dispatch"
MESHES = [{"dp": 2}, {"dp": 3}, {"dp": 4}, {"dp": 2, "tp": 2}, {"dp": 2, "tp": 4}, {"dp": 2, "ep": 2, "tp": 2}]
EXAMPLES: dict[str, Shapes] = {
    "add": [(8, 12), (12,)],
    "attention": [(2, 8, 4, 16)] * 3,
    "embedding": [(4, 8), (16, 12)],
    "fast_ln": [(8, 12), (12,), (12,)],
    "layer_norm": [(8, 12), (12,), (12,)],
    "matmul": [(8, 12), (12, 16)],
    "rms_norm": [(8, 12), (12,)],
    "softmax": [(8, 12)],
    DISPATCH: [(16, 8), (16, 4)],
}


def explore(op: Any, *examples: Any, mesh: Mesh | None = None, **attrs: Any) -> widgets.Widget:
    """A panel for an `Op`, its name or its function in `tk.ops`: choose the mesh and each input's placement.

    `examples` are the inputs' shapes, or arrays, tensors or Specs; the common ops have defaults. Gate dispatch is also
    run, on the gates if they are given as values, with sliders for k, the capacity factor and groups.
    """
    found = rule_of(op if isinstance(op, str | Op) else getattr(op, "__name__", op)).op
    if not examples and found.name not in EXAMPLES:
        raise ValueError(f"examples: got none, wanted a shape for each input of {found!r}")
    if mesh is not None:
        check_type("mesh", mesh, Mesh, "a tk.Mesh")
    examples = examples or tuple(EXAMPLES[found.name])
    return (_DispatchPanel if found.name == DISPATCH else _Panel)(found, examples, mesh, attrs)


def _shape(example: Any) -> tuple[int, ...] | None:
    if example is not None and not hasattr(example, "shape") and not isinstance(example, tuple):
        raise TypeError(f"examples: got {type(example).__name__}, wanted shapes as tuples, arrays, tensors or None")
    return None if example is None else tuple(getattr(example, "shape", example))


class _Panel(LivePictures):
    def __init__(self, op: Op, examples: Sequence[Any], mesh: Mesh | None, attrs: dict[str, Any]) -> None:
        super().__init__(self._drawers())
        if len(examples) > len(op.inputs):
            raise TypeError(f"examples: got {len(examples)}, wanted at most one for each input of {op!r}")
        self._op, self._attrs = op, attrs
        self._shapes = dict(zip(op.inputs, map(_shape, examples), strict=False))
        specs = {name: getattr(each, "spec", each) for name, each in zip(op.inputs, examples, strict=False)}
        placed = {name: spec for name, spec in specs.items() if isinstance(spec, Spec) and spec.mesh.ndim}
        mesh = mesh or next((spec.mesh for spec in placed.values()), Mesh(MESHES[0]))
        self._chosen: dict[tuple[str, str], Placement] = {
            (name, axis): placement
            for name, spec in placed.items()
            for axis, placement in zip(spec.mesh.axis_names, spec.placements, strict=True)
        }
        """By input and mesh axis, so that another mesh with that axis keeps it."""
        if self._shapes[op.inputs[0]]:
            self._chosen.setdefault((op.inputs[0], mesh.axis_names[0]), Shard(0))
        meshes = dict.fromkeys([*map(Mesh, MESHES), mesh])
        self.mesh = widgets.Dropdown(
            options=[(mesh_name(each), each) for each in meshes], value=mesh, description="mesh"
        )
        self.mesh.observe(self._change_mesh, "value")
        self.placements: dict[str, list[widgets.Dropdown]] = {}
        self.sliders = self._sliders()
        for slider in self.sliders.values():
            slider.observe(self._redraw, "value")
        self._rows = widgets.VBox()
        sliders = widgets.HBox(list(self.sliders.values()), layout={"flex_flow": "row wrap"})
        self.children = (self.mesh, self._rows, sliders, self.message, *self.pictures)
        self._make_dropdowns()
        self._draw()  # bad examples or attributes raise here; later errors are shown in the panel

    def _sliders(self) -> dict[str, widgets.Widget]:
        return {}

    def _drawers(self) -> list[Callable[[], Any]]:
        return [lambda: rule(self.result())]

    def _attributes(self) -> dict[str, Any]:
        return self._attrs

    def _specs(self) -> list[Spec | None]:
        return [
            None
            if shape is None
            else Spec.from_placements(shape, self.mesh.value, [each.value for each in self.placements[name]])
            for name, shape in self._shapes.items()
        ]

    def result(self) -> RuleResult:
        """The rule's answer for what is chosen now."""
        return rule_of(self._op).forward(*self._specs(), **self._attributes())

    def _make_dropdowns(self) -> None:
        mesh, rows = self.mesh.value, []
        for name, shape in self._shapes.items():
            if shape is None:
                continue
            options: list[Placement] = [Replicate(), *map(Shard, range(len(shape)))]
            chosen = [self._chosen.get((name, axis), Replicate()) for axis in mesh.axis_names]
            options = list(dict.fromkeys([*options, Partial(), *chosen]))
            labelled = [(repr(each), each) for each in options]
            self.placements[name] = [
                widgets.Dropdown(options=labelled, value=value, description=f"on {axis}", layout={"width": "200px"})
                for axis, value in zip(mesh.axis_names, chosen, strict=True)
            ]
            for dropdown in self.placements[name]:
                dropdown.observe(self._redraw, "value")
            label = widgets.HTML(f"<code>{html.escape(name)} {list(shape)}</code>", layout={"width": "190px"})
            rows.append(widgets.HBox([label, *self.placements[name]]))
        old_rows, self._rows.children = self._rows.children, rows
        for row in old_rows:
            for widget in (*row.children, row):
                widget.close()

    def _change_mesh(self, change: Any) -> None:
        for name, dropdowns in self.placements.items():
            for axis, dropdown in zip(change["old"].axis_names, dropdowns, strict=True):
                self._chosen[name, axis] = dropdown.value
        self._make_dropdowns()
        self._redraw(change)

    def __repr__(self) -> str:
        return f"<explore({shortened(self._op.name)})>"


class _DispatchPanel(_Panel):
    def __init__(self, op: Op, examples: Sequence[Any], mesh: Mesh | None, attrs: dict[str, Any]) -> None:
        shapes: list[Any] = [_shape(each) for each in examples]
        whole = [None if shape is None else replicated(shape) for shape in shapes]
        rule_of(op).forward(*whole, k=1, capacity=1)  # checks the shapes
        if "capacity" in attrs:
            raise TypeError("capacity: got one, but a slider sets it here; wanted capacity_factor")
        self._values = [
            values_of(each) if hasattr(each, "dtype") else shape and np.zeros(shape, np.float32)
            for each, shape in zip(examples, shapes, strict=True)
        ]
        self._tokens, self._experts = shapes[1]
        if not hasattr(examples[1], "dtype"):  # gates that favour the low experts, so that some tokens are dropped
            leaning = np.linspace(1.6, 0.6, self._experts)
            self._values[1] = np.random.default_rng(0).dirichlet(leaning, self._tokens).astype(np.float32)
        super().__init__(op, examples, mesh, dict(attrs))

    def _sliders(self) -> dict[str, widgets.Widget]:
        k, factor = self._attrs.pop("k", min(2, self._experts)), self._attrs.pop("capacity_factor", 1.0)
        groups = self._attrs.pop("groups", 2 if self._tokens % 2 == 0 else 1)
        return {
            "k": widgets.IntSlider(k, min=1, max=self._experts, description="k", **SLIDER),
            "capacity_factor": widgets.FloatSlider(
                factor, min=min(0.25, factor), max=max(3, factor), step=0.25, description="capacity factor", **SLIDER
            ),
            "groups": widgets.IntSlider(groups, min=1, max=max(8, groups), description="groups", **SLIDER),
        }

    def _attributes(self) -> dict[str, Any]:
        k, factor, groups = (slider.value for slider in self.sliders.values())
        capacity = ops.moe_capacity(factor, k, self._tokens, self._experts, groups)
        return {**self._attrs, "k": k, "capacity": capacity, "groups": groups}

    def _drawers(self) -> list[Callable[[], Any]]:
        return [self._draw_routing, *super()._drawers()]

    def _draw_routing(self) -> Any:
        pairs, attrs = zip(self._values, self._specs(), strict=True), self._attributes()
        inputs = [spec and shard(values, spec.mesh, spec.placements) for values, spec in pairs]
        return dispatch(ops.moe_gate_dispatch(*inputs, **attrs), capacity=attrs["capacity"], groups=attrs["groups"])  # type: ignore[call-arg]
