"""Collectives behind one interface, and the ledger that counts their bytes."""

from __future__ import annotations

import functools

from toolkit.comm.base import Communicator
from toolkit.comm.distributed import Distributed
from toolkit.comm.in_process import InProcess
from toolkit.comm.job import end_job_on_error, section
from toolkit.machine import started_as_ranks
from toolkit.sharding.mesh import Mesh, on_mpi_mesh

__all__ = ["section"]


@functools.cache
def communicator(mesh: Mesh) -> Communicator:
    """What carries out collectives on this mesh."""
    return Distributed(mesh) if mesh.comm == "mpi" else InProcess(mesh)


on_mpi_mesh(lambda mesh: communicator(mesh).ranks)

# A rank can fail before it has made its mesh, while the others already wait for it.
if started_as_ranks():
    end_job_on_error()


def __dir__() -> list[str]:
    return __all__
