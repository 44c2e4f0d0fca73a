"""Scopes, through which a forward run hands its activations to backward, and their pool."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from toolkit.core.tensor import Tensor


class Scope(Mapping[str, Tensor | None]):
    """The values of one run by name. The name of a freed value remains, and maps to None."""

    def __init__(self) -> None:
        self.reusable = True
        """False from a forward run until its backward."""
        self._values: dict[Any, Any] = {}
        self._awaits: int | None = None  # the program whose backward can run here
        self._write_counts: list[tuple[str, int]] = []

    def __getitem__(self, name: str) -> Tensor | None:
        return self._values[name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._values[name] = tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    __hash__, __eq__ = object.__hash__, object.__eq__

    @property
    def held(self) -> list[str]:
        """The names that have not been freed."""
        return [name for name, tensor in self._values.items() if tensor is not None]

    def _release(self) -> None:
        gc_scope(self)
        self._awaits, self.reusable = None, True

    def __repr__(self) -> str:
        return f"<Scope: {len(self.held)} of {len(self)} values held, {'reusable' if self.reusable else 'reserved'}>"


def gc_scope(scope: Scope, persistent_names: Iterable[str] = ()) -> None:
    """Drop the scope's hold on every value but those named. Tensors that were handed out stay valid."""
    if not isinstance(scope, Scope):
        raise TypeError(f"scope: got {type(scope).__name__}, wanted a Scope")
    if isinstance(persistent_names, str):
        raise TypeError(f"persistent_names: got the string {persistent_names!r}, wanted a collection of names")
    values = scope._values
    spared = {name: values[name] for name in persistent_names if name in values}
    scope._values = dict.fromkeys(values) | spared


class ScopePool:
    """The step scopes of one trace. Forwards that await their backwards hold one each."""

    def __init__(self) -> None:
        self._scopes: dict[Hashable, list[Scope]] = {}
        self._taking = threading.Lock()

    def take(self, key: Hashable = None) -> Scope:
        """Reserve the first reusable scope of that key, or a new one."""
        with self._taking:
            scopes = self._scopes.setdefault(key, [])
            for scope in scopes:
                if scope.reusable:
                    break
            else:
                scopes.append(scope := Scope())
            scope.reusable = False
            return scope

    def __iter__(self) -> Iterator[Scope]:
        return (scope for scopes in self._scopes.values() for scope in scopes)

    def __len__(self) -> int:
        return sum(map(len, self._scopes.values()))
