"""Turns a warp's addresses into host addresses, and refuses any that is out of bounds or misaligned."""

from toolkit.emulator.layout import (
    LANES,
    MAX_ACCESS_BYTES,
    NONE,
    REGION_SHIFT,
    WINDOW_BASE,
    WINDOW_SHIFT,
    Access,
    Status,
)
from toolkit.emulator.runtime.primitives import (
    CONTIGUOUS,
    FAILED,
    HOSTS,
    SPARE,
    ZEROS,
    Machine,
    Op,
    Region,
    Warp,
    address_of,
    load8,
    load32,
    load64,
    lowest_lane,
    native,
    place_lanes32,
    place_lanes64,
    region_at,
    store8,
)


@native
def lane_address(warp: Warp, op: Op, lane: int) -> int:
    register = warp.registers + op.base
    return op.offset + (load64(register + 8 * lane) if op.wide else load32(register + 4 * lane))


@native
def region_of(machine: Machine, address: int) -> Region:
    """The region whose window holds the address. Region 0 is empty, and stands for nowhere."""
    index = address >> REGION_SHIFT
    if index == 0:
        index = (address - WINDOW_BASE) >> WINDOW_SHIFT
    return region_at(machine.regions, index if 0 <= index < machine.region_count else 0)


@native
def bytes_read(warp: Warp, op: Op, lane: int) -> int:
    """A cp.async may read fewer bytes than it writes, and fills the rest with zeros."""
    if op.source_size == NONE:
        return op.size
    return min(load32(warp.registers + op.source_size + 4 * lane), op.size)


@native
def idle_host(machine: Machine, op: Op) -> int:
    return address_of(machine) + (ZEROS if op.access == Access.READ else SPARE)


@native
def resolve_each_lane(machine: Machine, warp: Warp, op: Op, lanes: int) -> Status:
    machine.contiguous = 0
    for lane in range(LANES):
        machine.hosts[lane] = idle_host(machine, op)
        if not lanes >> lane & 1:
            continue
        address, size = lane_address(warp, op, lane), bytes_read(warp, op, lane)
        region = region_of(machine, address)
        machine.stop_thread, machine.stop_address = warp.first_thread + lane, address
        if not region.start <= address <= region.start + region.size - size:
            return Status.OUT_OF_BOUNDS
        if address & (op.size - 1):
            return Status.MISALIGNED
        if op.access != Access.READ and not region.writable:
            return Status.READ_ONLY
        host = region.host + (warp.first_thread + lane) * region.thread_stride + address - region.start
        machine.hosts[lane] = host
        if size < op.size:
            machine.hosts[lane] = address_of(machine) + SPARE + lane * MAX_ACCESS_BYTES
            for byte in range(op.size):
                store8(machine.hosts[lane] + byte, load8(host + byte) if byte < size else 0)
    return Status.OK


@native
def accessing_lanes(warp: Warp, op: Op, lanes: int) -> int:
    lanes &= op.lanes
    if op.source_size != NONE:
        for lane in range(LANES):
            lanes &= ~(int(load32(warp.registers + op.source_size + 4 * lane) == 0) << lane)
    return lanes


@native
def resolve(machine: Machine, warp: Warp, op: Op, lanes: int) -> Status:
    """Fill `machine.hosts`: with vector instructions if all lanes are good and in one region."""
    if lanes == 0:
        return resolve_each_lane(machine, warp, op, lanes)
    is_whole = True
    if op.source_size != NONE:
        for lane in range(LANES):
            is_whole &= not 0 < load32(warp.registers + op.source_size + 4 * lane) < op.size
    region = region_of(machine, lane_address(warp, op, lowest_lane(lanes)))
    if not is_whole or (op.access != Access.READ and not region.writable):
        return resolve_each_lane(machine, warp, op, lanes)
    arguments = (
        address_of(machine) + HOSTS,
        warp.registers + op.base,
        op.offset,
        region.start,
        region.size - op.size,
        op.size,
        region.host + warp.first_thread * region.thread_stride,
        region.thread_stride,
        lanes,
        idle_host(machine, op),
    )
    pattern = place_lanes64(*arguments) if op.wide else place_lanes32(*arguments)
    if pattern == FAILED:
        return resolve_each_lane(machine, warp, op, lanes)
    machine.contiguous = machine.hosts[0] if pattern == CONTIGUOUS else 0
    return Status.OK
