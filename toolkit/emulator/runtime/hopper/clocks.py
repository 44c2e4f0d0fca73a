"""Vector clocks, which say what precedes what when only some of a block's threads synchronize.

A clock has, for each thread, the time before which its accesses are known to be over, and then the time before which
its writes have also passed a proxy fence. It goes on with how many of each warpgroup's products are known to be over,
and when each named barrier and each mbarrier is last known to have opened. Times count from the block's start.

A warp has one clock. A lane that learns something *apart* from the others has its own as well, until they meet.
"""

from toolkit.emulator.hopper.layout import (
    BARRIER_CLOCKS,
    BARRIER_ENTRIES,
    GROUP_WARPS,
    MBARRIER_CLOCKS,
    MBARRIER_ENTRIES,
    PRODUCT_ENTRIES,
    SPARE_CLOCK,
    Fault,
    Notice,
)
from toolkit.emulator.layout import BARRIERS, LANES, MAX_WARPS, NONE, SLOT_BYTES, Kind, Status
from toolkit.emulator.runtime.hopper.records import (
    Hopper,
    fail,
    fill_register,
    mbarrier_of,
    raise_words,
    state_of,
    warp_of,
    word,
)
from toolkit.emulator.runtime.ordering import LANE_SHIFT
from toolkit.emulator.runtime.primitives import Machine, Op, Sanitizer, Warp, load32, lowest_lane, native, store32
from toolkit.emulator.runtime.sanitizer import is_ordered, known


@native
def now(sanitizer: Sanitizer) -> int:
    return sanitizer.clock - sanitizer.block_clock


@native
def tick(sanitizer: Sanitizer) -> int:
    sanitizer.clock += 1
    return now(sanitizer)


@native
def clock_at(sanitizer: Sanitizer, number: int) -> int:
    """The address of a clock: first come the warps', then the threads'."""
    return sanitizer.clocks + number * sanitizer.clock_bytes


@native
def other_clock(sanitizer: Sanitizer, hopper: Hopper, number: int) -> int:
    return clock_at(sanitizer, MAX_WARPS + hopper.threads + number)


@native
def clear(sanitizer: Sanitizer, clock: int) -> None:
    for offset in range(0, sanitizer.clock_bytes, SLOT_BYTES):
        fill_register(clock + offset, 0)


@native
def join(clock: int, other: int, size: int) -> None:
    for offset in range(0, size, SLOT_BYTES):
        raise_words(clock + offset, other + offset)


@native
def release(sanitizer: Sanitizer, warp: Warp, lanes: int, clock: int) -> None:
    """Add to a clock all that the lanes know and have done."""
    index, time = warp.first_thread >> LANE_SHIFT, tick(sanitizer)
    join(clock, clock_at(sanitizer, index), sanitizer.clock_bytes)
    while lanes:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        if sanitizer.apart[index] >> lane & 1:
            join(clock, clock_at(sanitizer, MAX_WARPS + warp.first_thread + lane), sanitizer.clock_bytes)
        store32(clock + 4 * (warp.first_thread + lane), time)


@native
def acquire(sanitizer: Sanitizer, warp: Warp, lanes: int, clock: int) -> None:
    index = warp.first_thread >> LANE_SHIFT
    if not warp.alive & ~lanes:
        join(clock_at(sanitizer, index), clock, sanitizer.clock_bytes)
        return
    while lanes:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        own = clock_at(sanitizer, MAX_WARPS + warp.first_thread + lane)
        if not sanitizer.apart[index] >> lane & 1:
            clear(sanitizer, own)
        sanitizer.apart[index] |= 1 << lane
        join(own, clock, sanitizer.clock_bytes)


@native
def acquire_together(sanitizer: Sanitizer, warp: Warp, lanes: int, clock: int) -> None:
    """The lanes have all released to this clock."""
    acquire(sanitizer, warp, lanes, clock)
    if not warp.alive & ~lanes:
        sanitizer.apart[warp.first_thread >> LANE_SHIFT] = 0


@native
def start_clocks(machine: Machine, sanitizer: Sanitizer, hopper: Hopper) -> None:
    for index in range(machine.warp_count):
        clear(sanitizer, clock_at(sanitizer, index))
        sanitizer.apart[index] = 0
    for barrier in range(BARRIERS):
        clear(sanitizer, other_clock(sanitizer, hopper, BARRIER_CLOCKS + barrier))
        hopper.arrived[barrier] = hopper.opened[barrier] = 0


@native
def note_proxy_fence(sanitizer: Sanitizer, hopper: Hopper, warp: Warp, lanes: int) -> None:
    """It covers the lanes' own writes, and those that they know of."""
    spare, size = other_clock(sanitizer, hopper, SPARE_CLOCK), 4 * hopper.threads
    clear(sanitizer, spare)
    release(sanitizer, warp, lanes, spare)
    join(spare + size, spare, size)
    for offset in range(0, size, SLOT_BYTES):  # a fence orders nothing between the lanes
        fill_register(spare + offset, 0)
    acquire(sanitizer, warp, lanes, spare)


@native
def note_meeting(
    machine: Machine, sanitizer: Sanitizer, hopper: Hopper, warp: Warp, op: Op, pc: int, lanes: int
) -> Status:
    if op.kind == Kind.WARP_BARRIER:
        spare = other_clock(sanitizer, hopper, SPARE_CLOCK)
        while lanes:
            members = load32(warp.registers + op.members + 4 * lowest_lane(lanes)) & warp.alive | lanes & -lanes
            lanes &= ~members
            clear(sanitizer, spare)
            release(sanitizer, warp, members, spare)
            acquire_together(sanitizer, warp, members, spare)
        return Status.OK
    barrier, index = word(warp, op, 0, lowest_lane(lanes)) % BARRIERS, warp.first_thread >> LANE_SHIFT
    entry = 2 * hopper.threads + BARRIER_ENTRIES + barrier
    # On a card, this warp might be counted among those that the barrier last opened for.
    is_early = known(sanitizer, warp.first_thread + lowest_lane(lanes), entry) < hopper.opened[barrier]
    if op.is_named and is_early and not hopper.took_part[barrier] >> index & 1:
        machine.other_pc = hopper.arrival_pc[barrier]
        return fail(hopper, Fault.BARRIER_SHARED.value, barrier)
    hopper.arrived[barrier], hopper.arrival_pc[barrier] = hopper.arrived[barrier] | 1 << index, pc
    release(sanitizer, warp, lanes, other_clock(sanitizer, hopper, BARRIER_CLOCKS + barrier))
    return Status.OK


@native
def note_opening(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, barrier: int) -> None:
    clock = other_clock(sanitizer, hopper, BARRIER_CLOCKS + barrier)
    hopper.opened[barrier] = store32(clock + 4 * (2 * hopper.threads + BARRIER_ENTRIES + barrier), tick(sanitizer))
    hopper.took_part[barrier], hopper.arrived[barrier] = hopper.arrived[barrier], 0
    for index in range(machine.warp_count):
        warp = warp_of(machine, index)
        if warp.at_barrier and warp.barrier == barrier:
            acquire_together(sanitizer, warp, warp.at_barrier, clock)
    clear(sanitizer, clock)


@native
def check_initialized(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, thread: int) -> Status:
    mbarrier = mbarrier_of(hopper, hopper.subject)
    if is_ordered(sanitizer, mbarrier.clock, mbarrier.thread, thread):
        return Status.OK
    hopper.fault_thread, machine.other_pc, machine.other_thread = thread, mbarrier.pc, mbarrier.thread
    return fail(hopper, Fault.INITIALIZATION_RACE.value, 0)


@native
def check_passes(machine: Machine, hopper: Hopper, clock: int) -> Status:
    """A phase ends, knowing `clock`. A wait for the one before must be over: from now on its parity would block."""
    mbarrier = mbarrier_of(hopper, hopper.subject)
    while mbarrier.passed:
        index = lowest_lane(mbarrier.passed)
        mbarrier.passed &= mbarrier.passed - 1
        # A product is not over until all four of its warps have issued it.
        products = load32(clock + 4 * (2 * hopper.threads + PRODUCT_ENTRIES + index // GROUP_WARPS))
        is_over = products > mbarrier.pass_products[index]
        for thread in range(index * LANES, (index + 1) * LANES):
            is_over |= load32(clock + 4 * thread) > mbarrier.pass_times[index]
        if not is_over:
            hopper.fault_pc, hopper.fault_thread = mbarrier.pass_pcs[index], index * LANES
            return fail(hopper, Fault.WAIT_OVERTAKEN.value, 0)
    return Status.OK


@native
def note_mbarrier(
    machine: Machine, sanitizer: Sanitizer, hopper: Hopper, warp: Warp, lanes: int, notice: int
) -> Status:
    """An mbarrier has two clocks: one gathers its arrivals, and one is what a wait learns."""
    mbarrier, entry = mbarrier_of(hopper, hopper.subject), 2 * hopper.threads + MBARRIER_ENTRIES + hopper.subject
    arrivals = other_clock(sanitizer, hopper, MBARRIER_CLOCKS + 2 * hopper.subject)
    ended = arrivals + sanitizer.clock_bytes
    if notice == Notice.INITIALIZED:
        clear(sanitizer, arrivals)
        clear(sanitizer, ended)
        mbarrier.clock, mbarrier.ended[0], mbarrier.ended[1], mbarrier.passed = sanitizer.clock, 0, 0, 0
        return Status.OK
    if notice == Notice.PHASE_ENDED:
        join(ended, arrivals, sanitizer.clock_bytes)
        mbarrier.ended[1], mbarrier.ended[0] = mbarrier.ended[0], store32(ended + 4 * entry, tick(sanitizer))
        return check_passes(machine, hopper, ended)
    rest, last_seen = lanes, 0
    while rest:
        thread = warp.first_thread + lowest_lane(rest)
        rest &= rest - 1
        if check_initialized(machine, sanitizer, hopper, thread) != Status.OK:
            return Status.HOPPER_FAULT
        # Otherwise it is only this order of the warps that puts the arrival or the wait in this phase.
        last_seen = known(sanitizer, thread, entry)
        if last_seen < mbarrier.ended[0 if notice == Notice.ARRIVED else 1]:
            hopper.fault_thread = thread
            return fail(hopper, (Fault.EARLY_ARRIVAL if notice == Notice.ARRIVED else Fault.AMBIGUOUS_PARITY).value, 0)
    if notice == Notice.ARRIVED:
        release(sanitizer, warp, lanes, arrivals)
    else:
        index, pc = warp.first_thread // LANES, hopper.fault_pc
        state_of(hopper, index).idle_wait_pc = pc if last_seen >= mbarrier.ended[0] else NONE
        if last_seen >= mbarrier.ended[0] > 0:
            hopper.repeated_wait_pc = pc
        mbarrier.passed |= 1 << index
        mbarrier.pass_times[index], mbarrier.pass_pcs[index] = now(sanitizer), pc
        mbarrier.pass_products[index] = state_of(hopper, index).issued
        acquire(sanitizer, warp, lanes, ended)
    return Status.OK
