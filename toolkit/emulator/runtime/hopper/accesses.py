"""Checks the accesses to shared memory against those of wgmma and TMA, and theirs against all others.

`runtime/sanitizer.py` keeps a granule's last write. Here are added the TMA load that filled it, and its last read by
each warp, by each warpgroup's products and by a TMA store: with mbarriers, no one reader stands for the rest.
"""

from toolkit.emulator.hopper.layout import (
    CHUNK,
    GROUP_WARPS,
    MBARRIER_ENTRIES,
    PRODUCT_ENTRIES,
    PRODUCT_READERS,
    STORE_READER,
    Fault,
    Notice,
)
from toolkit.emulator.layout import COPY_GROUPS, LANES, NONE, Access, Space, Status
from toolkit.emulator.runtime.addressing import accessing_lanes, lane_address, region_of
from toolkit.emulator.runtime.hopper.clocks import now, tick
from toolkit.emulator.runtime.hopper.geometry import (
    box_chunk,
    core_start,
    first_byte,
    line_bytes,
    operand_span,
    row_offset,
    swizzled,
)
from toolkit.emulator.runtime.hopper.records import (
    Copy,
    Granule,
    Hopper,
    Read,
    fail,
    granule_at,
    map_of,
    read_at,
    shared_address,
    state_of,
)
from toolkit.emulator.runtime.ordering import LANE_SHIFT
from toolkit.emulator.runtime.primitives import (
    Machine,
    Op,
    Sanitizer,
    Warp,
    load8,
    lowest_lane,
    native,
    op_at,
    shadow_at,
)
from toolkit.emulator.runtime.sanitizer import (
    check_blocks,
    check_last_write,
    check_threads,
    is_ordered,
    known,
    may_overlap,
)

PENDING = 2**31  # a time that never comes; the copy's serial number is added
NEVER_AWAITED = 2**30  # as a cp.async group


@native
def granule_of(machine: Machine, hopper: Hopper, index: int) -> Granule:
    granule = granule_at(hopper.granules, index)
    if granule.block != machine.block_index + 1:
        granule.block, granule.readers, granule.landed = machine.block_index + 1, 0, 0
    return granule


@native
def read_of(hopper: Hopper, reader: int, index: int) -> Read:
    return read_at(hopper.reads, reader * hopper.granule_count + index)


@native
def conflict(machine: Machine, hopper: Hopper, fault: int, other_pc: int, other_thread: int) -> Status:
    machine.other_pc, machine.other_thread = other_pc, other_thread
    return fail(hopper, fault, 0)


@native
def check_load(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, index: int, thread: int) -> Status:
    granule, shadow = granule_of(machine, hopper, index), shadow_at(hopper.shadows, index)
    entry = 2 * hopper.threads + MBARRIER_ENTRIES + granule.mbarrier
    if granule.landed and known(sanitizer, thread, entry) <= granule.landed:
        return conflict(machine, hopper, Fault.LOAD_IN_FLIGHT.value, shadow.write_pc, shadow.writer)
    return Status.OK


@native
def check_readers(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, op: Op, index: int, thread: int) -> Status:
    readers = granule_at(hopper.granules, index).readers
    while readers:
        reader = lowest_lane(readers)
        readers &= readers - 1
        read = read_of(hopper, reader, index)
        clock = sanitizer.block_clock + read.clock
        if reader == STORE_READER:
            if read.clock >= PENDING or not is_ordered(sanitizer, clock, read.lanes, thread):
                return conflict(machine, hopper, Fault.STILL_READ.value, read.pc, read.lanes)
        elif reader >= PRODUCT_READERS:
            group = reader - PRODUCT_READERS
            if known(sanitizer, thread, 2 * hopper.threads + PRODUCT_ENTRIES + group) < read.clock:
                return conflict(machine, hopper, Fault.STILL_READ.value, read.pc, group * GROUP_WARPS * LANES)
        elif clock >= sanitizer.barrier_clock and not may_overlap(op_at(machine.ops, read.pc), op):
            lanes = int(read.lanes)
            while lanes:
                other = reader * LANES + lowest_lane(lanes)
                lanes &= lanes - 1
                if not is_ordered(sanitizer, clock, other, thread):
                    return conflict(machine, hopper, Fault.RACE.value, read.pc, other)
    return Status.OK


@native
def check_plain_write(
    machine: Machine, sanitizer: Sanitizer, hopper: Hopper, op: Op, index: int, thread: int
) -> Status:
    """Before wgmma or TMA touches what a thread wrote, the write must be over, and then fenced."""
    shadow = shadow_at(hopper.shadows, index)
    if abs(shadow.write_block) != machine.block_index + 1 or not shadow.write_clock:
        return Status.OK
    is_own = op.members != NONE and shadow.writer >> LANE_SHIFT == thread >> LANE_SHIFT  # wgmma is the whole warp's
    status = check_last_write(machine, sanitizer, shadow, op, shadow.writer if is_own else thread)
    if status != Status.OK:
        return fail(hopper, (Fault.RACE if status == Status.THREAD_RACE else Fault.LOAD_IN_FLIGHT).value, 0)
    time = int(shadow.write_clock)
    if shadow.copy_group > max(sanitizer.awaited[shadow.writer] - COPY_GROUPS, 0):
        time = sanitizer.awaited_clock[shadow.writer, shadow.copy_group % COPY_GROUPS] - sanitizer.block_clock
    if known(sanitizer, thread, hopper.threads + shadow.writer) <= time:
        return conflict(machine, hopper, Fault.NO_PROXY_FENCE.value, shadow.write_pc, shadow.writer)
    return Status.OK


@native
def check_chunk(
    machine: Machine, sanitizer: Sanitizer, hopper: Hopper, op: Op, chunk: int, reader: int, time: int
) -> Status:
    """An asynchronous read of 16 bytes by the current op and thread, or with no `reader`, a write."""
    thread, shift, block = hopper.fault_thread, sanitizer.shared_granule, machine.block_index + 1
    for index in range(chunk >> shift, chunk + CHUNK >> shift):
        granule, shadow = granule_at(hopper.granules, index), shadow_at(hopper.shadows, index)
        status = check_load(machine, sanitizer, hopper, index, thread)
        if status == Status.OK and reader == NONE:
            status = check_readers(machine, sanitizer, hopper, op, index, thread)
        elif status == Status.OK and abs(shadow.write_block) != block:
            status = fail(hopper, Fault.UNWRITTEN.value, 0)
        if status == Status.OK and not granule.landed:
            status = check_plain_write(machine, sanitizer, hopper, op, index, thread)
        if status != Status.OK:
            machine.stop_address = shared_address(machine, index << shift)
            return status
        if reader == NONE:
            granule.readers, granule.landed, granule.mbarrier = 0, time, hopper.subject
            shadow.write_block, shadow.write_clock, shadow.copy_group, shadow.read_block = block, 0, 0, 0
            shadow.writer, shadow.write_pc = thread, hopper.fault_pc
            continue
        read = read_of(hopper, reader, index)
        if not granule.readers >> reader & 1 or read.clock < time:
            read.clock, read.lanes, read.pc = time, thread, hopper.fault_pc
        granule.readers |= 1 << reader
    return Status.OK


@native
def check_core(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, op: Op, descriptor: int, start: int) -> Status:
    index, span, status = hopper.fault_thread // LANES, operand_span(descriptor), Status.OK
    reader, number = PRODUCT_READERS + index // GROUP_WARPS, state_of(hopper, index).issued + 1
    for row in range(8):
        if status == Status.OK:
            status = check_chunk(machine, sanitizer, hopper, op, swizzled(start + row * span, span), reader, number)
    return status


@native
def check_operand(
    machine: Machine,
    sanitizer: Sanitizer,
    hopper: Hopper,
    op: Op,
    descriptor: int,
    transposed: int,
    first: int,
    end: int,
) -> Status:
    """The core matrices from `first` to `end` along m or n."""
    for core in range(2 * first, 2 * end):
        start = core_start(descriptor, transposed, core >> 1, core & 1)
        if check_core(machine, sanitizer, hopper, op, descriptor, start) != Status.OK:
            return Status.HOPPER_FAULT
    return Status.OK


@native
def follow_in_global(
    machine: Machine, sanitizer: Sanitizer, hopper: Hopper, copy: Copy, offset: int, size: int, chunk: int, notice: int
) -> Status:
    """To global memory, a copy is an access by its thread. A store, like a cp.async, happens at its wait."""
    address, op, changes = map_of(copy, 0).global_address + offset, op_at(machine.ops, copy.pc), 1
    region, shift = region_of(machine, address), sanitizer.global_granule
    if not region.shadow:
        return Status.OK
    if notice == Notice.STORE_ISSUED:
        changes = 0
        for byte in range(size):
            changes |= load8(copy.host + offset + byte) ^ load8(hopper.shared + chunk + byte)
    for granule in range(address >> shift, (address + size - 1 >> shift) + 1):
        shadow = shadow_at(region.shadow, granule - (region.start >> shift))
        if notice == Notice.STORE_WRITTEN:
            shadow.copy_group, shadow.write_clock = 0, now(sanitizer)
            continue
        status = Status.OK if sanitizer.has_locks else check_blocks(machine, shadow, op, changes)
        if status == Status.OK:
            status = check_threads(machine, shadow, op, copy.pc, copy.thread, changes, 0)
        if status != Status.OK:
            machine.stop_address = max(address, granule << shift)
            return status
        if notice == Notice.STORE_ISSUED:
            shadow.copy_group = NEVER_AWAITED
    return Status.OK


@native
def follow_copy(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, op: Op, copy: Copy, notice: int) -> Status:
    first, length, shift = first_byte(copy), line_bytes(copy), sanitizer.shared_granule
    pending, time, status = PENDING + copy.serial, tick(sanitizer), Status.OK
    for row in range(copy.rows):
        line = row_offset(copy, row)
        for byte in range(0, copy.row_bytes, CHUNK):
            chunk = box_chunk(copy, row, byte)
            inside = min(length - first - byte, CHUNK) if line != NONE and first + byte >= 0 else 0
            if notice == Notice.LOAD_LANDED or notice == Notice.STORE_READ:
                for index in range(chunk >> shift, chunk + CHUNK >> shift):
                    if granule_at(hopper.granules, index).landed == pending:
                        granule_at(hopper.granules, index).landed = time
                    if notice == Notice.STORE_READ and read_of(hopper, STORE_READER, index).clock == pending:
                        read_of(hopper, STORE_READER, index).clock = time
                continue
            if notice == Notice.LOAD_ISSUED or (notice == Notice.STORE_ISSUED and inside > 0):
                reader = NONE if notice == Notice.LOAD_ISSUED else STORE_READER
                status = check_chunk(machine, sanitizer, hopper, op, chunk, reader, pending)
            if status == Status.OK and inside > 0:
                status = follow_in_global(machine, sanitizer, hopper, copy, line + first + byte, inside, chunk, notice)
            if status != Status.OK:
                return status
    return Status.OK


@native
def check_plain_access(
    machine: Machine, sanitizer: Sanitizer, hopper: Hopper, warp: Warp, op: Op, lanes: int
) -> Status:
    """Before the access's own checks, which report a bad address."""
    lanes, reader, shift = accessing_lanes(warp, op, lanes), warp.first_thread >> LANE_SHIFT, sanitizer.shared_granule
    while lanes:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        address, thread = lane_address(warp, op, lane), warp.first_thread + lane
        region = region_of(machine, address)
        if region.space != Space.SHARED or not region.start <= address <= region.start + region.size - op.size:
            continue
        offset = region.host - hopper.shared + address - region.start
        for index in range(offset >> shift, (offset + op.size - 1 >> shift) + 1):
            status, granule = check_load(machine, sanitizer, hopper, index, thread), granule_at(hopper.granules, index)
            if status == Status.OK and op.access != Access.READ and not op.volatile:
                status = check_readers(machine, sanitizer, hopper, op, index, thread)
            if status != Status.OK:
                hopper.fault_thread, machine.stop_address = thread, address
                return status
            if op.access != Access.READ:
                granule.landed = 0
            elif not op.volatile:
                read = read_of(hopper, reader, index)
                if not granule.readers >> reader & 1 or read.clock != now(sanitizer):
                    read.clock, read.lanes = now(sanitizer), 0
                read.lanes, read.pc = read.lanes | 1 << lane, hopper.fault_pc
                granule.readers |= 1 << reader
    return Status.OK
