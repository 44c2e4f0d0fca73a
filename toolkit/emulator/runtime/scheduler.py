"""Runs blocks: each warp in turn until it exits or waits, and in a warp the lanes that are furthest behind.

All state is in the `Machine`, so `advance` can return to Python (for Ctrl-C, or to print) and carry on later.
"""

from toolkit.emulator.layout import (
    ALL_LANES,
    BARRIERS,
    CTAID,
    DYNAMIC_SHARED_SIZE,
    LANES,
    LAUNCH_REGISTERS,
    NCTAID,
    NONE,
    NTID,
    SLOT_BYTES,
    TID,
    WARPID,
    Event,
    Kind,
    Status,
)
from toolkit.emulator.runtime.addressing import accessing_lanes, resolve
from toolkit.emulator.runtime.counting import count_access
from toolkit.emulator.runtime.ordering import (
    note_barrier,
    note_commit,
    note_fence,
    note_new_block,
    note_wait,
    note_warp_barrier,
)
from toolkit.emulator.runtime.primitives import (
    WARPS,
    Machine,
    Op,
    Warp,
    address_of,
    call_check_access,
    call_check_lanes,
    call_handler,
    call_hopper,
    counters_at,
    lane_count,
    load32,
    load64,
    lowest_lane,
    machine_at,
    native,
    op_at,
    sanitizer_at,
    store32,
    store64,
    take_ticket,
    warp_at,
)

END = 2**31 - 1
POLLS_PER_TURN = 64
MAX_IDLE_ROUNDS = 10_000
CONSTANTS_START = len(LAUNCH_REGISTERS) * SLOT_BYTES


@native
def warp_of(machine: Machine, index: int) -> Warp:
    return warp_at(address_of(machine) + WARPS, index)


@native
def thread_count(machine: Machine) -> int:
    return machine.block[0] * machine.block[1] * machine.block[2]


@native
def fill_register(warp: Warp, slot: int, value: int) -> None:
    register = warp.registers + slot * SLOT_BYTES
    for lane in range(LANES):
        store32(register + 4 * lane, value)


@native
def set_up_warps(machine: Machine) -> None:
    """Fill the registers that are the same for every block."""
    threads = thread_count(machine)
    machine.warp_count = (threads + LANES - 1) // LANES
    for index in range(machine.warp_count):
        warp = warp_of(machine, index)
        warp.registers = machine.registers + index * machine.register_bytes
        warp.first_thread = index * LANES
        warp.present = (1 << min(LANES, threads - warp.first_thread)) - 1
        for offset in range(0, machine.constant_bytes, 8):
            store64(warp.registers + CONSTANTS_START + offset, load64(machine.constants + offset))
        fill_register(warp, WARPID, index)
        fill_register(warp, DYNAMIC_SHARED_SIZE, machine.dynamic_shared)
        stride = 1
        for axis in range(3):
            fill_register(warp, NTID + axis, machine.block[axis])
            fill_register(warp, NCTAID + axis, machine.grid[axis])
            for lane in range(LANES):
                coordinate = (warp.first_thread + lane) // stride % machine.block[axis]
                store32(warp.registers + (TID + axis) * SLOT_BYTES + 4 * lane, coordinate)
            stride *= machine.block[axis]


@native
def park(warp: Warp, lanes: int, pc: int) -> None:
    for lane in range(LANES):
        warp.pcs[lane] = pc if lanes >> lane & 1 else warp.pcs[lane]


@native
def lanes_at(warp: Warp, pc: int) -> int:
    lanes = 0
    for lane in range(LANES):
        lanes |= int(warp.pcs[lane] == pc) << lane
    return lanes


@native
def lowest_pc(warp: Warp, lanes: int) -> int:
    pc = END
    while lanes:
        pc = min(pc, warp.pcs[lowest_lane(lanes)])
        lanes &= ~lanes_at(warp, warp.pcs[lowest_lane(lanes)])
    return pc


@native
def tell_hopper(machine: Machine, warp: Warp, pc: int, detail: int, event: int) -> Status:
    if not machine.hopper:
        return Status.OK
    return call_hopper(machine.run_hopper, machine, warp, op_at(machine.ops, pc), pc, detail, event)


@native
def start_block(machine: Machine) -> None:
    machine.block_is_running, machine.barrier_pc, machine.idle_rounds = 1, NONE, 0
    for barrier in range(BARRIERS):
        machine.arrivals[barrier] = 0
    row, x = divmod(machine.block_index, machine.grid[0])
    z, y = divmod(row, machine.grid[1])
    for index in range(machine.warp_count):
        warp = warp_of(machine, index)
        warp.alive, warp.polls = warp.present, 0
        park(warp, ALL_LANES, 0)
        fill_register(warp, CTAID, x)
        fill_register(warp, CTAID + 1, y)
        fill_register(warp, CTAID + 2, z)
    machine.fuel -= machine.warp_count * machine.op_count
    if machine.sanitizer:
        note_new_block(sanitizer_at(machine.sanitizer, 0), thread_count(machine))
    tell_hopper(machine, warp_of(machine, 0), 0, 0, Event.BLOCK_STARTS.value)


@native
def missing_members(warp: Warp, op: Op, lanes: int, arrived: int) -> int:
    members = 0
    for lane in range(LANES):
        members |= load32(warp.registers + op.members + 4 * lane) if lanes >> lane & 1 else 0
    return members & warp.alive & ~arrived


@native
def access_memory(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    accessing = accessing_lanes(warp, op, lanes)
    status = resolve(machine, warp, op, accessing)
    if status == Status.OK and machine.counters:
        count_access(machine, warp, op, accessing, counters_at(machine.counters, pc))
        if machine.sanitizer:
            status = call_check_access(
                sanitizer_at(machine.sanitizer, 0).check_access, machine, warp, op, pc, accessing
            )
    if status == Status.OK:
        call_handler(op.handler, op, warp.registers, lanes, machine)
    return status


@native
def open_barrier(machine: Machine, barrier: int) -> None:
    machine.arrivals[barrier] = machine.idle_rounds = 0
    tell_hopper(machine, warp_of(machine, 0), 0, barrier, Event.BARRIER_OPENS.value)
    for index in range(machine.warp_count):
        if warp_of(machine, index).barrier == barrier:
            warp_of(machine, index).at_barrier = 0


@native
def arrive_at_barrier(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    first = warp.registers + 4 * lowest_lane(lanes)
    barrier = load32(first + op.operands[0]) % BARRIERS
    machine.expected[barrier] = load32(first + op.operands[1])
    machine.arrivals[barrier] += lane_count(lanes)
    if op.kind == Kind.BARRIER:
        warp.barrier = barrier
        warp.at_barrier |= lanes
    status = tell_hopper(machine, warp, pc, lanes, Event.LANES_MEET.value)
    if op.is_named and machine.expected[barrier]:
        if machine.arrivals[barrier] >= machine.expected[barrier]:
            open_barrier(machine, barrier)
            machine.someone_polls = 1  # warps that have had their turn may go on
        return status
    machine.votes += lane_count(lanes & load32(warp.registers + op.operands[2]))
    machine.voters += lane_count(lanes)
    if machine.sanitizer and not machine.expected[barrier] and barrier == 0:
        if machine.barrier_pc != NONE and machine.barrier_pc != pc:
            machine.other_pc = machine.barrier_pc
            return Status.BARRIER_MISSED
        machine.barrier_pc = pc
    return status


@native
def control(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    """Ops that are neither arithmetic, memory accesses nor branches."""
    machine.stop_lanes, machine.stop_thread = lanes, warp.first_thread + lowest_lane(lanes)
    if op.kind == Kind.EXIT:
        warp.alive &= ~lanes
        warp.stalled = 0  # these lanes may be the ones that they were waiting for
    elif op.kind == Kind.BARRIER or op.kind == Kind.BARRIER_ARRIVE:
        return arrive_at_barrier(machine, warp, op, pc, lanes)
    elif op.kind == Kind.TRAP:
        return Status.TRAPPED
    elif op.kind == Kind.PRINT:
        return Status.PRINTING
    elif machine.sanitizer:
        sanitizer = sanitizer_at(machine.sanitizer, 0)
        if op.kind == Kind.WARP_BARRIER:
            note_warp_barrier(sanitizer, warp, op, lanes)
            tell_hopper(machine, warp, pc, lanes, Event.LANES_MEET.value)
        elif op.kind == Kind.COMMIT_COPIES:
            note_commit(sanitizer, warp, lanes)
        else:
            note_wait(sanitizer, warp, lanes, op.target)
    return Status.OK


@native
def compute(machine: Machine, registers: int, lanes: int, first: int, end: int) -> None:
    ops = machine.ops
    for pc in range(first, end):
        call_handler(op_at(ops, pc).handler, op_at(ops, pc), registers, lanes, machine)
    for pc in range(first, end if machine.counters else first):
        counters_at(machine.counters, pc).executions += 1
        counters_at(machine.counters, pc).lanes += lane_count(lanes)


@native
def sanitize_op(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int, active: int) -> Status:
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    if op.fences and active:
        note_fence(sanitizer, warp)
    if op.is_observed and active and tell_hopper(machine, warp, pc, active, Event.BEFORE_OP.value) != Status.OK:
        return Status.HOPPER_FAULT
    if op.members != NONE or machine.has_marks:
        return call_check_lanes(sanitizer.check_lanes, machine, warp, op, pc, lanes, active)
    return Status.OK


@native
def run_lanes(machine: Machine, warp: Warp, lanes: int, pc: int, next_parked: int) -> Status:
    """Run lanes that are together until they split, wait, exit, or catch up with the lanes at `next_parked`."""
    ops, registers, counters = machine.ops, warp.registers, machine.counters
    is_diverged, has_marks, status = lanes != warp.alive, machine.has_marks, Status.OK
    while pc < next_parked:
        op = op_at(ops, pc)
        if op.run and not has_marks:
            end = min(pc + op.run, next_parked)
            compute(machine, registers, lanes, pc, end)
            pc = end
            continue
        if is_diverged and op.members != NONE:
            lanes |= warp.stalled & lanes_at(warp, pc)
            warp.stalled &= ~lanes
            if missing_members(warp, op, lanes, lanes):
                warp.stalled |= lanes
                break
        active = lanes & (load32(registers + op.guard) ^ op.guard_flip)
        if counters:
            counters_at(counters, pc).executions += 1
            counters_at(counters, pc).lanes += lane_count(lanes if op.kind == Kind.BRANCH else active)
        pc += 1
        if counters and machine.sanitizer:
            status, has_marks = sanitize_op(machine, warp, op, pc - 1, lanes, active), machine.has_marks
            if status != Status.OK:
                break
        if not active:
            continue
        if op.kind == Kind.COMPUTE:
            call_handler(op.handler, op, registers, active, machine)
        elif op.kind == Kind.MEMORY:
            status = access_memory(machine, warp, op, pc - 1, active)
            if status != Status.OK:
                break
        elif op.kind == Kind.BRANCH or op.kind == Kind.POLL:
            if active != lanes:
                park(warp, active, op.target)
                lanes &= ~active
                break
            machine.fuel -= max(pc - op.target, 0)
            pc = op.target
            if op.kind == Kind.POLL:
                warp.polls += 1
                if warp.polls % POLLS_PER_TURN == 0:
                    warp.resting, machine.idle_rounds = warp.resting | lanes, 0  # it may wait for another block
                    break
            if machine.fuel < 0:
                break
        elif op.kind == Kind.HOPPER:
            status = tell_hopper(machine, warp, pc - 1, active, Event.OP.value)
            if status == Status.WAITING or status == Status.BLOCKED:
                pc, status = pc - (status == Status.BLOCKED), Status.OK
                warp.resting |= lanes
                break
            if status != Status.OK:
                break
        else:
            status = control(machine, warp, op, pc - 1, active)
            if status != Status.OK or op.kind == Kind.EXIT or op.kind == Kind.BARRIER:
                break
    machine.stop_pc = pc - 1
    park(warp, lanes, pc)
    return status


@native
def release_warp_barriers(machine: Machine, warp: Warp) -> Status:
    """Nothing else can run. Lanes may meet at different warp barriers, but at no other warp-wide instruction."""
    arrived = released = 0
    for lane in range(LANES):
        if warp.stalled >> lane & 1 and op_at(machine.ops, warp.pcs[lane]).kind == Kind.WARP_BARRIER:
            arrived |= 1 << lane
    for lane in range(LANES):
        op = op_at(machine.ops, warp.pcs[lane])
        if arrived >> lane & 1 and not missing_members(warp, op, 1 << lane, arrived):
            control(machine, warp, op, warp.pcs[lane], 1 << lane)
            warp.pcs[lane] += 1
            released |= 1 << lane
    if released:
        warp.stalled &= ~released
        return Status.OK
    machine.stop_pc = lowest_pc(warp, warp.stalled)
    lanes = warp.stalled & lanes_at(warp, machine.stop_pc)
    machine.stop_thread = warp.first_thread + lowest_lane(lanes)
    machine.stop_lanes = missing_members(warp, op_at(machine.ops, machine.stop_pc), lanes, lanes)
    return Status.WARP_DEADLOCK


@native
def run_warp(machine: Machine, warp: Warp) -> Status:
    status = Status.OK
    while status == Status.OK:
        ready = warp.alive & ~(warp.at_barrier | warp.stalled | warp.resting)
        if ready:
            if machine.fuel < 0:
                return Status.PAUSED
            pc = lowest_pc(warp, ready)
            lanes = lanes_at(warp, pc) & ready
            status = run_lanes(machine, warp, lanes, pc, lowest_pc(warp, ready & ~lanes))
        elif warp.resting:
            warp.resting, machine.someone_polls = 0, 1
            break
        elif warp.stalled:
            status = release_warp_barriers(machine, warp)
        else:
            break
    return status


@native
def release_barriers(machine: Machine) -> Status:
    """Every warp has had its turn. Open the barriers that are full, or end the block."""
    alive = full = 0
    for index in range(machine.warp_count):
        alive += lane_count(warp_of(machine, index).alive)
    if not alive:
        machine.block_is_running = 0
        return tell_hopper(machine, warp_of(machine, 0), 0, 0, Event.BLOCK_ENDS.value)
    for index in range(machine.warp_count):
        warp = warp_of(machine, index)
        if warp.at_barrier:
            machine.stop_pc = warp.pcs[lowest_lane(warp.at_barrier)] - 1
            machine.stop_thread = warp.first_thread + lowest_lane(warp.at_barrier)
    for barrier in range(BARRIERS):
        if machine.arrivals[barrier] >= (machine.expected[barrier] or alive):
            open_barrier(machine, barrier)
            full = 1
    if not full:
        machine.idle_rounds += 1
        if machine.idle_rounds > MAX_IDLE_ROUNDS:
            return Status.ENDLESS_WAIT
        return Status.OK if machine.someone_polls else Status.BARRIER_DEADLOCK
    machine.vote_result[0], machine.vote_result[1] = machine.votes, machine.voters
    machine.votes = machine.voters = 0
    if machine.sanitizer:
        note_barrier(sanitizer_at(machine.sanitizer, 0))
        if machine.barrier_pc != NONE and alive < thread_count(machine):
            machine.stop_lanes, machine.other_pc = alive, NONE
            return Status.BARRIER_MISSED
        machine.barrier_pc = NONE
    return Status.OK


@native
def advance(address: int) -> int:
    """Run until no block is left, the fuel is spent, or a thread faults or prints. Returns a Status."""
    machine = machine_at(address, 0)
    if not machine.warp_count:
        set_up_warps(machine)
    status = Status.OK
    while status == Status.OK:
        if not machine.block_is_running:
            machine.block_index = take_ticket(machine.next_block)
            if machine.block_index >= machine.grid[0] * machine.grid[1] * machine.grid[2]:
                break
            start_block(machine)
        elif machine.current_warp < machine.warp_count:
            status = run_warp(machine, warp_of(machine, machine.current_warp))
            machine.current_warp += status == Status.OK
        else:
            status = release_barriers(machine)
            machine.current_warp = machine.someone_polls = 0
    return status.value
