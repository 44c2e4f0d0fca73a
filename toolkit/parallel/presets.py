"""The keywords of `parallelize`, as plans. They know the built-in layers, wherever those lie in a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from toolkit.nn.containers import ModuleList, Sequential
from toolkit.nn.language_model import LanguageModel
from toolkit.nn.layers import Embedding
from toolkit.nn.module import Module
from toolkit.nn.moe import MoE
from toolkit.parallel import styles
from toolkit.parallel.paths import Layers, Paths, joined
from toolkit.parallel.stages import Stages
from toolkit.parallel.styles import Place, Style
from toolkit.sharding import Replicate, Shard

CONTEXT_METHODS = {"ring": styles.Ring, "ulysses": styles.Ulysses}


def preset(
    model: Module,
    *,
    data: str | Sequence[str] = (),
    tensor: str | None = None,
    sequence: bool = False,
    expert: str | None = None,
    vocabulary: str | None = None,
    sharded_parameters: str | None = None,
    context: str | None = None,
    pipeline: str | None = None,
    context_method: str = "ring",
) -> dict[str, list[Style]]:
    """The plan that these keywords of `tk.parallelize` stand for, to read or to change."""
    batch = [axis for axis in (*as_axes(data), expert, sharded_parameters) if axis is not None]
    _check_axes(batch, tensor=tensor, context=context, pipeline=pipeline)
    if not isinstance(sequence, bool):
        raise TypeError(f"sequence: got {sequence!r}, wanted True or False; it uses the mesh axis of `tensor`")
    if sequence and tensor is None:
        raise ValueError("sequence: got True without `tensor`, whose mesh axis it shares")
    if context_method not in CONTEXT_METHODS:
        raise ValueError(f"context_method: got {context_method!r}, wanted 'ring' or 'ulysses'")
    layers, plan = dict(model.named_modules()), _Plan()
    languages = {path: each for path, each in layers.items() if isinstance(each, LanguageModel)}
    for path in languages or [""]:
        plan.add(path, *map(styles.Batch, dict.fromkeys(batch)))
        plan.add(path, *([] if context is None else [CONTEXT_METHODS[context_method](context)]))
    if tensor is not None:
        split = _found(
            "tensor", tensor, "attention, feed-forward or MoE", [p for p, each in layers.items() if each._tensor_axes]
        )
        for path in split:
            state = layers[path].state_dict()
            for name, axis in (each for each in layers[path]._tensor_axes if each[0] in state):
                plan.add(joined(path, name), Place({tensor: Shard(axis)}))
            if sequence:
                plan.add(joined(path, "input"), Place({tensor: Replicate()}, styles.WHOLE_SEQUENCE))
                plan.add(joined(path, "output"), Place({tensor: Shard(1)}, styles.SPLIT_SEQUENCE))
    if expert is not None:
        for path in _found("expert", expert, "MoE", [path for path, each in layers.items() if isinstance(each, MoE)]):
            plan.add(path, styles.Expert(expert))
    if vocabulary is not None:
        tables = [path for path, each in layers.items() if isinstance(each, Embedding)]
        heads = [joined(path, "head") for path, each in languages.items() if each.head]
        for path in _found("vocabulary", vocabulary, "Embedding", tables) + heads:
            plan.add(joined(path, "weight"), styles.Vocabulary(vocabulary))
    for path in languages:
        stream = ({} if vocabulary in (None, *batch, context) else {vocabulary: Replicate()}) | (
            {tensor: Shard(1)} if sequence else {}
        )
        reason = "the sequence is split" if vocabulary is None else "each id's row comes from the device that holds it"
        plan.add(joined(path, "embedded"), *([Place(stream, reason)] if stream else []))  # type: ignore[arg-type]
        plan.add(
            joined(path, "final"),
            *([Place({tensor: Replicate()}, styles.WHOLE_SEQUENCE)] if sequence and tensor is not None else []),
        )
    plan.add("", *([] if sharded_parameters is None else [styles.FullyShard(sharded_parameters)]))
    if pipeline is not None:
        plan.add(layer_list(model), Stages(pipeline))
    return dict(plan)


class _Plan(dict[str, list[Style]]):
    def add(self, path: str, *added: Style) -> None:
        if added:
            self.setdefault(path, []).extend(added)


def as_axes(data: str | Sequence[str]) -> list[str]:
    if not isinstance(data, str | Iterable):
        raise TypeError(f"data: got {data!r}, wanted the name of a mesh axis, or several")
    return [data] if isinstance(data, str) else list(data)


def _check_axes(batch: list[str], **others: str | None) -> None:
    for argument, axis in others.items():
        if axis is not None and axis in batch:
            raise ValueError(f"{argument}: got {axis!r}, wanted a mesh axis that does not also split the batch")
        if axis is not None and (first := next(name for name in others if others[name] == axis)) != argument:
            raise ValueError(f"{argument}: got {axis!r}, wanted a mesh axis that is not also that of `{first}`")


def _found(argument: str, axis: str, kinds: str, paths: list[str]) -> list[str]:
    """A strategy that splits nothing would only repeat the work on every device."""
    if not paths:
        raise ValueError(f"{argument}: got {axis!r}, but the model has no {kinds} layer to split; give a plan= instead")
    return paths


def layer_list(model: Module) -> str:
    """The path of the list that holds most of the model's parameters; the outermost, if several hold the same."""
    sizes = {}
    for path, value in Paths(model).targets:
        if isinstance(value, Layers | Sequential | ModuleList):
            layers = value.items if isinstance(value, Layers) else [value]
            count = len(value.items if isinstance(value, Layers) else value)
            sizes[path] = count > 1, sum(slot.tensor.size for layer in layers for slot in layer._slots())
    if not sizes:
        raise ValueError(f"pipeline: {type(model).__name__} has no list of layers and no Sequential to cut into stages")
    return max(sizes, key=sizes.__getitem__)
