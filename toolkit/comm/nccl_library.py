"""Loads nccl4py, and says what is wrong with an install that cannot work."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

_OLDEST = (2, 26)
OR_USE_MPI = "or set TOOLKIT_COMM_BACKEND=mpi to go through host memory"


@functools.cache
def load_nccl() -> Any:
    """The module `nccl.core`, once it has found the library."""
    # Kernels of several communicators can deadlock unless they start in one order on all GPUs.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    try:
        nccl = importlib.import_module("nccl.core")
        if (library := nccl.get_version().libnccl) is None:
            raise ImportError("nccl4py finds no libnccl")
        if library.version.release < _OLDEST:
            raise ImportError("libnccl is {}, wanted {}.{} or later".format(library.version, *_OLDEST))
    except Exception as error:  # a missing library, a wrong CUDA version and an old nccl4py each have their own type
        raise RuntimeError(
            f"comm: NCCL cannot be used ({error}); pip install 'numba-mesh-toolkit[nccl]', or [nccl-cu12] "
            f"for CUDA 12, {OR_USE_MPI}"
        ) from error
    return nccl
