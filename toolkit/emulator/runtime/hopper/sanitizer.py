"""Hopper's checks: the way in for the scheduler and the runtime, and those of the registers of products in flight."""

from toolkit.emulator.hopper.layout import GROUP_WARPS, PRODUCT_ENTRIES, QUEUE, Fault, Notice
from toolkit.emulator.layout import LANES, MAX_WARPS, SLOT_BYTES, Event, Kind, Status
from toolkit.emulator.runtime.hopper.accesses import check_operand, check_plain_access, follow_copy
from toolkit.emulator.runtime.hopper.clocks import (
    check_initialized,
    clock_at,
    note_mbarrier,
    note_meeting,
    note_opening,
    note_proxy_fence,
    start_clocks,
)
from toolkit.emulator.runtime.hopper.records import (
    Hopper,
    accumulator_of,
    copy_at,
    fail,
    hopper_at,
    product_of,
    state_of,
    step_at,
    watch_at,
    word,
)
from toolkit.emulator.runtime.hopper.tickets import is_ticket, ticket, ticket_accumulator, ticket_index
from toolkit.emulator.runtime.primitives import (
    Machine,
    Op,
    Sanitizer,
    Warp,
    load32,
    lowest_lane,
    native,
    op_at,
    sanitizer_at,
    store32,
)


@native
def written_at(hopper: Hopper, warp: Warp, slot: int) -> int:
    return hopper.written_at + 4 * (slot // SLOT_BYTES * MAX_WARPS + warp.first_thread // LANES)


@native
def check_overwrite(machine: Machine, hopper: Hopper, warp: Warp, slot: int, lane: int) -> Status:
    """A register may lose its ticket if another has a copy, but no A operand may change."""
    state, value = state_of(hopper, warp.first_thread // LANES), load32(warp.registers + slot + 4 * lane)
    number = ticket_accumulator(value)
    accumulator, copies = accumulator_of(state, number), 0
    if state.in_flight >> number & 1 and value == ticket(number, accumulator.version, ticket_index(value)):
        for position in range(hopper.watched_count):
            copies += load32(warp.registers + load32(hopper.watched + 4 * position) + 4 * lane) == value
        if copies == 1:
            machine.other_pc = accumulator.pc
            return fail(hopper, Fault.SUMS_OVERWRITTEN.value, 0)
    for position in range(max(state.awaited, state.issued - QUEUE), state.issued):
        machine.other_pc = product_of(state, position % QUEUE).pc
        op = op_at(machine.ops, machine.other_pc)
        for operand in range(3, 7 if step_at(hopper.steps, op.target).a_in_registers else 3):
            if op.operands[operand] == slot:
                return fail(hopper, Fault.OPERAND_OVERWRITTEN.value, 0)
    return Status.OK


@native
def check_registers(machine: Machine, hopper: Hopper, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    watch, state, lane = watch_at(hopper.watches, pc), state_of(hopper, warp.first_thread // LANES), lowest_lane(lanes)
    reads, writes = 0 if watch.is_move else int(watch.reads), int(watch.writes)
    while reads:
        value = word(warp, op, lowest_lane(reads), lane)
        reads &= reads - 1
        if is_ticket(value):
            machine.other_pc = accumulator_of(state, ticket_accumulator(value)).pc
            return fail(hopper, Fault.SUMS_IN_FLIGHT.value, 0)
    changes = not watch.is_move
    for each in range(LANES if watch.is_move and state.in_flight else 0):
        changes |= (word(warp, op, 0, each) != word(warp, op, 1, each)) & (lanes >> each & 1 != 0)
    while writes:
        slot = op.operands[lowest_lane(writes)]
        writes &= writes - 1
        if state.in_flight and changes and check_overwrite(machine, hopper, warp, slot, lane) != Status.OK:
            return Status.HOPPER_FAULT
        fences = load32(written_at(hopper, warp, op.operands[1])) if watch.is_move else state.fences
        store32(written_at(hopper, warp, slot), fences)
    return Status.OK


@native
def check_product(machine: Machine, sanitizer: Sanitizer, hopper: Hopper, warp: Warp, op: Op) -> Status:
    index, step = warp.first_thread // LANES, step_at(hopper.steps, op.target)
    state, lacks_fence = state_of(hopper, index), False
    product = product_of(state, state.issued % QUEUE)
    # Compilers move register writes below a fence, and the assembler mends that: only a wait since it shows a mistake.
    for register in range(step.count + 4 * step.a_in_registers if state.has_waited else 0):
        slot = step.sums[register] if register < step.count else op.operands[3 + register - step.count]
        is_constant = (
            register >= step.count and not watch_at(hopper.watches, product.pc).reads >> 3 + register - step.count & 1
        )
        lacks_fence |= not is_constant and load32(written_at(hopper, warp, slot)) == state.fences
    if lacks_fence or not state.fences:
        return fail(hopper, Fault.NO_PRODUCT_FENCE.value, 0)
    status = check_operand(machine, sanitizer, hopper, op, product.b, step.b_transposed, 0, step.tiles)
    if status != Status.OK or step.a_in_registers:
        return status
    first = 2 * (index % GROUP_WARPS)
    return check_operand(machine, sanitizer, hopper, op, product.a, step.a_transposed, first, first + 2)


@native
def check_end(machine: Machine, hopper: Hopper) -> Status:
    """The next block takes over this one's shared memory and registers."""
    for index in range(hopper.load_count + hopper.store_count):
        is_load = index < hopper.load_count
        copy = copy_at(hopper.loads, index) if is_load else copy_at(hopper.stores, index - hopper.load_count)
        if not copy.is_read:
            hopper.fault_pc, hopper.fault_thread = copy.pc, copy.thread
            return fail(hopper, Fault.NEVER_AWAITED.value, 0)
    for index in range(machine.warp_count):
        state = state_of(hopper, index)
        if state.in_flight:
            hopper.fault_pc, hopper.fault_thread = accumulator_of(state, lowest_lane(state.in_flight)).pc, index * LANES
            return fail(hopper, Fault.NEVER_AWAITED.value, 0)
    return Status.OK


@native
def observe_scheduler(machine: Machine, hopper: Hopper, warp: Warp, op: Op, pc: int, detail: int, event: int) -> Status:
    sanitizer, status = sanitizer_at(machine.sanitizer, 0), Status.OK
    if event == Event.BLOCK_STARTS:
        start_clocks(machine, sanitizer, hopper)
        for position in range(hopper.watched_count * machine.warp_count):
            slot = load32(hopper.watched + 4 * (position // machine.warp_count))
            store32(written_at(hopper, warp, slot) + 4 * (position % machine.warp_count), 0)
    elif event == Event.BLOCK_ENDS:
        status = check_end(machine, hopper)
    elif event == Event.BARRIER_OPENS:
        note_opening(machine, sanitizer, hopper, detail)
    else:
        hopper.fault_pc, hopper.fault_thread = pc, warp.first_thread + lowest_lane(detail)
        if event == Event.LANES_MEET:
            return note_meeting(machine, sanitizer, hopper, warp, op, pc, detail)
        status = check_registers(machine, hopper, warp, op, pc, detail)
        if status == Status.OK and op.kind == Kind.MEMORY:
            status = check_plain_access(machine, sanitizer, hopper, warp, op, detail)
    return status


@native
def observe(machine: Machine, warp: Warp, op: Op, pc: int, detail: int, notice: int) -> Status:
    """`notice` is a Notice or an Event, and `detail` its lanes, or the number of its copy, barrier or product."""
    sanitizer, hopper = sanitizer_at(machine.sanitizer, 0), hopper_at(machine.hopper, 0)
    if notice < Notice.INITIALIZED:
        return observe_scheduler(machine, hopper, warp, op, pc, detail, notice)
    if notice <= Notice.PASSED:
        return note_mbarrier(machine, sanitizer, hopper, warp, detail, notice)
    if notice <= Notice.STORE_WRITTEN:
        copy = copy_at(hopper.loads if notice <= Notice.LOAD_LANDED else hopper.stores, detail)
        if notice == Notice.LOAD_ISSUED and check_initialized(machine, sanitizer, hopper, copy.thread) != Status.OK:
            return Status.HOPPER_FAULT
        return follow_copy(machine, sanitizer, hopper, op, copy, notice)
    if notice == Notice.PRODUCT_ISSUED:
        return check_product(machine, sanitizer, hopper, warp, op)
    index = warp.first_thread // LANES
    if notice == Notice.PRODUCTS_AWAITED:
        entry = clock_at(sanitizer, index) + 4 * (2 * hopper.threads + PRODUCT_ENTRIES + index // GROUP_WARPS)
        store32(entry, max(load32(entry), detail))
    else:
        note_proxy_fence(sanitizer, hopper, warp, detail)
    return Status.OK
