"""Assigns each PTX register, constant and special register a slot in a warp's register file."""

import heapq
from collections import defaultdict

import numpy as np

from toolkit.emulator.layout import ALL_LANES, LANES, LAUNCH_REGISTERS, SLOT_BYTES, SMALLEST_SLOT
from toolkit.emulator.ptx import Register

LANE_CONSTANTS = {
    "%laneid": tuple(range(LANES)),
    "%lanemask_eq": tuple(1 << lane for lane in range(LANES)),
    "%lanemask_lt": tuple((1 << lane) - 1 for lane in range(LANES)),
    "%lanemask_le": tuple((2 << lane) - 1 for lane in range(LANES)),
    "%lanemask_gt": tuple(ALL_LANES & -(2 << lane) for lane in range(LANES)),
    "%lanemask_ge": tuple(ALL_LANES & -(1 << lane) for lane in range(LANES)),
    "%smid": (0,) * LANES,
    "%nsmid": (1,) * LANES,
}
SPECIAL_REGISTERS = frozenset((*LAUNCH_REGISTERS, *LANE_CONSTANTS))


class RegisterFile:
    """The launch registers, then the constants, then the PTX registers.

    PTX has a new register for every value, which would make the file far larger than the host's caches.
    So a register that is set and used inside one basic block shares its slot with others.
    """

    def __init__(self) -> None:
        self.constants = bytearray()
        self.constant_slots: dict[tuple[object, int], int] = {}
        self.spans: dict[str, list[int]] = {}  # bits, basic block (-1 if several), first op, last op
        self.slots: dict[str, int] = {}
        self.size = 0

    def constant(self, value: int | tuple[int, ...], bits: int) -> int:
        """The slot of a value for every lane or one for each; with `bits` 1, of a predicate."""
        if (value, bits) not in self.constant_slots:
            self.constant_slots[value, bits] = len(LAUNCH_REGISTERS) * SLOT_BYTES + len(self.constants)
            if bits == 1:
                self.constants += (b"\xff" if value else b"\0") * SMALLEST_SLOT
            else:
                self.constants += np.full(LANES, value, f"<u{bits // 8}").tobytes().ljust(SMALLEST_SLOT, b"\0")
        return self.constant_slots[value, bits]

    def special(self, name: str) -> int:
        if name in LANE_CONSTANTS:
            return self.constant(LANE_CONSTANTS[name], 32)
        return LAUNCH_REGISTERS.index(name) * SLOT_BYTES

    def note(self, register: Register, block: int, pc: int, overwrites: bool) -> None:
        """Record a use. Call in program order, and for each op with its sources first."""
        span = self.spans.get(register.name)
        if span is None:
            self.spans[register.name] = [register.bits, block if overwrites else -1, pc, pc]
        else:
            span[3] = pc
            if span[1] != block:
                span[1] = -1

    def pin(self, register: Register) -> None:
        """Give a register a slot of its own, since it is used after the op that names it."""
        self.spans[register.name][1] = -1

    def allocate(self) -> None:
        self.size = len(LAUNCH_REGISTERS) * SLOT_BYTES + len(self.constants)
        busy: list[tuple[int, int, int]] = []  # a heap of (last op, slot, bits)
        free: dict[int, list[int]] = defaultdict(list)
        for name, (bits, block, first, last) in self.spans.items():
            while busy and busy[0][0] < first:
                _, slot, its_bits = heapq.heappop(busy)
                free[its_bits].append(slot)
            if block >= 0 and free[bits]:
                self.slots[name] = free[bits].pop()
            else:
                self.slots[name] = self.size
                self.size += max(bits * LANES // 8, SMALLEST_SLOT)
            if block >= 0:
                heapq.heappush(busy, (last, self.slots[name], bits))
