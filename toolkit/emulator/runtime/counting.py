"""The memory model behind a Profile: 32-byte sectors in global memory, 32 four-byte banks in shared memory."""

from toolkit.emulator.layout import LANES, Space
from toolkit.emulator.runtime.addressing import bytes_read, lane_address, region_of
from toolkit.emulator.runtime.primitives import Counters, Machine, Op, Warp, lowest_lane, native

SECTOR_SHIFT = 5
BANKS = 32
BANK_SHIFT = 2
WAVEFRONT_BYTES = BANKS << BANK_SHIFT


@native
def first_lanes(machine: Machine, lanes: int, shift: int) -> int:
    """One lane for each distinct value of `address >> shift`."""
    kept, count, highest = 0, 0, -1
    while lanes:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        unit = machine.addresses[lane] >> shift
        earlier = count if unit <= highest else 0
        while earlier and machine.distinct[earlier - 1] != unit:
            earlier -= 1
        if not earlier:
            machine.distinct[count] = unit
            kept, count, highest = kept | 1 << lane, count + 1, max(highest, unit)
    return kept


@native
def count_global(machine: Machine, warp: Warp, op: Op, lanes: int, counters: Counters) -> None:
    sectors, distinct = first_lanes(machine, lanes, SECTOR_SHIFT), first_lanes(machine, lanes, 0)
    for lane in range(LANES):
        counters.sectors += sectors >> lane & 1
        if distinct >> lane & 1:
            counters.global_bytes += bytes_read(warp, op, lane)


@native
def count_shared(machine: Machine, op: Op, lanes: int, counters: Counters) -> None:
    """Lanes are served 128 bytes' worth at a time; a group takes a pass for each word in its busiest bank."""
    group_size = min(LANES, WAVEFRONT_BYTES // op.size)
    for first in range(0, LANES, group_size):
        group = first_lanes(machine, lanes & ((1 << group_size) - 1) << first, BANK_SHIFT)
        if not group:
            continue
        for bank in range(BANKS):
            machine.bank_load[bank] = 0
        busiest = 0
        while group:  # aligned accesses that share a bank share their first bank
            bank = (machine.addresses[lowest_lane(group)] >> BANK_SHIFT) & (BANKS - 1)
            group &= group - 1
            machine.bank_load[bank] += 1
            busiest = max(busiest, machine.bank_load[bank])
        counters.wavefronts += busiest
        counters.ideal_wavefronts += 1


@native
def count_access(machine: Machine, warp: Warp, op: Op, lanes: int, counters: Counters) -> None:
    global_lanes = shared_lanes = 0
    for lane in range(LANES):
        if lanes >> lane & 1:
            machine.addresses[lane] = lane_address(warp, op, lane)
            space = region_of(machine, machine.addresses[lane]).space
            global_lanes |= int(space == Space.GLOBAL) << lane
            shared_lanes |= int(space == Space.SHARED) << lane
    if not (counters.first_global_lanes | counters.first_shared_lanes):
        counters.first_global_lanes, counters.first_shared_lanes = global_lanes, shared_lanes
        for lane in range(LANES):
            counters.first_addresses[lane] = machine.addresses[lane]
    if global_lanes:
        count_global(machine, warp, op, global_lanes, counters)
    if shared_lanes:
        count_shared(machine, op, shared_lanes, counters)
