"""Stands in for nccl4py's `nccl.core`: its signatures and argument checks, and the rules of NCCL's documentation.

A call only puts work on a stream of `AsyncGpu`, where it blocks until its peers' work runs too; MPI moves the bytes.
Calls in a group progress together, and a rank's launches start in the order of its calls. Where NCCL would hang or
mix up data because the ranks' calls do not match, this raises. Sums are rounded at each hop, from the last rank down.
"""

import contextlib
import ctypes
import enum
import functools
import itertools
import pickle
from types import SimpleNamespace

import numpy as np
from packaging.version import Version

from tests.comm import wire
from toolkit.devices import dlpack

gpu = world = None
"""The `AsyncGpu`, and an MPI communicator of all ranks. `on_nccl.install` sets them."""
launches = []
_groups, _ids = [], itertools.count(1)


class NcclInvalid(Exception):
    pass


class NcclRedOp(enum.IntEnum):
    SUM = 0


SUM = NcclRedOp.SUM


def get_version():
    return SimpleNamespace(libnccl=SimpleNamespace(version=Version("2.26.2")))


def get_error_string(nccl_result):
    return {6: "remote process exited or there was a network error"}[nccl_result]


class UniqueId:
    def __init__(self, _internal=None):
        self._internal = _internal

    def __bytes__(self):
        return self._internal

    @staticmethod
    def from_bytes(b):
        assert len(b) == 128
        return UniqueId(bytes(b))


def get_unique_id(empty=False):
    return UniqueId((next(_ids) * world.size + world.rank).to_bytes(128, "little"))


def group_start():
    _groups.append([])


def group_end(*, simulate=False):
    calls = _groups.pop()
    if _groups:
        _groups[-1] += calls
    elif calls:
        assert len({call.stream for call in calls}) == 1, "not modelled"
        wire.calls.append(sum(call.wire_bytes for call in calls))
        launches.append(launch := _Launch(calls, launches[-1] if launches else None))
        gpu.push(calls[0].stream, launch.poll, [each.ctypes.data for call in calls for each in call.buffers])


@contextlib.contextmanager
def group():
    group_start()
    try:
        yield
    finally:
        group_end()


class _Launch:
    def __init__(self, calls, previous):
        self.calls, self.previous, self.requests = calls, previous, None
        self.names = [call.description[0] for call in calls]

    def poll(self):
        if self.requests is None:
            if self.previous and self.previous.requests is None:
                return False
            self.requests = [
                world.Issend(pickle.dumps((call.description, call.buffers[0])), peer, call.tag)
                for call in self.calls
                for peer in call.receivers
            ]
        for call in self.calls:
            for peer in call.senders:
                if peer not in call.arrived and (message := world.improbe(peer, call.tag)):
                    description, call.arrived[peer] = message.recv()
                    assert description == call.description, f"rank {peer} calls {description}, not {call.description}"
        if any(len(call.arrived) < len(call.senders) for call in self.calls) or not all(
            r.Test() for r in self.requests
        ):
            return False
        for call in self.calls:
            if call.senders:
                call.buffers[-1][...] = call.result([call.arrived[peer] for peer in call.senders])
        self.calls = []
        return True


def _total(terms):
    with np.errstate(all="ignore"):
        return functools.reduce(np.add, reversed(terms))


class Communicator:
    async_error = 0

    @classmethod
    def init(cls, nranks, rank, unique_id, config=None):
        """Blocks until all have come. They find each other through the rank that made the id."""
        assert not _groups and 0 <= rank < nranks
        self = cls()
        self.nranks, self.rank, self._gpu = nranks, rank, gpu.current
        self._tag = int.from_bytes(bytes(unique_id), "little")
        maker, tag = self._tag % world.size, self._tag + 16_000
        hello = world.isend((rank, world.rank, self._gpu), maker, tag)
        if maker == world.rank:
            table = sorted(world.recv(tag=tag) for _ in range(nranks))
            for _, peer, _ in table:
                if peer != maker:
                    world.send(table, peer, tag)
        else:
            table = world.recv(source=maker, tag=tag)
        hello.wait()
        ranks, self._members, gpus = zip(*table, strict=True)
        assert ranks == tuple(range(nranks)) and len(set(gpus)) == nranks, "Duplicate GPU detected"
        return self

    def _memory(self, buffer):
        capsule = buffer.__dlpack__(stream=-1, max_version=(1, 0))
        header = dlpack._header(capsule)
        if {(header.device_type, header.device_id), buffer.__dlpack_device__()} != {(dlpack.CUDA, self._gpu)}:
            raise NcclInvalid("Buffers must be on the same device as the communicator.")
        header.device_type, header.device_id = dlpack.CPU, 0
        view = np.from_dlpack(dlpack._Offer(capsule))
        if view.dtype.name not in (
            "int8",
            "uint8",
            "int32",
            "uint32",
            "int64",
            "uint64",
            "float16",
            "float32",
            "float64",
        ):
            raise NcclInvalid(f"Unsupported data type: {view.dtype}")
        memory = (ctypes.c_char * view.nbytes).from_address(gpu._span(view.ctypes.data, view.nbytes))
        return np.frombuffer(memory, view.dtype)

    def _call(self, name, buffers, stream, receivers, senders, wire_bytes, result=None):
        if not self._members:
            raise NcclInvalid(f"Cannot {name}: Communicator not initialized")
        if buffers[0].dtype != buffers[-1].dtype:
            raise NcclInvalid("Dtype mismatch")
        assert type(stream) is int and gpu.current == self._gpu
        description = (name, buffers[0].size, buffers[0].dtype.name)
        call = SimpleNamespace(description=description, buffers=buffers, stream=stream, tag=self._tag, arrived={})
        vars(call).update(receivers=receivers, senders=senders, wire_bytes=wire_bytes, result=result)
        with group():
            assert not any({*receivers} & {*each.receivers} for each in _groups[0]), "not modelled"
            _groups[-1].append(call)

    def send(self, sendbuf, peer, *, stream=None):
        source = self._memory(sendbuf)
        self._call("send", [source], stream, [self._members[peer]], [], source.nbytes)

    def recv(self, recvbuf, peer, *, stream=None):
        self._call("send", [self._memory(recvbuf)], stream, [], [self._members[peer]], 0, lambda parts: parts[0])

    def _collective(self, name, source, target, count, stream, wire_bytes, result):
        if target.size < count:
            raise NcclInvalid(f"Buffer count mismatch: recvbuf must have at least {count} elements")
        self._call(name, [source, target[:count]], stream, self._members, self._members, wire_bytes, result)

    def allgather(self, sendbuf, recvbuf, *, stream=None, config=None):
        source, target, n = self._memory(sendbuf), self._memory(recvbuf), self.nranks
        self._collective("allgather", source, target, n * source.size, stream, (n - 1) * source.nbytes, np.concatenate)

    def allreduce(self, sendbuf, recvbuf, op, *, stream=None, config=None):
        source, target, n = self._memory(sendbuf), self._memory(recvbuf), self.nranks
        assert op is SUM, "not modelled"
        in_a_ring = source.nbytes + (n - 2) * np.array_split(source, n)[self.rank].nbytes
        self._collective("allreduce", source, target, source.size, stream, in_a_ring, _total)

    def reduce_scatter(self, sendbuf, recvbuf, op, *, stream=None, config=None):
        source, target, n = self._memory(sendbuf), self._memory(recvbuf), self.nranks
        assert op is SUM, "not modelled"
        if (count := source.size // n) < 1:
            raise NcclInvalid(f"Buffer count mismatch: sendbuf must have at least {n} elements")
        own, sent = slice(self.rank * count, (self.rank + 1) * count), (n - 1) * count * source.itemsize
        self._collective("reduce_scatter", source, target, count, stream, sent, lambda terms: _total(terms)[own])

    def get_async_error(self):
        return self.async_error

    def get_last_error(self):
        return "the stand-in's peer has gone"

    def destroy(self):
        assert not any(call.tag == self._tag for launch in launches for call in launch.calls), "work is outstanding"
        self._members = ()
