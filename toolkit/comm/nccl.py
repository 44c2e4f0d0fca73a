"""The NCCL back end, which moves GPU memory on a stream for each process group. The host waits for nothing."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.comm import agreement
from toolkit.comm.in_process import reduced
from toolkit.comm.job import Turn, job, report_and_abort
from toolkit.comm.nccl_library import OR_USE_MPI, load_nccl
from toolkit.comm.packing import starts_of
from toolkit.comm.process_group import Counts, ProcessGroup
from toolkit.devices import dlpack, get_device
from toolkit.devices.arrays import DeviceArray, Window
from toolkit.devices.cuda import CudaDevice
from toolkit.devices.cuda_streams import SideStream
from toolkit.devices.cuda_sum import sum_terms
from toolkit.devices.kernel_device import MAX_ELEMENTS
from toolkit.dtypes import HALVES, INDICES, float32, float64

_SECONDS_BETWEEN_LOOKS = 1.0
_SUCCESS, _IN_PROGRESS = 0, 7  # of ncclResult_t
_BYTE = np.dtype(np.uint8)


class Buffer:
    """GPU memory as nccl4py takes it. A tensor's own DLPack would wait for the device."""

    def __init__(self, pointer: int, count: int, dtype: np.dtype, gpu: int) -> None:
        self._address, self._device = dlpack.array_at(pointer, (count,), dtype, None), (dlpack.CUDA, gpu)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.make_capsule(self._address, self._device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


class NcclGroup(ProcessGroup):
    device: CudaDevice
    overlaps = True

    def __init__(self, members: tuple[int, ...]) -> None:
        super().__init__(members)
        self.device = get_device("cuda")  # type: ignore[assignment]
        unique_id = self._meet()
        self._nccl, self._side = load_nccl(), SideStream(self.device)
        self._stream = int(self._side.stream.handle)
        with self.device.activate():
            self._comm = self._nccl.Communicator.init(self.size, self.rank, self._nccl.UniqueId.from_bytes(unique_id))
        self._turns: list[Turn] = []
        _watchdog().groups.append(self)

    def _meet(self) -> bytes:
        """The first member's unique id. What would hang in NCCL's start is raised here, on every member."""
        unique_id, problem = b"", ""
        try:
            nccl = load_nccl()
            if self.rank == 0:
                with self.device.activate():
                    unique_id = bytes(nccl.get_unique_id())
        except Exception as error:
            problem = f"{error} (on rank {job().rank})"
        found = agreement.share(self.members, "starts NCCL", (problem, self.device.uuid, unique_id))
        owners: dict[Any, int] = {}
        for member, (problem, gpu, _) in found.items():
            if problem:
                raise RuntimeError(problem)
            if owners.setdefault(gpu, member) != member:
                raise RuntimeError(
                    f"comm: ranks {owners[gpu]} and {member} share a GPU, which NCCL does not allow; "
                    f"start one rank for each GPU, {OR_USE_MPI}"
                )
        return found[self.members[0]][2]

    @classmethod
    def max_count(cls) -> tuple[int, str]:
        return MAX_ELEMENTS, "the kernels that pack it index with 32 bits"

    def begin(self, doing: str, work: Callable[[], None]) -> Callable[[], None]:
        self._turns = [job().enter(("nccl", self.members), self.members, doing)]
        try:
            return self._side.run(work)
        except Exception as error:  # the other members' kernels now wait for ours
            job().failure = f"an earlier collective failed on rank {job().rank}: {error}"
            raise

    def announce(self, sent: Counts, received: Counts) -> None:
        agreement.exchange_headers(self._turns[0].doing, self.peers(sent), self.peers(received))()

    def _typed(self, array: DeviceArray) -> Buffer:
        return Buffer(array.memory.pointer, array.size, array.dtype, self.device.index)

    def _bytes(self, array: DeviceArray, start: int, count: int) -> Buffer:
        itemsize = array.dtype.itemsize
        return Buffer(array.memory.pointer + start * itemsize, count * itemsize, _BYTE, self.device.index)

    def all_gather(self, leaving: DeviceArray, arriving: DeviceArray, counts: Counts) -> None:
        if min(counts) == max(counts) > 0:
            buffers = (self._bytes(each, 0, each.size) for each in (leaving, arriving))
            self._comm.allgather(*buffers, stream=self._stream)
        else:
            self._pairwise(leaving, [0] * self.size, [leaving.size] * self.size, arriving, counts)

    def all_to_all(self, leaving: DeviceArray, sent: Counts, arriving: DeviceArray, received: Counts) -> None:
        self._pairwise(leaving, starts_of(sent), sent, arriving, received)

    send_recv = all_to_all

    def _pairwise(
        self, leaving: DeviceArray, starts: Counts, sent: Counts, arriving: DeviceArray, received: Counts
    ) -> None:
        ends = starts_of(received)
        if own := sent[self.rank]:
            into = Window(arriving, ends[self.rank], (own,), (1,))
            self.device.copy(into, into._replace(array=leaving, offset=starts[self.rank]))
        with self._nccl.group():  # alone, each send would block the receives behind it
            for peer in range(self.size):
                if sent[peer] and peer != self.rank:
                    self._comm.send(self._bytes(leaving, starts[peer], sent[peer]), peer, stream=self._stream)
                if received[peer] and peer != self.rank:
                    self._comm.recv(self._bytes(arriving, ends[peer], received[peer]), peer, stream=self._stream)

    def reduce_scatter(self, leaving: DeviceArray, counts: Counts, arriving: DeviceArray, reduce: str) -> None:
        if _nccl_may_add(leaving, arriving, reduce) and min(counts) == max(counts):
            self._comm.reduce_scatter(self._typed(leaving), self._typed(arriving), self._nccl.SUM, stream=self._stream)
        else:
            super().reduce_scatter(leaving, counts, arriving, reduce)

    def all_reduce(self, leaving: DeviceArray, arriving: DeviceArray, reduce: str) -> None:
        if _nccl_may_add(leaving, arriving, reduce):
            self._comm.allreduce(self._typed(leaving), self._typed(arriving), self._nccl.SUM, stream=self._stream)
        else:
            super().all_reduce(leaving, arriving, reduce)

    def combine(self, total: DeviceArray, terms: DeviceArray, reduce: str) -> None:
        if reduce == "sum" and terms.dtype in (*HALVES, float32):
            sum_terms(self.device.launch, total, terms, self.size)
        else:
            parts = [Window(terms, member * total.size, total.shape, (1,)) for member in range(self.size)]
            self.device.copy_whole(total, reduced(self.device, parts, reduce, total.dtype))

    def problem(self) -> str:
        """Why this group's kernels will never finish, if that is known."""
        if (status := self._comm.get_async_error()) not in (_SUCCESS, _IN_PROGRESS):
            return f"NCCL failed: {self._nccl.get_error_string(status)}; {self._comm.get_last_error()}"
        return job().who_has_ended(self._turns)

    def close(self) -> None:
        with self.device.activate():
            self._comm.destroy()


def _nccl_may_add(leaving: DeviceArray, arriving: DeviceArray, reduce: str) -> bool:
    is_wide = leaving.dtype == arriving.dtype and leaving.dtype in (float32, float64, *INDICES)
    return reduce == "sum" and is_wide and leaving.size > 0


class _Watchdog:
    """Ends a job whose collective cannot complete. The main thread may by then be stuck in the driver."""

    def __init__(self) -> None:
        self.groups: list[NcclGroup] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="nccl watchdog", daemon=True)
        if job().MPI.Query_thread() == job().MPI.THREAD_MULTIPLE:
            self._thread.start()
        job().at_exit.append(self._close)

    def _watch(self) -> None:
        while not self._stopped.wait(_SECONDS_BETWEEN_LOOKS):
            for problem in filter(None, (group.problem() for group in self.groups)):
                report_and_abort(RuntimeError, RuntimeError(problem), None)

    def _close(self) -> None:
        self.groups[0].device.wait_for_all_streams()
        self._stopped.set()
        with contextlib.suppress(RuntimeError):  # it was never started
            self._thread.join()
        for group in self.groups:  # the members of each wait for one another, so all take them in the order made
            group.close()


_watchdog = functools.cache(_Watchdog)
