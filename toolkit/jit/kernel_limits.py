"""Refuses a block that a GPU would refuse because of what the compiled kernel needs."""

import functools
import math
import re
from typing import Any

from toolkit.jit import compiler, compiling
from toolkit.jit.compile_errors import definition_of
from toolkit.jit.limits import MAX_REGISTERS, WARP_SIZE, Architecture, Dim3, architecture_name, warps_by_registers

THREADS_THAT_ALWAYS_FIT = warps_by_registers(MAX_REGISTERS) * WARP_SIZE
Directives = dict[str, tuple[int, ...]]


def read_directives(header: str) -> Directives:
    """The `maxntid`, `reqntid` and `maxnreg` in the header of a PTX function."""
    found = re.findall(r"\.(maxntid|reqntid|maxnreg)\s+([\d,\s]+)", header)
    return {directive: tuple(int(size) for size in sizes.split(",")) for directive, sizes in found}


def check_block(kernel: Any, ptx: str, directives: Directives, block: Dim3, capability: Architecture) -> None:
    """`kernel` is the `@cuda.jit` kernel, or the entry's name if there is only PTX."""
    threads = math.prod(block)
    bound, required = directives.get("maxntid"), directives.get("reqntid")
    if bound and threads > math.prod(bound):
        raise ValueError(f"block is {block}; wanted at most {math.prod(bound)} threads, the kernel's launch bound")
    if required and block != (*required, 1, 1)[:3]:
        raise ValueError(f"block is {block}; wanted {required}, which the kernel requires")
    # The assembler keeps to a launch bound, unless `.maxnreg` overrides it.
    if threads > THREADS_THAT_ALWAYS_FIT and (not (bound or required) or "maxnreg" in directives):
        _check_registers(kernel, ptx, directives, threads, capability)


def _check_registers(kernel: Any, ptx: str, directives: Directives, threads: int, capability: Architecture) -> None:
    is_text = isinstance(kernel, str)
    name = kernel if is_text else compiling.kernel_name(kernel.py_func)
    registers = _registers(name, ptx, capability, is_text)
    if registers is None or threads <= (most := warps_by_registers(registers) * WARP_SIZE):
        return
    allowed = max(count for count in range(registers) if warps_by_registers(count) * WARP_SIZE >= threads)
    problem = (
        f"too many registers for a block of {threads} threads: the kernel takes {registers} a thread on "
        f"{architecture_name(capability)}, and {allowed} fit. Launch at most {most} threads, or give it "
    )
    if is_text:
        raise ValueError(f"{name}: {problem}`.maxntid {threads}`")
    remedy = f"max_registers={allowed}" if "maxnreg" in directives else f"launch_bounds={threads}"
    raise ValueError("\n".join(definition_of(kernel.py_func).describe(tail=f": {problem}{remedy}")))


@functools.lru_cache(maxsize=256)
def _registers(name: str, ptx: str, capability: Architecture, is_text: bool) -> int | None:
    """None for PTX text where NVIDIA's assembler is absent or refuses it: the emulator runs text without it."""
    try:
        with compiling.announce(f"{name} with NVIDIA's assembler, to count its registers"):
            return compiler.assemble(ptx, capability).registers
    except (ImportError, RuntimeError):
        if is_text:
            return None
        raise
