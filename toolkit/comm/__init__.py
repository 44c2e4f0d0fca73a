"""Collectives behind one interface, and the ledger that counts their bytes."""

from __future__ import annotations

import functools

from toolkit.comm.base import Communicator
from toolkit.comm.in_process import InProcess
from toolkit.sharding import Mesh


@functools.cache
def communicator(mesh: Mesh) -> Communicator:
    """What carries out collectives on this mesh."""
    return InProcess(mesh)
