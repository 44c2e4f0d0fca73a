"""Finds the Python state that a function can reach, and tells later whether any of it has changed.

Closures, containers, and the globals, classes and objects of the user's code are searched at once. A class of the
toolkit opts in by having `_untraced`: the names of those of its attributes on which no trace depends. Modules and other
libraries' objects are too large for that, so they are searched once code that names them runs: see `observer.py`.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import functools
import gc
import operator
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.recording import recorder
from toolkit.core.tape import setting
from toolkit.core.tensor import Tensor
from toolkit.program import object_state as state
from toolkit.program.snapshots import Reading, Snapshot
from toolkit.program.trees import AnyArray
from toolkit.program.user_code import is_toolkits, is_users, is_users_class, names_in, nested_code

MAX_LIBRARY_ENTRIES = 10_000
"""Of one library object. They are all compared on each call."""
_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes])


@dataclass
class _Library:
    """The library object that the search is inside."""

    name: str
    is_reported: bool
    entries: int = 0


class _Path(NamedTuple):
    name: str
    link: Any = None
    """The last attribute or variable on the way: code that does not name it cannot get here. None if any code can."""
    library: _Library | None = None

    def to(self, label: Any, is_link: bool = False) -> _Path:
        label = label if isinstance(label, str | int) else type(label).__name__
        link = label if is_link and not self.library else self.link
        return _Path(f"{self.name}.{label}" if self.name else str(label), link, self.library)


class Guard(Snapshot):
    """A snapshot of what `roots`, given by name, can reach."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        super().__init__()
        self.tensors: dict[Tensor, str] = {}
        """The tensors that were found, with their dotted names."""
        self.unwatched: list[str] = []
        """What the function uses, and cannot be watched."""
        self.generators: dict[str, tuple[Any, object]] = {}
        """Random generators, with their states when they were found. They matter only if the function draws."""
        self._pending = collections.deque((_Path(name), value) for name, value in roots)
        self._last: list[tuple[_Path, Any]] = []  # so that a weight is named for its layer, not for its optimizer
        self._unnamed: list[tuple[_Path, Any]] = []
        self._modules: list[tuple[_Path, Mapping[str, Any]]] = []
        self._named: set[Any] = {None}
        self._uses_reflection = False
        self._seen: dict[Any, Any] = {}
        self._objects: list[Any] = []
        self._caches: list[tuple[_Path, Any]] = []
        self._special_methods: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self._not_just_listed: set[Tensor] = set()
        self._tests_identity = False
        self._search()
        self.tests_identity = self._tests_identity
        """Whether the code that was found at once can tell a tensor from an equal one."""
        self.held = set(self.tensors if self.tests_identity else self._not_just_listed)
        """The tensors that the function could recognise in its arguments. Plain items of lists are mostly batches."""

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Also watch whether these tensors keep their memory and their wish for a gradient."""
        if tensors := list(tensors):
            for field in ("_pieces", "_requires_grad"):
                self.watch(f"a tensor's {field[1:]}", Reading(map, operator.attrgetter(field), tensors))

    def add(self, name: str, value: Any) -> None:
        self._pending.append((_Path(name), value))
        self._search()

    def add_code(self, code: types.CodeType, scope: Mapping[str, Any]) -> None:
        """Code of the user's is about to run."""
        names = names_in(code)
        self._named |= {*names.everything, code}
        self._uses_reflection |= not names.everything.isdisjoint(("__dict__", "attrgetter"))
        self._watch_entries(_Path(""), scope, names.globals)
        added = [name for name in names.globals if name not in scope and not callable(vars(builtins).get(name, len))]
        self._watch_entries(_Path(""), vars(builtins), added)
        self._pending += [(_Path(""), method) for method in self._special_methods.pop(code, ())]
        self._search()

    def add_cached_results(self) -> None:
        """Called once the function has run, since that may have filled the caches that it names."""
        for path, cache in list(self._caches):
            self._follow(path, (("result", each) for each in state.cached_results(cache)))
        self._search()

    def add_reflection(self, scope: Mapping[str, Any] | None = None) -> None:
        """The function looks names up by strings, perhaps in these globals, so any name may be used."""
        self._uses_reflection = True
        self._modules += [(_Path(""), scope)] if scope else []
        self._search()

    @setting(recorder, None)  # it may read values
    def _search(self) -> None:
        known = len(self.tensors)
        while True:
            while self._pending or self._last:
                self._visit(*(self._pending.popleft() if self._pending else self._last.pop()))
            waiting, self._unnamed = self._unnamed, []
            for path, value in waiting:
                self._visit_library_object(path, value)
            for path, members in self._modules:
                self._watch_module(path, members)
            if not self._pending:
                break
        self.add_tensors(list(self.tensors)[known:])
        objects, self._objects = self._objects, []
        if objects:
            self.watch("an object's class", Reading(map, type, objects), Reading(map, state.own_attributes, objects))

    def _is_new(self, value: Any, *key: Any) -> bool:
        is_new = (id(value), *key) not in self._seen
        self._seen[id(value), *key] = value
        return is_new

    def _follow(self, path: _Path, items: Iterable[tuple[Any, Any]], are_links: bool = False) -> None:
        self._pending += [(path.to(key, are_links), value) for key, value in items if type(value) not in _SCALARS]

    def _watch_entries(self, path: _Path, mapping: Mapping[str, Any], names: Iterable[str]) -> None:
        if names := [name for name in names if self._is_new(mapping, "entry", name)]:
            self.watch([path.to(name).name for name in names], Reading(map, mapping.get, names))
            self._follow(path, [(name, mapping.get(name)) for name in names], are_links=True)

    def _watch_module(self, path: _Path, members: Mapping[str, Any]) -> None:
        names = [name for name in self._named if isinstance(name, str) and not name.startswith("__")]
        if not self._uses_reflection:
            names = [name for name in names if name in members]
        else:  # any name may be looked up, and one that is absent may come
            is_own = is_users(members)
            names += [key for key, each in members.items() if key[:2] != "__" and (is_own or type(each) in _SCALARS)]
        self._watch_entries(path, members, sorted(set(names)))

    def _visit(self, path: _Path, value: Any) -> None:
        if path.library and not self._has_room(path.library, value):
            return
        if isinstance(value, Tensor):
            return self._visit_tensor(path, value)
        if not self._is_new(value, "link", path.link):
            return
        if isinstance(value, (dict, *state.COLLECTIONS)):
            self._visit_container(path, value)
        if isinstance(value, state.GENERATORS):
            self.generators[path.name] = (value, state.generator_state(value))
        elif isinstance(value, types.MethodType):
            self._pending += [(path, value.__self__), (path, value.__func__)]
        elif isinstance(value, functools.partial):
            self._pending += [(path, value.func), (path, value.args), (path, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif issubclass(type(value), types.FunctionType | type | AnyArray | np.void):  # `__class__` may be overridden
            if self._is_new(value):
                self._visit_definition_or_array(path, value)
        elif type(value) not in (dict, *state.COLLECTIONS, *_SCALARS):
            self._visit_object(path, value)

    def _has_room(self, library: _Library, value: Any) -> bool:
        library.entries += len(value) if isinstance(value, (dict, *state.COLLECTIONS)) else 1
        if library.entries > MAX_LIBRARY_ENTRIES and library.is_reported:
            self.unwatched.append(f"{library.name} (too large a library object)")
            library.is_reported = False
        return library.entries <= MAX_LIBRARY_ENTRIES

    def _visit_tensor(self, path: _Path, tensor: Tensor) -> None:
        if tensor._requires_grad or not path.name.rpartition(".")[2].isdigit():
            self._not_just_listed.add(tensor)
        self.tensors.setdefault(tensor, path.name)

    def _visit_container(self, path: _Path, value: Any) -> None:
        if isinstance(value, dict):
            if self._is_new(value, "items"):
                self.watch(path.name, value.keys(), dict.values(value))
            self._follow(path, [*dict.items(value), *(("key", key) for key in value)])
            return
        if self._is_new(value, "items") and not isinstance(value, tuple | frozenset):
            self.watch(path.name, value)
        self._follow(path, enumerate(value) if isinstance(value, list | tuple) else (("item", each) for each in value))

    def _visit_definition_or_array(self, path: _Path, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif not isinstance(value, type):
            self.watch(path.name, Reading(state.array_fingerprint, value))
            if isinstance(value, np.ndarray) and value.dtype == object:
                self._follow(path, enumerate(value.flat))
        elif state.is_written_in_python(value):
            members, own = vars(value), _Path(value.__name__)
            self._pending += [(own, base) for base in (*value.__bases__, type(value))]
            if is_users_class(value):
                # Python itself adds a few, as when an object is first copied.
                names = [key for key in members if not key.startswith("__") or callable(members[key])]
                self.watch(own.name, Reading(lambda: [len(members) - ("__slotnames__" in members)]))
                self.watch([own.to(name).name for name in names], Reading(map, members.get, names))
                for method in (members[key] for key in names if isinstance(members[key], types.FunctionType)):
                    self._special_methods[method.__code__].append(method)  # `__init__` matters only if it runs
                names = [key for key in names if not key.startswith("__") or key == "__call__"]
                self._follow(own, [(name, members[name]) for name in names if name != "_abc_impl"], are_links=True)
            else:
                self.watch(own.name, Reading(map, members.get, [key for key in members if not key.startswith("_")]))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, own = function.__code__, _Path(function.__name__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.watch(name, Reading(state.cell_contents, cell))
            self._follow(_Path(""), [(name, value) for value in state.cell_contents(cell)], are_links=True)
        if not is_users(function.__globals__):
            return
        fields = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
        self.watch(own.name, Reading(fields, function), vars(function).values())
        self._follow(own._replace(link=code), [("defaults", each) for each in fields(function)[1:]])
        self._follow(own, vars(function).items(), are_links=True)
        # Before anything has run, `to_static` and `complete` need to know the tensors that it may use.
        for names in map(names_in, nested_code(code)):
            self._tests_identity |= names.tests_identity
            self._watch_entries(_Path(""), function.__globals__, names.globals)
            for name, module in _modules_among(function.__globals__, names.globals):
                self._watch_entries(_Path(name), vars(module), sorted(names.everything & vars(module).keys()))

    def _visit_object(self, path: _Path, value: Any) -> None:
        kind = type(value)
        is_open = hasattr(kind, "_untraced") or kind in state.NAMESPACES or is_users_class(kind)
        if is_open and not isinstance(value, types.ModuleType):
            if self._is_new(value):
                self._visit_attributes(_Path(path.name), value)
            if not isinstance(value, (dict, *state.COLLECTIONS)) and state.hides_state(kind):
                self._unnamed.append((path, value))
        elif isinstance(value, types.ModuleType) or not is_toolkits(kind):
            self._unnamed.append((path, value))

    def _visit_attributes(self, path: _Path, value: Any) -> None:
        kind = type(value)
        self._pending.append((path, kind))
        if slots := state.slot_names(kind):
            self.watch([path.to(name).name for name in slots], Reading(state.slot_values, value, slots))
            self._follow(path, zip(slots, state.slot_values(value, slots), strict=True), are_links=True)
        if not kind.__dictoffset__ and not isinstance(value, threading.local):
            return
        members = state.own_attributes(value)
        if ignored := getattr(kind, "_untraced", ()):
            names = [key for key in members if key not in ignored]
            self.watch(path.name, Reading(map, members.get, names), Reading(lambda: [len(members)]))
            # A wrapper adds nothing to the names of what it wraps.
            self._pending.append((path, members.get("__wrapped__")))
            self._last += [(path.to(key, is_link=True), members[key]) for key in reversed(names)]
            return
        if isinstance(value, threading.local):
            self.watch(path.name, Reading(lambda: vars(value).values()))
        else:
            self.watch(path.name, members.keys(), members.values())
            self._objects.append(value)
        self._follow(path, members.items(), are_links=True)

    def _visit_library_object(self, path: _Path, value: Any) -> None:
        is_named = path.link in self._named
        if not is_named and (issubclass(type(value), Iterator) or not self._uses_reflection):
            self._unnamed.append((path, value))
            return
        if isinstance(value, types.ModuleType):
            if self._is_new(value) and (not path.library or is_users(vars(value))):
                self._modules.append((_Path(path.name), vars(value)))
            return
        if state.is_inert(value) or not self._is_new(value, "library"):
            return
        # A library's function is taken at its word, however much it refers to.
        library = path.library or _Library(path.name, is_named and not callable(value))
        inside = _Path(path.name, None, library)
        if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            self._pending += [(path, value.__self__)] * (not isinstance(value.__self__, types.ModuleType))
        elif isinstance(value, weakref.ref | contextvars.ContextVar):
            read = value if isinstance(value, weakref.ref) else functools.partial(value.get, None)
            self.watch(path.name, Reading(lambda: [read()]))
            self._pending.append((path, read()))
        elif isinstance(value, state.VIEWS):
            self._pending += [(path, each) for each in gc.get_referents(value)]
        elif state.is_immutable(value):
            pass
        elif state.buffer_fingerprint(value):
            self.watch(path.name, Reading(state.buffer_fingerprint, value))
        elif not state.hides_state(type(value)):
            self._visit_attributes(inside, value)
        elif callable(value):
            if hasattr(value, "cache_parameters") and is_users(getattr(value.__wrapped__, "__globals__", vars(gc))):
                self._caches.append((inside, value))
        elif library.is_reported:
            self.unwatched.append(f"{library.name} (a {type(value).__name__})")
            library.is_reported = False


def _modules_among(scope: Mapping[str, Any], names: Iterable[str]) -> Iterator[tuple[str, types.ModuleType]]:
    for name in names:
        if isinstance(module := scope.get(name), types.ModuleType) and is_users(vars(module)):
            yield name, module
