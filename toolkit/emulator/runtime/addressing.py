"""Turns a warp's addresses into host addresses, and refuses any that is out of bounds or misaligned."""

from toolkit.emulator.layout import (
    ALL_LANES,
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
    HOSTS,
    SPARE,
    ZEROS,
    Machine,
    Op,
    Region,
    Warp,
    address_of,
    has_gaps32,
    has_gaps64,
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
def is_one_run(warp: Warp, op: Op, lanes: int, address: int, region: Region) -> bool:
    """Whether the whole warp accesses one aligned run of bytes, from `address`, inside the region."""
    if lanes != ALL_LANES or region.thread_stride or address & (op.size - 1):
        return False
    if not region.start <= address <= region.start + region.size - LANES * op.size:
        return False
    register = warp.registers + op.base
    return not (has_gaps64(register, op.size) if op.wide else has_gaps32(register, op.size))


@native
def resolve(machine: Machine, warp: Warp, op: Op, lanes: int) -> Status:
    """Fill `machine.contiguous` or `machine.hosts`: with vector instructions if all lanes are good."""
    address = lane_address(warp, op, lowest_lane(lanes) & (LANES - 1))
    region = region_of(machine, address)
    is_ordinary = op.access == Access.READ or region.writable != 0
    if op.source_size != NONE:
        for lane in range(LANES):
            is_ordinary &= not 0 < load32(warp.registers + op.source_size + 4 * lane) < op.size
    if not is_ordinary:
        return resolve_each_lane(machine, warp, op, lanes)
    needs_hosts = machine.sanitizer or op.access == Access.ATOMIC
    if not needs_hosts and is_one_run(warp, op, lanes, address, region):
        machine.contiguous = region.host + address - region.start
        return Status.OK
    machine.contiguous = 0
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
    failed = place_lanes64(*arguments) if op.wide else place_lanes32(*arguments)
    return resolve_each_lane(machine, warp, op, lanes) if failed else Status.OK
