"""The styles that a plan gives to a model's paths. Each names a mesh axis, and says what that does there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NoReturn

from toolkit.core.tensor import Tensor
from toolkit.nn.language_model import LanguageModel
from toolkit.nn.layers import Embedding, Linear
from toolkit.nn.module import Module
from toolkit.nn.moe import MoE
from toolkit.parallel.layout import Layout
from toolkit.parallel.paths import Layers, Point, Target
from toolkit.sharding import Replicate, Shard
from toolkit.sharding.placements import Placement

WHOLE_SEQUENCE = "the layer needs the whole sequence"
SPLIT_SEQUENCE = "the sequence is split between layers"


class Style:
    """What a plan does at one path."""

    def _apply(self, layout: Layout, target: Target) -> None:
        raise NotImplementedError

    def _refuse(self, target: Target, wanted: str) -> NoReturn:
        raise ValueError(f"{target.path or 'the model'} is {target.kind}, but {type(self).__name__} wants {wanted}")

    def _layers(self, target: Target) -> tuple[Module, ...]:
        if isinstance(target.value, Layers):
            return target.value.items
        return (target.value,) if isinstance(target.value, Module) else self._refuse(target, "a layer")


@dataclass(frozen=True)
class Place(Style):
    """Plain placements by mesh axis, for a tensor or a reshard point. The ledger shows the `reason`."""

    placements: Mapping[str, Placement]
    reason: str = "the plan places it so"

    def _apply(self, layout: Layout, target: Target) -> None:
        for each in self.placements.values():
            if not isinstance(each, Placement):
                raise TypeError(f"got {each!r}, wanted a style, or Shard(axis), Replicate() or Partial()")
        if isinstance(target.value, Point):
            layout.constrain(*target.value, self.placements, self.reason)
        elif isinstance(target.value, Tensor):
            for axis, placement in self.placements.items():
                layout.split(target.path, target.value, axis, placement)
        else:
            self._refuse(target, "one of its tensors or reshard points, such as its 'weight' or its 'output'")


@dataclass(frozen=True)
class OnAxis(Style):
    axis: str


class _Projection(OnAxis):
    def _split(self, layout: Layout, target: Target, side: int) -> Module | None:
        """`side` is 0 for the outputs, and 1 for the inputs. A bare matrix is taken to be used as ``x @ matrix``."""
        value = target.value
        if isinstance(value, Tensor):
            layer, _, name = target.path.rpartition(".")
            axes = getattr(layout.paths.matching(layer)[0].value, "_weight_axes", None) if name == "weight" else None
            layout.split(target.path, value, self.axis, Shard(axes[side] if axes else -1 - side))
            return None
        if not isinstance(value, Module) or value._weight_axes is None:
            self._refuse(target, "a Linear, an Embedding or a matrix; name the layers or the tensors inside it")
        layout.split(f"{target.path}.weight", value.weight, self.axis, Shard(value._weight_axes[side]))  # type: ignore[attr-defined]
        if (bias := getattr(value, "bias", None)) is not None:
            layout.split(f"{target.path}.bias", bias, self.axis, Replicate() if side else Shard(0))
        return value


class Colwise(_Projection):
    """Splits the outputs of a `Linear` or an `Embedding`, or a tensor's last axis. A layer's input is gathered."""

    def _apply(self, layout: Layout, target: Target) -> None:
        if (layer := self._split(layout, target, 0)) is not None:
            layout.constrain(
                layer, "input", {self.axis: Replicate()}, "each device makes its columns from all the input"
            )


class Rowwise(_Projection):
    """Splits the inputs of a `Linear`, or the rows of a matrix. The layer's output is all-reduced.

    It is reduce-scattered instead if the plan has a `Sequence` on the same axis.
    """

    def _apply(self, layout: Layout, target: Target) -> None:
        if (layer := self._split(layout, target, 1)) is not None:
            dim = layout.sequence_axes.get(layout.axis(self.axis))
            placement = Replicate() if dim is None else Shard(dim)
            layout.constrain(layer, "output", {self.axis: placement}, "each device has a part of the sum")


@dataclass(frozen=True)
class Sequence(OnAxis):
    """A layer, such as a norm, works on a part of the sequence: axis `dim` of its input is split."""

    dim: int = 1

    def _apply(self, layout: Layout, target: Target) -> None:
        points = (
            [target.value]
            if isinstance(target.value, Point)
            else [Point(each, "input") for each in self._layers(target)]
        )
        for point in points:
            layout.constrain(*point, {self.axis: Shard(self.dim)}, SPLIT_SEQUENCE)


class Vocabulary(OnAxis):
    """Splits the rows of an `Embedding`, of the `Linear` that gives the logits, or of a table."""

    def _apply(self, layout: Layout, target: Target) -> None:
        value = target.value
        if not isinstance(value, Tensor | Embedding | Linear):
            self._refuse(target, "an Embedding, a Linear or a table")
        for each in [value] if isinstance(value, Tensor) else value.parameters():
            layout.split(target.path, each, self.axis, Shard(0))
        if isinstance(value, Linear) and layout.axis(self.axis) in layout.sequence_axes:
            layout.constrain(value, "input", {self.axis: Replicate()}, WHOLE_SEQUENCE)


class Expert(OnAxis):
    """Splits the experts of an `MoE`, or the first axis of a tensor. Split the batch over the same axis."""

    def _apply(self, layout: Layout, target: Target) -> None:
        value = target.value
        if isinstance(value, Tensor):
            return layout.split(target.path, value, self.axis, Shard(0))
        if not isinstance(value, MoE):
            self._refuse(target, "an MoE, or a tensor whose first axis is the experts")
        for name in value._expert_parameters:
            if getattr(value, name) is not None:
                layout.split(f"{target.path}.{name}", getattr(value, name), self.axis, Shard(0))
        layout.constrain(value, "slots", {self.axis: Shard(0)}, "tokens go to their experts")
        layout.constrain(value, "answers", {self.axis: Shard(1)}, "tokens return from their experts")


class Batch(OnAxis):
    """Splits axis 0 of a language model's ids, or of another layer's first argument if that is on no mesh."""

    def _apply(self, layout: Layout, target: Target) -> None:
        for layer in self._layers(target):
            is_ours = isinstance(layer, LanguageModel)
            for point in ("ids", "embedded") if is_ours else ("input",):
                layout.constrain(layer, point, {self.axis: Shard(0)}, "the batch is split", is_default=not is_ours)


class FullyShard(OnAxis):
    """Stores a parameter, or all of a layer's, in slices, which are gathered for each use and again for backward."""

    def _apply(self, layout: Layout, target: Target) -> None:
        value = target.value
        tensors = (
            [value]
            if isinstance(value, Tensor)
            else [slot.tensor for each in self._layers(target) for slot in each._slots()]
        )
        for each in tensors:
            if each._is_parameter and each.ndim:
                layout.sliced[each].add(layout.axis(self.axis))


class _Context(OnAxis):
    method: ClassVar[str]

    def _apply(self, layout: Layout, target: Target) -> None:
        axis, reason = layout.axis(self.axis), "the sequence is split"
        for layer in self._layers(target):
            is_ours = isinstance(layer, LanguageModel)
            for point in ("ids", "embedded") if is_ours else ("input",):
                is_default = not is_ours and layer is layout.model
                layout.constrain(layer, point, {axis: Shard(1)}, reason, is_default)
            for each in [block.attention for block in layer.blocks] if isinstance(layer, LanguageModel) else [layer]:
                layout.contexts[id(each)] = axis, self.method


class Ring(_Context):
    """Splits axis 1 of a layer's input. Attention inside the layer passes its keys and values round a ring."""

    method = "ring"


class Ulysses(_Context):
    """Splits axis 1 of a layer's input. Attention inside the layer trades that split for one of the heads, and back."""

    method = "ulysses"
