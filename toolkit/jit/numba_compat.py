"""The private names of Numba, llvmlite and numba-cuda that compiling needs, and our patches to them.

`tests/jit/test_numba_compat.py` states what each must do. Nothing is imported until it is called.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from toolkit.jit.errors import KernelError
from toolkit.jit.limits import Architecture, architecture_name

_DEBUG_FLAG = '!"Debug Info Version"'

# Locks and events


def compiler_locks() -> tuple[Any, Any]:
    """The reentrant locks under Numba's compiler and under llvmlite's calls."""
    from llvmlite.binding import ffi
    from numba.core.compiler_lock import global_compiler_lock

    return global_compiler_lock._lock, ffi.lib._lock._lock


def cuda_events() -> ModuleType:
    """numba-cuda's twin of `numba.core.event`."""
    from numba.cuda.core import event

    return event


# What a kernel's code depends on


def intrinsic_definition(value: Any) -> Any:
    """The function under an `@intrinsic`; None for anything else."""
    return getattr(value, "_defn", None)


def overload_definition(template: Any) -> tuple[Any, Any] | None:
    """The function and the options of an `@overload`; None for another kind of template."""
    function = getattr(template, "_overload_func", None)
    return function and (function, getattr(template, "_jit_options", None))


def typing_definition(template: Any) -> Any:
    """The function under a `@type_callable`; None for another kind of template."""
    cells = getattr(getattr(template, "generic", None), "__closure__", None)
    return cells[0].cell_contents if cells and template.__name__.endswith("_CallableTemplate") else None


def registrations(package: str) -> int:
    """Grows whenever `templates` or `cpu_lowerings` does."""
    registry = _typing_registry(package)
    return len(registry.attributes) + len(registry.globals) + len(cpu_lowerings())


def _typing_registry(package: str) -> Any:
    return importlib.import_module(f"{package}.typing.templates").builtin_registry


def templates(package: str) -> Iterator[tuple[Any, Any]]:
    """(function or attribute name, typing template) for all that is registered with `numba.core` or `numba.cuda`."""
    registry = _typing_registry(package)
    for template in registry.attributes:
        yield getattr(template, "_attr", None), template
    for target, kind in registry.globals:
        for template in getattr(kind, "templates", ()):
            yield target, template


def cpu_lowerings() -> list[tuple[Any, Any, tuple[Any, ...]]]:
    """(implementation, function, argument types) for each `@lower_builtin`."""
    from numba.core.imputils import builtin_registry

    return builtin_registry.functions


# Compiled cpu kernels


def set_cpu_cache(dispatcher: Any, load: Callable[[Any, Any], Any], save: Callable[[Any, Any], None]) -> None:
    """Have a dispatcher call ``load(signature, context)`` before it compiles, and ``save(signature, result)`` after."""
    from numba.core.caching import NullCache

    dispatcher._cache = NullCache()
    dispatcher._cache.load_overload, dispatcher._cache.save_overload = load, save


def processor(context: Any) -> tuple[str, str, str]:
    """The triple, the processor's name and its features."""
    return context.codegen().magic_tuple()


def dump_result(result: Any) -> bytes | None:
    """None if the machine code holds addresses of this process."""
    from numba.core import serialize

    return None if result.library.has_dynamic_globals else serialize.dumps(result._reduce())


def load_result(context: Any, content: bytes) -> Any:
    import pickle

    from numba.core.compiler import CompileResult

    context.refresh()
    return CompileResult._rebuild(context, *pickle.loads(content))


def entry_point(function: Any, args: tuple[Any, ...]) -> Any:
    """A cpu kernel's code for arguments like these, with writable arrays; else `function`. It checks no types."""
    from numba.core import types
    from numba.core.registry import CPUDispatcher

    if not isinstance(function, CPUDispatcher):
        return function
    kinds = map(function.typeof_pyval, args)
    signature = tuple(kind.copy(readonly=False) if isinstance(kind, types.Array) else kind for kind in kinds)
    return function.overloads[signature].entry_point if signature in function.overloads else function


@functools.cache
def cpu_pipeline(*, is_helper: bool) -> type:
    """A `pipeline_class` for `njit`, for a kernel or for a helper: a function that only compiled code calls.

    Numba optimizes each function with all that it calls, and makes machine code of the lot, at every level of a call
    tree. Here a helper stays LLVM IR, so that happens once, in the kernel.
    """
    from llvmlite import binding
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler

    class Library(JITCodeLibrary):
        def _optimize_functions(self, module: Any) -> None:
            if binding.llvm_version_info >= (16,):  # Numba builds a pass manager for each function, even a declared one
                module.data_layout = self._codegen._data_layout
                module = SimpleNamespace(functions=[each for each in module.functions if not each.is_declaration])
            super()._optimize_functions(module)

    class HelperLibrary(Library):
        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            # The engine gets only the variables through which code finds Python objects, as `print` does.
            code: Any = self._final_module  # type: ignore[has-type]
            names = [each.name for each in code.global_variables if each.name.startswith("_ZN08NumbaEnv")]
            variables = "".join(f'@"{name}" = common global i8* null\n' for name in names)
            self._final_module = binding.parse_assembly(variables)
            super()._finalize_final_module()
            self._final_module = code

    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            state = self.state
            state.flags.no_cfunc_wrapper = True
            state.flags.no_cpython_wrapper = is_helper
            state.library = (HelperLibrary if is_helper else Library)(state.targetctx.codegen(), function.__qualname__)
            state.library.enable_object_caching()
            return super().compile_extra(function)

    return Pipeline


def cpu_llvm(dispatcher: Any, name: str) -> str:
    """The optimized LLVM IR of a helper that has one signature, with `name` as its symbol."""
    from numba.core.compiler_lock import global_compiler_lock

    (compiled,) = dispatcher.overloads.values()
    with global_compiler_lock:
        library = compiled.library.codegen.create_library(name)
        library._final_module = compiled.library._final_module.clone()
        library._optimize_final_module()
        return library.get_llvm_str().replace(compiled.fndesc.mangled_name + "(", name + "(")


# CUDA kernels and their arguments


def is_kernel(value: Any) -> bool:
    from numba.cuda.dispatcher import CUDADispatcher

    return isinstance(value, CUDADispatcher) and not value.targetoptions.get("device")


def literal_intrinsic(definition: Callable[..., Any]) -> Any:
    """An `@intrinsic` that sees constant arguments as constants at the first attempt."""
    from numba.cuda.extending import _intrinsic

    return _intrinsic(target="cuda", prefer_literal=True)(definition)


def scalar_type(value: Any) -> Any:
    from numba.cuda.typing.typeof import typeof

    return typeof(value)


def array_type(dtype: Any, ndim: int, layout: str, readonly: bool = False) -> Any:
    from numba.cuda import types
    from numba.cuda.np.numpy_support import from_dtype

    return types.Array(from_dtype(dtype), ndim, layout, readonly=readonly)


@contextlib.contextmanager
def pretend_device(compute_capability: Architecture) -> Iterator[None]:
    """Compiling a device function asks the driver for the current device, and only for its capability."""
    from numba.cuda import dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock

    device = SimpleNamespace(compute_capability=compute_capability[:2])
    with global_compiler_lock, _replaced(dispatcher, "get_current_device", lambda: device):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Hold Numba's lock around this, so that no compile but ours sees the change."""
    real = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, real)


def kernel_library(function: Any, argtypes: tuple[Any, ...], **options: Any) -> Any:
    """Numba's half of a kernel's compile: a library of NVVM IR."""
    from numba.cuda.compiler import _compile_pyfunc_with_fixup

    with _quick_line_information():
        library = _compile_pyfunc_with_fixup(function, argtypes, device=False, abi="numba", **options)[0]
        # numba-cuda lists a device function once for each path of calls that leads to it.
        library._llvm_strs = [str(module) for module in dict.fromkeys(library.modules)]
    return library


@contextlib.contextmanager
def _quick_line_information() -> Iterator[None]:
    """Line numbers need no description of the arguments' types, which llvmlite would hash again for each statement."""
    from numba.cuda.debuginfo import CUDADIBuilder

    describe = CUDADIBuilder._di_subroutine_type

    def describe_if_used(builder: Any, *args: Any) -> Any:
        if builder.emission_kind == "FullDebug":
            return describe(builder, *args)
        return builder.module.add_debug_info("DISubroutineType", {"types": builder.module.add_metadata([None])})

    with _replaced(CUDADIBuilder, "_di_subroutine_type", describe_if_used):
        yield


def library_ptx(library: Any, compute_capability: Architecture) -> list[str]:
    """The kernel's own PTX comes first."""
    return library.get_asm_strs(cc=compute_capability)


def library_sources(library: Any, ptx: str) -> list[Any]:
    """The files that define what the library's PTX calls."""
    from numba.cuda import compiler

    reshape = str(Path(inspect.getfile(compiler)).with_name("reshape_funcs.cu"))
    return [*library._linking_files, *([reshape] if "numba_attempt_nocopy_reshape" in ptx else [])]


def library_ltoir(library: Any, compute_capability: Architecture) -> Any:
    # NVRTC marks this flag with another merge rule than Numba does, and the linker wants one.
    library._llvm_strs = [ir.replace(f"i32 2, {_DEBUG_FLAG}", f"i32 1, {_DEBUG_FLAG}") for ir in library.llvm_strs]
    if "g" in library._nvvm_options:  # the linker cannot read an unoptimized debug build
        library._nvvm_options = library._nvvm_options | {"opt": 3}
    return library.get_ltoir(cc=compute_capability)


def source_ltoir(source: Any, compute_capability: Architecture) -> Any:
    from numba.cuda.cudadrv import nvrtc
    from numba.cuda.cudadrv.linkable_code import LinkableCode

    linkable = LinkableCode.from_path_or_obj(source)
    if linkable.kind != "cu":
        raise KernelError(f"the kernel links {linkable.name}; only CUDA C++ source can be linked into its PTX")
    return nvrtc.compile(linkable.data, linkable.name, compute_capability, ltoir=True)[0]


def nvvm_version() -> tuple[int, int]:
    """Raises if NVVM or libdevice is missing."""
    from numba.cuda.cudadrv import nvvm

    nvvm.LibDevice()
    return nvvm.NVVM().get_version()


def nvvm_ltoir(definitions: str, compute_capability: Architecture) -> bytes:
    """LTO-IR for NVVM IR that lacks a header."""
    from numba.cuda.cudadrv import nvvm

    version = ", ".join(f"i32 {number}" for number in nvvm.NVVM().get_ir_version())
    module = f"""
        target triple = "nvptx64-nvidia-cuda"
        target datalayout = "{nvvm.NVVM().data_layout}"
        {definitions}
        !nvvmir.version = !{{!0}}
        !0 = !{{{version}}}
    """
    return nvvm.compile_ir(module, **{"arch": architecture_name(compute_capability, "compute_"), "gen-lto": None})


def raised_by(
    function: Any, argtypes: tuple[Any, ...], code: int, compute_capability: Architecture
) -> tuple[Any, Any, Any]:
    """The class, the arguments and the (function, file, line) of the exception that a debug kernel's code stands for.

    The table is not in the PTX, so this repeats Numba's half of the compile.
    """
    from numba.cuda.compiler import compile_cuda

    with pretend_device(compute_capability):
        result = compile_cuda(function, None, argtypes, debug=True, nvvm_options={"opt": 0}, cc=compute_capability)
    return result.call_helper.get_exception(code)


@functools.cache
def drop_variable_records() -> None:
    """Keep `lineinfo=True` to line numbers.

    numba-cuda also describes each variable to NVVM, though only a full debug build uses that. With those records, NVVM
    fails on some inlined loops ("Symbol name with unsupported characters"), as in the layer norm of a very wide row.
    """
    from numba.cuda.debuginfo import CUDADIBuilder

    for name in ("mark_variable", "update_variable"):
        setattr(CUDADIBuilder, name, _only_in_full_debug(getattr(CUDADIBuilder, name)))


def _only_in_full_debug(describe: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(describe)
    def guarded(builder: Any, *args: Any, **keywords: Any) -> None:
        if builder.emission_kind == "FullDebug":
            describe(builder, *args, **keywords)

    return guarded
