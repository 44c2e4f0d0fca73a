"""Describes everything that can change a kernel's PTX, so that the PTX can be cached on disk."""

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import os
import sys
import types
import weakref
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.emulator.cache import digest

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
# What these define is pinned by the versions in the key.
PINNED = frozenset(("numba", "numba_cuda", "llvmlite", "numpy", "ml_dtypes", *sys.stdlib_module_names))
COMPILER_PACKAGES = ("numba", "llvmlite", "numpy", "ml_dtypes", "nvidia_nvvm", "nvidia_cuda_n", "nvidia_nvjitlink")


class UnknownObjectError(Exception):
    """The kernel depends on something whose effect on the code cannot be described."""


def kernel_key(kernel: Any, *settings: object) -> str | None:
    """A key that changes whenever the kernel's PTX might, or None if no such key can be made."""
    try:
        return digest(_Describer().describe_kernel(kernel), settings, _environment())
    except (UnknownObjectError, RecursionError):
        return None


@functools.cache
def _environment() -> object:
    # Folder names give the versions without reading every package's metadata.
    folders = [folder for entry in sys.path if os.path.isdir(entry) for folder in Path(entry).glob("*.dist-info")]
    packages = sorted(folder.name for folder in folders if folder.name.startswith(COMPILER_PACKAGES))
    settings = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("NUMBA_") and not any(word in name for word in ("THREAD", "CACHE"))
    )
    own_source = [Path(__file__).with_name(name).read_bytes() for name in ("fingerprint.py", "compiler.py")]
    return digest(sys.version, metadata.version("numba"), packages, settings, own_source)


def _is_pinned(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in PINNED


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _names(function: types.FunctionType) -> frozenset[str]:
    """The globals and attributes that a function may look up."""
    names: set[str] = set()
    for code in _nested_code(function.__code__):
        names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
        if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
            imported = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
            if not all(map(_is_pinned, imported)):
                raise UnknownObjectError
    return frozenset(names)


def _is_numba_type(kind: type) -> bool:
    return any(base.__name__ == "Type" and base.__module__.startswith("numba") for base in kind.__mro__)


def _written_members(kind: type) -> Iterator[tuple[str, object]]:
    """A class's methods and constants, without what Python generates for it."""
    for name, member in vars(kind).items():
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(member, types.FunctionType):
            if member.__code__.co_filename != "<string>" and not _is_pinned(member.__globals__.get("__name__")):
                yield name, member
        elif not (name[0] == name[-1] == "_" or name == "_abc_impl" or inspect.isdatadescriptor(member)):
            yield name, member


def _definitions(module_name: str) -> list[object]:
    """The functions and classes of a module that defines a Numba type: its data model and lowerings are there."""
    module = sys.modules.get(module_name)
    if not hasattr(module, "__file__"):  # in a notebook, a registration can outlive its name
        raise UnknownObjectError
    members = [each for each in vars(module).values() if isinstance(each, types.FunctionType | type)]
    return [member for member in members if member.__module__ == module_name]


def _extensions() -> Iterator[tuple[Any, Any]]:
    """(function or attribute name, template) for each `@overload` and the like that is not Numba's own."""
    for module_name in ("numba.core.typing.templates", "numba.cuda.typing.templates"):
        registry = getattr(sys.modules.get(module_name), "builtin_registry", None)
        found = [(getattr(template, "_attr", None), template) for template in getattr(registry, "attributes", ())]
        for target, type in getattr(registry, "globals", ()):
            found += [(target, template) for template in getattr(type, "templates", ())]
        for target, template in found:
            owner = getattr(template, "_overload_func", target)
            if not _is_pinned(getattr(owner, "__module__", None) or "numba") and not hasattr(target, "_defn"):
                yield target, template


# Numba freezes a function's globals when it first compiles it. If they have changed since, the code that it
# reuses no longer matches the description, and must not be stored under it.
_first_descriptions: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class _Describer:
    """Functions and classes are the nodes of a graph. Each is described once, and has links to those it names."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.links: list[Any] = []  # of the node being described
        self.open_modules: set[int] = set()
        self.names: set[str] = set()

    def describe_kernel(self, kernel: Any) -> object:
        """The kernel, and the extensions that it reaches, which are registered apart from what they extend."""
        parts, unused = [self.describe(kernel)], list(_extensions())
        for node in self.nodes:  # grows as it is read
            parts.append(self.describe_node(node))
            if isinstance(node, type) and _is_numba_type(node):
                parts.append(self.describe(_definitions(node.__module__)))
            if node is self.nodes[-1]:
                while used := [template for target, template in unused if self.reaches(target)]:
                    unused = [entry for entry in unused if entry[1] not in used]
                    parts += map(self.describe_extension, used)
        return parts

    def describe_node(self, node: Any) -> object:
        self.links = []
        description = digest(self.describe_class(node) if isinstance(node, type) else self.describe_function(node))
        identity = digest(description, [id(link) for link in self.links])
        if _first_descriptions.setdefault(node, identity) != identity:
            raise UnknownObjectError
        return description, [self.numbers[id(link)] for link in self.links]

    def link(self, node: Any) -> object:
        if id(node) not in self.numbers:
            self.numbers[id(node)] = len(self.nodes)
            self.nodes.append(node)
        self.links.append(node)
        return node.__module__, node.__qualname__

    def describe_extension(self, template: Any) -> object:
        if not hasattr(template, "_overload_func"):
            raise UnknownObjectError
        return self.describe((template._overload_func, getattr(template, "_jit_options", None)))

    def reaches(self, target: Any) -> bool:
        if isinstance(target, str):
            return target in self.names
        if _is_pinned(module := getattr(target, "__module__", "numpy")):
            return module == "_operator" or getattr(target, "__name__", "") in self.names
        return id(target) in self.numbers

    def describe(self, value: Any, names: frozenset[str] = frozenset()) -> object:
        """`names` are those that the enclosing function mentions: the attributes it may take of a module."""
        if type(value) in PLAIN:
            return repr(value)
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                raise UnknownObjectError
            layout = str(value.dtype), value.shape, value.strides
            return type(value).__name__, layout, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple | list):
            return self.describe(type(value)), [self.describe(item, names) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item, names)) for item in value)
        if isinstance(value, dict):
            return [(self.describe(key), self.describe(item, names)) for key, item in value.items()]
        if isinstance(value, types.ModuleType):
            return self.describe_module(value, names)
        return self.describe_object(value)

    def describe_object(self, value: Any) -> object:
        if isinstance(value, types.CodeType):
            return self.describe_code(value)
        if isinstance(value, types.FunctionType | type | types.BuiltinFunctionType | np.ufunc):
            module, name = getattr(value, "__module__", "numpy"), getattr(value, "__qualname__", value.__name__)
            is_method = not isinstance(getattr(value, "__self__", None), types.ModuleType | None)
            if _is_pinned(module) and "<locals>" not in name and not is_method:
                return module, name
            if isinstance(value, types.FunctionType | type):
                return self.link(value)
        elif isinstance(value, enum.Enum):
            return self.describe((type(value), value.name, value.value))
        elif isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        elif dataclasses.is_dataclass(value):
            return self.describe((type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]))
        elif _is_pinned(type(value).__module__):
            return self.describe_library_object(value)
        elif _is_numba_type(type(value)):
            return self.describe(type(value)), repr(value)
        raise UnknownObjectError

    def describe_class(self, kind: type) -> object:
        members: dict[str, object] = {}
        for base in reversed(kind.__mro__):
            if not _is_pinned(base.__module__):
                members.update(_written_members(base))
        constants = [(member.name, member.value) for member in kind] if issubclass(kind, enum.Enum) else []
        return [base.__qualname__ for base in kind.__mro__], self.describe((members, constants))

    def describe_library_object(self, value: Any) -> object:
        kind = type(value).__module__
        if hasattr(value, "py_func"):  # a dispatcher
            return self.describe((value.py_func, value.targetoptions, getattr(value, "locals", None)))
        if hasattr(value, "_defn"):  # an @intrinsic
            return self.describe(value._defn)
        if hasattr(value, "__wrapped__"):  # functools.cache
            return self.describe(value.__wrapped__)
        is_description = isinstance(value, np.dtype) or ".types" in kind or kind.endswith(".templates")
        text = str(value) if kind.startswith("llvmlite") else repr(value)
        if is_description and " at 0x" not in text:
            return kind, type(value).__name__, text
        raise UnknownObjectError

    def describe_function(self, function: types.FunctionType) -> object:
        names, scope = _names(function), function.__globals__
        self.names |= names
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:
            raise UnknownObjectError from error
        named = {name: scope[name] for name in sorted(names) if name in scope}
        return self.describe((function.__code__, cells, function.__defaults__, function.__kwdefaults__, named), names)

    def describe_code(self, code: types.CodeType) -> object:
        return (
            (code.co_code, code.co_exceptiontable, code.co_flags, code.co_argcount, code.co_kwonlyargcount),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            (code.co_filename, code.co_firstlineno, code.co_linetable),
            self.describe(code.co_consts),
        )

    def describe_module(self, module: types.ModuleType, names: frozenset[str]) -> object:
        if _is_pinned(module.__name__) or id(module) in self.open_modules:
            return module.__name__
        self.open_modules.add(id(module))
        attributes = {name: vars(module)[name] for name in sorted(names) if name in vars(module)}
        description = module.__name__, self.describe(attributes, names)
        self.open_modules.remove(id(module))
        return description
