"""wgmma. A product reads its operands only when a warp waits for it, and then for all four warps of the warpgroup."""

from toolkit.emulator.hopper.layout import (
    A_CORES,
    ACCUMULATOR_BYTES,
    B_CORES,
    CHUNK,
    CORE_BYTES,
    GROUP_WARPS,
    MAX_ACCUMULATORS,
    QUEUE,
    Fault,
    Notice,
)
from toolkit.emulator.layout import ALL_LANES, LANES, NONE, SLOT_BYTES, Status
from toolkit.emulator.runtime.addressing import region_of
from toolkit.emulator.runtime.hopper.geometry import core_start, operand_span, operand_start, swizzled
from toolkit.emulator.runtime.hopper.records import (
    Hopper,
    Step,
    accumulator_of,
    call_product,
    copy_chunk,
    copy_register,
    fail,
    fill_register,
    long_word,
    notify,
    product_of,
    shared_address,
    state_of,
    step_at,
    warp_of,
    word,
)
from toolkit.emulator.runtime.hopper.tickets import VERSIONS, is_ticket, ticket, ticket_accumulator, ticket_index
from toolkit.emulator.runtime.primitives import Machine, Op, Warp, counters_at, load32, lowest_lane, native, op_at

BASE_OFFSET = 7 << 49


@native
def sums_of(hopper: Hopper, index: int, accumulator: int) -> int:
    return hopper.sums + (accumulator * (hopper.threads // LANES) + index) * ACCUMULATOR_BYTES


@native
def check_operand(machine: Machine, hopper: Hopper, descriptor: int, is_transposed: int, cores: int) -> Status:
    """An operand of `cores` core matrices along m or n must lie in one array."""
    if descriptor & BASE_OFFSET:
        return fail(hopper, Fault.BAD_DESCRIPTOR.value, descriptor)
    start, span, last = operand_start(descriptor), operand_span(descriptor), 0
    for outer in range(max(cores - 8, 0), cores):
        last = max(last, core_start(descriptor, is_transposed, outer, 1))
    address = shared_address(machine, start)
    region = region_of(machine, address)
    machine.stop_address = address + (last + 7 * span | span - CHUNK) - start
    if machine.stop_address + CHUNK > region.start + region.size:
        return Status.OUT_OF_BOUNDS
    return Status.OK


@native
def gather_core(hopper: Hopper, descriptor: int, is_transposed: int, outer: int, inner: int, staged: int) -> None:
    start, span = core_start(descriptor, is_transposed, outer, inner), operand_span(descriptor)
    shared, destination = hopper.shared, hopper.staging + staged
    for row in range(8):
        copy_chunk(destination + row * CHUNK, shared + swizzled(start + row * span, span))


@native
def compute_next(machine: Machine, hopper: Hopper, first: int) -> Status:
    """The oldest product of the warpgroup that starts at warp `first`."""
    position = state_of(hopper, first).computed % QUEUE
    model = product_of(state_of(hopper, first), position)
    op = op_at(machine.ops, model.pc)
    step = step_at(hopper.steps, op.target)
    for core in range(2 * step.tiles):
        gather_core(hopper, model.b, step.b_transposed, core >> 1, core & 1, B_CORES + core * CORE_BYTES)
    for index in range(first, first + GROUP_WARPS):
        product = product_of(state_of(hopper, index), position)
        if product.pc != model.pc or product.a != model.a or product.b != model.b or product.adds != model.adds:
            hopper.fault_pc, hopper.fault_thread, machine.other_pc = product.pc, index * LANES, model.pc
            return fail(hopper, Fault.WARPS_DISAGREE.value, 0)
        for core in range(4):
            staged, outer = A_CORES + core * CORE_BYTES, 2 * (index - first) + (core & 1)
            if step.a_in_registers:
                copy_register(hopper.staging + staged, warp_of(machine, index).registers + op.operands[3 + core])
            else:
                gather_core(hopper, product.a, step.a_transposed, outer, core >> 1, staged)
        sums = sums_of(hopper, index, product.accumulator)
        for register in range(0 if product.adds else step.count):
            fill_register(sums + register * SLOT_BYTES, 0)
        call_product(step.handler, sums, step.tiles, hopper.staging)
        state_of(hopper, index).computed += 1
    return Status.OK


@native
def compute_products(machine: Machine, hopper: Hopper, index: int, count: int) -> Status:
    """Up to the warp's `count`th, once the other three warps have issued them."""
    first, status = index & -GROUP_WARPS, Status.OK
    while status == Status.OK and state_of(hopper, index).computed < count:
        for other in range(first, first + GROUP_WARPS):
            if state_of(hopper, other).issued < count:
                return Status.BLOCKED
        status = compute_next(machine, hopper, first)
    return status


@native
def take_accumulator(machine: Machine, hopper: Hopper, warp: Warp, step: Step, adds: int) -> int:
    """The accumulator in flight whose tickets the registers hold, or a new one with their values. NONE for a fault."""
    index = warp.first_thread // LANES
    state, number = state_of(hopper, index), ticket_accumulator(load32(warp.registers + step.sums[0]))
    accumulator, stray = accumulator_of(state, number), 0
    continues = state.in_flight >> number & 1 != 0 and accumulator.count == step.count
    for register in range(step.count):
        value = load32(warp.registers + step.sums[register])
        continues &= value == ticket(number, accumulator.version, register)
        stray = value if is_ticket(value) else stray
    if continues:
        return number
    if stray and adds:
        machine.other_pc = accumulator_of(state, ticket_accumulator(stray)).pc
        fail(hopper, Fault.SUMS_IN_FLIGHT.value, 0)
        return NONE
    number = lowest_lane(~state.in_flight)
    if number == MAX_ACCUMULATORS:
        fail(hopper, Fault.LIMIT.value, MAX_ACCUMULATORS)
        return NONE
    state.in_flight |= 1 << number
    for register in range(step.count if adds else 0):
        copy_register(sums_of(hopper, index, number) + register * SLOT_BYTES, warp.registers + step.sums[register])
    return number


@native
def issue_product(machine: Machine, hopper: Hopper, warp: Warp, op: Op, step: Step, pc: int, lanes: int) -> Status:
    index = warp.first_thread // LANES
    state = state_of(hopper, index)
    if lanes != ALL_LANES or index | GROUP_WARPS - 1 >= machine.warp_count:
        return fail(hopper, Fault.PARTIAL_WARPGROUP.value, 0)
    status = compute_products(machine, hopper, index, state.issued - QUEUE + 1)  # make room
    if status != Status.OK:
        return status
    product = product_of(state, state.issued % QUEUE)
    product.pc, product.adds, product.b = pc, word(warp, op, 1, 0) & 1, long_word(warp, op, 2, 0)
    product.a = 0 if step.a_in_registers else long_word(warp, op, 3, 0)
    for lane in range(LANES):
        differs = word(warp, op, 1, 0) >> lane & 1 != product.adds or long_word(warp, op, 2, lane) != product.b
        if differs or (not step.a_in_registers and long_word(warp, op, 3, lane) != product.a):
            hopper.fault_thread, machine.other_pc = warp.first_thread + lane, pc
            return fail(hopper, Fault.WARPS_DISAGREE.value, 0)
    status = check_operand(machine, hopper, product.b, step.b_transposed, step.tiles)
    if status == Status.OK and not step.a_in_registers:
        status = check_operand(machine, hopper, product.a, step.a_transposed, 8)
    if status == Status.OK:
        status = notify(machine, warp, pc, lanes, Notice.PRODUCT_ISSUED.value)
    if status != Status.OK:
        return status
    product.accumulator = take_accumulator(machine, hopper, warp, step, product.adds)
    if product.accumulator == NONE:
        return Status.HOPPER_FAULT
    accumulator = accumulator_of(state, product.accumulator)
    accumulator.last, accumulator.pc, accumulator.count = state.issued, pc, step.count
    accumulator.version = accumulator.version % VERSIONS + 1
    for register in range(step.count):
        fill_register(warp.registers + step.sums[register], ticket(product.accumulator, accumulator.version, register))
    state.issued += 1
    if machine.counters:  # a pass for each core matrix; the four warps share B
        passes = (0 if step.a_in_registers else 4) + (0 if index % GROUP_WARPS else 2 * step.tiles)
        counters_at(machine.counters, pc).wavefronts += passes
        counters_at(machine.counters, pc).ideal_wavefronts += passes
    return Status.OK


@native
def exchange_tickets(hopper: Hopper, warp: Warp, finished: int) -> None:
    index = warp.first_thread // LANES
    for position in range(hopper.watched_count):
        register = warp.registers + load32(hopper.watched + 4 * position)
        value = load32(register)
        number = ticket_accumulator(value)
        if not (is_ticket(value) and finished >> number & 1):
            continue
        if value == ticket(number, accumulator_of(state_of(hopper, index), number).version, ticket_index(value)):
            copy_register(register, sums_of(hopper, index, number) + ticket_index(value) * SLOT_BYTES)
        else:
            fill_register(register, ticket(number, 0, 0))


@native
def wait_for_products(machine: Machine, hopper: Hopper, warp: Warp, pc: int, groups_left: int) -> Status:
    index, finished = warp.first_thread // LANES, 0
    state = state_of(hopper, index)
    count = state.group_ends[(state.groups - groups_left - 1) % QUEUE] if state.groups > groups_left else 0
    if count <= state.awaited:
        return Status.OK
    status = compute_products(machine, hopper, index, count)
    if status != Status.OK:
        return status
    state.awaited, state.has_waited = count, 1
    for number in range(MAX_ACCUMULATORS):
        finished |= int(accumulator_of(state, number).last < count) << number
    if finished & state.in_flight:
        exchange_tickets(hopper, warp, finished & state.in_flight)
        state.in_flight &= ~finished
    return notify(machine, warp, pc, count, Notice.PRODUCTS_AWAITED.value)
