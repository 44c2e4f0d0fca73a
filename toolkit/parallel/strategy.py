"""Parallel strategies: where a model's parameters go, and which reshards its forward pass asks for.

Rules merge what they are given; the explicit reshards here decide the conflicts that a merge could settle either way.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from toolkit.core.creation import shard
from toolkit.core.tensor import Tensor
from toolkit.nn.language_model import LanguageModel
from toolkit.nn.layers import Embedding
from toolkit.nn.module import Module
from toolkit.nn.moe import MoE
from toolkit.sharding import Mesh, Replicate, Shard
from toolkit.sharding.placements import Placement

Model = TypeVar("Model", bound=Module)
Choice = dict[int, Placement]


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
) -> Model:
    """Spread a model over a mesh, in place. Each strategy names the mesh axis that it uses; make the optimizer after.

    data
        Splits the batch of a `Transformer` or a `models.Decoder`. For another model, shard its input yourself.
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
        Splits the batch, and stores each parameter and its optimizer state in slices that are gathered for use.
        Backward keeps the gathered copies, unless the layer is recomputed.
    """
    if not isinstance(model, Module) or not isinstance(mesh, Mesh):
        raise TypeError(f"parallelize: got {type(model).__name__} and {mesh!r}, wanted a tk.nn.Module and a tk.Mesh")
    layout = _Layout(
        mesh, [data] if isinstance(data, str) else data, tensor, sequence, expert, vocabulary, sharded_parameters
    )
    layers = [module for _, module in model.named_modules()]
    _check_layers("tensor", tensor, "attention, feed-forward or MoE", (each._tensor_axes for each in layers))
    _check_layers("expert", expert, "MoE", (isinstance(each, MoE) for each in layers))
    _check_layers("vocabulary", vocabulary, "Embedding", (isinstance(each, Embedding) for each in layers))
    for module in layers:
        module._constraints = {}
        layout.split_parameters(module)
        layout.constrain_activations(module)
    for slot in model._slots():
        layout.store_in_slices(slot.module, slot.key, slot.tensor)
    return model._replace_tensors(lambda value: shard(value, mesh, layout.placements(value)))


def _check_layers(argument: str, axis: str | None, kinds: str, can_be_split: Iterable[object]) -> None:
    """A strategy that splits nothing would only repeat the work on every device."""
    if axis is not None and not any(can_be_split):
        raise ValueError(f"{argument}: got {axis!r}, but the model has no {kinds} layer to split")


class _Layout:
    def __init__(
        self,
        mesh: Mesh,
        data: Sequence[str],
        tensor: str | None,
        sequence: bool,
        expert: str | None,
        vocabulary: str | None,
        sharded_parameters: str | None,
    ) -> None:
        def dims(*names: str | None) -> list[int]:
            return sorted({mesh.dim(name) for name in names if name is not None})

        self.mesh, self.sequence = mesh, sequence
        self.tensor, self.expert, self.vocabulary = dims(tensor), dims(expert), dims(vocabulary)
        self.storage, self.batch = dims(sharded_parameters), dims(*data, expert, sharded_parameters)
        if set(self.tensor) & set(self.batch):
            raise ValueError(f"tensor: got {tensor!r}, wanted a mesh axis that does not also split the batch")
        if not isinstance(sequence, bool):
            raise TypeError(f"sequence: got {sequence!r}, wanted True or False; it uses the mesh axis of `tensor`")
        if sequence and not self.tensor:
            raise ValueError("sequence: got True without `tensor`, whose mesh axis it shares")
        self.splits: dict[int, Choice] = {}
        self.sliced: set[int] = set()

    def placements(self, value: Tensor) -> list[Placement]:
        return [self.splits.get(id(value), {}).get(dim, Replicate()) for dim in range(self.mesh.ndim)]

    def _split(self, value: Tensor | None, dims: Sequence[int], axis: int) -> None:
        if value is not None:
            self.splits.setdefault(id(value), {}).update(dict.fromkeys(dims, Shard(axis)))

    def split_parameters(self, module: Module) -> None:
        state = module.state_dict() if module._tensor_axes else {}
        for name, axis in module._tensor_axes:
            self._split(state.get(name), self.tensor, axis)
        if isinstance(module, MoE):
            for name in module._expert_parameters:
                self._split(getattr(module, name), self.expert, 0)
        table = module if isinstance(module, Embedding) else module.head if isinstance(module, LanguageModel) else None
        self._split(table.weight if table else None, self.vocabulary, 0)

    def store_in_slices(self, module: Module, name: str, value: Tensor) -> None:
        taken = self.splits.get(id(value), {})
        free = [axis for axis in range(value.ndim) if Shard(axis) not in taken.values()] or range(value.ndim)
        if self.storage and self.storage[0] not in taken and value._is_parameter and value.ndim:
            self._split(value, self.storage, max(free, key=lambda axis: value.shape[axis]))
            self.sliced.add(id(value))
        if id(value) in self.sliced:
            self._constrain(module, name, self.storage, Replicate(), "a sharded parameter is gathered for use")

    def constrain_activations(self, module: Module) -> None:
        if isinstance(module, LanguageModel):
            self._constrain(module, "ids", self.batch, Shard(0), "the batch is split")
            stream: Choice = {**dict.fromkeys(self.vocabulary, Replicate()), **dict.fromkeys(self.batch, Shard(0))}
            stream.update(dict.fromkeys(self.tensor if self.sequence else (), Shard(1)))
            reason = "each id's row comes from the device that holds it" if self.vocabulary else "the sequence is split"
            module._constrain("embedded", self.mesh, stream, reason)
        if self.sequence:
            entries, exits = (["input"], ["output"]) if module._tensor_axes else ([], [])
            entries += ["final"] * isinstance(module, LanguageModel)
            for point in entries:
                self._constrain(module, point, self.tensor, Replicate(), "the layer needs the whole sequence")
            for point in exits:
                self._constrain(module, point, self.tensor, Shard(1), "the sequence is split between layers")
        if isinstance(module, MoE):
            self._constrain(module, "slots", self.expert, Shard(0), "tokens go to their experts")
            self._constrain(module, "answers", self.expert, Shard(1), "tokens return from their experts")

    def _constrain(self, module: Module, point: str, dims: Sequence[int], placement: Placement, reason: str) -> None:
        if dims:
            module._constrain(point, self.mesh, dict.fromkeys(dims, placement), reason)
