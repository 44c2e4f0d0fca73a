"""The check that ranks are about to do the same. Where they are not, MPI and NCCL hang or mix up data.

Before a collective, the ranks compare a checksum of it; one that has met a bad value says so in the same exchange.
A send waits for nobody: it describes itself in a header, which its receiver compares.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.comm.job import in_sections, job

HEADER_TAG, DATA_TAG, _FIRST_GROUP_TAG, _TAGS = 0, 1, 2, 32_000
_HEADER_BYTES = 1024


@functools.cache
def mpi_communicator(members: tuple[int, ...]) -> Any:
    """Of these ranks of the job, in this order. They alone make it."""
    world, tag = job().world, _FIRST_GROUP_TAG + zlib.crc32(repr(members).encode()) % _TAGS
    if members == tuple(range(job().size)):
        return world
    # Create_group would wait for ever for a member that has ended, so they meet first.
    turn = job().enter(("group", members), members, in_sections(f"makes a group of the ranks {members}"))
    peers = [peer for peer in members if peer != job().rank]
    job().wait([post(bytearray(), peer, tag) for peer in peers for post in (world.Irecv, world.Isend)], [turn])
    return world.Create_group(world.group.Incl(members), tag)


def agree(members: tuple[int, ...], doing: str, check: Callable[[], None] = lambda: None) -> None:
    """Return once these ranks are all `doing` the same and have passed their `check`; otherwise raise on them all."""
    members, doing, error = tuple(sorted(members)), in_sections(doing), None
    try:
        check()
    except Exception as caught:
        error = (type(caught), str(caught))
    group, checksum = mpi_communicator(members), zlib.crc32(doing.encode())
    turn = job().enter(("agreement", members), members, doing)
    largest = np.array([checksum, -checksum, error is not None], np.int64)
    job().keep(request := group.Iallreduce(job().MPI.IN_PLACE, largest, job().MPI.MAX))
    job().wait([request], [turn])
    if largest[0] != -largest[1] or largest[2]:
        doings, errors = zip(*group.allgather((doing, error)), strict=True)
        for kind, message in filter(None, errors):
            raise kind(message)
        listing = "".join(f"\n  rank {rank}: {each}" for rank, each in zip(members, doings, strict=True))
        raise RuntimeError(f"the ranks disagree on the next collective:{listing}")


def share(members: tuple[int, ...], doing: str, value: Any, check: Callable[[], None] = lambda: None) -> dict[int, Any]:
    """Each of these ranks' `value`, which is a small Python object."""
    agree(members, doing, check)
    members = tuple(sorted(members))
    return dict(zip(members, mpi_communicator(members).allgather(value), strict=True))


def exchange_headers(doing: str, receivers: Sequence[int], senders: Sequence[int]) -> Callable[[], None]:
    """Tell `receivers` what is coming. The result waits for the headers of `senders`, and raises if one differs."""
    doing, own, world = in_sections(doing), job().rank, job().world
    header = f"{zlib.crc32(doing.encode()):08x}{doing}".encode().ljust(_HEADER_BYTES)[:_HEADER_BYTES]
    for peer in receivers:
        job().enter(("send", own, peer), (peer,), doing)
    turns = [job().enter(("send", peer, own), (peer,), doing) for peer in senders]
    headers = {peer: bytearray(_HEADER_BYTES) for peer in senders}
    requests = [world.Irecv(buffer, peer, HEADER_TAG) for peer, buffer in headers.items()]
    job().keep(*requests, *(world.Isend(header, peer, HEADER_TAG) for peer in receivers))

    def compare() -> None:
        job().wait(requests, turns)
        for peer, theirs in headers.items():
            if theirs != header:
                sent = theirs[8:].decode(errors="replace").rstrip()
                raise RuntimeError(
                    f"the ranks disagree on the next send:\n  rank {peer}: {sent}\n  rank {own}: {doing}"
                )

    return compare
