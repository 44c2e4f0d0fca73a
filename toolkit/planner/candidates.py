"""The ways of using some devices for a model, and how each is put on it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from toolkit.nn.language_model import LanguageModel
from toolkit.nn.layers import Embedding, Linear
from toolkit.nn.module import Module
from toolkit.nn.moe import MoE
from toolkit.parallel import Colwise, Rowwise
from toolkit.parallel.paths import joined
from toolkit.parallel.presets import layer_list
from toolkit.program.recompute import Recomputed, recompute
from toolkit.program.wrapper import unwrapped
from toolkit.sharding import Mesh

Strategy = dict[str, Any]
MAX_CONTEXT_DEVICES = 64


class Candidate(NamedTuple):
    """First the sizes of the mesh axes. Those that communicate most come last, where ranks share a node."""

    pp: int
    dp: int
    ep: int
    cp: int
    tp: int
    is_sharded: bool
    sequence: bool
    microbatches: int
    recompute: bool
    reduce_each: bool

    @property
    def mesh(self) -> Mesh:
        return Mesh({name: size for name, size in zip(self._fields[:5], self, strict=False) if size > 1} or {"dp": 1})


def list_of(model: Module) -> Any:
    """The model's list of layers, or None."""
    try:
        path = layer_list(model)
    except ValueError:
        return None
    found: Any = model
    for name in filter(None, path.split(".")):
        found = (
            found[int(name)]
            if name.isdecimal()
            else found[name]
            if isinstance(found, Mapping)
            else getattr(found, name)
        )
    return None if isinstance(found, Mapping) else found


def recomputes(model: Module) -> bool:
    if isinstance(model, LanguageModel):
        return model.config.recompute  # type: ignore[attr-defined]
    return any(isinstance(each, Recomputed) for each in list_of(model) or ())


def set_recompute(model: Module, wanted: bool = True) -> None:
    if isinstance(model, LanguageModel):
        model.config = dataclasses.replace(model.config, recompute=wanted)  # type: ignore[attr-defined]
        return
    layers: Any = list_of(model) or []
    for index, layer in enumerate(layers):
        if isinstance(layer, Module if wanted else Recomputed):
            layers[index] = recompute(layer) if wanted else unwrapped(layer)


def mixtures(model: Module) -> list[MoE]:
    return [layer for _, layer in model.named_modules() if isinstance(layer, MoE)]


def paired_linears(model: Module) -> dict[str, Any]:
    """Megatron's plan for each `Linear` that widens, and is followed among its siblings by one that narrows again."""
    plan: dict[str, Any] = {}
    for path, layer in model.named_modules():
        own = [(joined(path, name), each) for name, each in layer._children() if isinstance(each, Linear)]
        for (first, up), (second, down) in itertools.pairwise(own):
            (hidden, width), (out, inner) = up.weight.shape, down.weight.shape
            if first not in plan and hidden == inner >= max(width, out):
                plan |= {first: Colwise("tp"), second: Rowwise("tp")}
    return plan


class Space:
    """What a model allows. A `plan` is the user's own, for the mesh axis "tp"."""

    def __init__(self, model: Module, plan: Any, length: int, has_attention: bool) -> None:
        layers, listed = [layer for _, layer in model.named_modules()], list_of(model)
        self.is_ours = plan is None and any(layer._tensor_axes for layer in layers)
        self.tensor: Strategy = (
            {"tensor": "tp"} if self.is_ours else {"plan": paired_linears(model) if plan is None else plan}
        )
        if self.is_ours and any(isinstance(layer, Embedding) for layer in layers):
            self.tensor["vocabulary"] = "tp"
        config = model.config if isinstance(model, LanguageModel) else None  # type: ignore[attr-defined]
        self.heads = (
            math.gcd(config.heads, getattr(config, "key_heads", 0))
            if config
            else 0
            if self.tensor != {"plan": {}}
            else 1
        )
        """Tensor parallelism must divide this; 0 allows any size."""
        self.experts = math.gcd(*(layer.router.shape[1] for layer in mixtures(model))) or 1
        self.layers = max(sum(bool(hasattr(each, "_slots") and each._slots()) for each in listed or ()), 1)
        self.halves = length // 2 if has_attention and not length % 2 else 1
        self.has_sequence = self.is_ours and config is not None
        self.recompute = (
            [True] if recomputes(model) else [False, True] if config or hasattr(listed, "__setitem__") else [False]
        )

    def candidates(self, devices: int, batch: int) -> Iterator[Candidate]:
        sizes = divisors(devices)
        for pp, ep, cp, tp in itertools.product(
            [size for size in sizes if size <= self.layers],
            [size for size in sizes if not self.experts % size],
            [size for size in sizes if not self.halves % size and size <= MAX_CONTEXT_DEVICES],
            [size for size in sizes if not self.heads % size],
        ):
            dp, remainder = divmod(devices, pp * ep * cp * tp)
            if remainder or batch % (dp * ep):
                continue
            either = [False, True]
            for is_sharded, sequence, microbatches, again in itertools.product(
                either[: min(dp, 2)],
                either[: 1 + (tp > 1 and self.has_sequence)],
                divisors(batch // (dp * ep)),
                self.recompute,
            ):
                for reduce_each in either[: 1 + (is_sharded and microbatches > 1)]:
                    yield Candidate(pp, dp, ep, cp, tp, is_sharded, sequence, microbatches, again, reduce_each)

    def strategy(self, chosen: Candidate) -> Strategy:
        parts: dict[str, Strategy] = {
            "pp": {"pipeline": "pp"},
            "dp": {"sharded_parameters" if chosen.is_sharded else "data": "dp"},
            "ep": {"expert": "ep"},
            "cp": {"context": "cp"},
            "tp": self.tensor | ({"sequence": True} if chosen.sequence else {}),
        }
        return {name: value for axis in chosen.mesh.axis_names for name, value in parts[axis].items()}


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
