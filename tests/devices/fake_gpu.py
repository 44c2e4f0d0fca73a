"""Stands in for the NVIDIA driver: the functions of `cuda.bindings.driver`, with the rules of their documentation.

Host memory plays GPU memory. A module is a real cubin, whose symbols are looked up in its ELF tables. A launch reads
the parameters' bytes through `kernelParams`, and runs on the emulator the PTX that the cubin was assembled from. Work
runs at once, so a missing wait between streams goes unseen: `async_gpu.py` is for that.
"""

import bisect
import contextlib
import ctypes
import functools
import inspect
import itertools
import math
import re
import struct
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cuda.bindings import driver
from numba.cuda.cudadrv import devices as numba_devices
from numba.cuda.cudadrv import driver as numba_driver

import toolkit as tk
from toolkit import devices
from toolkit.core import random
from toolkit.devices import gpu_probe
from toolkit.devices.cpu import host_block
from toolkit.devices.cuda import CudaDevice
from toolkit.devices.cuda_driver import select_gpu
from toolkit.emulator.program import translate
from toolkit.jit import compiler
from toolkit.jit.limits import warps_by_registers
from toolkit.jit.tensor_map import TensorMap

KIB = 1024
SHARED_BYTES_BY_DEFAULT = 48 * KIB
FIRST_CONTEXT = 100  # GPU n has the context FIRST_CONTEXT + n
LEGACY_STREAM, DEFAULT_STREAMS = 0, (0, 1, 2)
TENSOR_MAP = struct.Struct("<Q2I5Q5Q5I12x")
Result = driver.CUresult
SUCCESS = (Result.CUDA_SUCCESS,)


def card(major, minor, multiprocessors, threads, blocks, shared_kib, block_shared_kib):
    return {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": multiprocessors,
        "MAX_THREADS_PER_MULTIPROCESSOR": threads,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": blocks,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared_kib * KIB,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": block_shared_kib * KIB,
    }


CARDS = {
    "sm_70": card(7, 0, 80, 2048, 32, 96, 96),
    "sm_75": card(7, 5, 40, 1024, 16, 64, 64),
    "sm_80": card(8, 0, 108, 2048, 32, 164, 163),
    "sm_90": card(9, 0, 132, 2048, 32, 228, 227),
    "sm_100": card(10, 0, 148, 2048, 32, 228, 227),
    "sm_120": card(12, 0, 170, 1536, 24, 100, 99),
}


class RefusalError(Exception):
    """Becomes the status that the call returns."""


def require(condition, error):
    if not condition:
        raise RefusalError(getattr(Result, f"CUDA_ERROR_{error}"))


def elf_symbols(image):
    """The size of each symbol that a 64-bit ELF file defines."""
    (start,), (size, count) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<HH", image, 0x3A)
    sections = [struct.unpack_from("<IIQQQQII", image, start + index * size) for index in range(count)]
    _, _, _, _, offset, length, names, _ = next(section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<IBBHQQ", image[offset : offset + length])
    text = image[sections[names][4] :]
    return {text[name : text.index(0, name)]: size for name, _, _, section, _, size in symbols if section}


class Module:
    """A loaded cubin and its one kernel."""

    def __init__(self, gpu, ptx, capability, assembly):
        self.gpu, self.ptx, self.capability, self.assembly = gpu, ptx, capability, assembly
        self.symbols = elf_symbols(assembly.cubin)
        # The emulator stops a kernel that writes its exception code; a GPU goes on.
        self.program = translate.__wrapped__(ptx.replace("__errcode__", "__code__"))  # with variables of its own
        self.attributes = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": SHARED_BYTES_BY_DEFAULT - assembly.shared_bytes}

    def variable(self, name):
        description = "the variable " + name.replace("__errcode__", "__code__")
        return next(each.content for each in self.program.variables.regions if each.description == description)


class FakeGpu:
    def __init__(self, count, architecture):
        self.count, self.attributes = count, CARDS[architecture]
        self.capability = tuple(self.attributes[f"COMPUTE_CAPABILITY_{part}"] for part in ("MAJOR", "MINOR"))
        self.free_bytes = 1 << 34
        self.defers_faults = self.has_fault = False  # as on a GPU: a launch succeeds, and all later work fails
        self.blocks, self.owners, self._starts = {}, {}, []  # by address; pinned host memory has the owner None
        self.streams, self.graphs, self.executables, self.events = {}, {}, {}, {}
        self.assembled, self.modules, self.functions = {}, {}, {}
        self.launches, self.graph_launches, self.waits = [], 0, []
        self._handles, self._thread = itertools.count(7), threading.local()

    # Devices and contexts

    @property
    def stack(self):
        """The GPUs whose contexts this thread has pushed."""
        return vars(self._thread).setdefault("stack", [])

    @property
    def current(self):
        require(self.stack, "INVALID_CONTEXT")
        return self.stack[-1]

    def core_device(self, index):
        """numba-cuda lists the GPUs through `cuda.core`, which calls the driver from C."""
        return SimpleNamespace(
            device_id=index,
            compute_capability=self.capability,
            name="stand-in",
            uuid=index,
            set_current=lambda: None,
            context=SimpleNamespace(handle=driver.CUcontext(FIRST_CONTEXT + index)),
        )

    def cuInit(self, flags):
        return SUCCESS

    def cuDriverGetVersion(self):
        return *SUCCESS, 13000

    def cuDeviceGetCount(self):
        return *SUCCESS, self.count

    def cuDeviceGet(self, ordinal):
        require(0 <= ordinal < self.count, "INVALID_DEVICE")
        return *SUCCESS, driver.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attribute, gpu):
        return *SUCCESS, self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuMemGetInfo(self):
        return *SUCCESS, self.free_bytes, 1 << 34

    def cuCtxPushCurrent(self, context):
        require(0 <= int(context) - FIRST_CONTEXT < self.count, "INVALID_CONTEXT")
        self.stack.append(int(context) - FIRST_CONTEXT)
        return SUCCESS

    def cuCtxPopCurrent(self):
        require(self.stack, "INVALID_CONTEXT")
        return *SUCCESS, driver.CUcontext(FIRST_CONTEXT + self.stack.pop())

    def cuCtxGetCurrent(self):
        return *SUCCESS, driver.CUcontext(FIRST_CONTEXT + self.stack[-1] if self.stack else 0)

    def cuCtxGetDevice(self):
        return *SUCCESS, self.current

    def cuCtxSynchronize(self):
        gpu = self.current
        require(not self._void([each for each in self.captures if each.gpu == gpu]), "STREAM_CAPTURE_UNSUPPORTED")
        return SUCCESS

    # Memory

    def cuMemAlloc(self, nbytes):
        gpu = self.current
        require(nbytes > 0, "INVALID_VALUE")
        require(nbytes <= self.free_bytes, "OUT_OF_MEMORY")
        block = np.frombuffer(host_block(nbytes), np.uint8, nbytes)
        block.fill(0xFF)
        self.free_bytes -= nbytes
        self.blocks[block.ctypes.data], self.owners[block.ctypes.data] = block, gpu
        bisect.insort(self._starts, block.ctypes.data)
        return *SUCCESS, driver.CUdeviceptr(block.ctypes.data)

    def cuMemFree(self, pointer):
        require(int(pointer) in self.blocks, "INVALID_VALUE")
        self.cuCtxSynchronize()
        self._starts.remove(int(pointer))
        self.free_bytes += self.blocks.pop(int(pointer)).size
        del self.owners[int(pointer)]
        return SUCCESS

    def allocate(self, count, dtype):
        """An array of another library."""
        block = self.blocks[int(self.cuMemAlloc(count * np.dtype(dtype).itemsize)[1])]
        return SimpleNamespace(__cuda_array_interface__=block.__array_interface__)

    def _start_of(self, pointer):
        """The allocation that holds an address, or None."""
        index = bisect.bisect(self._starts, pointer) - 1
        return start if index >= 0 and pointer < (start := self._starts[index]) + self.blocks[start].size else None

    def _span(self, pointer, nbytes):
        start = self._start_of(int(pointer))
        require(start and int(pointer) + nbytes <= start + self.blocks[start].size, "INVALID_VALUE")
        return int(pointer)

    def cuPointerGetAttribute(self, attribute, pointer):
        require(start := self._start_of(int(pointer)), "INVALID_VALUE")
        owner, kind = self.owners[start], driver.CUmemorytype
        values = {
            "DEVICE_ORDINAL": self.count - 1 if owner is None else owner,
            "MEMORY_TYPE": kind.CU_MEMORYTYPE_HOST if owner is None else kind.CU_MEMORYTYPE_DEVICE,
        }
        return *SUCCESS, int(values[attribute.name.removeprefix("CU_POINTER_ATTRIBUTE_")])

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        return self._enqueue(stream, ctypes.memmove, self._span(target, nbytes), source, nbytes)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        return self._enqueue(stream, ctypes.memmove, target, self._span(source, nbytes), nbytes)

    def cuMemsetD32Async(self, target, value, count, stream):
        words = struct.pack("<I", value) * count
        return self._enqueue(stream, ctypes.memmove, self._span(target, len(words)), words, len(words))

    # Streams, and their capture

    def _stream(self, handle):
        require(int(handle) in self.streams, "INVALID_HANDLE")
        require(not self.has_fault, "ILLEGAL_ADDRESS")
        stream = self.streams[int(handle)]
        require(self.current == stream.gpu, "INVALID_HANDLE")
        return stream

    def _enqueue(self, handle, work, *args):
        stream = self._stream(handle)
        require(not stream.is_void, "STREAM_CAPTURE_INVALIDATED")
        if stream.capture is None:
            work(*args)
        else:
            stream.capture.append(functools.partial(work, *args))
        return SUCCESS

    @property
    def captures(self):
        return [stream for stream in self.streams.values() if stream.capture is not None]

    def _void(self, streams):
        for stream in streams:
            stream.is_void = True
        return bool(streams)

    def cuStreamCreate(self, flags):
        require(flags in (0, 1), "INVALID_VALUE")
        stream = SimpleNamespace(gpu=self.current, is_blocking=not flags, capture=None, is_void=False)
        self.streams[handle := next(self._handles)] = stream
        return *SUCCESS, driver.CUstream(handle)

    def cuStreamDestroy(self, stream):
        require(self.streams.pop(int(stream), None), "INVALID_HANDLE")
        return SUCCESS

    def cuStreamSynchronize(self, handle):
        self.waits.append(int(handle))
        if int(handle) in DEFAULT_STREAMS:  # the legacy stream waits for the blocking ones
            require(not self._void([each for each in self.captures if each.is_blocking]), "STREAM_CAPTURE_IMPLICIT")
        elif (stream := self._stream(handle)).capture is not None:
            require(not self._void([stream]), "STREAM_CAPTURE_UNSUPPORTED")
        return SUCCESS

    def cuStreamBeginCapture(self, handle, mode):
        require(isinstance(mode, driver.CUstreamCaptureMode), "INVALID_VALUE")
        require(self._stream(handle).capture is None, "ILLEGAL_STATE")
        self._stream(handle).capture = []
        return SUCCESS

    def cuStreamEndCapture(self, handle):
        stream = self._stream(handle)
        require(stream.capture is not None, "ILLEGAL_STATE")
        nodes, is_void, stream.capture, stream.is_void = stream.capture, stream.is_void, None, False
        require(not is_void, "STREAM_CAPTURE_INVALIDATED")
        self.graphs[graph := next(self._handles)] = nodes
        return *SUCCESS, driver.CUgraph(graph)

    def cuGraphInstantiate(self, graph, flags):
        require(self.stack, "INVALID_CONTEXT")
        self.executables[handle := next(self._handles)] = list(self.graphs[int(graph)])
        return *SUCCESS, driver.CUgraphExec(handle)

    def cuGraphLaunch(self, executable, stream):
        self.graph_launches += 1
        for node in self.executables[int(executable)]:
            self._enqueue(stream, node)
        return SUCCESS

    def cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]
        return SUCCESS

    def cuGraphExecDestroy(self, executable):
        del self.executables[int(executable)]
        return SUCCESS

    # Events. Work runs at once, so the GPU's clock is the host's.

    def cuEventCreate(self, flags):
        is_timed = not flags & driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        event = SimpleNamespace(gpu=self.current, is_timed=is_timed, time=None, is_awaited=False)
        self.events[handle := next(self._handles)] = event
        return *SUCCESS, driver.CUevent(handle)

    def cuEventRecord(self, handle, stream):
        event = self._module(self.events, handle)
        require(int(stream) in DEFAULT_STREAMS or self._stream(stream).capture is None, "CAPTURED_EVENT")
        event.time, event.is_awaited = time.perf_counter(), False
        return SUCCESS

    def cuEventSynchronize(self, handle):
        self._module(self.events, handle).is_awaited = True
        return SUCCESS

    def cuEventElapsedTime(self, *handles):
        start, end = (self._module(self.events, handle) for handle in handles)
        require(start.is_timed and end.is_timed and start.time and end.time, "INVALID_HANDLE")
        require(end.is_awaited, "NOT_READY")  # as it would be behind a long kernel
        return *SUCCESS, 1000 * (end.time - start.time)

    def cuEventDestroy(self, handle):
        require(self.events.pop(int(handle), None), "INVALID_HANDLE")
        return SUCCESS

    # Modules and kernels

    def note_assembly(self, assemble, ptx, capability):
        """Machine code cannot be emulated, so each cubin's PTX is noted as the cubin is made or read from disk."""
        assembly = assemble(ptx, capability)
        self.assembled[assembly.cubin] = ptx, capability, assembly
        return assembly

    def cuModuleLoadData(self, image):
        require(image in self.assembled, "INVALID_IMAGE")
        module = Module(self.current, *self.assembled[image])
        major, minor = module.capability[:2]
        require(major == self.capability[0] and minor <= self.capability[1], "NO_BINARY_FOR_GPU")
        require(len(module.capability) == 2 or minor == self.capability[1], "NO_BINARY_FOR_GPU")
        self.modules[handle := next(self._handles)] = module
        return *SUCCESS, driver.CUmodule(handle)

    def _module(self, table, handle):
        require(int(handle) in table and table[int(handle)].gpu == self.current, "INVALID_HANDLE")
        return table[int(handle)]

    def cuModuleGetFunction(self, handle, name):
        module = self._module(self.modules, handle)
        require(name in module.symbols and name.decode() == module.program.kernel.name, "NOT_FOUND")
        self.functions[function := next(self._handles)] = module
        return *SUCCESS, driver.CUfunction(function)

    def cuModuleGetGlobal(self, handle, name):
        module = self._module(self.modules, handle)
        require(name in module.symbols, "NOT_FOUND")
        content = module.variable(name.decode())
        if (address := content.ctypes.data) not in self.blocks:
            self.blocks[address], self.owners[address] = content, module.gpu
            bisect.insort(self._starts, address)
        return *SUCCESS, driver.CUdeviceptr(address), module.symbols[name]

    def cuFuncSetAttribute(self, function, attribute, value):
        module, name = self._module(self.functions, function), attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")
        most = self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"] - module.assembly.shared_bytes
        valid = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": range(most + 1), "PREFERRED_SHARED_MEMORY_CARVEOUT": range(-1, 101)}
        require(value in valid.get(name, ()), "INVALID_VALUE")
        module.attributes[name] = value
        return SUCCESS

    def cuTensorMapEncodeTiled(self, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, _, fill):
        """The opaque bytes are the arguments, packed. Sizes come contiguous axis first, and strides count bytes."""
        assert (interleave.value, fill.value, {int(step) for step in steps}) == (0, 0, {1}), "not modelled"
        itemsize, span = int(re.search(r"\d+", dtype.name)[0]) // 8, (0, 32, 64, 128)[swizzle.value]
        shape, strides, box = ([int(size) for size in sizes[:rank]] for sizes in (shape, strides, box))
        strides = strides[: rank - 1]
        require(self.current is not None and self.capability >= (9, 0), "NOT_SUPPORTED")
        require(1 <= rank <= 5 and address % 16 == 0 and all(0 < size <= 2**32 for size in shape), "INVALID_VALUE")
        require(len(strides) == rank - 1 and all(each % 16 == 0 and each < 2**40 for each in strides), "INVALID_VALUE")
        require(all(0 < size <= 256 for size in box) and box[0] * itemsize % 16 == 0, "INVALID_VALUE")
        require(span == 0 or box[0] * itemsize <= span, "INVALID_VALUE")
        padded = [size for sizes in (shape, [itemsize, *strides], box) for size in (*sizes, *[0] * 5)[:5]]
        encoded = driver.CUtensorMap()
        ctypes.memmove(encoded.getPtr(), TENSOR_MAP.pack(address, rank, span, *padded), TENSOR_MAP.size)
        return *SUCCESS, encoded

    def _tensor_map(self, module, value):
        address, rank, span, *sizes = TENSOR_MAP.unpack(value)
        shape, strides, box = (sizes[first : first + rank][::-1] for first in (0, 5, 10))
        memory, itemsize = self._argument(module, struct.pack("<Q", address)), strides[-1]
        array = memory[: memory.size // itemsize * itemsize].view(f"u{itemsize}")
        return TensorMap(array, box, span, shape, [stride // itemsize for stride in strides])

    def cuLaunchKernel(self, function, *arguments):
        *sizes, shared_bytes, stream, addresses, extra = arguments
        module, grid, block = self._module(self.functions, function), tuple(sizes[:3]), tuple(sizes[3:])
        kernel, threads = module.program.kernel, math.prod(block)
        require(not extra and (addresses or not kernel.parameters), "INVALID_VALUE")
        require(min(sizes) > 0 and threads <= math.prod(kernel.directives.get("maxntid", [1024])), "INVALID_VALUE")
        require(shared_bytes <= module.attributes["MAX_DYNAMIC_SHARED_SIZE_BYTES"], "INVALID_VALUE")
        require(threads <= 32 * warps_by_registers(module.assembly.registers), "LAUNCH_OUT_OF_RESOURCES")
        # The bytes are copied now, also in a capture: the caller may reuse its buffer.
        pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(addresses) if addresses else ()
        values = [ctypes.string_at(at, each.size) for at, each in zip(pointers, kernel.parameters, strict=True)]
        launch = SimpleNamespace(module=module, grid=grid, block=block, shared_bytes=shared_bytes, parameters=values)
        return self._enqueue(stream, self._run, launch)

    def _run(self, launch):
        self.launches.append(launch)
        module = launch.module
        args = [self._argument(module, value) for value in launch.parameters]
        try:
            tk.emulator.run(module.program, launch.grid, launch.block, args, launch.shared_bytes, module.capability)
        except tk.emulator.KernelError:
            if not self.defers_faults:
                raise
            self.has_fault = True

    def _argument(self, module, value):
        """A live address becomes the rest of its allocation. Through any other, the emulator refuses an access."""
        if len(value) == TENSOR_MAP.size:
            return self._tensor_map(module, value)
        pointer = int.from_bytes(value, "little")
        if len(value) < 8 or (start := self._start_of(pointer)) is None:
            return np.void(value)
        require(self.owners[start] in (None, module.gpu), "ILLEGAL_ADDRESS")
        return self.blocks[start][pointer - start :]


# How many values follow the status. After a refusal the bindings give None for each.
RESULTS = {
    "cuTensorMapEncodeTiled": 1,
    "cuMemAlloc": 1,
    "cuPointerGetAttribute": 1,
    "cuStreamEndCapture": 1,
    "cuModuleGetGlobal": 2,
}


@contextlib.contextmanager
def _unobserved():
    """`to_static` would take the stand-in for code of the traced function, and watch its state."""
    hook = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)


def _as_binding(name, replacement):
    """With the real binding's signature, and its way to report an error."""
    signature = inspect.signature(getattr(driver, name))

    @_unobserved()
    def call(*args):
        signature.bind(*args)
        try:
            return replacement(*args)
        except RefusalError as refusal:
            return *refusal.args, *[None] * RESULTS.get(name, 0)

    return call


def _forget_gpus():
    for remembered in (type(numba_devices.gpus).lst.fget, select_gpu, gpu_probe._try_kernel):
        remembered.cache_clear()


@contextlib.contextmanager
def fake_gpu(count=2, architecture="sm_80", kind=FakeGpu):
    """Inside the block, `device="cuda"` works, on a machine with `count` GPUs."""
    gpu = kind(count, architecture)
    uninitialised = {"devices": {}, "is_initialized": False, "initialization_error": None, "pid": None}
    with contextlib.ExitStack() as stack:
        for name in filter(lambda name: name.startswith("cu") and name[2].isupper(), dir(gpu)):
            stack.enter_context(mock.patch.object(driver, name, _as_binding(name, getattr(gpu, name))))
        stack.enter_context(
            mock.patch.object(compiler, "assemble", functools.partial(gpu.note_assembly, compiler.assemble))
        )
        stack.enter_context(mock.patch.object(numba_driver, "ExperimentalDevice", gpu.core_device))
        stack.enter_context(mock.patch.dict(vars(numba_driver.driver), uninitialised, clear=True))
        _forget_gpus()
        stack.callback(_forget_gpus)
        stack.enter_context(mock.patch.dict(devices._devices, cuda=CudaDevice()))
        stack.enter_context(mock.patch.dict(random._states))
        yield gpu
