"""`parallelize`: where a model's parameters go, and which reshards its forward pass asks for.

Rules merge what they are given; a plan's explicit reshards decide the conflicts that a merge could settle either way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from toolkit.nn.module import Module
from toolkit.parallel import styles
from toolkit.parallel.layout import Layout
from toolkit.parallel.presets import as_axes, preset
from toolkit.parallel.stages import Stage, Stages
from toolkit.parallel.styles import Place, Style
from toolkit.sharding import Mesh, Shard
from toolkit.sharding.placements import Placement

Model = TypeVar("Model", bound=Module)
Plan = Mapping[str, Any]
_LAST = (styles.FullyShard, Stages, Stage)  # these work on what the others have decided, in this order


def parallelize(
    model: Model,
    mesh: Mesh,
    *,
    data: str | Sequence[str] = (),
    tensor: str | None = None,
    sequence: bool = False,
    expert: str | None = None,
    vocabulary: str | None = None,
    sharded_parameters: str | None = None,
    plan: Plan | Sequence[Plan] | None = None,
    context: str | None = None,
    pipeline: str | None = None,
    context_method: str = "ring",
) -> Model:
    """Spread a model over a mesh, in place. Each keyword names the mesh axis that it uses; make the optimizer after.

    What the model already has on that mesh stays, unless this call decides it anew.

    plan
        Maps paths of layers, tensors and reshard points to styles of `tk.parallel`, or to plain placements. It may be a
        list of plans. The other keywords are presets of plans, and come before these.
    data
        Splits the batch: a language model's ids, or another model's first argument if that is on no mesh.
    tensor
        Splits attention heads and hidden units, as Megatron does.
    sequence
        Also splits the sequence over the `tensor` axis, between those layers.
    expert
        Splits the experts. The batch is split over this axis too, and tokens reach their experts by all-to-all.
        That takes one each way if this axis comes after the other batch axes in the mesh, and otherwise more.
    vocabulary
        Splits the rows of embedding tables, and so the logits.
    sharded_parameters
        Splits the batch, and stores each parameter and its optimizer state in slices that are gathered for each use.
    context
        Splits the sequence everywhere. Attention then goes by the `context_method`, "ring" or "ulysses".
    pipeline
        Cuts the model's list of layers into stages. `tk.parallel.Pipeline` runs microbatches through them.
    """
    if not isinstance(model, Module) or not isinstance(mesh, Mesh):
        raise TypeError(f"parallelize: got {type(model).__name__} and {mesh!r}, wanted a tk.nn.Module and a tk.Mesh")
    if mesh.stage_axis is not None:
        raise ValueError(f"mesh: got the stage {mesh}, wanted a whole mesh; pipeline= or Stages makes the stages")
    layout = Layout(model, mesh)
    named = {"tensor": tensor, "expert": expert, "vocabulary": vocabulary, "sharded_parameters": sharded_parameters}
    axes: dict[str, Any] = {
        name: None if axis is None else layout.axis(axis)
        for name, axis in {**named, "context": context, "pipeline": pipeline}.items()
    }
    batch = [layout.axis(axis) for axis in as_axes(data)]
    first = preset(model, data=batch, sequence=sequence, context_method=context_method, **axes)
    was_batch = {
        axis for each in model._constraints.values() for axis, old in each.placements.items() if old == Shard(0)
    }
    layout.clear([*batch, *filter(None, [axes["context"], axes["pipeline"]]), *was_batch & {axes["tensor"]}])
    plans = [first, *([] if plan is None else plan if isinstance(plan, list | tuple) else [plan])]
    entries = [list(_entries(each, mesh)) for each in plans]
    for _, style in (entry for each in entries for entry in each):
        if isinstance(style, styles.Sequence):
            layout.sequence_axes[layout.axis(style.axis)] = style.dim
    if sequence:
        layout.sequence_axes[axes["tensor"]] = 1
    for each in entries:
        layout.begin_plan()
        _apply(layout, [entry for entry in each if not isinstance(entry[1], _LAST)])
    for kind in _LAST:
        _apply(layout, [entry for each in entries for entry in each if isinstance(entry[1], kind)])
    layout.commit()
    return model


def _entries(plan: Any, mesh: Mesh) -> Iterator[tuple[str, Style]]:
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan: got {type(plan).__name__}, wanted a dict from paths to styles, or a list of them")
    for pattern, value in plan.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        if items and all(isinstance(each, Placement) for each in items):
            if len(items) != mesh.ndim:
                raise ValueError(f"plan[{pattern!r}]: got {value}, wanted one placement for each axis of {mesh}")
            items = [dict(zip(mesh.axis_names, items, strict=True))]
        for item in items or [None]:
            if not isinstance(item, Style | Mapping):
                wanted = "a style such as tk.parallel.Colwise('tp'), placements, or a list of styles"
                raise TypeError(f"plan[{pattern!r}]: got {value!r}, wanted {wanted}")
            yield pattern, item if isinstance(item, Style) else Place(item)


def _apply(layout: Layout, entries: list[tuple[str, Style]]) -> None:
    for pattern, style in entries:
        for target in layout.paths.matching(pattern):
            try:
                style._apply(layout, target)
            except (TypeError, ValueError) as error:
                raise type(error)(f"plan[{pattern!r}]: {error}") from None
