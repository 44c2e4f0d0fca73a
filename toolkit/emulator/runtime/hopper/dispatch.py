"""The scheduler's way in: the start and end of a block, and each op of kind HOPPER."""

from toolkit.emulator.hopper.layout import GROUP_WARPS, QUEUE, Action, Fault, Notice
from toolkit.emulator.layout import ALL_LANES, LANES, NONE, Event, Status
from toolkit.emulator.runtime.hopper.copies import finish_stores, issue_copy
from toolkit.emulator.runtime.hopper.mbarriers import find_mbarrier, use_mbarriers
from toolkit.emulator.runtime.hopper.products import issue_product, wait_for_products
from toolkit.emulator.runtime.hopper.records import (
    Hopper,
    Step,
    fail,
    fill_register,
    hopper_at,
    long_word,
    notify,
    state_of,
    step_at,
    warp_of,
)
from toolkit.emulator.runtime.primitives import Machine, Op, Warp, counters_at, lane_count, load32, lowest_lane, native


@native
def start_block(machine: Machine, hopper: Hopper) -> None:
    hopper.load_count = hopper.store_count = hopper.mbarrier_count = hopper.serial = 0
    hopper.repeated_wait_pc = NONE
    for index in range(machine.warp_count):
        state = state_of(hopper, index)
        state.issued = state.computed = state.awaited = state.groups = state.in_flight = state.fences = 0
        state.registers, state.wait_pc, state.idle_wait_pc = hopper.launch_registers, NONE, NONE
        hopper.spare_registers[index % GROUP_WARPS] = 0
        for position in range(hopper.watched_count):  # no ticket may be left over
            fill_register(warp_of(machine, index).registers + load32(hopper.watched + 4 * position), ALL_LANES)


@native
def set_registers(hopper: Hopper, index: int, step: Step) -> Status:
    """A warp draws on what the warps of its own scheduler, every fourth, have given up."""
    state = state_of(hopper, index)
    more = step.count - state.registers
    if not hopper.launch_registers:  # the assembler ignores the instruction too
        return Status.OK
    if more and (more > 0) != (step.action == Action.GROW_REGISTERS):
        return fail(hopper, Fault.BAD_REGISTER_COUNT.value, state.registers)
    if more > hopper.spare_registers[index % GROUP_WARPS]:
        return Status.BLOCKED
    hopper.spare_registers[index % GROUP_WARPS] -= more
    state.registers = step.count
    return Status.OK


@native
def use_copies(machine: Machine, hopper: Hopper, warp: Warp, op: Op, step: Step, pc: int, lanes: int) -> Status:
    status = Status.OK
    while lanes and status == Status.OK:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        machine.stop_thread = hopper.fault_thread = warp.first_thread + lane
        if step.action == Action.LOAD:
            status = find_mbarrier(machine, hopper, long_word(warp, op, 3, lane))
        if step.action == Action.COMMIT_STORES:
            hopper.store_groups[warp.first_thread + lane] += 1
        elif status == Status.OK:
            status = issue_copy(machine, hopper, warp, op, step, pc, lane)
    return status


@native
def run_step(machine: Machine, hopper: Hopper, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    step, index = step_at(hopper.steps, op.target), warp.first_thread // LANES
    state, action = state_of(hopper, index), step.action
    if action <= Action.TRY_WAIT:
        return use_mbarriers(machine, hopper, warp, op, step, pc, lanes)
    if action <= Action.COMMIT_STORES:
        return use_copies(machine, hopper, warp, op, step, pc, lanes)
    if action <= Action.WAIT_STORES:
        finish_stores(machine, hopper, warp, lanes, step.count, int(action == Action.WAIT_READS))
    elif action == Action.MULTIPLY:
        return issue_product(machine, hopper, warp, op, step, pc, lanes)
    elif action == Action.FENCE_PRODUCTS:
        state.fences, state.has_waited = state.fences + 1, 0
    elif action == Action.COMMIT_PRODUCTS:
        state.group_ends[state.groups % QUEUE] = state.issued
        state.groups += 1
    elif action == Action.WAIT_PRODUCTS:
        return wait_for_products(machine, hopper, warp, pc, step.count)
    elif action != Action.FENCE_PROXY:
        return set_registers(hopper, index, step)
    elif step.count:
        return notify(machine, warp, pc, lanes, Notice.PROXY_FENCED.value)
    return Status.OK


@native
def run(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int, event: int) -> Status:
    hopper = hopper_at(machine.hopper, 0)
    if event != Event.OP:
        if event == Event.BLOCK_STARTS:
            start_block(machine, hopper)
        status = notify(machine, warp, pc, lanes, event)
        for index in range(machine.warp_count if event == Event.BLOCK_ENDS and status == Status.OK else 0):
            finish_stores(machine, hopper, warp_of(machine, index), ALL_LANES, -1, 0)
        return status
    hopper.fault_pc = pc
    machine.stop_thread = hopper.fault_thread = warp.first_thread + lowest_lane(lanes)
    state = state_of(hopper, warp.first_thread // LANES)
    state.wait_pc = NONE
    status = run_step(machine, hopper, warp, op, pc, lanes)
    if status == Status.BLOCKED:
        state.wait_pc, state.wait_thread, state.wait_mbarrier = pc, hopper.fault_thread, NONE
        if machine.counters:  # it is counted when it runs
            counters_at(machine.counters, pc).executions -= 1
            counters_at(machine.counters, pc).lanes -= lane_count(lanes)
    elif status == Status.OK and op.members != NONE:
        machine.idle_rounds = 0
    return status
