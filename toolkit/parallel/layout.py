"""`Layout`: what a plan has decided so far. The model changes only once all of the plan has been accepted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from toolkit.core.creation import shard
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.nn.module import Module
from toolkit.nn.points import Constraint
from toolkit.parallel.paths import Paths
from toolkit.sharding import Mesh, Replicate, Shard, Spec
from toolkit.sharding.mesh import common_mesh
from toolkit.sharding.placements import Placement


class Layout:
    """It starts from what the model already has on this mesh, or on one that is cut from the same root."""

    def __init__(self, model: Module, mesh: Mesh) -> None:
        self.model, self.paths, self.named = model, Paths(model), mesh
        self.layers = list({id(each): each for _, each in model.named_modules()}.values())
        self.tensors = list(dict.fromkeys(slot.tensor for slot in model._slots()))
        kept = [each for each in self.tensors if each.mesh and each.mesh.root == mesh.root]
        self.mesh = (common_mesh([mesh, *{each.spec.mesh.whole for each in kept}]) or mesh).whole
        self.placements: dict[Tensor, dict[str, Placement]] = {each: {} for each in self.tensors}
        self.sliced: dict[Tensor, set[str]] = {each: set() for each in self.tensors}
        self.homes: dict[Tensor, tuple[str, int]] = {}
        """The pipeline axis and the chunk of each tensor that lies on a stage."""
        for each in kept:
            own = zip(each.spec.mesh.axis_names, each.spec.reduced().placements, strict=True)
            self.placements[each] = {axis: old for axis, old in own if old != Replicate() and axis not in each._sliced}
            self.sliced[each] = set(each._sliced)
            if (stage := each.spec.mesh).stage_axis is not None:
                self.homes[each] = stage.stage_axis, stage.chunk
        self.constraints = {
            id(layer): {point: each for point, each in layer._constraints.items() if each.mesh.root == mesh.root}
            for layer in self.layers
        }
        self.contexts = {id(layer): layer._context for layer in self.layers if kept and layer._context}
        self.entries = {
            id(layer): (layer._stage.stage_axis or "", layer._stage.chunk)
            for layer in self.layers
            if kept and layer._stage
        }
        """The layers with which a stage begins."""
        self.stages: list[tuple[str, Any]] = list(model._stages) if kept else []
        self.sequence_axes: dict[str, int] = {}
        """The mesh axes on which this plan has a `Sequence`, each with the tensor axis that it splits."""
        self._claims: dict[tuple[Tensor, str], Placement] = {}

    def axis(self, name: Any) -> str:
        return self.named.axis_names[self.named.dim(name)]

    def begin_plan(self) -> None:
        """A later plan may overrule an earlier one, but not itself."""
        self._claims = {}

    def split(self, path: str, tensor: Tensor, axis: Any, placement: Placement) -> None:
        axis = self.axis(axis)
        if not isinstance(placement, Shard | Replicate):
            raise ValueError(f"{path} is stored, so wanted Shard(axis) or Replicate(), and got {placement!r}")
        if isinstance(placement, Shard):
            if not -tensor.ndim <= placement.axis < tensor.ndim:
                raise ValueError(f"{path} has shape {tensor.shape}, so it cannot be {placement}")
            placement = Shard(placement.axis % tensor.ndim)
        if (other := self._claims.setdefault((tensor, axis), placement)) != placement:
            raise ValueError(f"{path} would be both {other} and {placement} on {axis!r}; it is matched twice, or tied")
        self.placements[tensor][axis] = placement
        self.sliced[tensor].discard(axis)

    def constrain(
        self, layer: Module, point: str, wanted: Mapping[Any, Placement], reason: str, is_default: bool = False
    ) -> None:
        if wanted:
            earlier = self.constraints[id(layer)].get(point)
            merged = {
                **(earlier.placements if earlier else {}),
                **{self.axis(axis): each for axis, each in wanted.items()},
            }
            is_default = is_default and (earlier is None or earlier.is_default)
            self.constraints[id(layer)][point] = Constraint(self.mesh, merged, reason, is_default)

    def clear(self, axes: Iterable[str]) -> None:
        """Forget what these mesh axes did before."""
        for axis in axes:
            for each in self.tensors:
                self.placements[each].pop(axis, None)
                self.sliced[each].discard(axis)
            for points in self.constraints.values():
                for point, old in list(points.items()):
                    points[point] = old._replace(
                        placements={key: each for key, each in old.placements.items() if key != axis}
                    )
                    if not points[point].placements:
                        del points[point]
            self.contexts = {key: each for key, each in self.contexts.items() if each[0] != axis}
            if any(home[0] == axis for home in self.homes.values()):
                self.homes, self.entries, self.stages = {}, {}, []

    def _final(self, tensor: Tensor) -> tuple[Spec, tuple[str, ...]]:
        """Its Spec, and the mesh axes that slice it. Those take the longest axis that nothing else splits."""
        mesh, wanted = (
            self.mesh.stage(*self.homes[tensor]) if tensor in self.homes else self.mesh,
            dict(self.placements[tensor]),
        )
        sliced = tuple(axis for axis in mesh.axis_names if axis in self.sliced[tensor] and axis not in wanted)
        if mesh.stage_axis in {*sliced, *(axis for axis, each in wanted.items() if each != Replicate())}:
            raise ValueError(f"pipeline: got {mesh.stage_axis!r}, wanted a mesh axis that splits nothing else")
        if sliced:
            free = [axis for axis in range(tensor.ndim) if Shard(axis) not in wanted.values()] or range(tensor.ndim)
            wanted |= dict.fromkeys(sliced, Shard(max(free, key=lambda axis: tensor.shape[axis])))
        return Spec.from_placements(
            tensor.shape, mesh, [wanted.get(axis, Replicate()) for axis in mesh.axis_names]
        ), sliced

    def commit(self, in_place: bool = False) -> None:
        """`in_place` keeps the tensors themselves, for an optimizer that already holds them."""
        finals = {each: self._final(each) for each in self.tensors}
        for axis, _ in set(self.entries.values()):
            if any(
                axis in each.placements
                for points in self.constraints.values()
                for each in points.values()
                if each.placements.get(axis) != Replicate()
            ):
                raise ValueError(f"pipeline: got {axis!r}, wanted a mesh axis that splits nothing else")

        def placed(value: Tensor) -> Tensor:
            spec, sliced = finals[value]
            new = shard(value, spec.mesh, spec.placements)
            new._sliced = sliced
            return new

        if not in_place:
            self.model._replace_tensors(placed, keeps_slices=False)
        for each in self.tensors if in_place else ():
            if each.spec != finals[each][0]:
                with no_grad():
                    new, grad = placed(each), each.grad
                    each.grad = (
                        grad
                        if grad is None
                        else shard(grad if isinstance(grad, Tensor) else grad.to_dense(), new.spec.mesh, new.placements)
                    )
                each.spec, each._pieces, each._version, each._reshards = new.spec, new._pieces, new._version, None
        self.model._stages = tuple(self.stages)
        for layer in self.layers:
            layer._constraints, layer._context = self.constraints[id(layer)], self.contexts.get(id(layer))
            layer._stage = self.mesh.stage(*self.entries[id(layer)]) if id(layer) in self.entries else None
            layer._note_plan()
        for path, layer in reversed(list(self.model.named_modules())):  # one that is shared keeps its first path
            layer._planned_path = path
        for slot in reversed(self.model._slots()):
            slot.tensor._layer = slot.module._planned_path or type(slot.module).__name__
