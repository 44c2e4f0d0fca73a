"""Counts the bytes of tensors that this rank hands to a library for other ranks."""

import contextlib
from unittest import mock

import toolkit as tk
from toolkit.comm import communicator, mpi
from toolkit.comm.agreement import DATA_TAG

calls = []
"""The bytes of each collective or send."""


class CountingMpi:
    def __init__(self, comm):
        self.comm = comm

    def __getattr__(self, name):
        assert name == "Improbe", f"{name} is not counted"
        return self.comm.Improbe

    def Allgatherv(self, send, receive):
        calls.append(send.nbytes * (self.comm.size - 1))
        return self.comm.Allgatherv(send, receive)

    def Alltoallv(self, send, receive):
        calls.append(send[0].nbytes - send[1][self.comm.rank] * send[0].itemsize)
        return self.comm.Alltoallv(send, receive)

    def Isend(self, send, peer, tag):
        assert tag == DATA_TAG
        calls.append(send.nbytes)
        return self.comm.Isend(send, peer, tag)


@contextlib.contextmanager
def ledger_held_to_the_wire(mesh):
    """A ledger. Under MPI, it must end with as many bytes as all ranks have sent in the block."""
    if mesh.comm != "mpi":
        with tk.ledger() as log:
            yield log
        return
    calls.clear()
    job, make = mpi.job(), mpi.mpi_communicator
    counting_job = mock.Mock(wraps=job, rank=job.rank, MPI=job.MPI, world=CountingMpi(job.world))
    patches = {"job": lambda: counting_job, "mpi_communicator": lambda members: CountingMpi(make(members))}
    with mock.patch.multiple(mpi, **patches), tk.ledger() as log:
        yield log
    sent = sum(communicator(mesh.root).share("counts bytes", [sum(calls)]))
    assert sent == sum(entry.total_bytes for entry in log.entries), log
