"""Has a spare core compile the `@cuda.jit` kernels that the demo checks last, while it trains on `cpu`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from toolkit.demo.agreement import loss_and_gradients
from toolkit.demo.training import BATCH, CONFIG, build_model
from toolkit.jit.cache import cache_dir
from toolkit.machine import started_as_ranks, thread_count

# The same search path, so the same toolkit and the same keys in the cache.
_CHILD = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import fill_cache; fill_cache(*sys.argv[1:3])"


@contextlib.contextmanager
def in_background(device: str, family: str | None = None) -> Iterator[subprocess.Popen[bytes] | None]:
    """A child process fills the disk cache until the block ends. What it has not reached is compiled on first use."""
    child = None
    if thread_count() > 1 and not started_as_ranks() and cache_dir("ptx"):
        with contextlib.suppress(OSError):
            child = subprocess.Popen(
                [sys.executable, "-c", _CHILD, device, family or "", *sys.path],
                env=os.environ | {"NUMBA_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # this process meets any error again, and reports it
                creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
            )
    try:
        yield child
    finally:
        if child:
            child.kill()
            child.wait()


def fill_cache(device: str, family: str = "") -> None:
    """Run one step, at the lowest priority: training comes first."""
    if hasattr(os, "nice"):
        os.nice(19)
    ids = np.zeros((BATCH, CONFIG.context), np.int32)
    loss_and_gradients(build_model(device, None, family or None), (ids, ids))
