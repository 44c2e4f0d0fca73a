"""Finds races and reads of missing data, by remembering the last accesses to each granule of memory.

Blocks run one after another here, and so do the warps of a block between two barriers. A granule is as large
as the kernel's smallest store, so a write always covers it. Two writes of the same value are not a race.
"""

from toolkit.emulator.layout import COPY_GROUPS, LANES, MAX_WARPS, Access, Space, Status
from toolkit.emulator.runtime.addressing import bytes_read, lane_address, region_of
from toolkit.emulator.runtime.ordering import LANE_SHIFT
from toolkit.emulator.runtime.primitives import (
    SPARE,
    STAGING,
    Machine,
    Op,
    Sanitizer,
    Shadow,
    Warp,
    address_of,
    call_handler,
    load8,
    load32,
    lowest_lane,
    native,
    op_at,
    sanitizer_at,
    shadow_at,
    store8,
    store32,
)


@native
def known(sanitizer: Sanitizer, thread: int, entry: int) -> int:
    """An entry of the thread's vector clock: its warp's, unless the lane has learnt more apart from the others."""
    warp, column = thread >> LANE_SHIFT, sanitizer.clocks + 4 * entry
    value = load32(column + warp * sanitizer.clock_bytes)
    if sanitizer.apart[warp] >> (thread & (LANES - 1)) & 1:
        return max(value, load32(column + (MAX_WARPS + thread) * sanitizer.clock_bytes))
    return value


@native
def is_ordered(sanitizer: Sanitizer, clock: int, earlier: int, thread: int) -> bool:
    """Whether something that thread `earlier` did at `clock` precedes `thread` now."""
    warp = earlier >> LANE_SHIFT
    if clock < sanitizer.barrier_clock or earlier == thread:
        return True
    # A warp that has fenced since the last barrier takes part in a lock or a flag, which is trusted.
    if max(sanitizer.fenced[warp], sanitizer.fenced[thread >> LANE_SHIFT]) >= sanitizer.barrier_clock:
        return True
    if sanitizer.clocks and known(sanitizer, thread, earlier) > clock - sanitizer.block_clock:
        return True
    if thread >> LANE_SHIFT != warp:
        return False
    return sanitizer.warp_met[warp] > clock or sanitizer.lanes_met[thread, earlier & (LANES - 1)] > clock


@native
def may_overlap(first: Op, second: Op) -> bool:
    """Two atomics need no order. Nor does a look at a maximum or a flag, to see if the atomic update is needed."""
    are_atomic = first.access == Access.ATOMIC and second.access == Access.ATOMIC
    return are_atomic or first.idempotent & second.idempotent != 0


@native
def check_last_write(machine: Machine, sanitizer: Sanitizer, shadow: Shadow, op: Op, thread: int) -> Status:
    clock, group = sanitizer.block_clock + shadow.write_clock, shadow.copy_group
    status = Status.OK
    if group > sanitizer.awaited[shadow.writer]:  # an asynchronous copy takes effect at its wait
        status = Status.COPY_NOT_AWAITED
    elif not op.volatile:
        if group > max(sanitizer.awaited[shadow.writer] - COPY_GROUPS, 0):
            clock = sanitizer.awaited_clock[shadow.writer, group % COPY_GROUPS]
        if not is_ordered(sanitizer, clock, shadow.writer, thread):
            status = Status.OK if may_overlap(op_at(machine.ops, shadow.write_pc), op) else Status.THREAD_RACE
    if status != Status.OK:
        machine.other_pc, machine.other_thread = shadow.write_pc, shadow.writer
    return status


@native
def check_last_reads(machine: Machine, sanitizer: Sanitizer, shadow: Shadow, op: Op, thread: int) -> Status:
    clock = sanitizer.block_clock + shadow.read_clock
    reader, pc, readers = int(shadow.reader), shadow.read_pc, int(shadow.read_lanes)
    while readers and clock >= sanitizer.barrier_clock:
        if not is_ordered(sanitizer, clock, reader, thread) and not may_overlap(op_at(machine.ops, pc), op):
            machine.other_pc, machine.other_thread = pc, reader
            return Status.THREAD_RACE
        readers &= ~(1 << (reader & (LANES - 1)))
        reader, pc = (reader & -LANES) + lowest_lane(readers), shadow.later_read_pc
    return Status.OK


@native
def note_read(sanitizer: Sanitizer, shadow: Shadow, block: int, pc: int, thread: int) -> None:
    """The first warp to read since the last barrier is kept: any warp that can still write comes after it."""
    clock, lane = sanitizer.block_clock + shadow.read_clock, 1 << (thread & (LANES - 1))
    is_same_warp = shadow.reader >> LANE_SHIFT == thread >> LANE_SHIFT
    if shadow.read_block != block or clock < sanitizer.barrier_clock or (is_same_warp and clock != sanitizer.clock):
        shadow.read_block, shadow.read_clock = block, sanitizer.clock - sanitizer.block_clock
        shadow.reader, shadow.read_lanes, shadow.read_pc = thread, lane, pc
    elif is_same_warp and not shadow.read_lanes & lane:
        shadow.read_lanes, shadow.later_read_pc = shadow.read_lanes | lane, pc


@native
def note_write(sanitizer: Sanitizer, shadow: Shadow, op: Op, pc: int, thread: int) -> None:
    shadow.writer, shadow.write_pc, shadow.write_clock = thread, pc, sanitizer.clock - sanitizer.block_clock
    shadow.copy_group = sanitizer.committed[thread] + 1 if op.access == Access.ASYNC_WRITE else 0


@native
def outlasts_atomic(machine: Machine, sanitizer: Sanitizer, shadow: Shadow, thread: int) -> bool:
    """Whether the last write can race with more threads than an atomic by `thread`, and is the one to remember."""
    clock = sanitizer.block_clock + shadow.write_clock
    if clock < sanitizer.barrier_clock or (machine.warp_count == 1 and clock < sanitizer.warp_met[0]):
        return False
    is_plain = op_at(machine.ops, shadow.write_pc).access != Access.ATOMIC
    return is_plain or shadow.writer >> LANE_SHIFT != thread >> LANE_SHIFT


@native
def check_threads(machine: Machine, shadow: Shadow, op: Op, pc: int, thread: int, changes: int, shared: int) -> Status:
    """Check an access against those of the same block, and remember it."""
    sanitizer, block = sanitizer_at(machine.sanitizer, 0), machine.block_index + 1
    was_written = abs(shadow.write_block) == block
    if was_written:
        status = check_last_write(machine, sanitizer, shadow, op, thread)
        if status != Status.OK and changes:
            return status
    elif shared and (op.access == Access.READ or (op.access == Access.ATOMIC and not op.exchanges)):
        return Status.UNWRITTEN
    if op.volatile:
        if not was_written and op.access != Access.READ:
            shadow.write_block, shadow.write_clock, shadow.copy_group = block, 0, 0
        return Status.OK
    # In global memory the first block is kept, since any later one that writes races with it.
    keeps_first = not shared and not sanitizer.has_locks
    if op.access == Access.READ:
        if not keeps_first or shadow.read_block == 0 or shadow.read_block == block:
            note_read(sanitizer, shadow, block, pc, thread)
        return Status.OK
    if shadow.read_block == block and check_last_reads(machine, sanitizer, shadow, op, thread) != Status.OK:
        return Status.THREAD_RACE
    if op.access != Access.ATOMIC:
        shadow.write_block = block
    elif was_written:
        if outlasts_atomic(machine, sanitizer, shadow, thread):
            return Status.OK
    elif keeps_first and shadow.write_block != 0:
        return Status.OK
    else:
        shadow.write_block = -block
    note_write(sanitizer, shadow, op, pc, thread)
    return Status.OK


@native
def check_blocks(machine: Machine, shadow: Shadow, op: Op, changes: int) -> Status:
    """An atomic races only with a plain write: reading a flag or a maximum that other blocks update is common."""
    block, writer = machine.block_index + 1, shadow.write_block
    writes = op.access == Access.WRITE
    if writer != 0 and abs(writer) != block and (changes != 0 if writes else writer > 0):
        machine.other_pc, machine.other_block = shadow.write_pc, abs(writer) - 1
        return Status.BLOCK_RACE
    if writes and shadow.read_block != 0 and shadow.read_block != block:
        machine.other_pc, machine.other_block = shadow.read_pc, shadow.read_block - 1
        return Status.BLOCK_RACE
    return Status.OK


@native
def store_and_compare(host: int, value: int, size: int) -> int:
    """Nonzero if the store changes memory."""
    changes = 0
    for offset in range(0, size & ~3, 4):
        changes |= load32(value + offset) ^ load32(host + offset)
        store32(host + offset, load32(value + offset))
    for offset in range(size & ~3, size):
        changes |= load8(value + offset) ^ load8(host + offset)
        store8(host + offset, load8(value + offset))
    return changes


@native
def check_access(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    """Check a resolved access. A store is also carried out, lane by lane, to see what each lane changes."""
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    values = address_of(machine) + (SPARE if op.access == Access.WRITE else STAGING)
    if op.access == Access.WRITE:
        machine.contiguous = values
        call_handler(op.handler, op, warp.registers, lanes, machine)
        machine.contiguous = 0
    stores = op.access == Access.WRITE or op.access == Access.ASYNC_WRITE
    while lanes:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        address, thread = lane_address(warp, op, lane), warp.first_thread + lane
        region = region_of(machine, address)
        is_shared = region.space == Space.SHARED
        if not region.shadow or (op.volatile and not is_shared):
            continue
        changes = store_and_compare(machine.hosts[lane], values + lane * op.size, op.size) if stores else 1
        shift = sanitizer.shared_granule if is_shared else sanitizer.global_granule
        origin = region.start >> shift
        for granule in range(address >> shift, ((address + bytes_read(warp, op, lane) - 1) >> shift) + 1):
            shadow = shadow_at(region.shadow, granule - origin)
            status = Status.OK if is_shared or sanitizer.has_locks else check_blocks(machine, shadow, op, changes)
            if status == Status.OK:
                status = check_threads(machine, shadow, op, pc, thread, changes, is_shared)
            if status != Status.OK:
                machine.stop_thread, machine.stop_address = thread, max(address, granule << shift)
                return status
    return Status.OK
