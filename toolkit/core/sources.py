"""A digest of the source files that some modules depend on, found without importing any of them.

A kernel's own fingerprint would miss its launcher, which decides the grid, the tensor maps and the scratch.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolkit.jit.cache import digest

_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)


def source_digest(modules: Sequence[str]) -> str:
    """Follows imports through the packages of `modules`, and through any code that is not an installed library."""
    packages = {name.partition(".")[0] for name in modules}
    found: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found[name], imported = _read(name)
            waiting += (each for each in imported if each.partition(".")[0] in packages or _is_local(each))
    return digest(sorted(item for item in found.items() if item[1]))


@functools.cache
def _top_level(package: str) -> tuple[Path, ...]:
    """A package's folders, or a lone module's file without its suffix."""
    try:
        spec = None if package in sys.stdlib_module_names else importlib.util.find_spec(package)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return ()
    lone = [Path(spec.origin).with_suffix("")] if spec.origin else []
    return tuple(map(Path, spec.submodule_search_locations or lone))


@functools.cache
def _is_local(name: str) -> bool:
    places = _top_level(name.partition(".")[0])
    libraries = [sysconfig.get_path(kind) for kind in ("purelib", "platlib")]
    return bool(places) and not any(
        {"site-packages", "dist-packages"} & set(place.parts) or any(map(place.is_relative_to, libraries))
        for place in places
    )


@functools.cache  # as Python does, a process keeps the code that it first saw
def _read(name: str) -> tuple[str, tuple[str, ...]]:
    """A module's digest, and the names of what it imports. Both are empty for a name that is no module."""
    package, *inner = name.split(".")
    for place in _top_level(package):
        stem = place.joinpath(*inner)
        for path, parent in (stem / "__init__.py", name), (stem.with_suffix(".py"), name.rpartition(".")[0]):
            if path.is_file():
                source = path.read_bytes()
                return hashlib.sha256(source).hexdigest(), tuple(_imports(source.decode(errors="replace"), parent))
    return "", ()


def _imports(source: str, package: str) -> Iterator[str]:
    for module, listed in _IMPORT.findall(source):
        names = re.findall(r"(?:^|[(,])\s*(\w[\w.]*)", re.sub(r"#.*", "", listed))
        if not module:
            yield from names
            continue
        try:
            module = importlib.util.resolve_name(module, package)
        except ImportError:  # a line of a docstring
            continue
        inner = [f"{module}.{name}" for name in names]
        yield from inner
        if not inner or not all(map(_is_module, inner)):
            yield module


def _is_module(name: str) -> bool:
    package, *inner = name.split(".")
    stems = [place.joinpath(*inner) for place in _top_level(package)]
    return any(stem.is_dir() or stem.with_suffix(".py").is_file() for stem in stems)
