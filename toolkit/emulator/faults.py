"""Says what went wrong in a kernel: where in the source, in which thread, and on which element."""

import functools
import linecache
import sys

import numpy as np

from toolkit.emulator.hopper.faults import HopperReport, access_name
from toolkit.emulator.layout import (
    LANES,
    MARK_SHIFTS,
    NONE,
    REGION_SHIFT,
    WINDOW_BASE,
    WINDOW_SHIFT,
    Absence,
    Access,
    Kind,
    Space,
    Status,
)
from toolkit.emulator.variables import RAISED
from toolkit.emulator.worker import Worker
from toolkit.jit.errors import KernelError
from toolkit.jit.limits import Dim3
from toolkit.jit.sites import own_lines, where

ACCESSES = {
    Access.READ: "read",
    Access.WRITE: "write",
    Access.ATOMIC: "atomic update",
    Access.ASYNC_WRITE: "cp.async write",
}
ABSENCES = {
    Absence.NO_THREAD: "does not exist in a block of {threads} threads",
    Absence.OUTSIDE_MASK: "is not in the mask",
    Absence.EXITED: "has exited",
    Absence.OTHER_MASK: "gave a different mask",
}
USES = {
    Status.UNDEFINED_VALUE: "reaches",
    Status.UNDEFINED_ADDRESS: "decides the address of",
    Status.UNDEFINED_CONDITION: "decides whether to run",
}

COPIED_CALL = (
    "The others wait at a copy of this line. Python 3.12 and later copy a short `return call(...)` into both arms of "
    "a choice just before it, or in its arguments: write `value = a if c else b`, and then `return call(value)`."
)


def kernel_error(worker: Worker, status: int) -> KernelError:
    job, machine = worker.job, worker.machine
    if status in USES:
        pc, thread_index, problem = _undefined_value(worker, Status(status))
    elif status in (Status.HOPPER_FAULT, Status.ENDLESS_WAIT):
        assert worker.hopper is not None
        place, thread_at = functools.partial(_place, worker), functools.partial(_coordinates, shape=job.block)
        report = HopperReport(job.program.instructions, machine, worker.hopper, place, thread_at)
        pc, thread_index, problem = report.fault() if status == Status.HOPPER_FAULT else report.deadlock()
    else:
        pc, thread_index, problem = machine["stop_pc"], machine["stop_thread"], _problem(worker, Status(status))
    site = job.program.instructions[pc].site
    source = linecache.getline(*own_lines(site)[0]).strip()
    thread = _coordinates(thread_index, job.block)
    lines = [
        f"{where(site)}: {problem}",
        *([f"    {source}"] if source else []),
        *([COPIED_CALL] if _waits_at_a_copy(worker, status) else []),
        f"in kernel {job.name}, block {_coordinates(machine['block_index'], job.grid)}, thread {thread}",
    ]
    return KernelError("\n".join(lines))


def _waits_at_a_copy(worker: Worker, status: int) -> bool:
    machine, instructions = worker.machine, worker.job.program.instructions
    if sys.version_info < (3, 12):
        return False
    if status == Status.WARP_DEADLOCK:
        pcs = machine["warps"][machine["stop_thread"] // LANES]["pcs"]
        other_pc = pcs[int(machine["stop_lanes"]).bit_length() - 1]
    elif status == Status.BARRIER_MISSED and machine["other_pc"] != NONE:
        other_pc = machine["other_pc"]
    else:
        return False
    here, there = instructions[machine["stop_pc"]], instructions[other_pc]
    return here is not there and here.opcode == there.opcode and here.site == there.site


def _coordinates(index: int, shape: Dim3) -> Dim3:
    row, x = divmod(int(index), shape[0])
    return x, row % shape[1], row // shape[1]


def _undefined_value(worker: Worker, status: Status) -> tuple[int, int, str]:
    """The shuffle that fetched it, the thread that ran the shuffle, and what came of it."""
    job, machine = worker.job, worker.machine
    fields, rest = [], int(machine["stop_mark"])
    for shift in MARK_SHIFTS:
        field, rest = divmod(rest, 1 << shift)
        fields.append(field)
    pc, thread, source = fields
    user, op = job.program.instructions[machine["other_pc"]], job.program.ops[machine["other_pc"]]
    use = f"the {ACCESSES[op['access']]}" if op["kind"] == Kind.MEMORY else f"`{user.opcode}`"
    problem = (
        f"shuffle from lane {source}, which {ABSENCES[Absence(rest)].format(threads=job.threads)}; the undefined value "
        f"{USES[status]} {use} at {where(user.site)} by thread {_coordinates(machine['stop_thread'], job.block)}"
    )
    return pc, thread, problem


def _problem(worker: Worker, status: Status) -> str:
    job, machine = worker.job, worker.machine
    program = job.program
    op, other_pc = program.ops[machine["stop_pc"]], machine["other_pc"]
    other_line = where(program.instructions[other_pc].site)
    access = (
        f"{_access(worker, machine['stop_pc'])} of {op['size']} bytes at {_place(worker, int(machine['stop_address']))}"
    )
    other_access = f"the {_access(worker, other_pc)} at {other_line}"
    other_thread = int(machine["other_thread"])
    by_thread = f"by thread {_coordinates(other_thread, job.block)}"
    match status:
        case Status.OUT_OF_BOUNDS:
            return f"out-of-bounds {access}"
        case Status.MISALIGNED:
            return f"misaligned {access}; the address must be a multiple of {op['size']}"
        case Status.READ_ONLY if RAISED in access:
            return "the kernel raised an exception or failed an assertion"
        case Status.READ_ONLY:
            return f"{access}, which is read-only"
        case Status.UNWRITTEN:
            return f"{access}, which this block has never written"
        case Status.COPY_NOT_AWAITED:
            return f"{access}, before the wait for {other_access} {by_thread}"
        case Status.THREAD_RACE:
            is_shared = worker.regions[_region_index(int(machine["stop_address"]))].space == Space.SHARED
            in_one_warp = other_thread // LANES == machine["stop_thread"] // LANES
            between = "inside a warp: no syncwarp" if in_one_warp else "between warps: no barrier"
            space = "shared" if is_shared else "global"
            return f"race in {space} memory {between} orders this {access} and {other_access} {by_thread}"
        case Status.NOT_A_MEMBER:
            opcode, lane = program.instructions[machine["stop_pc"]].opcode, machine["stop_thread"] % LANES
            return f"lane {lane} runs `{opcode}` but is not in its mask, {int(machine['stop_lanes']):#010x}"
        case Status.BLOCK_RACE:
            block = _coordinates(machine["other_block"], job.grid)
            return f"race in global memory between blocks: this {access} and {other_access} by block {block}"
        case Status.BARRIER_MISSED if other_pc == NONE:
            return (
                f"a barrier that not all threads reach: {machine['stop_lanes']} of {job.threads} are here, "
                "and the rest have skipped it or returned"
            )
        case Status.BARRIER_MISSED:
            return f"a barrier that not all threads reach: others wait at {other_line}"
        case Status.BARRIER_DEADLOCK:
            return "deadlock: too few threads can reach this barrier"
        case Status.WARP_DEADLOCK:
            opcode = program.instructions[machine["stop_pc"]].opcode
            return f"deadlock: `{opcode}` waits for lanes {int(machine['stop_lanes']):#010x}, which wait elsewhere"
        case _:
            return "the kernel trapped or failed an assertion"


def _access(worker: Worker, pc: int) -> str:
    program = worker.job.program
    return access_name(program.instructions[pc]) or ACCESSES[program.ops[pc]["access"]]


def _region_index(address: int) -> int:
    return address >> REGION_SHIFT or (address - WINDOW_BASE) >> WINDOW_SHIFT


def _place(worker: Worker, address: int) -> str:
    regions, buffers = worker.job.program.variables.regions, worker.job.arguments.buffers
    index = _region_index(address)
    if not 0 < index < len(worker.regions):
        return f"address {address % 2**64:#x} (in no array)"
    start, size = worker.regions[index].start, worker.regions[index].size
    if index < len(regions):
        return f"byte {address - start} of {regions[index].description} ({size} bytes)"
    buffer = buffers[index - len(regions)]
    array: np.ndarray = buffer.array
    element, byte = divmod(address - buffer.first_element, max(array.itemsize, 1))
    position = f"element {element}" + (f" + {byte} bytes" if byte else "")
    return f"{position} of argument `{buffer.name}` ({array.dtype}, shape {array.shape})"
