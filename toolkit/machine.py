"""This process's share of the machine, which other MPI ranks may be using too.

It is read from the launcher's environment, because threads and the GPU are chosen before any mesh exists.
"""

from __future__ import annotations

import os
import re

# A rank's number on its machine, and how many ranks that machine has: MPICH and Intel MPI, Open MPI, Slurm.
_LAUNCHER_VARIABLES = (
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
_JOB_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def place_on_machine() -> tuple[int, int] | None:
    """This rank's number among those on its machine, and their count; None if no launcher started this process."""
    for names in _LAUNCHER_VARIABLES:
        index, count = (re.match(r"\d+", os.environ.get(name, "")) for name in names)  # Slurm writes "4(x2)"
        if index and count:
            return int(index[0]), max(int(count[0]), 1)
    return None


def started_as_ranks() -> bool:
    """Whether a launcher started this process as one of several."""
    return any(re.fullmatch(r"[2-9]|\d\d+", os.environ.get(name, "")) for name in _JOB_SIZE_VARIABLES)


def thread_count() -> int:
    """NUMBA_NUM_THREADS, or else this process's share of the cores."""
    wanted = os.environ.get("NUMBA_NUM_THREADS", "")
    if wanted.isdigit():
        return max(int(wanted), 1)
    place, own = place_on_machine(), _cores_of(0)
    # A launcher may have bound each rank to its share already; what it has itself is what there is to share.
    return own if place is None else max(min(own, _cores_of(os.getppid()) // place[1]), 1)


def _cores_of(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):
        return os.cpu_count() or 1
