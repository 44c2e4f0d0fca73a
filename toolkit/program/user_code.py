"""Tells the user's code, whose state a trace may depend on, from a library's, and reads what some code names."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.program.object_state import is_written_in_python

TOOLKIT = str(Path(__file__).parents[1] / "_")[:-1]
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
_STANDARD = ("<frozen", sysconfig.get_path("stdlib"))


def is_library(filename: str) -> bool:
    return filename.startswith((TOOLKIT, *_STANDARD)) or _is_installed(filename)


def _is_installed(filename: str) -> bool:
    return filename.startswith(_INSTALLED) or "site-packages" in filename or "dist-packages" in filename


def is_users(scope: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the user's code. An installed package is theirs if it imports the toolkit."""
    filename, package = scope.get("__file__"), str(scope.get("__name__")).partition(".")[0]
    if not isinstance(filename, str):
        return package not in sys.stdlib_module_names or package == "__main__"
    if filename.startswith(TOOLKIT) or not is_library(filename):
        return not filename.startswith(TOOLKIT)
    return _is_installed(filename) and (_imports_toolkit(scope) or _package_does(package, len(sys.modules)))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_from_exec = kind.__module__ == "builtins" and is_written_in_python(kind)
    return module is None or is_from_exec or is_users(vars(module))


def is_toolkits(value: Any) -> bool:
    """Whether a module, function or class was defined in one of the toolkit's files."""
    module = value if type(value) is types.ModuleType else sys.modules.get(str(value.__module__))
    return str(getattr(module, "__dict__", {}).get("__file__")).startswith(TOOLKIT)


def _imports_toolkit(scope: Mapping[str, Any]) -> bool:
    kinds = (types.ModuleType, types.FunctionType, type)
    return any(type(value) in kinds and is_toolkits(value) for value in list(scope.values()))


@functools.lru_cache(maxsize=256)
def _package_does(package: str, modules_loaded: int) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    return any(_imports_toolkit(getattr(module, "__dict__", {})) for module in modules)


class Names(NamedTuple):
    """What one function's code mentions."""

    globals: tuple[str, ...]
    everything: frozenset[str]
    """Also attributes, closed-over variables and strings, which `getattr` may get."""
    imports: tuple[tuple[int, str], ...]
    """The number of leading dots, and the module."""
    tests_identity: bool
    """Whether it has `is` between two variables, or calls `id`."""


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")]
    imports = [
        (instructions[index - 2].argval, each.argval)
        for index, each in enumerate(instructions)
        if each.opname == "IMPORT_NAME"
    ]
    has_is = any(
        each.opname == "IS_OP" and last.opname != "LOAD_CONST" for last, each in itertools.pairwise(instructions)
    )
    texts = [each for each in code.co_consts if isinstance(each, str)]
    imports += [(0, text) for text in texts if {"import_module", "__import__"} & set(code.co_names)]
    parts = [part for name in code.co_names for part in name.split(".")]
    everything = frozenset([*parts, *code.co_freevars, *texts])
    return Names(tuple(dict.fromkeys(found)), everything, tuple(imports), has_is or "id" in found)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from nested_code(inner)


def imported_modules(code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, types.ModuleType]]:
    """What the import statements in a function give, as far as they have been run."""
    for level, name in names_in(code).imports:
        package = scope.get("__package__")
        full = resolve_name("." * level + name, package) if level and package else name
        for each in {full, full.partition(".")[0]} & sys.modules.keys():
            yield each, sys.modules[each]
