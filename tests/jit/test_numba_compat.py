"""What each private name in `numba_compat` must do. After an upgrade of Numba, the failure here names what changed."""

import operator
import re

import numba
import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, lower_builtin, overload, type_callable

from toolkit.jit import compiler, numba_compat
from toolkit.jit.errors import KernelError

needs_compiler = pytest.mark.skipif(bool(compiler.missing_compiler()), reason="needs NVIDIA's compiler")
SM_80 = (8, 0)


def add_one(x):
    return x + 1


def test_the_locks_are_the_ones_that_a_compile_holds():
    from llvmlite.binding import ffi

    for lock, owner in zip(numba_compat.compiler_locks(), (global_compiler_lock, ffi.lib._lock), strict=True):
        with owner:
            assert lock._is_owned()
        assert not lock._is_owned()


def test_extensions_are_found_with_their_definitions():
    def overloaded(): ...
    def typed(): ...
    def definition(*arguments): ...

    before = numba_compat.registrations("numba.core")
    overload(overloaded, jit_options={"fastmath": True})(definition)
    type_callable(typed)(definition)
    assert before < (before := numba_compat.registrations("numba.core"))
    lower_builtin(typed, numba.int8)(definition)
    assert before < numba_compat.registrations("numba.core")
    found = {id(target): template for target, template in numba_compat.templates("numba.core")}
    function, options = numba_compat.overload_definition(found[id(overloaded)])
    assert function is definition and options["fastmath"]
    assert numba_compat.typing_definition(found[id(typed)]) is definition
    assert numba_compat.overload_definition(found[id(typed)]) is None
    assert numba_compat.typing_definition(found[id(overloaded)]) is None
    assert (definition, typed, (numba.int8,)) in numba_compat.cpu_lowerings()
    assert numba_compat.intrinsic_definition(intrinsic(add_one)) is add_one
    assert numba_compat.intrinsic_definition(operator.add) is None


def test_a_dispatcher_saves_and_loads_through_our_cache():
    stored, processors = {}, []

    def load(signature, context):
        processors.append(numba_compat.processor(context))
        return numba_compat.load_result(context, stored[signature]) if stored else None

    def save(signature, result):
        stored[signature] = numba_compat.dump_result(result)

    for misses in (1, 0):
        dispatcher = numba.njit(add_one)
        numba_compat.set_cpu_cache(dispatcher, load, save)
        assert (dispatcher(1), len(dispatcher.stats.cache_misses)) == (2, misses)
    assert [type(part) for part in processors[0]] == [str] * 3


def test_code_that_holds_an_address_is_not_dumped():
    large = np.zeros(10**6)
    dispatcher = numba.njit(lambda index: large[index])
    dispatcher(0)
    assert numba_compat.dump_result(*dispatcher.overloads.values()) is None


as_helper = numba.njit(pipeline_class=numba_compat.cpu_pipeline(is_helper=True))
as_kernel = numba.njit(pipeline_class=numba_compat.cpu_pipeline(is_helper=False))


def machine_code_of(dispatcher):
    """Whether the function, its wrapper for Python and its wrapper for C have any."""
    (result,) = dispatcher.overloads.values()
    names = result.fndesc.mangled_name, result.fndesc.llvm_cpython_wrapper_name, result.fndesc.llvm_cfunc_wrapper_name
    return [bool(result.library.get_pointer_to_function(name)) for name in names]


def test_only_a_kernel_gets_machine_code_and_other_numba_code_is_as_it_was():
    helper = as_helper(add_one)
    kernel, plain = as_kernel(lambda x: 2 * helper(x)), numba.njit(lambda x: 3 * helper(x))
    assert (kernel(1), plain(1)) == (4, 6)
    assert [machine_code_of(each) for each in (helper, kernel, plain)] == [[False] * 3, [True, True, False], [True] * 3]


def test_a_helper_can_print_and_raise(capsys):
    @as_helper
    def helper(x):
        print("got", x)
        raise KeyError("why")

    with pytest.raises(KeyError, match="why"):
        as_kernel(lambda x: helper(x))(7)
    assert capsys.readouterr().out == "got 7\n"


def test_a_helpers_ir_is_optimized_whole_and_takes_our_name():
    inner = as_helper(add_one)
    outer = as_helper(lambda x: inner(inner(x)))
    outer.compile("(int64,)")
    ir = numba_compat.cpu_llvm(outer, "ours")
    assert (
        re.search(r"define .*@ours\(", ir)
        and re.search(r"add .*, 2\n", ir)
        and "add_one" not in ir.split("define", 1)[1]
    )


def library_of(function, dtype=np.float32, **options):
    with numba_compat.pretend_device(SM_80):
        argtypes = (numba_compat.array_type(np.dtype(dtype), 1, "C"),)
        return numba_compat.kernel_library(function, argtypes, cc=SM_80, **options)


@needs_compiler
def test_a_kernel_with_a_device_function_compiles_with_no_driver_and_reports_its_passes():
    from numba import cuda

    helper = cuda.jit(device=True)(add_one)

    def kernel(x):
        x[0] = helper(x[0])

    with numba_compat.cuda_events().install_recorder("numba-cuda:run_pass") as passes:
        (ptx,) = numba_compat.library_ptx(library_of(kernel, launch_bounds=64), SM_80)
    assert passes.buffer and ".entry" in ptx and ".target sm_80" in ptx and ".maxntid 64" in ptx
    assert [numba_compat.is_kernel(each) for each in (cuda.jit(kernel), helper, kernel)] == [True, False, False]


@needs_compiler
def test_arguments_have_numbas_types():
    from numba.cuda import types

    assert [numba_compat.scalar_type(each) for each in (1, np.float16(1))] == [types.int64, types.float16]
    assert numba_compat.array_type(np.dtype("f4"), 2, "F", True) == types.Array(types.float32, 2, "F", readonly=True)


@needs_compiler
def test_what_a_kernel_calls_in_cuda_c_links_into_its_ptx():
    def halves(x):
        x[0] = x[1] / x[2]

    library = library_of(halves, np.float16, lineinfo=True)
    *_, reshape = sources = numba_compat.library_sources(library, "numba_attempt_nocopy_reshape")
    assert len(sources) > 1 and reshape.endswith(".cu")
    parts = [numba_compat.source_ltoir(source, SM_80) for source in sources]
    ptx = compiler._link_to_ptx([numba_compat.library_ltoir(library, SM_80), *parts], SM_80)
    assert ".entry" in ptx and not compiler.UNDEFINED_FUNCTION.search(ptx)


@needs_compiler
def test_only_source_is_linked():
    from numba import cuda

    with pytest.raises(KernelError, match="only CUDA C"):
        numba_compat.source_ltoir(cuda.PTXSource(""), SM_80)


@needs_compiler
def test_nvvm_takes_a_module_with_our_header():
    assert numba_compat.nvvm_version() >= (2, 0)
    code = numba_compat.nvvm_ltoir('module asm ".visible .entry ours() { ret; }"', SM_80)
    assert ".entry ours" in compiler._link_to_ptx([code], SM_80)


@needs_compiler
def test_an_exception_code_leads_back_to_its_exception():
    def kernel(x):
        raise KeyError("why")

    kind, args, place = numba_compat.raised_by(kernel, (numba_compat.scalar_type(1),), 1, SM_80)
    assert (kind, args, place[0], place[2]) == (KeyError, ("why",), "kernel", kernel.__code__.co_firstlineno + 1)


@needs_compiler
def test_variables_are_described_only_in_a_debug_build():
    def kernel(x):
        doubled = x[0] * 2
        x[1] = doubled

    numba_compat.drop_variable_records()
    builds = library_of(kernel, lineinfo=True), library_of(kernel, debug=True, opt=False)
    assert ["DILocalVariable" in "".join(library.llvm_strs) for library in builds] == [False, True]


def test_an_entry_point_is_the_code_for_those_types():
    kernel, values = numba.njit(lambda x, factor: x[0] * factor), np.float32([3])
    assert numba_compat.entry_point(kernel, (values, 2)) is kernel  # not compiled yet
    assert numba_compat.entry_point(add_one, (1,)) is add_one
    kernel(values, 2)
    read_only = np.frombuffer(bytes(4), np.float32)
    assert (entry := numba_compat.entry_point(kernel, (read_only, 2))) is not kernel
    assert entry(values, 5) == 15
    assert numba_compat.entry_point(kernel, (values, 0.5)) is kernel


@needs_compiler
def test_a_device_function_goes_to_nvvm_once_and_its_types_only_in_a_debug_build():
    from numba import cuda
    from numba.cuda.debuginfo import CUDADIBuilder

    leaf = cuda.jit(device=True)(add_one)
    branch = cuda.jit(device=True)(lambda x: leaf(x))

    def kernel(x):
        x[0] = leaf(x[0]) + branch(x[0])

    before = dict(vars(CUDADIBuilder))
    builds = library_of(kernel, lineinfo=True), library_of(kernel, debug=True, opt=False)
    assert [len(library.llvm_strs) for library in builds] == [3, 3]
    assert ["DICompositeType" in "".join(library.llvm_strs) for library in builds] == [False, True]
    assert dict(vars(CUDADIBuilder)) == before
