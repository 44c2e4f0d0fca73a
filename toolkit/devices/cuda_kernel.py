"""A kernel's cubin, loaded into the GPU's context, and its launch through the driver."""

from __future__ import annotations

import ctypes
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from toolkit.devices.cuda_driver import checked
from toolkit.jit import compiler, numba_compat
from toolkit.jit.errors import KernelError
from toolkit.jit.kernel_limits import check_block, read_directives
from toolkit.jit.limits import MAX_STATIC_SHARED, Dim3
from toolkit.jit.specializing import Specialization
from toolkit.jit.target import Target

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)")
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?")
_CARVEOUTS = {"default": -1, "maxl1": 0, "maxshared": 100}
_Attribute = driver.CUfunction_attribute


class LoadedKernel:
    """One specialization. Its parameters have a buffer, laid out once, from which the driver copies at each launch.

    The GPU's context must be current in every call. The module stays loaded, since launches may be in flight.
    """

    def __init__(self, kernel: Any, specialization: Specialization, fields: Sequence[Any], target: Target) -> None:
        self._ptx, self._argtypes, names = specialization
        if "cudaCGGetIntrinsicHandle" in self._ptx:
            raise KernelError(f"{kernel.py_func.__name__} syncs its whole grid; split it into two launches there")
        self._target = target
        ((self._name, parameters, directives),) = _ENTRY.findall(self._ptx)
        self._directives = read_directives(directives)
        codes = [f"{len(field)}s" if type(field) is bytes else np.asarray(field).dtype.char for field in fields]
        sizes = [struct.calcsize(code) for code in codes]
        if sizes != [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(parameters)]:
            raise TypeError(f"the arguments {', '.join(names)} do not fit the parameters that Numba compiled for them")
        self._layout = struct.Struct("".join(codes))
        self._buffer = (ctypes.c_int64 * (self._layout.size // 8 + 1))()
        # An address for each parameter: the driver then takes sizes and padding from the cubin, not from us.
        offsets = [struct.calcsize("".join(codes[: index + 1])) - size for index, size in enumerate(sizes)]
        self._addresses = (ctypes.c_void_p * len(sizes))(*(ctypes.addressof(self._buffer) + each for each in offsets))
        self._parameters = ctypes.addressof(self._addresses) if sizes else 0
        self._lock = threading.Lock()

        assembly = compiler.assemble(self._ptx, target.compiled_for)
        (self._module,) = checked(driver.cuModuleLoadData(assembly.cubin))
        (self._function,) = checked(driver.cuModuleGetFunction(self._module, self._name.encode()))
        self._static_bytes = assembly.shared_bytes
        self._dynamic_limit = MAX_STATIC_SHARED - assembly.shared_bytes
        self._allowed: set[tuple[Dim3, int]] = set()
        self.can_raise = f"{self._name}__errcode__" in self._ptx
        if (carveout := kernel.targetoptions.get("shared_memory_carveout")) is not None:
            percent = _CARVEOUTS[carveout.lower()] if isinstance(carveout, str) else carveout
            self._set(_Attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent)

    def _set(self, attribute: Any, value: int) -> None:
        checked(driver.cuFuncSetAttribute(self._function, attribute, value))

    def allow(self, kernel: Any, grid: Dim3, block: Dim3, dynamic_bytes: int) -> None:
        """Refuse what the emulator refuses, and opt in where static and dynamic shared memory exceed 48 KB."""
        if (block, dynamic_bytes) in self._allowed:
            return
        self._target.check_launch(grid, block, self._static_bytes + dynamic_bytes)
        check_block(kernel, self._ptx, self._directives, block, self._target.compiled_for)
        with self._lock:  # or one thread could lower the limit that another has just raised
            if dynamic_bytes > self._dynamic_limit:
                self._set(_Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)
                self._dynamic_limit = dynamic_bytes
        self._allowed.add((block, dynamic_bytes))

    def launch(self, grid: Dim3, block: Dim3, dynamic_bytes: int, fields: Sequence[Any], stream: Any) -> None:
        with self._lock:
            self._layout.pack_into(self._buffer, 0, *fields)
            checked(driver.cuLaunchKernel(self._function, *grid, *block, dynamic_bytes, stream, self._parameters, 0))

    def check_raised(self, kernel: Any, stream: Any) -> None:
        """Wait for a `debug=True` kernel, and raise what its first failing thread raised."""
        if not (code := self._read("errcode", stream)):
            return
        checked(driver.cuMemsetD32Async(self._variable("errcode"), 0, 1, stream))
        capability = self._target.compiled_for
        kind, args, place = numba_compat.raised_by(kernel.py_func, self._argtypes, code, capability)
        where = "{1}, line {2}, in {0}".format(*place) if place else kernel.py_func.__name__
        if f"{self._name}__tidx__" in self._ptx:  # linking CUDA C++ drops what no kernel reads
            thread, block = (tuple(self._read(name + axis, stream) for axis in "xyz") for name in ("tid", "ctaid"))
            where += f", thread {thread} of block {block}"
        raise kind(f"{where}: {args[0]}", *args[1:]) if args else kind(where)

    def _variable(self, name: str) -> Any:
        return checked(driver.cuModuleGetGlobal(self._module, f"{self._name}__{name}__".encode()))[0]

    def _read(self, name: str, stream: Any) -> int:
        word = ctypes.c_int32()
        checked(driver.cuMemcpyDtoHAsync(ctypes.addressof(word), self._variable(name), ctypes.sizeof(word), stream))
        checked(driver.cuStreamSynchronize(stream))
        return word.value
