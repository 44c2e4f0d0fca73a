"""A *warpgroup* is four warps, from a multiple of 128 threads on. Kernels give each a role: to load, or to compute."""

from __future__ import annotations

from numba.cuda import types

from toolkit.kernel import ptx
from toolkit.kernel.extending import I32, Definition, builtin, check_integers, constant
from toolkit.kernel.indices import WARP_SIZE

WARPGROUP_SIZE = 4 * WARP_SIZE
NAMED_BARRIERS = 16


def instruction(text: str) -> Definition:
    """PTX with no operands, which is never moved or dropped."""

    def emit(code, *_):
        ptx.emit(code.builder, text, [], [], pure=False)

    return types.none, emit


@builtin
def warpgroup_index():
    """`threadIdx.x // 128`, for a whole warp. Coming from a shuffle, it and what follows stay in uniform registers."""

    def emit(code):
        own = (code.special("tid.x").i32 // WARPGROUP_SIZE).value
        return ptx.emit(code.builder, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [I32], [own], pure=False)

    return types.uint32, emit


@builtin
def elect_one():
    """True in one lane of a whole warp, and in the same one each time."""

    def emit(code):
        text = "{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }"
        return code.builder.icmp_unsigned("!=", ptx.emit(code.builder, text, [I32], [], pure=False), I32(0))

    return types.boolean, emit


@builtin
def named_barrier(number, threads):
    """`syncthreads` for this many threads, in whole warps. The number is from 1 to 15; `syncthreads` uses 0."""
    check_integers(number=number)
    if not 0 < getattr(number, "literal_value", 1) < NAMED_BARRIERS:
        raise TypeError(f"number: got {number.literal_value}, wanted 1 to {NAMED_BARRIERS - 1}")
    if (count := constant("threads", threads)) < 1 or count % WARP_SIZE:
        raise TypeError(f"threads: got {count}, wanted a multiple of {WARP_SIZE}")

    def emit(code, given, _):
        ptx.emit(code.builder, f"bar.sync $0, {count};", [], [code.cast(given, number, types.int32)], pure=False)

    return types.none, emit


def _setmaxnreg(direction: str, registers: types.Type) -> Definition:
    if (count := constant("registers", registers)) not in range(24, 257, 8):
        raise TypeError(f"registers: got {count}, wanted a multiple of 8 from 24 to 256")
    return instruction(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")


@builtin
def setmaxnreg_dec(registers):
    """The warpgroup keeps this many registers a thread, and gives the block the rest. It needs `launch_bounds`."""
    return _setmaxnreg("dec", registers)


@builtin
def setmaxnreg_inc(registers):
    """The warpgroup waits until others have given up enough for it to have this many registers a thread."""
    return _setmaxnreg("inc", registers)
