"""An mbarrier's phase ends when all its arrivals have come, and all the bytes that they told it to expect.

Its 8 bytes of shared memory hold only the number of its record, so that a store over them is seen.
"""

from toolkit.emulator.hopper.layout import MAX_MBARRIERS, Action, Fault, Notice
from toolkit.emulator.layout import LANES, NONE, Status
from toolkit.emulator.runtime.hopper.copies import check_range, host_of, land_loads
from toolkit.emulator.runtime.hopper.records import Hopper, Step, fail, long_word, mbarrier_of, notify, state_of, word
from toolkit.emulator.runtime.primitives import Machine, Op, Warp, load32, load64, lowest_lane, native, store32, store64

SIGNATURE = 0x7FF4_6D62_6172_0000
MAX_COUNT = 2**20 - 1  # of arrivals, and of bytes


@native
def find_mbarrier(machine: Machine, hopper: Hopper, address: int) -> Status:
    """Set `hopper.subject`."""
    status = check_range(machine, hopper, address, 8, 8, 1)
    if status != Status.OK:
        return status
    hopper.subject = load64(host_of(machine, address)) - SIGNATURE
    if not 0 <= hopper.subject < hopper.mbarrier_count or mbarrier_of(hopper, hopper.subject).address != address:
        return fail(hopper, Fault.NOT_INITIALIZED.value, 0)
    return Status.OK


@native
def initialize(machine: Machine, hopper: Hopper, warp: Warp, pc: int, address: int, count: int) -> Status:
    status, number = check_range(machine, hopper, address, 8, 8, 1), 0
    if status != Status.OK:
        return status
    if not 0 < count <= MAX_COUNT:
        return fail(hopper, Fault.BAD_COUNT.value, count)
    while number < hopper.mbarrier_count and mbarrier_of(hopper, number).address != address:
        number += 1
    if number == MAX_MBARRIERS:
        return fail(hopper, Fault.LIMIT.value, MAX_MBARRIERS)
    hopper.subject, hopper.mbarrier_count = number, max(hopper.mbarrier_count, number + 1)
    store64(host_of(machine, address), SIGNATURE + number)
    mbarrier = mbarrier_of(hopper, number)
    mbarrier.address, mbarrier.count, mbarrier.pending = address, count, count
    mbarrier.expected_bytes = mbarrier.landed_bytes = mbarrier.loads = mbarrier.phases = 0
    mbarrier.pc, mbarrier.thread, mbarrier.expect_pc = pc, hopper.fault_thread, NONE
    return notify(machine, warp, pc, 0, Notice.INITIALIZED.value)


@native
def settle(machine: Machine, hopper: Hopper, warp: Warp, pc: int) -> Status:
    """End the phase if nothing is missing but loads that are in flight."""
    mbarrier = mbarrier_of(hopper, hopper.subject)
    if mbarrier.pending:
        return Status.OK
    if mbarrier.loads:
        land_loads(machine, hopper, warp, hopper.subject)
    if mbarrier.landed_bytes > mbarrier.expected_bytes:
        return fail(hopper, Fault.EXTRA_BYTES.value, 0)
    if mbarrier.landed_bytes == mbarrier.expected_bytes:
        mbarrier.pending, mbarrier.phases, mbarrier.expect_pc = mbarrier.count, mbarrier.phases + 1, NONE
        mbarrier.expected_bytes = mbarrier.landed_bytes = machine.idle_rounds = 0
        return notify(machine, warp, pc, 0, Notice.PHASE_ENDED.value)
    return Status.OK


@native
def arrive(machine: Machine, hopper: Hopper, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    mbarrier, count, size = mbarrier_of(hopper, hopper.subject), 0, 0
    for lane in range(LANES):
        if lanes >> lane & 1:
            count, size = count + word(warp, op, 2, lane), size + word(warp, op, 3, lane)
            if op.operands[0] != NONE:
                store64(warp.registers + op.operands[0] + 8 * lane, mbarrier.phases)
    if count > mbarrier.pending:
        return fail(hopper, Fault.EXTRA_ARRIVAL.value, count)
    if mbarrier.expected_bytes + size > MAX_COUNT:
        return fail(hopper, Fault.BAD_COUNT.value, mbarrier.expected_bytes + size)
    mbarrier.pending, mbarrier.expected_bytes = mbarrier.pending - count, mbarrier.expected_bytes + size
    mbarrier.expect_pc, machine.idle_rounds = pc if size else mbarrier.expect_pc, 0
    status = notify(machine, warp, pc, lanes, Notice.ARRIVED.value) if count else Status.OK
    return settle(machine, hopper, warp, pc) if status == Status.OK and not mbarrier.expected_bytes else status


@native
def try_wait(machine: Machine, hopper: Hopper, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    """A wait passes when the current phase's parity is not the one that it gives."""
    mbarrier, state = mbarrier_of(hopper, hopper.subject), state_of(hopper, warp.first_thread // LANES)
    parity = word(warp, op, 2, lowest_lane(lanes)) & 1
    if mbarrier.phases & 1 == parity and settle(machine, hopper, warp, pc) != Status.OK:
        return Status.HOPPER_FAULT
    passes = mbarrier.phases & 1 != parity
    if op.operands[0] != NONE:
        result = warp.registers + op.operands[0]
        store32(result, load32(result) & ~lanes | (lanes if passes else 0))
    if passes:
        return notify(machine, warp, pc, lanes, Notice.PASSED.value)
    state.wait_pc, state.wait_thread, state.wait_mbarrier = pc, hopper.fault_thread, hopper.subject
    return Status.WAITING


@native
def use_mbarriers(machine: Machine, hopper: Hopper, warp: Warp, op: Op, step: Step, pc: int, lanes: int) -> Status:
    """Lanes that give the same mbarrier, and the same count or parity, act together."""
    result = Status.OK
    while lanes:
        first, together = lowest_lane(lanes), 0
        address, number = long_word(warp, op, 1, first), word(warp, op, 2, first)
        for lane in range(LANES):
            together |= int((long_word(warp, op, 1, lane) == address) & (word(warp, op, 2, lane) == number)) << lane
        together &= lanes
        lanes &= ~together
        machine.stop_thread = hopper.fault_thread = warp.first_thread + first
        if step.action == Action.INITIALIZE:
            status = initialize(machine, hopper, warp, pc, address, number)
        else:
            status = find_mbarrier(machine, hopper, address)
            if status == Status.OK and step.action == Action.ARRIVE:
                status = arrive(machine, hopper, warp, op, pc, together)
            elif status == Status.OK and step.action == Action.TRY_WAIT:
                status = try_wait(machine, hopper, warp, op, pc, together)
            elif status == Status.OK:
                store64(host_of(machine, address), 0)
        if status == Status.WAITING:
            result = status
        elif status != Status.OK:
            return status
    return result
