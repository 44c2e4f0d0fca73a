"""Finds races and reads of missing data, by remembering the last accesses to each granule of memory.

Blocks run one after another here, and so do the warps of a block between two barriers. A granule is as large
as the kernel's smallest store, so a write always covers it. Two writes of the same value are not a race.
"""

from toolkit.emulator.layout import ALL_LANES, COPY_GROUPS, LANES, Access, Space, Status
from toolkit.emulator.runtime.addressing import bytes_read, lane_address, region_of
from toolkit.emulator.runtime.primitives import (
    SPARE,
    STAGING,
    GlobalShadow,
    Machine,
    Op,
    Sanitizer,
    SharedShadow,
    Warp,
    address_of,
    call_handler,
    global_shadow_at,
    load8,
    load32,
    lowest_lane,
    native,
    sanitizer_at,
    shared_shadow_at,
    store8,
)

ATOMIC_WRITE = -1
LANE_SHIFT = 5


@native
def note_new_block(sanitizer: Sanitizer, threads: int) -> None:
    sanitizer.block_epoch = sanitizer.epoch + 1
    sanitizer.epoch += 2
    for thread in range(threads):
        sanitizer.committed[thread] = sanitizer.awaited[thread] = 0


@native
def note_warp_barrier(sanitizer: Sanitizer, warp: Warp, op: Op, lanes: int) -> None:
    sanitizer.clock += 1
    for lane in range(LANES):
        if lanes >> lane & 1:
            members = load32(warp.registers + op.members + 4 * lane)
            if members == ALL_LANES:
                sanitizer.warp_met[warp.first_thread >> LANE_SHIFT] = sanitizer.clock
                return
            for other in range(LANES):
                if members >> other & 1:
                    sanitizer.lanes_met[warp.first_thread + lane, other] = sanitizer.clock


@native
def note_commit(sanitizer: Sanitizer, warp: Warp, lanes: int) -> None:
    for lane in range(LANES):
        sanitizer.committed[warp.first_thread + lane] += lanes >> lane & 1


@native
def note_wait(sanitizer: Sanitizer, warp: Warp, lanes: int, groups_left: int) -> None:
    for lane in range(LANES):
        thread = warp.first_thread + lane
        while lanes >> lane & 1 and sanitizer.awaited[thread] < sanitizer.committed[thread] - groups_left:
            sanitizer.awaited[thread] += 1
            slot = sanitizer.awaited[thread] % COPY_GROUPS
            sanitizer.awaited_epoch[thread, slot] = sanitizer.epoch
            sanitizer.awaited_clock[thread, slot] = sanitizer.clock


@native
def is_ordered(sanitizer: Sanitizer, epoch: int, clock: int, earlier: int, thread: int) -> bool:
    """Whether something that thread `earlier` did at (epoch, clock) is sure to precede `thread` now."""
    if epoch < sanitizer.epoch or earlier == thread:
        return True
    warp = thread >> LANE_SHIFT
    if earlier >> LANE_SHIFT != warp:
        return False
    return sanitizer.warp_met[warp] > clock or sanitizer.lanes_met[thread, earlier & (LANES - 1)] > clock


@native
def check_last_write(machine: Machine, shadow: SharedShadow, op: Op, thread: int) -> Status:
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    if shadow.write_epoch < sanitizer.block_epoch:
        reads = op.access == Access.READ or (op.access == Access.ATOMIC and not op.volatile)
        return Status.UNWRITTEN if reads else Status.OK
    machine.other_pc, machine.other_thread = shadow.write_pc, shadow.writer
    epoch, clock, group = shadow.write_epoch, shadow.write_clock, shadow.copy_group
    if group > 0:  # an asynchronous copy takes effect at its wait
        if group > sanitizer.awaited[shadow.writer]:
            return Status.COPY_NOT_AWAITED
        if group > sanitizer.awaited[shadow.writer] - COPY_GROUPS:
            epoch = sanitizer.awaited_epoch[shadow.writer, group % COPY_GROUPS]
            clock = sanitizer.awaited_clock[shadow.writer, group % COPY_GROUPS]
    if op.volatile or (group == ATOMIC_WRITE and op.access == Access.ATOMIC):
        return Status.OK
    return Status.OK if is_ordered(sanitizer, epoch, clock, shadow.writer, thread) else Status.SHARED_RACE


@native
def check_shared(machine: Machine, shadow: SharedShadow, op: Op, pc: int, thread: int, changes: int) -> Status:
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    status = check_last_write(machine, shadow, op, thread)
    if status != Status.OK and (changes or op.access == Access.READ):
        return status
    warp, was_read = thread >> LANE_SHIFT, shadow.read_epoch == sanitizer.epoch
    if op.volatile:
        if op.access != Access.READ:
            shadow.write_epoch = max(shadow.write_epoch, sanitizer.block_epoch)
    elif op.access == Access.READ:
        # The first warp to read is kept: any warp that can still write comes after it.
        if not was_read or (shadow.reader_warp == warp and shadow.read_clock != sanitizer.clock):
            shadow.read_epoch, shadow.read_clock = sanitizer.epoch, sanitizer.clock
            shadow.reader_warp, shadow.read_lanes, shadow.read_pc = warp, 0, pc
        if shadow.reader_warp == warp:
            shadow.read_lanes |= 1 << (thread & (LANES - 1))
    else:
        readers = shadow.read_lanes if was_read else 0
        while readers:
            reader = shadow.reader_warp * LANES + lowest_lane(readers)
            readers &= readers - 1
            if not is_ordered(sanitizer, shadow.read_epoch, shadow.read_clock, reader, thread):
                machine.other_pc, machine.other_thread = shadow.read_pc, reader
                return Status.SHARED_RACE
        shadow.write_epoch, shadow.write_clock = sanitizer.epoch, sanitizer.clock
        shadow.writer, shadow.write_pc = thread, pc
        shadow.copy_group = ATOMIC_WRITE if op.access == Access.ATOMIC else 0
        if op.access == Access.ASYNC_WRITE:
            shadow.copy_group = sanitizer.committed[thread] + 1
    return Status.OK


@native
def check_global(machine: Machine, shadow: GlobalShadow, op: Op, pc: int, changes: int) -> Status:
    """An atomic races only with a plain write: reading a flag or a maximum that atomics update is common."""
    block = machine.block_index + 1
    machine.other_pc, machine.other_block = shadow.write_pc, abs(shadow.writer) - 1
    if op.access != Access.WRITE:
        if shadow.writer > 0 and shadow.writer != block:
            return Status.GLOBAL_RACE
        if op.access == Access.ATOMIC and shadow.writer == 0:
            shadow.writer, shadow.write_pc = -block, pc
        elif op.access == Access.READ and shadow.reader == 0:
            shadow.reader, shadow.read_pc = block, pc
        return Status.OK
    if shadow.writer != 0 and abs(shadow.writer) != block and changes:
        return Status.GLOBAL_RACE
    if shadow.reader != 0 and shadow.reader != block:
        machine.other_pc, machine.other_block = shadow.read_pc, shadow.reader - 1
        return Status.GLOBAL_RACE
    shadow.writer, shadow.write_pc = block, pc
    return Status.OK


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
        changes = int(not stores)
        for byte in range(op.size if stores else 0):
            value = load8(values + lane * op.size + byte)
            changes |= value ^ load8(machine.hosts[lane] + byte)
            store8(machine.hosts[lane] + byte, value)
        shift = sanitizer.shared_granule if is_shared else sanitizer.global_granule
        origin = region.start >> shift
        for granule in range(address >> shift, ((address + bytes_read(warp, op, lane) - 1) >> shift) + 1):
            if is_shared:
                shared = shared_shadow_at(region.shadow, granule - origin)
                status = check_shared(machine, shared, op, pc, thread, changes)
            else:
                status = check_global(machine, global_shadow_at(region.shadow, granule - origin), op, pc, changes)
            if status != Status.OK:
                machine.stop_thread, machine.stop_address = thread, max(address, granule << shift)
                return status
    return Status.OK
