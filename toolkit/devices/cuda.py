"""The `cuda` device: the only code that needs a GPU. Ops run in order on one stream, so buffers reuse safely."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from toolkit.devices.arrays import DeviceArray
from toolkit.devices.cuda_arguments import ForeignArgumentError, flatten, type_array
from toolkit.devices.cuda_driver import check_pointer, checked, query_target, select_gpu  # noqa: F401
from toolkit.devices.cuda_foreign import HostCopies, admit, copy_back
from toolkit.devices.cuda_graph import CudaGraph
from toolkit.devices.cuda_kernel import LoadedKernel
from toolkit.devices.graph import Calls, capturing, refuse_in_capture
from toolkit.devices.kernel_device import KernelDevice
from toolkit.devices.pool import Pool
from toolkit.dtypes import int64
from toolkit.jit import specializing
from toolkit.jit.compiling import compile_lock
from toolkit.jit.limits import Dim3


class Stream(NamedTuple):
    handle: Any


_side: ContextVar[tuple[Stream, list[Any]] | None] = ContextVar("side_stream", default=None)


class _Allocation:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer


class GpuMemory:
    """A loan of one pooled block."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.pointer: int = block.pointer


class CudaDevice(KernelDevice):
    name = "cuda"
    poisons_memory = False
    """Whether new arrays read as NaN or -1, as on the emulator, and not as what their block last held."""

    def __init__(self) -> None:
        self._gpu = select_gpu()
        self._context = self._gpu.get_primary_context().handle
        self._process = os.getpid()
        self._kernels: weakref.WeakKeyDictionary[Any, dict[Hashable, LoadedKernel]] = weakref.WeakKeyDictionary()
        self._dropped_pointers: list[int] = []
        self.capture_lock = threading.RLock()
        """Held during a stream capture, which a wait for the whole GPU would void."""
        self.target, self.card = query_target(self.index), self._gpu.name
        with self.activate():
            self._stream = Stream(*checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_DEFAULT))))
        self.pool = Pool(self._new_block)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make the GPU's context current in this thread for a while; other libraries may be using another's."""
        if os.getpid() != self._process:
            raise RuntimeError("CUDA cannot be used in a forked child; start processes with the 'spawn' method")
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @property
    def stream(self) -> Stream:
        """Where this thread's launches go."""
        return side[0] if (side := _side.get()) else self._stream

    @contextlib.contextmanager
    def on_stream(self, stream: Stream) -> Iterator[list[GpuMemory]]:
        """The block launches on another stream. Keep the list, of what it allocates, for as long as that may use it."""
        loans: list[GpuMemory] = []
        token = _side.set((stream, loans))
        try:
            yield loans
        finally:
            _side.reset(token)

    def _allocate(self, nbytes: int) -> GpuMemory:
        memory = (capturing.get() or self).pool.lend(nbytes, GpuMemory)
        if side := _side.get():
            side[1].append(memory)
        if self.poisons_memory:
            self.fill(DeviceArray((-(-nbytes // 16) * 2,), int64, memory), -1)  # a block is longer than that
        return memory

    def _new_block(self, nbytes: int) -> _Allocation:
        with self.activate():
            self._free_dropped_blocks()
            status, pointer = driver.cuMemAlloc(nbytes)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"the GPU has no room for {nbytes:,} more bytes")
        checked((status,))
        block = _Allocation(int(pointer))
        weakref.finalize(block, self._dropped_pointers.append, block.pointer).atexit = False
        return block

    def _free_dropped_blocks(self) -> None:
        """The pool drops blocks just before it asks for one. A finalizer could run in a capture, and void it."""
        if self._dropped_pointers:
            with self.capture_lock:
                checked(driver.cuStreamSynchronize(self.stream.handle))
                while self._dropped_pointers:
                    checked(driver.cuMemFree(self._dropped_pointers.pop()))

    def upload(self, target: DeviceArray, values: np.ndarray) -> None:
        refuse_in_capture("a copy from the host")
        host = np.ascontiguousarray(values)
        self._transfer(driver.cuMemcpyHtoDAsync, target.memory.pointer, host.ctypes.data, host.nbytes)

    def download(self, array: DeviceArray) -> np.ndarray:
        refuse_in_capture("a copy to the host")
        host = np.empty(array.shape, array.dtype)
        self._transfer(driver.cuMemcpyDtoHAsync, host.ctypes.data, array.memory.pointer, host.nbytes)
        return host

    def _transfer(self, memcpy: Callable[..., Any], target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self.activate():
                checked(memcpy(target, source, nbytes, int(self.stream.handle)))
                checked(driver.cuStreamSynchronize(self.stream.handle))

    @property
    def index(self) -> int:
        return self._gpu.id

    @property
    def uuid(self) -> str:
        """The same in every process, whatever CUDA_VISIBLE_DEVICES says."""
        return str(self._gpu.uuid)

    def wait_for_all_streams(self) -> None:
        with self.activate(), self.capture_lock:
            checked(driver.cuCtxSynchronize())

    def check_now(self) -> None:
        """Errors surface at the next synchronisation; waiting after each op would stall the GPU."""

    def block_for_graph(self, nbytes: int) -> GpuMemory:
        return self.pool.lend(nbytes, GpuMemory)

    def bundle(self, calls: Calls) -> Callable[[], None]:
        return CudaGraph(self, calls)

    def _start(self, kernel: Any, grid: Dim3, block: Dim3, args: tuple[Any, ...], shared_bytes: int) -> None:
        copies: HostCopies = []
        with self.activate():
            loaded, fields = self.bind(kernel, grid, block, args, shared_bytes, copies)
            loaded.launch(grid, block, shared_bytes, fields, self.stream.handle)
            if loaded.can_raise:
                loaded.check_raised(kernel, self.stream.handle)
        copy_back(self, copies)

    def bind(
        self,
        kernel: Any,
        grid: Dim3,
        block: Dim3,
        args: tuple[Any, ...],
        shared_bytes: int,
        copies: HostCopies | None = None,
    ) -> tuple[LoadedKernel, list[Any]]:
        """All of a launch but the launch: the kernel, loaded and checked, and the values of its parameters."""
        fields: list[Any] = []
        try:
            key = flatten(args, fields)
        except ForeignArgumentError:
            key = None
        if key is None:
            args, fields = admit(self, args, copies), []
            key = flatten(args, fields)
        try:
            loaded = self._kernels[kernel].get(key)
        except (KeyError, TypeError):
            loaded = None
        loaded = loaded or self._load(kernel, key, args, fields)
        loaded.allow(kernel, grid, block, shared_bytes)
        return loaded, fields

    def _load(self, kernel: Any, key: Hashable, args: tuple[Any, ...], fields: list[Any]) -> LoadedKernel:
        with compile_lock, specializing.announce(kernel, "GPU"):
            if kernel.extensions:
                raise TypeError(f"{kernel.py_func.__name__} has argument extensions; convert its arguments instead")
            known = self._kernels.setdefault(kernel, {})
            if key not in known:
                specialization = specializing.specialize(kernel, args, type_array, self.target.compiled_for)
                known[key] = LoadedKernel(kernel, specialization, fields, self.target)
            return known[key]
