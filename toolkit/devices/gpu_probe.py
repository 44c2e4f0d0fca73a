"""Finds out cheaply whether a GPU can be used."""

from __future__ import annotations

import ctypes
import sys

from toolkit.emulator.compiler import missing_compiler

_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def missing_gpu() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)  # asked first, because importing numba.cuda takes a second
    except OSError:
        return "no NVIDIA driver was found; it needs a GPU of compute capability 7.5 or later, and its driver"
    if problem := missing_compiler():
        return problem
    from numba import cuda

    if not cuda.is_available():
        return f"the NVIDIA driver reports no usable GPU ({cuda.cuda_error() or 'none is visible'})"
    capability = cuda.gpus[0].compute_capability
    return None if capability >= (7, 5) else f"the GPU has compute capability {capability}; 7.5 or later is needed"
