"""From a kernel and its arguments to a finished launch."""

import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from toolkit.emulator.arguments import numba_arguments, ptx_arguments, type_array, type_key
from toolkit.emulator.execution import execute
from toolkit.emulator.hopper.architectures import check_architecture
from toolkit.emulator.profiling import Launch, Profile, count_by_line, first_accesses, open_profiles
from toolkit.emulator.program import Program, translate
from toolkit.emulator.worker import Job
from toolkit.jit import specializing
from toolkit.jit.compiler import assemble
from toolkit.jit.compiling import compile_lock
from toolkit.jit.kernel_limits import check_block
from toolkit.jit.limits import Architecture, Dim3
from toolkit.jit.target import HOPPER, emulated_target

Shape = int | Sequence[int]


class _Specialization(NamedTuple):
    program: Program
    argtypes: tuple[Any, ...]
    names: tuple[str, ...]


_specializations: weakref.WeakKeyDictionary[Any, dict[Hashable, _Specialization]] = weakref.WeakKeyDictionary()


def launch(
    kernel_or_ptx: Any,
    grid: Shape,
    block: Shape,
    *args: Any,
    shared_bytes: int = 0,
    compute_capability: Architecture = (8, 0),
    sanitize: bool = True,
) -> Profile:
    """Run a `@cuda.jit` kernel, or PTX text with one kernel, on NumPy arrays, which it changes in place.

    `grid` and `block` are an integer or up to three. `shared_bytes` is dynamic shared memory.
    An out-of-bounds or misaligned access always raises KernelError; with `sanitize`, so do races, reads of
    unwritten shared memory, barriers that not all threads reach, reads of cp.async data before its wait,
    and the use of a value that a shuffle took from an absent lane.
    """
    result = Profile()
    capability = _architecture(compute_capability)
    (shared_bytes,) = _integers("shared_bytes", [shared_bytes], (1,), "an integer")
    profiles = [result, *(profile for profile, _ in open_profiles.get())]
    _launch(kernel_or_ptx, grid, block, args, shared_bytes, capability, profiles, sanitize)
    return result


def run(
    kernel: Any,
    grid: Shape,
    block: Shape,
    args: Sequence[Any],
    shared_bytes: int,
    compute_capability: Architecture,
) -> None:
    """Launch with only bounds and alignment checked, and nothing counted, unless a `profile` block is open."""
    entries = open_profiles.get()
    profiles, sanitize = [profile for profile, _ in entries], any(sanitize for _, sanitize in entries)
    _launch(kernel, grid, block, args, shared_bytes, compute_capability, profiles, sanitize)


def _launch(
    kernel: Any,
    grid: Shape,
    block: Shape,
    args: Sequence[Any],
    shared_bytes: int,
    capability: Architecture,
    profiles: list[Profile],
    sanitize: bool,
) -> None:
    grid, block = _dim3("grid", grid), _dim3("block", block)
    target = emulated_target(capability)
    target.check_launch(grid, block, shared_bytes)
    if isinstance(kernel, str | Program):
        program, kernel, argtypes = translate(kernel) if isinstance(kernel, str) else kernel, None, None
        name, arguments = program.kernel.name, ptx_arguments(program, args)
    else:
        program, argtypes, names = _specialize(kernel, args, capability)
        name, arguments = kernel.py_func.__name__, numba_arguments(program, names, args)
    check_architecture(program.newer_instructions, capability)
    if shared_bytes and program.variables.shared_bytes:
        static_bytes = program.variables.dynamic_shared_offset if program.hopper else program.variables.shared_bytes
        target.check_launch(grid, block, shared_bytes + static_bytes)
    check_block(name if kernel is None else kernel, program.ptx, program.kernel.directives, block, capability)
    counters = execute(Job(name, program, arguments, grid, block, shared_bytes, bool(profiles), sanitize))
    if counters is not None:
        counts = *count_by_line(program, counters), first_accesses(program, counters)
        record = Launch(name, kernel, argtypes, program.ptx, grid, block, shared_bytes, capability, *counts)
        for profile in profiles:
            profile.launches.append(record)


def _integers(name: str, values: Any, lengths: tuple[int, ...], wanted: str) -> tuple[int, ...]:
    try:
        integers = tuple(map(operator.index, values))
    except TypeError:
        integers = ()
    if len(integers) not in lengths:
        came = values[0] if isinstance(values, list) and len(values) == 1 else values
        raise TypeError(f"{name} is {came!r}; wanted {wanted}")
    return integers


def _architecture(given: Any) -> Architecture:
    if isinstance(given, tuple | list) and tuple(given) == HOPPER:
        return HOPPER
    major, minor = _integers("compute_capability", given, (2,), f"a pair such as (8, 0), or {HOPPER}")
    return major, minor


def _dim3(name: str, shape: Any) -> Dim3:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    x, y, z, *_ = *_integers(name, sizes, (1, 2, 3), "an integer, or a tuple of one to three"), 1, 1
    return x, y, z


def _specialize(kernel: Any, args: Sequence[Any], capability: Architecture) -> _Specialization:
    key = capability, *map(type_key, args)
    try:
        return _specializations[kernel][key]
    except (KeyError, TypeError):
        pass
    with compile_lock, specializing.announce(kernel, "emulator"):
        known = _specializations.setdefault(kernel, {})
        if key not in known:
            ptx, argtypes, names = specializing.specialize(kernel, args, type_array, capability)
            if capability < (8, 0):  # we run sm_80's instructions on any target; the assembler refuses them
                assemble(ptx, capability)
            known[key] = _Specialization(translate(ptx), argtypes, names)
        return known[key]
