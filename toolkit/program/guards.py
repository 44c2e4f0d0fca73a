"""Finds the Python state that a function can reach, and tells later whether any of it has changed.

The search follows closures, and the globals, classes and objects of the user's own code. A library's class opts in by
having `_untraced`: the names of those of its attributes on which no trace depends.
"""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import operator
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.core.interop import as_numpy
from toolkit.core.tensor import Tensor
from toolkit.program.trees import AnyArray, identity

TOOLKIT = str(Path(__file__).parents[1] / "_")[:-1]
_LIBRARIES = (TOOLKIT, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_END = (object(),)


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


class _Reading:
    """An iterable that calls `read` afresh each time, as a dict's view does."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


class Guard:
    """A snapshot of what `roots`, given by name, can reach."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.tensors: dict[Tensor, str] = {}
        """The tensors that were found, with their dotted names."""
        self._views: list[Iterable[Any]] = []
        self._parts: list[tuple[str, Iterable[Any], list[Any]]] = []
        self._pending = collections.deque(roots)
        self._last: list[tuple[str, Any]] = []  # so that a weight is named for its layer, not for its optimizer
        seen: dict[int, Any] = {}
        while self._pending or self._last:
            name, value = self._pending.popleft() if self._pending else self._last.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(name, value)
        self._snapshot: list[Any] = list(itertools.chain.from_iterable(self._views))
        self.add_tensors(self.tensors)

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Also watch whether these tensors keep their memory and their wish for a gradient."""
        for field in ("_pieces", "_requires_grad"):
            view = _Reading(functools.partial(map, operator.attrgetter(field), list(tensors)))
            self._watch(f"a tensor's {field[1:]}", view)
            self._snapshot += [*view, *_END]

    def holds(self) -> bool:
        return _same(list(itertools.chain.from_iterable(self._views)), self._snapshot)

    def changes(self) -> list[str]:
        """The names of the things that differ from the snapshot."""
        return list(dict.fromkeys(name for name, view, then in self._parts if not _same(list(view), then)))

    def _watch(self, name: str, *views: Iterable[Any]) -> None:
        for view in views:
            self._views += [view, _END]
            self._parts.append((name or "the layer", view, list(view)))

    def _follow(self, prefix: str, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            if not isinstance(value, int | float | str | types.NoneType):
                label = key if isinstance(key, str | int) else type(key).__name__
                self._pending.append((f"{prefix}.{label}" if prefix else str(label), value))

    def _watch_entries(self, prefix: str, mapping: Any, names: Iterable[str]) -> None:
        for name in names:
            self._watch(f"{prefix}.{name}".lstrip("."), _Reading(functools.partial(map, mapping.get, [name])))
            self._follow(prefix, [(name, mapping.get(name))])

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors[value] = name
        elif isinstance(value, dict):
            self._watch(name, value.keys(), value.values())
            self._follow(name, value.items())
        elif isinstance(value, list | tuple | set | collections.deque):
            if not isinstance(value, tuple):
                self._watch(name, value)
            self._follow(name, enumerate(value))
        elif isinstance(value, AnyArray):
            self._watch(name, _Reading(functools.partial(_fingerprint, value)))
        elif isinstance(value, np.random.Generator):
            self._watch(name, _Reading(lambda: [repr(value.bit_generator.state)]))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, functools.partial):
            self._pending += [(name, value.func), (name, value.args), (name, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, type):
            if _is_users(sys.modules.get(value.__module__)):
                names = [key for key in vars(value) if not key.startswith("__") or key == "__call__"]
                self._watch_entries(value.__name__, vars(value), names)
                self._pending += [(name, base) for base in value.__bases__]
        elif not isinstance(value, types.ModuleType):
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        if not (
            hasattr(kind, "_untraced") or kind is types.SimpleNamespace or _is_users(sys.modules.get(kind.__module__))
        ):
            return
        self._pending.append((name, kind))
        if not hasattr(value, "__dict__"):
            slots = getattr(kind, "__slots__", ())
            self._watch(name, _Reading(lambda: [getattr(value, slot, None) for slot in slots]))
            self._follow(name, [(slot, getattr(value, slot, None)) for slot in slots])
        elif ignored := getattr(kind, "_untraced", ()):
            names = [key for key in vars(value) if key not in ignored]
            self._watch(name, _Reading(functools.partial(map, vars(value).get, names)))
            # A wrapper adds nothing to the names of what it wraps.
            self._pending.append((name, vars(value).get("__wrapped__")))
            self._last.append((name, {key: vars(value)[key] for key in names}))
        else:
            self._pending.append((name, vars(value)))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, _Reading(functools.partial(_contents, cell)))
            self._follow("", [(name, value) for value in _contents(cell)])
        if is_library(code.co_filename):
            return
        self._watch(function.__name__, _Reading(lambda: (function.__code__, function.__defaults__)))
        self._follow(function.__name__, [("defaults", function.__defaults__), ("defaults", function.__kwdefaults__)])
        global_names, attribute_names = _names_used(code)
        self._watch_entries("", function.__globals__, global_names)
        for name in global_names:
            module = function.__globals__.get(name)
            if isinstance(module, types.ModuleType) and _is_users(module):
                self._watch_entries(name, vars(module), [each for each in attribute_names if each in vars(module)])


def _same(now: list[Any], then: list[Any]) -> bool:
    if len(now) != len(then):
        return False
    return all(map(operator.is_, now, then)) or all(
        new is old or identity(new) == identity(old) for new, old in zip(now, then, strict=True)
    )


def _fingerprint(array: Any) -> tuple[int, ...]:
    """An array that is not an argument becomes a constant of the program, so its contents matter."""
    values = as_numpy(array, "array")
    return () if values.dtype.hasobject else (zlib.crc32(np.ravel(values).view(np.uint8).data), *values.shape)


def _contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned yet
        return ()


def _is_users(module: types.ModuleType | None) -> bool:
    filename = getattr(module, "__file__", None)
    return not is_library(filename) if filename else module is None or module.__name__ == "__main__"


def _names_used(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that some code and the functions inside it use, and all the other names in them."""
    found = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    others = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_found, inner_others = _names_used(inner)
            found, others = found + inner_found, others + inner_others
    return list(dict.fromkeys(found)), list(dict.fromkeys(others))
