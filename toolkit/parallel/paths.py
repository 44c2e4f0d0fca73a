"""The dotted paths of a model, and the patterns of a plan that pick among them."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from toolkit.core.tensor import Tensor
from toolkit.nn.module import Module
from toolkit.nn.points import ENDS


class Point(NamedTuple):
    layer: Module
    name: str


class Layers(NamedTuple):
    """A plain list or dict of layers."""

    items: tuple[Module, ...]


class Target(NamedTuple):
    path: str
    value: Module | Tensor | Point | Layers

    @property
    def kind(self) -> str:
        value = self.value
        names = {Tensor: "a tensor", Point: "a reshard point", Layers: "a list of layers"}
        return names.get(type(value), f"a {type(value).__name__}")


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def targets_in(
    module: Module, held: Container[int], path: str = "", above: tuple[Module, ...] = ()
) -> Iterator[Target]:
    """In the order in which the model was put together."""
    yield Target(path, module)
    members = [(name, each) for name, each in module._members() if not any(each is outer for outer in (*above, module))]
    for holder, group in itertools.groupby(members, lambda member: member[0].rpartition(".")[0]):
        own = list(group)
        if holder and (layers := tuple(each for _, each in own if isinstance(each, Module))):
            yield Target(joined(path, holder), Layers(layers))
        for name, each in own:
            if isinstance(each, Module):
                yield from targets_in(each, held, joined(path, name), (*above, module))
            elif id(each) in held:
                yield Target(joined(path, name), each)
    taken = {name for name, _ in members}
    yield from (
        Target(joined(path, name), Point(module, name)) for name in (*ENDS, *module.reshard_points) if name not in taken
    )


class Paths:
    def __init__(self, model: Module) -> None:
        self.targets = list(targets_in(model, {id(slot.tensor) for slot in model._slots()}))
        self._by_path = {target.path: target for target in self.targets}
        self._parts = [target.path.split(".") if target.path else [] for target in self.targets]

    def matching(self, pattern: Any) -> list[Target]:
        """``*`` stands for one name or a part of one, ``**`` for any number of names, and ``{a,b}`` for either."""
        if not isinstance(pattern, str):
            raise TypeError(f"plan: got the key {pattern!r}, wanted a path such as 'blocks.*.up'")
        if pattern in self._by_path:
            return [self._by_path[pattern]]
        found: list[Target] = []
        for each in _alternatives(pattern):
            wanted = each.split(".")
            # A wildcard does not reach the points, or "blocks.*" would also be "blocks.input".
            own = [
                target
                for target, parts in zip(self.targets, self._parts, strict=True)
                if _matches(wanted, parts) and not (isinstance(target.value, Point) and wanted[-1] != parts[-1])
            ]
            if not own:
                raise ValueError(f"plan: {each!r} matches no layer, tensor or reshard point{self._hint(each)}")
            found += own
        return found

    def _hint(self, pattern: str) -> str:
        known = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", target.path) for target in self.targets)
        close = difflib.get_close_matches(pattern, list(filter(None, known)), 3, cutoff=0.3)
        return f"; the nearest are {', '.join(map(repr, close))}" if close else ""


def _alternatives(pattern: str) -> list[str]:
    pieces = re.split(r"\{([^{}]*)\}", pattern)
    choices = [
        [each.strip() for each in piece.split(",")] if index % 2 else [piece] for index, piece in enumerate(pieces)
    ]
    return ["".join(each) for each in itertools.product(*choices)]


def _matches(wanted: Sequence[str], parts: Sequence[str]) -> bool:
    if wanted and wanted[0] == "**":
        return any(_matches(wanted[1:], parts[skipped:]) for skipped in range(len(parts) + 1))
    if not wanted or not parts:
        return not wanted and not parts
    return fnmatch.fnmatchcase(parts[0], wanted[0]) and _matches(wanted[1:], parts[1:])
