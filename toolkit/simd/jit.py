"""Decorators for `cpu` kernels. Those that are defined in a file are cached on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

from toolkit.jit.cache import digest
from toolkit.jit.cpu_cache import cache_on_disk
from toolkit.jit.numba_compat import cpu_pipeline

# Plain fastmath=True would also assume that there are no NaNs or infinities, and fold the tests for them away.
_EXACT_FLAGS = {"contract"}
_REASSOCIATING_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
_KERNEL, _HELPER = cpu_pipeline(is_helper=False), cpu_pipeline(is_helper=True)


def kernel(function: Callable[..., Any] | None = None, *, reassociate: bool = False) -> Any:
    """Compile a serial kernel that releases the GIL. `reassociate` lets LLVM reorder sums, and so vectorise them."""
    if function is None:
        return functools.partial(kernel, reassociate=reassociate)
    if function.__closure__:
        # Variants from one factory must not share a symbol, or cached ones would be linked to each other.
        function.__qualname__ += "_" + digest(_describe(function))[:12]
    flags = _REASSOCIATING_FLAGS if reassociate else _EXACT_FLAGS
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath=flags, pipeline_class=_KERNEL)(function)
    if Path(function.__code__.co_filename).is_file():
        cache_on_disk(dispatcher)
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that is inlined into the kernels that call it. Python cannot call it."""
    return numba.njit(forceinline=True, error_model="numpy", fastmath=_EXACT_FLAGS, pipeline_class=_HELPER)(function)


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call, and Python may too. LLVM decides whether to inline it. It cannot allocate."""
    return register_jitable(error_model="numpy", _nrt=False, pipeline_class=_HELPER)(function)


@inline
def report(errors, code, first, second, third):
    """Set the error record, unless it is set already."""
    if errors[0] == 0:
        errors[0], errors[1], errors[2], errors[3] = code, first, second, third


def _describe(value: Any) -> str:
    """Text that tells apart the values that a factory can close over, and is the same in every process."""
    function = getattr(value, "py_func", value)
    if hasattr(function, "__code__"):
        cells = [_describe(cell.cell_contents) for cell in function.__closure__ or ()]
        return f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}{cells}"
    return repr(value)
