"""Decorators for `cpu` kernels, with a disk cache that is safe to share and notices edits to imported kernel code."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

from toolkit.emulator.cache import cache_dir

# Plain fastmath=True would also assume that there are no NaNs or infinities, and fold the tests for them away.
_EXACT_FLAGS = {"contract"}
_REASSOCIATING_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^\s*from toolkit\.((?:ops|devices)[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(function: Callable[..., Any] | None = None, *, reassociate: bool = False) -> Any:
    """Compile a serial kernel that releases the GIL. `reassociate` lets LLVM reorder sums, and so vectorise them."""
    if function is None:
        return functools.partial(kernel, reassociate=reassociate)
    if function.__closure__:
        # Variants from one factory must not share a symbol, or cached ones would be linked to each other.
        function.__qualname__ += "_" + _digest(_describe(function))[:12]
    flags = _REASSOCIATING_FLAGS if reassociate else _EXACT_FLAGS
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath=flags)(function)
    if Path(function.__code__.co_filename).is_file():
        dispatcher._cache = _FilePerSignature(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that is inlined into the kernels that call it."""
    return numba.njit(forceinline=True, error_model="numpy", fastmath=_EXACT_FLAGS, no_cpython_wrapper=True)(function)


@inline
def report(errors, code, first, second, third):
    """Set the error record, unless it is set already."""
    if errors[0] == 0:
        errors[0], errors[1], errors[2], errors[3] = code, first, second, third


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _describe(value: Any) -> str:
    """Text that tells apart the values that a factory can close over, and is the same in every process."""
    function = getattr(value, "py_func", value)
    if hasattr(function, "__code__"):
        cells = [_describe(cell.cell_contents) for cell in function.__closure__ or ()]
        return f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}{cells}"
    return repr(value)


@functools.cache
def _source_stamp(path: Path) -> str:
    """A hash of a file and of the op and device modules that it imports, directly or not."""
    texts: dict[Path, str] = {}
    pending = [path]
    while pending:
        source = pending.pop()
        if source not in texts and source.is_file():
            texts[source] = source.read_text(encoding="utf-8", errors="replace")
            for module, names in _IMPORT.findall(texts[source]):
                base = _ROOT.joinpath(*module.split("."))
                pending += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
    return _digest("".join(texts.values()))


class _FilePerSignature(caching.NullCache):
    """Numba's own cache watches one source file, and its shared index can be corrupted by two processes at once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _path(self, signature: Any, context: Any) -> Path | None:
        folder = cache_dir("cpu")
        stamp = _source_stamp(Path(self._function.__code__.co_filename))
        versions = (numba.__version__, sys.version, context.codegen().magic_tuple())
        key = _digest(f"{_describe(self._function)} {signature} {stamp} {versions}")
        return folder and folder / f"{self._function.__name__}-{key[:32]}.pickle"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._path(signature, context)
        try:
            return path and compiler.CompileResult._rebuild(context, *pickle.loads(path.read_bytes()))
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        path = self._path(signature, result.target_context)
        if path and not result.library.has_dynamic_globals:
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            with contextlib.suppress(OSError):
                draft.write_bytes(serialize.dumps(result._reduce()))
                os.replace(draft, path)
