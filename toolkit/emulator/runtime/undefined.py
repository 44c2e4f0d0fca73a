"""Follows the undefined values that shuffles fetch from absent lanes, until they are discarded or used.

Fetching one is no fault: a reduction over part of a warp does, in lanes whose sums it never looks at. So each lane
of each register, and each granule of shared and local memory, has a mark: 0, or the shuffle that its value stems
from. A marked value is a fault once it reaches global memory, an atomic, an array's index or a barrier.

A lane that branches on a marked value is *astray* until the two paths rejoin. Whatever either path sets is then marked.
"""

from toolkit.emulator.layout import (
    ALL_LANES,
    LANES,
    MARK_SHIFTS,
    NONE,
    SMALLEST_SLOT,
    Absence,
    Access,
    Kind,
    Rule,
    Space,
    Status,
)
from toolkit.emulator.runtime.addressing import accessing_lanes, lane_address, region_of, resolve
from toolkit.emulator.runtime.ordering import LANE_SHIFT
from toolkit.emulator.runtime.primitives import (
    SPARE,
    Dataflow,
    Machine,
    Marks,
    Op,
    Warp,
    address_of,
    call_handler,
    dataflow_at,
    load8,
    load32,
    load64,
    lowest_lane,
    marks_at,
    native,
    op_at,
    sanitizer_at,
    store64,
)

PC_SHIFT, THREAD_SHIFT, SOURCE_SHIFT = MARK_SHIFTS


@native
def marks_of(machine: Machine, warp: Warp, slot: int) -> Marks:
    index = (warp.registers + slot - machine.registers) // SMALLEST_SLOT
    return marks_at(sanitizer_at(machine.sanitizer, 0).register_marks, index)


@native
def mark_of(machine: Machine, warp: Warp, slot: int, lane: int) -> int:
    marks = marks_of(machine, warp, slot)
    return marks.origins[lane] if marks.lanes >> lane & 1 else 0


@native
def marked_lanes(machine: Machine, warp: Warp, op: Op, operands: int) -> int:
    lanes = 0
    while operands:
        lanes |= marks_of(machine, warp, op.operands[lowest_lane(operands)]).lanes
        operands &= operands - 1
    return lanes


@native
def first_mark(machine: Machine, warp: Warp, op: Op, operands: int, lane: int) -> int:
    mark = 0
    while operands and not mark:
        mark = mark_of(machine, warp, op.operands[lowest_lane(operands)], lane)
        operands &= operands - 1
    return mark


@native
def set_marks(machine: Machine, warp: Warp, op: Op, operands: int, lanes: int, marked: int) -> None:
    """In `lanes`, the operands become defined, except that the `marked` ones take the sanitizer's `new_marks`."""
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    while operands:
        marks = marks_of(machine, warp, op.operands[lowest_lane(operands)])
        operands &= operands - 1
        marks.lanes = marks.lanes & ~lanes | marked
        rest = marked
        while rest:
            marks.origins[lowest_lane(rest)] = sanitizer.new_marks[lowest_lane(rest)]
            rest &= rest - 1


@native
def blame(machine: Machine, warp: Warp, lane: int, mark: int) -> None:
    machine.stop_thread, machine.stop_mark = warp.first_thread + lane, mark


@native
def is_decisive(machine: Machine, warp: Warp, flow: Dataflow, slot: int, lane: int) -> bool:
    """Whether this operand alone gives the result: a defined zero in an `and` or a product, or true in an `or`."""
    bits = 0
    if flow.width == 0:
        bits = load32(warp.registers + slot) >> lane & 1
    for byte in range(flow.width):
        bits |= load8(warp.registers + slot + lane * flow.width + byte)
    return (bits != 0) == (flow.rule == Rule.OR) and not mark_of(machine, warp, slot, lane)


@native
def result_mark(machine: Machine, warp: Warp, op: Op, flow: Dataflow, lane: int) -> int:
    if flow.rule == Rule.SELECT:
        chosen = 1 if load32(warp.registers + op.operands[3]) >> lane & 1 else 2
        return first_mark(machine, warp, op, 1 << chosen | 1 << 3, lane)
    if flow.rule == Rule.AND or flow.rule == Rule.OR:
        for operand in range(1, 3):
            if is_decisive(machine, warp, flow, op.operands[operand], lane):
                return 0
    if flow.rule == Rule.WARP_WIDE:
        members = load32(warp.registers + op.members + 4 * lane) if op.members != NONE else ALL_LANES
        marked = marked_lanes(machine, warp, op, flow.sources) & members & warp.alive
        return first_mark(machine, warp, op, flow.sources, lowest_lane(marked)) if marked else 0
    return first_mark(machine, warp, op, flow.sources, lane)


@native
def follow_arithmetic(machine: Machine, warp: Warp, op: Op, flow: Dataflow, lanes: int) -> None:
    sanitizer, marked = sanitizer_at(machine.sanitizer, 0), 0
    suspects = marked_lanes(machine, warp, op, flow.sources) & lanes
    if suspects and flow.rule == Rule.WARP_WIDE:
        suspects = lanes
    while suspects:
        lane = lowest_lane(suspects)
        suspects &= suspects - 1
        sanitizer.new_marks[lane] = result_mark(machine, warp, op, flow, lane)
        marked |= int(sanitizer.new_marks[lane] != 0) << lane
    set_marks(machine, warp, op, flow.results, lanes, marked)


@native
def absence(warp: Warp, op: Op, lane: int, source: int) -> int:
    members = load32(warp.registers + op.members + 4 * lane)
    if not warp.present >> source & 1:
        return Absence.NO_THREAD.value
    if not members >> source & 1:
        return Absence.OUTSIDE_MASK.value
    if not warp.alive >> source & 1:
        return Absence.EXITED.value
    return Absence.OTHER_MASK.value if load32(warp.registers + op.members + 4 * source) != members else 0


@native
def follow_shuffle(machine: Machine, warp: Warp, op: Op, flow: Dataflow, pc: int, lanes: int) -> None:
    sanitizer, marked = sanitizer_at(machine.sanitizer, 0), 0
    call_handler(op.handler, op, warp.registers, 0, machine)  # for no lane: it only leaves their sources in `spare`
    value = flow.sources & -flow.sources
    for lane in range(LANES):
        if lanes >> lane & 1:
            source = load32(address_of(machine) + SPARE + 4 * lane)
            mark = absence(warp, op, lane, source)
            if mark:
                mark |= pc << PC_SHIFT | warp.first_thread + lane << THREAD_SHIFT | source << SOURCE_SHIFT
            elif machine.has_marks:
                mark = first_mark(machine, warp, op, value, source)
                mark = mark or first_mark(machine, warp, op, flow.sources ^ value, lane)
            sanitizer.new_marks[lane] = mark
            marked |= int(mark != 0) << lane
    if marked or machine.has_marks:
        machine.has_marks = 1
        set_marks(machine, warp, op, flow.results & 1, lanes, marked)
        set_marks(machine, warp, op, flow.results & ~1, lanes, 0)  # whether the source was in range


@native
def follow_access(machine: Machine, warp: Warp, op: Op, flow: Dataflow, lanes: int, doubtful: int) -> Status:
    """`doubtful` lanes might not have made the access; the sanitizer's `new_marks` say why."""
    sanitizer, accessing = sanitizer_at(machine.sanitizer, 0), accessing_lanes(warp, op, lanes)
    is_valid, marked = resolve(machine, warp, op, accessing) == Status.OK, 0
    lost = marks_of(machine, warp, op.base).lanes & accessing
    while lost:
        lane = lowest_lane(lost)
        lost &= lost - 1
        # `sin` and its like index tables and local arrays, which have no shadow, within bounds for any value.
        if not is_valid or region_of(machine, lane_address(warp, op, lane)).shadow:
            blame(machine, warp, lane, mark_of(machine, warp, op.base, lane))
            return Status.UNDEFINED_ADDRESS
    if not is_valid:
        return Status.OK  # the access itself reports it
    while accessing:
        lane = lowest_lane(accessing)
        accessing &= accessing - 1
        mark = first_mark(machine, warp, op, flow.sources, lane) or mark_of(machine, warp, op.base, lane)
        offset = machine.hosts[lane] - sanitizer.block_memory
        is_private = 0 <= offset < sanitizer.block_memory_bytes
        if op.access != Access.READ and (op.access == Access.ATOMIC or not is_private):
            if mark:
                blame(machine, warp, lane, mark)
                return Status.UNDEFINED_VALUE
            if doubtful >> lane & 1:
                blame(machine, warp, lane, sanitizer.new_marks[lane])
                return Status.UNDEFINED_CONDITION
        stores = op.access == Access.WRITE or op.access == Access.ASYNC_WRITE
        if stores and doubtful >> lane & 1:
            mark = sanitizer.new_marks[lane]
        first, last = offset >> sanitizer.mark_granule, offset + op.size - 1 >> sanitizer.mark_granule
        for granule in range(first, last + 1 if is_private else first):
            if stores:
                store64(sanitizer.memory_marks + 8 * granule, mark)
            else:
                mark = mark or load64(sanitizer.memory_marks + 8 * granule)
        sanitizer.new_marks[lane] = mark
        marked |= int(mark != 0) << lane
    if marked and flow.rule == Rule.WARP_WIDE:
        for lane in range(LANES):
            sanitizer.new_marks[lane] = sanitizer.new_marks[lowest_lane(marked)]
        marked = lanes
    set_marks(machine, warp, op, flow.results, lanes, marked)
    return Status.OK


@native
def is_jump(op: Op) -> bool:
    return op.kind == Kind.BRANCH or op.kind == Kind.POLL


@native
def writes_global(op: Op) -> bool:
    return op.kind == Kind.MEMORY and op.space == Space.GLOBAL and op.access != Access.READ


@native
def first_global_write(machine: Machine, pc: int, end: int) -> int:
    """In the straight-line code from `pc`."""
    flows = sanitizer_at(machine.sanitizer, 0).flows
    while pc < end and not is_jump(op_at(machine.ops, pc)) and op_at(machine.ops, pc).kind != Kind.EXIT:
        if writes_global(op_at(machine.ops, pc)) and not dataflow_at(flows, pc).is_guarded:
            return pc
        pc += 1
    return NONE


@native
def go_astray(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int) -> Status:
    """The paths rejoin at the end of the shortest run of ops that holds both, and that no jump leaves."""
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    first, end, length = min(op.target, pc + 1), max(op.target, pc + 1), 0
    while length != end - first:
        length = end - first
        for index in range(first, end):
            if is_jump(op_at(machine.ops, index)):
                first, end = min(first, op_at(machine.ops, index).target), max(end, op_at(machine.ops, index).target)
    write = max(first_global_write(machine, pc + 1, end), first_global_write(machine, op.target, end))
    if write != NONE:  # a fault even if this value happens to skip it
        machine.other_pc, lane = write, lowest_lane(lanes)
        blame(machine, warp, lane, sanitizer.new_marks[lane])
        return Status.UNDEFINED_CONDITION
    astray = sanitizer.astray[warp.first_thread >> LANE_SHIFT]
    sanitizer.astray[warp.first_thread >> LANE_SHIFT] |= lanes
    for lane in range(LANES):
        thread, was_astray = warp.first_thread + lane, astray >> lane & 1
        if lanes >> lane & 1:
            sanitizer.astray_first[thread] = min(first, sanitizer.astray_first[thread]) if was_astray else first
            sanitizer.astray_end[thread] = max(end, sanitizer.astray_end[thread]) if was_astray else end
            sanitizer.astray_mark[thread] = sanitizer.new_marks[lane]
    return Status.OK


@native
def rejoin(machine: Machine, warp: Warp, pc: int, lanes: int) -> int:
    """Returns the lanes that are still astray, with their marks in the sanitizer's `new_marks`."""
    sanitizer, index = sanitizer_at(machine.sanitizer, 0), warp.first_thread >> LANE_SHIFT
    rest = lanes & sanitizer.astray[index]
    while rest:
        lane = lowest_lane(rest)
        rest &= rest - 1
        thread = warp.first_thread + lane
        sanitizer.new_marks[lane] = sanitizer.astray_mark[thread]
        if pc >= sanitizer.astray_end[thread]:
            sanitizer.astray[index] &= ~(1 << lane)
            for passed in range(sanitizer.astray_first[thread], sanitizer.astray_end[thread]):
                results = dataflow_at(sanitizer.flows, passed).results
                set_marks(machine, warp, op_at(machine.ops, passed), results, 1 << lane, 1 << lane)
    return lanes & sanitizer.astray[index]


@native
def follow_op(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int, active: int) -> Status:
    """Before an op runs, once some value is marked. Of `lanes`, the `active` ones pass its guard."""
    sanitizer = sanitizer_at(machine.sanitizer, 0)
    flow, guard = dataflow_at(sanitizer.flows, pc), marks_of(machine, warp, op.guard)
    astray, unsure, status = rejoin(machine, warp, pc, lanes), guard.lanes & lanes, Status.OK
    machine.other_pc = pc
    for lane in range(LANES if unsure else 0):
        sanitizer.new_marks[lane] = guard.origins[lane] if unsure >> lane & 1 else sanitizer.new_marks[lane]
    if is_jump(op):
        return go_astray(machine, warp, op, pc, unsure) if unsure else status
    if unsure and (writes_global(op) or (op.kind != Kind.MEMORY and op.kind != Kind.COMPUTE)):
        lane = lowest_lane(unsure)
        blame(machine, warp, lane, guard.origins[lane])
        return Status.UNDEFINED_CONDITION
    if op.kind == Kind.MEMORY:
        status = follow_access(machine, warp, op, flow, active, astray | unsure) if active else status
    elif flow.rule == Rule.SHUFFLE:
        follow_shuffle(machine, warp, op, flow, pc, active)
    elif op.kind == Kind.COMPUTE:
        follow_arithmetic(machine, warp, op, flow, active)
    elif marked_lanes(machine, warp, op, flow.sources) & active:
        lane = lowest_lane(marked_lanes(machine, warp, op, flow.sources) & active)
        blame(machine, warp, lane, first_mark(machine, warp, op, flow.sources, lane))
        return Status.UNDEFINED_VALUE
    else:
        set_marks(machine, warp, op, flow.results, active, 0)
    if unsure:
        for lane in range(LANES):
            sanitizer.new_marks[lane] = guard.origins[lane]
        set_marks(machine, warp, op, flow.results, unsure, unsure)
    return status


@native
def check_lanes(machine: Machine, warp: Warp, op: Op, pc: int, lanes: int, active: int) -> Status:
    """Before a warp-wide op runs, or any op once some value is marked."""
    outsiders, is_whole = 0, active == ALL_LANES
    for lane in range(LANES if op.members != NONE else 0):
        members = load32(warp.registers + op.members + 4 * lane)
        outsiders |= ~members & active & 1 << lane
        is_whole &= members == ALL_LANES
    if outsiders:
        machine.stop_thread = warp.first_thread + lowest_lane(outsiders)
        machine.stop_lanes = load32(warp.registers + op.members + 4 * lowest_lane(outsiders))
        return Status.NOT_A_MEMBER
    flows = sanitizer_at(machine.sanitizer, 0).flows
    if machine.has_marks:
        return follow_op(machine, warp, op, pc, lanes, active)
    if flows and op.members != NONE and not is_whole and dataflow_at(flows, pc).rule == Rule.SHUFFLE:
        follow_shuffle(machine, warp, op, dataflow_at(flows, pc), pc, active)
    return Status.OK
