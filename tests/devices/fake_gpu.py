"""Stands in for the NVIDIA driver, so that the `cuda` device's own code runs against the real numba-cuda.

Typing, compiling and argument packing are numba-cuda's. The packed parameters go to the emulator, and host memory
plays GPU memory. Each replaced function keeps its real signature.
"""

import contextlib
import ctypes
import inspect
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv.driver import Stream

import toolkit as tk
from toolkit import devices
from toolkit.core import random
from toolkit.devices.cpu import host_block
from toolkit.devices.cuda import CudaDevice

CAPABILITY = (8, 0)
STREAM = 7
SUCCESS = (driver.CUresult.CUDA_SUCCESS,)


class FakeGpu:
    def __init__(self):
        self.blocks = {}
        self.launches = []
        self.libraries = set()
        self.shared_limits = {}

    def allocate(self, shape, dtype):
        block = np.frombuffer(host_block(shape * np.dtype(dtype).itemsize), np.uint8)
        self.blocks[block.ctypes.data] = block
        return SimpleNamespace(__cuda_array_interface__=block.__array_interface__)

    def copy(self, target, source, nbytes, stream):
        assert target in self.blocks or source in self.blocks
        assert stream == STREAM
        ctypes.memmove(target, source, nbytes)
        return SUCCESS

    def set_attribute(self, attribute, value, kernel, device):
        assert attribute == driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.shared_limits[kernel] = value
        return SUCCESS

    def launch(self, stream, config, library, *parameters):
        assert int(stream.handle) == STREAM
        assert config.shmem_size <= self.shared_limits.get(library, 48 * 1024)
        self.launches.append(config)
        self.libraries.add(library)
        values = [getattr(parameter, "value", parameter) for parameter in parameters]
        args = [self.blocks.get(value, value) if type(value) is int else value for value in values]
        ptx = library.get_asm_strs(cc=CAPABILITY)[0]
        tk.emulator.launch(ptx, config.grid, config.block, *args, shared_bytes=config.shmem_size)


def _keeping_signature(real, replacement):
    def call(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return replacement(*args, **kwargs)

    return call


@contextlib.contextmanager
def fake_gpu():
    """Inside the block, `device="cuda"` works."""
    gpu, card = FakeGpu(), SimpleNamespace(id=0, compute_capability=CAPABILITY)
    replacements = [
        (cuda, "get_current_device", lambda: card),
        (cuda, "current_context", lambda index: None),
        (cuda, "stream", lambda: Stream(driver.CUstream(STREAM))),
        (cuda, "synchronize", lambda: None),
        (cuda, "device_array", gpu.allocate),
        (Stream, "synchronize", lambda self: None),
        (driver, "cuMemcpyHtoDAsync", gpu.copy),
        (driver, "cuMemcpyDtoHAsync", gpu.copy),
        (driver, "cuKernelSetAttribute", gpu.set_attribute),
        (dispatcher, "get_current_device", lambda: card),
        (dispatcher, "launch", gpu.launch),
        (codegen.CUDACodeLibrary, "get_cufunc", lambda self: SimpleNamespace(kernel=self, handle=self)),
        (codegen.CUDACodeLibrary, "_ensure_cc", lambda self, cc: cc or CAPABILITY),
        (dispatcher._Kernel, "bind", lambda self: None),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, _keeping_signature(getattr(owner, name), replacement)))
        stack.enter_context(mock.patch.dict(devices._devices, cuda=CudaDevice()))
        stack.enter_context(mock.patch.dict(random._states))
        yield gpu
