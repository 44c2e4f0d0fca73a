"""Keeps `lineinfo=True` to line numbers.

numba-cuda also describes each variable to NVVM, though only a full debug build uses that. With those records, NVVM
fails on some inlined loops ("Symbol name with unsupported characters"), as in the layer norm of a very wide row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba.cuda.debuginfo import CUDADIBuilder


def _only_in_full_debug(describe: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(describe)
    def guarded(builder: Any, *args: Any, **keywords: Any) -> None:
        if builder.emission_kind == "FullDebug":
            describe(builder, *args, **keywords)

    return guarded


def drop_variable_records() -> None:
    for name in ("mark_variable", "update_variable"):
        setattr(CUDADIBuilder, name, _only_in_full_debug(getattr(CUDADIBuilder, name)))
