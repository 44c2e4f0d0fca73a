"""Describes everything that can change a kernel's code, PTX or the processor's, so that it can be cached on disk."""

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import os
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.jit import numba_compat
from toolkit.jit.cache import digest

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
# What these define is pinned by the versions in the key.
PINNED = frozenset(("numba", "numba_cuda", "llvmlite", "numpy", "ml_dtypes", *sys.stdlib_module_names))
COMPILER_PACKAGES = ("numba", "llvmlite", "numpy", "ml_dtypes", "nvidia_nvvm", "nvidia_cuda_n", "nvidia_nvjitlink")


class UnknownObjectError(Exception):
    """The kernel depends on something whose effect on the code cannot be described."""


def kernel_key(kernel: Any, *settings: object, reuse: bool = False) -> str | None:
    """A key that changes whenever the kernel's code might, or None if no such key can be made.

    With `reuse`, a function that an earlier key described is taken as it was then, as Numba takes one that it has
    compiled. That is much quicker, and serves to look code up, but not to store it.
    """
    try:
        return digest(_Describer(reuse).describe_kernel(kernel), settings, _environment())
    except (UnknownObjectError, RecursionError):
        return None


def describe_types(argtypes: Sequence[Any]) -> object:
    """A Numba type's name leaves out where a named tuple is defined, and the order of its fields."""
    described = []
    for kind in argtypes:
        details = [getattr(kind, name, None) for name in ("instance_class", "fields")]
        described.append((repr((kind, details)), describe_types(getattr(kind, "types", ()))))
    return described


@functools.cache
def compiler_source() -> str:
    names = ("fingerprint.py", "compiler.py", "numba_compat.py", "tensor_map_type.py")
    return digest([Path(__file__).with_name(name).read_bytes() for name in names])


@functools.cache
def _environment() -> object:
    import numba

    # Folder names give the versions without reading every package's metadata.
    folders = [folder for entry in sys.path if os.path.isdir(entry) for folder in Path(entry).glob("*.dist-info")]
    packages = sorted(folder.name for folder in folders if folder.name.startswith(COMPILER_PACKAGES))
    settings = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("NUMBA_") and not any(word in name for word in ("THREAD", "CACHE"))
    )
    return digest(sys.version, numba.__version__, packages, settings, compiler_source())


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


def _attributes_taken(function: types.FunctionType, name: str) -> list[str] | None:
    """Every `x` in `name.x`, for a global `name`; None if the function also uses it in another way."""
    taken = set()
    for code in _nested_code(function.__code__):
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for load, following in itertools.pairwise(instructions):
            if load.opname in ("LOAD_GLOBAL", "LOAD_NAME") and load.argval == name:
                if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    return None
                taken.add(following.argval)
    return sorted(taken) or None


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


class _Registered(NamedTuple):
    """What is registered with Numba, and is not its own."""

    extensions: list[tuple[Any, Any]]  # (function or attribute name, template) of each `@overload` and the like
    typers: list[tuple[Any, Any]]  # (function, typer) of each `@type_callable`
    lowerings: list[Any]  # of each `@lower_builtin`, such as the operators of a vector type


def _is_own(value: Any) -> bool:
    return not _is_pinned(getattr(value, "__module__", None) or "numba")


@functools.lru_cache(maxsize=2)
def _registered(package: str, count: int) -> _Registered:
    """`count` renews the answer when the registries have grown."""
    found = _Registered([], [], [entry for entry in numba_compat.cpu_lowerings() if _is_own(entry[0])])
    for target, template in numba_compat.templates(package):
        owner, _ = numba_compat.overload_definition(template) or (target, None)
        if _is_own(owner) and not numba_compat.intrinsic_definition(target):
            found.extensions.append((target, template))
        elif (typer := numba_compat.typing_definition(template)) and _is_own(typer):
            found.typers.append((target, typer))
    return found


class _Description(NamedTuple):
    text: str
    links: list[weakref.ref]  # a strong one would keep a recursive function, and its globals, for ever
    names: frozenset[str]


# Numba freezes a function's globals when it first compiles it. If they have changed since, the code that it
# reuses no longer matches the description, and must not be stored under it.
_first_descriptions: weakref.WeakKeyDictionary[Any, _Description] = weakref.WeakKeyDictionary()


class _Describer:
    """Functions and classes are the nodes of a graph. Each is described once, and has links to those it names."""

    def __init__(self, reuse: bool) -> None:
        self.reuse = reuse
        self.nodes: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.links: list[Any] = []  # of the node being described
        self.open_modules: set[int] = set()
        self.names: set[str] = set()

    def describe_kernel(self, kernel: Any) -> object:
        """The kernel, and the extensions that it reaches, which are registered apart from what they extend."""
        # numba-cuda also reads Numba's registry. A cpu kernel's key must not depend on whether that is imported.
        is_cuda = type(kernel).__module__.startswith("numba.cuda")
        packages = ("numba.core", "numba.cuda") if is_cuda else ("numba.core",)
        core, *others = (_registered(package, numba_compat.registrations(package)) for package in packages)
        parts, lowerings = [self.describe(kernel)], core.lowerings
        unused = [entry for registered in (core, *others) for entry in registered.extensions]
        for node in self.nodes:  # grows as it is read
            parts.append(self.describe_node(node))
            if isinstance(node, type) and _is_numba_type(node):
                parts.append([self.link(each) for each in _definitions(node.__module__)])
            if node is self.nodes[-1]:
                while used := [template for target, template in unused if self.reaches(target)]:
                    unused = [entry for entry in unused if entry[1] not in used]
                    parts += map(self.describe_extension, used)
                if reached := [entry for entry in lowerings if self.reaches_lowering(*entry[1:])]:
                    lowerings = [entry for entry in lowerings if entry not in reached]
                    parts.append(self.describe_lowerings(reached, core.typers))
        return parts

    def describe_node(self, node: Any) -> object:
        first = _first_descriptions.get(node)
        found = first if first and self.reuse else self.describe_afresh(node)
        links = [link() for link in found.links]
        if _first_descriptions.setdefault(node, found) != found or None in links:
            raise UnknownObjectError
        self.names |= found.names
        return found.text, [self.number(link) for link in links]

    def describe_afresh(self, node: Any) -> _Description:
        self.links = []
        names = frozenset() if isinstance(node, type) else _names(node)
        text = digest(self.describe_class(node) if isinstance(node, type) else self.describe_function(node, names))
        return _Description(text, list(map(weakref.ref, self.links)), names)

    def number(self, node: Any) -> int:
        if id(node) not in self.numbers:
            self.numbers[id(node)] = len(self.nodes)
            self.nodes.append(node)
        return self.numbers[id(node)]

    def link(self, node: Any) -> object:
        self.number(node)
        self.links.append(node)
        return node.__module__, node.__qualname__

    def describe_extension(self, template: Any) -> object:
        if definition := numba_compat.overload_definition(template) or numba_compat.typing_definition(template):
            return self.describe(definition)
        raise UnknownObjectError

    def describe_lowerings(self, lowerings: list[Any], typers: list[tuple[Any, Any]]) -> object:
        """With the functions that type them. What they are registered for is reached, or is Numba's."""
        targets = {id(target) for _, target, _ in lowerings}
        described = [
            (self.link(lower), getattr(target, "__name__", target), kinds) for lower, target, kinds in lowerings
        ]
        return described, [self.link(typer) for target, typer in typers if id(target) in targets]

    def reaches_lowering(self, target: Any, argtypes: tuple[Any, ...]) -> bool:
        kinds = [kind if isinstance(kind, type) else type(kind) for kind in argtypes]
        if own := [kind for kind in kinds if not _is_pinned(kind.__module__)]:
            return any(id(kind) in self.numbers for kind in own)
        return self.reaches(target)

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
        if definition := numba_compat.intrinsic_definition(value):
            return self.describe(definition)
        if hasattr(value, "__wrapped__"):  # functools.cache
            return self.describe(value.__wrapped__)
        is_description = isinstance(value, np.dtype) or ".types" in kind or kind.endswith(".templates")
        text = str(value) if kind.startswith("llvmlite") else repr(value)
        if is_description and " at 0x" not in text:
            return kind, type(value).__name__, text
        raise UnknownObjectError

    def describe_function(self, function: types.FunctionType, names: frozenset[str]) -> object:
        scope = function.__globals__
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:
            raise UnknownObjectError from error
        named = {name: scope[name] for name in sorted(names) if name in scope}
        for name, value in named.items():
            # `tk.kernel.load` must not bring in `tk.load`, which no key can describe.
            is_own_module = isinstance(value, types.ModuleType) and not _is_pinned(value.__name__)
            if is_own_module and (taken := _attributes_taken(function, name)):
                named[name] = value.__name__, {each: getattr(value, each, None) for each in taken}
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
        present = {*vars(module), *vars(module).get("__all__", ())}  # some load on first use
        attributes = {name: getattr(module, name, None) for name in sorted(names & present)}
        description = module.__name__, self.describe(attributes, names)
        self.open_modules.remove(id(module))
        return description
