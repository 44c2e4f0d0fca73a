"""A host thread's part of a launch: its machine state, registers, and shared and local memory."""

import ctypes
import operator
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from toolkit.emulator import layout, native
from toolkit.emulator.arguments import Arguments, Buffer, host_address
from toolkit.emulator.hopper.state import HopperState
from toolkit.emulator.layout import LANES, Space
from toolkit.emulator.program import Program
from toolkit.jit.limits import Dim3, round_up

ALIGNMENT = 128
UNWRITTEN = 0xFF  # shared and local memory start as NaNs, so that a read of them shows in the result
HEADER = struct.Struct(f"<{layout.offset_of(layout.MACHINE, 'fuel') // 8}q")
FUEL = layout.offset_of(layout.MACHINE, "fuel")
MACHINE_BYTES = round_up(layout.MACHINE.itemsize, ALIGNMENT)


class Job(NamedTuple):
    name: str
    program: Program
    arguments: Arguments
    grid: Dim3
    block: Dim3
    shared_bytes: int
    is_counted: bool
    sanitize: bool

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]


@dataclass(slots=True)
class Region:
    """A row of `layout.REGION`."""

    start: int
    size: int
    host: int
    thread_stride: int
    space: int
    writable: bool
    shadow: int = 0


_fields_of = operator.attrgetter(*layout.REGION.names or ())


class Worker:
    def __init__(self, job: Job, next_block: ctypes.c_int64) -> None:
        program, variables = job.program, job.program.variables
        self.job, self.next_block = job, next_block
        warps = -(-job.threads // LANES)
        self.local_stride = round_up(variables.local_bytes, 16)
        self.shared_size = round_up(variables.dynamic_shared_offset + job.shared_bytes, ALIGNMENT)
        registers = MACHINE_BYTES
        shared = registers + warps * program.register_bytes
        local = shared + self.shared_size
        self.storage = np.empty(local + warps * LANES * self.local_stride + ALIGNMENT, np.uint8)
        unaligned = host_address(self.storage)
        self.address = round_up(unaligned, ALIGNMENT)
        self.memory = self.storage[self.address - unaligned :]
        self.memory[:MACHINE_BYTES] = 0
        self.memory[shared:] = UNWRITTEN

        self.parameters = ctypes.create_string_buffer(bytes(job.arguments.parameters))
        self.regions = self.list_regions(self.address + shared, self.address + local)
        self.shadows: list[np.ndarray] = []
        sanitizer = self.add_sanitizer(self.address + shared, warps) if job.sanitize else 0
        ops, self.hopper = program.ops, None
        if program.hopper:
            self.hopper = HopperState(program.hopper, warps, self.address + shared)
            if job.sanitize:
                ops = program.hopper.sanitized_ops
                self.hopper.add_sanitizer(self.shadows[0], self.shared_shadow)
        self.region_table = (ctypes.c_int64 * (len(self.regions) * layout.REGION.itemsize // 8))()
        fields = (each for region in self.regions for each in _fields_of(region))
        struct.pack_into(f"<{len(self.region_table)}q", self.region_table, 0, *fields)
        self.counters = np.zeros(len(program.ops), layout.COUNTERS) if job.is_counted else None
        HEADER.pack_into(
            self.memory.data,
            0,
            host_address(ops),
            len(program.ops),
            ctypes.addressof(self.region_table),
            len(self.regions),
            ctypes.addressof(self.parameters),
            ctypes.addressof(next_block),
            host_address(program.constants),
            program.constants.size,
            self.address + registers,
            program.register_bytes,
            0 if self.counters is None else host_address(self.counters),
            sanitizer,
            *((self.hopper.address, self.hopper.run) if self.hopper else (0, 0)),
            job.shared_bytes,
            *job.grid,
            *job.block,
        )

    @property
    def machine(self) -> np.void:
        return self.memory[: layout.MACHINE.itemsize].view(layout.MACHINE)[0]

    def advance(self, fuel: int) -> int:
        struct.pack_into("<q", self.memory.data, FUEL, fuel)
        return native.scheduler()(self.address)

    def list_regions(self, shared: int, local: int) -> list[Region]:
        """The kernel's variables, then its array arguments."""
        variables, rows = self.job.program.variables, []
        for region in variables.regions:
            size, stride = region.size, 0
            if size is None:
                size, host = self.job.shared_bytes, shared + variables.dynamic_shared_offset
            elif region.space == Space.SHARED:
                host = shared + region.offset
            elif region.space == Space.LOCAL:
                host, stride = local + region.offset, self.local_stride
            else:
                host = ctypes.addressof(self.parameters) if region.content is None else host_address(region.content)
            rows.append(Region(region.start, size, host, stride, region.space, region.space != Space.CONSTANT))
        for buffer in self.job.arguments.buffers:
            rows.append(Region(buffer.start, buffer.size, buffer.host, 0, Space.GLOBAL, buffer.array.flags.writeable))
        return rows

    def add_shadow(self, count: int, record: np.dtype) -> int:
        self.shadows.append(np.zeros(count, record))
        return host_address(self.shadows[-1])

    def add_sanitizer(self, shared: int, warps: int) -> int:
        sanitizer = self.add_shadow(1, layout.SANITIZER)
        shared_shift, global_shift = map(self.job.program.granule_shift, (Space.SHARED, Space.GLOBAL))
        self.shadows[0]["shared_granule"], self.shadows[0]["global_granule"] = shared_shift, global_shift
        self.shadows[0]["has_locks"] = self.job.program.has_locks
        self.shadows[0]["check_access"] = native.runtime_function("sanitizer", "check_access", "race checks")
        if self.job.program.has_warp_instructions:
            self.shadows[0]["check_lanes"] = native.runtime_function("undefined", "check_lanes", "shuffle checks")
        shadow = self.add_shadow((self.shared_size >> shared_shift) + 1, layout.SHADOW)
        self.shared_shadow = self.shadows[-1]
        for region in self.regions:
            if region.space == Space.SHARED:
                region.shadow = shadow + (region.host - shared >> shared_shift) * layout.SHADOW.itemsize
        if self.job.blocks < 2**31:
            self.shadow_arguments(global_shift)
        if self.job.program.dataflow is not None:
            self.add_marks(self.job.program.dataflow, shared, shared_shift, warps)
        return sanitizer

    def add_marks(self, dataflow: np.ndarray, shared: int, shared_shift: int, warps: int) -> None:
        """Room to note which registers, and which parts of shared and local memory, hold undefined values."""
        program, sanitizer = self.job.program, self.shadows[0]
        size = self.shared_size + warps * LANES * self.local_stride
        shift = min(shared_shift, program.granule_shift(Space.LOCAL))
        slots = warps * program.register_bytes // layout.SMALLEST_SLOT
        sanitizer["flows"], sanitizer["mark_granule"] = host_address(dataflow), shift
        sanitizer["block_memory"], sanitizer["block_memory_bytes"] = shared, size
        sanitizer["register_marks"] = self.add_shadow(slots, layout.MARKS)
        sanitizer["memory_marks"] = self.add_shadow((size >> shift) + 1, np.dtype(np.int64))

    def shadow_arguments(self, shift: int) -> None:
        """Arguments that overlap in memory share a shadow, so that a race through two names is seen."""
        buffers = self.job.arguments.buffers
        rows = {region.start: region for region in self.regions}
        groups: list[list[Buffer]] = []
        for buffer in sorted(buffers, key=lambda buffer: buffer.host):
            if not groups or all(other.host + other.size <= buffer.host for other in groups[-1]):
                groups.append([])
            groups[-1].append(buffer)
        for group in groups:
            if any(buffer.array.flags.writeable for buffer in group):
                first, last = group[0].host >> shift, max(buffer.host + buffer.size for buffer in group) >> shift
                shadow = self.add_shadow(last - first + 1, layout.SHADOW)
                for buffer in group:
                    rows[buffer.start].shadow = shadow + ((buffer.host >> shift) - first) * layout.SHADOW.itemsize

    def read(self, address: int, size: int, thread: int) -> bytes:
        """Up to `size` bytes at a generic address, as far as its region goes."""
        for region in self.regions:
            if 0 <= (offset := address - region.start) < region.size:
                host = region.host + thread * region.thread_stride + offset
                return ctypes.string_at(host, min(size, region.size - offset))
        return b""
