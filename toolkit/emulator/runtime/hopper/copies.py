"""TMA copies. A load lands only once a thread waits for its mbarrier, and a store leaves only at its own wait."""

from toolkit.emulator.hopper.layout import CHUNK, COPY, ELEMENT_BYTES, MAX_COPIES, TENSOR_MAP, Action, Fault, Notice
from toolkit.emulator.layout import NONE, Space, Status
from toolkit.emulator.runtime.addressing import region_of
from toolkit.emulator.runtime.hopper.geometry import box_chunk, element_bytes, first_byte, line_bytes, row_offset
from toolkit.emulator.runtime.hopper.records import (
    Copy,
    Hopper,
    Step,
    copy_at,
    copy_chunk,
    copy_register,
    fail,
    fill_register,
    long_word,
    map_of,
    mbarrier_of,
    notify,
    word,
)
from toolkit.emulator.runtime.primitives import Machine, Op, Warp, counters_at, load8, load64, native, store8, store64

COPY_BYTES, MAP_BYTES, ELEMENT_TYPES = COPY.itemsize, TENSOR_MAP.itemsize, len(ELEMENT_BYTES)
MAP_ALIGNMENT, BOX_ALIGNMENT, MAX_BOX = 64, 128, 256
SECTOR_SHIFT, WAVEFRONT_BYTES = 5, 128


@native
def check_range(machine: Machine, hopper: Hopper, address: int, size: int, alignment: int, is_shared: int) -> Status:
    region = region_of(machine, address)
    machine.stop_address = address
    if (region.space == Space.SHARED) != (is_shared != 0) or region.space == Space.LOCAL:
        return fail(hopper, Fault.NOT_SHARED.value, is_shared)
    if not region.start <= address <= region.start + region.size - size:
        machine.stop_address = max(address, region.start + region.size) if address >= region.start else address
        return Status.OUT_OF_BOUNDS
    return fail(hopper, Fault.MISALIGNED.value, alignment) if address & (alignment - 1) else Status.OK


@native
def host_of(machine: Machine, address: int) -> int:
    region = region_of(machine, address)
    return region.host + address - region.start


@native
def check_box(hopper: Hopper, copy: Copy, step: Step) -> Status:
    tensor = map_of(copy, 0)
    is_valid = tensor.rank + 1 == step.count and tensor.elemtype < ELEMENT_TYPES and tensor.swizzle_mode < 4
    for axis in range(step.count):
        is_valid &= 0 < tensor.box_dim[axis] <= MAX_BOX and tensor.element_stride[axis] == 1
        is_valid &= axis == 0 or tensor.global_stride[axis - 1] & (CHUNK - 1 | -(2**63)) == 0
    if not is_valid or tensor.interleave_layout or tensor.fill_mode:
        return fail(hopper, Fault.BAD_TENSOR_MAP.value, step.count)
    row_bytes = tensor.box_dim[0] * element_bytes(copy)
    if row_bytes % CHUNK or (tensor.swizzle_mode and row_bytes != CHUNK << tensor.swizzle_mode):
        return fail(hopper, Fault.BAD_SIZE.value, row_bytes)
    for axis in range(step.count):
        if (axis == 0 and first_byte(copy) % CHUNK) or (copy.coordinates[axis] < 0 and step.action == Action.STORE):
            return fail(hopper, Fault.BAD_COORDINATES.value, copy.coordinates[axis])
    return Status.OK


@native
def describe_copy(machine: Machine, hopper: Hopper, warp: Warp, op: Op, step: Step, lane: int, record: int) -> Status:
    """Fill the COPY at the address `record`. A plain bulk copy is a box of one row."""
    copy, address = copy_at(record, 0), long_word(warp, op, 2, lane)
    tensor = map_of(copy, 0)
    if step.count:
        status = check_range(machine, hopper, address, MAP_BYTES, MAP_ALIGNMENT, 0)
        if status != Status.OK:
            return status
        copy_register(record, host_of(machine, address))
        for axis in range(step.count):
            copy.coordinates[axis] = word(warp, op, 4 + axis, lane) << 32 >> 32
        if check_box(hopper, copy, step) != Status.OK:
            return Status.HOPPER_FAULT
    else:
        fill_register(record, 0)
        size = tensor.global_dim[0] = tensor.box_dim[0] = word(warp, op, 4, lane)
        tensor.global_address, copy.coordinates[0] = address, 0
        if size % CHUNK:
            return fail(hopper, Fault.BAD_SIZE.value, size)
    copy.rows, copy.row_bytes, reach = 1, tensor.box_dim[0] * element_bytes(copy), line_bytes(copy)
    for axis in range(1, step.count):
        copy.rows *= tensor.box_dim[axis]
        reach += (tensor.global_dim[axis] - 1) * tensor.global_stride[axis - 1]
    status, shared = check_range(machine, hopper, tensor.global_address, reach, CHUNK, 0), long_word(warp, op, 1, lane)
    if status == Status.OK and step.action == Action.STORE and not region_of(machine, tensor.global_address).writable:
        return Status.READ_ONLY
    if status != Status.OK:
        return status
    copy.host, copy.shared = host_of(machine, tensor.global_address), host_of(machine, shared) - hopper.shared
    return check_range(machine, hopper, shared, copy.rows * copy.row_bytes, BOX_ALIGNMENT if step.count else CHUNK, 1)


@native
def count_copy(machine: Machine, copy: Copy) -> None:
    counters = counters_at(machine.counters, copy.pc)
    first, end = max(first_byte(copy), 0), min(first_byte(copy) + copy.row_bytes, line_bytes(copy))
    for row in range(copy.rows if first < end else 0):
        if row_offset(copy, row) != NONE:
            line = map_of(copy, 0).global_address + row_offset(copy, row)
            counters.global_bytes += end - first
            counters.sectors += (line + end - 1 >> SECTOR_SHIFT) - (line + first >> SECTOR_SHIFT) + 1
    passes = (copy.rows * copy.row_bytes + WAVEFRONT_BYTES - 1) // WAVEFRONT_BYTES
    counters.wavefronts += passes
    counters.ideal_wavefronts += passes


@native
def transfer(hopper: Hopper, copy: Copy, is_load: int) -> None:
    first, length = first_byte(copy), line_bytes(copy)
    for row in range(copy.rows):
        offset = row_offset(copy, row)
        for byte in range(0, copy.row_bytes, CHUNK):
            shared, host = hopper.shared + box_chunk(copy, row, byte), copy.host + offset + first + byte
            inside = length - first - byte if offset != NONE and first + byte >= 0 else 0
            destination, source = (shared, host) if is_load else (host, shared)
            if inside >= CHUNK:
                copy_chunk(destination, source)
                continue
            if is_load:
                store64(shared, store64(shared + 8, 0))
            for each in range(inside):
                store8(destination + each, load8(source + each))


@native
def keep(copies: int, index: int, kept: int) -> int:
    """Close up a list as some of its copies are taken out. Returns how many have been kept."""
    for byte in range(0, COPY_BYTES if kept != index else 0, 8):
        store64(copies + kept * COPY_BYTES + byte, load64(copies + index * COPY_BYTES + byte))
    return kept + 1


@native
def land_loads(machine: Machine, hopper: Hopper, warp: Warp, number: int) -> None:
    """All that report to one mbarrier."""
    mbarrier, kept = mbarrier_of(hopper, number), 0
    for index in range(hopper.load_count):
        copy = copy_at(hopper.loads, index)
        if copy.mbarrier != number:
            kept = keep(hopper.loads, index, kept)
            continue
        transfer(hopper, copy, 1)
        mbarrier.landed_bytes += copy.rows * copy.row_bytes
        machine.other_pc = copy.pc
        notify(machine, warp, copy.pc, index, Notice.LOAD_LANDED.value)
    hopper.load_count, mbarrier.loads = kept, 0


@native
def finish_stores(machine: Machine, hopper: Hopper, warp: Warp, lanes: int, groups_left: int, only_read: int) -> None:
    """Those of the lanes' older groups; with no lanes, those that have been read.

    The bytes move when shared memory is read, but for the sanitizer they have not arrived until a full wait.
    """
    kept = 0
    for index in range(hopper.store_count):
        copy = copy_at(hopper.stores, index)
        lane = copy.thread - warp.first_thread
        is_due = 0 <= lane < 32 and lanes >> lane & 1 and copy.group < hopper.store_groups[copy.thread] - groups_left
        if is_due and not copy.is_read:
            transfer(hopper, copy, 0)
            copy.is_read = 1
            notify(machine, warp, copy.pc, index, Notice.STORE_READ.value)
        if (is_due and not (only_read and machine.sanitizer)) or (copy.is_read and not lanes):
            notify(machine, warp, copy.pc, index, Notice.STORE_WRITTEN.value)
        else:
            kept = keep(hopper.stores, index, kept)
    hopper.store_count = kept


@native
def issue_copy(machine: Machine, hopper: Hopper, warp: Warp, op: Op, step: Step, pc: int, lane: int) -> Status:
    """A load's mbarrier is `hopper.subject`."""
    is_load = step.action == Action.LOAD
    if hopper.store_count == MAX_COPIES:
        finish_stores(machine, hopper, warp, 0, 0, 0)
    copies, index = (hopper.loads, hopper.load_count) if is_load else (hopper.stores, hopper.store_count)
    if index == MAX_COPIES:
        return fail(hopper, Fault.LIMIT.value, MAX_COPIES)
    status = describe_copy(machine, hopper, warp, op, step, lane, copies + index * COPY_BYTES)
    if status != Status.OK:
        return status
    copy, thread = copy_at(copies, index), warp.first_thread + lane
    copy.pc, copy.thread, copy.mbarrier, copy.group = pc, thread, hopper.subject, hopper.store_groups[thread]
    hopper.serial += 1
    copy.serial, copy.is_read = hopper.serial, 0
    if is_load:
        hopper.load_count += 1
        mbarrier_of(hopper, copy.mbarrier).loads += 1
    else:
        hopper.store_count += 1
    if machine.counters:
        count_copy(machine, copy)
    return notify(machine, warp, pc, index, Notice.LOAD_ISSUED.value if is_load else Notice.STORE_ISSUED.value)
