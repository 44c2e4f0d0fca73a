"""Puts the faults of asynchronous instructions, and their deadlocks, into words."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from toolkit.emulator.hopper.layout import GROUP_WARPS, Fault
from toolkit.emulator.hopper.state import HopperState
from toolkit.emulator.layout import LANES, NONE
from toolkit.emulator.ptx import Instruction
from toolkit.jit.limits import Dim3
from toolkit.jit.sites import where

NOUNS = {
    "wgmma": "wgmma",
    "mbarrier.arrive": "arrival",
    "mbarrier.init": "initialization",
    "mbarrier": "use of an mbarrier",
    "cp.async.bulk": "TMA {}",
    "cp.async": "cp.async write",
    "copy_out": "cp.async write",
    "atom": "atomic update",
    "red": "atomic update",
    "st": "write",
    "ld": "read",
}
LIMITS = {"wgmma": "accumulators in flight in a warp", "mbarrier": "mbarriers in a block", "cp": "TMA copies in flight"}
MESSAGES = {
    Fault.NOT_SHARED: "{access} is given {place}, where it wants an address in {space} memory",
    Fault.MISALIGNED: "misaligned {access} at {place}; the address must be a multiple of {detail}",
    Fault.LIMIT: "the emulator holds at most {detail} {limited}",
    Fault.NOT_INITIALIZED: "the mbarrier at {place} has not been initialized, or has been overwritten since",
    Fault.BAD_COUNT: "an mbarrier is given a count of {detail}; wanted 1 to 1048575 arrivals or bytes",
    Fault.EXTRA_ARRIVAL: "too many arrivals: {detail} more at {mbarrier}{parity}",
    Fault.EXTRA_BYTES: "wrong byte count: loads such as the one at {other_line} bring too much to {mbarrier}",
    Fault.BAD_TENSOR_MAP: "{access} is given no tensor map of {detail} axes, or one that is interleaved, strided or "
    "filled with NaN, which the emulator does not run",
    Fault.BAD_COORDINATES: "{access} is given the coordinate {detail}; a box must start at a multiple of 16 bytes "
    "along a row, and a store's coordinates cannot be negative",
    Fault.BAD_SIZE: "{access} has rows of {detail} bytes; wanted a multiple of 16, and in the emulator, exactly "
    "the swizzle's span if there is one",
    Fault.BAD_DESCRIPTOR: "a matrix descriptor has a base offset, which the emulator does not run",
    Fault.PARTIAL_WARPGROUP: "wgmma needs all 128 threads of a warpgroup",
    Fault.WARPS_DISAGREE: "the threads of a warpgroup must run the same wgmma with the same descriptors and scale-d, "
    "and this one differs from that at {other_line}",
    Fault.BAD_REGISTER_COUNT: "`{opcode}` goes the wrong way: the warp has {detail} registers a thread",
    Fault.SUMS_IN_FLIGHT: "an accumulator is read before the wait for the wgmma at {other_line}",
    Fault.SUMS_OVERWRITTEN: "an accumulator is overwritten before the wait for the wgmma at {other_line}",
    Fault.OPERAND_OVERWRITTEN: "a register of A is overwritten before the wait for the wgmma at {other_line}",
    Fault.NO_PRODUCT_FENCE: "no wgmma.fence comes between this wgmma and the writes to its registers",
    Fault.NO_PROXY_FENCE: "missing proxy fence: no fence.proxy.async comes between {other} and "
    "this {access} at {place}",
    Fault.LOAD_IN_FLIGHT: "{access} at {place}, before this thread can know that {other} has landed{parity}",
    Fault.STILL_READ: "{access} overwrites {place} while {other} may still be reading it{parity}",
    Fault.RACE: "race in shared memory: no barrier orders this {access} at {place} and {other}{parity}",
    Fault.UNWRITTEN: "{access} reads {place}, which this block has never written{parity}",
    Fault.INITIALIZATION_RACE: "race on the mbarrier at {place}: no barrier orders this {access} and {other}",
    Fault.EARLY_ARRIVAL: "this thread arrives at {mbarrier}, but cannot know that the phase before has ended: "
    "the count is too small, or a wait is missing{parity}",
    Fault.AMBIGUOUS_PARITY: "this wait could pass two phases early, since its thread has skipped a phase of {mbarrier}",
    Fault.BARRIER_SHARED: "barrier {detail} has just opened for other warps, at {other_line}, and nothing keeps this "
    "one from being counted with them: its thread count is too small, or two groups share its number",
    Fault.WAIT_OVERTAKEN: "this wait could hang: nothing keeps the next phase of the mbarrier at {mbarrier_place} "
    "from ending before the warp has seen this one{parity}",
    Fault.NEVER_AWAITED: "the block ends with no wait for this {access}",
}


def _noun(instruction: Instruction) -> str:
    noun = next((noun for start, noun in NOUNS.items() if instruction.opcode.startswith(start)), "access")
    return noun.format("store" if "bulk_group" in instruction.opcode else "load")


def access_name(instruction: Instruction) -> str | None:
    """What to call an instruction's access, unless it is an ordinary one."""
    if instruction.opcode.startswith("cp.async.bulk"):
        return _noun(instruction)
    return {"wgmma": "wgmma read", "mbarrier": "mbarrier access"}.get(instruction.name)


@dataclass
class HopperReport:
    """Each method returns the op and the thread to blame, and the problem."""

    instructions: list[Instruction]
    machine: np.void
    state: HopperState
    place: Callable[[int], str]
    thread_at: Callable[[int], Dim3]

    def line(self, pc: int) -> str:
        return where(self.instructions[pc].site)

    def mbarrier(self, number: int) -> str:
        each = self.state.record["mbarriers"][number]
        text = (
            f"the mbarrier at {self.place(int(each['address']))}, whose phase {each['phases']} "
            f"has had {each['count'] - each['pending']} of {each['count']} arrivals"
        )
        if each["expect_pc"] != NONE:
            text += f", and {each['landed_bytes']} of the {each['expected_bytes']} bytes"
            text += f" expected at {self.line(each['expect_pc'])}"
        elif each["landed_bytes"]:
            text += f", and {each['landed_bytes']} bytes where none were expected"
        return text

    def fault(self) -> tuple[int, int, str]:
        record, machine = self.state.record, self.machine
        pc, thread, other_pc = record["fault_pc"], record["fault_thread"], machine["other_pc"]
        instruction, message = self.instructions[pc], MESSAGES[Fault(record["fault"])]
        subject = record["subject"] if "{mbarrier" in message else 0
        idle_wait = self.state.warps[thread // LANES]["idle_wait_pc"]
        idle_wait = record["repeated_wait_pc"] if idle_wait == NONE else idle_wait
        hint = f"; the wait at {self.line(idle_wait)} passed with no new phase: is its parity right?"
        problem = message.format(
            access=_noun(instruction),
            opcode=instruction.opcode,
            place=self.place(int(machine["stop_address"])),
            detail=record["detail"],
            space="shared" if record["detail"] else "global or constant",
            limited=LIMITS.get(instruction.name),
            mbarrier=self.mbarrier(subject),
            mbarrier_place=self.place(int(record["mbarriers"][subject]["address"])),
            other_line=self.line(other_pc),
            other=f"the {_noun(self.instructions[other_pc])} at {self.line(other_pc)} "
            f"by thread {self.thread_at(machine['other_thread'])}",
            parity=hint if idle_wait != NONE else "",
        )
        return pc, thread, problem

    def deadlock(self) -> tuple[int, int, str]:
        """The likeliest cause comes first: bytes that never come, registers that are never freed, a missing warp."""
        waits: dict[tuple[int, int, str], list[int]] = {}  # the threads, by unlikeliness, op and reason
        for index, (state, warp) in enumerate(zip(self.state.warps, self.machine["warps"], strict=False)):
            if waiting := int(warp["at_barrier"]):
                lane, barrier = waiting.bit_length() - 1, warp["barrier"]
                reason = f"for barrier {barrier}, which {self.machine['arrivals'][barrier]} threads have reached"
                waits.setdefault((3, warp["pcs"][lane] - 1, reason), []).append(index * LANES + lane)
            if warp["alive"] != waiting and state["wait_pc"] != NONE:
                rank, reason = self.reason(index)
                waits.setdefault((rank, state["wait_pc"], reason), []).append(state["wait_thread"])
        ranked = sorted(waits.items())
        lines = [
            f"warp{'s' * (len(threads) > 1)} {', '.join(str(thread // LANES) for thread in threads)} "
            f"wait{'s' * (len(threads) == 1)} {f'at {self.line(pc)} ' * (position > 0)}{reason}"
            for position, ((_, pc, reason), threads) in enumerate(ranked)
        ]
        (_, pc, _), (thread, *_) = ranked[0]
        return pc, thread, "deadlock: " + ";\n".join(lines)

    def reason(self, index: int) -> tuple[int, str]:
        state = self.state.warps[index]
        if (number := state["wait_mbarrier"]) != NONE:
            lacks_bytes = not self.state.record["mbarriers"][number]["pending"]
            cause = (
                "wrong byte count, or a load is missing" if lacks_bytes else "wrong parity, or an arrival is missing"
            )
            return 0 if lacks_bytes else 2, f"for {self.mbarrier(number)} ({cause})"
        if self.instructions[state["wait_pc"]].name == "setmaxnreg":
            spare = self.state.record["spare_registers"][index % GROUP_WARPS]
            return 1, f"for registers: a thread has {state['registers']}, and other warps have left only {spare} more"
        return 4, "for the rest of the warpgroup to issue the same wgmma"
