"""The styles that put layers on the stages of a pipeline."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.core.arguments import check_integer
from toolkit.core.tensor import Tensor
from toolkit.nn.containers import ModuleList, Sequential
from toolkit.nn.module import Module
from toolkit.parallel.layout import Layout
from toolkit.parallel.paths import Layers, Target
from toolkit.parallel.styles import OnAxis
from toolkit.program.wrapper import unwrapped


@dataclass(frozen=True)
class Stages(OnAxis):
    """Cuts a list of layers or a `Sequential` into `chunks` runs for each device along the axis, dealt out in turn.

    `sizes` has the number of layers in each run; by default they are as even as can be. The model's other parameters go
    to the first stage if they were made before the list, and otherwise to the last. Its other buffers go to all.
    """

    sizes: Sequence[int] | None = None
    chunks: int = 1

    def _apply(self, layout: Layout, target: Target) -> None:
        value, axis = target.value, layout.axis(self.axis)
        if not isinstance(value, Layers | Sequential | ModuleList):
            self._refuse(target, "a list of layers or a Sequential")
        items = list(value.items if isinstance(value, Layers) else map(unwrapped, value))
        count = layout.mesh.shape[layout.mesh.dim(axis)] * check_integer("chunks", self.chunks, least=1)
        layout.homes, layout.entries, layout.stages = {}, {}, [(target.path, self)]
        seen: set[int] = set()
        for chunk, run in enumerate(self._runs(items, count)):
            if not (layers := [each for each in run if isinstance(each, Module) and id(each) not in seen]):
                raise ValueError(f"stage {chunk} has only layers that an earlier one has; give other sizes")
            seen.update(map(id, layers))
            layout.entries[id(layers[0])] = axis, chunk
            for slot in (slot for layer in layers for slot in layer._slots()):
                layout.homes.setdefault(slot.tensor, (axis, chunk))
        chunk = 0
        for each in layout.paths.targets:
            # A table that is tied to a later layer lies where it is first used.
            if isinstance(each.value, Tensor) and (each.value._is_parameter or each.value in layout.homes):
                layout.homes[each.value] = min(layout.homes.get(each.value, (axis, count)), (axis, chunk))
            chunk = count - 1 if each is target else chunk

    def _runs(self, items: list[object], count: int) -> list[list[object]]:
        weighted = [index for index, each in enumerate(items) if isinstance(each, Module) and each._slots()]
        if self.sizes is None:
            if len(weighted) < count:
                raise ValueError(
                    f"got {len(weighted)} layers with parameters, wanted at least one for each of {count} stages"
                )
            sizes = [len(weighted) // count + (index < len(weighted) % count) for index in range(count)]
        else:
            sizes = [check_integer("sizes", size, least=1) for size in self.sizes]
        if len(sizes) != count or sum(sizes) not in (len(items), len(weighted)):
            raise ValueError(f"sizes: got {sizes}, wanted {count} numbers that add up to the {len(weighted)} layers")
        counted = range(len(items)) if sum(sizes) == len(items) else weighted
        starts = [0, *(counted[sum(sizes[:index])] for index in range(1, count)), len(items)]
        runs = [items[start:stop] for start, stop in itertools.pairwise(starts)]
        if not all(any(isinstance(each, Module) for each in run) for run in runs):
            raise ValueError(f"sizes: got {sizes}, which leaves a stage with functions alone; wanted a layer in each")
        return runs


@dataclass(frozen=True)
class Stage(OnAxis):
    """Puts one layer or tensor on a given stage, after `Stages` has made them. -1 is the last."""

    index: int

    def _apply(self, layout: Layout, target: Target) -> None:
        axis, value = layout.axis(self.axis), target.value
        count = 1 + max((chunk for own, chunk in layout.entries.values() if own == axis), default=-1)
        if not count:
            raise ValueError(f"Stage: the model has no stages on {axis!r}; give pipeline= or Stages too")
        home = axis, check_integer("index", self.index, -count, count - 1) % count
        layout.stages.append((target.path, self))
        layers = () if isinstance(value, Tensor) else self._layers(target)
        for each in (
            [value] if isinstance(value, Tensor) else [slot.tensor for layer in layers for slot in layer._slots()]
        ):
            layout.homes[each] = home


def restage(model: Module, chunks: int) -> None:
    """Cut the model anew, into that many chunks for each device. Its tensors stay the same objects."""
    (path, stages), *pinned = model._stages
    if stages.sizes is not None:
        raise ValueError(f"schedule: it has {chunks} chunks a stage; give the model Stages(..., chunks={chunks}) too")
    layout = Layout(model, next(slot.tensor.spec.mesh.whole for slot in model._slots()))
    for at, style in [(path, dataclasses.replace(stages, chunks=chunks)), *pinned]:
        style._apply(layout, *layout.paths.matching(at))
    layout.commit(in_place=True)
