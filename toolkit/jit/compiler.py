"""NVIDIA's compiler and assembler, driven without a GPU or its driver."""

import contextlib
import functools
import os
import re
import struct
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from toolkit import interrupts
from toolkit.jit import compiling, numba_compat
from toolkit.jit.cache import cached, digest
from toolkit.jit.fingerprint import compiler_source, describe_types, kernel_key
from toolkit.jit.limits import Architecture, architecture_name

INSTALL = 'pip install "numba-mesh-toolkit[cu13]" (or "numba-mesh-toolkit[cu12]" for a CUDA 12 driver)'
RESOURCES = struct.Struct("<5q")
UNDEFINED_FUNCTION = re.compile(r"\.extern\s+\.func\s*(?:\([^)]*\))?\s*(?!vprintf|__assertfail)[\w$]+\s*\(")
LIBRARIES_KEPT = 32
_recent_libraries: dict[str | None, Any] = {}


class Assembly(NamedTuple):
    """What NVIDIA's assembler makes of a kernel. Sizes are bytes a thread, but `shared_bytes` is a block's."""

    registers: int
    spills: int  # spill stores plus spill loads
    stack: int
    shared_bytes: int
    cubin: bytes
    remarks: tuple[str, ...] = ()  # numbered C75xx: that `wgmma` was serialised, or `setmaxnreg` ignored


def missing_compiler() -> str | None:
    """None if kernels can be compiled; otherwise a sentence that says what to install, or to restart."""
    with interrupts.deferred():
        return _missing_compiler()


@functools.cache
def _missing_compiler() -> str | None:
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        return "Numba's simulator replaces the CUDA compiler: unset NUMBA_ENABLE_CUDASIM."
    if problem := compiling.broken_import("numba", "numba.cuda"):
        return problem
    try:
        import numba_cuda  # noqa: F401

        if "_numba_cuda_redirector" not in sys.modules:  # its .pth file is read only when Python starts
            return "numba-cuda was installed after Python started: restart Python, or the notebook's kernel."
        compiling.watch_numba_cuda()
        numba_compat.nvvm_version()
    except Exception as error:  # a missing library surfaces as one of many types
        reason = str(error).strip().partition("\n")[0]
        if sys.platform == "darwin" or sys.version_info >= (3, 15):  # where the extras install nothing
            return f"numba-cuda is needed ({reason}), and has wheels only for Python 3.11 to 3.14 on Linux and Windows."
        return f"numba-cuda and NVIDIA's compiler are needed ({reason}): {INSTALL}."
    return None


def compile_kernel(kernel: Any, argtypes: Sequence[Any], compute_capability: Architecture) -> str:
    """Self-contained PTX with line information for a `@cuda.jit` kernel."""
    if problem := missing_compiler():
        raise ImportError(problem)
    with compiling.compile_lock, interrupts.deferred(), compiling.collector_paused():
        key = kernel_key(kernel, describe_types(argtypes), compute_capability, numba_compat.nvvm_version())
        return cached("ptx", key, lambda: _compile(kernel, tuple(argtypes), compute_capability).encode()).decode()


def _compile(kernel: Any, argtypes: tuple[Any, ...], compute_capability: Architecture) -> str:
    chosen = kernel.targetoptions
    options = {name: chosen[name] for name in ("fastmath", "opt", "launch_bounds", "debug") if name in chosen}
    options |= {"lineinfo": not chosen.get("debug"), "cc": compute_capability}
    with numba_compat.pretend_device(compute_capability), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not find source")  # of a kernel typed at a prompt
        # Numba's half of the work is the same for every architecture, and is most of it.
        key = kernel_key(kernel, describe_types(argtypes))
        library = _recent_libraries.pop(key, None) or numba_compat.kernel_library(kernel.py_func, argtypes, **options)
        if key is not None:
            _recent_libraries[key] = library
            if len(_recent_libraries) > LIBRARIES_KEPT:
                del _recent_libraries[next(iter(_recent_libraries))]
        ptx, *others = numba_compat.library_ptx(library, compute_capability)
        if others or UNDEFINED_FUNCTION.search(ptx):  # float16 arithmetic calls CUDA C++
            sources = [*numba_compat.library_sources(library, ptx), *(chosen.get("link") or ())]
            parts = [numba_compat.source_ltoir(source, compute_capability) for source in sources]
            ptx = _link_to_ptx([numba_compat.library_ltoir(library, compute_capability), *parts], compute_capability)
    if registers := chosen.get("max_registers"):
        ptx = re.sub(r"(\.entry[^)]*\))", rf"\1\n.maxnreg {registers}", ptx, count=1)
    from toolkit.jit.tensor_map_type import take_maps_by_value

    return take_maps_by_value(ptx, argtypes)


@contextlib.contextmanager
def _linker(compute_capability: Architecture, *options: str) -> Iterator[tuple[Any, int]]:
    from cuda.bindings import nvjitlink

    arguments = [architecture_name(compute_capability, "-arch=sm_"), *options]
    handle = nvjitlink.create(len(arguments), arguments)
    try:
        yield nvjitlink, handle
    except nvjitlink.nvJitLinkError as error:
        log = _output(nvjitlink, handle, "error_log").decode().strip("\0\n")
        raise RuntimeError(f"NVIDIA's assembler refused the kernel for {arguments[0][6:]}: {log}") from error
    finally:
        nvjitlink.destroy(handle)


def _output(nvjitlink: Any, handle: int, name: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{name}_size")(handle))
    if buffer:
        getattr(nvjitlink, f"get_{name}")(handle, buffer)
    return bytes(buffer)


def _link_to_ptx(parts: list[Any], compute_capability: Architecture) -> str:
    with _linker(compute_capability, "-lto", "-ptx", "-lineinfo") as (nvjitlink, handle):
        for part in parts:
            code = bytes(getattr(part, "code", part))
            nvjitlink.add_data(handle, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
        nvjitlink.complete(handle)
        return _output(nvjitlink, handle, "linked_ptx").decode().rstrip("\0")


def assemble(ptx: str, compute_capability: Architecture) -> Assembly:
    """Run NVIDIA's assembler on PTX; `cuda` loads this cubin. Raises RuntimeError, with its log, if it refuses."""
    if problem := missing_compiler():
        raise ImportError(problem)
    with interrupts.deferred():
        from cuda.bindings import nvjitlink

        key = digest(ptx, compute_capability, nvjitlink.version(), compiler_source())
        stored = cached("cubin", key, lambda: _assemble(ptx, compute_capability))
    registers, spills, stack, shared_bytes, cubin_bytes = RESOURCES.unpack_from(stored)
    cubin, remarks = stored[RESOURCES.size :][:cubin_bytes], stored[RESOURCES.size + cubin_bytes :]
    return Assembly(registers, spills, stack, shared_bytes, cubin, tuple(remarks.decode().splitlines()))


def _as_ltoir(ptx: str, compute_capability: Architecture) -> bytes:
    """The PTX as the inline assembly of an otherwise empty NVVM module."""
    body = re.sub(rb"(?m)^\s*\.(version|target|address_size)\b.*", b"", ptx.encode())
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%02X" % found[0][0], body).decode()
    return numba_compat.nvvm_ltoir(f'module asm "{escaped}"', compute_capability)


def _assemble(ptx: str, compute_capability: Architecture) -> bytes:
    """The RESOURCES, the cubin, and the remarks."""
    # Given PTX, nvJitLink assembles relocatable code, which takes more registers. Given LTO-IR, it
    # assembles a whole program, as ptxas does.
    code = _as_ltoir(ptx, compute_capability)
    with _linker(compute_capability, "-lto", "-Xptxas=-v", "-no-cache") as (nvjitlink, handle):
        nvjitlink.add_data(handle, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
        nvjitlink.complete(handle)
        log, cubin = _output(nvjitlink, handle, "info_log").decode(), _output(nvjitlink, handle, "linked_cubin")

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    spills = largest(r"(\d+) bytes spill stores") + largest(r"(\d+) bytes spill loads")
    stack = largest(r"(\d+) bytes (?:cumulative )?stack")
    if not (registers := largest(r"Used (\d+) registers")):
        raise RuntimeError(f"NVIDIA's assembler did not report the kernel's resources: {log}")
    remarks = "\n".join(re.findall(r"\(C75\d\d\).*", log)).encode()
    return RESOURCES.pack(registers, spills, stack, largest(r"(\d+) bytes smem"), len(cubin)) + cubin + remarks
