"""Describes everything that can change a kernel's PTX, so that the PTX can be cached on disk."""

import enum
import functools
import hashlib
import os
import sys
import types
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
        return digest(_Describer().describe(kernel), settings, _environment())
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


def _names(code: types.CodeType) -> set[str]:
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*nested)


class _Describer:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id stays its own
        self.open_modules: set[int] = set()

    def describe(self, value: Any, names: frozenset[str] = frozenset()) -> object:
        """`names` are those that the enclosing function mentions: the attributes it may take of a module."""
        if type(value) in PLAIN:
            return repr(value)
        if isinstance(value, enum.Enum):
            return type(value).__qualname__, value.name, self.describe(value.value)
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                raise UnknownObjectError
            layout = value.dtype.descr, str(value.dtype), value.shape, value.strides
            return type(value).__name__, layout, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple | list):
            fields = getattr(value, "_fields", ())
            return type(value).__name__, fields, [self.describe(item, names) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item, names)) for item in value)
        if isinstance(value, dict):
            return [(self.describe(key), self.describe(item, names)) for key, item in value.items()]
        if isinstance(value, types.ModuleType):
            return self.describe_module(value, names)
        if isinstance(value, types.CodeType):
            return self.describe_code(value)
        if id(value) in self.seen:
            return "seen", self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        return self.describe_object(value)

    def describe_object(self, value: Any) -> object:
        if isinstance(value, types.FunctionType | type | types.BuiltinFunctionType | np.ufunc):
            module = getattr(value, "__module__", "numpy")
            if _is_pinned(module) and "<locals>" not in getattr(value, "__qualname__", ""):
                return module, getattr(value, "__qualname__", value.__name__)
            if isinstance(value, types.FunctionType):
                return self.describe_function(value), self.describe(_overloads(value))
            if isinstance(value, type) and issubclass(value, enum.Enum):
                return [self.describe(member) for member in value]
            if isinstance(value, type) and hasattr(value, "_fields"):
                return value.__qualname__, value._fields, self.describe(getattr(value, "_field_defaults", None))
        elif isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        elif _is_pinned(type(value).__module__):
            return self.describe_library_object(value)
        raise UnknownObjectError

    def describe_library_object(self, value: Any) -> object:
        kind = type(value).__module__
        if hasattr(value, "py_func"):  # a dispatcher
            return self.describe((value.py_func, value.targetoptions, getattr(value, "locals", None)))
        if hasattr(value, "_defn"):  # an @intrinsic
            return self.describe_function(value._defn) if not _is_pinned(value._defn.__module__) else value._name
        if hasattr(value, "__wrapped__"):  # functools.cache
            return self.describe(value.__wrapped__)
        is_description = isinstance(value, np.dtype) or ".types" in kind or kind.endswith(".templates")
        text = str(value) if kind.startswith("llvmlite") else repr(value)
        if is_description and " at 0x" not in text:
            return kind, type(value).__name__, text
        raise UnknownObjectError

    def describe_function(self, function: types.FunctionType) -> object:
        names = frozenset(_names(function.__code__))
        scope = function.__globals__
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:
            raise UnknownObjectError from error
        return (
            function.__module__,
            function.__qualname__,
            self.describe_code(function.__code__),
            self.describe((cells, function.__defaults__, function.__kwdefaults__), names),
            self.describe({name: scope[name] for name in sorted(names) if name in scope}, names),
        )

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


def _overloads(stub: types.FunctionType) -> list[object]:
    """The `@overload`s of a plain function, which are registered apart from it."""
    found: list[object] = []
    for module_name in ("numba.core.typing.templates", "numba.cuda.typing.templates"):
        registry = getattr(sys.modules.get(module_name), "builtin_registry", None)
        for target, type in getattr(registry, "globals", ()):
            if target is stub:
                for template in type.templates:
                    if not hasattr(template, "_overload_func"):
                        raise UnknownObjectError
                    found.append((template._overload_func, template._jit_options, str(template._inline._inline)))
    return found
