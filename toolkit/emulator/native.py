"""Compiles LLVM IR for this processor, keeps the object code on disk, and loads it."""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from toolkit import interrupts
from toolkit.jit import compiling, numba_compat
from toolkit.jit.cache import cached, digest
from toolkit.jit.compiling import compile_lock
from toolkit.jit.fingerprint import compiler_source


class _Jit:
    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if sys.platform == "win32":
            llvm.load_library_permanently("ucrtbase.dll")  # sinf and its like
        self.llvm = llvm
        # The handlers are written with `ptr`, which LLVM 15 (Numba 0.61) reads only in a context made for it.
        if llvm.llvm_version_info < (16,):
            self.context = llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
        else:
            self.context = llvm.get_global_context()
        self.processor = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
        self.identity = (llvm.llvm_version_info, llvm.get_process_triple(), self.processor)
        self.target = self.target_machine()
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self.target_machine())
        self.addresses: dict[str, int] = {}

    def target_machine(self) -> Any:
        target = self.llvm.Target.from_triple(self.llvm.get_process_triple())
        return target.create_target_machine(**self.processor, opt=2, jit=True)

    def compile(self, ir: str) -> bytes:
        module = self.llvm.parse_assembly(ir, self.context)
        module.triple, module.data_layout = self.target.triple, str(self.target.target_data)
        module.verify()
        return self.target.emit_object(module)

    def load(self, identity: object, make_ir: Callable[[str], str], what: str = "") -> int:
        """The address of the function that `make_ir(name)` defines. It is called only if nothing is cached."""
        name = "emulator_" + digest(self.identity, identity)

        def make() -> bytes:
            with compiling.announce(what) if what else contextlib.nullcontext():
                return self.compile(make_ir(name))

        if name not in self.addresses:
            code = cached("native", name, make)
            self.engine.add_object_file(self.llvm.ObjectFileRef.from_data(code))
            self.engine.finalize_object()
            self.addresses[name] = self.engine.get_function_address(name)
        return self.addresses[name]


_jit = functools.cache(_Jit)


def load_handler(ir: str) -> int:
    with compile_lock, interrupts.deferred():
        return _jit().load(ir, lambda name: ir.replace("@HANDLER", "@" + name))


def _runtime_ir(module: str, function: str, name: str) -> str:
    compiling.watch_numba()
    from numba import config

    if config.DISABLE_JIT:
        raise RuntimeError("the emulator needs Numba's compiler, which NUMBA_DISABLE_JIT turns off")
    dispatcher = getattr(importlib.import_module(f"{__package__}.runtime.{module}"), function)
    return numba_compat.cpu_llvm(dispatcher, name)


@functools.cache
def runtime_function(module: str, function: str, what: str) -> int:
    """The address of a function in `runtime/`. The sanitizer's are compiled apart, when a launch first needs them."""
    package = Path(__file__).parent
    patterns = ["layout.py", "runtime/*.py", *["hopper/layout.py", "runtime/hopper/*.py"] * module.startswith("hopper")]
    sources = [path.read_bytes() for pattern in patterns for path in sorted(package.glob(pattern))]
    identity = version("numba"), compiler_source(), sources, function
    make_ir = functools.partial(_runtime_ir, module, function)
    with compile_lock, interrupts.deferred():
        return _jit().load(identity, make_ir, f"the emulator's {what} (only once)")


@functools.cache
def scheduler() -> Callable[[int], int]:
    """`runtime.scheduler.advance`, which runs without the GIL."""
    address = runtime_function("scheduler", "advance", "runtime")
    result_pointer = ctypes.POINTER(ctypes.c_int64)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, result_pointer, ctypes.c_void_p, ctypes.c_int64)(address)

    def advance(machine: int) -> int:
        status = ctypes.c_int64()
        function(status, None, machine)  # Numba's convention: result, exception, arguments
        return status.value

    return advance
